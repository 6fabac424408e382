"""The compiler, its cache and fng's own kernels, none of which needs a GPU."""

import importlib.util
import os
import re
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from fng.cuda import _compile, compile_source, row_macros

needs_nvrtc = pytest.mark.skipif(not importlib.util.find_spec("cupy"), reason="needs the dependency group cuda-compile")
FOLDER = Path(_compile.__file__).parent


def last_error(program, **environment):
    result = subprocess.run(
        [sys.executable, "-c", program], env=os.environ | environment, capture_output=True, text=True
    )
    return result.stderr.splitlines()[-1]


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    file = tmp_path / "one.cu"
    file.write_text('extern "C" __global__ void one(int* out) { *out = 1; }')
    return file


@pytest.fixture
def compilations(monkeypatch):
    calls = []
    monkeypatch.setattr(_compile, "compile_source", lambda *args: calls.append(args) or compile_source(*args))
    return calls


@pytest.mark.quick
@needs_nvrtc
@pytest.mark.parametrize("architecture", ["sm_80", "sm_90", "sm_100"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("aligned", [True, False])
def test_exchange_compiles_with_its_ordering_and_no_spill(architecture, dtype, aligned):
    options = *row_macros(dtype, aligned), "--ptxas-options=-v", "--no-cache"
    kernels = {}
    for source in FOLDER.glob("*.cu"):
        compiled = compile_source(source, architecture, options)
        found = dict(re.findall(r"\.entry (\w+)(.*?)^}", compiled.ptx, re.DOTALL | re.MULTILINE))
        assert compiled.log.count(" 0 bytes stack frame, 0 bytes spill stores") == len(found)
        assert "warning" not in compiled.log
        assert set(re.findall(r"\.param \.\D(\d+)", compiled.ptx)) == {"64"}
        kernels |= found
    assert len(kernels) == 7
    assert "st.release.sys" in kernels["meet"] and "ld.acquire.sys" in kernels.pop("meet")
    for name, ptx in kernels.items() if aligned else ():
        for access in "ld", "st":
            assert re.search(rf"\b{access}(\.global)?(\.nc)?\.(v4\.[a-z]32|v2\.[a-z]64)", ptx), name


@needs_nvrtc
def test_cache_is_used_until_an_input_changes(source, compilations, tmp_path, monkeypatch):
    first = _compile.cached_cubin(source, "sm_90")
    assert first.startswith(b"\x7fELF")
    assert _compile.cached_cubin(source, "sm_90") == first
    assert len(compilations) == 1

    _compile.cached_cubin(source, "sm_80")
    _compile.cached_cubin(source, "sm_90", ["-DOTHER"])
    source.write_text(source.read_text().replace("= 1", "= 2"))
    assert _compile.cached_cubin(source, "sm_90") != first
    (tmp_path / "other.cuh").write_text("// another header")
    monkeypatch.setattr(_compile, "_INCLUDE", tmp_path)
    _compile.cached_cubin(source, "sm_90")
    assert len(compilations) == 5


@needs_nvrtc
def test_damaged_cache_file_is_replaced(source, compilations, tmp_path):
    whole = _compile.cached_cubin(source, "sm_90")
    (file,) = (tmp_path / "cache" / "fng").iterdir()
    file.write_bytes(file.read_bytes()[:-100])
    assert _compile.cached_cubin(source, "sm_90") == _compile.cached_cubin(source, "sm_90") == whole
    assert len(compilations) == 2


@needs_nvrtc
def test_cache_that_cannot_be_written_warns(source, tmp_path):
    (tmp_path / "cache").write_text("not a folder")
    with pytest.warns(UserWarning, match="Set XDG_CACHE_HOME"):
        assert _compile.cached_cubin(source, "sm_90").startswith(b"\x7fELF")


@needs_nvrtc
def test_failed_compilation_shows_the_log(source):
    source.write_text("__global__ void broken() { missing(); }")
    with pytest.raises(RuntimeError, match=r'(?s)cannot compile one.cu for sm_90.*"missing" is undefined'):
        compile_source(source, "sm_90")


@needs_nvrtc
def test_threads_load_the_compiler_one_at_a_time(source, monkeypatch):
    nvrtc, inside = _compile.cupy_cuda().nvrtc, threading.Lock()
    load = nvrtc.getVersion

    def slowly():
        assert inside.acquire(blocking=False)
        time.sleep(0.05)
        inside.release()
        return load()

    monkeypatch.setattr(nvrtc, "getVersion", slowly)
    with ThreadPoolExecutor(4) as pool:
        assert len({each.cubin for each in pool.map(compile_source, [source] * 4, ["sm_90"] * 4)}) == 1


def test_missing_cupy_gives_the_install_command():
    program = "import sys, fng.cuda; sys.modules['cupy'] = None; fng.cuda.compile_source(None, 'sm_90')"
    assert "pip install cupy-cuda13x" in last_error(program)


def test_missing_driver_or_device_is_named():
    error = last_error("import fng.cuda; fng.cuda.synchronize(0)", CUDA_VISIBLE_DEVICES="")
    assert re.search("DriverError: Cannot use CUDA.*NVIDIA driver", error)
