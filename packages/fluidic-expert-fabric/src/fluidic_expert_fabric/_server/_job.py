"""What the ranks of a server tell each other beside rows: how each of them is doing, and that the server stops."""

import json
import os
import socket
import threading
import time
from contextlib import suppress
from typing import Any

import psutil
import torch

from fluidic_expert_fabric._hf import stats
from fluidic_expert_fabric._model import fabric_of, sharded_layers
from fluidic_expert_fabric._recovery import Mark, marked, recovery_of, set_mark
from fluidic_expert_fabric._server._request import Json
from fng import FabricError, Generations

_TOPIC = "status"
_FRESH_SECONDS = 0.5


class Worker:
    """Each rank makes one before it serves."""

    def __init__(self, model: Any) -> None:
        self._fabric, self._device = fabric_of(model), next(sharded_layers(model)).store.device
        self._own_bytes = stats(model).expert_bytes
        self._fixed = {"host": socket.gethostname(), "device": str(self._device), "pid": os.getpid()}
        self._fabric.exchange.responders[_TOPIC] = self._respond
        self._lock, self._asked = threading.Lock(), 0.0
        self._reports: list[Json] = [{} for _ in range(self._fabric.world_size)]

    @property
    def job_key(self) -> bytes | None:
        return self._fabric.generation.key if isinstance(self._fabric.generation, Generations) else None

    def announce_stop(self) -> None:
        """Tell the other ranks that this one takes no more requests."""
        with suppress(FabricError):
            set_mark(self._fabric.exchange.grid, Mark.STOPPING, True)

    def stopping(self) -> set[int]:
        """The live ranks that have said so."""
        with suppress(FabricError):
            return set(marked(self._fabric.exchange.grid, Mark.STOPPING)) - set(self._fabric.group.gone)
        return set()

    def ranks(self) -> list[Json]:
        """Each rank's latest report, also a lost one's. A frozen one holds up only the first caller."""
        if self._lock.acquire(blocking=False):
            try:
                if time.monotonic() - self._asked > _FRESH_SECONDS:
                    self._ask_all()
            finally:
                self._lock.release()
        lost = self._fabric.group.gone
        return [report | {"rank": rank, "alive": rank not in lost} for rank, report in enumerate(self._reports)]

    def _ask_all(self) -> None:
        fabric = self._fabric
        self._reports[fabric.rank] = self._report()
        for rank in range(fabric.world_size):
            if rank != fabric.rank and rank not in fabric.group.gone and not fabric.exchange.grid.ended:
                with suppress(FabricError), fabric.serving():  # the engine reports it
                    if answer := fabric.exchange.ask(rank, _TOPIC, b""):
                        self._reports[rank] = json.loads(answer)
        self._asked = time.monotonic()

    def _respond(self, question: bytes, most: int) -> bytes | None:
        answer = json.dumps(self._report()).encode()
        return answer if len(answer) <= most else None

    def _report(self) -> Json:
        on_gpu = self._device.type == "cuda"
        return self._fixed | {
            "memory_bytes": torch.cuda.memory_reserved(self._device) if on_gpu else psutil.Process().memory_info().rss,
            "cpu_seconds": time.process_time(),
            "clock_seconds": time.monotonic(),
            "expert_bytes": self._own_bytes + recovery_of(self._fabric).reserve_bytes,
            "experts": [*self._fabric.group.held, *self._fabric.group.offers[self._fabric.rank].spares],
            "rows_per_expert": self._fabric.stats().rows_per_expert,
        }
