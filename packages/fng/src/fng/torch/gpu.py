"""All that the four packages ask of torch about a GPU. The tests' emulator stands in for this module's functions."""

from types import SimpleNamespace

import torch
from torch import Tensor

from fng.cuda import Stream, capability

__all__ = [
    "Event",
    "bytes_at",
    "current_stream",
    "index_of",
    "is_capturing",
    "is_gpu",
    "is_vouched_for",
    "major_version",
    "pinned",
    "vouch_for",
]


def is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


def index_of(device: torch.device) -> int:
    """For the device of a tensor, which always has one."""
    return device.index or 0


def major_version(device: torch.device) -> int:
    """That of its compute capability. It can be traced."""
    if torch.compiler.is_dynamo_compiling():
        return int(torch.cuda.get_device_properties(device).major)
    return capability(device.index)[0]


def current_stream(device: torch.device) -> Stream:
    # The public torch.cuda.current_stream builds an object, which takes as long as a launch.
    return Stream(device.index, torch._C._cuda_getCurrentRawStream(device.index))


def is_capturing(device: torch.device) -> bool:
    """Whether the device's current stream is being captured in a graph."""
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def pinned(count: int, dtype: torch.dtype) -> Tensor:
    """Zeros in host memory, which kernels reach at the same address."""
    return torch.zeros(count, dtype=dtype, device="cpu", pin_memory=True)


def bytes_at(address: int, size: int, device: torch.device, owner: object) -> Tensor:
    """A view of the device's memory that keeps `owner` alive. Its first byte must be mapped now."""
    description = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=description, owner=owner), device=device)


class Event:
    """A point in the device's current stream."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._event = device, torch.Event(device)

    def record(self) -> None:
        self._event.record(torch.accelerator.current_stream(self._device.index))

    def synchronize(self) -> None:
        self._event.synchronize()


def vouch_for(ids: Tensor, bound: int) -> None:
    """Say that all `ids` are from -1 to `bound`, both of which mark an unused slot. Nobody then waits to check them."""
    vars(ids)["_fng_bound"] = bound


def is_vouched_for(ids: Tensor, bound: int) -> bool:
    return bool(vars(ids).get("_fng_bound") == bound)
