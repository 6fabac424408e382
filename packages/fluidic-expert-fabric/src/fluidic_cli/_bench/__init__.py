"""`fluidic bench`: ours beside the peer in one run. docs/benchmarks.md gives the method."""

import importlib.util
import json
import sys
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

import fluidic_expert_fabric as fef
from fluidic_cli._bench._backward import measure_backward
from fluidic_cli._bench._cuda import measure_cuda
from fluidic_cli._bench._exchange import EXPERTS, measure_exchange
from fluidic_cli._bench._layer import measure_layer, measure_wide_layers
from fluidic_cli._bench._limits import describe_limits
from fluidic_cli._bench._machine import describe_machine
from fluidic_cli._bench._model import measure_model
from fluidic_cli._bench._network import measure_network
from fluidic_cli._bench._plot import draw
from fluidic_cli._bench._quantized import check_quantized, measure_quantized
from fluidic_cli._bench._rebalance import measure_rebalance
from fluidic_cli._bench._results import Cost, Divergence, Growth, Memory, Speed, report
from fluidic_cli._bench._saving import measure_saving
from fluidic_cli._bench._scaling import measure_scaling
from fluidic_cli._bench._served import measure_served
from fluidic_cli._peer import gloo
from fng import Rendezvous, require


def run(arguments: Namespace, seat: Rendezvous) -> None:
    if {"exchange", "cuda"} & {*arguments.only} and EXPERTS % seat.world_size:
        raise ValueError(f"The peer cannot split {EXPERTS} experts over {seat.world_size} ranks. Use 2, 4 or 8.")
    if arguments.plot:
        require("matplotlib", needed_by="--plot")
    check_quantized(arguments)
    torch.manual_seed(seat.rank)
    results = []
    with gloo(arguments, seat) as mesh:
        for result in _measure(arguments, seat, mesh):
            results.append(result)
            if seat.rank == 0:
                print(f"measured {result.name}", file=sys.stderr, flush=True)
    if seat.rank != 0:
        return

    machine = describe_machine() | {"ranks": seat.world_size, "threads_per_rank": torch.get_num_threads()}
    if any(isinstance(result, Speed) and result.share for result in results):
        machine |= describe_limits()
    kinds = {"speed": Speed, "memory": Memory, "growth": Growth, "divergence": Divergence, "cost": Cost}
    by_kind: dict[str, list[Any]] = {
        name: [each for each in results if isinstance(each, kind)] for name, kind in kinds.items()
    }
    if arguments.json:
        print(
            json.dumps(
                {"machine": machine} | {name: list(map(asdict, each)) for name, each in by_kind.items()}, indent=2
            )
        )
    else:
        print(report(machine, **by_kind))
    if arguments.plot:
        draw(machine, by_kind["speed"], arguments.plot)
    if arguments.check and (missed := [each.name for each in results if not each.met]):
        raise fef.FabricError(f"Missed the target: {'; '.join(missed)}. Run it again on an idle machine.")


def _measure(
    arguments: Namespace, seat: Rendezvous, mesh: DeviceMesh
) -> Iterator[Speed | Memory | Growth | Divergence | Cost]:
    # The model goes first, because a process's peak memory includes all that it did before.
    if "model" in arguments.only:
        yield from measure_model(arguments, mesh)
    if "saving" in arguments.only:
        yield from measure_saving(arguments)
    if "exchange" in arguments.only:
        yield from measure_exchange(arguments, mesh)
    if "rebalance" in arguments.only:
        yield from measure_rebalance(arguments, seat.world_size)
    if "network" in arguments.only and seat.rank == 0:
        yield from measure_network(arguments)
    if "served" in arguments.only and seat.rank == 0:
        yield from measure_served()
    if "layer" in arguments.only and seat.rank == 0:
        yield from measure_layer(arguments)
    if "wide" in arguments.only and seat.rank == 0:
        yield from measure_wide_layers(arguments)
    if "scaling" in arguments.only and seat.rank == 0:
        yield from measure_scaling()
    if "backward" in arguments.only and seat.rank == 0:
        yield from measure_backward(arguments)
    if "jax" in arguments.only and seat.rank == 0:
        from fluidic_cli._bench._jax import measure_jax

        yield from measure_jax(arguments)
    if "unequal" in arguments.only and seat.rank == 0:
        from fluidic_cli._bench._unequal import measure_unequal

        yield from measure_unequal(arguments)
    if "restarts" in arguments.only and seat.rank == 0:
        from fluidic_cli._bench._restarts import measure_restarts

        yield from measure_restarts()
    yield from measure_quantized(arguments, seat)
    usual = arguments.only is arguments.usual_parts
    if "cuda" in arguments.only or (usual and torch.cuda.is_available() and importlib.util.find_spec("cupy")):
        dist.barrier()
        yield from measure_cuda(arguments, seat)
    dist.barrier()
