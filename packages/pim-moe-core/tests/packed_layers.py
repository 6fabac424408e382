"""Packed weights of every format with what an independent library takes them for, and layers made of them."""

import numpy as np
import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, quants

from layers import assert_all_match, exact, run_backward
from pim_moe_core.torch import (
    FORMATS,
    Packed,
    fp8_format,
    from_codes,
    integer_format,
    moe,
    reference,
    route,
    to_codes,
    up,
)

GGUF = sorted(name for name in FORMATS if name.upper() in GGMLQuantizationType.__members__)
EVERY_FORMAT = [*sorted(FORMATS), "fp8_16x12", "fp8_32x32"]
# One for each loop that multiplies: by group, and by the size of the codes.
EVERY_LOOP = ["int4", "q5_1", "iq2_xxs", "int8", "q2_k", "q6_k", "iq2_xs", "fp8"]


def random_packed(format, *shape, seed=0):
    """Random bytes, and their weights in float32. Those are about as large as a layer's."""
    *rows, inputs = shape
    generator = torch.Generator().manual_seed(seed)

    def random_bytes(*size):
        return torch.randint(256, size, dtype=torch.uint8, generator=generator)

    if format in ("f32", "f16", "bf16"):
        dtype = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}[format]
        values = (torch.randn(shape, generator=generator) / inputs**0.5).to(dtype)
        return Packed(values.view(torch.uint8), format, inputs), values.float()
    if format in GGUF:
        kind = GGMLQuantizationType[format.upper()]
        weights, size = GGML_QUANT_SIZES[kind]
        # Blocks are drawn until their scales are sane, wherever the format keeps them.
        blocks = random_bytes(4000, size)
        with np.errstate(all="ignore"):
            values = torch.from_numpy(quants.dequantize(blocks.numpy(), kind))
        largest = values.abs().amax(1)
        sane = ((largest > 2e-3) & (largest < 0.3)).nonzero()[:, 0]
        chosen = sane[torch.randint(len(sane), (*rows, -(-inputs // weights)), generator=generator)]
        return Packed(blocks[chosen].flatten(-2), format, inputs), values[chosen].flatten(-2)[..., :inputs]
    if format.startswith("fp8"):
        height, width = map(int, format[4:].split("x")) if format != "fp8" else (128, 128)
        codes = random_bytes(*shape)
        codes[codes & 127 == 127] = 0
        scales = torch.rand(*rows, -(-inputs // width), generator=generator) / 2000
        values = codes.view(torch.float8_e4m3fn).float() * scales.repeat_interleave(width, -1)[..., :inputs]
        return from_codes(fp8_format((height, width)), codes, scales, inputs), values
    bits, dtype = int(format[3]), torch.float32 if format.endswith("f32") else torch.bfloat16
    integers = torch.randint(-(2 ** (bits - 1)), 2 ** (bits - 1), (*rows, inputs + inputs % 2), generator=generator)
    scales = (torch.randn(*rows, -(-inputs // 32), generator=generator) / 2**bits / 8).to(dtype)
    codes = integers[..., 0::2] + 8 + 16 * (integers[..., 1::2] + 8) if bits == 4 else integers
    values = integers[..., :inputs] * scales.float().repeat_interleave(32, -1)[..., :inputs]
    return from_codes(integer_format(bits, dtype), codes.to(torch.uint8), scales, inputs), values


def assert_expands_exactly(format):
    for shape in (2, 19, 768), (1, 37, 70):
        packed, values = random_packed(format, *shape)
        for dtype in torch.float32, torch.bfloat16:
            assert torch.equal(packed.dequantize(dtype), values.to(dtype))


def assert_product_is_exact(format, counts, outputs, inputs, dtype=torch.bfloat16):
    """Rows of whole numbers with one 127 among each 32 lose nothing as int8. So only the sums and the result round."""
    torch.manual_seed(inputs)
    ids = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))[:, None]
    packed, values = random_packed(format, len(counts), outputs, inputs)
    most = 15 if format.startswith(("iq4", "iq2", "iq3_xxs")) else 55
    x = torch.randint(-most, most + 1, (len(ids), inputs))
    x[::3] = most  # as near to an overflow of 16 bits as rows can come with their step unchanged
    beside = (torch.arange(inputs) % 32 < 16) & (torch.arange(inputs) % 4 < 2)  # in the lane of the 127
    x[:, beside] = -x[:, beside].abs()
    x[:, ::32] = 127
    x = (x * 2.0 ** torch.randint(-9, -4, (len(ids), inputs // 32 + 1)).repeat_interleave(32, 1)[:, :inputs]).to(dtype)
    found = up(x, route(ids, len(counts)), packed).double()
    expected, sizes = (reference.up(a, ids, b)[:, 0] for a, b in ((x, values), (x.abs(), values.abs())))
    rounded = reference.up(x, ids, values.to(dtype))[:, 0]  # by the loops for ordinary weights
    bound = 1e-5 * sizes + torch.finfo(dtype).eps * expected.abs()
    if format == "fp8" and inputs % 128 == 0:  # half a step of 13 bits for the rows, and a 64th for the codes
        steps = x.abs().unflatten(1, (-1, 128)).amax(2).repeat_interleave(128, 1).double() / 4095
        units = to_codes(packed)[1].repeat_interleave(128, 2) / 64
        bound += (reference.up(steps / 2, ids, values.abs()) + reference.up(x.abs(), ids, units))[:, 0]
    assert (((found - expected).abs() <= bound) | ((found - rounded).abs() <= bound)).all()


def assert_layer_matches(formats, shape, dtype, device="cpu", **options):
    """Forward with and without gradients, and backward, against the reference on the dequantized weights."""
    tokens, hidden, width, experts, top_k = shape
    torch.manual_seed(tokens)
    (gate, gate_values), (upper, up_values) = (
        random_packed(format, experts, width, hidden, seed=seed) for seed, format in enumerate(formats[:2])
    )
    down, down_values = random_packed(formats[2], experts, hidden, width)
    interleaved = getattr(options.get("activation"), "interleaved", False)
    values = torch.stack([gate_values, up_values], 2 if interleaved else 1).flatten(1, 2)
    trained = {
        "x": torch.randn(tokens, hidden),
        "weights": torch.rand(tokens, top_k),
        "gate_up_bias": torch.randn(experts, 2 * width) / 2,
        "down_bias": torch.randn(experts, hidden) / 2,
    }
    layer = {name: tensor.to(device, dtype).requires_grad_() for name, tensor in trained.items()}
    layer["expert_ids"] = torch.randint(-1, experts, (tokens, top_k)).to(device)
    plain = {"gate_up": values.to(device), "down": down_values.to(device)}
    expected = run_backward(reference.moe, exact(layer | plain), **options)
    layer |= {"gate_up": Packed.joined(gate, upper, interleaved).to(device), "down": down.to(device)}
    precision = torch.float32 if dtype == torch.float32 else torch.int8
    found = run_backward(moe, layer, **options)
    if tokens * hidden == 1:  # x's gradient is one sum, which may cancel and still carries the rounding of its terms
        terms = expected["gate_up_bias"] * plain["gate_up"][..., 0]
        assert_all_match({"x": found.pop("x")}, {"x": expected.pop("x")}, precision, terms.abs().max().item())
    assert_all_match(found, expected, precision)
    with torch.no_grad():
        assert_all_match({"y": moe(**layer, **options)}, {"y": expected["y"]}, precision)
