"""The other copies of a damaged expert, as a source."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fluidic_expert_fabric._core import Fabric
from fluidic_expert_fabric._experts import ExpertStore


class ReplicaSource:
    """It reads inside a serving call, and only an expert whose bank here is marked as lost.

    The bytes travel as the answers to rows for that expert, which go to a replica since this rank refuses them.
    A row's variant names the stack, and its weight the piece of the buffer.
    """

    def __init__(self, fabric: Fabric, stores: Sequence[ExpertStore]) -> None:
        self._fabric = fabric
        self._stacks = [(store, index) for store in stores for index in range(len(store.stacks))]
        self._layer = len(fabric.exchange.handlers)
        fabric.exchange.handlers.append(self._send)

    def read(self, layer: ExpertStore, expert: int, into: Sequence[Tensor] = ()) -> list[Tensor]:
        likes = enumerate(layer.buffers(expert), self._stacks.index((layer, 0)))
        return [self._fetch(expert, stack, like.nbytes).view(like.dtype).view(like.shape) for stack, like in likes]

    def _fetch(self, expert: int, stack: int, size: int) -> Tensor:
        fabric = self._fabric
        count = -(-size // (fabric.hidden * fabric.dtype.itemsize))
        keys = torch.full((count, fabric.top_k), -1, device="cpu")
        keys[:, 0] = expert
        numbers = torch.arange(count, dtype=torch.float32, device="cpu")[:, None].expand(keys.shape)
        x = torch.zeros(count, fabric.hidden, dtype=fabric.dtype, device="cpu")
        rows = fabric.exchange.request(x, keys, numbers, self._layer + stack * fabric.exchange.VARIANT_STEP)
        return rows.view(-1).view(torch.uint8)[:size]

    def _send(self, rows: Tensor, banks: Tensor, weights: Tensor) -> Tensor:
        (store, index), answer = self._stacks[self._fabric.exchange.variant], torch.zeros_like(rows)
        stack, asked = store.memory[index], banks[:, 0].tolist()
        flat = {bank: stack[bank].contiguous().view(-1).view(torch.uint8) for bank in set(asked)}
        for row, bank, number in zip(answer.view(torch.uint8), asked, weights[:, 0].long(), strict=True):
            piece = flat[bank][number * len(row) :][: len(row)]
            row[: len(piece)] = piece
        return answer
