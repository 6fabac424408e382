"""Sharded transformers models against plain ones."""

import copy
import inspect

import pytest
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM

import fluidic_expert_fabric as fef
from jobs import FAMILIES, on_ranks, start_gloo
from tiny_models import assert_same_model, prompt_of, tiny_model


def shard_and_compare(rank, family, changes):
    whole = tiny_model(family, **changes)
    model = copy.deepcopy(whole)
    assert fef.shard(fef.shard(model, step_timeout=30)) is model
    assert_same_model(model, whole, rank)
    fef.close(model)
    return fef.rank(model), fef.world_size(model), len(model.model.layers[-1].get_parameter(down_of(model)))


def down_of(model):
    return next(name for name, _ in model.model.layers[-1].named_parameters() if name.endswith("experts.down_proj"))


@pytest.mark.quick
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("banks", [[8], [4, 4], [3, 3, 2]], ids=len)
def test_sharded_model_equals_plain_transformers(family, banks):
    assert on_ranks(len(banks), shard_and_compare, family, {}) == [
        (rank, len(banks), count) for rank, count in enumerate(banks)
    ]


def test_a_models_own_activation_is_called():
    on_ranks(2, shard_and_compare, "mixtral", {"hidden_act": "gelu"})


@pytest.mark.quick
@pytest.mark.parametrize("family", FAMILIES)
def test_experts_implementation_in_one_process(family, tmp_path):
    whole = tiny_model(family)
    whole.save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="fluidic")
    assert_same_model(model, whole, 2)


@torch.no_grad()
def test_transformers_id_for_no_expert_and_an_overridden_gate():
    model = tiny_model()
    experts = model.model.layers[0].mlp.experts
    inputs = torch.randn(2, 32), torch.tensor([[8, 1], [8, 8]]), torch.ones(2, 2)
    expected = experts(*inputs)
    model.set_experts_implementation("fluidic")
    torch.testing.assert_close(experts(*inputs), expected)
    experts._apply_gate = lambda rows: rows[:, :24] * 0
    assert not experts(*inputs).any()


@torch.no_grad()
def constant_experts(rank):
    model = tiny_model("deepseek_v3", routed_scaling_factor=2.5, norm_topk_prob=True)
    block = model.model.layers[1].mlp
    # For an input of ones, silu(32) * 1/32 is 1 in every hidden unit.
    block.experts.gate_up_proj[:, :20], block.experts.gate_up_proj[:, 20:] = 1, 1 / 1024
    block.experts.down_proj.fill_(1 / 20)
    block.shared_experts.forward = lambda x: torch.full_like(x, 10)
    fef.shard(model, step_timeout=30)
    y = block(torch.ones(1, 16, 32))
    fef.close(model)
    return y


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_routed_scale_and_shared_expert_count_once(ranks):
    for y in on_ranks(ranks, constant_experts):
        torch.testing.assert_close(y, torch.full((1, 16, 32), 12.5))


def evaluate_on_rank_0(rank):
    start_gloo()
    whole = tiny_model(num_local_experts=9)
    model = fef.shard(copy.deepcopy(whole), step_timeout=30)
    for _ in range(3 * (rank == 0)):
        with torch.inference_mode():
            torch.testing.assert_close(model.model(prompt_of(1))[0], whole.model(prompt_of(1))[0], rtol=1e-4, atol=1e-4)
    fef.serve(model)
    dist.barrier()
    assert_same_model(model, whole, rank)
    fef.close(model)


@pytest.mark.quick
def test_one_rank_works_while_the_others_serve():
    on_ranks(3, evaluate_on_rank_0)


def raise_outside_the_experts(rank):
    whole = tiny_model()
    model = fef.shard(copy.deepcopy(whole), step_timeout=30)
    prompt = prompt_of(0) + 1000 * rank
    with pytest.raises(IndexError if rank else fef.StepAborted, match="index out of range"):
        model(prompt)
    # The loss raises after the last exchange.
    with pytest.raises(IndexError if rank else fef.StepAborted, match="out of bounds"):
        model(prompt_of(0), labels=prompt)
    if rank:
        with pytest.raises(IndexError):
            model.generate(prompt, max_new_tokens=3)
    else:
        assert torch.equal(model.generate(prompt, max_new_tokens=3), whole.generate(prompt, max_new_tokens=3))
    assert_same_model(model, whole, rank)
    fef.close(model)


def test_an_error_elsewhere_in_the_model_leaves_no_peer_waiting():
    on_ranks(2, raise_outside_the_experts)


def exit_early(rank):
    whole = tiny_model()
    models = [fef.shard(copy.deepcopy(whole), step_timeout=30) for _ in range(2)]
    for model in models:  # which leaves a span open in each
        model(prompt_of(rank))
    for model in models[::-1] * 2 * rank:
        assert torch.equal(
            model.generate(prompt_of(0), max_new_tokens=3), whole.generate(prompt_of(0), max_new_tokens=3)
        )


def test_a_normal_exit_serves_every_model():
    on_ranks(2, exit_early)


@torch.no_grad()
def compiled_and_autocast(rank):
    whole = tiny_model(num_hidden_layers=1)
    model, prompt = fef.shard(copy.deepcopy(whole), step_timeout=300), prompt_of(rank)
    expected = whole(prompt).logits
    compiled = torch.compile(model, backend="eager") if rank else model  # which serves an eager peer
    torch.testing.assert_close(compiled(prompt).logits, expected, rtol=1e-4, atol=1e-4)
    experts, inputs = (
        model.model.layers[0].mlp.experts,
        (torch.randn(3, 32).bfloat16(), torch.tensor([[0, 7]] * 3), torch.ones(3, 2)),
    )
    with torch.autocast("cpu"):
        y = experts(*inputs)
    assert torch.equal(y, experts(inputs[0].float(), *inputs[1:]).bfloat16())
    fef.close(compiled)


def test_works_under_compile_and_autocast():
    on_ranks(2, compiled_and_autocast)


def shard_another_model(rank, family, changes, error, message):
    model = tiny_model(family, **changes) if rank else tiny_model()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(error if rank else fef.SetupError, match=message):
        fef.shard(model, step_timeout=30)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("family", "changes", "error", "message"),
    [
        ("llama", {}, ValueError, "LlamaForCausalLM has no experts.*Use a Mixture-of-Experts model"),
        ("mixtral", {"initializer_range": 0.1}, fef.SetupError, "checksum of their weights"),
        ("mixtral", {"num_hidden_layers": 2}, fef.SetupError, "expert layers: rank 0 has 3 and rank 1 has 2"),
    ],
)
def test_a_model_that_cannot_be_sharded_raises_on_all_and_stays_whole(family, changes, error, message):
    on_ranks(2, shard_another_model, family, changes, error, message)


def test_sharding_changes_only_that_model():
    whole = tiny_model()
    model = fef.shard(copy.deepcopy(whole))
    assert inspect.signature(model.forward) == inspect.signature(whole.forward)
    assert list(model.state_dict()) == list(whole.state_dict())
    assert model.config._experts_implementation == "eager"
    with pytest.raises(ValueError, match="not sharded"):
        fef.stats(whole)
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.deepcopy(model)
    with pytest.raises(ValueError, match="already sharded with another max_tokens"):
        fef.shard(model, max_tokens=4)
    with pytest.raises(TypeError, match="Cast it before sharding"):
        model.bfloat16()(prompt_of(0))
