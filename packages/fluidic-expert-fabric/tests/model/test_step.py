"""The step, on both back ends, against plain transformers."""

import copy
import io
import itertools
import types

import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode
from transformers import DynamicCache

import fluidic_expert_fabric as fef
from faults import die, kill_inside_a_layer
from fluidic_expert_fabric._hf._stepping import steppers_of
from fluidic_expert_fabric._model import NativeStep, PagedCache, PagePool, TorchStep
from fluidic_expert_fabric._model._step import _families
from fluidic_expert_fabric._model._step._check import Check
from jobs import on_ranks
from pim_moe_core.torch import PAGE_TOKENS, Ragged
from tiny_models import assert_near, tiny_model

_YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4, "original_max_position_embeddings": 32}
FAMILIES = {
    "granitemoe": {
        "num_key_value_heads": 2, "embedding_multiplier": 3.0, "residual_multiplier": 0.5, "logits_scaling": 2.0,
        "attention_multiplier": 0.2, "tie_word_embeddings": True,
    },
    "mixtral": {"num_key_value_heads": 1, "sliding_window": 9},
    "qwen3_moe": {"num_key_value_heads": 2, "head_dim": 16, "mlp_only_layers": [1], "norm_topk_prob": False},
    "gpt_oss": {"num_key_value_heads": 2},
    "deepseek_v3": {"rope_parameters": _YARN | {"mscale_all_dim": 1.0}, "max_position_embeddings": 128},
}  # fmt: skip
every_family = pytest.mark.parametrize("family", FAMILIES)
both_back_ends = pytest.mark.parametrize("back_end", ["native", "torch"])


def whole_model(family, **changes):
    model = tiny_model(family, **FAMILIES.get(family, {}) | changes)
    for name, weight in (*model.named_parameters(), *model.named_buffers()):
        if "norm" in name or "bias" in name:  # they start as ones or zeros, which would hide a mistake
            weight.data += torch.randn_like(weight) / 5
    return model


@pytest.fixture
def pair():
    """Makes a sharded model on one rank, and its plain twin."""
    models = []

    def make(family="mixtral", back_end="native", options=None, **changes):
        whole = whole_model(family, **changes)
        models.append(model := fef.shard(copy.deepcopy(whole), **options or {}))
        if back_end == "torch":
            steppers_of(model)[0].back_end = lambda step=TorchStep(model): step  # noqa: B008
        return model, whole

    with torch.no_grad():
        yield make
    for model in models:
        fef.close(model)


def prompts(*lengths, seed=0):
    """Padded on the left."""
    ids = torch.randint(1, 128, (len(lengths), max(lengths)), generator=torch.Generator().manual_seed(seed))
    mask = (torch.arange(max(lengths)) >= max(lengths) - torch.tensor(lengths)[:, None]).long()
    return {"input_ids": ids * mask, "attention_mask": mask}


def assert_native(model):
    assert fef.stats(model).why_not_native is None and fef.stats(model).native


def generate_alike(model, whole, inputs, caches=(None, None), **settings):
    settings = {"max_new_tokens": 8, "do_sample": False, "output_logits": True} | settings
    ours, theirs = (
        each.generate(**inputs, cache=cache, return_dict_in_generate=True, **settings)
        for each, cache in zip((model, whole), caches, strict=True)
    )
    assert torch.equal(ours.sequences, theirs.sequences)
    assert_near(torch.stack(ours.logits), torch.stack(theirs.logits))
    return ours, theirs


@every_family
@both_back_ends
def test_greedy_tokens_equal_transformers(pair, family, back_end):
    model, whole = pair(family, back_end)
    # All of them go past the windows, and past the end of a page.
    for lengths, settings in ([30], {}), ([3, 61, 20], {}), ([28, 9], {"num_beams": 3, "num_return_sequences": 2}):
        ours, _ = generate_alike(model, whole, prompts(*lengths), **settings)
        assert type(ours.cache) is PagedCache and ours.cache.sequences is not None
        assert_native(model)


