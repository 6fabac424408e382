"""Decoding and prefill through `generate`, beside llama.cpp on the same GGUF files and cores."""

import itertools
import math
import secrets
import socket
import sys
import time
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch

import fluidic_expert_fabric as fef
from fluidic_cli._bench import _llama_cpp
from fluidic_cli._bench._accuracy import prose
from fluidic_cli._bench._limits import read_rate
from fluidic_cli._bench._machine import cores
from fluidic_cli._bench._results import Speed
from fluidic_cli._bench._worker import Worker
from fluidic_cli._timing import seconds_of
from fng.local import free_port, job_variables, store_file

FORMATS = "bf16", "q8_0", "q4_0", "q4_k_m"
_PEER, _SERVER_START_SECONDS = "llama.cpp", 60


class Work(NamedTuple):
    """With `steps` it is decoding that many tokens after the context, and without it is the context's prefill."""

    name: str
    sequences: int
    context: int
    steps: int
    pairs: int
    target: float
    packed_target: float


# A prefill comes before the decoding that can use its cache.
WORKS = (
    Work("decoding, 128 of context", 1, 128, 32, 9, 1.05, 1.05),
    Work("decoding 8 sequences", 8, 128, 16, 5, 1.25, 1.25),
    Work("prefill of 512", 1, 512, 0, 5, 1.5, 1.25),
    Work("prefill of 2048", 1, 2048, 0, 3, 1.5, 1.25),
    Work("decoding, 2048 of context", 1, 2048, 32, 5, 1.05, 1.05),
)
ON_TWO_RANKS = Work("decoding on 2 ranks", 1, 128, 32, 5, 1.5, 1.5)


def measure_decode(arguments: Namespace) -> Iterator[Speed]:
    if not _llama_cpp.can_run("decode", source := arguments.source_gguf):
        return
    text = prose(source)
    for format in (each for each in FORMATS if each in (arguments.formats or FORMATS)):
        path, name = (
            (source, format)
            if format == "bf16"
            else (_llama_cpp.quantized_file(source, format.upper()), format.upper())
        )
        with Worker("our model", cores()) as ours, Worker(_PEER, cores()) as peer:
            ours.make(Ours, path)
            peer.make(Peer, path)
            for work in WORKS:
                if work.context in (arguments.tokens or [work.context]):
                    yield _measure(work, name, text, ours, peer, _PEER)
        if ON_TWO_RANKS.context in (arguments.tokens or [ON_TWO_RANKS.context]):
            yield from _measure_on_two_ranks(path, name, text)


def _measure_on_two_ranks(path: str, format: str, text: list[int]) -> Iterator[Speed]:
    with ExitStack() as stack:
        peer = stack.enter_context(Worker(_PEER, 1))
        peer.start(_llama_cpp.has_rpc)
        if not peer.result():
            print(f"left out 2 ranks, since llama.cpp has no RPC back end: {_llama_cpp.INSTALL}", file=sys.stderr)
            return
        job = stack.enter_context(store_file(port := free_port())) | {"FNG_SECRET": secrets.token_hex(32)}
        ranks = [stack.enter_context(Worker(f"rank {rank}", 1, job | job_variables(rank, 2, port))) for rank in (0, 1)]
        ranks[1].start(_serve_experts, path)
        ranks[0].make(Ours, path)
        peer.make(Peer, path, [_start_server(stack) for _ in ranks])
        yield _measure(ON_TWO_RANKS, format, text, ranks[0], peer, f"{_PEER} RPC")


def _start_server(stack: ExitStack) -> str:
    """It checks nobody's identity, so it listens only on loopback, and only while it is timed."""
    port, deadline = free_port(), time.monotonic() + _SERVER_START_SECONDS
    stack.enter_context(Worker(f"{_PEER}'s server", 1)).start(_llama_cpp.serve_rpc, f"127.0.0.1:{port}")
    while time.monotonic() < deadline:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return f"127.0.0.1:{port}"
        time.sleep(0.1)
    raise fef.FabricError(f"llama.cpp's RPC server did not start. Install it again: {_llama_cpp.INSTALL}")


