"""The other ranks as a source of experts: from their banks, or from their files for a rank that has none."""

import struct
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from fluidic_expert_fabric._core import CheckpointError, Fabric, logger
from fluidic_expert_fabric._experts import ExpertSource, ExpertStore

_TOPIC = "bank"
_QUESTION = struct.Struct("<5q")  # who asks, a layer, an expert, one of its buffers, and the first byte that is wanted
# In place of an expert: the module's other tensors.
_OTHERS = -1
# The rank that answers computes no rows meanwhile.
_MOST_BYTES = 4 << 20


class NoReplica(CheckpointError):
    """No other rank can give the expert."""


class PeerSource:
    """It reads inside a serving call.

    Attributes:
        files: this rank's checkpoint, from which it answers for experts that it does not hold.
    """

    def __init__(self, fabric: Fabric, stores: Sequence[ExpertStore]) -> None:
        self._fabric, self._stores = fabric, list(stores)
        self.files: ExpertSource | None = None
        self._being_read: dict[int, tuple[tuple[int, int], list[Tensor]]] = {}  # by the rank that asks
        fabric.exchange.responders[_TOPIC] = self._send

    def read(self, layer: ExpertStore, expert: int, into: Sequence[Tensor] = ()) -> list[Tensor]:
        offers = self._fabric.group.offers
        # One that has no files yet is only now reading its own copy.
        holders = sorted(self._fabric.placement.holders(expert), key=lambda rank: not offers[rank].has_files)
        readers = [rank for rank, offer in enumerate(offers) if offer.has_files and self.files is None]
        if readers:
            readers = readers[expert % len(readers) :] + readers
        likes = [stack.new_empty(stack.shape[1:], device="meta") for stack in layer.memory]
        return self._fetch([*holders, *readers], layer, expert, likes)

    def read_others(self, layer: ExpertStore) -> None:
        """Fill what `ExpertStore.others` gives."""
        others, offers = list(layer.others().values()), self._fabric.group.offers
        ranks = sorted(range(len(offers)), key=lambda rank: not offers[rank].has_dense)
        for own, theirs in zip(others, self._fetch(ranks, layer, _OTHERS, others) if others else (), strict=True):
            own.detach().copy_(theirs)

    def _fetch(self, ranks: Iterable[int], layer: ExpertStore, expert: int, likes: Sequence[Tensor]) -> list[Tensor]:
        fabric, number = self._fabric, self._stores.index(layer)
        found = [torch.empty(like.shape, dtype=like.dtype, device="cpu") for like in likes]
        for rank in dict.fromkeys(ranks):
            if rank == fabric.rank or rank in fabric.group.gone:
                continue
            if all(self._fill(rank, (number, expert, index), each) for index, each in enumerate(found)):
                return found
        raise NoReplica(
            f"Rank {fabric.rank} has no checkpoint, and no other rank can send it expert {expert} of {layer.name}. "
            "Start a rank that has the files first, or copy them to this host."
        )

    def _fill(self, rank: int, place: tuple[int, int, int], tensor: Tensor) -> bool:
        fabric, data, first = self._fabric, _bytes_of(tensor).numpy().data, 0
        while first < len(data):
            with fabric.generation.call(serving=True):
                if not (piece := fabric.exchange.ask(rank, _TOPIC, _QUESTION.pack(fabric.rank, *place, first))):
                    return False
            data[first : first + len(piece)] = piece
            first += len(piece)
        return True

    def _send(self, question: bytes, most: int) -> bytes | None:
        asker, number, expert, index, first = _QUESTION.unpack(question)
        if (buffers := self._to_send(asker, number, expert)) is None:
            return None
        flat, end = _bytes_of(buffers[index].detach().contiguous()), first + min(most, _MOST_BYTES)
        if index == len(buffers) - 1 and end >= len(flat):
            self._being_read.pop(asker, None)
        return bytes(flat[first:end].cpu().numpy())

    def _to_send(self, asker: int, number: int, expert: int) -> list[Tensor] | None:
        fabric, store = self._fabric, self._stores[number]
        if expert == _OTHERS:
            return list(store.others().values())
        if expert in fabric.group.held and (self.files or fabric.recovery.has_source or fabric.recovery.is_sealed):
            is_sound = expert not in fabric.group.bad_banks() or fabric.recovery.mend(expert)
            return store.buffers(expert) if is_sound else None
        if self.files is None:
            return None
        if self._being_read.get(asker, [None])[0] != (number, expert):
            try:
                self._being_read[asker] = (number, expert), self.files.read(store, expert)
            except CheckpointError as error:
                logger.error("Rank %d cannot read expert %d for rank %d. %s", fabric.rank, expert, asker, error)
                return None
        return self._being_read[asker][1]


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.view(-1).view(torch.uint8)
