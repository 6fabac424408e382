"""What the benchmarks need to know of this machine."""

import os
import platform
from pathlib import Path
from typing import Any

import torch
import transformers

from pim_moe_core import cpu_paths


def describe_machine() -> dict[str, Any]:
    return {
        "cpu": _fields("/proc/cpuinfo").get("model name", platform.machine()),
        "cores": cores(),
        "path": cpu_paths()[0],
        "torch": torch.__version__,
        "transformers": transformers.__version__,
    }


def cores() -> int:
    return len(os.sched_getaffinity(0))


def has_amx() -> bool:
    return "amx_bf16" in _fields("/proc/cpuinfo").get("flags", "").split()


def has_avx_vnni() -> bool:
    return "avx_vnni" in _fields("/proc/cpuinfo").get("flags", "").split()


def has_bf16() -> bool:
    fields = _fields("/proc/cpuinfo")
    return bool({"amx_bf16", "avx512_bf16", "bf16"} & {*fields.get("flags", fields.get("Features", "")).split()})


def cache_bytes() -> int:
    sizes = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    return max((int(size.read_text().strip().removesuffix("K")) << 10 for size in sizes), default=0)


def network_bytes_sent() -> int:
    """By all of this host's interfaces but loopback, with the packets' headers."""
    interfaces = _fields("/proc/net/dev").items()
    return sum(int(counters.split()[8]) for name, counters in interfaces if counters and name != "lo")


def _fields(path: str) -> dict[str, str]:
    pairs = (line.partition(":") for line in Path(path).read_text().splitlines())
    return {name.strip(): value.strip() for name, _, value in pairs}
