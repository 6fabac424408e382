"""transformers models with their experts on a mesh, against unpatched ones."""

import copy

import jax
import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.integrations.finegrained_fp8 import FP8Experts

from fluidic_expert_fabric import inject_fng_fabric_infrastructure_hook as inject
from jobs import on_ranks
from meshes import adapter_of, join_processes
from one_process import batch_of, gradients_of, mean_loss
from tiny_models import prompt_of, tiny_model


def assert_near(ours, theirs, tolerance):
    assert ours.keys() == theirs.keys()
    for name, expected in theirs.items():
        limit = tolerance * expected.abs().max().item()
        torch.testing.assert_close(
            ours[name], expected, rtol=0, atol=limit, msg=lambda text, name=name: f"{name}: {text}"
        )


def outcome(model, rank=1):
    model.zero_grad()
    output = model(**batch_of(rank))
    output.loss.backward()
    return {"logits": output.logits, **gradients_of(model)}


def greedy(model):
    return model.generate(prompt_of(1), max_new_tokens=6, do_sample=False)


def decode(model, routing, forced=None):
    """Greedy tokens and their logits. It fills `routing`, or else follows it and the `forced` tokens.

    A router turns a rounding error into another expert, so models can agree to rounding only on the same routing.
    """
    replay, start = iter(list(routing)), prompt_of(1).shape[1]

    def route(_, inputs):
        return routing.append(inputs[1:]) if forced is None else (inputs[0], *next(replay))

    layers = [part for name, part in model.named_modules() if name.endswith(".experts")]
    hooks = [layer.register_forward_pre_hook(route) for layer in layers]
    output = model.generate(
        prompt_of(1),
        max_new_tokens=6,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
        prefix_allowed_tokens_fn=None if forced is None else lambda row, text: [forced[row, len(text) - start]],
    )
    for hook in hooks:
        hook.remove()
    return output.sequences[:, start:], torch.stack(output.logits, 1)


@pytest.mark.parametrize("devices", [8, 16])
@pytest.mark.parametrize("family", ["mixtral", "deepseek_v3"])
def test_logits_gradients_and_tokens_equal_the_unpatched_models(family, devices, tmp_path):
    tiny_model(family).bfloat16().save_pretrained(tmp_path)
    results, plains = {}, {}
    for dtype in torch.float32, torch.bfloat16:
        plain, model = (
            AutoModelForCausalLM.from_pretrained(
                tmp_path, dtype=dtype, device_map="cpu", experts_implementation="eager"
            )
            for _ in range(2)
        )
        assert inject(model, adapter_of(8, devices // 8)) is model
        results[dtype] = outcome(model), outcome(plain)
        plains[dtype] = plain
        if dtype == torch.float32:
            assert torch.equal(greedy(model), greedy(plain))
    assert_near(*results[torch.float32], 1e-5)
    tokens, logits = decode(model, routing := [])
    exact, rounded = (decode(each, routing, tokens)[1] for each in plains.values())
    assert (logits - exact).norm() <= 2 * (rounded - exact).norm()
    # In bfloat16 a token may be another one only where transformers' own rounding is larger than the gap between them.
    assert (rounded.amax(-1) - rounded.gather(-1, tokens[..., None])[..., 0] <= (rounded - exact).abs().amax(-1)).all()
    # To rounding: no further from the float32 result than twice as far as transformers' own bfloat16 is.
    for name, exact in results[torch.float32][1].items():
        ours, theirs = ((each[name].float() - exact).norm() for each in results[torch.bfloat16])
        assert ours <= 2 * theirs, name


@pytest.mark.quick
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3_moe", {}),
        ("granitemoe", {"num_local_experts": 5}),
        ("mixtral", {"hidden_act": "gelu"}),
        ("mixtral", {"hidden_act": "gelu_pytorch_tanh"}),
    ],
)
def test_other_families_and_activations(family, changes):
    plain = tiny_model(family, **changes)
    assert_near(outcome(copy.deepcopy(inject(copy.deepcopy(plain), adapter_of(2, 4)))), outcome(plain), 1e-5)


