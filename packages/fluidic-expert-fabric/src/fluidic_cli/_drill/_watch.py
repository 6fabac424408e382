"""Timing a model's expert layers, and getting inside one."""

import time
from collections.abc import Callable
from typing import Any

import fluidic_expert_fabric as fef
from fluidic_expert_fabric.tooling import expert_stores


class Watch:
    """`seconds` has the time from the end of each expert layer to the end of the next."""

    def __init__(self, model: Any) -> None:
        self.seconds: list[float] = []
        self._plan: tuple[int, Callable[[], None]] | None = None
        self.layers = len([store.module.register_forward_hook(self._ended) for store in expert_stores(model)])
        table: Any = fef.fabric_of(model).exchange.directory
        self._refusal, table.refusal = table.refusal, self._received

    def start(self) -> None:
        self.seconds, self._last = [], time.perf_counter()

    def plan(self, call: int, action: Callable[..., None]) -> None:
        """Run `action` in that call of a layer, after its dispatch and before its combine."""
        self._plan = call, action

    def _ended(self, *_: Any) -> None:
        before, self._last = self._last, time.perf_counter()
        self.seconds.append(self._last - before)

    def _received(self, banks: Any) -> Any:
        if self._plan and self._plan[0] == len(self.seconds):
            (_, action), self._plan = self._plan, None
            action()
        return self._refusal(banks)
