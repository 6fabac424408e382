"""Granite's layer beside KTransformers' kernels, on one thread each."""

import importlib
import importlib.util
import itertools
import os
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import gguf
import torch
from torch import Tensor

from fluidic_cli._bench import _layer
from fluidic_cli._bench._machine import has_avx_vnni
from fluidic_cli._bench._packed_weights import ColdLayers, Sizes, cold_count, random_layer
from fluidic_cli._bench._results import Speed
from fluidic_cli._bench._worker import Worker, WorkerError
from fluidic_cli._timing import OURS, random_routing, seconds_of, take_turns
from pim_moe_core.torch import Packed, to_codes

# Its classes for each format, the best first. A build has only those that its CPU can run, but for the one with VNNI.
# None has been run on a CPU with AMX. The check of their results would leave out one that is driven wrongly.
_KERNELS = {
    "int4": ("AMXInt4_KGroup_MOE", "AVXVNNI256RawInt4_MOE", "AVX2RawInt4_MOE"),
    "mxfp4": ("AMXFP4_KGroup_MOE", "AVX2MXFP4_MOE"),
    "fp8": ("AMXFP8_MOE", "AVX2FP8_MOE"),
    "int8": ("AMXInt8_MOE",),
}
# For its llamafile back end. In 0.7.2 that aborts on our other types.
_GGUF = "q8_0", "q6_k", "q5_k", "q5_0", "q4_k", "q4_0", "iq4_xs", "q3_k", "q2_k", "iq2_xxs", "iq1_s"
FORMATS = (*_KERNELS, *_GGUF)
_TOKENS, _TARGET = (1, 16, 128, 512, 2048), 1.1
# Both sides round their rows to 8 bits, which makes about 2%, or 10% in its IQ4_XS. A wrong layout makes 100%.
_MOST_DIFFERENCE = 0.25


def measure_kt_kernel(arguments: Namespace) -> Iterator[Speed]:
    if not importlib.util.find_spec("kt_kernel"):
        print("left out kt-kernel, which is not installed: pip install --no-deps kt-kernel", file=sys.stderr)
        return
    sizes, counts = (_layer.HIDDEN, _layer.WIDTH, _layer.EXPERTS, _layer.TOP_K), arguments.tokens or _TOKENS
    threads, worker = torch.get_num_threads(), None
    with ExitStack() as cleanup:
        cleanup.callback(torch.set_num_threads, threads)
        torch.set_num_threads(1)
        for format in (each for each in FORMATS if each in (arguments.formats or FORMATS)):
            worker = worker or cleanup.enter_context(Worker("kt-kernel", threads=1))
            try:
                yield from _measure(worker, format, sizes, counts)
            except WorkerError as error:  # it aborts on a type that it lacks
                print(f"left out kt-kernel's {format}. {error}", file=sys.stderr)
                worker.close()
                worker = None


def _measure(worker: Worker, format: str, sizes: Sizes, counts: Sequence[int]) -> Iterator[Speed]:
    hidden, _, experts, top_k = sizes
    worker.make(_Peer, format, sizes, max(16, *counts))
    if (kernel := worker.call("kernel")) is None:
        print(f"left out kt-kernel's {format}, for which it has no kernel on this CPU", file=sys.stderr)
        return
    layers = ColdLayers(format, sizes)
    for tokens in 1, 16:  # which take different loops
        inputs = random_routing(torch.randn(tokens, hidden, dtype=torch.bfloat16), experts, top_k)
        expected, found = layers(*inputs).float(), worker.call("forward", *inputs).float()
        if not (difference := (found - expected).norm() / expected.norm()) < _MOST_DIFFERENCE:
            print(f"left out kt-kernel's {format}, whose result differs from ours by {difference:.0%}", file=sys.stderr)
            return

    def ours(tokens: int) -> float:
        with worker.stopped():
            return _sample(partial(seconds_of, layers), sizes, tokens)

    for tokens in counts:
        samplers = {OURS: partial(ours, tokens), f"kt-kernel {kernel}": partial(worker.call, "sample", tokens)}
        result = take_turns(samplers, budget=0.5 if tokens < 128 else 0.1, least=3, warm_up=tokens < 512)
        yield Speed.of(f"layer {format} on one thread, T={tokens}", result, _TARGET)


@torch.no_grad()
def _sample(timed: Callable[..., float], sizes: Sizes, tokens: int) -> float:
    """The best of several short calls, since the first after the other side's turn is slow."""
    hidden, _, experts, top_k = sizes
    x = torch.randn(tokens, hidden, dtype=torch.bfloat16)
    return min(timed(*random_routing(x, experts, top_k)) for _ in range(3 if tokens < 128 else 1))


