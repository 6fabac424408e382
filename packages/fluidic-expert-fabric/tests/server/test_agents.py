"""The APIs of the coding agents, through the official clients."""

import json

import anthropic
import openai
import pytest

from servers import HELLO, TOOLS, WEATHER, chat, streamed_and_not

SAID = '<think>hm</think>I look.<tool_call>{"name": "weather", "arguments": {"city": "Rome"}}</tool_call>'
CLAUDE_TOOLS = [{"name": "weather", "description": WEATHER["description"], "input_schema": WEATHER["parameters"]}]


def respond(server, stream, **settings):
    if not stream:
        return server.openai.responses.create(model="tiny", **settings)
    with server.openai.responses.stream(model="tiny", **settings) as events:
        events = list(events)
    assert [each.sequence_number for each in events] == list(range(len(events)))
    response = events[-1].response
    assert "".join(each.delta for each in events if each.type == "response.output_text.delta") == response.output_text
    assert [each.item.id for each in events if each.type == "response.output_item.done"] == [
        each.id for each in response.output
    ]
    return response


def message(server, stream, **settings):
    settings = {"model": "claude", "max_tokens": 500, "messages": HELLO} | settings
    if not stream:
        return server.anthropic.messages.create(**settings)
    with server.anthropic.messages.stream(**settings) as events:
        return events.get_final_message()


@pytest.mark.quick
@streamed_and_not
def test_a_round_trip_makes_the_same_prompts_in_all_three_apis(server, script, stream):
    prompts, system = script(server.tokenizer, SAID), {"role": "system", "content": "Be brief"}
    said = chat(server, stream, [system, *HELLO], tools=TOOLS[:1]).choices[0].message
    result = {"role": "tool", "tool_call_id": said.tool_calls[0].id, "content": "sun"}
    chat(server, stream, [system, *HELLO, said.model_dump(), result], tools=TOOLS[:1])
    assert "<think>hm</think>I look.<tool_call>" in server.tokenizer.decode(prompts[1])

    how = {"instructions": "Be brief", "tools": [{"type": "function", **WEATHER}]}
    response = respond(server, stream, input="Hello", **how)
    openai.types.responses.Response.model_validate(response.model_dump(warnings=False))
    thought, _, call = response.output
    assert (thought.content[0].text, response.output_text, call.arguments) == ("hm", "I look.", '{"city": "Rome"}')
    assert (response.status, response.usage.input_tokens) == ("completed", len(prompts[0]))
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "sun"}
    respond(server, stream, input=[*HELLO, *(each.to_dict(warnings=False) for each in response.output), result], **how)

    how = {"system": "Be brief", "tools": CLAUDE_TOOLS}
    reply = message(server, stream, **how)
    thought, text, call = reply.content
    assert (thought.thinking, text.text, call.input, reply.stop_reason) == (
        "hm",
        "I look.",
        {"city": "Rome"},
        "tool_use",
    )
    counted = server.anthropic.messages.count_tokens(model="claude", messages=HELLO, **how).input_tokens
    assert counted == reply.usage.input_tokens + reply.usage.cache_read_input_tokens == len(prompts[0])
    result = {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": "sun"}]}
    turns = [{"role": "assistant", "content": reply.content}, {"role": "user", "content": [result]}]
    message(server, stream, messages=[*HELLO, *turns], **how)
    assert prompts == prompts[:2] * 3


@streamed_and_not
def test_what_codex_sends(server, script, stream):
    calls = {"name": "files__read", "arguments": {}}, {"name": "patch", "arguments": {"input": "+a\n"}}
    prompts = script(server.tokenizer, "".join(f"<tool_call>{json.dumps(each)}</tool_call>" for each in calls))
    space = {"type": "namespace", "name": "files", "description": "", "tools": [{"type": "function", "name": "read"}]}
    tools = [{"type": "web_search"}, space, {"type": "custom", "name": "patch"}]
    turns = [*HELLO, {"type": "message", "role": "developer", "content": [{"type": "input_text", "text": "Be brief"}]}]
    hints = {"store": False, "include": ["reasoning.encrypted_content"], "prompt_cache_key": "a"}
    read, patch = respond(server, stream, input=turns, tools=tools, **hints).output
    assert (read.namespace, read.name, read.arguments) == ("files", "read", "{}")
    assert (patch.type, patch.name, patch.input) == ("custom_tool_call", "patch", "+a\n")
    results = [{"type": f"{each.type}_output", "call_id": each.call_id, "output": "done"} for each in (read, patch)]
    respond(
        server, stream, input=[*turns, *(each.to_dict(warnings=False) for each in (read, patch)), *results], tools=tools
    )
    text = server.tokenizer.decode(prompts[1])
    assert all(json.dumps(each) in text for each in calls) and "system Be brief" in text and "web_search" not in text
    with pytest.raises(openai.BadRequestError, match="previous_response_id"):
        respond(server, stream, input="a", previous_response_id="resp_1")


@streamed_and_not
def test_what_claude_code_sends(server, script, stream):
    prompts = script(server.tokenizer, "one two")
    for number in 1, 2:
        system = [{"type": "text", "text": text} for text in (f"x-anthropic-billing-header: cch={number};", "Be brief")]
        turns = [*HELLO, {"role": "system", "content": "Later"}, {"role": "assistant", "content": "Say "}]
        reply = message(server, stream, system=system, messages=turns, stop_sequences=[" t"], metadata={"user_id": "a"})
        assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == ("one", "stop_sequence", " t")
    text = server.tokenizer.decode(prompts[0])
    assert (
        prompts[0] == prompts[1] and "system Be brief" in text and "Later" in text and text.endswith("assistant Say ")
    )
    picture = {"type": "image", "source": {"type": "url", "url": f"{server.url}/picture"}}
    with pytest.raises(anthropic.BadRequestError, match=r"messages\.0\.content\.0\.type") as raised:
        message(server, stream, messages=[{"role": "user", "content": [picture]}])
    assert raised.value.body["error"]["type"] == "invalid_request_error"


@streamed_and_not
def test_limits_schemas_and_forced_calls(server, script, stream):
    script(server.tokenizer, "<think> </think>abcdef")
    cut = respond(server, stream, input="a", max_output_tokens=5, top_logprobs=1)
    assert (cut.status, cut.incomplete_details.reason, cut.output_text) == ("incomplete", "max_output_tokens", "ab")
    assert [each.token for each in cut.output[0].content[0].logprobs] == ["a", "b"]
    assert respond(server, stream, input="a", extra_body={"stop": "d"}).output_text == "abc"
    with pytest.raises(anthropic.BadRequestError, match="no such tool"):
        message(server, stream, tools=CLAUDE_TOOLS, tool_choice={"type": "tool"})
    assert message(server, stream, max_tokens=2).stop_reason == "max_tokens"
    format, quick = {"type": "json_schema", "schema": {"const": [1]}}, {"thinking": {"type": "disabled"}}
    answer = respond(server, stream, input="a", text={"format": format | {"name": "a"}}, reasoning={"effort": "none"})
    reply = message(server, stream, output_config={"format": format}, **quick)
    assert json.loads(answer.output_text) == json.loads(reply.content[0].text) == [1]
    reply = message(server, stream, tools=CLAUDE_TOOLS, tool_choice={"type": "tool", "name": "weather"}, **quick)
    assert "city" in reply.content[0].input


def test_both_clients_list_the_model(server):
    for client in server.openai, server.anthropic:
        assert [each.id for each in client.models.list()] == [client.models.retrieve("tiny").id] == ["tiny"]
