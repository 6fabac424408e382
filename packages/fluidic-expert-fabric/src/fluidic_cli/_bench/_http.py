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
from contextlib import closing, contextmanager, suppress
from typing import Any, NamedTuple

from fluidic_cli._bench._machine import cores
from fluidic_cli._bench._worker import PR_SET_PDEATHSIG, outside_the_job
from fng import FabricError
from fng.local import free_port


class Server(NamedTuple):
    port: int
    pid: int

    @contextmanager
    def request(self, path: str, body: dict[str, Any] | bytes | None = None) -> Iterator[http.client.HTTPResponse]:
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=600)) as connection:
            connection.request("GET" if data is None else "POST", path, data, {"Content-Type": "application/json"})
            with connection.getresponse() as response:
                yield response

    def stream(self, prompt: list[int], tokens: int) -> Iterator[float]:
        """The time of each chunk of a greedy completion with just that many tokens."""
        body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True, "stream": True}
        made = None
        with self.request("/v1/completions", body | {"stream_options": {"include_usage": True}}) as response:
            if response.status != 200:
                raise FabricError(f"The server answered with {response.status}: {response.read(300)!r}")
            for line in response:
                if line.startswith(b"data: {"):
                    made = (json.loads(line[6:]).get("usage") or {}).get("completion_tokens")
                    yield time.perf_counter()
        if made != tokens:
            raise FabricError(f"The server made {made} tokens, and not {tokens}. Please report this.")


@contextmanager
def running(*command: object) -> Iterator[Server]:
    """On loopback and on all cores."""
    port, prctl = free_port(), ctypes.CDLL(None).prctl
    words = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    variables = {key: each for key, each in outside_the_job(cores()).items() if not key.endswith("_API_KEY")}
    with (
        tempfile.TemporaryFile("a+", errors="replace") as log,
        subprocess.Popen(
            words, env=variables, stdout=log, stderr=log, preexec_fn=lambda: prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        ) as process,
    ):
        try:
            while not _is_ready(server := Server(port, process.pid)):
                if process.poll() is not None:
                    log.seek(0)
                    raise FabricError(f"{' '.join(words)} has ended: {log.read().strip()[-300:]}")
                time.sleep(0.2)
            yield server
        finally:
            process.kill()


def ours(*words: object) -> Any:
    return running(sys.executable, "-P", "-m", "fluidic_cli", "serve", "--device", "cpu", *words)


def _is_ready(server: Server) -> bool:
    with suppress(OSError), server.request("/health") as response:
        return response.status == 200
    return False
