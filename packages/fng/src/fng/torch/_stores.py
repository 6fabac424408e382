"""torch.distributed's key-value stores, and where a running job keeps one open for a rank that comes back."""

import errno
import os
import queue
import socket
import threading
import time
import weakref
from collections.abc import Callable, Collection
from concurrent.futures import Future
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from fng._board import Store
from fng._errors import SetupError
from fng._rendezvous import GRACE
from fng.local import is_loopback

GREETING = "fng/host"
_UNSET = b"\0unset"
_RETRY_SECONDS = 0.25
# By port, the stores that this process hosts in rank 0's stead. Its jobs share them, and each ends with its last job.
_stand_ins = weakref.WeakValueDictionary[int, "TorchStore"]()


class TorchStore:
    """A torch.distributed store, as a `fng.Store`. By default that of the current default group."""

    def __init__(self, store: Any = None, prefix: str | None = None) -> None:
        # torchrun keeps its store when it restarts the workers.
        self._prefix = prefix or os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") + "/group" * (store is None)
        self._store = store

    def set(self, key: str, value: bytes) -> None:
        self._ask("set", key, value)

    def get(self, key: str) -> bytes | None:
        # It changes nothing. A plain get would wait for a key that somebody has just deleted.
        value = bytes(self._ask("compare_set", key, _UNSET, _UNSET))
        return None if value == _UNSET else value

    def delete(self, key: str) -> None:
        self._ask("delete_key", key)

    def claim(self, key: str) -> bool:
        """True for only the first process that asks."""
        return bool(self._ask("add", key, 1) == 1)

    def for_all_starts(self) -> "TorchStore":
        """The part that is the same however often torchrun has restarted this worker."""
        return TorchStore(self._store, "job")

    def for_torch(self) -> Any:
        """As torch's own kind of store, with which a process group needs no further port."""
        # The group's store is not kept, since it must end with destroy_process_group.
        store = dist.distributed_c10d._get_default_store() if self._store is None else self._store
        return dist.PrefixStore(self._prefix, store)

    def _ask(self, method: str, *arguments: Any) -> Any:
        store = self.for_torch()
        try:
            return getattr(store, method)(*arguments)
        except dist.DistError as error:
            raise SetupError(
                "The job's key-value store is gone, so rank 0 or the launcher has ended. See its output."
            ) from error


class TcpEntrances:
    """Rank 0 hosts a store at the job's port. Once it has been lost, so does a rank on each other host.

    Such a store stays, since a newcomer that has come through it may load for hours before it needs it again.

    While rank 0 is lost, all of them also look at its address, where a new rank 0 hosts a new one. One would not do,
    since a rank that has come back through a survivor knows only that address.

    Each job of a process has its own entrances, since rank 0 comes back into one job after another.

    Args:
        first: the store at which this process has started.
        has_agent: whether torchrun's agent hosts it, and so no rank may take its port.
    """

    def __init__(self, first: TorchStore, host: str, port: int, rank: int, is_host: bool, has_agent: bool) -> None:
        self.own = first.for_all_starts()
        self._host, self._port, self._rank, self._has_agent = host, port, rank, has_agent
        self._hosted: TorchStore | None = self.own if is_host else None
        self._far: _Impatient | None = None
        self._tried_at = 0.0

    def watched(self, lost: Collection[int]) -> list[Store]:
        hosts = not self._has_agent and (self._rank == 0 or 0 in lost)
        looks = 0 in lost or (self._rank == 0 and not self._hosted)
        if not looks and self._far:
            self.drop(self._far)
        self._hosted = self._hosted or _stand_ins.get(self._port)
        if time.monotonic() - self._tried_at > _RETRY_SECONDS:
            self._tried_at = time.monotonic()
            with suppress(OSError, SetupError, dist.DistError):
                if hosts and not self._hosted:
                    self._hosted = self._host_here()
            with suppress(OSError, dist.DistError):
                if looks and not self._far and is_listening(self._host, self._port):
                    self._far = _Impatient(open_store(self._host, self._port, serve=False).for_all_starts())
        return [store for store in (self._hosted, self._far) if store]

    def drop(self, store: Store) -> None:
        if store is self._hosted:
            self._hosted = None
        elif self._far is not None:
            self._far.close()
            self._far = None

    def close(self) -> None:
        self._hosted = None
        if self._far:
            self.drop(self._far)

    def _host_here(self) -> TorchStore | None:
        is_local = is_loopback(self._host)
        if (listener := _listen(self._host if is_local else "", self._port)) is None:
            return None
        options: Any = {"wait_for_workers": False, "master_listen_fd": listener, "timeout": timedelta(seconds=GRACE)}
        store = TorchStore(
            dist.TCPStore(self._host if is_local else "127.0.0.1", self._port, is_master=True, **options)
        ).for_all_starts()
        store.set(GREETING, b"1")
        _stand_ins[self._port] = store
        return store


class _Impatient:
    """torch may wait for ever on a host that has lost its power, so a thread that can be left behind asks."""

    def __init__(self, store: TorchStore) -> None:
        self._store, self._errands = store, queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]()
        self._thread = threading.Thread(target=self._run, name="fng-store", daemon=True)
        self._thread.start()
        self._is_stuck = False

    def set(self, key: str, value: bytes) -> None:
        self._ask(lambda: self._store.set(key, value))

    def get(self, key: str) -> bytes | None:
        value: bytes | None = self._ask(lambda: self._store.get(key))
        return value

    def delete(self, key: str) -> None:
        self._ask(lambda: self._store.delete(key))

    def close(self) -> None:
        self._errands.put(None)
        self._is_stuck = True

    def _ask(self, errand: Callable[[], Any]) -> Any:
        if not self._is_stuck:
            self._errands.put((result := Future[Any](), errand))
            with suppress(TimeoutError):
                return result.result(GRACE / 2)
        self._is_stuck = True
        raise SetupError("The job's key-value store does not answer.")

    def _run(self) -> None:
        for result, errand in iter(self._errands.get, None):
            try:
                result.set_result(errand())
            except SetupError as error:
                result.set_exception(error)


def is_listening(host: str, port: int) -> bool:
    with suppress(OSError):
        socket.create_connection((host, port), timeout=1).close()
        return True
    return False


def _listen(host: str, port: int) -> int | None:
    """With no `host`, on every interface. None if the port is taken, which it may be by a store of this process."""
    both = not host and socket.has_dualstack_ipv6()
    address, family = (host, socket.AF_INET6) if both or ":" in host else (socket.gethostbyname(host), socket.AF_INET)
    try:
        return socket.create_server(
            (address, port), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=both
        ).detach()
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            return None
        raise SetupError(f"Cannot listen at {host}:{port}: {error}. Check MASTER_ADDR and MASTER_PORT.") from None


def open_store(host: str, port: int, serve: bool) -> TorchStore:
    opened: Future[Any] = Future()

    def open_it() -> None:
        try:
            # multi_tenant lets a later init_process_group share the port.
            options: dict[str, Any] = {"wait_for_workers": False, "multi_tenant": True}
            if serve and is_loopback(host):  # torch would listen on every interface
                options["master_listen_fd"] = _listen(host, port)
            opened.set_result(dist.TCPStore(host, port, is_master=serve, timeout=timedelta(seconds=GRACE), **options))
        except Exception as error:
            opened.set_exception(error)

    # torch waits for ever on a listener that never answers, so it gets a thread that may be left behind.
    threading.Thread(target=open_it, daemon=True).start()
    return TorchStore(opened.result(None if serve else GRACE))
