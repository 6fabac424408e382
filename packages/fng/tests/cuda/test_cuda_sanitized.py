"""The exchange kernels on the emulator under sanitizers, and that these notice a damaged kernel."""

from pathlib import Path

import pytest

import fng.cuda
from emulator.building import run_program

SOURCES = [*sorted(Path(fng.cuda.__file__).parent.glob("*.cu")), Path(__file__).with_name("sanitized_exchange.cpp")]
MACROS = fng.cuda.row_macros("bfloat16", True)
SIGNAL = "reinterpret_cast<uint64*>(plan.heaps[peer]) + plan.rank, number"
WAIT = "reinterpret_cast<uint64*>(plan.heaps[plan.rank]) + peer"


@pytest.mark.parametrize("sanitizer", ["asan", "tsan"])
def test_the_sanitizers_are_clean(sanitizer):
    result = run_program(SOURCES, sanitizer, MACROS)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize(
    "change",
    [
        (f"store_release({SIGNAL})", f"__atomic_store_n({SIGNAL}, __ATOMIC_RELAXED)"),
        (f"load_acquire({WAIT})", f"__atomic_load_n({WAIT}, __ATOMIC_RELAXED)"),
        ("__syncthreads();", ""),
    ],
    ids=["release", "acquire", "barrier"],
)
def test_a_damaged_kernel_fails(change):
    result = run_program(SOURCES, "tsan", MACROS, change)
    assert result.returncode and "data race" in result.stderr
