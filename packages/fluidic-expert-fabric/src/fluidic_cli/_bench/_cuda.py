"""The layer on a GPU, with plain and with packed weights, and the exchange between GPUs."""

import itertools
import os
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh

import fluidic_expert_fabric as fef
from fluidic_cli._arguments import job_options
from fluidic_cli._bench import _exchange, _layer
from fluidic_cli._bench._results import Speed
from fluidic_cli._peer import all_to_all
from fluidic_cli._timing import OURS, Race, race, random_routing
from fng import Rendezvous
from fng.cuda import synchronize
from fng.torch import gpu
from pim_moe_core.torch import moe, quantize

_LAYERS = 32  # taken in turn, so that even one token's 4-bit weights leave the L2 cache
_TOKENS = 1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048
_PACKED_TOKENS, _TARGET_UP_TO = (1, 2, 4, 8, 64, 512), 8
_PACKED_TARGETS = {"int4": 1.5, "mxfp4": 1, "fp8": 1}
_BATCHED_UP_TO = 128  # batched_mm copies 3 MB of weights for each pair


def measure_cuda(arguments: Namespace, seat: Rendezvous) -> Iterator[Speed]:
    device, shared = _device_of(seat)
    if shared:
        print("left out the exchange between GPUs: NCCL needs one for each rank", file=sys.stderr)
    elif seat.world_size > 1:
        yield from _measure_exchange(arguments, device, seat.world_size)
    if seat.rank == 0:
        yield from _measure_layer(arguments, device)
        yield from _measure_packed(arguments, device)


def _device_of(seat: Rendezvous) -> tuple[torch.device, bool]:
    """And whether some of this host's ranks share theirs."""
    if not torch.cuda.is_available():
        raise ValueError("The part `cuda` needs a GPU, and torch finds none. Leave it out, or run `fluidic doctor`.")
    count = torch.cuda.device_count()
    torch.cuda.set_device(index := int(os.environ.get("LOCAL_RANK", seat.rank)) % count)
    return torch.device("cuda", index), int(os.environ.get("LOCAL_WORLD_SIZE", seat.world_size)) > count


@torch.no_grad()
def _measure_layer(arguments: Namespace, device: torch.device) -> Iterator[Speed]:
    with device:
        layers = _layer.cold_layers(torch.bfloat16, _layer.HIDDEN, _layer.WIDTH, _layer.EXPERTS, _LAYERS)
    for tokens in arguments.tokens or _TOKENS:
        batches = _batches(tokens, len(layers), device)
        names = OURS, "grouped_mm", *["batched_mm"] * (tokens <= _BATCHED_UP_TO)
        passes: dict[str, Callable[[], Any]] = {name: partial(_one_pass, layers, name, batches) for name in names}
        _check(passes[OURS](), passes["grouped_mm"]())
        for how in "called", *["replayed"] * _can_capture(device):
            runs = passes if how == "called" else {name: _captured(run) for name, run in passes.items()}
            yield Speed.of(f"CUDA layer {how}, T={tokens}", _race(runs, len(layers), device), 1.3)


@torch.no_grad()
def _measure_packed(arguments: Namespace, device: torch.device) -> Iterator[Speed]:
    stacks = _layer.random_stacks(1, _layer.HIDDEN, _layer.WIDTH, torch.bfloat16)

    def copies(stack: Tensor) -> Tensor:
        return stack.to(device).repeat(_layer.EXPERTS, 1, 1)

    def one_pass(layers: list[Any], batches: list[tuple[Tensor, ...]]) -> Tensor:
        return [moe(*batch, *layer) for batch, layer in zip(batches, layers, strict=True)][-1]

    for format, target in _PACKED_TARGETS.items():
        packed = [quantize(stack, format).to(device) for stack in stacks]
        contenders: dict[str, list[Any]] = {
            OURS: [[each.with_data(copies(each.data)) for each in packed] for _ in range(_LAYERS)],
            "our bf16": [[copies(each.dequantize(torch.bfloat16)) for each in packed] for _ in range(_LAYERS)],
        }
        for tokens in arguments.tokens or _PACKED_TOKENS:
            batches = _batches(tokens, _LAYERS, device)
            passes = {name: partial(one_pass, layers, batches) for name, layers in contenders.items()}
            _check(*(run() for run in passes.values()))
            result = _race({name: _captured(run) for name, run in passes.items()}, _LAYERS, device)
            yield Speed.of(
                f"CUDA layer {format} replayed, T={tokens}", result, target if tokens <= _TARGET_UP_TO else None
            )


def _batches(tokens: int, count: int, device: torch.device) -> list[tuple[Tensor, ...]]:
    x = torch.randn(tokens, _layer.HIDDEN, dtype=torch.bfloat16, device=device)
    return [_routing(x, _layer.EXPERTS, _layer.TOP_K, device) for _ in range(count)]


def _check(ours: Tensor, expected: Tensor) -> None:
    if not (ours - expected).norm() <= 0.02 * expected.norm():
        raise fef.FabricError("The layer on this GPU differs from its peer's. Please report this.")


def _race(passes: dict[str, Callable[[], Any]], layers: int, device: torch.device) -> Race:
    """The time of one layer."""
    finish = partial(synchronize, gpu.index_of(device))
    result = race(passes, tuple, budget=0.5, together=False, calls=2, least=7, finish=finish)
    return Race({name: seconds / layers for name, seconds in result.seconds.items()}, result.samples)


def _one_pass(layers: list[Any], implementation: str, batches: list[tuple[Tensor, ...]]) -> Tensor:
    turns = itertools.cycle(layers)
    return [_layer.run_next(turns, implementation, *batch) for batch in batches][-1]


def _can_capture(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device)[0] in (9, 10)


def _captured(run: Callable[[], Any]) -> Callable[[], None]:
    run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        run()
    return graph.replay


def _measure_exchange(arguments: Namespace, device: torch.device, ranks: int) -> Iterator[Speed]:
    backend = torch.distributed.get_default_backend_for_device(device)
    mesh = init_device_mesh(device.type, (ranks, 1), mesh_dim_names=("ep", "tp"), backend_override={"ep": backend})
    sizes = _exchange.HIDDEN, _exchange.EXPERTS, _exchange.TOP_K
    peer = all_to_all(SimpleNamespace(forward=lambda rows, *_: rows, num_experts=sizes[1] // ranks), mesh)
    for tokens, static in itertools.product(arguments.tokens or (1, 128, 2048), (False, True)):
        most = tokens if static else None
        with fef.Fabric(*sizes, torch.bfloat16, device=device, max_tokens=most, **job_options(arguments)) as fabric:
            contenders: dict[str, Any] = {
                OURS: partial(_exchange.round_trip, fabric),
                f"all-to-all over {backend}": peer,
            }
            routing = partial(_routing, torch.randn(tokens, sizes[0], dtype=torch.bfloat16), *sizes[1:], device)
            finish = partial(synchronize, gpu.index_of(device))
            result = race(contenders, routing, budget=1, together=True, calls=10, least=5, finish=finish)
            yield Speed.of(f"CUDA exchange{' with max_tokens' * static}, T={tokens}", result, 1)


def _routing(x: Tensor, experts: int, top_k: int, device: torch.device) -> tuple[Tensor, ...]:
    return tuple(part.to(device) for part in random_routing(x, experts, top_k))
