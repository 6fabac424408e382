"""Joining the job that torchrun, or any launcher with its variables, has started."""

import functools
import os
import socket
from contextlib import suppress

import torch.distributed as dist

from fng._errors import SetupError
from fng._rendezvous import GRACE, MemoryStore, Rendezvous, polls
from fng.local import store_variable
from fng.torch._stores import GREETING, TcpEntrances, TorchStore, is_listening, open_store

_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


def launcher_rendezvous(timeout: float, rejoin: bool = False) -> Rendezvous:
    """This process's seat: in torch.distributed's default group, in the launcher's job, or alone.

    Args:
        timeout: seconds to wait for rank 0 to open the store.
        rejoin: whether the job may be running already, in which case another rank may have rank 0's port.
    """
    if dist.is_available() and dist.is_initialized():
        if rejoin and dist.get_world_size() > 1:
            raise ValueError("A process group cannot take a lost rank back. Leave out rejoin, or init_process_group.")
        # One seat for all groups in turn, because torchrun's store still holds the earlier ones' meetings.
        rank, world_size = dist.get_rank(), dist.get_world_size()
        return _seats().setdefault(
            (rank, world_size), Rendezvous(TorchStore(), rank, world_size, hosts_store=rank == 0)
        )
    if os.environ.get("WORLD_SIZE", "1") == "1" and os.environ.get("RANK", "0") == "0":
        return Rendezvous(MemoryStore(), 0, 1)
    if missing := [name for name in _VARIABLES if not os.environ.get(name)]:
        raise SetupError(
            f"The launcher did not set {' and '.join(missing)}. Set all of {', '.join(_VARIABLES)}, or use torchrun."
        )
    job = tuple(os.environ[name] for name in _VARIABLES)
    if job not in _seats():
        _seats()[job] = _from_variables(timeout, rejoin)
    return _seats()[job]


@functools.cache
def _seats() -> dict[object, Rendezvous]:
    """The launcher's variables belong to the process, and so does the store, which later grids use too."""
    return {}


def _from_variables(timeout: float, rejoin: bool) -> Rendezvous:
    world_size = _number("WORLD_SIZE", 1, 2**16)
    rank, port = _number("RANK", 0, world_size - 1), _number("MASTER_PORT", 1, 2**16 - 1)
    if path := os.environ.get(store_variable(port)):
        return Rendezvous(_open_file(path), rank, world_size)
    host = os.environ["MASTER_ADDR"]
    agent_hosts = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    in_use = SetupError(f"Port {port} on {host} is in use by another program. Set MASTER_PORT to a free port.")

    def seat_at(store: TorchStore, is_host: bool) -> Rendezvous:
        entrances = functools.partial(TcpEntrances, store, host, port, rank, is_host, agent_hosts)
        return Rendezvous(store, rank, world_size, is_host, entrances=entrances)

    if rank == 0 and not agent_hosts and not (rejoin and is_listening(host, port)):
        try:
            store = open_store(host, port, serve=True)
        except dist.DistError as error:
            if "EADDRINUSE" not in str(error):
                reason = str(error).partition("\n")[0]
                raise SetupError(
                    f"Cannot listen at {host}:{port}: {reason}. Check MASTER_ADDR and MASTER_PORT."
                ) from None
            if not rejoin:
                raise in_use from None
        else:
            store.for_all_starts().set(GREETING, b"1")
            return seat_at(store, is_host=True)

    _await_listener(host, port, timeout)
    try:
        store = open_store(host, port, serve=False)
    except (dist.DistError, TimeoutError):
        raise SetupError(f"{in_use} If it is free, check the name server, which torch asks on connecting.") from None
    if not agent_hosts and not any(store.for_all_starts().get(GREETING) for _ in polls(min(timeout, GRACE))):
        raise in_use
    return seat_at(store, is_host=False)


def _number(name: str, least: int, most: int) -> int:
    text = os.environ[name]
    with suppress(ValueError):
        if least <= int(text) <= most:
            return int(text)
    raise SetupError(f"{name} is {text!r}. Set it to a number from {least} to {most}.")


def _await_listener(host: str, port: int, timeout: float) -> None:
    """torch's own retries would ignore Ctrl-C, and end in a page of logs."""
    for _ in polls(timeout):
        try:
            socket.create_connection((host, port), timeout=1).close()
            return
        except OSError as error:
            reason = error.strerror or "no answer"
    raise SetupError(
        f"Rank 0 did not join within {timeout:g} s: nothing listens at {host}:{port} ({reason}). Start every "
        "rank with the same WORLD_SIZE, MASTER_ADDR and MASTER_PORT, or raise step_timeout."
    )


def _open_file(path: str) -> TorchStore:
    if not os.access(path, os.R_OK | os.W_OK):
        raise SetupError(f"Cannot open the job's store, {path}. Check that the process that started it still runs.")
    return TorchStore(dist.FileStore(path))
