"""torch's settings that belong to a thread, which the engine's deputy takes over from its caller."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TypeAlias

import torch

_DEVICES = "cpu", "cuda"
# Whether inference mode is on, and autocast's dtype for each device on which that is.
Modes: TypeAlias = tuple[bool, dict[str, torch.dtype]]


def current_modes() -> Modes:
    autocast = {each: torch.get_autocast_dtype(each) for each in _DEVICES if torch.is_autocast_enabled(each)}
    return torch.is_inference_mode_enabled(), autocast


@contextmanager
def in_modes(modes: Modes) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(modes[0]))
        for device, dtype in modes[1].items():
            stack.enter_context(torch.autocast(device, dtype))
        yield
