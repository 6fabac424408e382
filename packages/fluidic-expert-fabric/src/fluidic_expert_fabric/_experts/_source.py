"""Where an expert's weights come from. Loading, failover and repair all read them in this one way."""

import functools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

import torch
import xxhash
from torch import Tensor

from fluidic_expert_fabric._core import CheckpointError
from fluidic_expert_fabric._experts._store import ExpertStore

_READERS = 4


class ExpertSource(Protocol):
    """A checkpoint, or the peers that hold a copy."""

    def read(self, layer: ExpertStore, expert: int) -> list[Tensor]:
        """The expert's buffers, on the CPU and in the layer's dtype."""
        ...


class CheckedSource:
    """It takes a checksum as an expert is first read. So a bank can be compared with the source without a read."""

    def __init__(self, source: ExpertSource) -> None:
        self._source = source
        self._checksums: dict[tuple[str, int], int] = {}

    def read(self, layer: ExpertStore, expert: int) -> list[Tensor]:
        buffers = self._source.read(layer, expert)
        checksum = _checksum(buffers)
        if self._checksums.setdefault((layer.name, expert), checksum) != checksum:
            raise CheckpointError(
                f"Expert {expert} of {layer.name} has changed on disk since it was loaded. Leave the checkpoint alone "
                "while a job runs, or use replicas=2."
            )
        return buffers

    def matches(self, layer: ExpertStore, expert: int) -> bool:
        """Whether the layer's bank of `expert` has the source's values."""
        if (layer.name, expert) not in self._checksums:  # it has moved here from another rank
            self.read(layer, expert)
        return _checksum(layer.buffers(expert)) == self._checksums[layer.name, expert]


def fill(layer: ExpertStore, source: ExpertSource) -> None:
    """Read every expert that the layer holds into its bank. No more than a few are in memory twice."""
    held = range(layer.banks) if layer.held is None else layer.held
    with ThreadPoolExecutor(_READERS) as pool:
        for start in range(0, len(held), _READERS):
            experts = held[start : start + _READERS]
            for expert, buffers in zip(experts, pool.map(functools.partial(source.read, layer), experts), strict=True):
                for bank, buffer in zip(layer.buffers(expert), buffers, strict=True):
                    bank.copy_(buffer)


def _checksum(buffers: Sequence[Tensor]) -> int:
    digest = xxhash.xxh3_64()
    for buffer in buffers:
        digest.update(buffer.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.intdigest()
