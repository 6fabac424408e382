"""Many requests to a tiny model, some of them bad. None may get a 500, and the server's memory must stay flat."""

import json
import random
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import psutil
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from fluidic_cli._bench import _http
from fluidic_cli._bench._results import Cost, Memory
from fluidic_cli._demo import tiny_mixtral
from fng import FabricError

_CLIENTS, _WARMING_SHARE, _MOST_GROWTH = 64, 5, 1.02
_TEMPLATE = "{% for each in messages %}<{{ each.role }}>{{ each.content }}{% endfor %}<assistant>"


def measure_endurance(requests: int = 20_000) -> Iterator[Cost | Memory]:
    with tempfile.TemporaryDirectory() as folder:
        save_tiny_model(folder)
        with (
            _http.ours(folder, "--ranks", 2, "--cache-tokens", 4096) as server,
            ThreadPoolExecutor(_CLIENTS) as pool,
        ):
            start, sizes, warming = time.perf_counter(), [], requests // _WARMING_SHARE
            for numbers in range(warming), range(warming, requests):
                list(pool.map(lambda number: _ask(server, number), numbers))
                _await_rest(server)
                sizes.append(sum(each.memory_info().rss for each in psutil.Process(server.pid).children()))
            yield Cost(f"{requests} requests from {_CLIENTS} clients, each", (time.perf_counter() - start) / requests)
    yield Memory.of(f"the server after {requests} requests, against {warming}", sizes[1], sizes[0], _MOST_GROWTH)


def save_tiny_model(folder: str) -> None:
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    inner = Tokenizer(models.BPE({letter: number for number, letter in enumerate(letters)}, []))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="<end>", chat_template=_TEMPLATE)
    model = tiny_mixtral(8)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def _ask(server: _http.Server, number: int) -> None:
    """One in 20 is malformed, and one in 20 is dropped after its first line."""
    chance, is_malformed, is_dropped = random.Random(number), number % 20 == 0, number % 20 == 10
    text = chance.choice(["", "The same start for many. " * 3]) + chance.randbytes(chance.randint(1, 20)).hex()
    tokens, messages = 1000 if is_dropped else chance.randint(1, 8), [{"role": "user", "content": text}]
    bodies: dict[str, dict[str, Any]] = {
        "/v1/completions": {"prompt": text, "max_tokens": tokens, "logprobs": 2, "n": 2},
        "/v1/chat/completions": {"messages": messages, "max_tokens": tokens, "stop": "a"},
        "/v1/responses": {"input": text, "max_output_tokens": tokens, "text": {"format": {"type": "json_object"}}},
        "/v1/messages": {"messages": messages, "max_tokens": tokens, "top_k": 5},
    }
    path, body = chance.choice(list(bodies.items()))
    data = json.dumps(body | {"stream": is_dropped or chance.random() < 0.5}).encode()
    if is_malformed:
        wrong: list[dict[str, Any]] = [{"temperature": -1}, {"logit_bias": {"99999": 1}}]
        wrong.append(dict.fromkeys(("prompt", "input", "messages"), 7))
        data = chance.choice([data[:-5], b"[" * 1000, *(json.dumps(body | each).encode() for each in wrong)])
    with server.request(path, data) as response:
        answer = response.readline() if is_dropped else response.read()
    if response.status != (400 if is_malformed else 200) or (b'"error": {' in answer and not is_malformed):
        raise FabricError(f"Request {number} got {response.status}: {answer[-300:]!r}. Please report this.")


def _await_rest(server: _http.Server) -> None:
    for _ in range(100):
        status = server.get("/status")
        if not (status["running"] or status["waiting"] or status["cache_share"]):
            return
        time.sleep(0.1)
    raise FabricError(f"The server still holds {status['cache_share']:.0%} of its cache. Please report this.")
