"""Packed weights on the CPU: their values, their products, and how they are made."""

import ctypes
import itertools
import math
import mmap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType, quants
from hypothesis import example, given, settings
from hypothesis import strategies as st

from layers import assert_matches, every_dtype, random_layer, transposed
from packed_layers import (
    EVERY_FORMAT,
    EVERY_LOOP,
    GGUF,
    assert_expands_exactly,
    assert_layer_matches,
    assert_product_is_exact,
    random_packed,
)
from pim_moe_core import cpu_paths, scratch_bytes, use_cpu_path
from pim_moe_core.torch import (
    QUANTIZED,
    ClampedSwiGLU,
    Packed,
    from_codes,
    linear,
    moe,
    quantize,
    reference,
    to_codes,
)

every_format = pytest.mark.parametrize("format", EVERY_FORMAT)
every_quantized = pytest.mark.parametrize("format", QUANTIZED)
GPT_OSS = ClampedSwiGLU(1.5, 1.702, 1.0, interleaved=True)


@pytest.fixture(params=cpu_paths())
def path(request):
    with use_cpu_path(request.param):
        yield


@pytest.mark.quick
@every_format
def test_weights_equal_an_independent_librarys_bit_for_bit(format, path):
    assert_expands_exactly(format)


@pytest.mark.parametrize("format", [name for name in GGUF if name not in ("f32", "f16", "bf16")])
def test_every_scale_is_read_as_the_library_reads_it(format, path):
    """Also denormal and huge ones. One that is not finite gives weights that are not finite either."""
    size = random_packed(format, 1, 256)[0].data.shape[1]
    data = torch.randint(256, (4000, size), dtype=torch.uint8)
    with np.errstate(all="ignore"):
        expected = torch.from_numpy(quants.dequantize(data.numpy(), GGMLQuantizationType[format.upper()]))
    found = Packed(data, format, 256).dequantize()
    assert torch.equal(*(each.where(each.isfinite(), math.inf) for each in (found, expected)))


def test_every_fp8_code(path):
    codes = torch.arange(256, dtype=torch.uint8)[None]
    found = from_codes("fp8", codes, torch.full((1, 2), 0.3), 256).dequantize()
    torch.testing.assert_close(found, codes.view(torch.float8_e4m3fn).float() * 0.3, rtol=0, atol=0, equal_nan=True)


def test_every_fp8_code_in_a_product(path):
    codes = torch.arange(256, dtype=torch.uint8).masked_fill(torch.arange(256) % 128 == 127, 0).view(2, 128)
    found = linear(torch.eye(128, dtype=torch.bfloat16), from_codes("fp8", codes, torch.ones(2, 1), 128)).T.float()
    values = codes.view(torch.float8_e4m3fn).float()
    assert ((found - values).abs() <= (values.abs() < 1 / 8) / 64).all()


@every_format
def test_products_are_exact(format, path):
    for inputs in 544, 768:
        assert_product_is_exact(format, [1, 0, 2, 3, 7, 30], 117, inputs)


@pytest.mark.parametrize("format", EVERY_LOOP)
@every_dtype
def test_every_block_size(format, dtype, path):
    assert_product_is_exact(format, [*range(34), 143, 144, 145], 19, 300 if dtype == torch.float16 else 256, dtype)
    assert_product_is_exact(format, [1, 9], 33, 13 * 1024, dtype)


@pytest.mark.parametrize("format", ["int4", "int8", "q4_k", "q6_k", "q2_k"])
def test_few_rows_by_any_number_of_outputs(format, path):
    for outputs in *range(1, 10), 31, 35, 97:
        assert_product_is_exact(format, [1, 2, 5, 8], outputs, 768)


@pytest.mark.parametrize("format", ["int8", "q8_0", "q6_k", "q5_0", "q5_1", "q4_0", "iq4_nl"])
def test_the_largest_codes_by_the_largest_rows_do_not_saturate(format, path):
    like, _ = random_packed(format, 16, 256)
    x = torch.tensor([[1.0] * 256, [-1.0] * 256, [1.0, 0.5] * 128, [1.0, 1, -1, -1] * 64], dtype=torch.bfloat16)
    for byte in 0x00, 0x7F, 0x80, 0xFF:
        data = torch.full_like(like.data, byte).view(16, 1 if format == "q6_k" else 8, -1)
        data[..., [-2, -1] if format == "q6_k" else [0, 1]] = torch.tensor([0, 0x3C], dtype=torch.uint8)
        data[..., 2 : 2 + 2 * (format == "q5_1")] = 0
        packed = like.with_data(data.flatten(1))
        for rows in x, x[:1], x[1:2]:
            assert_matches(linear(rows, packed), rows.double() @ packed.dequantize().double().T, torch.bfloat16, 1)


