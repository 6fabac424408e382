"""The devices that `from_pretrained`'s keywords name."""

import os
from typing import Any

import torch

from fng.cuda import cupy_cuda

Device = torch.device | str | int | None


def device_of(device: Device, device_map: Any, rank: int) -> torch.device:
    if isinstance(device_map, dict) and device_map.keys() == {""}:
        device_map = device_map[""]
    if device_map not in (None, "auto"):
        named = _named_device("device_map", device_map)
        if device is not None and _named_device("device", device) != named:
            raise ValueError(f"device is {device!r}, but device_map is {device_map!r}. Pass only one of them.")
        device = named
    chosen = _named_device("device", ("cuda" if torch.cuda.is_available() else "cpu") if device is None else device)
    if chosen.type == "cpu":
        return chosen
    if chosen.type != "cuda" or not torch.cuda.is_available():
        raise ValueError(f'Cannot run on {chosen} here. Pass device="cpu", or use a machine with a CUDA GPU.')
    cupy_cuda()  # so that a missing CuPy is said before the long load
    if chosen.index is None:
        chosen = torch.device("cuda", int(os.environ.get("LOCAL_RANK", rank)) % torch.cuda.device_count())
        torch.cuda.set_device(chosen)  # so that "cuda", new streams and graphs mean this one
    return chosen


def expert_device_of(wanted: Device, device: torch.device) -> torch.device:
    """`device` is that of the dense weights."""
    if wanted is None or (named := _named_device("expert_device", wanted)) in (device, torch.device(device.type)):
        return device
    if named.type != "cpu":
        raise ValueError(
            f'expert_device is {wanted!r}, and the other weights are on {device}. Pass "cpu", or leave it out.'
        )
    return torch.device("cpu")


def _named_device(keyword: str, value: Any) -> torch.device:
    try:
        return torch.device(value)
    except (RuntimeError, TypeError):
        raise ValueError(
            f'{keyword}={value!r} is not a device. A rank runs on one, such as "cpu" or "cuda:0".'
        ) from None
