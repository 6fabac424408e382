"""Each CUDA kernel by itself, forward and backward, against plain torch."""

import pytest
import torch

from emulator import DEVICE, needs_real_gpu, on_a_gpu  # noqa: F401
from layers import DTYPES, assert_matches
from pim_moe_core.torch import _cuda_kernels as kernels
from pim_moe_core.torch import reference, route

TOKENS = [0, 1, 31, 32, 33, 1000]
every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
every_layout = pytest.mark.parametrize(
    ("tokens", "width", "shift"),
    [*((tokens, 64, 0) for tokens in TOKENS), (33, 1, 0), (33, 77, 0), (33, 64, 1), (33, 2056, 0)],
)


@pytest.fixture(params=["atomic", "default"])
def form(request, monkeypatch):
    monkeypatch.setenv("PIM_MOE_COMBINE", "" if request.param == "default" else "atomic")
    torch.use_deterministic_algorithms(request.param == "deterministic")
    yield
    torch.use_deterministic_algorithms(False)


def random_route(tokens, top_k=3):
    torch.manual_seed(tokens)
    ids = torch.randint(-1, 8, (tokens, top_k), device=DEVICE)
    routed = route(ids, 8)
    return ids, routed, routed.pairs >= 0


def random_rows(count, width, dtype, shift=0):
    """Rows that start `shift` elements after an aligned address."""
    return torch.randn(shift + count * width, device=DEVICE).to(dtype)[shift:].view(count, width)


def assert_routes_like_reference(ids, experts):
    routed = route(ids, experts)
    offsets, pairs = reference.route(ids, experts)
    assert torch.equal(routed.offsets, offsets)
    assert torch.equal(routed.pairs, pairs)
    places = torch.full_like(pairs, -1)
    places[pairs[pairs >= 0]] = torch.arange(int(offsets[-1]), dtype=torch.int32, device=DEVICE)
    assert torch.equal(routed.places.flatten(), places)


@pytest.mark.sanitized
@pytest.mark.parametrize("tokens", TOKENS)
@pytest.mark.parametrize("experts", [8, 31, 32, 33, 256])
@pytest.mark.parametrize("top_k", [1, 8])
def test_routing_equals_reference(tokens, experts, top_k):
    torch.manual_seed(tokens)
    ids = torch.randint(-1, experts, (tokens, top_k), device=DEVICE)
    assert_routes_like_reference(ids, experts)
    for everywhere in (-1, 0, experts - 1):
        assert_routes_like_reference(torch.full_like(ids, everywhere), experts)


@pytest.mark.parametrize(("tokens", "top_k", "experts"), [(5, 0, 4), (5, 2, 0), (1025, 1, 2000), (70001, 3, 5)])
def test_routing_at_the_extremes(tokens, top_k, experts):
    torch.manual_seed(0)
    assert_routes_like_reference(torch.randint(-1, experts, (tokens, top_k), device=DEVICE), experts)


@pytest.mark.sanitized
@every_dtype
@every_layout
def test_gather_and_its_backward(form, dtype, tokens, width, shift):
    _, routed, used = random_route(tokens)
    token = routed.pairs[used].long() // 3
    x = random_rows(tokens, width, dtype, shift)
    assert torch.equal(kernels.gather(x, routed)[used], x[token])

    d_out = random_rows(tokens * 3, width, dtype, shift)
    d_out[~used] = torch.nan
    expected = torch.zeros_like(x, dtype=torch.float64).index_add_(0, token, d_out[used].double())
    assert_matches(kernels.gather_backward(d_out, routed), expected, dtype)


@pytest.mark.sanitized
@pytest.mark.quick
@every_dtype
@every_layout
def test_swiglu_and_its_backward(dtype, tokens, width, shift):
    _, routed, used = random_route(tokens)
    rows, d_out = random_rows(tokens * 3, 2 * width, dtype, shift), random_rows(tokens * 3, width, dtype)
    exact = rows[used].double().requires_grad_()
    expected = reference.swiglu(exact)
    expected.backward(d_out[used].double())
    assert_matches(kernels.swiglu(rows, routed)[used], expected.detach(), dtype)
    assert_matches(kernels.swiglu_backward(d_out, rows, routed)[used], exact.grad, dtype)


