"""A fresh process that runs functions for this one. It keeps a peer's threads, memory and crashes apart from ours."""

import ctypes
import os
import pickle
import resource
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Connection
from typing import Any

import fng

_JOB_VARIABLES = "RANK", "LOCAL_", "WORLD_SIZE", "MASTER_", "FNG_", "TORCHELASTIC_"
PR_SET_PDEATHSIG = 1


def outside_the_job(threads: int) -> dict[str, str]:
    inherited = {key: value for key, value in os.environ.items() if not key.startswith(_JOB_VARIABLES)}
    return inherited | {"OMP_NUM_THREADS": str(threads)}


class WorkerError(fng.FabricError):
    """The function raised, or its process ended."""


class Worker:
    """It is in no job, unless `variables` put it in one. What it prints is shown only if it ends by itself."""

    def __init__(self, name: str, threads: int, variables: Mapping[str, str] | None = None) -> None:
        environment = outside_the_job(threads) | dict(variables or {})
        self._name, self._cleanup = name, ExitStack()
        self._log = self._cleanup.enter_context(tempfile.TemporaryFile("a+", errors="replace"))  # noqa: SIM115
        ours, theirs = socket.socketpair()
        self._connection = self._cleanup.enter_context(Connection(ours.detach()))
        with theirs:
            command = [sys.executable, "-P", "-c", f"import {__name__} as worker; worker.serve({theirs.fileno()})"]
            self._process = subprocess.Popen(
                command,
                env=environment,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
            )

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._cleanup.close()

    def start(self, function: Callable[..., Any], *arguments: Any) -> None:
        """Call a function of a module there."""
        self._send(function, arguments, keep=False)

    def make(self, kind: Callable[..., Any], *arguments: Any) -> None:
        """Make an object that stays there, in place of the last one."""
        self._send(kind, arguments, keep=True)
        self.result()

    def call(self, method: str, *arguments: Any) -> Any:
        """Call a method of that object."""
        self._send(method, arguments, keep=False)
        return self.result()

    def result(self) -> Any:
        try:
            failure, value = pickle.loads(self._connection.recv_bytes())
        except (EOFError, OSError):
            status = self._process.wait()
            self._log.seek(0)
            last = "".join(self._log.read().strip().splitlines()[-1:])[-200:]
            raise WorkerError(f"The process for {self._name} ended with status {status}: {last}") from None
        if failure:
            raise WorkerError(f"The process for {self._name} failed: {failure}")
        return value

    @contextmanager
    def stopped(self) -> Iterator[None]:
        """So that threads which spin while they wait take no core from the other side."""
        self._process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    def _send(self, target: Callable[..., Any] | str, arguments: tuple[Any, ...], keep: bool) -> None:
        try:
            # Not Connection.send, with which torch would put tensors into shared memory.
            self._connection.send_bytes(pickle.dumps((target, arguments, keep)))
        except OSError:
            self.result()


def serve(descriptor: int) -> None:
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a peer's abort should leave no file
    connection, kept = Connection(descriptor), None
    while True:
        target, arguments, keep = pickle.loads(connection.recv_bytes())
        try:
            if keep:
                kept = None  # before the next one takes its memory
                kept, value = target(*arguments), None
            else:
                value = (getattr(kept, target) if isinstance(target, str) else target)(*arguments)
            answer = "", value
        except Exception as error:
            answer = f"{type(error).__name__}: {error}", None
        connection.send_bytes(pickle.dumps(answer))
