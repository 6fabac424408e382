"""What the ranks of a server tell each other beside rows: how each of them is doing, and that the server stops."""

import json
import socket
import threading
import time
from contextlib import suppress
from typing import Any

import psutil
import torch

from fluidic_expert_fabric._hf import stats
from fluidic_expert_fabric._model import fabric_of
from fluidic_expert_fabric._server._request import Json
from fng import FabricError

_TOPIC, _STOPPING = "status", b"stopping"
_FRESH_SECONDS = 0.5


class Worker:
    """Each rank makes one before it serves.

    Attributes:
        is_stopping: whether the rank that has the requests has said that it takes no more.
    """

    def __init__(self, model: Any) -> None:
        self.is_stopping = False
        self._fabric, self._device, sizes = fabric_of(model), model.device, stats(model)
        self._fixed = {"host": socket.gethostname(), "expert_bytes": sizes.expert_bytes, "device": str(model.device)}
        self._fabric.exchange.responders[_TOPIC] = self._respond
        self._lock, self._asked = threading.Lock(), 0.0
        self._reports: list[Json] = [{} for _ in range(self._fabric.world_size)]

    def ranks(self, wait: bool = False) -> list[Json]:
        """Each rank's latest report, also a lost one's. A frozen one holds up only the first caller."""
        if self._lock.acquire(wait):
            try:
                if wait or time.monotonic() - self._asked > _FRESH_SECONDS:
                    self._ask_all()
            finally:
                self._lock.release()
        lost = self._fabric.exchange.grid.lost
        return [report | {"rank": rank, "alive": rank not in lost} for rank, report in enumerate(self._reports)]

    def _ask_all(self) -> None:
        fabric, question = self._fabric, _STOPPING * self.is_stopping
        self._reports[fabric.rank] = self._report()
        for rank in range(fabric.world_size):
            if rank != fabric.rank and rank not in fabric.exchange.grid.lost and not fabric.exchange.grid.ended:
                with suppress(FabricError):  # the engine reports it
                    if answer := fabric.exchange.ask(rank, _TOPIC, question):
                        self._reports[rank] = json.loads(answer)
        self._asked = time.monotonic()

    def _respond(self, question: bytes, most: int) -> bytes | None:
        self.is_stopping |= question == _STOPPING
        answer = json.dumps(self._report()).encode()
        return answer if len(answer) <= most else None

    def _report(self) -> Json:
        on_gpu = self._device.type == "cuda"
        return self._fixed | {
            "memory_bytes": torch.cuda.memory_reserved(self._device) if on_gpu else psutil.Process().memory_info().rss,
            "cpu_seconds": time.process_time(),
            "clock_seconds": time.monotonic(),
            "experts": self._fabric.group.held,
            "rows_per_expert": self._fabric.stats().rows_per_expert,
        }
