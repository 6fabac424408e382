"""Which stacks the kernels of few_rows.cu and tiles.cu can read where they lie, and what they must know of one."""

from array import array
from typing import NamedTuple

import torch
from torch import Tensor

from pim_moe_core._cuda_sources import unit_of
from pim_moe_core._formats import Part
from pim_moe_core.torch._gate import ClampedSwiGLU
from pim_moe_core.torch._packed import Packed, detail_of


class Matrices(NamedTuple):
    """All of a stack but its address.

    Attributes:
        aligned: whether every row starts at a multiple of 16 bytes.
    """

    part: Part | None
    experts: int
    outputs: int
    depth: int
    stride: int
    row_bytes: int
    aligned: bool

    def sizes(self, device: torch.device) -> tuple[int, ...]:
        """The numbers in PIM_STACK."""
        return self.stride, self.row_bytes, self.outputs, self.depth, detail_of(self.part, device) if self.part else 0


def is_readable(stack: Tensor | Packed, dtype: torch.dtype) -> bool:
    """Plain ones must be row-major. Packed rows must be whole blocks, and matrices whole words. It can be traced."""
    if not isinstance(stack, Packed):
        return stack.dtype == dtype and stack.stride()[1:] == (stack.shape[2], 1)
    (part, *others), data = stack.parts, stack.data
    unit, _ = unit_of(part, 1)
    if others or stack.transposed or unit == 1 or stack.depth % unit or (part.block and part.block[1] % unit):
        return False
    return not (start_of(data) % 4 or data.stride(0) % 4 or data.shape[1] * part.row_bytes % 4)


def start_of(tensor: Tensor) -> int:
    """A tracer has no address, and takes the tensor for an aligned one."""
    # Not is_compiling, which is true on every thread while one compiles.
    return 0 if torch.compiler.is_dynamo_compiling() else tensor.data_ptr()


def described(stack: Tensor | Packed) -> tuple[Matrices, int]:
    """With its address."""
    data, part = (stack.data, stack.parts[0]) if isinstance(stack, Packed) else (stack, None)
    (experts, outputs, depth), size, address = stack.shape, data.element_size(), data.data_ptr()
    stride, row_bytes = data.stride(0) * size, part.row_bytes if part else depth * size
    aligned = (address | stride | row_bytes) % 16 == 0
    return Matrices(part, experts, outputs, depth, stride, row_bytes, aligned), address


def address_of(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def numbers_of(gate: ClampedSwiGLU) -> tuple[int, ...]:
    """Those in PIM_GATE."""
    return *array("I", array("f", gate[:3]).tobytes()), gate.interleaved