@every_family
@both_back_ends
def test_a_cache_is_carried_over_from_an_earlier_call(pair, family, back_end):
    model, whole = pair(family, back_end)
    inputs = prompts(25, 11)
    ours, theirs = generate_alike(model, whole, inputs)
    ids = torch.cat((ours.sequences, prompts(6, 6, seed=1)["input_ids"]), 1)
    longer = {"input_ids": ids, "attention_mask": torch.nn.functional.pad(inputs["attention_mask"], (0, 14), value=1)}
    for _ in range(2):  # and a copy leaves the original as it was
        generate_alike(model, whole, longer, [copy.deepcopy(each.cache) for each in (ours, theirs)])
        assert_native(model)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("deepseek_v3", {"q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False}),
        ("deepseek_v3", {"attention_bias": True, "n_shared_experts": 2, "n_group": 1}),
        (
            "qwen3_moe",
            {"norm_topk_prob": True, "use_sliding_window": True, "sliding_window": 5, "attention_bias": True},
        ),
        ("mixtral", {"sliding_window": None, "attn_implementation": "eager"}),
    ],
)
def test_a_familys_other_settings(pair, family, changes):
    model, whole = pair(family, **changes)
    generate_alike(model, whole, prompts(12, 7))
    assert_native(model)


@pytest.mark.parametrize(
    "settings",
    [
        {"use_cache": False},
        {"prefill_chunk_size": 7},
        {"prompt_lookup_num_tokens": 3, "output_logits": True},
        {"guidance_scale": 1.5},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_other_ways_of_generating(pair, settings):
    model, whole = pair("gpt_oss")
    generate_alike(model, whole, {"input_ids": prompts(6)["input_ids"].repeat(1, 3)}, **settings)
    assert_native(model)


@every_family
@pytest.mark.parametrize(
    ("dtype", "formats"),
    [(torch.bfloat16, None), (torch.float16, None), (torch.float32, "int8"), (torch.bfloat16, "fp8")],
    ids=str,
)
def test_narrow_and_packed_weights_are_no_further_from_float32_than_on_transformers_own_code(family, dtype, formats):
    sizes = {"hidden_size": 64, "initializer_range": 0.1, "num_experts_per_tok": 8, "n_group": 1, "kv_lora_rank": 32}
    ids, options = prompts(40)["input_ids"], {"quantize": formats, "quantize_dense": formats}
    models = [
        fef.shard(whole_model(family, **sizes).to(dtype), native=native, **options) for native in (True, False, False)
    ]
    exact = fef.shard(fef.unshard(models.pop()).float(), native=False)
    with torch.no_grad():
        expected = exact(ids).logits
        ours, theirs = ((each(ids).logits - expected).norm() / expected.norm() for each in models)
    assert_native(models[0])
    assert ours <= max(theirs * 1.1, 1e-5)
    for each in (*models, exact):
        fef.close(each)


@every_family
def test_a_ragged_batch_with_shared_pages_on_both_back_ends(pair, family):
    """As a server has it: a prompt in chunks, beside tokens that decode, and a prefix that two sequences share."""
    model, whole = pair(family)
    fabric, first = fef.fabric_of(model), prompts(70)["input_ids"][0]
    texts = [first, torch.cat((first[:PAGE_TOKENS], first[-9:])), first[40:45]]
    expected = [whole(text[None]).logits[0] for text in texts]
    for step in NativeStep(model, fabric).current(), TorchStep(model):
        pool = PagePool()
        a, b, c, d, e = pool.take(5)
        table, done = torch.tensor([[c, a, e], [c, d, -1], [b, -1, -1]], dtype=torch.int32), [0, PAGE_TOKENS, 0]
        for ends in [40, PAGE_TOKENS, 3], [69, 40, 4], [70, 41, 5]:
            spans = list(map(torch.arange, done, ends))
            starts = torch.tensor([0, *itertools.accumulate(map(len, spans))], dtype=torch.int32)
            ids, rows = (
                torch.cat([text[span] for text, span in zip(texts, spans, strict=True)]),
                torch.arange(0, starts[-1], 2),
            )
            with fabric.serving():
                logits = step(Ragged(ids, torch.cat(spans), starts, torch.tensor(ends).int(), table, rows), pool)
            assert_near(logits, torch.cat([each[span] for each, span in zip(expected, spans, strict=True)])[rows])
            done = ends


@pytest.mark.parametrize("family", ["llama4_text", "olmoe"])
def test_the_torch_back_end_needs_no_description(pair, family):
    changes = {"layer_types": ["full_attention"] * 3, "attn_temperature_tuning": False, "attention_chunk_size": None}
    model, whole = pair(family, "torch", **changes if family == "llama4_text" else {"num_experts": 8})
    generate_alike(model, whole, prompts(30, 4))
    assert_native(model)


@pytest.mark.parametrize("family", ["gpt_oss", "deepseek_v3"])
def test_the_cache_serves_any_other_use_as_a_dynamic_cache(pair, family):
    model, whole = pair(family)
    ids = prompts(40, 40)["input_ids"]
    ours, theirs = (each(ids).cache for each in (model, whole))
    assert isinstance(ours, DynamicCache) and (len(ours), ours.get_seq_length()) == (3, 40)
    for cache in ours, theirs:
        cache.batch_repeat_interleave(2)
        cache.batch_select_indices(torch.tensor([3, 0, 1]))
    assert ours.sequences.pool.pages_in_use == 4
    torch.save(ours, file := io.BytesIO())
    saved = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert type(saved) is DynamicCache and ours.is_initialized and ours.sequences is not None
    more = ids[:1, :3].T
    expected = whole(more, cache=copy.deepcopy(theirs)).logits
    for each, cache in (
        (model, copy.deepcopy(ours)),
        (whole, copy.deepcopy(ours)),
        (model, saved),
    ):
        assert_near(each(more, cache=cache).logits, expected)
        assert cache.get_seq_length() == 41
    assert model(ids, cache=type(ours)(config=model.config)).cache.get_seq_length() == 40
    for own, other in zip(ours, theirs, strict=True):
        torch.testing.assert_close(own, other, rtol=1e-4, atol=1e-4)
    assert_near(model(more, cache=ours).logits, expected)
    assert "whose layers were read" in fef.stats(model).why_not_native


def test_cropping_and_a_failed_call_leave_the_cache_right(pair):
    model, whole = pair()
    ids = prompts(40)["input_ids"]
    cache = model(ids.flip(1)).cache
    cache.crop(-40)
    model(torch.cat((ids[:, :30], ids[:, :9]), 1), cache=cache)
    cache.crop(-9)
    with pytest.raises(IndexError, match="id 128 is out of range"):
        model(torch.tensor([[1, 128]]), cache=cache)
    assert_near(model(ids[:, 30:], cache=cache).logits, whole(ids).logits[:, 30:])
    assert_native(model)


def test_beams_share_their_pages(pair):
    model, _ = pair()
    output = model.generate(**prompts(10 * PAGE_TOKENS), num_beams=4, max_new_tokens=3, return_dict_in_generate=True)
    assert output.cache.sequences.pool.pages_in_use <= 10 + 4


@pytest.mark.parametrize("more", [{}, {"attention_mask": torch.ones(2, 7)}, {"output_hidden_states": True}])
def test_padding_that_a_later_call_would_see_is_refused(pair, more):
    model, _ = pair()
    cache = model(**prompts(3, 6), logits_to_keep=1).cache
    with pytest.raises(ValueError, match=r"filled with padding.*Pass the earlier mask again"):
        model(torch.ones(2, 1, dtype=torch.int64), cache=cache, **more)


_IDS, _HOLES = prompts(12)["input_ids"], torch.tensor([[1, 1, 1, 1, 1, 0, 0, 1, 1, 1, 1, 1]])
CALLS = {
    "output_attentions": {"output_attentions": True},
    "output_hidden_states": {"output_hidden_states": True},
    "labels": {"labels": _IDS},
    "inputs_embeds": {"input_ids": None, "inputs_embeds": torch.linspace(-1, 1, 96).view(1, 3, 32)},
    "logits_to_keep": {"logits_to_keep": torch.tensor([4, 2])},
    "logits of padding": prompts(5, 9),
    "not on the left": {"attention_mask": _HOLES, "logits_to_keep": 1},
    "several sequences in one row": {"position_ids": torch.arange(12)[None] % 5, "use_cache": False},
    "attention_mask that is not": {"attention_mask": torch.zeros(1, 1, 12, 12)},
    "a cache that the step did not make": {"cache": DynamicCache()},
}


@pytest.mark.parametrize("reason", CALLS)
def test_a_call_that_is_not_covered_takes_transformers_code_and_says_why(pair, reason):
    model, whole = pair(attn_implementation="eager")
    ours, theirs = (each(**{"input_ids": _IDS} | copy.deepcopy(CALLS[reason])) for each in (model, whole))
    assert ours.keys() == theirs.keys()
    assert_near(ours.logits, theirs.logits)
    assert reason in fef.stats(model).why_not_native and not fef.stats(model).native
    model(_IDS)
    assert_native(model)


def test_a_later_mask_may_hide_what_is_in_the_cache(pair):
    model, whole = pair(sliding_window=None)
    for mask in _HOLES, _HOLES.sort().values:
        ours, theirs = (each(_IDS[:, 8:], mask, cache=each(_IDS[:, :8]).cache).logits for each in (model, whole))
        assert_near(ours, theirs)


def test_gradients_autocast_and_watchers_take_transformers_code(pair):
    model, _ = pair()
    with torch.enable_grad():
        assert model(_IDS).logits.requires_grad and "gradients" in fef.stats(model).why_not_native
    with torch.autocast("cpu"):
        assert model(_IDS).logits.dtype == torch.bfloat16
    assert "autocast" in fef.stats(model).why_not_native
    with FlopCounterMode(display=False) as counter:
        model(_IDS)
    assert counter.get_total_flops() > 0


def layer_of(model):
    return model.model.layers[1]


def set_data(weight, change):
    weight.data = change(weight.data)


def doubled(module):
    forward = module.forward
    module.forward = lambda *arguments: 2 * forward(*arguments)


def with_hook(model):
    return layer_of(model).self_attn.o_proj.register_forward_hook(lambda module, inputs, y: 2 * y)


def with_lora(model):
    import peft

    torch.manual_seed(0)
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False), model).eval()


