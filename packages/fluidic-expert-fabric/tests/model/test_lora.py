"""PEFT's LoRA on sharded models, against PEFT on the whole model in one process."""

import copy
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest
import torch
from peft import LNTuningConfig, LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode

import fluidic_expert_fabric as fef
from every_family import tiny_models_of
from fluidic_expert_fabric._experts import split_parameters
from jobs import on_ranks
from one_process import assert_matches, batch_of, gradients_of, mean_loss, own_part, weights_of
from tiny_models import assert_near, assert_same_model, prompt_of, tiny_model

EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]


def lora(**changes):
    """Neither factor starts as zeros, so that an adapter which is left out shows."""
    settings = {"r": 4, "lora_alpha": 6, "target_modules": ["q_proj", "v_proj"], "target_parameters": EXPERTS}
    return LoraConfig(**settings | {"init_lora_weights": False} | changes)


def adapted(model, **changes):
    torch.manual_seed(1)
    return get_peft_model(model, lora(**changes))


def pair(family="mixtral", shard_first=True, config=None, options=None, **changes):
    if family == "ergo":
        (plain,) = tiny_models_of(family)
    else:
        plain = tiny_model(family, **{"num_hidden_layers": 2} | (config or {}))
    shard = partial(fef.shard, step_timeout=300, **options or {})
    model = copy.deepcopy(plain)
    model = adapted(shard(model), **changes) if shard_first else shard(adapted(model, **changes))
    return model.eval(), adapted(plain, **changes).eval()


def add_adapter(models, name, **changes):
    for model in models:
        torch.manual_seed(len(name))
        model.add_adapter(name, lora(**changes))


def assert_same_gradients(model, whole, rank, step=0, run=None):
    for each in (model, whole):
        each.train().zero_grad()
    (model if run is None else run)(**batch_of(rank, step)).loss.backward()
    fef.sync_gradients(model)
    mean_loss(whole, fef.world_size(model), step).backward()
    assert_matches(gradients_of(model), model, gradients_of(whole))
    for each in (model, whole):
        each.eval()


@torch.no_grad()
def assert_same_logits(model, whole, rank):
    assert_near(model(prompt_of(rank)).logits, whole(prompt_of(rank)).logits)


def train_and_save(rank, family, shard_first, folder):
    model, whole = pair(family, shard_first, init_lora_weights=True)
    before = weights_of(model)
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.5) for each in (model, whole)]
    for step in range(3):
        assert_same_gradients(model, whole, rank, step)
        for optimizer in optimizers:
            optimizer.step()
    after = weights_of(model)
    assert_matches(after, model, weights_of(whole))
    for name, weight in model.named_parameters():
        assert torch.equal(after[name], before[name]) == ("lora_" not in name), name
        if split := "lora_" in name and split_parameters(model).get(weight):
            assert split.by_expert(after[name] != before[name]).flatten(1).any(1).all(), name

    fef.save_pretrained(model, folder)
    factors = [each for key, each in load_file(folder / "adapter_model.safetensors").items() if "experts" in key]
    assert [8 * 4 in each.shape for each in factors] == [True] * 8
    loaded = PeftModel.from_pretrained(tiny_model(family, num_hidden_layers=2), folder)
    assert_same_logits(model, loaded, rank)
    with pytest.raises(fef.FabricError, match=r"fef\.load_adapter"):
        PeftModel.from_pretrained(model.unload(), folder)
    fef.close(model)
    assert_same_logits(fef.shard(loaded, step_timeout=60), whole, rank)
    fef.close(loaded)


@pytest.mark.quick
@pytest.mark.parametrize("family", ["granitemoe", "qwen3_moe"])
@pytest.mark.parametrize("shard_first", [True, False], ids=["shard first", "PEFT first"])
def test_adapters_train_as_in_one_process_and_are_saved_whole(family, shard_first, tmp_path):
    on_ranks(2, train_and_save, family, shard_first, tmp_path / "adapter")


def serve_train_and_merge(rank, family, shard_first, config, changes):
    model, whole = pair(family, shard_first, config, **changes)
    # One seed gives the adapters of one process.
    assert_matches(weights_of(model), model, weights_of(whole), tolerance=0)
    assert any("lora_" in name and each in split_parameters(model) for name, each in model.named_parameters())
    assert_same_model(model, whole, rank)
    assert_same_gradients(model, whole, rank)
    model.merge_adapter()
    assert_same_logits(model, whole, rank)
    model.unmerge_adapter()
    assert_same_logits(model, whole, rank)
    model = model.merge_and_unload(safe_merge=True)
    assert_same_logits(model, whole, rank)
    assert_matches(weights_of(model), model, weights_of(whole.merge_and_unload()))
    fef.close(model)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("ranks", "family", "shard_first", "config", "changes"),
    [
        (1, "mixtral", True, {}, {}),
        (3, "mixtral", True, {"num_local_experts": 2}, {}),
        (3, "gpt_oss", False, {"num_local_experts": 2}, {}),
        (3, "gpt_oss", True, {}, {"use_rslora": True, "r": 1}),
        (2, "llama4_text", True, {"moe_layers": [0, 1]}, {}),
        (3, "llama4_text", False, {"num_local_experts": 2, "moe_layers": [1]}, {}),
        (2, "ergo", True, {}, {"target_parameters": ["experts.up_proj", "experts.down_proj"]}),
        (2, "mixtral", True, {}, {"target_parameters": ["experts.down_proj"], "target_modules": []}),
        (2, "mixtral", True, {}, {"target_parameters": None, "target_modules": ["w1", "w2", "w3", "gate"]}),
        (2, "qwen3_moe", False, {}, {"target_parameters": None, "target_modules": "all-linear"}),
    ],
)
def test_adapters_serve_train_and_merge(ranks, family, shard_first, config, changes):
    on_ranks(ranks, serve_train_and_merge, family, shard_first, config, changes)


