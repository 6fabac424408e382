"""A weight that stays packed, and that to all other code is a tensor of ordinary numbers which cannot be changed."""

import copy
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, NoReturn, Self

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map_only

from fng import FabricError
from pim_moe_core.torch import Packed, linear

aten = torch.ops.aten
_DTYPES = torch.float32, torch.bfloat16, torch.float16
# Whoever asks for the memory would read numbers that are not there.
_BARE = {Tensor.untyped_storage, Tensor.storage, Tensor.data_ptr, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__}
# Operations that pick or join whole rows or matrices, with the position of their `dim`.
_ON_ROWS = {
    aten.slice.Tensor: 1, aten.split.Tensor: 2, aten.split_with_sizes.default: 2, aten.index_select.default: 1,
    aten.cat.default: 1,
}  # fmt: skip
_ON_MATRICES = dict.fromkeys([aten.select.int, aten.unbind.int, aten.squeeze.dim], 1)
_ADDING = dict.fromkeys([aten.stack.default, aten.unsqueeze.default], 1)
_SAME = {aten.detach.default, aten.alias.default}


class _ReadOnly(Tensor):
    """Values that were expanded for a view. A write to them would never reach the packed weight."""

    _expanded: Tensor

    @staticmethod
    def __new__(cls: Any, values: Any, dtype: torch.dtype | None = None) -> Any:
        strides = values.stride() if isinstance(values, Tensor) else None
        return Tensor._make_wrapper_subclass(
            cls, values.shape, strides, dtype=dtype or values.dtype, device=values.device
        )

    def __init__(self, values: Tensor) -> None:
        self._expanded = values

    def dequantize(self) -> Tensor:
        return self._expanded

    def tolist(self) -> Any:
        return self.dequantize().tolist()

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.linear and not kwargs and _is_matrix(args[1]) and type(args[0]) is Tensor:
            return _linear(*args)
        if func is functional.embedding and _is_matrix(args[1]) and (kwargs or {}).get("max_norm") is None:
            return _embedding(*args[:2])
        if func in _BARE:
            raise FabricError(
                "This weight is packed, so its numbers are not in memory. Call its dequantize(), or load the model "
                "with quantize=False."
            )
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        # Only in inference mode do these arrive whole.
        if (parts := func.decompose(*args, **kwargs)) is not NotImplemented:
            return parts
        # A view must be of its base's kind.
        with torch.inference_mode(args[0].is_inference()) if func.is_view else nullcontext():
            if (result := _still_packed(func, args, kwargs)) is not None:
                return result
            given = dict(zip((each.name for each in func._schema.arguments), args, strict=False)) | kwargs
            written = [
                given.get(each.name) for each in func._schema.arguments if each.alias_info and each.alias_info.is_write
            ]
            if any(isinstance(each, _ReadOnly) for each in tree_leaves(written)):
                refuse_change()
            args, kwargs = tree_map_only(_ReadOnly, lambda each: each.dequantize(), (args, kwargs))
            result = func(*args, **kwargs)
            return tree_map_only(Tensor, _ReadOnly, result) if func.is_view else result


class PackedWeight(_ReadOnly):
    """A linear layer and an embedding read it as it lies. Any other use expands it for that one operation.

    Attributes:
        packed: its bytes and their format.
        experts: in a state dict of several ranks, the expert in each bank.
    """

    # Saved files name the class, so this name stays wherever the code moves.
    __module__ = "fluidic_expert_fabric"

    def __init__(self, packed: Packed, dtype: torch.dtype) -> None:
        self.packed = packed
        self.experts: tuple[int, ...] | None = None

    def dequantize(self) -> Tensor:
        """An ordinary tensor with its values."""
        if self.experts is not None:
            raise FabricError(
                f"This tensor holds only the experts {list(self.experts)}. Call fef.save_pretrained(model, folder) on "
                "every rank. To read this rank's values, call its to_local()."
            )
        return self.packed.dequantize(self.dtype)

    def to_local(self) -> "PackedWeight":
        return PackedWeight(self.packed, self.dtype)

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return self.packed.nbytes

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, other: Tensor) -> None:
        if not isinstance(other, PackedWeight):
            refuse_change()
        vars(torch._C.TensorBase)["data"].__set__(self, other)
        self.packed = other.packed

    def _holding(self, packed: Packed, dtype: torch.dtype | None = None) -> "PackedWeight":
        twin = PackedWeight(packed, dtype or self.dtype)
        twin.experts = self.experts
        return twin

    def __deepcopy__(self, memo: Any) -> Self:
        twin: Any = self.detach().clone().requires_grad_(self.requires_grad)
        vars(twin).update({key: copy.deepcopy(value, memo) for key, value in vars(self).items() if key != "packed"})
        memo[id(self)] = twin
        return memo[id(self)]  # type: ignore[no-any-return]

    def __reduce_ex__(self, protocol: Any) -> Any:
        packed = self.packed
        arguments = packed.data, *layout_of(packed), self.dtype, self.experts
        return load_packed, (*arguments, isinstance(self, torch.nn.Parameter), self.requires_grad)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"PackedWeight({self.packed.format}, {list(self.shape)}, {self.dtype}, device='{self.device}')"


