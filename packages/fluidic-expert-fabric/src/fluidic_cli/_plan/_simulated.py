"""One layer's time on simulated HBM, with and without PIM."""

from argparse import Namespace
from typing import Any

import numpy as np

from fluidic_expert_fabric.tooling import ModelSizes
from pim_hbm_bypass import Placement, hbm

# NumPy draws from fewer than 10^9 items at once, and there may be 65,536 experts.
_TOKENS_PER_DRAW = 2**13


def simulated_report(arguments: Namespace, sizes: ModelSizes, placement: Placement) -> dict[str, Any]:
    device = hbm.Device(getattr(hbm, arguments.hbm), arguments.stacks)
    # A model that is far too large still gets its answer about memory.
    batches = sorted(set(arguments.tokens)) if _holds_a_layer(device, sizes, placement) else []
    return {
        "memory": arguments.hbm,
        "stacks": arguments.stacks,
        "flops": hbm.Device.flops,
        "layer": [_simulate(device, sizes, placement, tokens) for tokens in batches],
    }


def _holds_a_layer(device: hbm.Device, sizes: ModelSizes, placement: Placement) -> bool:
    memory = device.memory
    rows = -(-sizes.shape.weights * sizes.shape.itemsize // memory.row_bytes)
    return max(map(len, placement.experts)) * rows <= device.channels * memory.banks * memory.rows


def _simulate(device: hbm.Device, sizes: ModelSizes, placement: Placement, tokens: int) -> dict[str, Any]:
    """A config does not say how tokens are routed, so they choose at random."""
    rng, counts = np.random.default_rng(0), np.zeros((placement.num_ranks, sizes.num_experts), np.int64)
    for start in range(0, tokens, _TOKENS_PER_DRAW):
        # Among all pairs of a token and an expert, which takes no longer for more tokens.
        drawn = min(tokens - start, _TOKENS_PER_DRAW)
        counts += rng.multivariate_hypergeometric([drawn] * sizes.num_experts, drawn * sizes.top_k, len(counts))
    layer = hbm.simulate(placement, counts.tolist(), sizes.shape, device)
    return {
        "tokens_per_rank": tokens,
        "seconds": layer.seconds,
        "pim_seconds": layer.pim_seconds,
        "most_activations_per_bank": max(max(map(max, rank.activations)) for rank in layer.ranks),
    }