@pytest.mark.parametrize(("format", "size", "head"), [("mxfp4", 17, [127]), ("q4_k", 144, [0, 0x3C, 0, 0])])
def test_one_row_does_not_saturate_the_sum_of_a_whole_group(format, size, head, path):
    like, _ = random_packed(format, 16, 256)
    for byte, sign in itertools.product((0x77, 0xFF), (1.0, -1.0)):
        data = torch.full_like(like.data, byte).view(16, -1, size)
        data[..., : len(head)] = torch.tensor(head, dtype=torch.uint8)
        packed, x = like.with_data(data.flatten(1)), torch.full((1, 256), sign, dtype=torch.bfloat16)
        assert_matches(linear(x, packed), x.double() @ packed.dequantize().double().T, torch.bfloat16, 1)


@pytest.mark.parametrize(
    "formats", [("iq2_xxs",) * 2, ("iq3_xxs",) * 2, ("iq4_xs",) * 2, ("q4_k", "q8_0"), ("iq4_nl", "q6_k")]
)
def test_rows_of_one_sign_do_not_overflow_tables_or_joined_formats(formats, path):
    (first, first_values), (second, second_values) = (random_packed(format, 32, 256) for format in formats)
    values, x = (
        torch.cat([first_values, second_values]).double(),
        torch.tensor([[1.0], [-1.0]]).expand(2, 256).bfloat16(),
    )
    for rows in x, x[:1]:
        missed = linear(rows, Packed.joined(first, second)) - rows.double() @ values.T
        assert (missed.abs() <= 0.02 * values.abs().sum(1)).all()


@pytest.mark.quick
@every_format
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_layer_and_gradients_equal_reference(format, dtype):
    assert_layer_matches([format] * 3, (40, 256, 100, 5, 2), dtype)


@every_dtype
@pytest.mark.parametrize(
    "formats", [("q4_k", "q6_k", "q5_0"), ("f16", "q8_0", "bf16"), ("fp8", "int4", "fp8"), ("mxfp4",) * 3], ids="+".join
)
@pytest.mark.parametrize("gate", [None, GPT_OSS, ClampedSwiGLU(1.0), reference.swiglu])
def test_gate_and_up_may_differ_in_format(formats, gate, dtype, path):
    options = {"activation": gate} if gate else {}
    for shape in (3, 288, 101, 4, 2), (90, 96, 224, 2, 2):
        # At a clamp, rounding may switch a gradient off.
        if dtype == torch.float32 or not isinstance(gate, ClampedSwiGLU):
            assert_layer_matches(formats, shape, dtype, **options)
        else:
            assert_layer_matches(formats, shape, dtype, activation=gate._replace(limit=math.inf))


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.sampled_from(EVERY_FORMAT), st.integers(0, 40), st.integers(1, 300), st.integers(1, 300), st.integers(1, 4))
@example("q5_1", 1, 1, 277, 3)  # the gradient of x cancels to a thousandth of its largest term
def test_any_shape(format, tokens, hidden, width, experts):
    assert_layer_matches([format] * 3, (tokens, hidden, width, experts, 2), torch.float32)
    assert_product_is_exact(format, [tokens, 1], width, hidden)


@every_dtype
@pytest.mark.parametrize("flip", [False, True])
@pytest.mark.parametrize("gate", [GPT_OSS, ClampedSwiGLU(0.5)])
def test_clamped_gates_run_in_the_kernel_on_ordinary_weights(dtype, flip, gate, path, monkeypatch):
    def plain(rows):
        g, u = rows.unflatten(-1, (-1, 2)).unbind(-1) if gate.interleaved else rows.chunk(2, -1)
        g = g.clamp(max=gate.limit)
        return g / (1 + (-gate.alpha * g).exp()) * (u.clamp(-gate.limit, gate.limit) + gate.offset)

    monkeypatch.setattr(ClampedSwiGLU, "__call__", None)
    for shape in (1, 64, 3300, 3, 2), (70, 33, 101, 2, 2):
        x, ids, weights, *stacks = random_layer(*shape, dtype)
        stacks, bias = [transposed(each) if flip else each for each in stacks], torch.randn(stacks[0].shape[:2]).to(x)
        expected = reference.moe(x, ids, weights, *stacks, plain, bias)
        assert_matches(moe(x, ids, weights, *stacks, activation=gate, gate_up_bias=bias), expected, dtype)


