"""Every family on transformers' experts hook, and Llama 4, against transformers' own code."""

import copy
import re
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM
from transformers.integrations.finegrained_fp8 import FP8Experts
from transformers.models.mixtral.modeling_mixtral import MixtralExperts

import fluidic_expert_fabric as fef
from every_family import hooked_classes, output_of, tiny_models_of
from family_checks import assert_same_gradients, compare_sharded, gradients_of, loss_of, shard_every_family
from fluidic_expert_fabric._experts import find_experts, split_parameters
from jobs import on_ranks
from tiny_models import assert_near, assert_same_model, prompt_of, tiny_model

HOOKED = hooked_classes()


def test_every_family_equals_eager_on_two_ranks():
    on_ranks(2, shard_every_family)


@pytest.mark.quick
@pytest.mark.parametrize("family", HOOKED)
def test_family_equals_eager_in_one_process(family):
    seen = set()
    for eager in tiny_models_of(family):
        model = copy.deepcopy(eager)
        model.set_experts_implementation("fluidic")
        layers = [store.module for store in find_experts(model)]
        assert {module.config._experts_implementation for module in layers} == {"fluidic"}
        output, expected = output_of(model, 1), output_of(eager, 1)
        assert_near(output, expected)
        (loss_of(output) + loss_of(expected)).backward()
        assert_same_gradients(gradients_of(model), gradients_of(eager))
        seen |= {type(module).__name__ for module in layers if module.down_proj.grad is not None}
    assert seen == set(HOOKED[family])


@pytest.mark.quick
def test_the_docs_list_every_family():
    page = (Path(__file__).parents[4] / "docs" / "families.md").read_text()
    section = page.partition("## On the experts hook")[2].partition("\n## ")[0]
    rows = [line.split("|")[2] for line in section.splitlines() if line.startswith("|")]
    assert sorted(re.findall(r"`(\w+)`", " ".join(rows))) == sorted(HOOKED)
    assert f" {len(HOOKED)} families" in page


@pytest.mark.parametrize("family", HOOKED)
def test_family_loads_an_expert_at_a_time_as_transformers_loads_them_all(family, tmp_path):
    for number, whole in enumerate(tiny_models_of(family)):
        whole.save_pretrained(folder := tmp_path / str(number))
        model = fef.from_pretrained(folder, auto_class=type(whole), device="cpu")
        torch.testing.assert_close(model.state_dict(), whole.state_dict(), rtol=0, atol=0)
        fef.close(model)


def unusual_layout(rank, family, changes, options):
    whole = tiny_model(family, **changes) if changes is not None else tiny_models_of(family)[0]
    model = compare_sharded(rank, whole, **options)
    if hasattr(model, "generate") and not options:
        assert_same_model(model, whole, rank)
    fef.close(model)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("family", "ranks", "changes", "options"),
    [
        ("llama4_text", 2, {}, {}),
        ("llama4_text", 2, {"num_experts_per_tok": 1, "hidden_act": "gelu"}, {}),
        ("llama4_text", 3, {"num_local_experts": 2}, {}),
        ("llama4_text", 2, {}, {"max_tokens": 20}),
        ("gpt_oss", 2, {}, {}),
        ("gpt_oss", 3, {"num_local_experts": 2}, {}),
        ("aria", 2, None, {}),
        ("nemotron_h", 2, None, {}),
        ("ergo", 3, None, {}),
        ("ergo", 2, None, {"max_tokens": 20}),
    ],
)
def test_unusual_layout_serves_generates_and_trains(family, ranks, changes, options):
    on_ranks(ranks, unusual_layout, family, changes, options)


def load_and_compare(rank, folder):
    model = fef.from_pretrained(folder, device="cpu", step_timeout=60)
    assert_same_model(model, tiny_model("llama4_text"), rank)
    fef.close(model)


def test_llama4_loads_in_parts(tmp_path):
    tiny_model("llama4_text").save_pretrained(tmp_path)
    on_ranks(2, load_and_compare, tmp_path)


def test_llama4_reports_its_router_logits_and_is_plain_again_afterwards():
    whole, prompt = tiny_model("llama4_text"), prompt_of(1)
    model = fef.shard(copy.deepcopy(whole))
    ours, theirs = (each(prompt, output_router_logits=True).router_logits for each in (model, whole))
    assert_near(torch.stack(ours), torch.stack(theirs))
    fef.unshard(model)
    assert torch.equal(model(prompt).logits, whole(prompt).logits)


