"""A model's files as a source of experts, whichever way they name them."""

import functools
import itertools
import os
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from fluidic_expert_fabric._checkpoints._conversion import Conversion, Entry, shape_only
from fluidic_expert_fabric._checkpoints._hub_names import NUMBERED
from fluidic_expert_fabric._checkpoints._published import with_scales
from fluidic_expert_fabric._checkpoints._reading import Lazy, StoredTensor, checksum_of, open_file
from fluidic_expert_fabric._checkpoints._schemes import Scheme
from fluidic_expert_fabric._core import CheckpointError, logger
from fluidic_expert_fabric._experts import ExpertStore, expanded, layout_of


class CheckpointFiles:
    """It holds no file open, so a checkpoint that is deleted frees its space.

    Attributes:
        checksum: of a sample, which tells two checkpoints of one shape apart.
    """

    def __init__(self, paths: Sequence[str], tensors: Mapping[str, Lazy]) -> None:
        self._stamps = {path: _stamp_of(path) for path in paths}
        self.tensors, self.checksum = tensors, checksum_of(tensors)

    @classmethod
    def of_safetensors(cls, paths: Sequence[str], scheme: Scheme | None) -> Self:
        for path in paths:
            if not path.endswith(".safetensors"):
                raise CheckpointError(
                    f"{path} is not a safetensors file, so it cannot be read in parts. Save the model again with "
                    "save_pretrained, or load it with transformers and call fef.shard."
                )
        # A rank may read them again after the program has changed its working directory.
        paths = [str(Path(path).absolute()) for path in paths]
        tensors = {key: stored for path in paths for key, stored in open_file(path)[0].items()}
        return cls(paths, with_scales(tensors, scheme))

    def read(self, stored: Lazy, dtype: torch.dtype, into: Tensor | None) -> Tensor:
        """Raises if its file has been rewritten, replaced or removed."""
        try:
            return (stored.read(into) if isinstance(stored, StoredTensor) else stored[...]).to(dtype)
        finally:
            # Afterwards, so that it covers the read, and explains a failed one.
            for path in stored.paths:
                if _stamp_of(path) != self._stamps[path]:
                    raise CheckpointError(
                        f"The checkpoint has changed on disk since it was loaded ({path}). Leave it alone while a job "
                        "runs, or use replicas=2."
                    )


