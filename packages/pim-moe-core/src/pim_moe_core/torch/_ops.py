"""The back ends' functions as `torch.library` ops, with the shapes of their results.

They trust the checks of the public functions, but not strides, which a hook on saved tensors may change. A route
arrives as its three tensors, and weights are float32. The rows' dtype is the computation's: biases have it, and
matrices are rounded to it. Rows of unused places are never read, and come out as zeros.
"""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.library import custom_op

from fng.torch import gpu
from pim_hbm_bypass.torch import empty_like_stack, stacks_of
from pim_moe_core.torch import _cpu, _cuda, _cuda_fused
from pim_moe_core.torch._gate import ClampedSwiGLU
from pim_moe_core.torch._packed import Packed
from pim_moe_core.torch._route import Route

# So that torch.compile captures no CUDA graph of them by itself.
# Whether a layer can be captured depends on its dtype and GPU.
_TAGS = (torch.Tag.cudagraph_unsafe,)


def back_end(tensor: Tensor) -> ModuleType:
    return _cuda if gpu.is_gpu(tensor.device) else _cpu  # check_tensor admits no other device


@custom_op("pim_moe::route", mutates_args=(), tags=_TAGS)
def route(ids: Tensor, num_experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """A `Route` of T * K places."""
    offsets, pairs, places = back_end(ids).route(ids.contiguous(), num_experts)
    return offsets, pairs, places


@route.register_fake
def _(ids: Tensor, num_experts: int) -> tuple[Tensor, Tensor, Tensor]:
    places = ids.new_empty(ids.shape, dtype=torch.int32)
    return places.new_empty(num_experts + 1), places.new_empty(ids.numel()), places


@custom_op("pim_moe::moe", mutates_args=(), tags=_TAGS)
def moe(
    x: Tensor,
    offsets: Tensor,
    pairs: Tensor,
    places: Tensor,
    weights: Tensor,
    gate_up: list[Tensor],
    down: list[Tensor],
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The SwiGLU layer's result [T, H], and for its backward the first matmul's [P, 2F]."""
    routed, biases = _route(offsets, pairs, places), (_dense(gate_up_bias), _dense(down_bias))
    y, gates = back_end(x).moe_keeping_gates(x.contiguous(), routed, weights.contiguous(), gate_up, down, *biases)
    return y, gates


@moe.register_fake
def _(
    x: Tensor, offsets: Tensor, pairs: Tensor, places: Tensor, weights: Tensor, gate_up: list[Tensor], *rest: object
) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(pairs.shape[0], gate_up[0].shape[1])


def fused(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Tensor | Packed,
    down: Tensor | Packed,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    gate: ClampedSwiGLU,
) -> Tensor:
    """The layer of `_cuda_fused` as an op, which has no gradient. Any graph can hold it."""
    stacks = [each.data if isinstance(each, Packed) else each for each in (gate_up, down)]
    formats = [each.format if isinstance(each, Packed) else "" for each in (gate_up, down)]
    numbers = [float(gate.limit), float(gate.alpha), float(gate.offset), float(gate.interleaved)]
    y: Tensor = _fused(x, ids, weights, *stacks, gate_up_bias, down_bias, *formats, numbers)
    return y


@custom_op("pim_moe::fused", mutates_args=(), tags=(torch.Tag.needs_exact_strides,))
def _fused(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    gate_up_format: str,
    down_format: str,
    gate: list[float],
) -> Tensor:
    first = Packed(gate_up, gate_up_format, x.shape[1]) if gate_up_format else gate_up
    second = Packed(down, down_format, first.shape[1] // 2) if down_format else down
    limit, alpha, offset, interleaved = gate
    biases, clamped = (_dense(gate_up_bias), _dense(down_bias)), ClampedSwiGLU(limit, alpha, offset, bool(interleaved))
    batch = x.contiguous(), ids.contiguous(), weights.contiguous()
    # Only now are the batch's size and the stacks' addresses known.
    if run := _cuda_fused.layer_for(ids.numel(), [first], [second], x):
        return run(*batch, first, second, *biases, clamped)
    return _cuda.moe(*batch, [first], [second], *biases, clamped)


@_fused.register_fake
def _(x: Tensor, *rest: object) -> Tensor:
    return x.new_empty(x.shape)


@custom_op("pim_moe::product", mutates_args=(), tags=_TAGS)
def product(
    rows: Tensor,
    offsets: Tensor,
    pairs: Tensor,
    places: Tensor,
    weights: Tensor | None,
    stacks: list[Tensor],
    bias: Tensor | None,
    from_tokens: bool,
    to_tokens: bool,
) -> Tensor:
    """Each place's row by its expert's matrix, plus its bias.

    At most one side has a row for each token: the input, which is then gathered, or the result, which is then
    summed by `weights`, or with none by ones.
    """
    routed = _route(offsets, pairs, places)
    arguments = rows.contiguous(), routed, _dense(weights), stacks_of(stacks), _dense(bias), from_tokens, to_tokens
    out: Tensor = back_end(rows).product(*arguments)
    return out


@product.register_fake
def _(
    rows: Tensor,
    offsets: Tensor,
    pairs: Tensor,
    places: Tensor,
    weights: Tensor | None,
    stacks: list[Tensor],
    bias: Tensor | None,
    from_tokens: bool,
    to_tokens: bool,
) -> Tensor:
    return rows.new_empty((places if to_tokens else pairs).shape[0], stacks[0].shape[1])


@custom_op("pim_moe::packed_product", mutates_args=(), tags=_TAGS)
def packed_product(
    rows: Tensor,
    offsets: Tensor,
    pairs: Tensor,
    places: Tensor,
    stacks: list[Tensor],
    bias: Tensor | None,
    format: str,
    depth: int,
    transposed: bool,
    from_tokens: bool,
    to_tokens: bool,
) -> Tensor:
    """`product` with no weights. The stacks are the data of a `Packed` each."""
    routed, packed = _route(offsets, pairs, places), [Packed(each, format, depth, transposed) for each in stacks]
    out: Tensor = back_end(rows).product(rows.contiguous(), routed, None, packed, _dense(bias), from_tokens, to_tokens)
    return out


@packed_product.register_fake
def _(rows: Tensor, offsets: Tensor, pairs: Tensor, places: Tensor, stacks: list[Tensor], *rest: Any) -> Tensor:
    _, format, depth, transposed, _, to_tokens = rest
    outputs = Packed(stacks[0], format, depth, transposed).shape[1]
    return rows.new_empty((places if to_tokens else pairs).shape[0], outputs)


@custom_op("pim_moe::expand", mutates_args=(), tags=_TAGS)
def expand(data: Tensor, format: str, depth: int, dtype: torch.dtype) -> Tensor:
    """The weights of a `Packed` that is not transposed."""
    stack = Packed(data.reshape(-1, *data.shape[-2:]), format, depth)
    out: Tensor = back_end(data).expand(stack, dtype)
    return out.view(*data.shape[:-2], *out.shape[1:])


@expand.register_fake
def _(data: Tensor, format: str, depth: int, dtype: torch.dtype) -> Tensor:
    return data.new_empty(Packed(data, format, depth).shape, dtype=dtype)


@custom_op("pim_moe::sum_places", mutates_args=(), tags=_TAGS)
def sum_places(rows: Tensor, offsets: Tensor, pairs: Tensor, places: Tensor, weights: Tensor) -> Tensor:
    y: Tensor = back_end(rows).sum_places(rows.contiguous(), _route(offsets, pairs, places), weights.contiguous())
    return y


@sum_places.register_fake
def _(rows: Tensor, offsets: Tensor, pairs: Tensor, places: Tensor, weights: Tensor) -> Tensor:
    return rows.new_empty(places.shape[0], rows.shape[1])


@custom_op("pim_moe::sum_places_backward", mutates_args=(), tags=_TAGS)
def sum_places_backward(
    d_y: Tensor, rows: Tensor, offsets: Tensor, pairs: Tensor, places: Tensor, weights: Tensor, needs: list[bool]
) -> tuple[Tensor, Tensor]:
    """The gradients of rows and weights. One that `needs` leaves out is empty."""
    arguments = d_y.contiguous(), rows.contiguous(), _route(offsets, pairs, places), weights.contiguous(), needs
    d_rows, d_weights = back_end(d_y).sum_places_backward(*arguments)
    return _or_empty(d_rows, rows), _or_empty(d_weights, weights)


@sum_places_backward.register_fake
def _(
    d_y: Tensor, rows: Tensor, offsets: Tensor, pairs: Tensor, places: Tensor, weights: Tensor, needs: list[bool]
) -> tuple[Tensor, Tensor]:
    return rows.new_empty(rows.shape if needs[0] else 0), weights.new_empty(weights.shape if needs[1] else 0)


@custom_op("pim_moe::down_backward", mutates_args=(), tags=_TAGS)
def down_backward(
    d_y: Tensor,
    rows: Tensor,
    offsets: Tensor,
    pairs: Tensor,
    places: Tensor,
    weights: Tensor,
    stacks: list[Tensor],
    bias: Tensor | None,
    gated: bool,
    needs: list[bool],
) -> tuple[Tensor, Tensor, Tensor]:
    """Back through a weighted product, whose hidden rows were `rows` [P, F], or if `gated`, SwiGLU of `rows` [P, 2F].

    Returns the gradients of rows and weights, and the hidden rows times their weights, which the matrices' gradients
    are made from. One that `needs` leaves out is empty.
    """
    routed, stacks = _route(offsets, pairs, places), stacks_of(stacks)
    arguments = d_y.contiguous(), rows.contiguous(), routed, weights.contiguous(), stacks, _dense(bias), gated, needs
    d_rows, d_weights, weighted = back_end(d_y).down_backward(*arguments)
    return _or_empty(d_rows, rows), _or_empty(d_weights, weights), _or_empty(weighted, rows)


@down_backward.register_fake
def _(
    d_y: Tensor,
    rows: Tensor,
    offsets: Tensor,
    pairs: Tensor,
    places: Tensor,
    weights: Tensor,
    stacks: list[Tensor],
    bias: Tensor | None,
    gated: bool,
    needs: list[bool],
) -> tuple[Tensor, Tensor, Tensor]:
    d_rows, d_weights = (
        rows.new_empty(rows.shape if needs[0] else 0),
        weights.new_empty(weights.shape if needs[1] else 0),
    )
    return d_rows, d_weights, rows.new_empty((rows.shape[0], stacks[0].shape[2]) if needs[2] else 0)


@custom_op("pim_moe::matrix_gradient", mutates_args=(), tags=_TAGS)
def matrix_gradient(
    d_out: Tensor,
    rows: Tensor,
    offsets: Tensor,
    pairs: Tensor,
    places: Tensor,
    stack: Tensor,
    first: int,
    from_tokens: bool,
    to_tokens: bool,
) -> Tensor:
    """The gradient of one stack of an unweighted product, in its dtype and layout. Its experts start at `first`."""
    routed = _route(offsets, pairs, places)
    arguments = d_out.contiguous(), rows.contiguous(), routed, stack, first, from_tokens, to_tokens
    gradient: Tensor = back_end(rows).matrix_gradient(*arguments)
    return gradient


@matrix_gradient.register_fake
def _(
    d_out: Tensor, rows: Tensor, offsets: Tensor, pairs: Tensor, places: Tensor, stack: Tensor, *rest: object
) -> Tensor:
    return empty_like_stack(stack)


@custom_op("pim_moe::bias_gradient", mutates_args=(), tags=_TAGS)
def bias_gradient(d_out: Tensor, offsets: Tensor, pairs: Tensor, places: Tensor, weights: Tensor | None) -> Tensor:
    """[E, N]: the sum over each expert's places of d_out [P, N], or with weights, of d_out [T, N] times them."""
    routed = _route(offsets, pairs, places)
    gradient: Tensor = back_end(d_out).bias_gradient(d_out.contiguous(), routed, _dense(weights))
    return gradient


@bias_gradient.register_fake
def _(d_out: Tensor, offsets: Tensor, *rest: object) -> Tensor:
    return d_out.new_empty(offsets.shape[0] - 1, d_out.shape[1])


def _route(offsets: Tensor, pairs: Tensor, places: Tensor) -> Route:
    return Route(offsets.contiguous(), pairs.contiguous(), places.contiguous())


def _dense(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def _or_empty(result: Tensor | None, like: Tensor) -> Tensor:
    return like.new_empty(0) if result is None else result
