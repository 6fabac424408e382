"""`fluidic drill --fault restart`: a rank of a service is killed and comes back, while another goes on generating."""

import itertools
import json
import logging
import signal
import tempfile
import time
from argparse import Namespace
from contextlib import ExitStack
from typing import Any

import torch
import transformers

import fluidic_expert_fabric as fef
from fluidic_cli._arguments import job_options, memory_options, model_options, restarted_ranks
from fluidic_cli._demo import tiny_mixtral
from fluidic_cli._timing import duration
from fng import Rendezvous
from fng.local import report_ready

_TOPIC = "drill"
# The parent must have heard that all ranks are ready.
_SETTLE_SECONDS = 0.2


class _Clock:
    """A streamer for `generate`."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, value: Any) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        """The next answer follows at once."""


def drill_restart(arguments: Namespace, seat: Rendezvous) -> None:
    if seat.world_size < 2 or (arguments.victim or 0) >= seat.world_size:
        raise ValueError(f"Use at least 2 ranks, and a --victim among them. The job has {seat.world_size}.")
    (victim,) = restarted_ranks(arguments, seat.world_size)
    is_caller = seat.rank == (victim + 1) % seat.world_size
    with ExitStack() as cleanup:
        model = _load(arguments, cleanup, is_caller)
        fabric = fef.fabric_of(model)
        fabric.exchange.responders[_TOPIC] = lambda *_: signal.raise_signal(signal.SIGKILL)
        report_ready()
        while not is_caller and fef.serve(model):
            pass
        if is_caller:
            with fef.service(model):
                result = _observe(model, victim, arguments)
        fef.close(model)
    if is_caller:
        print(json.dumps(result, indent=2) if arguments.json else _text(result))
        if not result["same_tokens"]:
            raise fef.FabricError(
                "The tokens differ from the undisturbed run's. Try another --seed to rule out a tie between two "
                "tokens, and then report it."
            )


def _load(arguments: Namespace, cleanup: ExitStack, is_caller: bool) -> Any:
    """Only the rank that generates has files of the tiny model, so the newcomer gets its experts over the fabric."""
    for name in "fng", "fluidic_expert_fabric":
        logging.getLogger(name).setLevel(logging.ERROR)  # the report says it
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    name = arguments.model or "/no/checkpoint"
    if arguments.model is None and is_caller:
        tiny_mixtral(8).save_pretrained(name := cleanup.enter_context(tempfile.TemporaryDirectory()))
    options = model_options(arguments) | job_options(arguments) | memory_options(arguments)
    return fef.from_pretrained(name, dtype=torch.float32, device="cpu", dense=is_caller, rejoin=True, **options)


def _observe(model: Any, victim: int, arguments: Namespace) -> dict[str, Any]:
    fabric, clock, vocabulary = fef.fabric_of(model), _Clock(), model.config.get_text_config().vocab_size
    prompt = torch.randint(vocabulary, (1, 8), generator=torch.Generator().manual_seed(arguments.seed))

    def generate() -> list[int]:
        length = {"min_new_tokens": arguments.tokens, "max_new_tokens": arguments.tokens}
        return list(model.generate(prompt, do_sample=False, streamer=clock, **length)[0].tolist())

    expected = generate()
    time.sleep(_SETTLE_SECONDS)
    clock.times, start = [time.perf_counter()], time.perf_counter()
    with fabric.serving():
        fabric.exchange.ask(victim, _TOPIC, b"")
    answers = []
    while victim in fef.stats(model).lost_ranks:
        if time.perf_counter() - start > arguments.step_timeout:
            raise fef.FabricError(f"Rank {victim} has not come back. Under a launcher, have that restart it.")
        answers.append(generate())
    away = time.perf_counter() - start
    answers += generate(), generate()
    pause = max(after - before for before, after in itertools.pairwise(clock.times))
    same = all(each == expected for each in answers)
    return {"rank": victim, "away_seconds": away, "answers": len(answers), "pause_seconds": pause, "same_tokens": same}


def _text(result: dict[str, Any]) -> str:
    return (
        f"Rank {result['rank']} was killed and started again. It was back after {duration(result['away_seconds'])}.\n"
        f"The {result['answers']} answers since the kill had {'the same' if result['same_tokens'] else 'DIFFERENT'} "
        f"tokens, and the longest wait for one was {duration(result['pause_seconds'])}."
    )