class CheckpointSource:
    """Making one reads no weight, and raises unless the files have tensors for every expert.

    Args:
        parameters: the state dict of `model`. Only its names and shapes count, and not the stacks' number of banks.
        stacks: the names of the stacks in it.
        transforms: transformers' conversions from the files' names and layouts.

    Attributes:
        dense: the stored tensors that belong to no expert.
        unused: those of them for which the model has no place.
    """

    def __init__(
        self,
        files: CheckpointFiles,
        model: Any,
        parameters: Mapping[str, Tensor],
        transforms: Sequence[Any],
        stacks: set[str],
        num_experts: int,
    ) -> None:
        # Each expert is converted as the only one of a model.
        shapes = {name: (1, *each.shape[1:]) if name in stacks else each.shape for name, each in parameters.items()}
        blanks = {
            name: torch.empty(shape, dtype=parameters[name].dtype, device="meta") for name, shape in shapes.items()
        }
        self._num_experts = num_experts
        self._files, self.conversion = files, Conversion(model, blanks, transforms)
        self.dense: list[Entry] = []
        # By stack, the tensors that have all experts, and by stack and expert those that have one.
        self._stacked: dict[str, list[Entry]] = defaultdict(list)
        self._single: dict[tuple[str, int], list[Entry]] = defaultdict(list)
        self._sort(files.tensors, stacks, num_experts)
        self.unused = {entry.key: entry.stored for entry in self.dense if entry.targets[0] not in blanks}

    def read(self, layer: ExpertStore, expert: int, into: Sequence[Tensor] = ()) -> list[Tensor]:
        buffers = []
        for index, (name, stack, bank) in enumerate(itertools.zip_longest(layer.full_names, layer.stacks, into)):
            entries = self._entries(name, expert)
            # A converter must not get the bank as its input, since it may return a view of it.
            direct = bank is not None and [each.pattern for each in entries] == [None]
            read = functools.partial(self._files.read, dtype=stack.dtype, into=bank[None] if direct else None)
            buffers.append(layer.to_buffer(index, self._converted(name, stack, entries, read)))
        return buffers

    def blank(self, layer: ExpertStore, index: int) -> Tensor:
        """One expert's entry of a stack, on the meta device. It is packed if the files pack all experts alike."""
        name, stack = layer.full_names[index], layer.stacks[index]
        kinds = {
            tuple(
                sorted(
                    (str(each.pattern), getattr(each.stored, "format", ""))
                    for each in self._single.get((name, expert), ())
                )
            ): expert
            for expert in range(self._num_experts)
        }
        found = [self._converted(name, stack, self._entries(name, expert), shape_only) for expert in kinds.values()]
        if len({layout_of(each) for each in found}) == 1 and layout_of(found[0]):
            return found[0].to(stack.dtype)
        if any(layout_of(each.stored.blank()) for expert in kinds.values() for each in self._entries(name, expert)):
            logger.warning("The tensors of %s are not all packed alike, so they cannot stay as they are.", name)
        return expanded(found[0]).to(stack.dtype)

    def _entries(self, name: str, expert: int) -> list[Entry]:
        stacked = [each._replace(stored=each.stored.take([expert])) for each in self._stacked.get(name, ())]
        return [*stacked, *self._single.get((name, expert), ())]

    def _converted(self, name: str, stack: Tensor, entries: list[Entry], read: Callable[[Lazy], Tensor]) -> Tensor:
        try:
            found = dict(self.conversion.convert(entries, read))[name]
        except (KeyError, RuntimeError, ValueError) as error:
            raise _misshapen(name, f"they cannot be joined ({error})") from error
        if found.shape != (needed := (1, *stack.shape[1:])):
            raise _misshapen(name, f"one expert would have the shape {list(found.shape)}, not {list(needed)}")
        return found[0]

    def _sort(self, tensors: Mapping[str, Lazy], stacks: set[str], num_experts: int) -> None:
        unseen = set(stacks)
        numbered: dict[tuple[str, str, int], set[int]] = defaultdict(set)
        for key, stored in tensors.items():
            entry = self.conversion.entry(key, stored)
            unseen.difference_update(entry.targets)
            if entry.targets[0] not in stacks:
                self.dense.append(entry)
                continue
            dimensions = self.conversion.parameters[entry.targets[0]].ndim
            if len(stored.shape) == dimensions and stored.shape[0] == num_experts:
                for name in entry.targets:
                    self._stacked[name].append(entry)
            elif len(stored.shape) == dimensions - 1 and (match := NUMBERED.fullmatch(key)):
                numbered[match[1], match[3], len(entry.targets) * num_experts].add(number := int(match[2]))
                for name in entry.targets:
                    self._single[name, number % num_experts].append(entry)
            else:
                raise CheckpointError(
                    f"{key} has the shape {list(stored.shape)}, which is neither one expert nor a stack of "
                    f"{num_experts}. Check the config, or load the model with transformers and call fef.shard."
                )
        _check_complete(sorted(unseen), numbered)


def _check_complete(absent: list[str], numbered: Mapping[tuple[str, str, int], set[int]]) -> None:
    """On every rank, whichever would need the missing expert. `numbered` has the numbers in each list of tensors."""
    for (before, after, count), numbers in numbered.items():
        absent += [f"{before}{number}{after}" for number in range(count) if number not in numbers]
        if max(numbers) >= count:
            raise CheckpointError(
                f"The checkpoint has {before}{max(numbers)}{after}, but the config only {count} experts. "
                "Use the config that was saved with these weights."
            )
    if absent:
        raise CheckpointError(
            f"The checkpoint lacks {absent[0]} ({len(absent)} expert tensors in all). Download or copy it again."
        )


def _misshapen(name: str, reason: str) -> CheckpointError:
    return CheckpointError(
        f"The checkpoint's tensors for {name} are incomplete or do not have the config's shape: {reason}. "
        "Check the config, or download or copy the model again."
    )


def _stamp_of(path: str) -> object:
    try:
        status = os.stat(path)
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns
