"""A rank that has requests: its socket, and its threads for HTTP and for the engine."""

import base64
import hashlib
import secrets
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import uvicorn
from starlette.middleware.cors import CORSMiddleware

from fluidic_expert_fabric._server._engine import Engine
from fluidic_expert_fabric._server._http._guard import Guard
from fluidic_expert_fabric._server._http._routes import PATIENCE_SECONDS, application
from fluidic_expert_fabric._server._job import Worker
from fng import FabricError
from fng.local import is_loopback


class Front:
    """It takes its port when it is made, so that a clash shows before the model is loaded.

    Attributes:
        made_key: the key, if none was given and other hosts can connect.
    """

    def __init__(self, host: str, port: int, key: str | None, origins: Sequence[str]) -> None:
        with _listening_at(f"{host}:{port}"):
            family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
            self._socket = socket.socket(family)
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            self._socket.bind(address)
        # Connections inherit these. The second drops a client that reads nothing.
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, PATIENCE_SECONDS * 1000)
        bound, port = self._socket.getsockname()[:2]
        self.url = f"http://{f'[{bound}]' if ':' in bound else bound}:{port}"
        self._is_local, self._origins = is_loopback(bound), origins
        self._key = key
        self.made_key: str | None = None
        self.is_stopping = False

    def stop(self) -> None:
        """From a signal's handler: take no more requests, and finish the open ones."""
        self.is_stopping = True

    def run(self, engine: Engine, worker: Worker, name: str, queue: int, on_ready: Callable[[], None]) -> None:
        """The engine stays on the caller's thread, since a second team of OpenMP threads would slow both."""
        self._make_key(worker.job_key)
        app: Any = Guard(application(engine, worker, name, queue), self._key, self._is_local, self._origins)
        if self._origins:
            allowed: Any = {"allow_methods": ["GET", "POST"], "allow_headers": ["*"], "allow_private_network": True}
            app = CORSMiddleware(app, self._origins, **allowed)
        how: Any = {"lifespan": "off", "ws": "none", "proxy_headers": False, "server_header": False}
        # Longer than clients keep a connection, so that none is closed just as a request goes out.
        config = uvicorn.Config(app, log_config=None, log_level="error", access_log=False, timeout_keep_alive=75, **how)
        server = uvicorn.Server(config)
        with _listening_at(self.url):  # two that load at the same time may both have bound it
            self._socket.listen(config.backlog)
        (thread := threading.Thread(target=server.run, args=([self._socket],), daemon=True)).start()
        on_ready()
        while thread.is_alive():
            engine.step(patience=0.1)
            # A rank that is out of its job ends, so that it can be started again.
            if (self.is_stopping or engine.failure) and not server.should_exit:
                server.should_exit = engine.is_stopping = True
                worker.announce_stop()
        if engine.failure:
            raise FabricError(engine.failure)
        if not self.is_stopping:
            raise OSError("The HTTP server has ended by itself. See its output above.")

    def _make_key(self, job_key: bytes | None) -> None:
        """If one is needed. From the job's key, it is the same on all fronts, and after a front's restart."""
        if not (self._key or self._is_local):
            digest = hashlib.blake2b(b"api", key=job_key or secrets.token_bytes(32), digest_size=24).digest()
            self._key = self.made_key = base64.urlsafe_b64encode(digest).decode()


@contextmanager
def _listening_at(place: str) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        raise OSError(f"Cannot listen at {place} ({error}). Pass another --port or --host.") from None
