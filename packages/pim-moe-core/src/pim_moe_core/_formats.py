"""The packed formats' names and sizes. A row of a matrix is packed by itself, so rows can be moved as bytes."""

import re
from typing import Any, NamedTuple

from fng import require

# The weights and the bytes of a block. kernels/blocks.cuh and grids.cuh say what they hold.
BLOCKS = {
    "int4": (32, 18), "int4_f32": (32, 20), "int8": (32, 34), "int8_f32": (32, 36), "mxfp4": (32, 17),
    "q4_0": (32, 18), "q4_1": (32, 20), "q5_0": (32, 22), "q5_1": (32, 24), "q8_0": (32, 34), "iq4_nl": (32, 18),
    "q2_k": (256, 84), "q3_k": (256, 110), "q4_k": (256, 144), "q5_k": (256, 176), "q6_k": (256, 210),
    "iq1_s": (256, 50), "iq1_m": (256, 56), "iq2_xxs": (256, 66), "iq2_xs": (256, 74), "iq2_s": (256, 82),
    "iq3_xxs": (256, 98), "iq3_s": (256, 110), "iq4_xs": (256, 136), "f32": (1, 4), "f16": (1, 2), "bf16": (1, 2),
}  # fmt: skip
FORMATS = frozenset({*BLOCKS, "fp8"})
QUANTIZED = "int8", "int4", "mxfp4", "fp8"
# Between the formats of a joined matrix, whose two parts follow each other or take turns.
HALVES, TURNS = "+", "/"


class Part(NamedTuple):
    """What the kernels know of one format. `block` is that of FP8's scales."""

    name: str
    row_bytes: int
    block: tuple[int, int] | None = None


def parts_of(format: str, depth: int) -> tuple[Part, ...]:
    """One, or for a joined matrix two. A last block that the row does not fill is padded."""
    parts = []
    for name in format.replace(TURNS, HALVES).split(HALVES, 1):
        if name in BLOCKS:
            weights, size = BLOCKS[name]
            parts.append(Part(name, -(-depth // weights) * size))
        elif name == "fp8":
            parts.append(_fp8(depth, 128, 128))
        elif found := re.fullmatch(r"fp8_([1-9]\d{0,8})x([1-9]\d{0,8})", name):
            parts.append(_fp8(depth, int(found[1]), int(found[2])))
        else:
            raise ValueError(f"There is no packed format {name!r}. Use one of: {', '.join(sorted(FORMATS))}.")
    return tuple(parts)


def _fp8(depth: int, height: int, width: int) -> Part:
    return Part("fp8", depth + 4 * -(-depth // width), (height, width))


def line_bytes(format: str, depth: int) -> int:
    """The bytes of one row, or in a joined matrix of one row of each part."""
    return sum(part.row_bytes for part in parts_of(format, depth))


def fp8_format(block: tuple[int, int]) -> str:
    return "fp8" if tuple(block) == (128, 128) else "fp8_{}x{}".format(*block)


def grid_of(name: str) -> Any:
    """The format's patterns of 4 or 8 sizes, if it has any, as the words that grids.cuh describes."""
    if not re.match("iq[123]", name):
        return None
    numpy = require("numpy", needed_by=name)
    kind = getattr(require("gguf.quants", needed_by=name, install="gguf"), name.upper())
    kind.init_grid()
    numbers = numpy.searchsorted(kind.grid_map, kind.grid[0, 0]).astype(numpy.uint8)
    has_eight = numbers.shape[1] == 8
    words = (numbers[:, :4] | numbers[:, 4:] << 4 if has_eight else numbers).view(numpy.int32)[:, 0]
    folded = (words | words >> 16 << (2 if has_eight else 4)).astype(numpy.uint16)
    return numpy.concatenate([words, folded.view(numpy.int32)])
