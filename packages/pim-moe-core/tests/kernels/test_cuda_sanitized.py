"""The kernels on the emulator under sanitizers, and that these notice a damaged kernel."""

from pathlib import Path

import pytest

import pim_moe_core
from emulator.building import run_program
from fng.cuda import row_macros
from pim_moe_core._cuda_sources import format_macros, tile_for
from pim_moe_core._formats import parts_of

KERNELS = Path(pim_moe_core.__file__).with_name("kernels")
SOURCES = [
    *(KERNELS / f"{stem}.cu" for stem in ("route", "rows", "sum_places")),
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


@pytest.mark.parametrize(
    ("sanitizer", "format", "change", "finding"),
    [
        ("tsan", None, None, ""),
        ("asan", None, None, ""),
        ("asan", "mxfp4", None, ""),
        ("asan", "fp8", None, ""),
        ("tsan", None, ("__syncthreads();", ""), "data race"),
        ("asan", "mxfp4", ("loaded[i] = words[i]", "loaded[i] = words[i + 1]"), "heap-buffer-overflow"),
    ],
    ids=str,
)
def test_the_kernels_for_few_tokens(sanitizer, format, change, finding):
    sources = KERNELS / "few_rows.cu", Path(__file__).with_name("sanitized_few_rows.cpp")
    macros = format_macros(format and parts_of(format, 32)[0], False)
    result = run_program(sources, sanitizer, [*row_macros("bfloat16", True), *macros], change)
    assert (bool(result.returncode), bool(result.stderr)) == (bool(finding),) * 2 and finding in result.stderr


@pytest.mark.parametrize(
    ("sanitizer", "format", "change", "finding"),
    [
        ("tsan", None, None, ""),
        ("asan", "mxfp4", None, ""),
        ("tsan", None, ("__syncthreads();", ""), "data race"),
        ("asan", None, ("threadIdx.x % 4, count - 1)", "threadIdx.x % 4, count)"), "heap-buffer-overflow"),
    ],
    ids=str,
)
def test_the_tiles(sanitizer, format, change, finding):
    sources, part = (
        (KERNELS / "tiles.cu", Path(__file__).with_name("sanitized_tiles.cpp")),
        format and parts_of(format, 32)[0],
    )
    macros = *row_macros("bfloat16", True), *format_macros(part, False), *tile_for(None, 8).macros
    result = run_program(sources, sanitizer, macros, change)
    assert (bool(result.returncode), bool(result.stderr)) == (bool(finding),) * 2 and finding in result.stderr
