"""One layer across the ranks when most tokens choose rank 0's experts, with and without a rebalance."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor

import fluidic_expert_fabric as fef
from fluidic_cli._arguments import job_options
from fluidic_cli._bench._layer import EXPERTS, HIDDEN, TOP_K, WIDTH, random_stacks
from fluidic_cli._bench._results import Speed
from fluidic_cli._timing import OURS, race
from pim_moe_core.torch import moe

# Added to the scores of rank 0's experts. On 2 ranks, they then get about 90% of the choices.
_PREFERENCE = 1.6


def measure_rebalance(arguments: Namespace, ranks: int) -> Iterator[Speed]:
    if ranks == 1:
        return
    with ExitStack() as cleanup, torch.no_grad():
        fabrics, layers, stacks = {}, {}, {}
        for name in OURS, "not rebalanced":
            fabric = cleanup.enter_context(fef.Fabric(HIDDEN, EXPERTS, TOP_K, torch.bfloat16, **job_options(arguments)))
            stacks[name] = random_stacks(len(fabric.local_experts), HIDDEN, WIDTH, fabric.dtype)
            for stack in stacks[name]:
                stack.uniform_(-0.05, 0.05)  # so that a wrong move would show
            fabrics[name], layers[name] = fabric, fabric.layer(partial(_compute, stacks[name]))
        favourites = list(fabric.placement.experts[0])
        for tokens in arguments.tokens or (512,):
            routing = partial(_skewed, torch.randn(tokens, HIDDEN, dtype=torch.bfloat16), favourites)
            inputs = routing()
            before = layers[OURS](*inputs)
            fef.rebalance(fabrics[OURS], stacks=stacks[OURS])
            if (layers[OURS](*inputs) - before).norm() > torch.finfo(before.dtype).eps * before.norm():
                raise fef.FabricError("Rebalancing changed the layer's output beyond rounding. Please report this.")
            yield Speed.of(
                f"rebalanced layer, T={tokens}", race(layers, routing, budget=5, together=True, least=5), 1.4
            )


def _compute(stacks: list[Tensor], rows: Tensor, banks: Tensor, weights: Tensor) -> Tensor:
    return moe(rows, banks, weights, *stacks)


def _skewed(x: Tensor, favourites: list[int]) -> tuple[Tensor, ...]:
    scores = torch.randn(len(x), EXPERTS)
    scores[:, favourites] += _PREFERENCE
    scores, expert_ids = scores.topk(TOP_K)
    return x, expert_ids, scores.softmax(-1)
