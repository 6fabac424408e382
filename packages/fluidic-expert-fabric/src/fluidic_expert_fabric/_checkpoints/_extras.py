"""Tensors of a checkpoint that its model does not use, such as a layer for predicting a further token.

The config still announces them to other programs, so a save carries them over. They stay on disk until then.
"""

import os
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fluidic_expert_fabric._checkpoints._job import Job
from fluidic_expert_fabric._checkpoints._layouts import Layout
from fluidic_expert_fabric._checkpoints._published import PackedTensor
from fluidic_expert_fabric._checkpoints._reading import Lazy, StoredTensor
from fluidic_expert_fabric._checkpoints._writing import Piece
from fluidic_expert_fabric._core import logger
from fluidic_expert_fabric._model import patch

_EXTRAS = "_fluidic_extras"


class Extras:
    """It keeps their files open, so that the first checkpoint may be replaced or deleted before the next save."""

    def __init__(self, tensors: Mapping[str, Lazy]) -> None:
        self._files: dict[str, int] = {}
        self._tensors = {key: self._kept_open(stored) for key, stored in sorted(tensors.items())}
        self._as_opened = self._state()

    def __contains__(self, key: str) -> bool:
        return key in self._tensors

    def __bool__(self) -> bool:
        return bool(self._tensors)

    def blanks(self, job: Job, dtype: torch.dtype) -> dict[str, Tensor]:
        """Collective. They are on the meta device. Those that are quantized stand for `dtype`."""
        try:
            intact = self._state() == self._as_opened
        except OSError:
            intact = False
        if not all(job.gather(intact)):
            # An error would cost the weights that do exist.
            logger.warning(
                "The checkpoint was overwritten in place, so its %d unused tensors, such as %s, cannot be saved.",
                len(self._tensors),
                min(self._tensors, default=""),
            )
            return {}
        return {
            key: stored.blank() if isinstance(stored, StoredTensor) else stored.blank().to(dtype)
            for key, stored in self._tensors.items()
        }

    def pieces(self, job: Job, blanks: Mapping[str, Tensor], layout: Layout) -> Iterator[Piece]:
        """The ranks take turns."""
        for key in list(blanks)[job.members.index(job.rank) :: len(job.members)]:
            yield from (
                Piece(*each) for each in layout.stored(key, self._tensors[key][...].to(blanks[key].dtype)).items()
            )

    def _kept_open(self, stored: Any) -> Any:
        if isinstance(stored, PackedTensor):
            return replace(
                stored, codes=self._kept_open(stored.codes), scales=stored.scales and self._kept_open(stored.scales)
            )
        if stored.path not in self._files:
            self._files[stored.path] = os.open(stored.path, os.O_RDONLY)
            weakref.finalize(self, os.close, self._files[stored.path])
        return replace(stored, opened=self._files[stored.path])

    def _state(self) -> list[bytes]:
        """Of the contents, since a file's time also changes when it is only touched."""
        sizes = [str(os.fstat(file).st_size).encode() for file in self._files.values()]
        return sizes + [each.first_bytes(64) for each in self._tensors.values()]


def keep_extras(model: Any, tensors: Mapping[str, Lazy]) -> None:
    patch(model, _EXTRAS, Extras(tensors))


def extras_of(model: Any) -> Extras:
    return vars(model).get(_EXTRAS) or Extras({})
