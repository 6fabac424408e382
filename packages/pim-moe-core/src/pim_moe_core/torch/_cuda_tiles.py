"""Routed rows on the tensor cores, by the kernels of tiles.cu. What follows from the shapes is worked out once."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from fng.cuda import Kernel, Launch, prepare, row_geometry, row_macros
from fng.torch import dtype_name, gpu
from pim_moe_core import _cuda_sources as sources
from pim_moe_core.torch._cuda_ids import checking
from pim_moe_core.torch._cuda_stacks import Matrices, address_of, described, is_readable, numbers_of, start_of
from pim_moe_core.torch._gate import ClampedSwiGLU
from pim_moe_core.torch._packed import Packed

# Each tile reads its expert anew. That beats a library's matmul up to so many rows for each expert.
_MOST_PLAIN, _MOST_PACKED = 64, 2048
# With up to so many products, the host takes longer to call the library than the tiles do for some more rows.
_MOST_BRIEF, _BRIEF_PRODUCTS = 256, 2**33
_MOST_VALUES = 2**35  # the kernels count the rows' chunks in 32 bits


def reads(stack: Tensor | Packed, rows: int, dtype: torch.dtype) -> bool:
    """Whether the kernels can multiply so many rows by this stack. It can be traced."""
    if dtype == torch.float32 or not is_readable(stack, dtype) or not 0 < rows * stack.shape[2] < _MOST_VALUES:
        return False
    if not isinstance(stack, Packed) and (start_of(stack) % 16 or stack.stride(0) % 8 or stack.shape[2] % 8):
        return False
    return gpu.major_version(stack.device) >= 8


def is_quicker(stack: Tensor | Packed, rows: int, experts: int) -> bool:
    if isinstance(stack, Packed):
        return rows <= experts * _MOST_PACKED
    _, outputs, depth = stack.shape
    return rows <= experts * (_MOST_BRIEF if rows * outputs * depth <= _BRIEF_PRODUCTS else _MOST_PLAIN)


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
    """The whole layer in four kernels, for stacks that it `reads`. The weights are float32, or of x's dtype."""
    (tokens, top_k), device, x = ids.shape, x.device, _aligned(x)
    (first, first_at), (second, second_at), count = described(gate_up), described(down), tokens * top_k
    route, up, project, add = _layer(first, second, tokens, top_k, x.dtype, weights.dtype, gate, device)
    # One buffer holds the rows of both matmuls and then the route, since each costs as much time as a launch.
    scratch = x.new_empty(count * (second.depth + second.outputs + 4) + 2 * (first.experts + 1))
    y, stream, hidden = torch.empty_like(x), gpu.current_stream(device), scratch.data_ptr()
    rows = hidden + 2 * count * second.depth
    pairs = rows + 2 * count * second.outputs
    places, offsets = pairs + 4 * count, pairs + 8 * count
    with checking(ids, first.experts) as (bad_ids, blank, queued):
        route(stream, ids.data_ptr(), count, offsets, pairs, places, bad_ids, blank)
        queued()
        up(stream, hidden, x.data_ptr(), offsets, pairs, first_at, address_of(gate_up_bias))
        project(stream, rows, hidden, offsets, second_at, address_of(down_bias))
        add(stream, y.data_ptr(), rows, places, weights.data_ptr())
    return y


def matmul(
    rows: Tensor, offsets: Tensor | None, stacks: Sequence[Tensor | Packed], bias: Tensor | None = None
) -> Tensor:
    """As `grouped_matmul`, for stacks that it `reads`. One matrix needs no offsets, and may have a bias."""
    rows, stream, offsets_at = _aligned(rows), gpu.current_stream(rows.device), address_of(offsets)
    out, share = rows.new_empty(len(rows), stacks[0].shape[1]), len(rows) / sum(map(len, stacks))
    for matrices, address in map(described, stacks):
        launch = _matmul(matrices, len(rows), share, rows.dtype, rows.device)
        launch(stream, out.data_ptr(), rows.data_ptr(), offsets_at, address, address_of(bias))
        offsets_at += 4 * matrices.experts
    return out


def _aligned(rows: Tensor) -> Tensor:
    return rows.clone() if rows.data_ptr() % 16 else rows


@functools.lru_cache(maxsize=4096)
def _layer(
    first: Matrices,
    second: Matrices,
    tokens: int,
    top_k: int,
    dtype: torch.dtype,
    weights: torch.dtype,
    gate: ClampedSwiGLU,
    device: torch.device,
) -> tuple[Launch, Launch, Launch, Launch]:
    index, count = gpu.index_of(device), tokens * top_k
    packs, threads, macros = row_geometry(dtype_name(dtype), second.outputs, aligned=True)
    summing, share = (weights == torch.float32, top_k, packs), count / first.experts
    return (
        prepare(sources.ROUTE, index, first.experts + 1, sources.route_threads(count)),
        _prepared(sources.GATED_TILES, first, count, share, dtype, device, top_k, *numbers_of(gate), early=True),
        _prepared(sources.PLAIN_TILES, second, count, share, dtype, device, count, early=True),
        prepare(sources.SUM_PLACES_ORDERED, index, tokens, threads, *summing, macros=macros, early=True),
    )


@functools.lru_cache(maxsize=4096)
def _matmul(matrices: Matrices, count: int, share: float, dtype: torch.dtype, device: torch.device) -> Launch:
    return _prepared(sources.PLAIN_TILES, matrices, count, share, dtype, device, count, early=False)


def _prepared(
    kernel: Kernel,
    matrices: Matrices,
    count: int,
    share: float,
    dtype: torch.dtype,
    device: torch.device,
    *last: int,
    early: bool,
) -> Launch:
    """For `count` rows, of which an expert has `share` on average."""
    tile = sources.tile_for(matrices.part, share)
    across = -(-matrices.outputs // (tile.threads // 4 * tile.lines))
    macros = *row_macros(dtype_name(dtype), True), *sources.format_macros(matrices.part, matrices.aligned), *tile.macros
    blocks, fixed = (count // tile.tokens + matrices.experts) * across, (*matrices.sizes(device), matrices.experts)
    return prepare(
        kernel, gpu.index_of(device), blocks, tile.threads, *fixed, across, *last, macros=macros, early=early
    )