# With the second, an expert's bytes are no multiple of 64, so the devices need copies.
@pytest.mark.parametrize(
    "sizes", [{}, {"hidden_size": 36, "head_dim": 8, "intermediate_size": 7}], ids=["shared", "copied"]
)
def test_training_follows_the_unpatched_model_while_a_device_fails(sizes):
    plain, adapter = tiny_model(num_hidden_layers=2, **sizes), adapter_of(2, 4)
    models = inject(copy.deepcopy(plain), adapter), plain
    optimizers = [torch.optim.AdamW(each.parameters(), lr=3e-3, eps=1e-4, fused=True) for each in models]
    text, history = torch.arange(1, 100)[None], []
    for step in range(20):
        adapter.healthy[0, 1] = step < 10
        tokens, losses = text[:, : 20 + 7 * step % 75], []
        for model, optimizer in zip(models, optimizers, strict=True):
            model.train()(tokens, labels=tokens).loss.backward()
            with torch.no_grad():  # served before and after an update that no version counter sees
                model.eval()(tokens)
                optimizer.step()
                losses.append(model(tokens, labels=tokens).loss)
            optimizer.zero_grad()
        torch.testing.assert_close(*losses, rtol=1e-4, atol=0)
        history.append(losses[0])
    assert history[-1] < history[0] / 2
    stack, _, _, sample = models[0].model.layers[0].mlp.experts.forward.weights[1]._held
    assert (stack.shared, sample is None) == (not sizes, not sizes)


@pytest.mark.quick
def test_fp8_experts_equal_their_converted_weights():
    plain = tiny_model("deepseek_v3", moe_intermediate_size=24).requires_grad_(False)
    model = copy.deepcopy(plain)
    for ours, theirs in zip(model.model.layers[1:], plain.model.layers[1:], strict=True):
        ours.mlp.experts = experts = FP8Experts(model.config, block_size=(8, 20)).requires_grad_(False)
        for name, weight in theirs.mlp.experts.named_parameters():
            scales, values = getattr(experts, f"{name}_scale_inv"), getattr(experts, name)
            factors = scales.uniform_(0.5, 2).repeat_interleave(8, 1).repeat_interleave(20, 2)[..., : weight.shape[2]]
            weight.copy_(values.copy_(weight / factors).float() * factors)
    for each in model, plain:
        each.model.embed_tokens.requires_grad_()
    inject(model, adapter_of(2, 4))
    assert_near(outcome(model), outcome(plain), 1e-5)
    assert torch.equal(greedy(model), greedy(plain))


def test_a_second_call_is_harmless_and_a_new_adapter_clears_the_old():
    model, first, second = tiny_model(), adapter_of(2, 4), adapter_of(1, 8)
    expected = greedy(model)
    assert torch.equal(greedy(inject(inject(model, first), first)), expected)
    assert inject(model, first) and first._buckets.programs
    assert torch.equal(greedy(inject(model, second)), expected)
    assert second._buckets.programs and not first._buckets.programs


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("gpt_oss", {}, "GptOssExperts has biases.*Use fef.shard"),
        ("llama4_text", {}, "a routing of its own"),
        ("mixtral", {"hidden_act": "mish"}, "the activation Mish"),
        ("llama", {}, "has no experts"),
    ],
)
def test_other_models_raise_and_stay_as_they_are(family, changes, message):
    model = tiny_model(family, **changes)
    with pytest.raises(ValueError, match=message):
        inject(model, adapter_of(2, 4))
    assert not any("forward" in vars(part) for part in model.modules())


def in_two_processes(rank):
    join_processes(rank)
    for shape in (1, 4), (2, 2):
        plain = tiny_model(num_hidden_layers=2)
        model = inject(copy.deepcopy(plain), adapter_of(*shape, buckets=(8, 12)))
        ours, expected = outcome(model, rank), outcome(plain, rank)
        plain.zero_grad()
        mean_loss(plain, 2).backward()
        expected |= {name: each for name, each in gradients_of(plain).items() if ".experts." in name}
        assert_near(ours, expected, 1e-5)
    jax.distributed.shutdown()


def test_two_processes_each_with_its_own_batch():
    on_ranks(2, in_two_processes)
