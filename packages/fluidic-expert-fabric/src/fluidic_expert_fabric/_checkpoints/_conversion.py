"""Stored tensors in a model's names and layouts, by transformers' own conversions."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from fluidic_expert_fabric._checkpoints._hub_names import StandIn
from fluidic_expert_fabric._checkpoints._reading import Lazy


class Entry(NamedTuple):
    """A stored tensor, and where transformers loads it.

    Attributes:
        targets: the parameters that it may go into. ERNIE 4.5 VL numbers the experts of two stacks as one list.
        pattern: that of the converter which it goes through, if any.
    """

    key: str
    stored: Lazy
    targets: tuple[str, ...]
    pattern: str | None


class Conversion:
    """`parameters` has a tensor of the right shape under each name of the model's state dict."""

    def __init__(self, model: Any, parameters: Mapping[str, Tensor], transforms: Sequence[Any]) -> None:
        self.parameters = dict(parameters)
        self._model = StandIn(model, [], self.parameters)
        self._renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        self._converters = [each for each in transforms if isinstance(each, WeightConverter)]
        self._by_pattern = {pattern: each for each in self._converters for pattern in each.source_patterns}

    def entry(self, key: str, stored: Lazy) -> Entry:
        """This also marks the transforms that match as used, by which transformers later saves the model."""
        prefix = self._model.base_model_prefix
        target, pattern = rename_source_key(key, self._renamings, self._converters, prefix, self.parameters)
        if target not in self.parameters:
            return Entry(key, stored, (key,), None)
        if pattern is None:
            return Entry(key, stored, (target,), None)
        outputs = self._by_pattern[pattern].target_patterns
        return Entry(key, stored, tuple(target.replace(outputs[0], each) for each in outputs), pattern)

    def convert(self, entries: Iterable[Entry], read: Callable[[Lazy], Tensor]) -> Iterator[tuple[str, Tensor]]:
        """By name. It reads the tensors of one parameter at a time."""
        joined: dict[str, list[Entry]] = {}
        for entry in sorted(entries, key=lambda each: dot_natural_key(each.key)):
            if entry.pattern is None:
                yield entry.targets[0], read(entry.stored)
            else:
                joined.setdefault(entry.targets[0], []).append(entry)
        for target, parts in joined.items():
            converter: Any = copy.deepcopy(self._by_pattern[str(parts[0].pattern)])
            for part in parts:
                converter.add_tensor(target, part.key, part.pattern, read(part.stored))
            for name, tensor in converter.convert(target, model=self._model, config=self._model.config).items():
                yield name, tensor[0] if isinstance(tensor, list) else tensor


def shape_only(stored: Lazy) -> Tensor:
    """In place of reading it."""
    return stored.blank().float()