def only_rank_0_works(rank, merge):
    model, whole = pair(config={"num_local_experts": 3})
    if merge:
        model = model.merge_and_unload()
    if rank == 0:
        assert_same_logits(model, whole, rank)
    fef.serve(model)
    fef.close(model)


@pytest.mark.parametrize("merge", [False, True], ids=["adapted", "merged"])
def test_a_rank_that_has_never_run_a_forward_serves_the_adapter(merge):
    on_ranks(4, only_rank_0_works, merge)


def unmerge_slowly_while_a_peer_asks(rank):
    model, _ = pair(target_parameters=EXPERTS[:1])
    model.merge_adapter()
    for wrapper in (each for each in model.modules() if hasattr(each, "parameter_name") and rank == 1):
        # PEFT has struck the adapter off its list by then, and has yet to take it out of the weights.
        wrapper.get_delta_weight = partial(slowly, wrapper.get_delta_weight)
    with model.disable_adapter(), torch.no_grad():
        assert_near(model(prompt_of(rank)).logits, tiny_model(num_hidden_layers=2)(prompt_of(rank)).logits)


def slowly(function, *arguments):
    time.sleep(0.4)
    return function(*arguments)


def test_a_peer_gets_no_answer_from_half_unmerged_weights():
    on_ranks(2, unmerge_slowly_while_a_peer_asks)


def switch_adapters(rank):
    models = model, whole = pair(config={"num_local_experts": 3})
    add_adapter(models, "second", r=2)
    for active in (["second"], ["default", "second"], ["default"]):
        for each in models:
            each.base_model.set_adapter(active)
        assert_same_logits(model, whole, rank)
        assert_same_gradients(model, whole, rank)
    for each in models:
        each.merge_adapter()
    with model.disable_adapter():  # which unmerges
        assert_same_model(model, tiny_model(num_hidden_layers=2, num_local_experts=3), rank)
    whole.unmerge_adapter()
    assert_same_logits(model, whole, rank)
    for each in models:
        each.set_adapter("second")
        each.delete_adapter("default")
    assert_same_gradients(model, whole, rank)
    assert_same_logits(model.unload(), whole.unload(), rank)
    fef.close(model)


def test_adapters_are_added_switched_combined_disabled_and_removed():
    on_ranks(2, switch_adapters)


def each_its_own_adapters(rank):
    models = model, whole = pair()
    add_adapter(models, "second", r=2)
    for each in models:
        each.base_model.set_adapter([["default"], ["second"], ["default", "second"], ["default"]][rank])
        if rank == 3:
            each.base_model.disable_adapter_layers()
    if rank == 1:
        model.merge_adapter()
    assert_same_logits(model, whole, rank)
    model.requires_grad_(False)  # or the ranks would already differ in what they train
    with pytest.raises(fef.OutOfStep, match=r"(?s)variant .* activate the same on all ranks") as caught:
        model(prompt_of(rank))
    fef.close(model, caught.value)


@pytest.mark.quick
def test_served_rows_get_their_owners_adapters_and_a_difference_in_step_raises():
    on_ranks(4, each_its_own_adapters)


def one_rank_lacks_the_adapter(rank):
    model = fef.shard(tiny_model(), step_timeout=60)
    with pytest.raises(fef.FabricError, match="adapters that this rank lacks"), torch.no_grad():
        fef.serve(model) if rank else adapted(model).eval()(prompt_of(1))


def test_an_adapter_that_the_serving_rank_lacks_raises_on_both():
    on_ranks(2, one_rank_lacks_the_adapter)


def unshard_and_go_on(rank, family):
    models = model, whole = pair(family, config={"num_local_experts": 2})
    fef.unshard(model)
    add_adapter(models, "second")
    torch.testing.assert_close(weights_of(model), weights_of(whole), rtol=0, atol=0)
    assert torch.equal(copy.deepcopy(model)(prompt_of(rank)).logits, whole(prompt_of(rank)).logits)
    torch.testing.assert_close(*(weights_of(each.merge_and_unload()) for each in models), rtol=0, atol=0)


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_unshard_leaves_a_plain_peft_model(family):
    on_ranks(3, unshard_and_go_on, family)


