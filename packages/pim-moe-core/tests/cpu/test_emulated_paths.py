"""The AVX-512 and AMX paths on emulated instructions, so that a CPU without them still checks their logic."""

import ctypes
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from layers import (
    DTYPES,
    FORMS,
    assert_all_match,
    assert_matches,
    assert_steps_are_exact,
    every_layout,
    exact,
    experts_of_every_size,
    run_backward,
    trainable_layer,
)
from pim_moe_core import cpu_paths
from pim_moe_core.torch import _cpu, moe, reference

pytestmark = pytest.mark.skipif("avx2" not in cpu_paths(), reason="the emulation is built on AVX2")
EMULATED, SOURCE = Path(__file__).with_name("emulated"), Path(__file__).parents[2] / "csrc"
PATHS = {"avx512": [], "avx512_bf16": ["-DEMULATE_BF16"], "amx_bf16": ["-DEMULATE_BF16", "-DEMULATE_AMX"]}


class Native:
    """Stands in for the extension module. emulated/entry.cpp reads what this writes."""

    def __init__(self, library):
        self.call = ctypes.CDLL(str(library)).call

    def __getattr__(self, name):
        def call(*arguments):
            integers = flatten(arguments)
            self.call(name.encode(), (ctypes.c_int64 * len(integers))(*integers))

        return call


def flatten(value):
    if isinstance(value, tuple):
        return [integer for item in value for integer in flatten(item)]
    if isinstance(value, str | list):
        return [len(value), *(value.encode() if isinstance(value, str) else value)]
    return [value]


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    folder = tmp_path_factory.mktemp("emulated")
    for header in re.findall(r"<(nanobind/.*)>", (SOURCE / "bindings.cpp").read_text()):
        (folder / header).parent.mkdir(parents=True, exist_ok=True)
        (folder / header).touch()

    def compile_with(arguments):
        flags = ["-std=c++20", "-fPIC", "-fopenmp", "-mavx2", "-mf16c", "-Wno-psabi", f"-I{SOURCE}", "-I."]
        subprocess.run(["c++", *flags, *arguments], cwd=folder, check=True)

    common = [
        EMULATED / "entry.cpp",
        *(each for each in SOURCE.glob("*.cpp") if each.stem not in ("bindings", "paths")),
    ]
    kernels = [
        "-O1",
        "-c",
        SOURCE / "cpu/kernels.cpp",
        "-DPIM_PATH=emulated_path",
        "-include",
        EMULATED / "instructions.h",
    ]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(compile_with, [["-c", *common], *([*kernels, *PATHS[name], f"-o{name}.o"] for name in PATHS)]))
    for name in PATHS:
        compile_with(["-shared", f"{name}.o", *(f"{each.stem}.o" for each in common), f"-o{name}.so"])
    return {name: Native(folder / f"{name}.so") for name in PATHS}


@pytest.fixture
def path(request, libraries, monkeypatch):
    monkeypatch.setattr(_cpu, "_native", libraries[request.param])


every_path = pytest.mark.parametrize("path", PATHS, indirect=True)


# The paths differ only in bfloat16.
@pytest.mark.parametrize(
    ("path", "dtype"),
    [*(("avx512", dtype) for dtype in DTYPES), ("avx512_bf16", torch.bfloat16), ("amx_bf16", torch.bfloat16)],
    indirect=["path"],
    ids=str,
)
@every_layout
def test_layer_and_gradients_equal_reference(path, dtype, flip):
    for shape in (7, 33, 17, 5, 5), (500, 131, 97, 2, 2), (60, 1099, 45, 2, 1), (60, 45, 1099, 2, 1):
        layer = trainable_layer(*shape, dtype=dtype, flip=flip)
        expected = run_backward(reference.moe, exact(layer))
        with torch.no_grad():
            assert_matches(moe(**layer), expected["y"], dtype)
        for form in FORMS if shape[0] == 7 else [moe]:
            assert_all_match(run_backward(form, layer), expected, dtype)


@every_path
@pytest.mark.parametrize("flip", [False, True])
def test_every_block_size(path, flip):
    for ids in experts_of_every_size():
        assert_steps_are_exact(ids, 37, 19, torch.bfloat16, flip)


@every_path
@every_layout
def test_autocast_rounds_float32_weights(path, flip):
    layer = trainable_layer(60, 211, 101, 3, 2, flip=flip)
    with torch.autocast("cpu"):
        results = run_backward(moe, layer)
    assert_all_match(results, run_backward(reference.moe, exact(layer)), torch.bfloat16)
