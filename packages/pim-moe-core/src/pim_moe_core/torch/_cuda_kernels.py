"""One function for each kernel in kernels/. Tensors are contiguous, and weights float32.

A result of P rows leaves those of unused places unwritten.
"""

import os

import torch
from torch import Tensor

from fng.cuda import Kernel, launch, launch_on_rows, row_macros
from fng.torch import dtype_name, gpu
from pim_moe_core import _cuda_sources as sources
from pim_moe_core._formats import BLOCKS, TURNS, Part
from pim_moe_core.torch._cuda_ids import Check
from pim_moe_core.torch._packed import Packed, detail_of
from pim_moe_core.torch._route import Route

_EXPANDERS = 128  # threads in a block
_FLOATS = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


def is_atomic() -> bool:
    """Whether sums may be added in any order."""
    if (choice := os.environ.get("PIM_MOE_COMBINE") or "ordered") not in ("ordered", "atomic"):
        raise ValueError(f"PIM_MOE_COMBINE is {choice!r}. Set it to ordered or atomic, or leave it unset.")
    return choice == "atomic" and not torch.are_deterministic_algorithms_enabled()


def route(ids: Tensor, num_experts: int, check: Check) -> Route:
    count = ids.numel()
    threads = sources.route_threads(count)
    places = torch.empty_like(ids, dtype=torch.int32)
    offsets, pairs = places.new_empty(num_experts + 1), places.new_empty(count)
    if count:
        results = offsets.data_ptr(), pairs.data_ptr(), places.data_ptr(), check.bad_ids, check.blank
        launch(sources.ROUTE, gpu.current_stream(ids.device), num_experts + 1, threads, ids.data_ptr(), count, *results)
        check.queued()
    else:
        offsets.zero_()
    return Route(offsets, pairs, places)


def gather(x: Tensor, route: Route) -> Tensor:
    """[P, H]: the token of each place, from x [T, H]."""
    out = x.new_empty(route.tokens * route.top_k, x.shape[1])
    _launch(sources.GATHER, out.shape, (out, x), route.pairs.data_ptr(), route.top_k)
    return out


def gather_backward(d_out: Tensor, route: Route) -> Tensor:
    return sum_places(d_out, route, torch.ones_like(route.pairs, dtype=torch.float32))


def swiglu(rows: Tensor, route: Route) -> Tensor:
    """[P, F] from rows [P, 2F], gate first."""
    count, width = rows.shape
    out = rows.new_empty(count, width // 2)
    _launch(sources.SWIGLU, out.shape, (out, rows), route.pairs.data_ptr())
    return out


def swiglu_backward(d_out: Tensor, rows: Tensor, route: Route) -> Tensor:
    d_rows = torch.empty_like(rows)
    _launch(sources.SWIGLU_BACKWARD, d_out.shape, (d_rows, d_out, rows), route.pairs.data_ptr())
    return d_rows


def sum_places(rows: Tensor, route: Route, weights: Tensor) -> Tensor:
    """[T, H]: the sum of each token's rows [P, H], by weights [T, K], which may also have the rows' dtype."""
    width = rows.shape[1]
    if not is_atomic():
        y = rows.new_empty(route.tokens, width)
        terms = route.places.data_ptr(), weights.data_ptr(), weights.dtype == torch.float32, route.top_k
        _launch(sources.SUM_PLACES_ORDERED, y.shape, (y, rows), *terms)
        return y
    weights = weights.float()
    sums = weights.new_zeros(route.tokens, width)
    arguments = sums.data_ptr(), route.pairs.data_ptr(), weights.data_ptr(), route.top_k
    _launch(sources.SUM_PLACES_ATOMIC, rows.shape, (rows,), *arguments)
    return sums.to(rows.dtype)


def sum_places_backward(d_y: Tensor, rows: Tensor, route: Route, weights: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of rows and of weights. An unused slot's weight gets 0."""
    d_rows, d_weights = torch.empty_like(rows), torch.zeros_like(weights)
    arguments = d_weights.data_ptr(), route.pairs.data_ptr(), weights.data_ptr(), route.top_k
    threads = None if is_atomic() else 32
    _launch(sources.SUM_PLACES_BACKWARD, rows.shape, (d_rows, d_y, rows), *arguments, threads=threads)
    return d_rows, d_weights


def expand(stack: Packed, dtype: torch.dtype) -> Tensor:
    """[B, outputs, inputs], from a stack that is not transposed."""
    out, count = stack.data.new_empty(stack.shape, dtype=dtype), len(stack.parts)
    sizes = [part.row_bytes for part in stack.parts]
    for matrix, data in zip(out, stack.data, strict=True):
        targets = [matrix[first::count] for first in range(count)] if TURNS in stack.format else matrix.chunk(count)
        for part, rows, target in zip(stack.parts, data.split(sizes, -1), targets, strict=True):
            _expand_part(part, rows, target)
    return out


def _expand_part(part: Part, rows: Tensor, out: Tensor) -> None:
    count, depth = out.shape
    if part.block:
        scales = rows[:, depth:].flatten().clone().view(torch.float32).view(count, -1)
        by_weight = scales.repeat_interleave(min(part.block[1], depth), 1)[:, :depth]
        out.copy_(rows[:, :depth].view(torch.float8_e4m3fn).float() * by_weight)
    elif part.name in _FLOATS:
        out.copy_(rows.flatten().clone().view(_FLOATS[part.name]).view(count, -1))
    else:
        macros = *row_macros(dtype_name(out.dtype), aligned=False), f"-DPIM_FORMAT={part.name}"
        blocks = -(-count * (part.row_bytes // BLOCKS[part.name][1]) // _EXPANDERS)
        buffers = out.data_ptr(), rows.data_ptr(), detail_of(part, out.device)
        sizes = count, depth, rows.stride(0), out.stride(0)
        launch(sources.EXPAND, gpu.current_stream(out.device), blocks, _EXPANDERS, *buffers, *sizes, macros=macros)


def _launch(
    kernel: Kernel,
    shape: torch.Size,
    tensors: tuple[Tensor, ...],
    *arguments: int,
    threads: int | None = None,
) -> None:
    blocks, width = shape
    stream, dtype = gpu.current_stream(tensors[0].device), dtype_name(tensors[0].dtype)
    buffers = tuple(map(Tensor.data_ptr, tensors))
    launch_on_rows(kernel, stream, dtype, blocks, width, buffers, *arguments, threads=threads)
