"""The NUMA nodes that this process may use, and binding it to one."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

__all__ = ["Node", "bound", "nodes"]

SYSTEM = Path("/sys/devices/system")
# glibc has no functions for get_mempolicy and set_mempolicy, and libnuma is seldom installed.
_CALLS = {"x86_64": (239, 238), "aarch64": (236, 237)}
# Not MPOL_BIND, under which a rank whose node is full would be killed while the others have memory.
_PREFERRED, _MOST_NODES = 1, 1024


@dataclass(frozen=True)
class Node:
    """`threads` is the number of its cores, each of which may be several `cpus`."""

    number: int
    cpus: frozenset[int]
    threads: int


def nodes() -> list[Node]:
    """Those with a CPU that this process may run on. A kernel that knows of none has one."""
    allowed = frozenset(os.sched_getaffinity(0))
    listed = {int(path.parent.name[4:]): _numbers(path) & allowed for path in SYSTEM.glob("node/node[0-9]*/cpulist")}
    found = {number: cpus for number, cpus in sorted(listed.items()) if cpus} or {0: allowed}
    return [Node(number, cpus, len(set(map(_core_of, cpus)))) for number, cpus in found.items()]


@contextmanager
def bound(node: Node | None, all_threads: bool = False) -> Iterator[None]:
    """In the block this thread, and all that it starts, run on the node and take its memory while it has any."""
    if node is None:
        yield
        return
    before, mode, mask = os.sched_getaffinity(0), ctypes.c_int(), (ctypes.c_uint64 * (_MOST_NODES // 64))()
    _policy(0, ctypes.byref(mode), mask, 0, 0)
    own = type(mask)()
    own[node.number // 64] = 1 << node.number % 64
    # A container may forbid this. Pages then still go to the node of the core that first writes them.
    _policy(1, _PREFERRED, own)
    try:
        _run_on(node.cpus, all_threads)
        yield
    finally:
        _run_on(frozenset(before), all_threads)
        _policy(1, mode.value, mask)


def _run_on(cpus: frozenset[int], all_threads: bool) -> None:
    for thread in map(int, os.listdir("/proc/self/task")) if all_threads else [0]:
        with suppress(ProcessLookupError):
            os.sched_setaffinity(thread, cpus)


def _policy(which: int, mode: object, mask: object, *rest: int) -> None:
    if numbers := _CALLS.get(platform.machine()):
        ctypes.CDLL(None).syscall(numbers[which], mode, mask, *map(ctypes.c_ulong, (_MOST_NODES, *rest)))


def _core_of(cpu: int) -> frozenset[int]:
    siblings = SYSTEM / f"cpu/cpu{cpu}/topology/thread_siblings_list"
    return _numbers(siblings) if siblings.exists() else frozenset([cpu])


def _numbers(path: Path) -> frozenset[int]:
    """From a list such as "0-3,8"."""
    runs = (part.partition("-") for part in path.read_text().strip().split(",") if part)
    return frozenset(number for first, _, last in runs for number in range(int(first), int(last or first) + 1))
