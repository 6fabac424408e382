"""Random layers, and how close a kernel must come to the reference."""

import pytest
import torch

from pim_moe_core.torch import combine, down, matmul, moe, reference, route, up

# Of the largest value: fp32 sums, or a few roundings to the dtype.
TOLERANCE = {torch.float32: 1e-5, torch.bfloat16: 2**-6, torch.float16: 2**-9}
DTYPES = list(TOLERANCE)
# Packed weights take 16-bit rows as int8, whose step is twice that of bfloat16 at the largest of each 32 values.
TOLERANCE[torch.int8] = 2**-5
every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
every_layout = pytest.mark.parametrize("flip", [(False, False), (True, True)], ids=["row_major", "transposed"])


def unfused(**layer):
    return moe(**layer, activation=reference.swiglu)


def in_steps(x, expert_ids, weights, gate_up, down, gate_up_bias=None, down_bias=None):
    routed = route(expert_ids, len(down))
    hidden = reference.swiglu(up(x, routed, gate_up, gate_up_bias))
    return combine(matmul(hidden, routed, down, down_bias), routed, weights)


# Three ways to write one layer, which between them call every op.
FORMS = [moe, unfused, in_steps]
every_form = pytest.mark.parametrize("form", FORMS)


def random_layer(tokens, hidden, width, experts, top_k, dtype=torch.float32, device="cpu"):
    """The arguments of `moe`. Ids include -1, and a token may name one expert twice."""
    torch.manual_seed(tokens + hidden)
    x = torch.randn(tokens, hidden).to(dtype)
    gate_up = (torch.randn(experts, 2 * width, hidden) / hidden**0.5).to(dtype)
    down = (torch.randn(experts, hidden, width) / width**0.5).to(dtype)
    ids, weights = torch.randint(-1, experts, (tokens, top_k)), torch.rand(tokens, top_k)
    return tuple(tensor.to(device) for tensor in (x, ids, weights, gate_up, down))


def assert_matches(result, expected, dtype, least_scale=0):
    assert result.dtype == dtype
    largest = expected.abs().max().item() if expected.numel() else 0
    torch.testing.assert_close(result.double(), expected, rtol=0, atol=TOLERANCE[dtype] * max(largest, least_scale))


def transposed(stack):
    """The same values, lying as [E, inputs, outputs]."""
    return stack.mT.contiguous().mT


def trainable_layer(*shape, dtype=torch.float32, device="cpu", flip=(False, False), biased=True):
    """The arguments of `moe` by name, all needing gradients. `flip` says which stacks lie transposed."""
    x, ids, weights, *stacks = random_layer(*shape, dtype, device)
    gate_up, down = (transposed(stack) if flipped else stack for stack, flipped in zip(stacks, flip, strict=True))
    layer = {"x": x, "weights": weights, "gate_up": gate_up, "down": down}
    if biased:
        layer |= {f"{name}_bias": torch.randn(layer[name].shape[:2]).to(x) / 2 for name in ("gate_up", "down")}
    return {name: tensor.requires_grad_() for name, tensor in layer.items()} | {"expert_ids": ids}


def fixed_gradient(y):
    """Quarters, which every dtype holds exactly."""
    return torch.randint(-8, 9, y.shape, generator=torch.Generator().manual_seed(0)).to(y) / 4


def run_backward(function, layer, **options):
    """The result, as "y", and the gradient of each argument that needs one, for a fixed gradient of the result."""
    trained = {name: tensor for name, tensor in layer.items() if tensor.requires_grad}
    y = function(**layer, **options)
    gradients = torch.autograd.grad(y, list(trained.values()), fixed_gradient(y))
    return {"y": y.detach()} | dict(zip(trained, gradients, strict=True))


def exact(layer):
    return {
        name: tensor.detach().double().requires_grad_(tensor.requires_grad) if tensor.is_floating_point() else tensor
        for name, tensor in layer.items()
    }


def assert_all_match(results, expected, dtype, least_scale=0):
    """Each to the precision of `dtype`, in which the layer computed, whatever its own dtype."""
    assert results.keys() == expected.keys()
    for name, result in results.items():
        largest = expected[name].abs().max().item() if result.numel() else 0
        atol = TOLERANCE[dtype] * max(largest, least_scale)
        torch.testing.assert_close(
            result.double(), expected[name].double(), rtol=0, atol=atol, msg=f"{name}: {{}}".format
        )


def experts_of_every_size():
    """Batches of ids [T, 1] that give an expert to each size of block, and a few to sizes that are cut."""
    counts = torch.tensor([*range(146), 255, 256, 257, 289])
    return [torch.arange(len(some)).repeat_interleave(some)[:, None] for some in counts.split(15)]


def assert_steps_are_exact(ids, inputs, outputs, dtype, flip):
    """Small integers add up exactly in float32, so each result and gradient must be the reference's, rounded."""
    torch.manual_seed(inputs)
    (tokens, top_k), experts = ids.shape, max(ids.flatten().tolist(), default=0) + 2
    routed = route(ids, experts)

    def integers(*shape, dtype=dtype):
        return torch.randint(-3, 4, shape).to(dtype).requires_grad_()

    def by_pair(rows):
        return torch.cat([rows, rows.new_zeros(1, rows.shape[1])])[routed.places]

    def by_place(rows):
        return rows.flatten(0, 1)[routed.pairs]

    matrices = integers(experts, inputs, outputs).mT if flip else integers(experts, outputs, inputs)
    affine = {"matrices": matrices, "bias": integers(experts, outputs)}
    x, rows, weights = (
        integers(tokens, inputs),
        integers(len(routed.pairs), inputs),
        integers(tokens, top_k, dtype=torch.float32),
    )

    def plain_down(hidden, weights, **affine):
        return reference.combine(reference.matmul(by_pair(hidden), ids, **affine), ids, weights)

    for step, plain, given in (
        (up, lambda x, **affine: by_place(reference.up(x, ids, **affine)), {"x": x} | affine),
        (
            matmul,
            lambda rows, **affine: by_place(reference.matmul(by_pair(rows), ids, **affine)),
            {"rows": rows} | affine,
        ),
        (down, plain_down, {"hidden": rows, "weights": weights} | affine),
        (
            combine,
            lambda rows, weights: reference.combine(by_pair(rows), ids, weights),
            {"rows": rows, "weights": weights},
        ),
    ):
        results, expected = run_backward(step, given, route=routed), run_backward(plain, exact(given))
        for name, result in results.items():
            assert torch.equal(result, expected[name].to(result.dtype)), f"{name} of {step.__name__}"
