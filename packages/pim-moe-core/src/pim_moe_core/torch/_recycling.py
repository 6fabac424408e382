"""Memory for the stacks' gradients, which every step frees and needs again. Fresh pages cost as much as the product."""

import ctypes
import mmap
import weakref
from collections import defaultdict
from contextlib import suppress

import torch
from torch import Tensor

from pim_hbm_bypass.torch import empty_like_stack, lie_transposed

_HUGE_PAGE = 2 << 20
_MADV_FREE = 8  # which conda's Python does not name
_free: dict[int, list[mmap.mmap]] = defaultdict(list)


def gradient_like(stack: Tensor) -> Tensor:
    """`empty_like_stack`. Once it is freed, its pages stay until the system needs them."""
    if stack.nbytes < 2 * _HUGE_PAGE:
        return empty_like_stack(stack)
    try:
        memory = _free[stack.nbytes].pop()
    except IndexError:
        memory = _new(stack.nbytes + _HUGE_PAGE)
    start = -ctypes.addressof(ctypes.c_char.from_buffer(memory)) % _HUGE_PAGE
    view = memoryview(memory)[start : start + stack.nbytes]
    weakref.finalize(view, _give_back, memory, _free[stack.nbytes]).atexit = False
    storage, (_, outputs, inputs) = torch.frombuffer(view, dtype=torch.uint8).untyped_storage(), stack.shape
    strides = (1, outputs) if lie_transposed([stack]) else (inputs, 1)
    return stack.new_empty(0).set_(storage, 0, stack.shape, (outputs * inputs, *strides))


def _new(size: int) -> mmap.mmap:
    try:
        return mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        raise MemoryError(f"No room for a gradient of {size >> 20} MiB ({error}). Use more ranks, or LoRA.") from None


def _give_back(memory: mmap.mmap, free: list[mmap.mmap]) -> None:
    # A kernel that cannot free lazily refuses, and then the memory goes with this last reference.
    with suppress(OSError):
        memory.madvise(_MADV_FREE)
        free.append(memory)
