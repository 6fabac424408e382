"""How fast this process runs experts, measured on made-up ones."""

import itertools
import re
import time

import torch
from torch import Tensor

from fng import check_count
from pim_moe_core.torch import Packed, line_bytes, moe

# Larger than most caches, so that an expert has left them before its next turn.
_POOL_BYTES = 112 * 10**6
_CALL_BYTES, _TOP_K = 24 * 10**6, 8
_SECONDS, _TINY_SECONDS = 0.3, 0.003
# In a matrix. Below this, a call's own cost outweighs the reading, and no real model has so few.
_TINY_WEIGHTS = 2**16
# Repeated, this byte is an ordinary finite number in every dtype, and as every format's scale.
_FILLING = 0x3C
_MOST_ROW_VALUES = 2**20


def expert_speed(
    hidden: int, width: int, dtype: torch.dtype, format: str | None, device: torch.device, tokens: int = 1
) -> float:
    """The bytes of cold weights that `moe` gets through in a second, on the present threads.

    It is all work over all wall-clock time, so a busy neighbour counts. It takes about 0.3 s and 128 MB. Experts
    with fewer than 65,536 weights in a matrix take a few ms, and their figure is a rough one, from the cache.

    Args:
        format: the packed format of the first matrix, or None for numbers of `dtype`.
        tokens: how many each expert takes at once, at most 1024.
    """
    for name, count, most in ("hidden", hidden, 2**31), ("width", width, 2**31), ("tokens", tokens, 1024):
        check_count(name, count, 1, most)
    is_tiny = hidden * width < _TINY_WEIGHTS
    # The first matrix may join two formats. The second has one.
    formats = format, format and re.split("[+/]", format)[0]
    while (size := sum(_sizes(hidden, width, dtype, formats))) > _POOL_BYTES or (
        tokens * max(hidden, width) > _MOST_ROW_VALUES
    ):
        hidden, width = (hidden // 2, width) if hidden > width else (hidden, width // 2)
    top_k = max(1, min(_TOP_K, _CALL_BYTES // size, _MOST_ROW_VALUES // (tokens * max(hidden, width))))
    count = top_k if is_tiny else _POOL_BYTES // size // top_k * top_k
    gate_up, down = _stacks(count, hidden, width, dtype, formats, device)
    # Zeros cost the kernels as much as other values, and cannot lead to slow subnormal numbers.
    x, weights = torch.zeros(tokens, hidden, dtype=dtype, device=device), torch.ones(tokens, top_k, device=device)
    turns = itertools.cycle(torch.arange(count, device=device).view(-1, 1, top_k).repeat(1, tokens, 1).unbind())

    def call() -> float:
        moe(x, next(turns), weights, gate_up, down)
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter()

    # The first call starts threads, or compiles.
    start, calls = call(), 1
    while (seconds := call() - start) < (_TINY_SECONDS if is_tiny else _SECONDS):
        calls += 1
    return calls * top_k * size / seconds


def _sizes(hidden: int, width: int, dtype: torch.dtype, formats: tuple[str | None, str | None]) -> tuple[int, int]:
    """The bytes of one expert's two matrices."""
    first, second = formats
    if first is None or second is None:
        return 2 * width * hidden * dtype.itemsize, hidden * width * dtype.itemsize
    # A line of a joined matrix holds a row of both parts.
    return (1 + (first == second)) * width * line_bytes(first, hidden), hidden * line_bytes(second, width)


def _stacks(
    count: int,
    hidden: int,
    width: int,
    dtype: torch.dtype,
    formats: tuple[str | None, str | None],
    device: torch.device,
) -> list[Tensor | Packed]:
    sizes = [count * size for size in _sizes(hidden, width, dtype, formats)]
    # One block, which is large enough for the allocator to hand it back to the system.
    parts = torch.full((sum(sizes),), _FILLING, dtype=torch.uint8, device=device).split(sizes)
    return [
        Packed(part.view(count, -1, line_bytes(format, inputs)), format, inputs)
        if format
        else part.view(dtype).view(count, -1, inputs)
        for part, format, inputs in zip(parts, formats, (hidden, width), strict=True)
    ]