@pytest.mark.parametrize("format", ["int4", "int8", "mxfp4"])
def test_huge_weights_by_tiny_rows_stay_finite(format, path):
    packed = quantize(torch.full((16, 256), 1e36), format)
    for rows in 1, 8, 9:
        x = torch.full((rows, 256), 1e-10, dtype=torch.bfloat16)
        assert_matches(linear(x, packed), x.double() @ packed.dequantize().double().T, torch.bfloat16)


@pytest.mark.parametrize("format", EVERY_LOOP)
def test_outliers_stay_finite_and_a_nan_spoils_only_its_token(format, path):
    packed, values = random_packed(format, 40, 256)
    x = torch.randn(5, 256).bfloat16()
    x[0, :32], x[1], x[2], x[3, 7] = 3e30, 1e-39, 0, math.nan
    for y in linear(x, packed), torch.stack([linear(row, packed) for row in x]):
        assert y[3].isnan().all() and y[1:3].abs().max() < 1e-30
        for row in 0, 4:
            assert_matches(y[row], x[row].double() @ values.double().T, torch.bfloat16)


@every_format
def test_nothing_is_read_past_the_last_row(format, path):
    for outputs in 32, 5:
        packed, _ = random_packed(format, outputs, 256)
        end = -(-packed.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
        memory = torch.frombuffer(mmap.mmap(-1, end + mmap.PAGESIZE), dtype=torch.uint8)
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.data_ptr() + end), mmap.PAGESIZE, 0) == 0
        moved = packed.with_data(memory[end - packed.nbytes : end].view_as(packed.data).copy_(packed.data))
        x = torch.randn(2, 256).bfloat16()
        for rows in x, x[:1]:
            assert torch.equal(linear(rows, moved), linear(rows, packed))
        assert torch.equal(moved.dequantize(), packed.dequantize())


@pytest.mark.parametrize("sizes", [(50, 200, 150), (8, 512, 256)])
def test_any_number_of_threads_and_of_stacks_gives_the_same_bits(sizes):
    x, ids, weights, *stacks = random_layer(*sizes, 6, 3, torch.bfloat16)
    gate_up, down = (quantize(stack, "int4") for stack in stacks)
    expected, threads = moe(x, ids, weights, gate_up, down), torch.get_num_threads()
    try:
        for count in 1, 3, 7:
            torch.set_num_threads(count)
            parts = ([each[:0], each[:count], each[count:]] for each in (gate_up, down))
            assert torch.equal(moe(x, ids, weights, *parts), expected)
    finally:
        torch.set_num_threads(threads)


def test_linear_takes_any_batch_and_works_under_autocast_and_compile():
    packed, values = random_packed("q8_0", 24, 64)
    x, bias = torch.randn(2, 3, 64, requires_grad=True), torch.randn(24, requires_grad=True)
    expected = torch.nn.functional.linear(x, values, bias)
    for function in linear, torch.compile(linear, backend="aot_eager", fullgraph=True):
        y = function(x, packed, bias)
        torch.testing.assert_close(y, expected)
        gradients = (torch.autograd.grad(each.square().sum(), (x, bias), retain_graph=True) for each in (y, expected))
        torch.testing.assert_close(*gradients)
    with torch.no_grad():
        torch.testing.assert_close(linear(x[0, 0], packed, bias), expected[0, 0])
        assert linear(x[:0], packed).shape == (0, 3, 24)
        with torch.autocast("cpu"):
            assert_matches(linear(x, packed, bias), expected.double(), torch.bfloat16)


