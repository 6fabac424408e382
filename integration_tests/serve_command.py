"""`fluidic serve` as a user starts it."""

import json
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import anthropic
import httpx2
import openai
import psutil

from commands import FLUIDIC


@contextmanager
def started(*words, **options):
    """A process that is killed at the end of the block. `errors()` gives what it has printed there."""
    with tempfile.NamedTemporaryFile("w+") as errors:
        command = [FLUIDIC, *map(str, words)]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, text=True, **options) as process:
            process.errors = lambda: Path(errors.name).read_text()
            try:
                yield process
            finally:
                process.kill()


@contextmanager
def served(model, *words, key="none", **options):
    with started("serve", model, "--port", 0, "--json", *words, **options) as process:
        line = process.stdout.readline()
        assert line, process.errors()
        facts = json.loads(line)
        url, key = facts["url"].replace("0.0.0.0", "127.0.0.1"), facts.get("api_key", key)
        with (
            openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0) as first,
            anthropic.Anthropic(base_url=url, api_key=key, max_retries=0) as second,
            httpx2.Client(base_url=url, headers={"x-api-key": key}, timeout=300) as http,
        ):
            ranks = sorted(psutil.Process(process.pid).children(), key=lambda each: each.environ()["RANK"])
            clients = {"openai": first, "anthropic": second, "http": http}
            yield SimpleNamespace(process=process, ranks=ranks, facts=facts, url=url, key=key, **clients)


def pieces(server, prompt, tokens):
    """The greedy text as it comes."""
    body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "stream": True}
    with server.http.stream("POST", "/v1/completions", json=body) as answer:
        assert answer.status_code == 200, answer.read()
        for line in answer.iter_lines():
            if line == "data: [DONE]":
                return
            if line.startswith("data: "):
                chunk = json.loads(line[6:])
                assert "error" not in chunk, chunk
                yield chunk["choices"][0]["text"]
    raise AssertionError("The stream broke off.")
