"""Noticing that one rank's experts were copied over another's, as by whatever takes all parameters for replicas."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from fluidic_expert_fabric._core import Fabric
from fluidic_expert_fabric._experts import Split, memory_of
from fluidic_expert_fabric._model._patches import patch
from fng import FabricError

_VALUES = 32
# On a parameter: [2, E, values], all experts' samples as they were loaded, and as the ranks last told each other.
_KNOWN = "_fluidic_known"


def samples_of(tensor: Tensor, split: Split) -> Tensor:
    """[experts, values], from evenly spaced places of each."""
    by_expert = split.by_expert(memory_of(tensor).as_subclass(Tensor))
    index: Any = slice(None), *_places(by_expert.shape[1:])
    return by_expert[index].float().cpu()


def remember(weight: Tensor, samples: Tensor) -> None:
    """`samples` are of all experts, with the values that the ranks' shares of `weight` have just been given."""
    patch(weight, _KNOWN, torch.stack([samples, samples]))


class Watch:
    """One for all layers of a model. `witnesses` gives the few split parameters that it looks at."""

    def __init__(self, fabric: Fabric, witnesses: Callable[[], Mapping[Any, Split]]) -> None:
        self._fabric, self._witnesses, self._checked_in = fabric, witnesses, -1

    def before_answering(self) -> None:
        """Weights change only between calls, so this looks once in each."""
        if self._checked_in != (serving := self._fabric.group.servings):
            self.check_alone()
            self._checked_in = serving

    def check_alone(self) -> None:
        """Raise if this rank's experts now look like a peer's. A step or two of training does not hide that."""
        rank, table = self._fabric.rank, self._fabric.placement.experts
        for weight, split in self._witnesses().items() if len(table) > 1 else ():
            if (known := getattr(weight, _KNOWN, None)) is None:
                continue
            now, own = samples_of(weight, split), known[1, list(table[rank])]
            if torch.equal(now, own):
                continue
            change = min((now - own).norm(), now.norm())
            for peer, held in enumerate(table):
                near = len(held) == len(now) and (now - known[1, list(held)]).norm() < change / 4
                if near and _is_telling(now, known, table[rank], held):
                    raise _overwritten(peer, rank)

    def check_together(self) -> None:
        """In step. It also sees an overwrite with values that no peer has heard of."""
        fabric, table = self._fabric, self._fabric.placement.experts
        if len(table) == 1:
            return
        witnesses = self._witnesses()
        texts = fabric.exchange.gather([samples_of(*each).numpy().tobytes().hex() for each in witnesses.items()])
        # Ranks that differ in their adapters get their error elsewhere.
        for weight, by_member in zip(witnesses, zip(*texts, strict=False), strict=False):
            latest = torch.full((fabric.num_experts, _VALUES), torch.nan, device="cpu")
            known, first_with = getattr(weight, _KNOWN, None), dict[str, int]()
            for rank, text in zip(fabric.members, by_member, strict=True):
                if not table[rank]:
                    continue
                now = torch.frombuffer(bytearray.fromhex(text), dtype=torch.float32).view(-1, _VALUES)
                latest[list(table[rank])], other = now, first_with.setdefault(text, rank)
                if other != rank and known is not None and _is_telling(now, known, table[rank], table[other]):
                    raise _overwritten(other, rank)
            patch(weight, _KNOWN, torch.stack([latest if known is None else known[0], latest]))


def _is_telling(now: Tensor, known: Tensor, ours: tuple[int, ...], theirs: tuple[int, ...]) -> bool:
    """Whether it means anything that two ranks have the samples `now`.

    It does not if they are filled with one value, or have diverged. Nor does it for experts that began as copies of
    one dense layer, while they differ by a few rounding steps or once they are set back to their start.
    """
    if not now.isfinite().all() or len(now.unique()) < 2 or torch.equal(now, known[0, list(ours)]):
        return False
    differing = (known[1, list(ours)] - known[1, list(theirs)]).abs() > 0
    return bool((differing.sum(1) > _VALUES // 2).any())


@functools.lru_cache(maxsize=64)
@torch.inference_mode(False)
def _places(shape: torch.Size) -> tuple[Tensor, ...]:
    # Not a round step, which would keep to one column.
    step = math.prod(shape) // _VALUES
    return torch.unravel_index(torch.arange(_VALUES, device="cpu") * (step + 1) % math.prod(shape), shape)


def _overwritten(*ranks: int) -> FabricError:
    return FabricError(
        f"Ranks {min(ranks)} and {max(ranks)} now hold the same expert weights, so one has overwritten the other's. "
        "Broadcast no experts, and save and load with fef's functions, not torch.distributed's. "
        "Then load the model again."
    )