def half_precision(rank, autocast):
    plain = tiny_model(num_hidden_layers=1).to(torch.float32 if autocast else torch.bfloat16)
    model, whole = adapted(fef.shard(copy.deepcopy(plain), step_timeout=60)), adapted(plain)
    ours, theirs = (each.base_model.model.model.layers[0].mlp.experts for each in (model, whole))
    generator = torch.Generator().manual_seed(0)
    x, target = torch.randn(2, 24, 32, generator=generator).to(plain.dtype)
    weights, ids = torch.rand(24, 8, generator=generator).topk(2)
    with torch.autocast("cpu", enabled=autocast):
        output, expected = ours(x, ids, weights), theirs(x, ids, weights)
    assert_near(output, expected, tolerance=2e-2)
    ((output + expected) * target).sum().backward()
    fef.sync_gradients(model)
    found = gradients_of(model)
    assert [each.dtype for each in found.values()] == [torch.float32] * 4
    for name, gradient in own_part(model, gradients_of(whole)).items():
        assert_near(found[name], gradient, name, tolerance=3e-2)

    with torch.no_grad():
        model.eval()
        alone = ours(x, ids, weights)
        with torch.autocast("cpu", enabled=rank == 1):
            served = ours(x, ids, weights)
    assert rank == 1 or torch.equal(served, alone)
    fef.close(model)


@pytest.mark.parametrize("autocast", [False, True], ids=["bfloat16 model", "autocast"])
def test_float32_adapters_in_half_precision_and_a_servers_autocast_changes_no_answer(autocast):
    on_ranks(2, half_precision, autocast)


def checkpointed(rank, reentrant, compiled, options):
    model, whole = pair(config={"num_local_experts": 3, "use_cache": False}, options=options)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.enable_input_require_grads()
    run = torch.compile(model, backend="aot_eager") if compiled and rank else model  # in step with an eager peer
    for step in range(2):
        assert_same_gradients(model, whole, rank, step, run)
    assert_same_logits(run, whole, rank)
    fef.close(model)


@pytest.mark.parametrize(
    ("reentrant", "compiled", "options"),
    [(True, False, {}), (False, False, {"max_tokens": 32}), (False, True, {})],
    ids=["reentrant", "static", "compiled"],
)
def test_adapters_under_checkpointing_and_compile(reentrant, compiled, options):
    on_ranks(2, checkpointed, reentrant, compiled, options)


class NewTensors(TorchDispatchMode):
    """Notes the most values that any operator put in new memory."""

    largest = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if not function.is_view:
            sizes = [each.numel() for each in torch.utils._pytree.tree_leaves(result) if torch.is_tensor(each)]
            self.largest = max([self.largest, *sizes])
        return result


def test_no_tensor_the_size_of_a_stack_is_made():
    largest = []
    for model in pair(config={"intermediate_size": 64}):
        with NewTensors() as seen:
            model(**batch_of(0)).loss.backward()
        largest.append(seen.largest)
    ours, pefts = largest
    assert ours < 8 * 32 * 64 <= pefts


def test_peft_works_with_the_kernels_alone():
    model, whole = adapted(tiny_model("gpt_oss")), adapted(tiny_model("gpt_oss"))
    model.set_experts_implementation("fluidic")
    for each in (model, whole):
        each(**batch_of(1)).loss.backward()
    torch.testing.assert_close(gradients_of(model), gradients_of(whole), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("shard_first", [True, False], ids=["shard first", "PEFT first"])
def test_an_adapter_across_the_experts_biases_is_refused(shard_first):
    with pytest.raises(ValueError, match="has an adapter on down_proj_bias, which cannot be split"):
        pair("gpt_oss", shard_first, target_parameters=["experts.down_proj_bias"])


@pytest.mark.filterwarnings("ignore:Unsupported layer type")
def test_other_methods_copies_of_the_experts_and_mixed_batches_are_refused():
    with pytest.raises(ValueError, match="is wrapped in a LNTuningLayer"):
        fef.shard(get_peft_model(tiny_model(), LNTuningConfig(target_modules=["experts"])))
    with pytest.raises(ValueError, match="modules_to_save made a copy of the experts"):
        pair(shard_first=False, target_parameters=None, modules_to_save=["experts"])
    with pytest.raises(TypeError, match="cannot be copied"):
        pair(target_parameters=None, modules_to_save=["experts"])
    with pytest.raises(ValueError, match="apply to a whole batch"):
        pair()[0](prompt_of(0), adapter_names=["default"])


def test_a_model_without_adapters_does_not_import_peft():
    script = (
        "import sys, fluidic_expert_fabric as fef, tiny_models as tiny;"
        "fef.shard(tiny.tiny_model())(tiny.prompt_of(0)).logits.sum().backward();"
        "assert 'peft' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[1], check=True)


def adapt_all_linear_layers(rank):
    whole, config = tiny_model("granitemoe"), LoraConfig(target_modules="all-linear")
    models = [get_peft_model(each, copy.deepcopy(config)) for each in (fef.shard(copy.deepcopy(whole)), whole)]
    ours, theirs = ([name for name, _ in each.named_parameters() if "lora_" in name] for each in models)
    assert ours and ours == theirs and not [name for name in ours if ".experts." in name]


def test_all_linear_leaves_granites_experts_alone_as_in_peft():
    on_ranks(2, adapt_all_linear_layers)
