"""Every kernel compiles, to the instructions it is meant to have. This needs no GPU."""

import importlib.util
import re
from pathlib import Path

import pytest

import pim_moe_core
from fng.cuda import compile_source, row_macros
from pim_moe_core._cuda_sources import GATED_ROWS, GATED_TILES, format_macros, tile_for
from pim_moe_core._formats import BLOCKS, parts_of

pytestmark = [
    pytest.mark.skipif(not importlib.util.find_spec("cupy"), reason="needs the dependency group cuda-compile"),
    pytest.mark.parametrize("architecture", ["sm_80", "sm_90", "sm_100"]),
]
ROUTE = Path(pim_moe_core.__file__).with_name("kernels") / "route.cu"
EXPAND = ROUTE.with_name("expand.cu")
ATOMIC_ADD = r"(atom|red)\.global\.add\.f32"
WIDE = r"\.global(\.nc)?\.(v4\.[a-z]32|v2\.[a-z]64)"


def kernels_of(source, architecture, macros=(), spilled=0):
    """Each kernel's PTX, once it is known that none spills more bytes and that the launcher can pass its arguments."""
    compiled = compile_source(source, architecture, [*macros, "--ptxas-options=-v", "--no-cache"])
    kernels = dict(re.findall(r"\.entry (\w+)(.*?)^}", compiled.ptx, re.DOTALL | re.MULTILINE))
    assert "warning" not in compiled.log
    for name, ptx in kernels.items():
        frame = re.search(rf"properties for {name}\n.* (\d+) bytes stack frame, (\d+) bytes spill stores", compiled.log)
        assert max(map(int, frame.groups())) <= spilled
        assert set(re.findall(r"\.param \.\D(\d+)", ptx.partition(")")[0])) == {"64"}
    return kernels


@pytest.mark.quick
def test_routing_votes_counts_and_selects(architecture):
    ptx = kernels_of(ROUTE, architecture)["route"]
    for instruction in ("vote.sync.ballot.b32", "popc.b32", "selp.b32"):
        assert instruction in ptx
    assert not re.search(r"\b(atom|red)\.", ptx)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("aligned", [True, False])
def test_row_kernels_have_their_atomics_and_wide_accesses(architecture, dtype, aligned):
    kernels = {}
    for name in "rows.cu", "sum_places.cu":
        kernels |= kernels_of(ROUTE.with_name(name), architecture, row_macros(dtype, aligned))

    def having(pattern):
        return {name for name, ptx in kernels.items() if re.search(pattern, ptx)}

    assert having(ATOMIC_ADD) == {"sum_places_atomic", "sum_places_backward"}
    wide = set(kernels) - {"sum_places_atomic"} if aligned else set()
    assert having(f"ld{WIDE}") == having(f"st{WIDE}") == wide


def test_every_integer_format_has_a_kernel_that_expands_it(architecture):
    for name in (name for name, (weights, _) in BLOCKS.items() if weights > 1):
        compiled = compile_source(EXPAND, architecture, [*row_macros("bfloat16", False), f"-DPIM_FORMAT={name}"])
        assert ".entry expand" in compiled.ptx and "warning" not in compiled.log, name


@pytest.mark.parametrize("format", [None, "int4", "mxfp4", "fp8"])
def test_the_kernels_for_few_tokens_keep_their_loads_behind_the_wait(architecture, format):
    macros = format_macros(format and parts_of(format, 32)[0], True)
    kernels = kernels_of(GATED_ROWS.source, architecture, [*row_macros("bfloat16", True), *macros])
    for ptx in kernels.values():
        assert ".nc." not in ptx and re.search(f"ld{WIDE}", ptx) and not re.search(r"\b(atom|red)\.", ptx)
        assert ("griddepcontrol.wait" in ptx) == (architecture != "sm_80")
    assert len(kernels) == 3


@pytest.mark.parametrize(("format", "share"), [(None, 8), (None, 64), ("int4", 8), ("mxfp4", 64), ("fp8", 8)])
def test_the_tiles_use_the_tensor_cores_and_keep_their_loads_behind_the_wait(architecture, format, share):
    part = format and parts_of(format, 32)[0]
    macros = *row_macros("bfloat16", True), *format_macros(part, True), *tile_for(part, share).macros
    # This one takes all 255 registers. An array that has left them would be 64 bytes or more.
    kernels = kernels_of(GATED_TILES.source, architecture, macros, spilled=16 * (format == "mxfp4"))
    for ptx in kernels.values():
        assert "mma.sync" in ptx and ".nc." not in ptx and not re.search(r"\b(atom|red)\.", ptx)
        assert bool(re.search(f"ld{WIDE}", ptx)) == (format in (None, "fp8"))
        assert ("griddepcontrol.wait" in ptx) == (architecture != "sm_80")
    assert len(kernels) == 2
