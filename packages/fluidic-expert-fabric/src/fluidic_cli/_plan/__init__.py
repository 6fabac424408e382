"""`fluidic plan`: from a config alone, whether a model fits on some hosts, where its experts go, and how fast it is."""

import json
from argparse import Namespace
from dataclasses import replace
from typing import Any

from fluidic_cli._arguments import hub_options, quantize_options
from fluidic_cli._plan._memory import Host, Job
from fluidic_cli._plan._plot import draw
from fluidic_cli._plan._rate import rate_report, speeds_of
from fluidic_cli._plan._simulated import simulated_report
from fluidic_cli._plan._text import describe
from fluidic_expert_fabric.tooling import ModelSizes, model_sizes
from fng import Rendezvous, require
from pim_hbm_bypass import Placement

# Each rank has a count and an owner for each expert.
_MOST_PAIRS = 2**21


def run(arguments: Namespace, seat: Rendezvous) -> None:
    if seat.rank:
        return
    if arguments.plot:
        require("matplotlib", needed_by="--plot")
    options = hub_options(arguments) | quantize_options(arguments)
    if arguments.train:  # packed weights train only once they are expanded
        options["quantize"] = False
    report = make_report(arguments, model_sizes(arguments.model, arguments.dtype, context=arguments.context, **options))
    print(json.dumps(report) if arguments.json else describe(report, arguments.asks_for_hbm))
    if arguments.plot:
        draw(report, arguments.plot)


def make_report(arguments: Namespace, sizes: ModelSizes) -> dict[str, Any]:
    hosts = tuple(map(Host.of, arguments.memory, arguments.reserve, arguments.expert_memory))
    each, replicas, experts = arguments.ranks_per_host, arguments.replicas, sizes.num_experts
    repacks = arguments.quantize is not None
    job = Job(sizes, hosts, each, arguments.fronts, replicas, arguments.train, arguments.lora or 0, repacks)
    if job.num_ranks * experts > _MOST_PAIRS:
        raise ValueError(
            f"--hosts and --ranks-per-host give {job.num_ranks} ranks, and a plan takes at most {_MOST_PAIRS} ranks "
            f"times experts. For {experts} experts, plan for at most {_MOST_PAIRS // experts} ranks."
        )
    serves = not (job.train or job.lora)
    speeds = speeds_of(arguments, sizes) if serves and not job.missing() else None
    placement = _place(job, speeds.rank if speeds else None)
    spread = min(len({placement.hosts[rank] for rank in placement.holders(expert)}) for expert in range(experts))
    return {
        "model": arguments.model,
        "dtype": sizes.dtype,
        "formats": {"experts": sizes.expert_formats, "dense": sizes.dense_formats},
        "layers": sizes.layers,
        "num_experts": experts,
        "top_k": sizes.top_k,
        "replicas": replicas,
        "fronts": job.fronts,
        "train": job.train,
        "lora": arguments.lora,
        "context": arguments.context,
        "hosts": placement.hosts,
        "experts": placement.experts,
        "memory": _verdict(job) | _memory_report(job, placement),
        "with_one_front": _verdict(replace(job, fronts=1)) if serves and job.fronts is None else None,
        "rate": speeds and rate_report(arguments, sizes, placement, speeds),
        "a_copy_is_left": {
            "after_any_ranks": replicas - 1,
            "after_any_hosts": spread - 1,
            "not_after_ranks": placement.holders(0),
            "experts_lost_then": placement.lost_with(placement.holders(0)),
        },
        "simulated": simulated_report(arguments, sizes, placement),
    }


def _place(job: Job, speeds_by_host: list[float] | None) -> Placement:
    ranks, experts = job.ranks(), job.sizes.num_experts
    hosts = [rank // job.ranks_per_host for rank in range(job.num_ranks)]
    if job.lacking_banks():
        # Each rank is overfilled in proportion to its room, so that the table shows what they would need.
        return Placement.shared(experts, [None] * len(ranks), [rank.room + 1 for rank in ranks], job.replicas, hosts)
    speeds = [speeds_by_host[host] for host in hosts] if speeds_by_host else None
    return Placement.shared(experts, list(map(job.banks_on, ranks)), speeds, job.replicas, hosts)


def _verdict(job: Job) -> dict[str, Any]:
    missing = job.missing()
    return {
        "fits": not missing,
        "needed": job.needed(),
        "missing": missing,
        "fewest_hosts": job.fewest_hosts(),
        "would_fit": job.formats_that_fit() if missing else [],
        "fits_without_caps": not job.without_caps().missing(),
    }


def _memory_report(job: Job, placement: Placement) -> dict[str, Any]:
    ranks = []
    for number, (rank, held) in enumerate(zip(job.ranks(), placement.experts, strict=True)):
        parts = {"dense": rank.dense, "kv_cache": rank.kv_cache, "process": job.process(number, len(held))}
        parts["experts"] = len(held) * job.bank
        limit = max(0, rank.dense + rank.kv_cache + rank.process + (rank.left if rank.left < 0 else rank.room))
        ranks.append(parts | {"total": sum(parts.values()), "limit": limit})
    return {
        "needed": sum(rank["total"] for rank in ranks),
        "hosts": [host._asdict() for host in job.hosts],
        "ranks": ranks,
        "limit_per_rank": min(host.memory for host in job.hosts) // job.ranks_per_host,
        "dense": job.dense,
        "kv_cache": job.sizes.cache_bytes,
        "per_expert": job.bank,
        "per_rank": [rank["total"] - rank["process"] for rank in ranks],
    }
