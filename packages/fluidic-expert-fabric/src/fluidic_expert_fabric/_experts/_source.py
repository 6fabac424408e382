"""Where an expert's weights come from. Loading, failover and repair all read them in this one way."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

import torch
from torch import Tensor

from fluidic_expert_fabric._core import CheckpointError
from fluidic_expert_fabric._experts._checksum import bank_checksum
from fluidic_expert_fabric._experts._store import ExpertStore

_MOST_READERS = 4
# What the experts that are being read may take beside those that a rank holds: bytes, and a share of those.
_LEAST_ROOM, _ROOM = 100 * 10**6, 0.1


class ExpertSource(Protocol):
    """A checkpoint, or the peers that hold a copy."""

    def read(self, layer: ExpertStore, expert: int, into: Sequence[Tensor] = ()) -> list[Tensor]:
        """The expert's buffers, on the CPU and as the layer holds them. To spare a copy, they may be `into`."""
        ...


class CheckedSource:
    """It takes a checksum as an expert is first read. So a bank can be compared with the source without a read."""

    def __init__(self, source: ExpertSource, known: Sequence[Any] = ()) -> None:
        self._source = source
        self._checksums: dict[tuple[str, int], int] = {(name, expert): value for name, expert, value in known}

    @property
    def known(self) -> list[Any]:
        """The checksums so far, for JSON."""
        return [[*key, value] for key, value in self._checksums.items()]

    def read(self, layer: ExpertStore, expert: int, into: Sequence[Tensor] = ()) -> list[Tensor]:
        buffers = self._source.read(layer, expert, into)
        found = bank_checksum(buffers, on_host=True)
        if self._checksums.setdefault((layer.name, expert), found) != found:
            raise CheckpointError(
                f"Expert {expert} of {layer.name} differs on disk from the one that the job loaded. Give all ranks "
                "the same checkpoint and leave it alone while the job runs, or use replicas=2."
            )
        return buffers

    def compare(self, gather: Callable[[Any], list[Any]]) -> None:
        """Collective, once all ranks have read their experts. From then on each knows the checksums of all."""
        first: dict[tuple[str, int], tuple[int, int]] = {}
        for rank, theirs in enumerate(gather(self.known)):
            for name, expert, value in theirs:
                other, known = first.setdefault((name, expert), (rank, value))
                if known != value:
                    raise CheckpointError(
                        f"Ranks {other} and {rank} have read different values for expert {expert} of {name}. "
                        "Give all ranks the same checkpoint."
                    )
        self._checksums = {key: value for key, (_, value) in first.items()}

    def matches(self, layer: ExpertStore, expert: int, buffers: Sequence[Tensor] = ()) -> bool:
        """Whether `buffers`, by default the layer's bank of `expert`, have the source's values."""
        return bank_checksum(buffers or layer.buffers(expert)) == self._checksums[layer.name, expert]


def fill(layer: ExpertStore, source: ExpertSource, readers: int = _MOST_READERS) -> None:
    """Read every expert that the layer holds into its bank. With one reader, that is the caller's thread."""

    # The one mode that may write to every tensor. A thread does not inherit the caller's.
    @torch.inference_mode()
    def read_in(expert: int) -> None:
        banks = layer.buffers(expert)
        for bank, buffer in zip(banks, source.read(layer, expert, banks), strict=True):
            if buffer.data_ptr() != bank.data_ptr():
                bank.copy_(buffer)

    with ThreadPoolExecutor(readers) as pool:
        list((pool.map if readers > 1 else map)(read_in, range(layer.banks) if layer.held is None else layer.held))


def readers_for(held_bytes: int, expert_bytes: int) -> int:
    """Each holds an expert twice. `expert_bytes` is that of one layer, as the files have it."""
    return int(max(1, min(_MOST_READERS, max(_LEAST_ROOM, _ROOM * held_bytes) // (2 * expert_bytes))))
