"""A layer or a dense matrix without gradients, in a few launches that any graph can hold: which kernels take it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pim_moe_core.torch import _cuda_few, _cuda_tiles
from pim_moe_core.torch._cuda_stacks import is_readable
from pim_moe_core.torch._packed import Packed

# few_rows.cu reads an expert anew for each pair. Where tiles cannot run, it is best up to so many for each expert.
_MOST_PLAIN, _MOST_PACKED = 2, 16
# One matrix has too few tiles to fill a GPU, so they pay only beyond so many tokens.
_FEW_FOR_ONE = 4


def layer_for(pairs: int, gate_up: list[Any], down: list[Any], x: Tensor) -> Callable[..., Tensor] | None:
    """The `moe` of `_cuda_few` or `_cuda_tiles`, unless separate steps are needed or quicker. It can be traced."""
    if len(gate_up) != 1 or len(down) != 1:
        return None
    (first,), (second,), dtype = gate_up, down, x.dtype
    # A trace holds the op at every size, so that it needs no guard on the batch.
    is_due = torch.compiler.is_dynamo_compiling() or pairs > first.shape[0]
    if is_due and _takes_tiles(first, pairs, dtype) and _takes_tiles(second, pairs, dtype):
        return _cuda_tiles.moe
    return _cuda_few.moe if _takes_few(first, pairs, dtype) and _takes_few(second, pairs, dtype) else None


def linear(x: Tensor, stack: Packed, bias: Tensor | None) -> Tensor | None:
    """x [T, inputs] by a stack of one matrix, if these kernels take it."""
    if len(x) > _FEW_FOR_ONE and _takes_tiles(stack, len(x), x.dtype):
        return _cuda_tiles.matmul(x, None, [stack], bias)
    return _cuda_few.linear(x, stack, bias) if _takes_few(stack, len(x), x.dtype) else None


def _takes_few(stack: Tensor | Packed, pairs: int, dtype: torch.dtype) -> bool:
    most = _MOST_PACKED if isinstance(stack, Packed) else _MOST_PLAIN
    return 0 < pairs <= stack.shape[0] * most and is_readable(stack, dtype)


def _takes_tiles(stack: Tensor | Packed, pairs: int, dtype: torch.dtype) -> bool:
    is_due = torch.compiler.is_dynamo_compiling() or _cuda_tiles.is_quicker(stack, pairs, stack.shape[0])
    return is_due and _cuda_tiles.reads(stack, pairs, dtype)
