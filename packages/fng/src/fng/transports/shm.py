"""The shared-memory transport's set-up.

A heap is a memory file with no name, so it cannot outlive the job however that ends, and the size of
/dev/shm does not limit it. Peers open it through /proc, which only the same user may do.
"""

import os
import secrets
import socket
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from fng import _native
from fng._errors import SetupError, Unusable
from fng._host import host_of
from fng._memory_file import memory_file

__all__ = ["SharedMemory", "free_bytes"]

# By the controller's name, for versions 2 and 1: the file of the limit, and the counts of what is in use.
_CGROUPS = {"": ("memory.max", "anon", "shmem"), "memory": ("memory.limit_in_bytes", "total_rss", "total_shmem")}


class SharedMemory:
    """This rank's heap. `card` tells peers how to reach it, until `close`.

    Args:
        host: ranks with equal ones are on one host. By default those that can see each other's processes.
    """

    def __init__(self, rank: int, size: int, sparse: bool, host: str | None = None) -> None:
        self._rank = rank
        name = f"fng-{secrets.token_hex(8)}"
        self._fd = memory_file(name)
        try:
            os.fchmod(self._fd, 0o600)
            self._allocate(size + _native.SHM_PREFIX, sparse)
            self.heap = _native.shm_heap(self._fd)
        except BaseException:
            self.close()
            raise
        self.card = {
            "name": host or socket.gethostname(),
            "host": host_of(host),
            "pid": os.getpid(),
            "fd": self._fd,
            "file": name,
        }

    def link(self, peer: int, card: dict[str, Any]) -> _native.Link:
        path = f"/proc/{card['pid']:d}/fd/{card['fd']:d}"
        try:
            # In another PID namespace, the same path is some other process's file.
            if not os.readlink(path).startswith(f"/memfd:{card['file']}"):
                raise FileNotFoundError(0, "it is not where that rank said")
            fd = os.open(path, os.O_RDWR | os.O_CLOEXEC)
        except OSError as error:
            raise Unusable(
                f"Rank {self._rank} cannot open the heap of rank {peer}: {error.strerror}. Check that it is "
                "still running, as the same user and in the same container or PID namespace."
            ) from None
        try:
            return _native.shm_link(fd, card["pid"])
        finally:
            os.close(fd)

    def close(self) -> None:
        """Stop offering the heap. The ranks that have mapped it keep it."""
        os.close(self._fd)

    def _allocate(self, size: int, sparse: bool) -> None:
        # Taking the pages now makes a shortage an error here, and not a signal in the middle of a step.
        free = free_bytes()
        reason = ""
        if sparse or size <= free:
            try:
                return os.ftruncate(self._fd, size) if sparse else os.posix_fallocate(self._fd, 0, size)
            except OSError as error:
                reason = f", but the system refuses: {error.strerror}"
        raise SetupError(
            f"Rank {self._rank} needs {size} bytes of shared memory for its heap, and {free} are free{reason}. "
            "Lower heap_bytes, or allow the job more memory."
        )


def free_bytes() -> int:
    """What this process can still take, on its host and within the limits of its cgroups."""
    fields = dict(line.split(":") for line in Path("/proc/meminfo").read_text().splitlines())
    return max(0, min([int(fields["MemAvailable"].split()[0]) * 1024, *_room_in_cgroups(Path("/"))]))


def _room_in_cgroups(root: Path) -> Iterator[int]:
    """Cached files do not count, since the kernel drops them when memory is needed."""
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers not in _CGROUPS:
            continue
        limit, *used = _CGROUPS[controllers]
        own = Path(group.lstrip("/"))
        for folder in (root / "sys/fs/cgroup" / controllers / each for each in (own, *own.parents)):
            with suppress(OSError, ValueError):  # there is no such file, or no limit in it
                counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                yield int((folder / limit).read_text()) - sum(int(counts.get(name, 0)) for name in used)
