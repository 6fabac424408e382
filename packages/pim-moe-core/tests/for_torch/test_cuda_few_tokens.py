"""The two kernels that run a small batch's whole layer on CUDA."""

import pytest
import torch

from cuda_layers import GPT_OSS, READABLE, assert_two_layers_match, forget_grids, has_long_blocks, packed_layer, shifted
from emulator import DEVICE, REAL, capture, needs_real_gpu, on_a_gpu  # noqa: F401
from fng.torch import gpu
from layers import assert_matches, every_dtype, random_layer
from pim_moe_core.torch import Packed, _cuda_tiles, linear, moe, reference, route

# The emulator builds each anew, so it takes one for each way in which blocks lie in words, and for each decoder.
FORMATS = READABLE if REAL else ["int4", "mxfp4", "fp8", "fp8_32x32", "q8_0", "q4_k", "q6_k", "iq3_s"]


@pytest.fixture(autouse=True)
def without_tiles(monkeypatch):
    """As on an older GPU, so that these kernels take all that they can."""
    monkeypatch.setattr(_cuda_tiles, "reads", lambda *_: False)


@pytest.mark.sanitized
@pytest.mark.quick
@every_dtype
@pytest.mark.parametrize(
    "shape", [(3, 328, 40, 9, 3), (1, 1, 1, 1, 1), (2, 131, 97, 9, 2), (2, 64, 8, 16, 11), (1, 2056, 8, 2, 1)], ids=str
)
def test_two_launches_equal_the_reference(launches, dtype, shape):
    assert_two_layers_match(shape, dtype)
    assert len(launches) == 4


@pytest.mark.sanitized
@pytest.mark.quick
@pytest.mark.parametrize("format", FORMATS)
def test_packed_weights_are_read_as_they_lie(launches, format):
    hidden, width = (768, 256) if has_long_blocks(format) else (96, 160)
    for dtype in [torch.float32, *[torch.bfloat16, torch.float16] * (REAL or format == "int4")]:
        inputs, packed, values = packed_layer(format, 1 + REAL, hidden, width, 3, 2, dtype)
        inputs[1][0] = torch.tensor([2, 0])
        launches.clear()
        assert_matches(moe(*inputs, *packed), reference.moe(*inputs, *values), dtype)
        x, bias = inputs[0], values[0][0, :, 0].to(dtype)
        assert_matches(linear(x, packed[0][1], bias), x.double() @ values[0][1].double().T + bias, dtype)
        assert len(launches) == 3


@needs_real_gpu
@pytest.mark.parametrize(
    ("format", "hidden", "width"), [("mxfp4", 2880, 2880), ("fp8", 7168, 2048), ("int4", 7168, 2048)]
)
def test_the_widths_of_published_models(format, hidden, width):
    inputs, packed, values = packed_layer(format, 5, hidden, width, 2, 4, torch.bfloat16)
    assert_matches(moe(*inputs, *packed), reference.moe(*inputs, *values), torch.bfloat16)


def test_every_fp8_code_has_torchs_value():
    codes = torch.zeros(256, 16, dtype=torch.uint8)
    codes[range(256), [each % 16 for each in range(256)]] = torch.arange(256, dtype=torch.uint8)
    matrix = Packed(torch.cat([codes, torch.ones(256, 1).view(torch.uint8)], 1), "fp8", 16).to(DEVICE)
    expected = codes.view(torch.float8_e4m3fn).float().sum(1)
    found = linear(torch.ones(16, device=DEVICE), matrix).cpu()
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.sanitized
@pytest.mark.parametrize("moved", ["x", "weights", "bytes"])
def test_unaligned_tensors(moved):
    (x, *routing), packed, values = packed_layer("int4", 2, 64, 32, 4, 2, torch.float32)
    expected = reference.moe(x, *routing, *values)
    stacks = {
        "x": packed,
        "weights": map(shifted, values),
        "bytes": (each.with_data(shifted(each.data)) for each in packed),
    }
    assert_matches(moe(shifted(x) if moved == "x" else x, *routing, *stacks[moved]), expected, torch.float32)


