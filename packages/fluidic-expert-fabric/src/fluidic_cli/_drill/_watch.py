"""Timing a model's expert layers, and acting as one begins."""

import time
from collections.abc import Callable
from typing import Any

from fluidic_expert_fabric.tooling import expert_stores


class Watch:
    """`seconds` has the time from the end of each expert layer to the end of the next."""

    def __init__(self, model: Any) -> None:
        self.seconds: list[float] = []
        self._plan: tuple[int, Callable[[], None]] | None = None
        modules = [store.module for store in expert_stores(model)]
        self.layers = len(modules)
        for module in modules:
            module.register_forward_pre_hook(self._begins)
            module.register_forward_hook(self._ended)

    def start(self) -> None:
        self.seconds, self._last = [], time.perf_counter()

    def plan(self, call: int, action: Callable[..., None]) -> None:
        """Run `action` as that call of a layer begins, while the peers' rows wait for their answers."""
        self._plan = call, action

    def _ended(self, *_: Any) -> None:
        before, self._last = self._last, time.perf_counter()
        self.seconds.append(self._last - before)

    def _begins(self, *_: Any) -> None:
        if self._plan and self._plan[0] == len(self.seconds):
            action, self._plan = self._plan[1], None
            action()
