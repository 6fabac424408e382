"""Ranks that differ: the memory of one that has only experts, and shares that follow speed."""

import os
import random
import subprocess
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack

from fluidic_cli._arguments import model_options
from fluidic_cli._bench import _http
from fluidic_cli._bench._accuracy import prose
from fluidic_cli._bench._packed_memory import measure_peaks
from fluidic_cli._bench._results import Memory, Speed
from fluidic_expert_fabric.tooling import model_sizes
from fng.local import free_port

_SEQUENCES, _PROMPT, _ANSWER, _PAIRS = 8, 8, 48, 5
# It takes half of every half millisecond. An ordinary busy process would take less from a rank that also waits,
# because the scheduler makes up for a process's sleep.
_THIEF = """
import os, time
os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
for _ in range({rounds}):
    start = time.perf_counter()
    time.sleep(0.00025)
    end = 2 * time.perf_counter() - start
    while time.perf_counter() < end:
        pass
"""


def measure_unequal(arguments: Namespace) -> Iterator[Memory | Speed]:
    name, keywords = arguments.model, model_options(arguments)
    if any(value is not None for value in keywords.values()):
        raise ValueError(
            "The part `unequal` takes a model as it is. Pass a folder or a .gguf file, with no other flags."
        )
    model_class = model_sizes(name, "bfloat16").model_class
    for label, own_name in ("files", name), ("no files", "/no/files"):
        yield measure_peaks(f"only experts and {label}", name, keywords, model_class, own_name)[1]
    if len(cpus := sorted(os.sched_getaffinity(0))) < 2:
        print("left out the unequal speeds, which need two cores", file=sys.stderr)
    elif subprocess.run([sys.executable, "-c", _THIEF.format(rounds=0)], capture_output=True).returncode:
        print("left out the unequal speeds, which need root or `ulimit -r 1` to slow a core", file=sys.stderr)
    else:
        yield _race(name, cpus[0], cpus[-1])


def _race(name: str, fast: int, slow: int) -> Speed:
    text, chance, pairs = prose(name), random.Random(0), []
    thief = _THIEF.format(rounds=sys.maxsize)
    with ExitStack() as stack:
        stack.enter_context(_http.started("taskset", "-c", slow, sys.executable, "-c", thief, threads=1))
        servers = []
        for shares in "speed", "even":
            job: list[object] = [*_http.SERVE, name, "--dtype", "bfloat16", "--shares", shares, "--cache-tokens", 4096]
            job += "--ranks", 2, "--master", f"127.0.0.1:{free_port()}"
            stack.enter_context(_http.started("taskset", "-c", slow, *job, "--rank", 1, threads=1))
            servers.append(stack.enter_context(_http.running("taskset", "-c", fast, *job, "--rank", 0, threads=1)))
        for turn in range(_PAIRS + 1):
            starts = chance.sample(range(len(text) - _PROMPT), _SEQUENCES)
            prompts = [text[start : start + _PROMPT] for start in starts]
            seconds = {side: _http.all_at_once(servers[side], prompts, _ANSWER) for side in (turn % 2, 1 - turn % 2)}
            pairs.append((seconds[0] / _ANSWER, seconds[1] / _ANSWER))
        held = " and ".join(str(len(each["experts"])) for each in servers[0].get("/status")["ranks"])
    return Speed.of_pairs(
        f"{_SEQUENCES} sequences beside a rank at half speed, with {held} experts", "even shares", pairs[1:], 1.2
    )
