"""Builds the emulator, and .cu files for it, with the host's compiler. Results are kept under build/."""

import functools
import hashlib
import importlib.util
import os
import re
import subprocess
import uuid
from pathlib import Path

import fng.cuda

HERE = Path(__file__).parent
FNG_INCLUDE = Path(fng.cuda.__file__).with_name("include")
FOLDER = HERE.parents[2] / "build/emulator"
COMPILER = [os.environ.get("CXX", "c++"), "-std=c++20", "-O1", "-fPIC", "-fno-strict-aliasing", "-fcf-protection=none"]
FOR_KERNELS = ["-include", HERE / "include/builtins.h", "-I", HERE / "include", "-I", FNG_INCLUDE]
SANITIZERS = {"asan": ["-fsanitize=address,undefined", "-fno-sanitize-recover"], "tsan": ["-fsanitize=thread"]}


def build(text, *options):
    headers = sorted(path for folder in (HERE, FNG_INCLUDE) for path in folder.rglob("*.*h"))
    key = repr([text, options, COMPILER, *(path.read_text() for path in headers)])
    result = FOLDER / hashlib.sha256(key.encode()).hexdigest()[:32]
    if not result.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        draft = FOLDER / uuid.uuid4().hex  # ranks build at the same time
        command = [*COMPILER, "-x", "c++", "-", "-x", "none", "-I", HERE, *options, "-o", draft]
        subprocess.run(command, input=text, text=True, check=True)
        draft.replace(result)
    return result


@functools.cache
def warps():
    return build((HERE / "warps.cpp").read_text(), "-O2", "-c")


@functools.cache
def driver():
    folders = importlib.util.find_spec("nvidia").submodule_search_locations
    header = next(path for folder in folders for path in Path(folder).glob("*/include/cuda.h"))
    return build((HERE / "driver.cpp").read_text(), "-shared", "-I", header.parent, warps(), "-ldl")


def text_of(source, included=None):
    """With the headers beside it, each once, so that a change to one is built."""
    included = set() if included is None else included
    text = "" if source in included else source.read_text().replace("#pragma once", "")
    included.add(source)
    return re.sub(r'#include "(.*)"', lambda found: text_of(source.with_name(found[1]), included), text)


def library(source, architecture, macros):
    """Stands in for a cubin."""
    text = text_of(source)
    for name in re.findall(r"__global__ void (?:__launch_bounds__\S+\s+)?(\w+)", text):
        text += f'extern "C" void call_{name}(void** arguments) {{ emulator::call({name}, arguments); }}\n'
    return bytes(build(text, "-shared", "-Wl,-Bsymbolic", *FOR_KERNELS, *macros, driver()))


def run_program(sources, sanitizer, macros, change=None):
    """Join the sources, of which the last has `main`, and run them. `change` is a text to replace, and its stand-in."""
    text = "".join(map(text_of, sources))
    if change:
        assert change[0] in text
        text = text.replace(*change, 1)
    program = build(text, *FOR_KERNELS, *macros, *SANITIZERS[sanitizer], warps(), "-pthread")
    # TSan before GCC 14 cannot start where addresses are as random as recent kernels make them.
    fixed = ["setarch", "-R"] * (subprocess.run(["setarch", "-R", "true"], capture_output=True).returncode == 0)
    options = {"TSAN_OPTIONS": "halt_on_error=1", "ASAN_OPTIONS": "detect_leaks=0"}
    return subprocess.run([*fixed, program], env=os.environ | options, capture_output=True, text=True)
