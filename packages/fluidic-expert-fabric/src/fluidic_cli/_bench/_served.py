"""What serving adds to a layer's kernels, in jobs of their own on this machine."""

import ctypes
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial

import torch
from transformers import MixtralConfig, MixtralForCausalLM
from transformers.utils import logging

import fluidic_expert_fabric as fef
from fluidic_cli._bench._layer import EXPERTS, HIDDEN, TOP_K
from fluidic_cli._bench._results import Cost, Growth
from fluidic_cli._timing import seconds_of
from fluidic_expert_fabric.tooling import expert_stores
from fng.testing import run_ranks
from pim_moe_core.torch import PreparedLayer

# The experts are narrow, or the noise in their time would be as large as what is measured.
WIDTH, CALLS, JOBS, IDLE_SECONDS = 32, 3000, 3, 3
_MOST_SECONDS, _MOST_GROWTH, _MOST_IDLE = 30e-6, 1.2, 0.02


def measure_served() -> Iterator[Cost | Growth]:
    run = partial(run_ranks, preload=[__name__])
    added = [[run(ranks, _added_seconds, WIDTH, CALLS)[0] for ranks in (2, 8)] for _ in range(JOBS)]
    two, eight = map(statistics.median, zip(*added, strict=True))
    yield Cost("a served layer beyond its kernels, T=1", two, target=_MOST_SECONDS)
    yield Growth.of("the same with 6 more ranks", two, eight, _MOST_GROWTH)
    for transport in "shm", "tcp":
        share = max(run(2, _idle_share, transport, IDLE_SECONDS))
        yield Cost(f"a core's time for each second of an idle service, {transport}", share, target=_MOST_IDLE)


@torch.no_grad()
def _added_seconds(rank: int, width: int, calls: int) -> float:
    """Half of the token's experts are on rank 0, which owns it, and half on rank 1. Both compute at the same time."""
    torch.manual_seed(0)
    logging.disable_progress_bar()  # whose lock would outlive this process
    config = MixtralConfig(
        vocab_size=8,
        hidden_size=HIDDEN,
        intermediate_size=width,
        num_hidden_layers=1,
        num_attention_heads=8,
        head_dim=2,
        num_local_experts=EXPERTS,
        num_experts_per_tok=TOP_K,
    )
    model = fef.shard(MixtralForCausalLM(config).to(torch.bfloat16).eval())
    fabric, (store,), added = fef.fabric_of(model), expert_stores(model), []
    if rank == 0:
        x, weights = torch.randn(1, HIDDEN).bfloat16(), torch.rand(1, TOP_K).bfloat16()
        ids = torch.tensor([[each for held in fabric.placement.experts[:2] for each in held[: TOP_K // 2]]])
        banks = torch.tensor([[*range(TOP_K // 2), *[-1] * (TOP_K // 2)]])
        handler = store.native_handler(PreparedLayer())
        assert handler is not None
        function = ctypes.CFUNCTYPE(*[ctypes.c_void_p] * 9)(handler.function)
        tensors = x, banks, weights.float(), torch.empty_like(x)
        *inputs, out = (each.data_ptr() for each in tensors)
        with fabric.serving():
            for _ in range(10):
                served = _median(partial(store.module, x, ids, weights), calls // 10)
                # With no tokens, the time is that of ctypes.
                kernels, empty = (
                    _median(partial(function, handler.context, *inputs, end.data_ptr(), 1, TOP_K, out), calls // 10)
                    for end in torch.tensor([1, 0])
                )
                added.append(served - (kernels - empty))
    fef.close(model)
    return statistics.median(added or [0])


def _median(function: Callable[[], object], calls: int) -> float:
    return statistics.median(seconds_of(function) for _ in range(calls))


def _idle_share(rank: int, transport: str, seconds: float) -> float:
    with fef.Fabric(HIDDEN, EXPERTS, TOP_K, transport=transport) as fabric, fef.service(fabric):
        before = time.process_time()
        time.sleep(seconds)
        return (time.process_time() - before) / seconds
