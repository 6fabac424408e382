"""`fluidic plan`: from a config alone, whether a model fits on some hosts, and where its experts would go."""

import json
from argparse import Namespace
from typing import Any

import numpy as np

from fluidic_cli._arguments import model_options
from fluidic_cli._runs import runs_in
from fluidic_cli._timing import table
from fluidic_expert_fabric.tooling import ModelSizes, model_sizes
from fng import Rendezvous, require
from pim_hbm_bypass import Placement, hbm

_GIB = 2**30
# A weight, its gradient and AdamW's two moments, which torch keeps in the weight's dtype.
_TRAINING_FACTOR = 4
_LISTED_RANKS = 16
# Each rank has a count and an owner for each expert.
_MOST_PAIRS = 2**21
# NumPy draws from fewer than 10^9 items at once, and there may be 65,536 experts.
_TOKENS_PER_DRAW = 2**13


def run(arguments: Namespace, seat: Rendezvous) -> None:
    if seat.rank:
        return
    if arguments.plot:
        require("matplotlib", needed_by="--plot")
    # Packed weights train only once they are expanded.
    options: dict[str, Any] = model_options(arguments) | ({"quantize": False} if arguments.train else {})
    report = make_report(arguments, model_sizes(arguments.model, arguments.dtype, context=arguments.context, **options))
    print(json.dumps(report) if arguments.json else describe(report))
    if arguments.plot:
        from fluidic_cli._plan_plot import draw

        draw(report, arguments.plot)


