"""The layer on CUDA. _ops.py describes the functions. Their arguments are checked and contiguous."""

from typing import Any

import torch
from torch import Tensor

from pim_moe_core.torch import _cuda_kernels as kernels
from pim_moe_core.torch import _cuda_matmul as matmuls
from pim_moe_core.torch._cuda_ids import checking
from pim_moe_core.torch._gate import SWIGLU, ClampedSwiGLU
from pim_moe_core.torch._route import Route

expand = kernels.expand


def route(ids: Tensor, num_experts: int) -> Route:
    with checking(ids, num_experts) as check:
        return kernels.route(ids, num_experts, check)


def moe(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: list[Any],
    down: list[Any],
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    gate: ClampedSwiGLU,
) -> Tensor:
    experts = sum([stack.shape[0] for stack in gate_up])
    with checking(ids, experts) as check:
        routed = kernels.route(ids, experts, check)
        # One name, so that each buffer is freed as soon as its reader is queued.
        rows = kernels.gather(x, routed)
        rows = _affine(rows, routed, gate_up, gate_up_bias)
        rows = kernels.swiglu(rows, routed) if gate == SWIGLU else gate(rows).contiguous()
        rows = _affine(rows, routed, down, down_bias)
        return kernels.sum_places(rows, routed, weights)


def moe_keeping_gates(
    x: Tensor,
    route: Route,
    weights: Tensor,
    gate_up: list[Tensor],
    down: list[Tensor],
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
) -> tuple[Tensor, Tensor]:
    gates = product(x, route, None, gate_up, gate_up_bias, True, False)
    return product(kernels.swiglu(gates, route), route, weights, down, down_bias, False, True), gates


def product(
    rows: Tensor,
    route: Route,
    weights: Tensor | None,
    stacks: list[Tensor],
    bias: Tensor | None,
    from_tokens: bool,
    to_tokens: bool,
) -> Tensor:
    out = _affine(kernels.gather(rows, route) if from_tokens else rows, route, stacks, bias)
    if not to_tokens:
        return _clear_unused(out, route)
    return kernels.gather_backward(out, route) if weights is None else kernels.sum_places(out, route, weights)


def sum_places(rows: Tensor, route: Route, weights: Tensor) -> Tensor:
    return kernels.sum_places(rows, route, weights)


def sum_places_backward(
    d_y: Tensor, rows: Tensor, route: Route, weights: Tensor, needs: list[bool]
) -> tuple[Tensor | None, Tensor | None]:
    d_rows, d_weights = kernels.sum_places_backward(d_y, rows, route, weights)
    return _clear_unused(d_rows, route) if needs[0] else None, d_weights if needs[1] else None


def down_backward(
    d_y: Tensor,
    rows: Tensor,
    route: Route,
    weights: Tensor,
    stacks: list[Tensor],
    bias: Tensor | None,
    gated: bool,
    needs: list[bool],
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    d_rows = d_weights = weighted = None
    hidden = kernels.swiglu(rows, route) if gated else rows
    if needs[0] or needs[1]:
        incoming = kernels.gather(d_y, route)
        unweighted = matmuls.grouped_matmul(incoming, route.offsets, [stack.mT for stack in stacks])
        # What is left is the backward of a sum in which each place is a token with one slot.
        alone = _places_alone(route)
        d_hidden, dots = kernels.sum_places_backward(unweighted, hidden, alone, _by_place(weights, route))
        if needs[0]:
            d_rows = _clear_unused(kernels.swiglu_backward(d_hidden, rows, route) if gated else d_hidden, route)
        if needs[1]:
            if bias is not None and len(bias):
                dots += (incoming.float() * bias[_experts(route)]).sum(1, keepdim=True)
            d_weights = dots.flatten()[route.places].masked_fill_(route.places < 0, 0)
    if needs[2]:
        weighted = _clear_unused((hidden * _by_place(weights, route)).to(rows.dtype), route)
    return d_rows, d_weights, weighted


def matrix_gradient(
    d_out: Tensor, rows: Tensor, route: Route, stack: Tensor, first: int, from_tokens: bool, to_tokens: bool
) -> Tensor:
    d_out = kernels.gather(d_out, route) if to_tokens else d_out
    rows = kernels.gather(rows, route) if from_tokens else rows
    return matmuls.grouped_outer(d_out, rows, route.offsets, stack, first)


def bias_gradient(d_out: Tensor, route: Route, weights: Tensor | None) -> Tensor:
    sums = d_out.new_zeros(route.num_experts, d_out.shape[1], dtype=torch.float32)
    if route.num_experts:
        terms = d_out if weights is None else kernels.gather(d_out, route) * _by_place(weights, route)
        sums.index_add_(0, _experts(route), _clear_unused(terms.to(torch.float32, copy=True), route))
    return sums.to(d_out.dtype)


def _affine(rows: Tensor, route: Route, stacks: list[Tensor], bias: Tensor | None) -> Tensor:
    out = matmuls.grouped_matmul(rows, route.offsets, stacks)
    return out if bias is None or not len(bias) else out.add_(bias[_experts(route)])


def _experts(route: Route) -> Tensor:
    """[P]: the expert of each place. Unused places count as the last expert's."""
    places = torch.arange(len(route.pairs), dtype=torch.int32, device=route.pairs.device)
    return torch.bucketize(places, route.offsets[1:-1], right=True)


def _by_place(weights: Tensor, route: Route) -> Tensor:
    """[P, 1], with any value at unused places."""
    return weights.flatten()[route.pairs, None]


def _places_alone(route: Route) -> Route:
    places = torch.arange(len(route.pairs), dtype=torch.int32, device=route.pairs.device)
    places.masked_fill_(route.pairs < 0, -1)
    return Route(route.offsets, places, places[:, None])


def _clear_unused(rows: Tensor, route: Route) -> Tensor:
    return rows.masked_fill_(route.pairs[:, None] < 0, 0)
