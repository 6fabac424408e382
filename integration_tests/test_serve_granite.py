"""Granite in float32 on 2 ranks, behind `fluidic serve`."""

import json
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from commands import GRANITE
from serve_command import served

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "Get the current weather in a city"}
# Granite's own instruction has today's date, which would change the prompt from day to day.
SYSTEM = "You have tools. To use one, respond with a JSON list of the calls. Be brief."
ASKED = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": "What is the weather in Paris?"}]
RESULT = '{"temperature": "17 C"}'


@pytest.fixture(scope="module")
def server():
    with served(GRANITE, "--ranks", 2, "--dtype", "float32", "--device", "cpu", "--cache-tokens", 8192) as found:
        yield found


def test_16_requests_at_once_get_what_plain_transformers_gives_each_alone(server):
    tokenizer, plain = (
        AutoTokenizer.from_pretrained(GRANITE),
        AutoModelForCausalLM.from_pretrained(GRANITE, dtype="float32"),
    )
    story = "A keeper lived in a lighthouse on a rock in the sea, and every night he climbed the stairs to light it. "
    prompts = [(story * 3)[11 * number :][: 12 + 9 * number] for number in range(16)]

    def ask(number):
        body = {"prompt": prompts[number], "max_tokens": 3 + number % 7, "temperature": 0}
        return server.http.post("/v1/completions", json=body).json()

    with ThreadPoolExecutor(16) as pool:
        answers = list(pool.map(ask, range(16)))
    for prompt, answer in zip(prompts, answers, strict=True):
        ids, count = tokenizer(prompt, return_tensors="pt"), answer["usage"]["completion_tokens"]
        expected = plain.generate(**ids, max_new_tokens=count, do_sample=False)[0, -count:]
        assert count and answer["choices"][0]["text"] == tokenizer.backend_tokenizer.decode(expected.tolist())


def by_chat(server, stream):
    def ask(messages, tokens):
        tools = [{"type": "function", "function": WEATHER | {"parameters": CITY}}]
        how = {"model": GRANITE, "messages": messages, "tools": tools, "temperature": 0, "max_tokens": tokens}
        if not stream:
            return server.openai.chat.completions.create(**how).choices[0].message
        with server.openai.chat.completions.stream(**how) as events:
            return list(events)[-1] and events.current_completion_snapshot.choices[0].message

    (call,) = (said := ask(ASKED, 60)).tool_calls
    result = {"role": "tool", "tool_call_id": call.id, "content": RESULT}
    return call.function.name, json.loads(call.function.arguments), ask([*ASKED, said.to_dict(), result], 24).content


def by_responses(server, stream):
    def ask(items, tokens):
        tools = [{"type": "function", "parameters": CITY} | WEATHER]
        how = {"model": GRANITE, "input": items, "tools": tools, "temperature": 0, "max_output_tokens": tokens}
        answer = server.openai.responses.create(**how, stream=stream)
        return list(answer)[-1].response if stream else answer

    (call,) = ask(ASKED, 60).output
    result = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
    return call.name, json.loads(call.arguments), ask([*ASKED, call.to_dict(), result], 24).output_text


def by_messages(server, stream):
    def ask(messages, tokens):
        how = {"model": GRANITE, "messages": messages, "max_tokens": tokens, "extra_body": {"temperature": 0}}
        how["tools"] = [WEATHER | {"input_schema": CITY}]
        if not stream:
            return server.anthropic.messages.create(**how).content
        with server.anthropic.messages.stream(**how) as events:
            return events.get_final_message().content

    (call,) = ask(ASKED, 60)
    result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
    turns = {"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}
    return call.name, call.input, ask([*ASKED, *turns], 24)[0].text


def test_a_call_makes_a_round_trip_through_each_api_streamed_and_not(server):
    with ThreadPoolExecutor(6) as pool:
        trips = [
            pool.submit(api, server, stream) for api in (by_chat, by_responses, by_messages) for stream in (False, True)
        ]
    for name, arguments, text in (each.result() for each in trips):
        assert (name, arguments) == ("get_weather", {"city": "Paris"}) and "17" in text


def test_every_answer_under_a_schema_is_valid(server):
    fields = {"name": {"type": "string", "maxLength": 12}, "legs": {"type": "integer", "minimum": 0, "maximum": 8}}
    schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    format = {"type": "json_schema", "json_schema": {"name": "animal", "schema": schema}}
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Write a poem on an animal."}]
    how = {"model": GRANITE, "messages": messages, "response_format": format, "temperature": 1.2, "n": 8, "seed": 0}
    answers = [each.message.content for each in server.openai.chat.completions.create(**how).choices]
    for each in answers:
        jsonschema.validate(json.loads(each), schema)
    assert len(set(answers)) > 1
