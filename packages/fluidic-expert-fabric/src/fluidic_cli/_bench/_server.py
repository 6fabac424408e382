"""`fluidic serve` through HTTP, beside `model.generate` and llama.cpp's server."""

import functools
import itertools
import random
import shutil
import statistics
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

import fluidic_expert_fabric as fef
from fluidic_cli._arguments import model_options
from fluidic_cli._bench import _http, _llama_cpp
from fluidic_cli._bench._accuracy import prose
from fluidic_cli._bench._endurance import measure_endurance
from fluidic_cli._bench._machine import cores
from fluidic_cli._bench._results import Cost, Memory, Speed
from fluidic_cli._bench._worker import Worker
from fluidic_cli._timing import seconds_of

FORMATS = ("q4_k_m",)
_PROMPT, _ANSWER, _CLIENTS, _PAIRS = 64, 128, 8, 5
_CONVERSATION, _LONG_PROMPT, _CONTEXT = 2000, 4000, 4096
_Prompts = list[list[int]]


def measure_server(arguments: Namespace) -> Iterator[Speed | Cost | Memory]:
    source = arguments.source_gguf
    if source and not _llama_cpp.can_run("serve", source):
        return
    path = _llama_cpp.quantized_file(source, "Q4_K_M") if source else arguments.model
    if any(value is not None for value in model_options(arguments).values()):
        raise ValueError("The part `serve` takes a model as it is. Pass a folder or a .gguf file, with no other flags.")
    draw = functools.partial(_passage, prose(path), random.Random(0))
    with _http.ours(path, "--dtype", "bfloat16", "--max-context", _CONTEXT) as server:
        with Worker("our model", cores()) as library:
            library.make(_Library, path)
            for clients, target in (1, 0.9), (_CLIENTS, 0.85):
                yield _race(server, "model.generate", functools.partial(library.call, "seconds"), clients, target, draw)
        if (program := shutil.which("llama-server")) and path.endswith(".gguf"):
            sizes = "-np", _CLIENTS, "-c", _CLIENTS * 512, "-t", cores()
            with _http.running(program, "-m", path, *sizes) as peer:
                for clients, target in (1, 1.0), (_CLIENTS, 1.2):
                    yield _race(
                        server,
                        "llama-server",
                        functools.partial(_http.all_at_once, peer, tokens=_ANSWER),
                        clients,
                        target,
                        draw,
                    )
        else:
            print("left out llama-server, which must be on the path, and needs a GGUF file", file=sys.stderr)
        yield _second_turn(server, draw)
        yield _stall(server, draw)
    yield from measure_endurance()


class _Library:
    def __init__(self, path: str) -> None:
        self._model = fef.from_pretrained(path, dtype=torch.bfloat16, device="cpu")

    def seconds(self, prompts: _Prompts) -> float:
        ids = torch.tensor(prompts)
        settings = {"max_new_tokens": _ANSWER, "do_sample": False, "eos_token_id": None}
        return seconds_of(lambda: self._model.generate(ids, attention_mask=torch.ones_like(ids), **settings))


def _passage(text: list[int], chance: random.Random, tokens: int) -> list[int]:
    """Its start is random, so that no cache has it."""
    start = chance.randrange(len(text))
    return chance.sample(text, 4) + list(itertools.islice(itertools.cycle(text), start, start + tokens - 4))


def _race(
    server: _http.Server, name: str, peer: Callable[[_Prompts], float], clients: int, target: float, draw: Any
) -> Speed:
    sides, pairs = (functools.partial(_http.all_at_once, server, tokens=_ANSWER), peer), []
    for turn in range(_PAIRS + 1):
        prompts = [draw(_PROMPT) for _ in range(clients)]
        seconds = {side: sides[side](prompts) / (clients * _ANSWER) for side in (turn % 2, 1 - turn % 2)}
        pairs.append((seconds[0], seconds[1]))
    return Speed.of_pairs(f"a token for {clients} client{'s' * (clients > 1)}, against {name}", name, pairs[1:], target)


def _second_turn(server: _http.Server, draw: Any) -> Speed:
    def first_token(prompt: list[int]) -> float:
        start = time.perf_counter()
        return min(server.stream(prompt, 1)) - start

    pairs = []
    for _ in range(3):
        first = first_token(conversation := draw(_CONVERSATION))
        pairs.append((first_token(conversation + draw(_PROMPT)), first))
    return Speed.of_pairs(f"the second turn after {_CONVERSATION} tokens", "the first turn", pairs, 5)


def _stall(server: _http.Server, draw: Any) -> Cost:
    stream = server.stream(draw(_PROMPT), _CONTEXT - _PROMPT)
    times = list(itertools.islice(stream, 64))
    usual = statistics.median(after - before for before, after in itertools.pairwise(times))
    with ThreadPoolExecutor(1) as pool:
        long = pool.submit(list, server.stream(draw(_LONG_PROMPT), 1))
        times += itertools.takewhile(lambda _: not long.done(), stream)
        long.result()
    longest = max(after - before for before, after in itertools.pairwise(times))
    return Cost(f"the longest gap in a stream beside a prompt of {_LONG_PROMPT}", longest, target=max(10 * usual, 1))
