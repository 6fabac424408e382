"""Heaps in device memory, which the ranks of one host map into each other."""

import os
import secrets
import socket
import struct
from contextlib import ExitStack

from fng._errors import SetupError
from fng._exchange import BaseExchange
from fng.cuda._driver import DriverError
from fng.cuda._memory import AddressRange

_REMEDY = "Set FNG_PEER_ACCESS=0 to send rows through host memory."
_GREETING = struct.Struct("16si")  # the receiver's secret, and the sender's rank


def allows_peer_access() -> bool:
    return os.environ.get("FNG_PEER_ACCESS") != "0"


def connect_heaps(exchange: BaseExchange, device: int, size: int, for_rdma: bool = False) -> list[AddressRange | None]:
    """Each rank's heap as this one sees it, or None on another host. Call it in `exchange.together`."""
    grid = exchange.grid
    peers = [rank for rank, way in enumerate(grid.transports) if way == "shm"]
    heaps: list[AddressRange | None] = [None] * grid.world_size
    try:
        heaps[grid.rank] = own = AddressRange(device, size, shareable=bool(peers), for_rdma=for_rdma)
        own.map_new()
    except MemoryError as error:
        smaller = " FNG_GPUDIRECT=0 saves a third of it." * for_rdma
        raise SetupError(f"{error} The heap's size follows max_tokens, or else heap_bytes.{smaller}") from None
    except DriverError as error:
        remedy = f"Try FNG_GPUDIRECT=0 first. {_REMEDY}" if for_rdma else _REMEDY
        raise SetupError(f"Rank {grid.rank} cannot make a heap on its GPU. {error} {remedy}") from None

    # Only a Unix socket can hand a driver's file to another process.
    with socket.socket(socket.AF_UNIX) as door, ExitStack() as files:
        name, secret = f"\0fng-{secrets.token_hex(16)}", secrets.token_bytes(16)
        door.bind(name)
        door.listen(grid.world_size)
        names, keys, sizes = zip(*exchange.gather_by_rank([name, secret.hex(), own.stride]), strict=True)
        try:
            if peers:
                files.callback(os.close, file := own.export())
            for peer in peers:
                _send(names[peer], _GREETING.pack(bytes.fromhex(keys[peer]), grid.rank), file)
            exchange.gather("sent")
            received = _receive(door, secret, files)
            for peer in peers:
                heaps[peer] = theirs = AddressRange(device, sizes[peer], shareable=True)
                if theirs.stride != sizes[peer]:
                    raise OSError("Their pages differ in size.")
                theirs.map_exported(received[peer])
        except (OSError, DriverError) as error:
            raise SetupError(f"Rank {grid.rank}'s GPU has no access to its peers' heaps. {error} {_REMEDY}") from None
    return heaps


def _send(name: str, greeting: bytes, file: int) -> None:
    with socket.socket(socket.AF_UNIX) as line:
        line.settimeout(10)
        line.connect(name)
        socket.send_fds(line, [greeting], [file])


def _receive(door: socket.socket, secret: bytes, files: ExitStack) -> dict[int, int]:
    """All that has been sent, by rank. Any process may connect, but only the job's know the secret."""
    received: dict[int, int] = {}
    door.setblocking(False)
    while True:
        try:
            line, _ = door.accept()
        except BlockingIOError:
            return received
        with line:
            line.setblocking(False)
            try:
                greeting, sent, *_ = socket.recv_fds(line, _GREETING.size, 1)
            except OSError:
                continue
        for file in sent:
            files.callback(os.close, file)
            if len(greeting) == _GREETING.size and secrets.compare_digest(greeting[:16], secret):
                received[_GREETING.unpack(greeting)[1]] = file