@pytest.mark.parametrize("family", ["ergo", "muse_spark"])
def test_a_post_expert_norm_is_dense(family):
    (model,) = tiny_models_of(family)
    splits = split_parameters(model)
    inside = {name.partition(".experts.")[2]: weight in splits for name, weight in model.named_parameters()}
    assert inside["down_proj"] and not inside["post_expert_norm.weight"]


@pytest.mark.parametrize("family", ["gpt_oss", "ergo", "muse_spark", "llama4_text"])
@pytest.mark.parametrize("autocast", [False, True], ids=["bfloat16", "autocast"])
def test_unusual_layout_in_half_precision(family, autocast):
    # One block and no clamp in reach, since rounding may tip a later router or a clamp's gradient either way.
    if family in ("gpt_oss", "llama4_text"):
        whole = tiny_model(family, swiglu_limit=100.0)
    else:
        (whole,) = tiny_models_of(family)
        whole.set_experts_implementation("batched_mm")  # Ergo's eager code fails under autocast
    block = whole.get_submodule(find_experts(whole)[0].name.rpartition(".")[0])
    x = torch.randn(1, 9, 32, requires_grad=True)
    if not autocast:
        block, x = block.bfloat16(), x.bfloat16()
    sharded = fef.shard(copy.deepcopy(block))
    with torch.autocast("cpu", enabled=autocast):
        output, expected = sharded(x)[0], block(x)[0]
    assert_near(output, expected, tolerance=3e-2)
    (loss_of(output) + loss_of(expected)).backward()
    assert_same_gradients(gradients_of(sharded), gradients_of(block), tolerance=5e-2)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("family", "settings", "culprit"),
    [
        ("dbrx", {"attn_config": {"rope_theta": 1e4}}, "DbrxExperts"),
        ("doge", {"is_moe": True}, "DogeCDMoE"),
        ("jetmoe", {}, "JetMoeParallelExperts"),
        ("nllb-moe", {"num_experts": 2}, "NllbMoeExperts"),
        ("switch_transformers", {}, "SwitchTransformersExperts"),
    ],
)
def test_another_moe_family_says_why_it_is_refused(family, settings, culprit):
    with torch.device("meta"):
        model = AutoModel.from_config(AutoConfig.for_model(family, **settings))
    with pytest.raises(ValueError, match=f"is a Mixture-of-Experts model, but its {culprit}.*code of its own"):
        fef.shard(model)


def test_a_mixture_that_is_only_partly_on_the_hook_is_refused():
    model = tiny_model()
    config = AutoConfig.for_model("doge", is_moe=True, hidden_size=32, num_hidden_layers=1, vocab_size=8)
    model.model.layers[1].mlp = AutoModelForCausalLM.from_config(config).model.layers[0].mlp
    with pytest.raises(ValueError, match=r"DogeCDMoE \(model.layers.1.mlp\)"):
        fef.shard(model)


class DoubledExperts(MixtralExperts):
    def forward(self, *inputs):
        return 2 * super().forward(*inputs)


def parametrized(experts):
    return torch.nn.utils.parametrize.register_parametrization(experts, "down_proj", torch.nn.Tanh())


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda old: FP8Experts(old.config, block_size=(8, 8)), ValueError, "FP8Experts holds quantized experts"),
        (lambda old: old.to(torch.float8_e4m3fn), ValueError, "MixtralExperts holds quantized experts"),
        (lambda old: old.double(), TypeError, "gate_up_proj is torch.float64. Cast"),
        (lambda old: DoubledExperts(old.config), ValueError, "DoubledExperts replaces the forward"),
        (parametrized, ValueError, "down_proj is not a plain parameter"),
    ],
)
def test_experts_that_we_would_compute_wrongly_are_refused(change, error, message):
    model = tiny_model()
    block = model.model.layers[1].mlp
    block.experts = change(block.experts)
    with pytest.raises(error, match=message):
        fef.shard(model)


def test_llama4_experts_need_their_block():
    with pytest.raises(ValueError, match="Shard the Llama4TextMoe around it"):
        fef.shard(tiny_model("llama4_text").model.layers[0].feed_forward.experts)
