"""A sharded model's tensors as its family's checkpoints name them. transformers converts, an expert at a time."""

import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import PrefixChange, revert_weight_conversion

from fluidic_expert_fabric._checkpoints._layouts import Fp8, Layout, WholeRows, published_layout
from fluidic_expert_fabric._checkpoints._writing import Blank, Piece, blank_like
from fluidic_expert_fabric._experts import PackedWeight, Split

# The name of one expert's tensor: what is before its number, the number, and the rest.
NUMBERED = re.compile(r"(.*experts?[._])(\d+)(\..*)")


class HubTensors:
    """`blanks` are the tensors of the whole checkpoint, in which `layout` stores its `weights`.

    Args:
        stacks: this rank's share of the tensors that have one entry for each expert first.
        convert: False keeps the names and layouts that the model has in memory, which transformers loads too.
        gather: tells all ranks' values.
    """

    def __init__(
        self,
        model: Any,
        dense: Mapping[str, Tensor],
        stacks: Mapping[str, Tensor],
        num_experts: int,
        convert: bool,
        gather: Callable[[bool], list[bool]],
    ) -> None:
        self._model, self._dense, self._stacks, self._num_experts = model, dense, stacks, num_experts
        self._conversions = _conversions_of(model) if convert else []
        self.layout = Layout()
        if packed := [each.packed for each in (*dense.values(), *stacks.values()) if isinstance(each, PackedWeight)]:
            self.layout = published_layout(model, packed)
            if not all(gather(convert and self._keeps_every_bit())):
                self.layout = WholeRows()
        # Some families' files mix several stacks in one list of experts.
        if isinstance(self.layout, WholeRows) or not self._plan():
            self._conversions, self.layout = [], WholeRows() if packed else self.layout
            self._plan()

    def dense_pieces(self) -> Iterator[Piece]:
        for name, weight in self._renamed(self._dense).items():
            yield from (Piece(*each) for each in self.layout.stored(name, weight).items())

    def expert_pieces(self, banks: Sequence[tuple[int, int]]) -> Iterator[Piece]:
        """`banks` are given with their experts."""
        for name, stack in self._stacks.items():
            for bank, expert in banks:
                for key, tensor in self._converted({name: stack[bank : bank + 1]}).items():
                    yield _piece_of(key, tensor, expert)

    def _keeps_every_bit(self) -> bool:
        """Whether no conversion expands this rank's packed weights, and the layout holds them all."""
        # The experts of a stack differ only in their values, which matter only for FP8's scales.
        most = self._num_experts if isinstance(self.layout, Fp8) else 1
        banks = ((name, bank) for name, stack in self._stacks.items() for bank in range(min(len(stack), most)))
        experts = ({name: self._stacks[name][bank : bank + 1]} for name, bank in banks)
        for given in itertools.chain([self._dense], experts):
            try:
                before, after = (
                    {name: each.packed for name, each in tensors.items() if isinstance(each, PackedWeight)}
                    for tensors in (given, self._renamed(given))
                )
            except (ValueError, KeyError):
                return False
            if sum(each.nbytes for each in before.values()) != sum(each.nbytes for each in after.values()):
                return False
            if not all(self.layout.holds(name, each) for name, each in after.items()):
                return False
        return True

    def _plan(self) -> bool:
        """Whether converting each expert alone gives the same tensors as converting the whole model."""
        dense = {name: tensor.to("meta") for name, tensor in self._dense.items()}
        self.weights = self._renamed(
            dense | {name: _empty(each, self._num_experts) for name, each in self._stacks.items()}
        )
        try:
            if self._pieced(dense, self._renamed) != {name: blank_like(each) for name, each in self.weights.items()}:
                return False
        except (ValueError, KeyError):
            return False
        self.blanks = self._pieced(dense, self._converted)
        return True

    def _pieced(self, dense: Mapping[str, Tensor], convert: Callable[..., dict[str, Tensor]]) -> dict[str, Blank]:
        pieced = {name: blank_like(tensor) for name, tensor in convert(dense).items()}
        for name, stack in self._stacks.items():
            for key, tensor in convert({name: _empty(stack, 1)}).items():
                if NUMBERED.fullmatch(key):
                    names = (_piece_of(key, tensor, expert).name for expert in range(self._num_experts))
                    pieced |= dict.fromkeys(names, blank_like(tensor))
                else:
                    shape = len(tensor) * self._num_experts, *tensor.shape[1:]
                    pieced[key] = Blank(shape, tensor.dtype, parts=self._num_experts)
        return pieced

    def _converted(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return self.layout.all_stored(self._renamed(tensors))

    def _renamed(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        stand_in: Any = StandIn(self._model, self._conversions, tensors)
        converted: dict[str, Tensor] = revert_weight_conversion(stand_in, dict(tensors))
        return converted


class StandIn:
    """The model as conversions must see it: some compare a tensor's shape with its parameter's."""

    def __init__(self, model: Any, conversions: list[Any], tensors: Mapping[str, Tensor]) -> None:
        self._model, self._weight_conversions, self._tensors = model, conversions, tensors

    def get_parameter(self, name: str) -> Any:
        return self._tensors[name] if name in self._tensors else self._model.get_parameter(name)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)


def _conversions_of(model: Any) -> list[Any]:
    """Those that loaded the model, or else its family's."""
    if (used := getattr(model, "_weight_conversions", None)) is not None:
        return list(used)
    usual = get_model_conversion_mapping(model, add_legacy=False)
    return [each for each in usual if not isinstance(each, PrefixChange)]


def loading_conversions(model: Any) -> list[Any]:
    """For any checkpoint of its family, and for one that it has saved under the names of a `key_mapping`."""

    def patterns(conversion: Any) -> tuple[Any, Any]:
        return conversion.source_patterns, conversion.target_patterns

    usual = get_model_conversion_mapping(model)
    known = list(map(patterns, usual))
    return [*(each for each in _conversions_of(model) if patterns(each) not in known), *usual]


def _empty(stack: Tensor, count: int) -> Tensor:
    return Split().empty_like(stack.to("meta"), count)


def _piece_of(key: str, tensor: Tensor, expert: int) -> Piece:
    if match := NUMBERED.fullmatch(key):
        return Piece(f"{match[1]}{expert}{match[3]}", tensor)
    return Piece(key, tensor, expert)
