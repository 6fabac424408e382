"""A GPU for the tests of the CUDA code: the real one if there is one, and otherwise an emulator.

The emulator runs the unchanged .cu files and all the Python around them, with CPU tensors as the GPU's. It cannot see
a tensor on the wrong device, a missing wait for a stream, a race between blocks, or a fault in the inline PTX.
"""

import ctypes
import os
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

from emulator import building, graphs
from fng.cuda import Stream, _driver, _launch
from fng.torch import gpu

REAL = torch.cuda.is_available()
assert REAL or not os.environ.get("TEST_NEEDS_GPU"), "A GPU was asked for, but torch finds none."
DEVICE = torch.device("cuda:0" if REAL else "cpu")
needs_real_gpu = pytest.mark.skipif(not REAL, reason="needs a CUDA GPU")


def _bytes_at(address, size, device, owner):
    memory = (ctypes.c_char * size).from_address(address)
    memory.owner = owner
    return torch.frombuffer(memory, dtype=torch.uint8)


def _event(device):
    assert not graphs.Graph.capturing
    return SimpleNamespace(record=lambda: None, synchronize=lambda: None)


def start(patch=None):
    """Until `patch` is undone, or else for good."""
    if REAL or gpu.is_gpu(DEVICE):
        return
    patch = patch or pytest.MonkeyPatch()
    patch.setattr(_driver, "_open", lambda: ctypes.CDLL(building.driver()))
    patch.setattr(_launch, "cached_cubin", building.library)
    for module in _driver, _launch:
        patch.setattr(module, "call_on", graphs.spy(module.call_on))
    patch.setattr(gpu, "is_gpu", lambda device: True)
    patch.setattr(gpu, "major_version", lambda device: 9)
    patch.setattr(gpu, "current_stream", lambda device: Stream(0, 0))
    patch.setattr(gpu, "is_capturing", lambda device: graphs.Graph.capturing is not None)
    patch.setattr(gpu, "pinned", lambda count, dtype: torch.zeros(count, dtype=dtype))
    patch.setattr(gpu, "bytes_at", _bytes_at)
    patch.setattr(gpu, "Event", _event)


@pytest.fixture(autouse=True)
def on_a_gpu(monkeypatch):
    """For all tests of a module that imports it."""
    start(monkeypatch)


@contextmanager
def on_the_cpu():
    """In which CPU tensors are not the emulator's."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gpu, "is_gpu", lambda device: device.type == "cuda")
        yield


@contextmanager
def capture():
    """Gives something to `replay`."""
    if REAL:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            yield graph
    else:
        with graphs.capture() as graph:
            yield graph


def fail(function, result):
    """Make a function of the driver, real or not, return an error code from now on, or call `result` instead."""
    _driver.functions()[function] = lambda *arguments: result() if callable(result) else result


@contextmanager
def counting_memory():
    """Gives the set of the handles to device memory that the block holds."""
    functions, held = _driver.functions(), set()
    create, release = functions["cuMemCreate"], functions["cuMemRelease"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(functions, "cuMemCreate", lambda out, *rest: create(out, *rest) or held.add(out._obj.value))
        patch.setitem(functions, "cuMemRelease", lambda handle: release(handle) or held.discard(handle))
        yield held
