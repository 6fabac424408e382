"""The C++ kernels. _ops.py describes the functions. Their arguments are checked and contiguous."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fng.torch import dtype_name
from pim_hbm_bypass.torch import addresses_in, lie_transposed
from pim_moe_core import _native
from pim_moe_core._formats import TURNS, line_bytes
from pim_moe_core._paths import chosen_path
from pim_moe_core.torch._gate import ClampedSwiGLU
from pim_moe_core.torch._packed import Packed, detail_of
from pim_moe_core.torch._recycling import gradient_like
from pim_moe_core.torch._route import Route

_CPU = torch.device("cpu")


def route(ids: Tensor, num_experts: int) -> Route:
    places = ids.new_empty(ids.shape, dtype=torch.int32)
    routed = Route(places.new_empty(num_experts + 1), places.new_empty(ids.numel()), places)
    _native.route(_route(routed), ids.data_ptr())
    return routed


def moe(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Sequence[Tensor | Packed],
    down: Sequence[Tensor | Packed],
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    gate: ClampedSwiGLU,
) -> Tensor:
    """The routing weights are in float32 or in x's dtype."""
    y = torch.empty_like(x)
    tokens, top_k = ids.shape
    inputs = x.data_ptr(), ids.data_ptr(), weights.data_ptr(), weights.dtype != torch.float32
    banks = _banks(gate_up, gate_up_bias), _banks(down, down_bias)
    _native.moe(_engine(x), *inputs, tokens, top_k, *banks, y.data_ptr(), gate)
    return y


def prepare(
    like: Tensor,
    gate_up: Sequence[Tensor | Packed],
    down: Sequence[Tensor | Packed],
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    gate: ClampedSwiGLU,
) -> tuple[int, int, object]:
    """`moe` as a C function, its context, and what keeps that alive."""
    return _native.prepare(_engine(like), _banks(gate_up, gate_up_bias), _banks(down, down_bias), gate)


def moe_keeping_gates(
    x: Tensor,
    route: Route,
    weights: Tensor,
    gate_up: list[Tensor],
    down: list[Tensor],
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
) -> tuple[Tensor, Tensor]:
    y, gates = x.new_empty(x.shape), x.new_empty(len(route.pairs), gate_up[0].shape[1])
    banks = _banks(gate_up, gate_up_bias), _banks(down, down_bias)
    _native.swiglu_layer(_engine(x), _route(route), _at(x), _at(weights), *banks, _at(y), _at(gates))
    return y, gates


def product(
    rows: Tensor,
    route: Route,
    weights: Tensor | None,
    stacks: Sequence[Tensor | Packed],
    bias: Tensor | None,
    from_tokens: bool,
    to_tokens: bool,
) -> Tensor:
    out = rows.new_empty(route.tokens if to_tokens else route.pairs.shape[0], stacks[0].shape[1])
    if to_tokens:
        _native.to_tokens(_engine(rows), _route(route), _at(rows), _at(weights), _banks(stacks, bias), _at(out))
    else:
        _native.to_places(_engine(rows), _route(route), (_at(rows), from_tokens), _banks(stacks, bias), _at(out))
    return out


def linear(x: Tensor, matrix: Packed, bias: Tensor | None) -> Tensor:
    """x may have any leading dimensions."""
    outputs, inputs = matrix.shape
    out = x.new_empty(*x.shape[:-1], outputs)
    banks = _packed_banks([matrix.data.data_ptr()], matrix, bias)
    _native.linear(_engine(x), x.data_ptr(), x.numel() // inputs, banks, out.data_ptr())
    return out


def expand(stack: Packed, dtype: torch.dtype) -> Tensor:
    out = stack.data.new_empty(stack.shape, dtype=dtype)
    _native.expand(_engine(out), _banks([stack], None), out.data_ptr())
    return out


def quantize(matrix: Tensor, format: str) -> Tensor:
    outputs, inputs = matrix.shape
    out = matrix.new_empty(outputs, line_bytes(format, inputs), dtype=torch.uint8)
    _native.quantize(_engine(matrix), format, matrix.data_ptr(), outputs, inputs, out.data_ptr())
    return out


def sum_places(rows: Tensor, route: Route, weights: Tensor) -> Tensor:
    y = rows.new_empty(route.tokens, rows.shape[1])
    _native.sum_places(_engine(rows), _route(route), _at(rows), rows.shape[1], _at(weights), _at(y))
    return y


def sum_places_backward(
    d_y: Tensor, rows: Tensor, route: Route, weights: Tensor, needs: list[bool]
) -> tuple[Tensor | None, Tensor | None]:
    d_rows = rows.new_empty(rows.shape) if needs[0] else None
    d_weights = weights.new_empty(weights.shape) if needs[1] else None
    inputs = _at(d_y), _at(rows), rows.shape[1], _at(weights)
    _native.sum_places_backward(_engine(rows), _route(route), *inputs, _at(d_rows), _at(d_weights))
    return d_rows, d_weights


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
    d_rows = rows.new_empty(rows.shape) if needs[0] else None
    d_weights = weights.new_empty(weights.shape) if needs[1] else None
    weighted = rows.new_empty(len(rows), stacks[0].shape[2]) if needs[2] else None
    inputs = _at(d_y), _at(rows), gated, _at(weights), _banks(stacks, bias)
    _native.down_backward(_engine(rows), _route(route), *inputs, _at(d_rows), _at(d_weights), _at(weighted))
    return d_rows, d_weights, weighted


def matrix_gradient(
    d_out: Tensor, rows: Tensor, route: Route, stack: Tensor, first: int, from_tokens: bool, to_tokens: bool
) -> Tensor:
    gradient = gradient_like(stack)
    inputs = (_at(d_out), to_tokens), (_at(rows), from_tokens)
    own = route._replace(offsets=route.offsets[first : first + len(stack) + 1])
    _native.matrix_gradient(_engine(rows), _route(own), *inputs, _banks([gradient], None))
    return gradient


def bias_gradient(d_out: Tensor, route: Route, weights: Tensor | None) -> Tensor:
    gradient = d_out.new_empty(route.num_experts, d_out.shape[1])
    _native.bias_gradient(_engine(d_out), _route(route), _at(d_out), d_out.shape[1], _at(weights), _at(gradient))
    return gradient


def _at(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _engine(rows: Tensor) -> tuple[str, str, int]:
    return chosen_path.get(), dtype_name(rows.dtype), torch.get_num_threads()


def _banks(stacks: Sequence[Any], bias: Tensor | None) -> Any:
    first = stacks[0]
    if isinstance(first, Packed):
        return _packed_banks(addresses_in([stack.data for stack in stacks]), first, bias)
    _, outputs, inputs = first.shape
    return (
        addresses_in(stacks),
        outputs,
        inputs,
        lie_transposed(stacks),
        dtype_name(first.dtype),
        _at(bias),
        ([], False),
    )


def _packed_banks(addresses: list[int], like: Packed, bias: Tensor | None) -> Any:
    return addresses, *like.shape[-2:], like.transposed, "", _at(bias), packing_of(like)


def packing_of(like: Packed) -> tuple[list[tuple[str, int, int]], bool]:
    return [(part.name, part.row_bytes, detail_of(part, _CPU)) for part in like.parts], TURNS in like.format


def _route(route: Route) -> tuple[int, int, int, int, int, int, int]:
    offsets, pairs, places = route
    tokens, top_k = places.shape
    return tokens, top_k, route.num_experts, pairs.shape[0], offsets.data_ptr(), pairs.data_ptr(), places.data_ptr()
