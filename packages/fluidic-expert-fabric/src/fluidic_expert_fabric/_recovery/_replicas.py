"""The other copies of a damaged expert, as a source."""

import struct
from collections.abc import Sequence

import torch
from torch import Tensor

from fluidic_expert_fabric._core import Fabric
from fluidic_expert_fabric._experts import ExpertStore

_TOPIC = "bank"
_QUESTION = struct.Struct("<3q")  # an expert, a stack, and the first byte that is wanted


class NoReplica(LookupError):
    """Every other copy of the expert is lost or damaged."""


class ReplicaSource:
    """It reads inside a serving call, by asking the expert's other holders for their bytes."""

    def __init__(self, fabric: Fabric, stores: Sequence[ExpertStore]) -> None:
        self._fabric = fabric
        self._stacks = [(store, index) for store in stores for index in range(len(store.stacks))]
        fabric.exchange.responders[_TOPIC] = self._send

    def read(self, layer: ExpertStore, expert: int, into: Sequence[Tensor] = ()) -> list[Tensor]:
        likes = enumerate(layer.buffers(expert), self._stacks.index((layer, 0)))
        return [self._fetch(expert, stack, like.nbytes).view(like.dtype).view(like.shape) for stack, like in likes]

    def _fetch(self, expert: int, stack: int, size: int) -> Tensor:
        fabric, data = self._fabric, bytearray()
        for rank in set(fabric.placement.holders(expert)) - {fabric.rank}:
            while len(data) < size:
                if not (piece := fabric.exchange.ask(rank, _TOPIC, _QUESTION.pack(expert, stack, len(data)))):
                    break
                data += piece
        if len(data) != size:
            raise NoReplica
        return torch.frombuffer(data, dtype=torch.uint8)

    def _send(self, question: bytes, most: int) -> bytes | None:
        (expert, stack, first), fabric = _QUESTION.unpack(question), self._fabric
        if expert in fabric.group.bad_banks() and not fabric.recovery.mend(expert):
            return None
        store, index = self._stacks[stack]
        flat = store.buffers(expert)[index].contiguous().view(-1).view(torch.uint8)
        return bytes(flat[first : first + most].cpu().numpy())
