"""`fluidic drill`: a model generates again and again while its ranks fail, and every answer is checked."""

import logging
import random
import time
from argparse import Namespace
from dataclasses import asdict
from typing import Any

import torch
import transformers

import fluidic_expert_fabric as fef
from fluidic_cli._arguments import job_options, memory_options, model_options, quantize_options, takes_ranks_back
from fluidic_cli._demo import tiny_mixtral
from fluidic_cli._drill._faults import Fault, damage_and_wait, draw_faults, inject
from fluidic_cli._drill._report import report
from fluidic_cli._drill._restart import drill_restart
from fluidic_cli._drill._watch import Watch
from fng import Rendezvous


def run(arguments: Namespace, seat: Rendezvous) -> None:
    if takes_ranks_back(arguments):
        return drill_restart(arguments, seat)
    model = _load(arguments, seat)
    fabric, watch, vocabulary = fef.fabric_of(model), Watch(model), model.config.get_text_config().vocab_size
    prompt = torch.randint(vocabulary, (1, 8), generator=torch.Generator().manual_seed(arguments.seed + seat.rank))

    def generate() -> tuple[list[int], list[float]]:
        watch.start()
        length = {"min_new_tokens": arguments.tokens, "max_new_tokens": arguments.tokens}
        tokens = model.generate(prompt.to(model.device), do_sample=False, **length)
        return tokens[0, prompt.shape[1] :].tolist(), watch.seconds

    generate()  # so that the usual times are warm ones
    start, (expected, usual) = time.monotonic(), generate()
    timeline = []
    for fault in draw_faults(arguments, seat.world_size, watch.layers):
        outcome: dict[str, Any] = {"rank": seat.rank, "began_seconds": time.monotonic() - start}
        if fault.kind == "flip":
            outcome |= damage_and_wait(model, fault, random.Random(arguments.seed))
        elif seat.rank == fault.rank:
            watch.plan(fault.call(watch.layers), lambda kind=fault.kind: inject(kind, fabric, arguments.peer_timeout))
        try:
            tokens, seconds = generate()
        except fef.RankLost as error:
            if seat.rank == fault.rank and error.ranks == (seat.rank,):
                return
            raise
        if fault.kind == "flip":
            outcome["health"] = [each.reason for each in fabric.health.log]
            fef.unseal(model)
        outcome |= {"same_tokens": tokens == expected} | _delays(seconds, usual, fault, watch.layers)
        timeline.append(asdict(fault) | {"survivors": _gather(fabric, outcome)})

    lost = fef.stats(model).lost_ranks
    fef.close(model)
    if seat.rank == fabric.members[0]:
        report(timeline, lost, arguments.json)


def _load(arguments: Namespace, seat: Rendezvous) -> Any:
    if seat.world_size < 3:
        raise ValueError("A drill needs a majority to survive and report. Use at least 3 ranks.")
    if arguments.victim is not None and arguments.victim >= seat.world_size:
        raise ValueError(f"There is no rank {arguments.victim}. Pass a --victim from 0 to {seat.world_size - 1}.")
    for name in "fng", "fluidic_expert_fabric":
        logging.getLogger(name).setLevel(logging.ERROR)  # the timeline says it
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if arguments.model is not None:
        options = model_options(arguments) | job_options(arguments) | memory_options(arguments)
        return fef.from_pretrained(arguments.model, dtype=torch.float32, device="cpu", **options)
    if arguments.replicas == 1:
        raise ValueError("With one replica, the survivors need a checkpoint to read. Pass a MODEL.")
    return fef.shard(tiny_mixtral(8), **quantize_options(arguments), **job_options(arguments))


def _delays(seconds: list[float], usual: list[float], fault: Fault, layers: int) -> dict[str, Any]:
    """The pause is the longest that any one layer was held up, from the fault to the end."""
    delays = {call: seconds[call] - usual[call] for call in range(fault.call(layers), len(usual))}
    token, layer = divmod(worst := max(delays, key=delays.__getitem__), layers)
    return {
        "token": token,
        "layer": layer,
        "pause_seconds": max(delays[worst], 0),
        "added_seconds": sum(delays.values()),
    }


def _gather(fabric: fef.Fabric, outcome: dict[str, Any]) -> list[Any]:
    while True:
        try:
            with fabric.exchange.together("drill") as gather:
                return gather(outcome)
        except fef.RankLost as error:  # the first call in step after a loss
            if error.fatal:
                raise