def load_packed(
    data: Tensor, format: str, depth: int, transposed: bool, dtype: torch.dtype, experts: Any, *parameter: bool
) -> Tensor:
    """What a pickled `PackedWeight` calls."""
    weight = PackedWeight(Packed(data, format, depth, transposed), dtype)
    weight.experts = experts
    return torch.nn.Parameter(weight, parameter[1]) if parameter[0] else weight


load_packed.__module__ = "fluidic_expert_fabric"
torch.serialization.add_safe_globals([load_packed])


def layout_of(tensor: Tensor | Packed) -> tuple[Any, ...]:
    """The format, the weights in a row and whether it is transposed, or for ordinary numbers nothing."""
    packed = tensor.packed if isinstance(tensor, PackedWeight) else tensor
    return (packed.format, packed.depth, packed.transposed) if isinstance(packed, Packed) else ()


def memory_of(tensor: Tensor) -> Tensor:
    """Outside autograd: its bytes if it is packed, and otherwise its numbers."""
    return tensor.packed.data if isinstance(tensor, PackedWeight) else tensor.detach()


def with_memory(like: Tensor, memory: Tensor) -> Tensor:
    """The inverse of `memory_of`."""
    return PackedWeight(like.packed.with_data(memory), like.dtype) if isinstance(like, PackedWeight) else memory


def expanded(tensor: Tensor) -> Tensor:
    return tensor.dequantize() if isinstance(tensor, _ReadOnly) else tensor


def refusing_gradients(y: Tensor, weights: Sequence[Tensor]) -> Tensor:
    """`y` was made with packed weights. Unless they are frozen, a backward pass that reaches them raises."""
    if torch.is_grad_enabled() and (trained := [weight for weight in weights if weight.requires_grad]):
        return y + _NoGradient.apply(*trained)  # type: ignore[no-any-return]
    return y


def refuse_change() -> NoReturn:
    raise FabricError(
        "Packed weights cannot be trained, merged into, resized or changed. Load the model with quantize=False, which "
        "expands them all, or with quantize_dense=False, which leaves the experts packed. Or freeze them with "
        "requires_grad_(False), and train a LoRA adapter or the other weights."
    )


class _NoGradient(torch.autograd.Function):
    """A branch of its own, so that the gradients of inputs can still be asked for."""

    @staticmethod
    def forward(ctx: Any, *weights: Tensor) -> Tensor:
        return torch.zeros((), dtype=weights[0].dtype, device=weights[0].device)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> NoReturn:
        refuse_change()


def _is_matrix(weight: Any) -> bool:
    return type(weight) is PackedWeight and len(weight.packed.shape) == 2 and weight.experts is None


@torch.compiler.disable
def _linear(x: Tensor, weight: PackedWeight, bias: Tensor | None = None) -> Tensor:
    return refusing_gradients(linear(x, weight.packed, bias), [weight])


@torch.compiler.disable
def _embedding(ids: Tensor, weight: PackedWeight) -> Tensor:
    packed = weight.packed
    if packed.transposed or len(packed.parts) > 1 or not ids.numel():
        rows = weight.dequantize().index_select(0, ids.flatten())
    else:
        rows = packed.with_data(packed.data.index_select(0, ids.flatten())).dequantize(weight.dtype)
    return refusing_gradients(rows.view(*ids.shape, packed.shape[1]), [weight])


def _still_packed(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The result, if it takes no expanding."""
    given = (
        args[0]
        if args and isinstance(args[0], list | tuple)
        else args[: 1 + (func in (aten.copy_.default, aten.equal.default))]
    )
    if not given or {type(each) for each in given} != {PackedWeight} or len(set(map(layout_of, given))) > 1:
        return None
    first, packed = given[0], given[0].packed
    if func in _SAME:
        return first._holding(packed)
    if func is aten.clone.default:
        return first._holding(packed.with_data(packed.data.clone()))
    if func is aten._to_copy.default and kwargs.get("dtype") in (None, *_DTYPES):
        return first._holding(packed.to(kwargs.get("device") or packed.device), kwargs.get("dtype"))
    if func is aten.equal.default and torch.equal(packed.data, args[1].packed.data):
        return True
    if func is aten.copy_.default and first.shape == args[1].shape and args[1].experts in (None, first.experts):
        packed.data.copy_(args[1].packed.data)
        return first
    last_two = {first.ndim - 2, first.ndim - 1}
    if func is aten.t.default or (func is aten.transpose.int and {dim % first.ndim for dim in args[1:]} == last_two):
        return first._holding(packed.mT)
    if position := _ON_ROWS.get(func) or _ON_MATRICES.get(func) or _ADDING.get(func):
        return _along(func, given, list(args), position) if len({each.experts for each in given}) == 1 else None
    return None


def _along(func: Any, given: Sequence[PackedWeight], args: list[Any], position: int) -> Any:
    first, packed = given[0], given[0].packed
    count = first.ndim + (func in _ADDING)
    dim = (args[position] if len(args) > position else 0) % count
    if dim >= count - 2:
        if func not in _ON_ROWS or dim != count - 2 + packed.transposed or len(packed.parts) > 1:
            return None
        dim = count - 2
    datas = [each.packed.data for each in given]
    args[0], args[position : position + 1] = datas if isinstance(args[0], list | tuple) else datas[0], [dim]
    results = func(*args)
    if not all(each.shape[-2] for each in tree_leaves(results)):
        return None
    return tree_map_only(Tensor, lambda data: first._holding(packed.with_data(data.contiguous())), results)
