"""A small batch on CUDA, by the kernels of few_rows.cu. Whatever follows from the shapes alone is worked out once."""

import functools

import torch
from torch import Tensor

from fng.cuda import Launch, prepare, row_macros
from fng.torch import dtype_name, gpu
from pim_moe_core import _cuda_sources as sources
from pim_moe_core.torch._cuda_ids import checking
from pim_moe_core.torch._cuda_stacks import Matrices, address_of, described, numbers_of
from pim_moe_core.torch._gate import ClampedSwiGLU
from pim_moe_core.torch._packed import Packed

_WARP, _WARPS, _MOST_WARPS = 32, 4, 8


def moe(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Tensor | Packed,
    down: Tensor | Packed,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    gate: ClampedSwiGLU,
) -> Tensor:
    """For readable stacks. The weights are float32, or of x's dtype."""
    (tokens, top_k), device, dtype = ids.shape, x.device, x.dtype
    (first, first_at), (second, second_at), x_at = described(gate_up), described(down), x.data_ptr()
    up, add = _layer(first, second, tokens, top_k, dtype, weights.dtype, x_at % 16 == 0, gate, device)
    hidden, y = x.new_empty(tokens * top_k, second.depth), torch.empty_like(x)
    stream, ids_at, hidden_at = gpu.current_stream(device), ids.data_ptr(), hidden.data_ptr()
    with checking(ids, first.experts) as (bad_ids, blank, queued):
        up(stream, hidden_at, x_at, ids_at, bad_ids, blank, first_at, address_of(gate_up_bias))
        add(stream, y.data_ptr(), hidden_at, ids_at, weights.data_ptr(), second_at, address_of(down_bias))
        queued()
    return y


def linear(x: Tensor, stack: Packed, bias: Tensor | None) -> Tensor:
    """x [T, inputs] by a readable stack of one matrix."""
    (matrices, address), x_at = described(stack), x.data_ptr()
    y = x.new_empty(len(x), matrices.outputs)
    launch = _linear(matrices, len(x), x.dtype, x_at % 16 == 0, x.device)
    launch(gpu.current_stream(x.device), y.data_ptr(), x_at, address, address_of(bias))
    return y


@functools.lru_cache(maxsize=4096)
def _layer(
    first: Matrices,
    second: Matrices,
    tokens: int,
    top_k: int,
    dtype: torch.dtype,
    weights: torch.dtype,
    aligned: bool,
    gate: ClampedSwiGLU,
    device: torch.device,
) -> tuple[Launch, Launch]:
    index, pairs = gpu.index_of(device), tokens * top_k
    macros, rows, sizes = _reading(first, dtype, aligned, device)
    fixed = *sizes, pairs, top_k, first.experts, *numbers_of(gate)
    blocks = pairs * -(-first.outputs // (rows * _WARPS))
    up = prepare(sources.GATED_ROWS, index, blocks, _WARPS * _WARP, *fixed, macros=macros, early=True)

    macros, rows, sizes = _reading(second, dtype, aligned, device)
    fixed = *sizes, weights == torch.float32, tokens, top_k, second.experts
    blocks, threads = tokens * -(-second.outputs // rows), min(top_k, _MOST_WARPS) * _WARP
    return up, prepare(sources.SUMMED_ROWS, index, blocks, threads, *fixed, macros=macros, early=True)


@functools.lru_cache(maxsize=4096)
def _linear(matrices: Matrices, tokens: int, dtype: torch.dtype, aligned: bool, device: torch.device) -> Launch:
    macros, rows, sizes = _reading(matrices, dtype, aligned, device)
    blocks = tokens * -(-matrices.outputs // (rows * _WARPS))
    return prepare(sources.PLAIN_ROWS, gpu.index_of(device), blocks, _WARPS * _WARP, *sizes, tokens, macros=macros)


def _reading(
    matrices: Matrices, dtype: torch.dtype, aligned: bool, device: torch.device
) -> tuple[tuple[str, ...], int, tuple[int, ...]]:
    """The macros, the rows that a warp takes, and the sizes that all three kernels want."""
    aligned &= matrices.part is not None or matrices.aligned
    unit, rows = sources.unit_of(matrices.part, 16 // dtype.itemsize if aligned else 1)
    lanes = min(_WARP, 1 << (matrices.depth // unit - 1).bit_length())
    macros = *row_macros(dtype_name(dtype), aligned), *sources.format_macros(matrices.part, matrices.aligned)
    return macros, rows * _WARP // lanes, (*matrices.sizes(device), lanes)
