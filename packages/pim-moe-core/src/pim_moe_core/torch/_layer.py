"""The public functions. They check their arguments, then call an op, or if nobody records the call, its back end."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from fng.torch import check_routing, check_tensor, dtype_name, gpu
from pim_hbm_bypass.torch import stacks_of
from pim_moe_core.torch import _cpu, _cuda, _cuda_fused, _gradients, _ops  # noqa: F401  (_gradients registers the ops' backward)
from pim_moe_core.torch._gate import SWIGLU, ClampedSwiGLU
from pim_moe_core.torch._ops import back_end
from pim_moe_core.torch._packed import Packed, is_packed
from pim_moe_core.torch._route import Route

Stacks: TypeAlias = Tensor | Sequence[Tensor]
Matrices: TypeAlias = Stacks | Packed | Sequence[Packed]
_BAND_ROWS = 8192


def moe(
    x: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    gate_up: Matrices,
    down: Matrices,
    *,
    activation: Callable[[Tensor], Tensor] | None = None,
    gate_up_bias: Stacks | None = None,
    down_bias: Stacks | None = None,
) -> Tensor:
    """The weighted sum of each token's experts, [T, H].

    Args:
        x: [T, H] float32, bfloat16 or float16. Under autocast, the layer computes in autocast's dtype.
        expert_ids: [T, K] integers; -1 marks an unused slot.
        weights: [T, K] routing weights, of any floating-point dtype.
        gate_up: [E, 2F, H] in x's dtype, gate first: row-major, or the `.mT` view of a row-major [E, H, 2F].
            Or a `Packed`, with x in any dtype. A list of stacks counts as their concatenation.
        down: [E, H, F], likewise.
        activation: maps the first matmul's rows to the second's, each row by itself.
            By default SwiGLU. That is fused into the kernel, and without gradients so is a `ClampedSwiGLU`.
        gate_up_bias: [E, 2F].
        down_bias: [E, H], which is inside the weighted sum.
    """
    first, second = _stacks(gate_up, "gate_up"), _stacks(down, "down")
    experts, (_, outputs, hidden), (_, rows_of_down, width) = _count(first), first[0].shape, second[0].shape
    x = _rows("x", x, "T", first)
    device = x.device
    check_routing(expert_ids, weights, (x.shape[0], "K"), device)
    if is_packed(second):
        if rows_of_down != hidden or second[0].device != device:
            raise ValueError(f"down is {second[0]} on {second[0].device}. Pass [E, {hidden}, F] on {device}.")
    elif rows_of_down != hidden or second[0].dtype != x.dtype or second[0].device != device:
        check_tensor("down", second[0], ("E", hidden, "F"), _required_dtype(x), device)
    if experts != _count(second):
        raise ValueError(f"gate_up holds {experts} experts and down {_count(second)}. Pass the same experts.")
    biases = _bias("gate_up_bias", gate_up_bias, first, x), _bias("down_bias", down_bias, second, x)
    gate = SWIGLU if activation is None else activation
    if isinstance(gate, ClampedSwiGLU):
        if outputs != 2 * width:
            raise ValueError(
                f"gate_up has {outputs} rows per expert, but SwiGLU needs twice down's {width} columns. "
                "Pass [E, 2F, H] and [E, H, F], or your own activation=."
            )
        y: Tensor
        inputs = x, weights, *first, *second, *biases
        # The whole layers take the routing weights as most routers give them, which saves a conversion.
        given = x.dtype if weights.dtype == x.dtype else torch.float32
        if not gpu.is_gpu(device):
            if not _is_recorded(*inputs):
                ids, weights = _plain(expert_ids, torch.int64), _plain(weights, given)
                return _cpu.moe(x, ids, weights, first, second, *biases, gate)
        elif not _needs_gradient(*inputs) and (fused := _cuda_fused.layer_for(expert_ids.numel(), first, second, x)):
            run = _ops.fused if _is_recorded() else fused
            return run(x, _plain(expert_ids, torch.int64), _plain(weights, given), first[0], second[0], *biases, gate)
        elif not _is_recorded(*inputs):
            return _cuda.moe(x, _plain(expert_ids, torch.int64), _plain(weights, given), first, second, *biases, gate)
        if activation is None and not (is_packed(first) or is_packed(second)):
            y, _ = _ops.moe(x, *route(expert_ids, experts), _plain(weights, torch.float32), first, second, *biases)
            return y
    routed = route(expert_ids, experts)
    rows = gate(_product(x, routed, None, first, biases[0], True, False))
    rows = _rows("The activation's result", rows, routed.pairs.shape[0], second)
    return _product(rows, routed, _plain(weights, torch.float32), second, biases[1], False, True)


def linear(x: Tensor, matrix: Packed, bias: Tensor | None = None) -> Tensor:
    """As `torch.nn.functional.linear`: x [..., inputs] by one packed matrix [outputs, inputs], plus bias [outputs]."""
    if not isinstance(matrix, Packed) or len(matrix.shape) != 2:
        raise TypeError(f"matrix is {matrix!r:.60}. Pass one matrix that quantize has packed.")
    outputs, inputs = matrix.shape
    check_tensor("x", x, (*getattr(x, "shape", ())[:-1], inputs), None, matrix.device)
    if bias is not None:
        check_tensor("bias", bias, (outputs,), _required_dtype(x), x.device)
    if gpu.is_gpu(x.device) or _is_recorded(x, bias):
        rows, stack = x.reshape(-1, inputs), matrix[None]
        if not _is_recorded(x, bias):
            rows = _rows("x", rows, "T", [stack])
            if (y := _cuda_fused.linear(rows, stack, None if bias is None else _plain(bias, rows.dtype))) is not None:
                return y.view(*x.shape[:-1], outputs)
        routed = route(rows.new_zeros(rows.shape[0], 1, dtype=torch.int64), 1)
        # In bands, since the way back, and a GPU, need room for all of a product's rows.
        whole = matrix.transposed or len(matrix.parts) > 1
        bands = [matrix] if whole else [matrix.with_data(data) for data in matrix.data.split(_BAND_ROWS)]
        biases = [None] * len(bands) if bias is None else bias[None].split(bands[0].shape[0], 1)
        parts = [matmul(rows, routed, band[None], each) for band, each in zip(bands, biases, strict=True)]
        return (parts[0] if len(parts) == 1 else torch.cat(parts, 1)).view(*x.shape[:-1], outputs)
    dtype = _autocast_dtype(x) or x.dtype
    return _cpu.linear(_plain(x, dtype), matrix, None if bias is None else _plain(bias, dtype))


def route(expert_ids: Tensor, num_experts: int) -> Route:
    """Give each pair of `expert_ids` [T, K] its place, without a sort. -1 marks an unused slot."""
    check_routing(expert_ids, None, ("T", "K"))
    if num_experts < 0:
        raise ValueError(f"num_experts is {num_experts}. Pass the number of experts in the stack.")
    ids = _plain(expert_ids, torch.int64)
    offsets, pairs, places = (_ops.route if _is_recorded() else back_end(ids).route)(ids, num_experts)
    if not (_is_traced() or gpu.is_gpu(ids.device)):
        pairs = pairs[: int(offsets[-1])]
    return Route(offsets, pairs, places)


def up(x: Tensor, route: Route, matrices: Matrices, bias: Stacks | None = None) -> Tensor:
    """The first matmul, with the gather fused in: x [T, H] by matrices [E, N, H], plus bias [E, N].

    Returns [P, N], one row for each place of `route`. Unused places are zeros.
    """
    stacks = _routed_stacks(route, matrices)
    x = _rows("x", x, route.tokens, stacks)
    return _product(x, route, None, stacks, _bias("bias", bias, stacks, x), True, False)


def matmul(rows: Tensor, route: Route, matrices: Matrices, bias: Stacks | None = None) -> Tensor:
    """From place to place: rows [P, M] by matrices [E, N, M], plus bias [E, N].

    Returns [P, N]. Unused places are zeros, whatever their rows hold.
    """
    stacks = _routed_stacks(route, matrices)
    rows = _rows("rows", rows, route.pairs.shape[0], stacks)
    return _product(rows, route, None, stacks, _bias("bias", bias, stacks, rows), False, False)


def down(hidden: Tensor, route: Route, weights: Tensor, matrices: Matrices, bias: Stacks | None = None) -> Tensor:
    """The second matmul, with the weighted sum fused in: hidden [P, F] by matrices [E, H, F], plus bias [E, H].

    `weights` is [T, K]. Returns [T, H]. The rows of unused places have no effect.
    """
    stacks = _routed_stacks(route, matrices)
    hidden = _rows("hidden", hidden, route.pairs.shape[0], stacks)
    return _product(hidden, route, _weights(weights, route), stacks, _bias("bias", bias, stacks, hidden), False, True)


def combine(rows: Tensor, route: Route, weights: Tensor) -> Tensor:
    """The weighted sum alone: rows [P, H] by weights [T, K], added in float32.

    Returns [T, H] in the rows' dtype, also under autocast. The rows of unused places have no effect.
    """
    _check_route(route)
    check_tensor("rows", rows, (route.pairs.shape[0], "H"), device=route.pairs.device)
    dtype_name(rows.dtype)
    rows, weights = rows.contiguous(), _weights(weights, route)
    y: Tensor
    if _is_recorded(rows, weights):
        y = _ops.sum_places(rows, *route, weights)
    else:
        y = back_end(rows).sum_places(rows, route, weights)
    return y


def _product(
    rows: Tensor,
    route: Route,
    weights: Tensor | None,
    stacks: list[Any],
    bias: Tensor | None,
    from_tokens: bool,
    to_tokens: bool,
) -> Tensor:
    out: Tensor
    if not _is_recorded(rows, weights, *stacks, bias):
        out = back_end(rows).product(rows, route, weights, stacks, bias, from_tokens, to_tokens)
    elif is_packed(stacks):
        layout = stacks[0].format, stacks[0].depth, stacks[0].transposed
        out = _ops.packed_product(rows, *route, [each.data for each in stacks], bias, *layout, from_tokens, False)
        out = _ops.sum_places(out, *route, weights) if to_tokens else out
    else:
        out = _ops.product(rows, *route, weights, stacks, bias, from_tokens, to_tokens)
    return out


def _stacks(matrices: Matrices, name: str) -> list[Any]:
    stacks: list[Any] = list(matrices) if isinstance(matrices, (list, tuple)) else [matrices]
    if not (stacks and is_packed(stacks)):
        return stacks_of(stacks, name)
    first = stacks[0]
    for stack in stacks:
        if not isinstance(stack, Packed) or (stack.format, stack.depth, stack.transposed) != (
            first.format,
            first.depth,
            first.transposed,
        ):
            raise ValueError(f"{name} mixes {first} and {stack!r:.60}. Pass stacks of one format and width.")
        check_tensor(f"The data of {name}", stack.data, ("experts", *first.data.shape[-2:]), None, first.device)
    return stacks


def _is_traced() -> bool:
    return torch.compiler.is_compiling() or torch._C._is_tracing()


def _is_recorded(*tensors: Tensor | None) -> bool:
    """Whether a tracer, a dispatch mode or autograd must see the call. An op costs as much as a small layer."""
    return _is_traced() or bool(torch._C._len_torch_dispatch_stack()) or _needs_gradient(*tensors)


def _needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def _autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    device = "cpu" if tensor.is_cpu else "cuda"
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def _required_dtype(like: Tensor) -> torch.dtype | None:
    """Only autocast lets dtypes mix."""
    return like.dtype if _autocast_dtype(like) is None else None


def _rows(name: str, rows: Tensor, count: int | str, stacks: list[Any]) -> Tensor:
    """The rows in the dtype of the computation. The kernels round the matrices to it as they read them."""
    stack = stacks[0]
    packed = isinstance(stack, Packed)
    dtype = _autocast_dtype(stack.data if packed else stack)
    check_tensor(name, rows, (count, stack.shape[2]), None if packed or dtype else stack.dtype, stack.device)
    if dtype is None:
        return rows.contiguous()
    dtype_name(rows.dtype)
    return _plain(rows, dtype)


def _bias(name: str, bias: Stacks | None, stacks: list[Any], rows: Tensor) -> Tensor | None:
    if bias is None:
        return None
    parts: list[Any] = list(bias) if isinstance(bias, (list, tuple)) else [bias]
    for part in parts:
        check_tensor(name, part, ("E", stacks[0].shape[1]), _required_dtype(rows), rows.device)
        dtype_name(part.dtype)
    if not parts or _count(parts) != _count(stacks):
        raise ValueError(f"{name} holds {_count(parts)} experts and its matrices {_count(stacks)}. Pass the same.")
    return _plain(parts[0] if len(parts) == 1 else torch.cat(parts), rows.dtype)


def _weights(weights: Tensor, route: Route) -> Tensor:
    check_routing(route.places, weights, ("T", "K"), route.places.device)
    return _plain(weights, torch.float32)


def _routed_stacks(route: Route, matrices: Matrices) -> list[Any]:
    _check_route(route)
    stacks = _stacks(matrices, "matrices")
    if route.num_experts != _count(stacks) or route.pairs.device != stacks[0].device:
        raise ValueError(
            f"The route is for {route.num_experts} experts on {route.pairs.device}, but the matrices hold "
            f"{_count(stacks)} on {stacks[0].device}. Route with these matrices' count and device."
        )
    return stacks


def _check_route(route: Route) -> None:
    if not isinstance(route, Route):
        raise TypeError(f"route is a {type(route).__name__}. Pass what route(expert_ids, num_experts) returns.")


def _count(stacks: list[Any]) -> int:
    return stacks[0].shape[0] if len(stacks) == 1 else sum([stack.shape[0] for stack in stacks])


def _plain(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return (tensor if tensor.dtype == dtype else tensor.to(dtype)).contiguous()