def test_swiglu_is_accurate_over_the_whole_range():
    gates = torch.cat([torch.linspace(-100, 100, 4001), torch.tensor([-3e38, 3e38, 1e-20, torch.nan])]).to(DEVICE)
    routed = route(torch.zeros(len(gates), 1, dtype=torch.long, device=DEVICE), 1)
    out = kernels.swiglu(torch.stack([gates, torch.ones_like(gates)], dim=1), routed)
    expected = torch.nn.functional.silu(gates.double()).float()
    torch.testing.assert_close(out[:, 0], expected, rtol=1e-6, atol=1e-35, equal_nan=True)


@pytest.mark.sanitized
@every_dtype
@every_layout
def test_sum_places_and_its_backward(form, dtype, tokens, width, shift):
    ids, routed, used = random_route(tokens)
    rows, d_y = random_rows(tokens * 3, width, dtype, shift), random_rows(tokens, width, dtype)
    weights = torch.rand(tokens, 3, device=DEVICE)
    rows[~used], weights[ids < 0] = torch.nan, torch.nan

    pair = routed.pairs[used].long()
    exact_rows, exact_weights = rows[used].double().requires_grad_(), weights.double().requires_grad_()
    weighted = exact_weights.flatten()[pair, None] * exact_rows
    expected = torch.zeros_like(d_y, dtype=torch.float64).index_add(0, pair // 3, weighted)
    expected.backward(d_y.double())

    assert_matches(kernels.sum_places(rows, routed, weights), expected.detach(), dtype)
    d_rows, d_weights = kernels.sum_places_backward(d_y, rows, routed, weights)
    assert_matches(d_rows[used], exact_rows.grad, dtype)
    assert_matches(d_weights, exact_weights.grad, torch.float32)


def test_an_unknown_way_to_combine_is_refused(monkeypatch):
    monkeypatch.setenv("PIM_MOE_COMBINE", "fast")
    with pytest.raises(ValueError, match="PIM_MOE_COMBINE is 'fast'"):
        kernels.gather_backward(random_rows(3, 8, torch.float32), random_route(1)[1])


@pytest.mark.parametrize("form", ["default", "deterministic"], indirect=True)
def test_ordered_form_adds_in_slot_order_and_repeats(form):
    ids, routed, _ = random_route(1000, top_k=8)
    rows, d_y = random_rows(8000, 1024, torch.float32), random_rows(1000, 1024, torch.float32)
    weights = torch.ones(1000, 8, device=DEVICE)
    expected = torch.zeros_like(d_y)
    for slot in range(8):
        expected += rows[routed.places[:, slot]] * (ids[:, slot, None] >= 0)
    assert torch.equal(kernels.sum_places(rows, routed, weights), expected)

    first, *others = (kernels.sum_places_backward(d_y, rows, routed, weights)[1] for _ in range(10))
    assert all(torch.equal(other, first) for other in others)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("scale", [1.0, 1.5, 0.3])
def test_every_16_bit_value_is_read_and_rounded_as_torch_does(dtype, scale):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    routed = route(torch.tensor([[0]], device=DEVICE), 1)
    y = kernels.sum_places(values[None].to(DEVICE), routed, torch.tensor([[scale]], device=DEVICE))
    torch.testing.assert_close(y[0].cpu(), (values.float() * scale).to(dtype), rtol=0, atol=0, equal_nan=True)


@needs_real_gpu
def test_offsets_beyond_32_bits():
    if torch.cuda.mem_get_info()[0] < 12 * 2**30:
        pytest.skip("needs 12 GiB of free GPU memory")
    routed = route(torch.zeros(4100, 8, dtype=torch.long, device=DEVICE), 1)
    x = random_rows(4100, 2**16 + 1, torch.bfloat16)
    rows = kernels.gather(x, routed)
    assert rows.numel() > 2**31
    assert torch.equal(kernels.sum_places(rows, routed, torch.full((4100, 8), 0.125, device=DEVICE)), x)
