"""Telling which ranks run on one machine."""

import os
import socket
from pathlib import Path


def memory_domain() -> str:
    """Equal for processes that can see each other. Containers may share a name and a kernel, and still no memory."""
    return _machine_and("pid")


def host_of(name: str | None = None) -> str:
    """Equal for the ranks of one host. `name` is as `GridOptions.host`."""
    return f"named {name}" if (name := name or os.environ.get("FNG_HOST")) else memory_domain()


def machine() -> str:
    """Equal for processes under one kernel, whatever their containers."""
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def network_domain() -> str:
    """Equal for processes that have the same loopback interface."""
    return _machine_and("net")


def _machine_and(namespace: str) -> str:
    return f"{socket.gethostname()} {machine()} {os.readlink(f'/proc/self/ns/{namespace}')}"
