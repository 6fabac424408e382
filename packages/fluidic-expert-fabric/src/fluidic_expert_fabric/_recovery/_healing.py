"""A service's thread that makes new copies after a loss, and frees them when the rank is back."""

import threading
from collections.abc import Sequence
from dataclasses import replace
from random import uniform

import torch

from fluidic_expert_fabric._core import CheckpointError, Fabric, listed, logger, return_freed_memory, stand_ins
from fluidic_expert_fabric._recovery._reserves import Fallback, Reserves
from fng import FabricError, Generations
from fng.torch import Exchange

_LOOK_SECONDS, _RETRY_SECONDS = 0.05, 5.0


class Healer:
    """The ranks need not agree on anything first, since each works out the same copies from the same table."""

    def __init__(self, fabric: Fabric, fallback: Fallback, reserves: Sequence[Reserves]) -> None:
        assert isinstance(fabric.generation, Generations)
        self._generations: Generations[Exchange] = fabric.generation
        self._fabric, self._fallback, self._reserves = fabric, fallback, reserves
        self._limit, self._gone = fabric.steward.offer.limit, fabric.group.gone
        self._known: tuple[object, set[int]] = None, set()
        self._tidied_in = fabric.exchange.grid.id
        self._complaint, self._ended = "", threading.Event()
        self._thread = threading.Thread(target=self._run, name="fluidic-healer", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._ended.set()
        if self._thread is not threading.current_thread():
            self._thread.join()

    def _run(self) -> None:
        pause = 0.0
        while not self._ended.wait(pause):
            pause = _LOOK_SECONDS
            try:
                if self._generations.is_in_service and not self._generations.is_loading:
                    pause = self._step()
            except CheckpointError as error:
                self._complain(str(error))
                pause = _RETRY_SECONDS if self._fabric.steward.offer.has_files else 10 * _LOOK_SECONDS
            except FabricError:  # the service or the job has ended meanwhile
                pass

    def _step(self) -> float:
        """Returns how long to pause."""
        fabric, steward = self._fabric, self._fabric.steward
        self._report(gone := fabric.group.gone)
        if not gone:
            steward.offer, self._complaint = replace(steward.offer, limit=self._limit), ""
        wanted, told = self._wanted(gone), fabric.group.offers[fabric.rank]
        whole = wanted.intersection(*(each.experts for each in self._reserves)) if wanted else wanted
        steward.offer = replace(steward.offer, spares=sorted(whole))
        is_new = told.limit != steward.offer.limit or not whole.issuperset(told.spares)
        if is_new or (whole == wanted and whole != set(told.spares)):
            # At random, so that two ranks do not refuse each other for ever.
            return 0 if self._generations.change() else uniform(1, 4) * _LOOK_SECONDS
        if (unwanted := self._fallback.taken - wanted) and self._generations.is_settled:
            for reserves in self._reserves:
                reserves.keep_only(wanted)
            self._fallback.release(unwanted)
        elif whole != wanted and not unwanted:
            self._copy(min(wanted - whole))
            return 0
        elif self._tidied_in != fabric.exchange.grid.id and self._generations.is_settled:
            self._tidied_in = fabric.exchange.grid.id
            return_freed_memory()  # that of the old connections, and of the experts that were sent
        return _LOOK_SECONDS

    def _wanted(self, gone: tuple[int, ...]) -> set[int]:
        fabric = self._fabric
        offers, can_reload = fabric.group.offers, fabric.recovery.can_reload
        if self._known[0] != (state := (gone, offers, fabric.placement, can_reload)):
            found = stand_ins(fabric.placement, offers, gone, fabric.replicas) if can_reload else {}
            self._known = state, {expert for expert, ranks in found.items() if fabric.rank in ranks}
        return self._known[1]

    def _copy(self, expert: int) -> None:
        steward = self._fabric.steward
        try:
            for reserves in self._reserves:
                if not self._ended.is_set():
                    with self._generations.as_guest():
                        reserves.add(expert)
        except (MemoryError, torch.OutOfMemoryError) as error:
            self._complain(str(error))
            # So that the others take the rest.
            steward.offer = replace(steward.offer, limit=len(self._fabric.group.held) + len(steward.offer.spares))

    def _complain(self, text: str) -> None:
        if not self._complaint:
            logger.warning("Rank %d makes no further copies of a lost rank's experts. %s", self._fabric.rank, text)
        self._complaint = text

    def _report(self, gone: tuple[int, ...]) -> None:
        if back := sorted(set(self._gone) - {*gone, self._fabric.rank}):
            logger.warning("Rank %d sees that rank %s is back.", self._fabric.rank, listed(back))
        self._gone = gone
