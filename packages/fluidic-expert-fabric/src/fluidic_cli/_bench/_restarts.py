"""A server under load, whose workers are killed and started again in turn."""

import itertools
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import astuple

import psutil

from fluidic_cli._bench import _http
from fluidic_cli._bench._endurance import save_tiny_model
from fluidic_cli._bench._results import Cost, Growth, Memory
from fng import FabricError, SetupError
from fng.hosts import Host, linked_hosts

_CLIENTS, _TOKENS, _WARMING_SHARE, _MOST_GROWTH, _PATIENCE = 4, 48, 5, 1.02, 120
# In which the copies go, and the old heaps close.
_REST_SECONDS = 2


def measure_restarts(restarts: int = 30, sizes: Sequence[int] = (3, 2)) -> Iterator[Cost | Memory | Growth]:
    with tempfile.TemporaryDirectory() as folder:
        save_tiny_model(folder)
        for size in sizes:
            yield from _results(f"{size} ranks in shared memory", restarts, _run(folder, size, restarts, []))
            with ExitStack() as stack:
                try:
                    hosts = stack.enter_context(linked_hosts(size))
                except SetupError as error:
                    print(f"left out the restarts between hosts. {error}", file=sys.stderr)
                    continue
                # The clients must be on the front's host.
                code, given = (
                    f"import {__name__} as part; part.on_a_host()",
                    [folder, size, restarts, list(map(astuple, hosts))],
                )
                done = subprocess.run(
                    [*hosts[0].prefix, sys.executable, "-P", "-c", code],
                    input=json.dumps(given),
                    capture_output=True,
                    text=True,
                )
                if done.returncode:
                    raise FabricError(done.stderr.strip().rpartition("FabricError: ")[2])
            yield from _results(f"{size} test hosts", restarts, json.loads(done.stdout))


def on_a_host() -> None:
    folder, size, restarts, hosts = json.load(sys.stdin)
    print(json.dumps(_run(folder, size, restarts, [Host(*each) for each in hosts])))


def _results(name: str, restarts: int, found: Sequence[float]) -> Iterator[Cost | Memory | Growth]:
    answers, gap, early_bytes, early_files, late_bytes, late_files = found
    yield Cost(f"{name}, {restarts} restarts: the longest gap in {answers} streams", gap, target=1)
    yield Memory.of(
        f"{name}: the front after {restarts} restarts, against a fifth", int(late_bytes), int(early_bytes), _MOST_GROWTH
    )
    yield Growth.of(f"{name}: its open files", early_files, late_files, 1)


def _run(folder: str, size: int, restarts: int, hosts: Sequence[Host]) -> list[float]:
    """On one host the command restarts its own workers. On several they have no files, and this does."""
    job: list[object] = ["--ranks", size, "--shares", "even", "--cache-tokens", 1024]
    job += ["--master", f"{hosts[0].address}:29500"] if hosts else []
    with ExitStack() as stack, ThreadPoolExecutor(_CLIENTS) as pool:

        def start(rank: int) -> None:
            if hosts:
                stack.enter_context(
                    _http.started(*hosts[rank].prefix, *_http.SERVE, "/no/files", *job, "--rank", rank, threads=1)
                )

        for rank in range(1, size):
            start(rank)
        server = stack.enter_context(_http.running(*_http.SERVE, folder, *job, *["--rank", 0] * bool(hosts), threads=1))
        pids, load, found = _pids(server, None), _Load(server), list[float]()
        turns, warming = itertools.cycle(range(1, size)), max(1, restarts // _WARMING_SHARE)
        for count in warming, restarts - warming:
            with load.running(pool):
                for rank in itertools.islice(turns, count):
                    os.kill(pids[rank], signal.SIGKILL)
                    start(rank)
                    pids = _pids(server, pids[rank])
            time.sleep(_REST_SECONDS)
            front = psutil.Process(pids[0])
            found += front.memory_info().rss, front.num_fds()
        return [load.answers, load.longest_gap, *found]


def _pids(server: _http.Server, killed: int | None) -> list[int]:
    """Once all ranks are alive."""
    deadline = time.monotonic() + _PATIENCE
    while time.monotonic() < deadline:
        ranks = server.get("/status")["ranks"]
        if all(each["alive"] and each.get("pid", killed) != killed for each in ranks):
            return [each["pid"] for each in ranks]
        time.sleep(0.2)
    raise FabricError(
        f"A worker has not come back within {_PATIENCE} s. Please report this. The server said: {server.last_words()}"
    )


class _Load:
    def __init__(self, server: _http.Server) -> None:
        self._server, self._counting = server, threading.Lock()
        self.answers, self.longest_gap = 0, 0.0
        self._expected = [self._text(client) for client in range(_CLIENTS)]

    @contextmanager
    def running(self, pool: ThreadPoolExecutor) -> Iterator[None]:
        def ask(client: int) -> None:
            while not ended.is_set():
                if self._text(client) != self._expected[client]:
                    raise FabricError("A greedy text has changed while a worker restarted. Please report this.")

        ended = threading.Event()
        clients = [pool.submit(ask, client) for client in range(_CLIENTS)]
        try:
            yield
        finally:
            ended.set()
        for client in clients:
            client.result()

    def _text(self, client: int) -> str:
        texts: list[str] = []
        times = [time.perf_counter(), *self._server.stream(list(range(client, 5 + 9 * client)), _TOKENS, texts)]
        with self._counting:
            self.answers += 1
            self.longest_gap = max(self.longest_gap, *(after - before for before, after in itertools.pairwise(times)))
        return "".join(texts)
