"""Where an expert's weights come from. Loading, failover and repair all read them in this one way."""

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

    def read(self, layer: ExpertStore, expert: int, into: Sequence[Tensor] = ()) -> list[Tensor]:
        """The expert's buffers, on the CPU and in the layer's dtype. They may be those of `into`, to spare a copy."""
        ...


class CheckedSource:
    """It takes a checksum as an expert is first read. So a bank can be compared with the source without a read."""

    def __init__(self, source: ExpertSource) -> None:
        self._source = source
        self._checksums: dict[tuple[str, int], int] = {}

    def read(self, layer: ExpertStore, expert: int, into: Sequence[Tensor] = ()) -> list[Tensor]:
        buffers = self._source.read(layer, expert, into)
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

    # The one mode that may write to every tensor. A thread does not inherit the caller's.
    @torch.inference_mode()
    def read_in(expert: int) -> None:
        banks = layer.buffers(expert)
        for bank, buffer in zip(banks, source.read(layer, expert, banks), strict=True):
            if buffer.data_ptr() != bank.data_ptr():
                bank.copy_(buffer)

    with ThreadPoolExecutor(_READERS) as pool:
        list(pool.map(read_in, range(layer.banks) if layer.held is None else layer.held))


def _checksum(buffers: Sequence[Tensor]) -> int:
    digest = xxhash.xxh3_64()
    for buffer in buffers:
        digest.update(buffer.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.intdigest()
