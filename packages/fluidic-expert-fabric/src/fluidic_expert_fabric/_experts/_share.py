"""A tensor that says that it holds only one rank's experts."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn, Self

import torch
from torch import Tensor

from fluidic_expert_fabric._experts._packed import PackedWeight
from fng import FabricError

# Whoever asks for the bare numbers is about to store them without the label.
_BARE = {
    Tensor.untyped_storage, Tensor.storage, Tensor.data_ptr, Tensor.numpy, Tensor.tolist, Tensor.__array__,
    Tensor.__dlpack__,
}  # fmt: skip


class ExpertShare(Tensor):
    """The part of a parameter that one rank holds, as `state_dict()` gives it. What is computed from it is one too.

    Attributes:
        experts: the expert in each bank.
    """

    # Saved files name the class, so this name stays wherever the code moves.
    __module__ = "fluidic_expert_fabric"
    experts: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Tensor, experts: Sequence[int]) -> Self:
        share = tensor.as_subclass(cls)
        share.experts = tuple(experts)
        return share

    def to_local(self) -> Tensor:
        """A plain tensor in the same memory, which any saver will take for the whole."""
        return self.as_subclass(Tensor)

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _BARE:
            _refuse(args[0])
        given = list(_shares_in([args, list((kwargs or {}).values())]))
        labels = {share.experts for share in given}
        if func is Tensor.copy_ and len(labels) > 1:
            raise FabricError(f"The experts {args[1].experts} would overwrite {args[0].experts}. Copy no rank's share.")
        if func is Tensor.copy_ and _is_whole_parameter_for(*args[:2]):
            _refuse(args[1])
        result = super().__torch_function__(func, types, args, kwargs)

        def labelled(value: Any) -> Any:
            if isinstance(value, list | tuple) and any(isinstance(each, cls) for each in value):
                return type(value)([labelled(each) for each in value])
            if not isinstance(value, cls) or "experts" in vars(value):
                return value
            plain = value.to_local()
            # Whoever joins several ranks' shares knows what they are, and a test or a total holds no weight.
            return plain if len(labels) > 1 or not plain.ndim or plain.dtype == torch.bool else cls.of(plain, *labels)

        return labelled(result)

    def __deepcopy__(self, memo: Any) -> Self:
        return self.of(self.to_local().clone(), self.experts)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"ExpertShare(experts={self.experts}, {self.to_local()!r})"

    # torch.distributed.checkpoint asks these of a tensor that is not the same on all ranks.

    def __create_write_items__(self, *arguments: Any) -> NoReturn:
        _refuse(self)

    __create_chunk_list__ = __get_tensor_shard__ = __create_write_items__


def with_label(tensor: Tensor, experts: Sequence[int]) -> Tensor:
    if not isinstance(tensor, PackedWeight):
        return ExpertShare.of(tensor, experts)
    share = tensor.to_local()
    share.experts = tuple(experts)
    return share


def label_of(tensor: Tensor) -> tuple[int, ...] | None:
    return tensor.experts if isinstance(tensor, ExpertShare | PackedWeight) else None


def without_label(tensor: Tensor, held: Sequence[int] | None) -> Tensor:
    """`torch.func.functional_call` puts a state dict's tensors in the parameters' places."""
    if not isinstance(tensor, ExpertShare | PackedWeight) or tensor.experts is None:
        return tensor
    if tensor.experts != tuple(range(len(tensor.experts)) if held is None else held):
        _refuse(tensor)
    return tensor.to_local()


def _is_whole_parameter_for(target: Tensor, source: Any) -> bool:
    """A rank that holds all experts in another order has shares that fit a plain model."""
    if not isinstance(target, torch.nn.Parameter) or "_fluidic_patches" in vars(target):
        return False
    return list(source.experts) != sorted(source.experts) == list(range(len(source.experts)))


def _shares_in(values: Any) -> Iterator[ExpertShare]:
    for value in values:
        if isinstance(value, ExpertShare):
            yield value
        elif isinstance(value, list | tuple):
            yield from _shares_in(value)


def _refuse(share: Any) -> NoReturn:
    raise FabricError(
        f"This tensor holds only some of the experts, or all in another order: {list(share.experts)}. "
        "Call fef.save_pretrained(model, folder) on every rank. To read this rank's values, call its to_local()."
    )


torch.serialization.add_safe_globals([ExpertShare])
