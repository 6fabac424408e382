"""A server in a process of its own, and a client for its completions."""

import ctypes
import http.client
import json
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from typing import IO, Any, NamedTuple

from fluidic_cli._bench._machine import cores
from fluidic_cli._bench._worker import PR_SET_PDEATHSIG, outside_the_job
from fluidic_cli._timing import seconds_of
from fng import FabricError
from fng.local import free_port

SERVE = sys.executable, "-P", "-m", "fluidic_cli", "serve", "--device", "cpu"


class Server(NamedTuple):
    port: int
    pid: int
    log: IO[str]

    def last_words(self) -> str:
        self.log.seek(0)
        return self.log.read().strip()[-1000:]

    @contextmanager
    def request(self, path: str, body: dict[str, Any] | bytes | None = None) -> Iterator[http.client.HTTPResponse]:
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=600)) as connection:
            connection.request("GET" if data is None else "POST", path, data, {"Content-Type": "application/json"})
            with connection.getresponse() as response:
                yield response

    def get(self, path: str) -> Any:
        with self.request(path) as response:
            return json.load(response)

    def stream(self, prompt: list[int], tokens: int, texts: list[str] | None = None) -> Iterator[float]:
        """The time of each chunk of a greedy completion with just that many tokens. `texts` gets what they say."""
        body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True, "stream": True}
        made = None
        with self.request("/v1/completions", body | {"stream_options": {"include_usage": True}}) as response:
            if response.status != 200:
                raise FabricError(f"The server answered with {response.status}: {response.read(300)!r}")
            for line in response:
                if line.startswith(b"data: {"):
                    made = ((chunk := json.loads(line[6:])).get("usage") or {}).get("completion_tokens")
                    if texts is not None:
                        texts += (choice["text"] for choice in chunk.get("choices", ()))
                    yield time.perf_counter()
        if made != tokens:
            raise FabricError(f"The server made {made} tokens, and not {tokens}. Please report this.")


@contextmanager
def started(*command: object, threads: int) -> Iterator[tuple[subprocess.Popen[bytes], IO[str]]]:
    """A process outside the benchmark's own job that ends with the block, and its output."""
    prctl = ctypes.CDLL(None).prctl
    variables = {key: each for key, each in outside_the_job(threads).items() if not key.endswith("_API_KEY")}
    with (
        tempfile.TemporaryFile("a+", errors="replace") as log,
        subprocess.Popen(
            list(map(str, command)),
            env=variables,
            stdout=log,
            stderr=log,
            preexec_fn=lambda: prctl(PR_SET_PDEATHSIG, signal.SIGKILL),
        ) as process,
    ):
        try:
            yield process, log
        finally:
            process.kill()


@contextmanager
def running(*command: object, threads: int | None = None) -> Iterator[Server]:
    """On loopback, and by default on all cores."""
    port = free_port()
    with started(*command, "--host", "127.0.0.1", "--port", port, threads=threads or cores()) as (process, log):
        while not _is_ready(server := Server(port, process.pid, log)):
            if process.poll() is not None:
                raise FabricError(f"{' '.join(map(str, command))} has ended: {server.last_words()}")
            time.sleep(0.2)
        yield server


def ours(*words: object) -> Any:
    return running(*SERVE, *words)


def all_at_once(server: Server, prompts: list[list[int]], tokens: int) -> float:
    """The seconds for all answers."""
    with ThreadPoolExecutor(len(prompts)) as pool:
        return seconds_of(lambda: list(pool.map(lambda each: list(server.stream(each, tokens)), prompts)))


def _is_ready(server: Server) -> bool:
    with suppress(OSError), server.request("/health") as response:
        return response.status == 200
    return False
