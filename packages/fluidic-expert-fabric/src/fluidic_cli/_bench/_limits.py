"""What this machine can do at best, on all cores. Each rate is the higher of torch's and our own kernels'."""

import functools
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from fluidic_cli._bench._machine import cache_bytes, cores
from pim_moe_core.torch import linear, matmul, quantize, route

_SECONDS, _DEPTH = 0.5, 1024


@contextmanager
def all_cores() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(cores())
    yield
    torch.set_num_threads(threads)


def layer_seconds(tokens: int, hidden: int, width: int, experts: int, top_k: int, dtype: torch.dtype) -> float:
    """The longer of two times: reading the chosen experts' weights once, and doing their matmuls."""
    values = 3 * hidden * width
    reading = reading_seconds(tokens, experts, top_k, values * dtype.itemsize)
    return max(reading, 2 * tokens * top_k * values / matmul_rate(dtype))


def reading_seconds(tokens: int, experts: int, top_k: int, expert_bytes: int) -> float:
    return experts * (1 - (1 - top_k / experts) ** tokens) * expert_bytes / read_rate()


def describe_limits() -> dict[str, float]:
    rates = {
        "read_GB/s": read_rate(),
        "memcpy_GB/s": copy_rate(),
        "bf16_GFLOP/s": matmul_rate(torch.bfloat16),
        "fp32_GFLOP/s": matmul_rate(torch.float32),
    }
    return {name: round(rate / 1e9, 1) for name, rate in rates.items()}


@functools.cache
def read_rate() -> float:
    matrix, row = torch.ones(_cold_bytes() // 4 // _DEPTH, _DEPTH), torch.ones(1, _DEPTH)
    rate = matrix.nbytes / _best(matrix.sum, lambda: matrix @ row.T, _our_product(row, matrix))
    # Our loop for one row of int8 fetches further ahead than those.
    one = quantize(torch.ones(1, 4 * _DEPTH), "int8")
    packed = one.with_data(one.data.repeat(len(matrix), 1))
    return max(rate, packed.nbytes / _best(functools.partial(linear, torch.ones(4 * _DEPTH).bfloat16(), packed)))


@functools.cache
def copy_rate() -> float:
    source, target = torch.ones(2, _cold_bytes() // 8)
    return int(source.nbytes) / _best(lambda: target.copy_(source))


@functools.cache
def matmul_rate(dtype: torch.dtype) -> float:
    rows, matrix = torch.randn(2304, _DEPTH).to(dtype), torch.randn(1536, _DEPTH).to(dtype)
    rate = 2 * rows.numel() * len(matrix) / _best(lambda: rows @ matrix.T, _our_product(rows, matrix))
    # Any 16-bit product can be done in float32.
    return rate if dtype == torch.float32 else max(rate, matmul_rate(torch.float32))


def _cold_bytes() -> int:
    return min(max(8 * cache_bytes(), 256 << 20), 2 << 30)


def _our_product(rows: torch.Tensor, matrix: torch.Tensor) -> Callable[[], Any]:
    return functools.partial(matmul, rows, route(torch.zeros(len(rows), 1, dtype=torch.int64), 1), matrix[None])


def _best(*ways: Callable[[], Any]) -> float:
    samples = []
    with all_cores():
        for way in ways:
            end = time.perf_counter() + _SECONDS
            while (start := time.perf_counter()) < end:
                way()
                samples.append(time.perf_counter() - start)
    return min(samples)
