"""A real server on threads of the test's process."""

import json
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import anthropic
import httpx2
import openai
import pytest

import fluidic_expert_fabric as fef
from chat_models import chat_model, chat_tokenizer
from fluidic_expert_fabric.serving import Engine, Limits, Worker, http_front

HELLO = [{"role": "user", "content": "Hello"}]
WEATHER = {
    "name": "weather",
    "description": "The weather in a city",
    "parameters": {
        "type": "object",
        "properties": {
            "city": {"type": "string", "maxLength": 8},
            "days": {"type": "integer", "minimum": 1, "maximum": 9},
        },
        "required": ["city"],
    },
}
TOOLS = [{"type": "function", "function": each} for each in (WEATHER, {"name": "clock"})]
streamed_and_not = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@contextmanager
def serving(model=None, tokenizer=None, limits=None, host="127.0.0.1", key=None, origins=(), queue=256):
    model, tokenizer = fef.shard(model or chat_model()), tokenizer or chat_tokenizer()
    front, ready = http_front()(host, 0, key, origins), threading.Event()
    with fef.service(model):
        engine = Engine(model, tokenizer, limits or Limits())
        thread = threading.Thread(target=front.run, args=(engine, Worker(model), "tiny", queue, ready.set))
        thread.start()
        assert ready.wait(60)
        url, how = front.url.replace("0.0.0.0", "127.0.0.1"), {"api_key": key or "none", "max_retries": 0}
        try:
            with (
                openai.OpenAI(base_url=f"{url}/v1", **how) as first,
                anthropic.Anthropic(base_url=url, **how) as second,
                httpx2.Client(base_url=url, timeout=60) as http,
            ):
                parts = {"openai": first, "anthropic": second, "http": http, "tokenizer": tokenizer}
                yield SimpleNamespace(url=url, front=front, engine=engine, model=model, **parts)
        finally:
            front.stop()
            thread.join()
    fef.close(model)


def chat(server, stream, messages=HELLO, **settings):
    """The completion, which the client's helper rebuilds from a stream."""
    completions = server.openai.chat.completions
    if not stream:
        return completions.create(model="tiny", messages=messages, **settings)
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    usage = {"include_usage": True}
    for chunk in completions.create(model="tiny", messages=messages, stream=True, stream_options=usage, **settings):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


def calls_of(completion):
    calls = completion.choices[0].message.tool_calls or []
    return [(each.function.name, json.loads(each.function.arguments)) for each in calls]
