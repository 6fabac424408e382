"""Seeded trials: a tiny model on three ranks with two replicas, and one fault at any moment.

`python trials.py 200` runs that many.
"""

import os
import random
import signal
import sys
import threading
import time
from collections import Counter
from dataclasses import dataclass

import psutil
import torch

import fluidic_expert_fabric as fef
from fluidic_expert_fabric import fabric_of
from jobs import on_ranks
from one_process import batch_of, weights_of
from tiny_models import prompt_of, tiny_model

STEPS, PEER_TIMEOUT = 5, 2


@dataclass(frozen=True)
class Trial:
    work: str
    transport: str
    fault: str
    victim: int
    step: int
    moment: float  # as a share of a step's time

    @classmethod
    def of(cls, seed):
        draw = random.Random(seed)
        fault = ("kill", "pause", "kill", "cut", "kill", "cut both ways")[seed // 4 % 6]
        kinds = ("serving", "training")[seed % 2], ("shm", "tcp")[seed // 2 % 2], fault
        return cls(*kinds, draw.randrange(3), draw.randrange(1, STEPS - 1), draw.random())


def new_model():
    return tiny_model(num_hidden_layers=2, initializer_range=0.1)


def strike(trial, fabric, delay):
    rank, other = fabric.rank, (trial.victim + 1) % 3
    if trial.fault.startswith("cut"):
        if rank == trial.victim or (rank == other and trial.fault == "cut both ways"):
            threading.Timer(delay, fabric.exchange.grid.native.cut, [trial.victim + other - rank]).start()
    # Another process, which needs no GIL and so can hit any instruction.
    elif rank == trial.victim and (parent := psutil.Process()) and os.fork() == 0:
        try:
            os.closerange(3, 4096)
            time.sleep(delay)
            parent.send_signal(signal.SIGKILL if trial.fault == "kill" else signal.SIGSTOP)
            if trial.fault == "pause":
                time.sleep(1.5 * PEER_TIMEOUT)
                parent.resume()
        finally:
            os._exit(0)


def generate(model, rank, step):
    output = model.generate(
        prompt_of(rank + step),
        max_new_tokens=2 + rank,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return torch.stack(output.logits)


def train_step(model, optimizer, rank, step):
    """The ranks whose batches this step applied."""
    optimizer.zero_grad()
    try:
        model(**batch_of(rank, step)).loss.backward()
        fef.sync_gradients(model)
        fef.clip_grad_norm_(model, 1.0)
    except fef.RankLost as error:
        if error.fatal:
            raise
        return ()
    optimizer.step()
    return fabric_of(model).members


def optimizer_for(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def train_one_process(history):
    whole = new_model().train()
    optimizer = optimizer_for(whole)
    for step, ranks in enumerate(history):
        if ranks:
            optimizer.zero_grad()
            (sum(whole(**batch_of(rank, step)).loss for rank in ranks) / len(ranks)).backward()
            torch.nn.utils.clip_grad_norm_(whole.parameters(), 1.0)
            optimizer.step()
    return whole


def run_rank(rank, trial):
    options = {"replicas": 2, "transport": trial.transport, "peer_timeout": PEER_TIMEOUT, "step_timeout": 60}
    model = fef.shard(new_model().train(trial.work == "training"), **options)
    fabric, optimizer, results, seconds = fabric_of(model), optimizer_for(model), [], 0
    try:
        for step in range(STEPS):
            if step == trial.step:
                strike(trial, fabric, trial.moment * seconds)
            start = time.monotonic()
            results.append(train_step(model, optimizer, rank, step) if model.training else generate(model, rank, step))
            seconds = time.monotonic() - start
    except fef.RankLost as error:
        fef.close(model, error)
    else:
        fef.close(model)
    return results, weights_of(model), fabric.local_experts, fef.stats(model).lost_ranks


def check(seed):
    """Returns what became of the job."""
    trial = Trial.of(seed)
    outcomes = on_ranks(3, run_rank, trial, doomed=[trial.victim] * (trial.fault == "kill"), timeout=120)
    outcomes = {rank: outcome for rank, outcome in enumerate(outcomes) if outcome}
    for rank, (results, weights, experts, _) in outcomes.items():
        if trial.work == "serving":
            expected = [generate(new_model(), rank, step) for step in range(len(results))]
        else:
            results, whole = weights, weights_of(train_one_process(results))
            expected = {name: weight[experts] if ".experts." in name else weight for name, weight in whole.items()}
        torch.testing.assert_close(results, expected, rtol=1e-5, atol=1e-5, msg=lambda text: f"{trial}: {text}")
    finished = {rank: results for rank, (results, *_) in outcomes.items() if len(results) == STEPS}
    if trial.work == "training":
        assert len(set(map(tuple, finished.values()))) <= 1, f"two histories in {trial}"
    if trial.fault != "cut both ways":
        assert {0, 1, 2} - {trial.victim} <= finished.keys(), trial
    if not any(lost for *_, lost in outcomes.values()):
        return "ended before the fault"
    return f"{len(finished)} finished"


if __name__ == "__main__":
    from trials import check  # the ranks find a function by its module's name

    torch.set_num_threads(1)
    counts = Counter()
    for seed in range(*map(int, sys.argv[1:])):
        print(seed, Trial.of(seed), file=sys.stderr)
        counts[Trial.of(seed).fault, check(seed)] += 1
    print(*(f"{fault}, {end}: {count}" for (fault, end), count in sorted(counts.items())), sep="\n")