CHANGES = {
    "a value": (lambda model: layer_of(model).self_attn.k_proj.weight.data.mul_(2), None),
    "new memory": (lambda model: set_data(model.model.norm.weight, lambda data: data * 2), None),
    "shared memory": (lambda model: model.lm_head.share_memory().weight.mul_(2), None),
    "new experts": (lambda model: set_data(layer_of(model).mlp.experts.down_proj, lambda data: data * 2), None),
    "a new parameter": (lambda model: setattr(model.lm_head, "bias", torch.nn.Parameter(torch.arange(128.0))), None),
    "a number": (lambda model: setattr(layer_of(model).self_attn, "scaling", 2.0), None),
    "the config": (lambda model: setattr(model.config, "sliding_window", 3), None),
    "a list in the config": (lambda model: model.config.layer_types.__setitem__(0, "full_attention"), None),
    "the vocabulary": (lambda model: model.resize_token_embeddings(127, mean_resizing=False), None),
    "strides": (lambda model: set_data(layer_of(model).self_attn.q_proj.weight, torch.t), "has the strides"),
    "a hook": (with_hook, "o_proj has a hook"),
    "a forward": (lambda model: doubled(layer_of(model).input_layernorm), "has a forward of its own"),
    "an adapter": (with_lora, "has an adapter"),
    "fewer layers": (lambda model: setattr(model.config, "num_hidden_layers", 2), "not those of its config"),
    "a lower top-k": (lambda model: setattr(layer_of(model).mlp.gate, "top_k", 1), "were sharded as"),
    "another module": (lambda model: setattr(model.model, "norm", torch.nn.LayerNorm(32).eval()), "not as described"),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_to_the_model_shows_at_once(pair, name):
    (model, whole), (change, reason), ids = pair("gpt_oss" if "list" in name else "mixtral"), CHANGES[name], _IDS % 100
    before = model(ids).logits
    change(model), change(whole)
    after = model(ids).logits
    assert_near(after, whole(ids).logits)
    assert not torch.equal(before, after)
    assert reason in fef.stats(model).why_not_native if reason else fef.stats(model).native


def test_a_hook_that_comes_and_goes_inside_generate(pair):
    model, whole = pair()

    def tokens(each):
        def processor(ids, scores):
            if ids.shape[1] == 14:
                handles.append(with_hook(each))
            return scores

        handles = []
        result = each.generate(_IDS, max_new_tokens=8, do_sample=False, logits_processor=[processor])
        handles[0].remove()
        return result

    assert torch.equal(tokens(model), tokens(whole))
    generate_alike(model, whole, prompts(5))
    assert_native(model)


_MIXTRAL = transformers.models.mixtral.modeling_mixtral


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize(
    ("name", "wrap", "reason"),
    [
        ("rotate_half", lambda old: lambda x: -old(x), "cache of layer 0 differs"),
        ("slice_logits_to_keep", lambda old: lambda x, n: old(x, n) * 1.01, "output head differs"),
        ("create_sliding_window_causal_mask", lambda old: lambda **more: None, "layer 0 differs"),
    ],
    ids=["rotation", "head", "mask"],
)
def test_another_version_of_transformers_is_noticed(pair, monkeypatch, when, name, wrap, reason):
    models, new = pair() if when == "after" else None, wrap(getattr(_MIXTRAL, name))
    monkeypatch.setattr(_MIXTRAL, name, types.FunctionType(new.__code__, vars(_MIXTRAL), closure=new.__closure__))
    model, whole = models or pair()
    assert_near(model(_IDS).logits, whole(_IDS).logits)
    assert reason in fef.stats(model).why_not_native


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("name", ["rotate_half", "forward", "sdpa", "scaled_dot_product_attention"])
def test_a_users_code_runs_even_if_it_passes_the_check(pair, monkeypatch, when, name):
    owner = {"rotate_half": _MIXTRAL, "forward": _MIXTRAL.MixtralRMSNorm}.get(name, torch.nn.functional)
    registry, calls = transformers.AttentionInterface._global_mapping, []
    models, old = pair() if when == "after" else None, registry[name] if name == "sdpa" else getattr(owner, name)

    @torch.no_grad()  # whose wrapper is torch's code
    def recording(*arguments, **keywords):
        calls.append(name)
        return old(*arguments, **keywords)

    monkeypatch.setitem(registry, name, recording) if name == "sdpa" else monkeypatch.setattr(owner, name, recording)
    model, _ = models or pair()
    model(_IDS)
    assert calls and "not transformers' own" in fef.stats(model).why_not_native


def test_the_check_runs_again_only_for_a_model_that_has_changed(pair, monkeypatch):
    class Helpful(_MIXTRAL.MixtralForCausalLM):
        pass

    (model, _), checks, run = pair(), [], Check.run
    monkeypatch.setattr(Check, "run", lambda self: checks.append(run(self)))
    model.__class__ = Helpful
    for _ in range(3):
        monkeypatch.setitem(globals(), "_IDS", _IDS.clone())
        with with_hook(model):
            model(_IDS)
        model(_IDS)
        assert_native(model)
    assert not checks
    layer_of(model).self_attn.scaling = 2.0
    assert_native(model)
    assert len(checks) == 1


def test_a_failed_check_ends_with_the_weights_that_caused_it(pair):
    model, _ = pair()
    model.lm_head.weight[0] = torch.nan
    model.model.norm.variance_epsilon = 0.1
    assert "output head differs" in fef.stats(model).why_not_native
    model.lm_head.weight[0] = 1
    assert_native(model)


def test_a_wrong_description_of_a_router_is_noticed(pair, monkeypatch, caplog):
    monkeypatch.setitem(_families.FAMILIES, "Qwen3MoeForCausalLM", _families.Family())
    model, whole = pair("qwen3_moe")
    generate_alike(model, whole, prompts(5))
    assert "routers differ" in fef.stats(model).why_not_native and caplog.text.count("routers differ") == 1


@pytest.mark.parametrize(
    ("family", "options", "changes", "reason"),
    [
        ("mixtral", {"native": False}, {}, "native=False"),
        ("mixtral", {"max_tokens": 64}, {}, "max_tokens"),
        ("llama4_text", {}, {}, "Llama4ForCausalLM has no description"),
        (
            "mixtral",
            {},
            {"head_dim": 8, "rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}},
            "dynamic",
        ),
    ],
)
def test_a_model_that_is_not_covered_says_why(pair, family, options, changes, reason):
    model, whole = pair(family, options=options, **changes)
    ours, _ = generate_alike(model, whole, prompts(5))
    assert type(ours.cache) is DynamicCache and reason in fef.stats(model).why_not_native


def test_native_is_true_or_false():
    with pytest.raises(TypeError, match="native is 'no'"):
        fef.shard(tiny_model(), native="no")


def lose_a_rank(rank, folder, family, replicas):
    model, whole = fef.from_pretrained(folder, replicas=replicas, step_timeout=60), whole_model(family)
    if rank == 1:
        kill_inside_a_layer(model, 4)
        fef.serve(model)
        die()
    generate_alike(model, whole, prompts(20, 5, seed=rank))
    assert_native(model)
    return fef.stats(model).lost_ranks


@pytest.mark.quick
@pytest.mark.parametrize(("family", "replicas"), [("deepseek_v3", 2), ("gpt_oss", 1)])
def test_a_rank_that_is_killed_inside_a_native_step_changes_no_token(tmp_path, family, replicas):
    whole_model(family).save_pretrained(tmp_path)
    assert on_ranks(3, lose_a_rank, tmp_path, family, replicas, doomed=[1])[::2] == [(1,), (1,)]
