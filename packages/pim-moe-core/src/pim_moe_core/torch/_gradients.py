"""The backward of each op. What is saved depends on what needs a gradient, and never on the data."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pim_moe_core.torch import _ops
from pim_moe_core.torch._route import Route

_NO_ROUTE = None, None, None


class _Needs(NamedTuple):
    """Which inputs of one product need a gradient."""

    rows: bool
    stacks: Sequence[bool]
    bias: bool
    weights: bool = False


class _Gradients(NamedTuple):
    rows: Tensor | None
    stacks: list[Tensor | None]
    bias: Tensor | None
    weights: Tensor | None = None


def _save_moe(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, offsets, pairs, places, weights, gate_up, down, _, down_bias = inputs
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.first_stacks = len(gate_up)
    x = x if any(stack.requires_grad for stack in gate_up) else None
    _save(ctx, offsets, pairs, places, x, output[1], weights, down_bias, *gate_up, *down)


def _moe_backward(ctx: Any, d_y: Tensor | None, _: Tensor | None) -> tuple[Any, ...]:
    route, (x, gates, weights, down_bias, *stacks) = _saved(ctx)
    gate_up, down = stacks[: ctx.first_stacks], stacks[ctx.first_stacks :]
    if d_y is None:
        d_y = gates.new_zeros(route.tokens, down[0].shape[1])
    for_x, _, _, _, for_weights, for_gate_up, for_down, for_gate_up_bias, for_down_bias = ctx.needs_input_grad
    for_gates = for_x or any(for_gate_up) or for_gate_up_bias
    needs = _Needs(for_gates, for_down, for_down_bias, for_weights)
    second = _through_sum(d_y.contiguous(), gates, route, weights, down, down_bias, True, needs)
    first = _Gradients(None, [None] * len(gate_up), None)
    if second.rows is not None:
        first = _through_places(second.rows, x, route, gate_up, True, _Needs(for_x, for_gate_up, for_gate_up_bias))
    return first.rows, *_NO_ROUTE, second.weights, first.stacks, second.stacks, first.bias, second.bias


def _save_product(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    rows, offsets, pairs, places, weights, stacks, bias, ctx.from_tokens, ctx.to_tokens = inputs
    if ctx.to_tokens and weights is None:
        weights = torch.ones_like(places, dtype=torch.float32)
    if not ctx.to_tokens:
        rows, bias = rows if any(stack.requires_grad for stack in stacks) else None, None
    _save(ctx, offsets, pairs, places, rows, weights, bias, *stacks)


def _product_backward(ctx: Any, d_out: Tensor) -> tuple[Any, ...]:
    route, (rows, weights, bias, *stacks) = _saved(ctx)
    for_rows, _, _, _, for_weights, for_stacks, for_bias, _, _ = ctx.needs_input_grad
    needs = _Needs(for_rows, for_stacks, for_bias, for_weights)
    if ctx.to_tokens:
        found = _through_sum(d_out.contiguous(), rows, route, weights, stacks, bias, False, needs)
    else:
        found = _through_places(d_out.contiguous(), rows, route, stacks, ctx.from_tokens, needs)
    return found.rows, *_NO_ROUTE, found.weights, found.stacks, found.bias, None, None


def _save_packed_product(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, offsets, pairs, places, stacks, _, ctx.format, ctx.depth, ctx.transposed, ctx.from_tokens, _ = inputs
    _save(ctx, offsets, pairs, places, *stacks)


def _packed_product_backward(ctx: Any, d_out: Tensor) -> tuple[Any, ...]:
    """Only products whose result has a row for each place are recorded."""
    route, stacks = _saved(ctx)
    for_rows, _, _, _, _, for_bias, *_ = ctx.needs_input_grad
    back = stacks, None, ctx.format, ctx.depth, not ctx.transposed, False, ctx.from_tokens
    d_rows = _ops.packed_product(d_out, *route, *back) if for_rows else None
    d_bias = _ops.bias_gradient(d_out, *route, None) if for_bias else None
    return d_rows, *_NO_ROUTE, [None] * len(stacks), d_bias, *[None] * 5


def _save_sum_places(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    rows, offsets, pairs, places, weights = inputs
    _save(ctx, offsets, pairs, places, rows, weights)


def _sum_places_backward(ctx: Any, d_y: Tensor) -> tuple[Any, ...]:
    route, (rows, weights) = _saved(ctx)
    for_rows, _, _, _, for_weights = ctx.needs_input_grad
    d_rows, d_weights = _ops.sum_places_backward(d_y, rows, *route, weights, [for_rows, for_weights])
    return d_rows if for_rows else None, *_NO_ROUTE, d_weights if for_weights else None


def _save(ctx: Any, *tensors: Tensor | None) -> None:
    ctx.save_for_backward(*tensors)
    ctx.kinds = _kinds(tensors)


def _kinds(tensors: Sequence[Tensor | None]) -> list[tuple[Any, ...]]:
    return [(list(each.shape), each.dtype, each.device) for each in tensors if each is not None]


def _saved(ctx: Any) -> tuple[Route, list[Any]]:
    if torch.is_grad_enabled():
        raise NotImplementedError(
            "Fluidic's expert layers have no double backward. Leave out create_graph=True, or take second "
            'derivatives with pim_moe_core.torch.reference or transformers\' experts_implementation="eager".'
        )
    offsets, pairs, places, *others = saved = ctx.saved_tensors
    # Assigning to .data escapes autograd's own check, and the kernels would read out of bounds.
    for before, now in zip(ctx.kinds, _kinds(saved), strict=True):
        if before != now:
            raise RuntimeError(
                f"A tensor of the expert layer changed from {before} to {now} between forward and backward. "
                "Resize, convert or move weights only after the backward pass."
            )
    return Route(offsets, pairs, places), others


def _through_places(
    d_out: Tensor, rows: Tensor, route: Route, stacks: list[Tensor], from_tokens: bool, needs: _Needs
) -> _Gradients:
    """Back through a product whose result has a row for each place."""
    transposed = [stack.mT for stack in stacks]
    return _Gradients(
        _ops.product(d_out, *route, None, transposed, None, False, from_tokens) if needs.rows else None,
        _stack_gradients(d_out, rows, route, stacks, from_tokens, False, needs),
        _ops.bias_gradient(d_out, *route, None) if needs.bias else None,
    )


def _through_sum(
    d_y: Tensor,
    rows: Tensor,
    route: Route,
    weights: Tensor,
    stacks: list[Tensor],
    bias: Tensor | None,
    gated: bool,
    needs: _Needs,
) -> _Gradients:
    """Back through a product that is summed for each token."""
    wanted = [needs.rows, needs.weights, any(needs.stacks)]
    d_bias = _ops.bias_gradient(d_y, *route, weights) if needs.bias else None
    if not any(wanted):
        return _Gradients(None, [None] * len(stacks), d_bias)
    d_rows, d_weights, weighted = _ops.down_backward(d_y, rows, *route, weights, stacks, bias, gated, wanted)
    d_stacks = _stack_gradients(d_y, weighted, route, stacks, False, True, needs)
    return _Gradients(d_rows if needs.rows else None, d_stacks, d_bias, d_weights if needs.weights else None)


def _stack_gradients(
    d_out: Tensor, rows: Tensor, route: Route, stacks: list[Tensor], from_tokens: bool, to_tokens: bool, needs: _Needs
) -> list[Tensor | None]:
    gradients: list[Tensor | None] = []
    first = 0
    for stack, needed in zip(stacks, needs.stacks, strict=True):
        arguments = d_out, rows, *route, stack, first, from_tokens, to_tokens
        gradients.append(_ops.matrix_gradient(*arguments) if needed else None)
        first += stack.shape[0]
    return gradients


_ops.moe.register_autograd(_moe_backward, setup_context=_save_moe)
_ops.product.register_autograd(_product_backward, setup_context=_save_product)
_ops.packed_product.register_autograd(_packed_product_backward, setup_context=_save_packed_product)
_ops.sum_places.register_autograd(_sum_places_backward, setup_context=_save_sum_places)
