"""The kernels on the emulator under sanitizers, and that these notice a damaged kernel."""

from pathlib import Path

import pytest

import pim_moe_core
from emulator.building import run_program
from fng.cuda import row_macros

KERNELS = Path(pim_moe_core.__file__).with_name("kernels")
# Not expand.cu, which is compiled for one format at a time.
SOURCES = [
    *sorted(set(KERNELS.glob("*.cu")) - {KERNELS / "expand.cu"}),
    Path(__file__).with_name("sanitized_kernels.cpp"),
]


@pytest.mark.parametrize(("sanitizer", "aligned"), [("asan", True), ("asan", False), ("tsan", True)])
def test_the_sanitizers_are_clean(sanitizer, aligned):
    result = run_program(SOURCES, sanitizer, row_macros("bfloat16", aligned))
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize(
    ("sanitizer", "change", "finding"),
    [
        ("tsan", ("__syncthreads();", ""), "data race"),
        ("tsan", ("atomicAdd(d_weights + pair, dot)", "d_weights[pair] += dot"), "data race"),
        ("asan", ("votes = __ballot_sync(0xFFFFFFFF", "votes = __ballot_sync(0x7FFFFFFF"), "not those of its mask"),
        ("asan", ("ids[select(inside, pair, 0)]", "ids[pair]"), "heap-buffer-overflow"),
    ],
    ids=["barrier", "atomic", "lane", "bound"],
)
def test_a_damaged_kernel_fails(sanitizer, change, finding):
    result = run_program(SOURCES, sanitizer, row_macros("bfloat16", True), change)
    assert result.returncode and finding in result.stderr