def make_report(arguments: Namespace, sizes: ModelSizes) -> dict[str, Any]:
    each, replicas, experts = arguments.ranks_per_host, arguments.replicas, sizes.num_experts
    ranks, factor = arguments.hosts * each, _TRAINING_FACTOR if arguments.train else 1
    if ranks * experts > _MOST_PAIRS:
        raise ValueError(
            f"--hosts and --ranks-per-host give {ranks} ranks, and a plan takes at most {_MOST_PAIRS} ranks times "
            f"experts. For {experts} experts, plan for at most {_MOST_PAIRS // experts} ranks."
        )
    placement = Placement.even(experts, ranks, replicas, [rank // each for rank in range(ranks)])
    limit, dense, bank = arguments.memory // each, factor * sizes.dense_bytes, factor * sizes.bank_bytes
    fixed = dense + sizes.cache_bytes
    needed, max_banks = [fixed + bank * len(held) for held in placement.experts], max(0, (limit - fixed) // bank)
    spread = min(len({placement.hosts[rank] for rank in placement.holders(expert)}) for expert in range(experts))
    device = hbm.Device(getattr(hbm, arguments.hbm), arguments.stacks)
    # A model that is far too large still gets its answer about memory.
    batches = sorted(set(arguments.tokens)) if _holds_a_layer(device, sizes, placement) else []
    return {
        "model": arguments.model,
        "dtype": sizes.dtype,
        "formats": {"experts": sizes.expert_formats, "dense": sizes.dense_formats},
        "layers": sizes.layers,
        "num_experts": experts,
        "top_k": sizes.top_k,
        "replicas": replicas,
        "train": arguments.train,
        "context": arguments.context,
        "hosts": placement.hosts,
        "experts": placement.experts,
        "memory": {
            "fits": max(needed) <= limit,
            "fewest_hosts": -(-experts * replicas // (min(max_banks, experts) * each)) if max_banks else None,
            "limit_per_rank": limit,
            "dense": dense,
            "kv_cache": sizes.cache_bytes,
            "per_expert": bank,
            "per_rank": needed,
        },
        "a_copy_is_left": {
            "after_any_ranks": replicas - 1,
            "after_any_hosts": spread - 1,
            "not_after_ranks": placement.holders(0),
            "experts_lost_then": placement.lost_with(placement.holders(0)),
        },
        "simulated": {
            "memory": arguments.hbm,
            "stacks": arguments.stacks,
            "flops": hbm.Device.flops,
            "layer": [_simulate(device, sizes, placement, tokens) for tokens in batches],
        },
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


def describe(report: dict[str, Any]) -> str:
    title = "{model}: {layers} layers of {num_experts} experts, top-{top_k}, {dtype}".format(**report)
    for kind, weights in ("experts", "Experts"), ("dense", "Dense matrices"):
        if formats := report["formats"][kind]:
            title += f"\n{weights} stay packed as {', '.join(formats)}."
    parts = title, _memory_text(report), _placement_text(report), _loss_text(report), _simulated_text(report)
    return "\n\n".join(parts)


def _memory_text(report: dict[str, Any]) -> str:
    memory = report["memory"]
    counted = "weights, gradients and AdamW's state" if report["train"] else "weights"
    if memory["fewest_hosts"] is None:
        least = _size(memory["dense"] + memory["kv_cache"] + memory["per_expert"])
        advice = f"No number of hosts is enough: a rank with one expert needs {least}."
    else:
        advice = f"The fewest such hosts that hold it: {memory['fewest_hosts']}."
    if report["context"]:
        rest = (
            f"\nEach rank also has {_size(memory['kv_cache'])} of KV cache for {report['context']} tokens. "
            "Leave room for activations."
        )
    else:
        rest = " Leave room for activations and the KV cache, which --context counts."
    return (
        f"It {'fits' if memory['fits'] else 'does not fit'}: the fullest rank needs {_size(max(memory['per_rank']))} "
        f"of {_size(memory['limit_per_rank'])}. {advice}\n"
        f"That is {counted}: {_size(memory['dense'])} on every rank, and {_size(memory['per_expert'])} an expert."
        f"{rest}"
    )


def _placement_text(report: dict[str, Any]) -> str:
    ranks = list(zip(report["hosts"], report["memory"]["per_rank"], report["experts"], strict=True))
    rows = [[str(rank), str(host), _size(size), _runs(held)] for rank, (host, size, held) in enumerate(ranks)]
    text = table([["rank", "host", "memory", "experts"], *rows[:_LISTED_RANKS]])
    return text + f"\nand {len(rows) - _LISTED_RANKS} more, which --json lists" * (len(rows) > _LISTED_RANKS)


def _loss_text(report: dict[str, Any]) -> str:
    left = report["a_copy_is_left"]
    ranks, hosts = left["after_any_ranks"], left["after_any_hosts"]
    if ranks:
        on_hosts = f"or any {hosts} of the hosts" if hosts else "but not the host"
        first = f"A copy of every expert is left after losing any {ranks} of the ranks, {on_hosts}."
    else:
        first = "Each expert has one copy."
    fatal, lost = left["not_after_ranks"], left["experts_lost_then"]
    return (
        f"{first}\nLosing rank{'s' * (len(fatal) > 1)} {_runs(fatal)} "
        f"leaves no copy of expert{'s' * (len(lost) > 1)} {_runs(lost)}.\n"
        "Serving then reads them from the checkpoint. Training needs a copy of each, and a majority of the ranks."
    )


def _simulated_text(report: dict[str, Any]) -> str:
    simulated = report["simulated"]
    if not simulated["layer"]:
        return (
            f"No time is simulated: a rank's experts of one layer do not fit into {simulated['stacks']} x "
            f"{simulated['memory']}. Raise --stacks or --hosts."
        )
    rows = [
        [
            str(row["tokens_per_rank"]),
            f"{row['seconds'] * 1e6:.1f} us",
            f"{row['pim_seconds'] * 1e6:.1f} us",
            str(row["most_activations_per_bank"]),
        ]
        for row in simulated["layer"]
    ]
    unpacked = f" The weights count as {report['dtype']} here." * bool(report["formats"]["experts"])
    return (
        "Simulated, not measured: one layer's experts, forward, with random routing and without the exchange.\n"
        f"Each rank has {simulated['stacks']} x {simulated['memory']} and {simulated['flops'] / 1e12:g} TFLOP/s."
        f"{unpacked}\n"
    ) + table([["tokens a rank", "time", "with PIM", "activations of the busiest bank"], *rows])


def _size(count: int) -> str:
    unit, name = next((each for each in ((_GIB, "GiB"), (2**20, "MiB")) if count >= each[0]), (2**10, "KiB"))
    return f"{count / unit:.1f} {name}"


def _runs(numbers: tuple[int, ...]) -> str:
    """0, 1, 2, 5 as "0-2, 5"."""
    return ", ".join(f"{first}-{last}" if last > first else str(first) for first, last in runs_in(numbers)) or "none"
