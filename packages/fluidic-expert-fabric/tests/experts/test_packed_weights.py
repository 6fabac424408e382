"""A packed weight as other code meets it: a tensor with its values, which cannot be changed."""

import copy
import io

import pytest
import torch
from torch import nn

import fluidic_expert_fabric as fef
from pim_moe_core.torch import quantize

STAYS_PACKED = [
    lambda w: w[1], lambda w: w[1:], lambda w: w[1, 2:9], lambda w: w[:, ::2], lambda w: w[None], lambda w: w.mT,
    lambda w: w.mT[..., 3:], lambda w: w[0].t(), lambda w: w.chunk(2, 1)[1], lambda w: w.unbind()[2],
    lambda w: torch.cat([w, w], 1), lambda w: torch.stack([w[0], w[2]]), lambda w: w.clone(), lambda w: w.data,
    lambda w: w.to(torch.bfloat16), lambda w: w.contiguous(), lambda w: w[:1].squeeze(0), lambda w: w[:0],
    lambda w: w.index_select(1, torch.tensor([4, 0])),
]  # fmt: skip
EXPANDS = [
    lambda w: w * 2, lambda w: w[..., 5:], lambda w: w[0, 1], lambda w: w.view(6, 5, -1).transpose(0, 2),
    lambda w: w.sum(1), lambda w: w @ w.mT, lambda w: torch.cat([w, w], 2), lambda w: w.double(), lambda w: w[:, :0],
    lambda w: torch.zeros(w.shape).copy_(w), lambda w: w[torch.tensor([2, 0])], lambda w: torch.zeros_like(w),
    lambda w: torch.stack([w, w], -1), lambda w: w.flatten()[7], lambda w: w.permute(2, 0, 1).reshape(-1),
]  # fmt: skip
CHANGES = [
    lambda w: w.add_(1), lambda w: w.data.zero_(), lambda w: w[0].mul_(2), lambda w: w.view(-1)[3:].fill_(0),
    lambda w: w.__setitem__(0, 1.0), lambda w: w.copy_(torch.zeros(w.shape)), lambda w: nn.init.normal_(w),
    lambda w: setattr(w, "data", torch.zeros(w.shape)), lambda w: torch.add(w, 1, out=w),
    lambda w: torch._foreach_mul_([w], 2.0), lambda w: w.copy_(weight_in("int8")),
]  # fmt: skip


def weight_in(format="int4"):
    return fef.PackedWeight(quantize(torch.randn(3, 10, 64), format), torch.float32)


@pytest.mark.quick
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_every_use_gives_what_its_values_give(mode):
    weight = nn.Parameter(weight_in())
    values = weight.dequantize()
    for number, use in enumerate(STAYS_PACKED + EXPANDS):
        with mode():
            found = use(weight)
            assert isinstance(found, fef.PackedWeight) == (number < len(STAYS_PACKED)), number
            assert found.tolist() == use(values).tolist(), number


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_no_change_is_lost_in_silence(mode):
    weight = nn.Parameter(weight_in())
    before = weight.dequantize()
    for change in CHANGES:
        with mode(), pytest.raises(fef.FabricError, match="quantize=False"):
            change(weight)
    assert torch.equal(weight, before)
    for bare in weight.data_ptr, weight.detach().numpy, weight.untyped_storage:
        with pytest.raises(fef.FabricError, match=r"dequantize\(\)"):
            bare()


def test_no_graph_is_recorded_without_gradients():
    weight, x, target = weight_in()[0], torch.randn(2, 64, requires_grad=True), nn.Parameter(torch.zeros(10, 64))
    with torch.no_grad():
        assert not torch.mm(x, weight.t(), out=torch.empty(2, 10)).requires_grad
        assert torch.equal(target.copy_(weight), weight.dequantize())


def test_layers_run_on_it_and_pass_gradients_to_their_input_only():
    linear, embedding = nn.Linear(64, 10), nn.Embedding(10, 64)
    linear.weight = embedding.weight = nn.Parameter(weight_in()[0])
    values, ids, x = linear.weight.dequantize(), torch.tensor([[3, 9, 3]]), torch.randn(2, 64, requires_grad=True)
    assert torch.equal(embedding(ids), values[ids]) and embedding(ids[:, :0]).shape == (1, 0, 64)
    torch.testing.assert_close(linear(x), x @ values.T + linear.bias)
    torch.testing.assert_close(torch.autograd.grad(linear(x).sum(), x)[0], values.sum(0).expand(2, -1))
    for y in linear(x), embedding(ids):
        with pytest.raises(fef.FabricError, match="quantize=False"):
            y.sum().backward()
    with pytest.raises(IndexError):
        embedding(ids + 1)
    linear.weight.requires_grad_(False)
    linear(x).sum().backward()
    assert linear.bias.grad is not None


def test_a_module_with_it_can_be_cast_copied_and_pickled():
    module = nn.Linear(64, 10)
    module.weight = weight = nn.Parameter(weight_in("fp8")[0], requires_grad=False)
    assert module.to(torch.bfloat16).weight is weight and weight.dtype == torch.bfloat16
    torch.save({"state": module.state_dict(), "weight": weight}, file := io.BytesIO())
    loaded, twin = torch.load(io.BytesIO(file.getvalue())), copy.deepcopy(module)
    for other in twin.weight, loaded["weight"]:
        assert isinstance(other, nn.Parameter) and not other.requires_grad and torch.equal(other, weight)
    twin.weight.packed.data.zero_()
    assert not torch.equal(twin.weight, weight)
    twin.load_state_dict(loaded["state"])
    x = torch.randn(3, 64).bfloat16()
    assert torch.equal(twin(x), module(x))