def test_a_tall_matrix_needs_little_scratch_on_the_way_back():
    def run():
        packed, values = random_packed("q8_0", 50_000, 32)
        x, bias, before = torch.randn(3, 32, requires_grad=True), torch.randn(50_000), scratch_bytes()
        y = linear(x, packed, bias)
        assert_matches(y.detach(), x.detach().double() @ values.double().T + bias, torch.float32)
        assert_matches(torch.autograd.grad(y.sum(), x)[0], values.double().sum(0).expand(3, -1), torch.float32)
        return (scratch_bytes() - before) / torch.get_num_threads()

    with ThreadPoolExecutor(1) as fresh:  # a thread has scratch of its own
        assert fresh.submit(run).result() < 10 << 20


@pytest.mark.parametrize(("format", "peer"), [("int4", "Q4_0"), ("int8", "Q8_0"), ("mxfp4", "MXFP4")])
def test_quantizing_loses_no_more_than_the_librarys_rounding(format, peer):
    weights, kind = torch.randn(3, 64, 256) * torch.rand(3, 64, 1), GGMLQuantizationType[peer]
    theirs = torch.from_numpy(quants.dequantize(quants.quantize(weights.numpy(), kind), kind))
    packed = quantize(weights, format)
    assert (packed.format, packed.shape) == (format, weights.shape)
    assert packed.nbytes == quants.quantize(weights.numpy(), kind).nbytes
    assert (packed.dequantize() - weights).norm() < (theirs - weights).norm()


@every_quantized
@every_dtype
def test_quantizing_is_near_for_any_layout_and_size_and_alike_on_all_paths(format, dtype):
    weights = torch.randn(2, 130, 300).to(dtype)
    packed, limit = quantize(weights, format), {"int8": 0.006, "fp8": 0.03, "int4": 0.09, "mxfp4": 0.12}[format]
    for factor in (1, 0) if dtype == torch.float16 else (1, 0, 2.0**-80, 2.0**100):
        scaled = weights * factor
        assert (quantize(scaled, format).dequantize().double() - scaled).norm() <= limit * scaled.double().norm()
    for path in cpu_paths():
        with use_cpu_path(path):
            assert torch.equal(quantize(transposed(weights)[1], format).data, packed.data[1])


@pytest.mark.parametrize("format", ["int4", "int4_f32", "q4_0", "int8", "int8_f32", "q8_0", "mxfp4", "fp8_16x12"])
def test_codes_and_scales_make_the_same_bytes_again(format):
    packed, _ = random_packed(format, 2, 5, 70)
    assert torch.equal(from_codes(format, *to_codes(packed), 70).data, packed.data)


@every_quantized
@pytest.mark.parametrize("value", [math.nan, -math.inf])
def test_weights_that_are_not_finite_are_refused(format, value):
    weights = torch.randn(4, 64)
    weights[3, 40] = value
    with pytest.raises(ValueError, match="infinite or NaN"):
        quantize(weights, format)


def test_bad_arguments_raise():
    x, ids, weights, *stacks = random_layer(3, 64, 32, 2, 1)
    gate_up, down = (quantize(stack, "int4") for stack in stacks)
    for error, message, call in [
        (ValueError, "Cannot quantize to 'q4_k'.*int8, int4", lambda: quantize(stacks[0], "q4_k")),
        (TypeError, "is a Packed", lambda: quantize(down, "int8")),
        (ValueError, r"shape \[64\]", lambda: quantize(x[0], "int8")),
        (ValueError, "no packed format 'q9'", lambda: Packed(down.data, "q9", 32)),
        (ValueError, "64 weights take 36 bytes", lambda: Packed(down.data, "int4", 64)),
        (ValueError, "strides", lambda: down.with_data(down.data[:, ::2])),
        (TypeError, "uint8", lambda: Packed(x, "int4", 64)),
        (IndexError, "whole matrices", lambda: down[0][0]),
        (ValueError, r"Pass \[E, 64, F\]", lambda: moe(x, ids, weights, gate_up, down.mT)),
        (ValueError, "mixes", lambda: moe(x, ids, weights, [gate_up[:1], quantize(stacks[0][1:], "int8")], down)),
        (ValueError, "shape", lambda: moe(x, ids, weights, gate_up[0], down)),
        (ValueError, "shape", lambda: moe(x[:, :32], ids, weights, gate_up, down)),
        (TypeError, "float64", lambda: moe(x.double(), ids, weights, gate_up, down)),
        (ValueError, "shape", lambda: linear(x, down[0])),
        (TypeError, "one matrix", lambda: linear(x, gate_up)),
    ]:
        with pytest.raises(error, match=message):
            call()
