"""The AVX-512 and AMX paths on emulated instructions, so that a CPU without them still checks their logic."""

import ctypes
import re
import struct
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
from packed_layers import (
    EVERY_FORMAT,
    EVERY_LOOP,
    assert_expands_exactly,
    assert_layer_matches,
    assert_product_is_exact,
)
from pim_moe_core import cpu_paths
from pim_moe_core.torch import ClampedSwiGLU, _cpu, _program, moe, reference
from programs import assert_attends_on_seeded_shapes

pytestmark = pytest.mark.skipif("avx2" not in cpu_paths(), reason="the emulation is built on AVX2")
EMULATED, SOURCE = Path(__file__).with_name("emulated"), Path(__file__).parents[2] / "csrc"
PATHS = {"avx512": [], "avx512_bf16": ["-DEMULATE_BF16"], "amx_bf16": ["-DEMULATE_BF16", "-DEMULATE_AMX"]}


class Native:
    """Stands in for the extension module. emulated/entry.cpp reads what this writes."""

    def __init__(self, call, prefix=""):
        self.call, self.prefix = call, prefix

    def __getattr__(self, name):
        def call(*arguments):
            integers = flatten(arguments)
            self.call(f"{self.prefix}{name}".encode(), (ctypes.c_int64 * len(integers))(*integers))
            return Native(self.call, f"{name}.")

        return call


def flatten(value):
    if isinstance(value, tuple):
        return [integer for item in value for integer in flatten(item)]
    if isinstance(value, str | list):
        return [len(value), *flatten(tuple(value.encode() if isinstance(value, str) else value))]
    return [*struct.unpack("q", struct.pack("d", value))] if isinstance(value, float) else [value]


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
        *(
            each
            for each in (*SOURCE.glob("*.cpp"), *SOURCE.glob("step/*.cpp"))
            if each.stem not in ("bindings", "paths")
        ),
    ]

    def kernels(source, name, output, flags):
        emulation = "-include", EMULATED / "instructions.h"
        # With -O1 the packed loops take two minutes to compile.
        return ["-Og", "-c", SOURCE / f"cpu/{source}.cpp", f"-DPIM_PATH={name}", *emulation, *flags, f"-o{output}.o"]

    plain = [kernels("kernels", "emulated_path", name, flags) for name, flags in PATHS.items()]
    packed = [kernels("packed", "emulated_formats", *each) for each in (("bytes", []), ("vnni", ["-DEMULATE_VNNI"]))]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(compile_with, [*packed, ["-c", *common], *plain]))
    for name in PATHS:
        objects = f"{name}.o", "bytes.o" if name == "avx512" else "vnni.o", *(f"{each.stem}.o" for each in common)
        compile_with(["-shared", *objects, f"-o{name}.so"])
    return {name: Native(ctypes.CDLL(str(folder / f"{name}.so")).call) for name in PATHS}


@pytest.fixture
def path(request, libraries, monkeypatch):
    monkeypatch.setattr(_cpu, "_native", libraries[request.param])
    monkeypatch.setattr(_program, "_native", libraries[request.param])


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


@pytest.mark.parametrize(
    ("path", "dtype"), [("avx512", torch.float32), ("amx_bf16", torch.bfloat16)], indirect=["path"], ids=str
)
def test_attention_equals_the_reference(path, dtype):
    assert_attends_on_seeded_shapes(dtype, 12)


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


@pytest.mark.parametrize("path", ["avx512", "avx512_bf16"], indirect=True)
def test_every_packed_format(path):
    for format in EVERY_FORMAT:
        assert_expands_exactly(format)
        assert_product_is_exact(format, [1, 7], 37, 544)
        assert_product_is_exact(format, [1, 7], 37, 512)


@every_path
def test_packed_blocks_of_every_size_and_their_gradients(path):
    for format in EVERY_LOOP:
        assert_product_is_exact(format, [*range(14), 24, 25, 50], 33, 256)
    assert_layer_matches(("q4_k", "q6_k", "fp8"), (40, 256, 101, 2, 2), torch.bfloat16)
    gate = ClampedSwiGLU(1.5, 1.702, 1.0, interleaved=True)
    assert_layer_matches(("mxfp4",) * 3, (5, 64, 101, 2, 2), torch.float32, activation=gate)
