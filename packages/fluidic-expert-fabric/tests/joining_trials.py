"""Seeded trials of a service under load: a rank is lost, something goes wrong as it comes back, and it comes back.

`python joining_trials.py 1000` runs that many, 24 to a job. A second number is the first job's.
"""

import random
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch

from services import Service, save_model, until

FAULTS = "none", "other weights", "other settings", "wrong secret", "live slot", "killed joining", "predecessor wakes"
FAULTS += ("second loss",)
_SETTINGS = {"dtype": torch.bfloat16}, {"heap_bytes": 2**20}, {"transport": "auto"}, {"replicas": 3}
_TRIALS_PER_JOB = 24


def run_trial(service, fault, draw, other_weights, joining_seconds):
    """Returns how long the newcomer took."""
    # A rank with files must be left, or a newcomer could get no experts.
    victim = draw.randrange(fault == "second loss" or (service.fronts == 1 and bool(service.own)), service.size)
    if fault == "live slot":
        assert "is alive" in (error := service.spawn(victim).ending()), error
    predecessor = service.ranks[victim]
    time.sleep(draw.random() * 0.05)
    predecessor.signal(signal.SIGSTOP) if fault == "predecessor wakes" else service.kill(victim)
    if fault == "other weights":
        assert "same checkpoint" in (error := service.spawn(victim, name=other_weights).ending()), error
    elif fault == "other settings":
        error = service.spawn(victim, **draw.choice(_SETTINGS)).ending()
        assert "differ in" in error or "replicas" in error, error
    elif fault == "wrong secret":
        assert "secret" in (error := service.spawn(victim, {"FNG_SECRET": "wrong"}).ending()), error
    elif fault == "killed joining":
        doomed = service.spawn(victim)
        time.sleep(draw.random() * joining_seconds)
        doomed.kill()
    start = time.monotonic()
    service.start(victim)
    if fault == "predecessor wakes":
        # While its successor joins, or afterwards.
        until(
            lambda: (
                victim in (service.ranks[victim - 1].status()["lost"]) or service.ranks[victim].status()["lost"] == []
            )
        )
        time.sleep(draw.random() * 2 * joining_seconds)
        predecessor.signal(signal.SIGCONT)
        assert "count this rank as lost" in (error := predecessor.ending()), error
    elif fault == "second loss":
        # The other worker, or with only one the newcomer, during any of the changes that follow.
        time.sleep(draw.random() * 1.5 * joining_seconds)
        service.kill(second := 3 - victim if service.size == 3 else victim)
        service.start(second)
    until(lambda: service.ranks[victim].status()["lost"] == [], "the newcomer")
    seconds = time.monotonic() - start
    assert not any(each["waits"] for each in service.settle(answers=1).values())
    return seconds if fault == "none" else joining_seconds


def check_job(number, trials=_TRIALS_PER_JOB):
    """Returns the faults that it has withstood."""
    draw, size = random.Random(number), 3 - number % 2
    keywords = {
        "transport": draw.choice(["shm", "tcp"]),
        "replicas": draw.choice([1, 2]),
        "fronts": draw.choice([1, 2]),
    }
    with tempfile.TemporaryDirectory() as folder:
        same, other = (save_model(Path(folder, str(seed)), seed) for seed in (0, 1))
        bare = {rank: {"name": "/no/such/folder"} for rank in range(keywords["fronts"], size) if draw.random() < 0.5}
        # A paused rank 0 would keep its port.
        with Service(same, size, own=bare, peer_timeout=2, **keywords) as service:
            faults, seconds = ["none", *draw.sample(FAULTS[1:], len(FAULTS) - 1)] * trials, 0
            for fault in faults[:trials]:
                print(f"job {number}, {size} ranks, {keywords}: {fault}", file=sys.stderr)
                seconds = run_trial(service, fault, draw, other, seconds)
            service.end()
    return faults[:trials]


if __name__ == "__main__":
    torch.set_num_threads(1)
    wanted, job, counts = int(sys.argv[1]), int((sys.argv[2:] or [0])[0]), Counter()
    while counts.total() < wanted:
        counts.update(check_job(job, min(_TRIALS_PER_JOB, wanted - counts.total())))
        job += 1
    print(*(f"{fault}: {count}" for fault, count in sorted(counts.items())), sep="\n")
