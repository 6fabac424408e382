"""Watching the ranks that `run_job` has started, and starting lost ones again."""

import json
import math
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Collection

# The status of a rank that has dropped out. For a spare one, that is no failure.
LEFT = os.EX_TEMPFAIL
# The pause before a restart doubles with each process that ends before it is ready.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 60.0
# For the other ranks, once the fronts have stopped.
_FAREWELL_SECONDS = 10.0


class Supervisor:
    """`run_job` describes the arguments. `reports` is the pipe to which the ranks write."""

    def __init__(
        self,
        start: Callable[[int], subprocess.Popen[bytes]],
        reports: int,
        spare: Collection[int],
        fronts: Collection[int],
        restart: Collection[int],
    ) -> None:
        self._start, self._reports, self._spare, self._fronts, self._restarts = start, reports, spare, fronts, restart
        self.ranks: list[subprocess.Popen[bytes]] = []
        self.is_stopping = self._has_started = False
        self._signals: list[int] = []
        self._unread = b""
        self._ready: set[int] = set()
        self._failures: dict[int, str] = {}
        self._pauses: dict[int, float] = {}
        self._due: dict[int, float] = {}
        self._deadline = math.inf

    def pass_on(self, number: int) -> None:
        """From a signal's handler."""
        self._signals.append(number)

    def end(self) -> None:
        for process in self.ranks:
            process.kill()
        for process in self.ranks:
            process.wait()

    def run(self, count: int) -> str | None:
        """Returns why the job has failed, if it has."""
        for rank in range(count):
            self.ranks.append(self._start(rank))
        poller = select.poll()
        poller.register(self._reports, select.POLLIN)
        while True:
            poller.poll(50)
            while self._signals:
                number, self.is_stopping = self._signals.pop(0), True
                for rank in self._fronts:
                    self.ranks[rank].send_signal(number)
            # Before the reports, since a rank writes its last one and then ends.
            codes = [process.poll() for process in self.ranks]
            while poller.poll(0):
                self._read()
            if not self._has_started:
                if (failure := self._first_failure(codes)) or None not in codes:
                    return failure
            elif failed := [rank for rank, code in enumerate(codes) if code and rank not in self._restarts]:
                return self._reason(failed[0], codes[failed[0]] or 0)
            elif self._is_over(codes):
                return None if self.is_stopping or 0 in codes else self._reason(0, codes[0] or 0)
            elif not (self.is_stopping or 0 in codes):
                self._restart(codes)

    def _read(self) -> None:
        *lines, self._unread = (self._unread + os.read(self._reports, 2**16)).split(b"\n")
        for line in lines:
            try:
                rank, kind, value = json.loads(line)
            except ValueError:  # long ones of two ranks may have been mixed
                continue
            if kind == "failure":
                self._failures[rank] = value
            elif kind == "ready":
                self._ready.add(rank)
                self._pauses.pop(rank, None)
                self._has_started |= bool(self._restarts) and len(self._ready) == len(self.ranks)
            elif value in self._ready and self._has_started:
                self.ranks[value].kill()

    def _first_failure(self, codes: list[int | None]) -> str | None:
        """The others notice a kill of one of the spare ranks themselves, and say so if they cannot go on."""
        killed = {rank: _ending(rank, code) for rank, code in enumerate(codes) if code and (code < 0 or code == LEFT)}
        if needed := [rank for rank in killed if rank not in self._spare or len(killed) == len(codes)]:
            return killed[needed[0]]
        # A killed rank comes first, because what its peers report is only the consequence.
        if self._failures:
            return " ".join([*list(killed.values())[:1], next(iter(self._failures.values()))])
        return next((_ending(rank, code) for rank, code in enumerate(codes) if code and rank not in killed), None)

    def _is_over(self, codes: list[int | None]) -> bool:
        if self.is_stopping and all(codes[rank] is not None for rank in self._fronts):
            self._deadline = min(self._deadline, time.monotonic() + _FAREWELL_SECONDS)
        # One that is still starting cannot come back without a rank that runs.
        return all(codes[rank] is not None for rank in self._ready) or time.monotonic() > self._deadline

    def _restart(self, codes: list[int | None]) -> None:
        for rank, code in enumerate(codes):
            if code is not None and rank not in self._due:
                self._ready.discard(rank)
                pause = self._pauses[rank] = min(2 * self._pauses.get(rank, _FIRST_PAUSE / 2), _LONGEST_PAUSE)
                self._due[rank] = time.monotonic() + pause
                print(f"{self._reason(rank, code)} It starts again in {pause:g} s.", file=sys.stderr, flush=True)
            elif time.monotonic() > self._due.get(rank, math.inf):
                del self._due[rank]
                self.ranks[rank] = self._start(rank)

    def _reason(self, rank: int, code: int) -> str:
        return f"Rank {rank} has failed. {self._failures.pop(rank)}" if rank in self._failures else _ending(rank, code)


def _ending(rank: int, code: int) -> str:
    if code == LEFT:
        return f"Rank {rank} has left the job. See its output above."
    if code >= 0:
        return f"Rank {rank} exited with status {code}. See its output above."
    hint = " If the machine ran out of memory, use a smaller model or dtype." * (code == -signal.SIGKILL)
    return f"Rank {rank} was ended by signal {-code} ({signal.strsignal(-code)}).{hint}"