def _keep_threads_apart() -> None:
    """It pins its one worker. If Linux left the thread that spins on that core too, each call would take 8 ms."""
    allowed = {int(thread): os.sched_getaffinity(int(thread)) for thread in os.listdir("/proc/self/task")}
    everywhere = os.sched_getaffinity(0)
    if free := everywhere.difference(*(each for each in allowed.values() if each != everywhere)):
        for thread in (thread for thread, each in allowed.items() if each == everywhere):
            os.sched_setaffinity(thread, free)


class _Peer:
    """It lives in the worker. kt-kernel takes bare addresses, so every tensor that it has seen is kept."""

    _pool: Any = None

    def __init__(self, format: str, sizes: Sizes, most_tokens: int) -> None:
        self._native = importlib.import_module("kt_kernel").kt_kernel_ext
        self._sizes, self._kept = sizes, list[Tensor]()
        usable = (name for name in _KERNELS.get(format, ("MOE",)) if "VNNI" not in name or has_avx_vnni())
        self._kernel = next((name for name in usable if hasattr(self._native.moe, name)), None)
        if self._kernel is None:
            return
        if _Peer._pool is None:
            threads = self._native.WorkerPoolConfig()
            threads.subpool_count, threads.subpool_numa_map, threads.subpool_thread_count = 1, [0], [1]
            _Peer._pool = self._native.CPUInfer(threads)
        gate_up, down = random_layer(format, sizes)
        matrices = dict(
            zip(
                ("gate", "up"), (gate_up.with_data(half.contiguous()) for half in gate_up.data.chunk(2, 1)), strict=True
            )
        )
        count = cold_count(gate_up.nbytes + down.nbytes)
        self._layers = itertools.cycle([self._loaded(matrices | {"down": down}, most_tokens) for _ in range(count)])
        _keep_threads_apart()

    def kernel(self) -> str | None:
        return "llamafile" if self._kernel == "MOE" else self._kernel

    def forward(self, x: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
        self._seconds(x, expert_ids, weights, y := torch.zeros_like(x))
        return y

    def sample(self, tokens: int) -> float:
        y = torch.zeros(tokens, self._sizes[0], dtype=torch.bfloat16)
        return _sample(lambda x, expert_ids, weights: self._seconds(x, expert_ids, weights, y), self._sizes, tokens)

    def _seconds(self, x: Tensor, expert_ids: Tensor, weights: Tensor, y: Tensor) -> float:
        count, tensors = torch.tensor([len(x)], dtype=torch.int32), (expert_ids.contiguous(), weights.float(), x, y)
        task = next(self._layers).forward_task(
            count.data_ptr(), self._sizes[3], *(each.data_ptr() for each in tensors), False
        )
        return seconds_of(self._run, task)

    def _run(self, task: Any) -> None:
        self._pool.submit(task)
        self._pool.sync()

    def _address(self, tensor: Tensor) -> int:
        self._kept.append(tensor)
        return tensor.data_ptr()

    def _loaded(self, matrices: dict[str, Packed], most_tokens: int) -> Any:
        hidden, width, experts, top_k = self._sizes
        on_gpu = self._address(torch.zeros(experts, dtype=torch.bool))
        config = self._native.moe.MOEConfig(experts, top_k, hidden, width, on_gpu)
        config.layer_idx, config.pool, config.max_len = 0, self._pool.backend_, most_tokens
        for name, packed in matrices.items():
            for field, value in self._fields(packed).items():
                setattr(config, f"{name}_{field}", value)
        if self._kernel == "MOE":
            # As its own wrapper sets them.
            config.m_block, config.group_min_len, config.group_max_len = 32, 10, most_tokens
            config.hidden_type = self._native.kvcache.ggml_type.BF16
        elif (format := matrices["down"].format) != "int8":
            scales = config.quant_config
            scales.bits, scales.group_size, scales.zero_point = (8, 128, False) if format == "fp8" else (4, 32, False)
        layer = getattr(self._native.moe, str(self._kernel))(config)
        self._run(layer.load_weights_task(self._address(torch.arange(experts))))
        return layer

    def _fields(self, packed: Packed) -> dict[str, Any]:
        if self._kernel == "MOE":
            kind = self._native.kvcache.ggml_type(gguf.GGMLQuantizationType[packed.format.upper()].value)
            return {"proj": self._address(packed.data.clone()), "type": kind}
        if packed.format == "int8":  # it makes its own, with a scale for each row
            return {"proj": self._address(packed.dequantize(torch.bfloat16))}
        codes, scales = to_codes(packed)
        if packed.format == "mxfp4":
            scales = scales.view(torch.float8_e8m0fnu).bfloat16()
        elif packed.format == "fp8":
            scales = scales[:, ::128]
        return {
            field: [[self._address(expert) for expert in stack.contiguous()]]
            for field, stack in (("projs", codes), ("scales", scales))
        }