def _measure(work: Work, format: str, text: list[int], ours: Worker, peer: Worker, name: str) -> Speed:
    tokens = itertools.cycle(text)
    prompts = [list(itertools.islice(tokens, work.context)) for _ in range(work.sequences)]
    for side in ours, peer:
        side.call("prepare", prompts, work.steps)
    # They take turns at going first. Decoding's first pair only warms them, as that has done for prefill.
    pairs = []
    for turn in range(work.pairs + bool(work.steps)):
        seconds = {side: side.call("seconds") for side in ((ours, peer) if turn % 2 else (peer, ours))}
        pairs.append((seconds[ours], seconds[peer]))
    limit = ours.call("bytes_read") / read_rate()
    target = work.target if format == "bf16" else work.packed_target
    return Speed.of_pairs(f"{format} {work.name}", name, pairs[-work.pairs :], target, limit)


class Side:
    """A model in its worker. Both sides choose the most likely token."""

    _prompts: list[list[int]] = []  # noqa: RUF012  (it is replaced, and never changed)
    _steps = 0

    def prepare(self, prompts: list[list[int]], steps: int) -> None:
        has_context, self._prompts, self._steps = prompts == self._prompts, prompts, steps
        if not has_context:
            self.make_room(len(prompts[0]) + max(work.steps for work in WORKS), len(prompts))
            if steps:
                self.prefill()

    def seconds(self) -> float:
        """Of one token for each sequence, or of the whole prefill."""
        if not self._steps:
            return seconds_of(self.prefill)
        self.rewind()
        return seconds_of(self.decode) / self._steps

    def make_room(self, tokens: int, sequences: int) -> None:
        pass

    def prefill(self) -> None:
        raise NotImplementedError

    def rewind(self) -> None:
        """Back to where the prefill has ended."""
        raise NotImplementedError

    def decode(self) -> None:
        raise NotImplementedError


class Ours(Side):
    def __init__(self, path: str) -> None:
        self._model = fef.from_pretrained(path, dtype=torch.bfloat16, device="cpu")
        if reason := fef.stats(self._model).why_not_native:
            raise ValueError(f"This part times the native step, which {path} cannot take, because {reason}.")

    def prefill(self) -> None:
        output = self._generate(torch.tensor(self._prompts), 1, return_dict_in_generate=True)
        self._ids, self._cache = output.sequences, output.cache

    def rewind(self) -> None:
        self._cache.crop(len(self._prompts[0]) - self._cache.get_seq_length())

    def decode(self) -> None:
        self._generate(self._ids, self._steps, cache=self._cache)

    def bytes_read(self) -> float:
        """The least for one step, if its tokens chose experts at random. This rank's share stands for all ranks'."""
        model, stats = self._model, fef.stats(self._model)
        fabric, table = fef.fabric_of(model), model.get_input_embeddings().weight
        dense = stats.dense_bytes - table.nbytes * (table is not model.get_output_embeddings().weight)
        context, sequences = len(self._prompts[0]), len(self._prompts)
        chosen = 1 - (1 - fabric.top_k / fabric.num_experts) ** (sequences if self._steps else sequences * context)
        shapes = self._cache.sequences.pool.shapes.values()
        cache = sum(each.heads * (each.key_width + each.value_width) * each.dtype.itemsize for each in shapes)
        experts = stats.expert_bytes * fabric.num_experts / len(fabric.local_experts)
        return float(dense + chosen * experts + sequences * context * cache)

    def _generate(self, ids: torch.Tensor, tokens: int, **more: Any) -> Any:
        settings = {"max_new_tokens": tokens, "do_sample": False, "eos_token_id": None}
        return self._model.generate(ids, attention_mask=torch.ones_like(ids), **settings, **more)


class Peer(Side):
    def __init__(self, path: str, endpoints: Sequence[str] = ()) -> None:
        self._model = _llama_cpp.LlamaModel(path, 256, endpoints)

    def make_room(self, tokens: int, sequences: int) -> None:
        self._model.make_context(math.ceil(tokens / 256) * 256, sequences)

    def prefill(self) -> None:
        self._model.forget()
        self._first = self._next(self._prompts)

    def rewind(self) -> None:
        self._model.forget(len(self._prompts[0]))

    def decode(self) -> None:
        rows = self._first
        for _ in range(self._steps):
            rows = self._next(rows)

    def _next(self, rows: list[list[int]]) -> list[list[int]]:
        *_, logits = self._model.feed_all(rows, False)
        return list(logits.argmax(1)[:, None].tolist())


def _serve_experts(path: str) -> None:
    model = fef.from_pretrained(path, dtype=torch.bfloat16, device="cpu")
    while fef.serve(model):
        pass