@pytest.mark.parametrize("bad", [8, -2, 2**32, -(2**63)])
def test_a_bad_id_raises_and_does_no_harm(bad):
    x, ids, *rest = random_layer(4, 64, 32, 8, 2, device=DEVICE)
    spoiled = ids.clone()
    spoiled[3, 1] = bad
    with pytest.raises(ValueError, match=f"Token 3 has the expert id {bad},"):
        moe(x, spoiled, *rest)
    assert_matches(moe(x, ids, *rest), reference.moe(x, ids, *rest), torch.float32)


@pytest.mark.parametrize("tokens", [4, 40])
def test_ids_that_are_vouched_for_may_be_the_count_and_are_not_awaited(monkeypatch, tokens):
    x, ids, *rest = random_layer(tokens, 64, 32, 8, 2, torch.bfloat16, DEVICE)
    ids[0, 0] = -1
    marked = ids.masked_fill(ids < 0, 8)
    gpu.vouch_for(marked, 8)
    expected = moe(x, ids, *rest), route(ids, 8).places
    monkeypatch.delattr("pim_moe_core.torch._cuda_ids._awaiting")
    torch.testing.assert_close((moe(x, marked, *rest), route(marked, 8).places), expected, rtol=0, atol=0)


@pytest.mark.parametrize("format", ["int4", None])
def test_any_dtype_replays_from_a_graph_and_repeats_bit_for_bit(format):
    (x, ids, weights), packed, values = packed_layer("int4", 4, 64, 32, 8, 2, torch.float32)
    with capture() as graph:
        y = moe(x, ids, weights, *(packed if format else values))
    for _ in range(3):
        x.normal_()
        ids.random_(-1, 8)
        graph.replay()
        assert_matches(y, reference.moe(x, ids, weights, *values), torch.float32)
        assert torch.equal(y, moe(x, ids, weights, *(packed if format else values)))


def test_a_format_with_a_grid_is_captured_after_its_first_call():
    inputs, packed, values = packed_layer("iq3_s", 1, 256, 256, 2, 2, torch.float32)
    forget_grids()
    with pytest.raises(RuntimeError, match="Cannot capture the first call with iq3_s"), capture():
        moe(*inputs, *packed)
    moe(*inputs, *packed)
    with capture() as graph:
        y = moe(*inputs, *packed)
    inputs[1].fill_(1)
    graph.replay()
    assert_matches(y, reference.moe(*inputs, *values), torch.float32)


@needs_real_gpu
def test_the_second_kernel_never_reads_what_the_first_has_yet_to_write():
    """They overlap, and each layer's hidden rows lie where those of the layer before did."""
    x, ids, weights, *stacks = random_layer(8, 1024, 512, 32, 8, torch.bfloat16, DEVICE)
    inputs = [x.roll(step, 0) for step in range(8)]
    expected = [moe(each, ids, weights, *stacks) for each in inputs]
    with capture() as graph:
        results = [moe(each, ids, weights, *stacks) for each in inputs]
    for _ in range(200):
        graph.replay()
        assert all(map(torch.equal, results, expected))
    assert_matches(results[0], reference.moe(x, ids, weights, *stacks), torch.bfloat16)


@pytest.mark.parametrize("format", ["iq3_s", None])
def test_compiled_without_gradients(launches, format):
    torch.compiler.reset()
    forget_grids()
    inputs, packed, values = packed_layer("iq3_s", 2, 256, 256, 2, 2, torch.float32)
    how = {"mode": "reduce-overhead"} if REAL else {"backend": "aot_eager"}
    stacks, expected = packed if format else values, reference.moe(*inputs, *values, activation=GPT_OSS)
    compiled = torch.compile(lambda *batch: moe(*batch, *stacks, activation=GPT_OSS), fullgraph=True, **how)
    for _ in range(4):
        launches.clear()
        assert_matches(compiled(*inputs), expected, torch.float32)
    assert len(launches) == (0 if REAL else 2)  # on a GPU, torch's own graph has taken them over
