"""From a .cu file to machine code, through NVRTC, with a cache on disk."""

import hashlib
import os
import threading
import uuid
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fng._extras import require

_INCLUDE = Path(__file__).with_name("include")
_INSTALL = "cupy-cuda13x 'nvidia-cuda-nvrtc<14'  # for CUDA 12: cupy-cuda12x nvidia-cuda-nvrtc-cu12"
# A thread that compiles while another loads NVRTC may not find its built-ins.
_loading = threading.Lock()


@dataclass(frozen=True, slots=True)
class Compiled:
    cubin: bytes
    ptx: str
    log: str


def cupy_cuda() -> Any:
    """The module `cupy.cuda`, or an error with the command that installs it."""
    return require("cupy", needed_by="Running on CUDA", install=_INSTALL).cuda


def compile_source(source: Path, architecture: str, options: Sequence[str] = ()) -> Compiled:
    """Compile `source` for an architecture such as "sm_90". It needs no GPU, driver or toolkit."""
    # Not cupy.RawModule, which needs a GPU and flushes denormals to zero.
    nvrtc = _nvrtc()
    program = nvrtc.createProgram(source.read_text(), source.name, (), ())
    try:
        folders = f"-I{_INCLUDE}", f"-I{source.parent}"
        # Without -default-device, NVRTC takes a generic lambda for the host's.
        nvrtc.compileProgram(program, [f"-arch={architecture}", "-std=c++17", "-default-device", *folders, *options])
        # CuPy takes the cubin for a string and drops its last byte, a zero.
        cubin = nvrtc.getCUBIN(program) + b"\0"
        return Compiled(cubin, nvrtc.getPTX(program).decode(), nvrtc.getProgramLog(program))
    except nvrtc.NVRTCError as error:
        major, minor = nvrtc.getVersion()
        raise RuntimeError(
            f"NVRTC {major}.{minor} cannot compile {source.name} for {architecture}. If it does not know "
            f"that architecture, install a CUDA version that does.\n{nvrtc.getProgramLog(program)}"
        ) from error
    finally:
        nvrtc.destroyProgram(program)


def cached_cubin(source: Path, architecture: str, options: Sequence[str] = ()) -> bytes:
    """The cubin of `compile_source`, kept under $XDG_CACHE_HOME/fng, by default ~/.cache/fng."""
    texts = [file.read_text() for file in (source, *sorted([*_INCLUDE.rglob("*.cuh"), *source.parent.glob("*.cuh")]))]
    key = _digest(repr((texts, architecture, list(options), _nvrtc().getVersion())).encode()).hex()
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "fng")
    file = folder / f"{source.stem}-{architecture}-{key}"
    # The driver is given no length, so it would read past the end of a damaged file.
    if os.access(file, os.R_OK) and (kept := file.read_bytes())[:32] == _digest(kept[32:]):
        return kept[32:]

    cubin = compile_source(source, architecture, options).cubin
    try:
        folder.mkdir(parents=True, exist_ok=True)
        draft = folder / uuid.uuid4().hex  # ranks compile at the same time
        draft.write_bytes(_digest(cubin) + cubin)
        draft.replace(file)
    except OSError as error:
        warnings.warn(
            f"Cannot keep compiled kernels in {folder} ({error.strerror}), so each process compiles them "
            "again. Set XDG_CACHE_HOME to a folder that you can write.",
            stacklevel=1,
        )
    return cubin


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


def _nvrtc() -> Any:
    with _loading:
        cuda = cupy_cuda()
        try:
            cuda.nvrtc.getVersion()  # loads the library
        except (ImportError, OSError, RuntimeError) as error:
            raise RuntimeError(f"CuPy cannot load NVRTC, the compiler. Run: pip install {_INSTALL}") from error
    return cuda.nvrtc
