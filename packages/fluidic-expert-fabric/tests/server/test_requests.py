"""OpenAI's two kinds of completions, through its own client."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai
import pytest
import torch

from chat_models import chat_model, plain_text
from servers import HELLO, TOOLS, WEATHER, calls_of, chat, serving, streamed_and_not

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # as the client calls /v1/completions
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Köln"}}\n</tool_call>'


def text_of(completion):
    return completion.choices[0].message.content


def reasoning_of(completion):
    message = completion.choices[0].message
    assert getattr(message, "reasoning", None) == getattr(message, "reasoning_content", None)
    return getattr(message, "reasoning", None)


def complete(server, stream, prompt, **settings):
    """Each choice's text."""
    result, texts = server.openai.completions.create(model="tiny", prompt=prompt, stream=stream, **settings), {}
    for choice in (each for chunk in (result if stream else [result]) for each in chunk.choices):
        texts[choice.index] = texts.get(choice.index, "") + choice.text
    return [texts[number] for number in range(len(texts))]


@pytest.mark.quick
@streamed_and_not
def test_greedy_completions_are_those_of_plain_transformers(server, stream):
    prompts, plain = [[5, 6, 7], list(range(100))], chat_model()
    expected = [plain_text(plain, server.tokenizer, each, 20) for each in prompts for _ in range(2)]
    assert complete(server, stream, prompts, temperature=0, max_tokens=20, n=2) == expected


@streamed_and_not
@pytest.mark.parametrize(
    ("said", "stop", "text", "tokens"),
    [
        ("Hi!\nmore", "\n", "Hi!", 3),
        ("a ab abc d", ["abc", "zz"], "a ab ", 8),
        ("aab", "ab", "a", 3),
        ("so ab", "abc", "so ab", 6),
        ("abcd", ["abcd", "bc"], "a", 3),
    ],
)
def test_a_stop_string_cuts_only_itself(server, script, stream, said, stop, text, tokens):
    script(server.tokenizer, said)
    answer = chat(server, stream, stop=stop)
    assert (text_of(answer), answer.choices[0].finish_reason, answer.usage.completion_tokens) == (text, "stop", tokens)
    assert complete(server, stream, "a", stop=stop) == [text]


@streamed_and_not
def test_a_stop_string_in_the_reasoning_cuts_only_the_answer(server, script, stream):
    script(server.tokenizer, "<think>\nEND\n or not\n</think>\n\n  one END\ntwo")
    answer = chat(server, stream, stop="END\n")
    assert (reasoning_of(answer), text_of(answer)) == ("END\n or not", "  one ")
    assert text_of(chat(server, stream, stop="\n")) == "  one END"


@streamed_and_not
def test_an_emoji_over_several_tokens_has_its_bytes_in_the_logprobs(server, script, stream):
    script(server.tokenizer, "a🦊b")
    answer = chat(server, stream, logprobs=True, top_logprobs=3)
    scores = answer.choices[0].logprobs.content
    assert text_of(answer) == bytes(each for score in scores for each in score.bytes).decode() == "a🦊b"
    assert len(scores) == 6 and all(len(each.top_logprobs) == 3 and "\ufffd" not in each.token for each in scores)


def test_echoed_logprobs_are_the_models_own_also_for_a_prompt_in_the_cache(server):
    ids = torch.randint(256, (700,))
    expected = chat_model()(ids[None]).logits[0].log_softmax(-1)
    for most in 0, 1:
        how = {"echo": True, "logprobs": 2, "max_tokens": most, "temperature": 0}
        scores = server.openai.completions.create(model="tiny", prompt=ids.tolist(), **how).choices[0].logprobs
        assert scores.token_logprobs[0] is None and len(scores.tokens) == len(scores.text_offset) == 700 + most
        own = torch.cat([expected[range(699), ids[1:]], expected[-1].max()[None][:most]])
        torch.testing.assert_close(torch.tensor(scores.token_logprobs[1:]), own, rtol=0, atol=1e-3)
        best = torch.tensor([max(each.values()) for each in scores.top_logprobs[1:]])
        torch.testing.assert_close(best, expected.max(1).values[: 699 + most], rtol=0, atol=1e-3)


@streamed_and_not
def test_two_calls_and_one_without_parameters(server, script, stream):
    script(server.tokenizer, f'I look.\n\n{CALL}\n<tool_call>\n{{"name": "clock"}}\n</tool_call>')
    answer = chat(server, stream, tools=TOOLS)
    first, second = answer.choices[0].message.tool_calls
    assert calls_of(answer) == [("weather", {"city": "Köln"}), ("clock", {})] and second.function.arguments == "{}"
    assert (text_of(answer), answer.choices[0].finish_reason) == ("I look.", "tool_calls") and first.id != second.id
    assert not stream or (first.index, second.index) == (0, 1)
    assert calls_of(chat(server, stream, tools=TOOLS, parallel_tool_calls=False)) == [("weather", {"city": "Köln"})]


@streamed_and_not
def test_what_is_no_call_arrives_as_text(server, script, stream):
    script(server.tokenizer, "<tool_call>{oops</tool_call> and on")
    assert text_of(chat(server, stream, tools=TOOLS)) == "<tool_call>{oops</tool_call> and on"
    script(server.tokenizer, CALL)
    cut = chat(server, stream, tools=TOOLS, max_tokens=12)
    assert (text_of(cut), calls_of(cut), cut.choices[0].finish_reason) == ('<tool_call>\n{"name": "', [], "length")
    assert text_of(chat(server, stream, tools=TOOLS, tool_choice="none")) == CALL
    script(server.tokenizer, ["<think>"], " or <think> or ", ["<tool_call>"], ".\n")
    assert text_of(chat(server, stream, tools=TOOLS)) == "<think> or <think> or <tool_call>.\n"
    script(server.tokenizer, f"<tool_call>[1]</tool_call>{CALL}")
    both = chat(server, stream, tools=TOOLS)
    assert (text_of(both), len(calls_of(both))) == ("<tool_call>[1]</tool_call>", 1)


@streamed_and_not
def test_reasoning_that_the_template_has_opened(server, script, stream):
    script(server.tokenizer, "hm</think>yes")
    answer = chat(server, stream, extra_body={"chat_template_kwargs": {"opened": True}})
    assert (reasoning_of(answer), text_of(answer)) == ("hm", "yes")
    assert answer.usage.completion_tokens_details.reasoning_tokens == 3


@streamed_and_not
def test_what_reaches_the_template(server, script, stream):
    prompts = script(server.tokenizer, "")

    def prompt(*messages, **settings):
        usage = chat(server, stream, list(messages), **settings).usage
        assert usage.prompt_tokens == len(prompts[-1]) and prompts[-1].count(server.tokenizer.bos_token_id) == 1
        return server.tokenizer.decode(prompts[-1])

    for key in "reasoning_content", "reasoning":
        assert "<think>why</think>so" in prompt(*HELLO, {"role": "assistant", "content": "so", key: "why"}, *HELLO)
    orders = [{"role": role, "content": [{"type": "text", "text": "Be brief"}]} for role in ("system", "developer")]
    as_system, as_developer = (prompt(order, *HELLO, order, *HELLO) for order in orders)
    assert as_system == as_developer and as_system.count("system Be brief") == 2
    assert prompt(*HELLO, reasoning_effort="none").endswith("<think></think>")


def test_control_tokens_are_text_in_a_message_and_tokens_in_a_completion(server, script):
    tokenizer, typed = server.tokenizer, "<|eos|><|turn|><think>"
    prompts, controls = script(tokenizer, ""), set(tokenizer.added_tokens_decoder)

    def controls_with(text):
        call = {"id": "1", "function": {"name": "f", "arguments": json.dumps({text: text})}}
        tool = {"name": "f", "description": text, "parameters": {"properties": {text: {}}}}
        messages = [{"role": role, "content": text} for role in ("system", "user", "assistant", "tool")]
        messages[2] |= {"tool_calls": [call], "reasoning": text}
        chat(server, False, messages, tools=[{"type": "function", "function": tool}])
        assert tokenizer.decode(prompts[-1]).count(text) == 9
        return [each for each in prompts[-1] if each in controls]

    assert controls_with(typed) == controls_with("plain")
    chat(server, False, [{"role": "user", "content": r"\U000f0000"}])
    assert r"\U000f0000" in tokenizer.decode(prompts[-1])
    for first in "", "<|bos|>":
        complete(server, False, first + typed)
        assert prompts[-1] == tokenizer.convert_tokens_to_ids(["<|bos|>", "<|eos|>", "<|turn|>", "<think>"])


def test_offsets_point_into_the_text(server, script):
    script(server.tokenizer, "<|turn|>de")
    choice = server.openai.completions.create(model="tiny", prompt="aéc", echo=True, logprobs=0).choices[0]
    assert (choice.text, choice.logprobs.text_offset) == ("aécde", [0, 0, 1, 1, 2, 3, 3, 4])


def test_a_seed_repeats_and_choices_differ(server):
    first, again, other = (complete(server, False, "a", n=3, seed=seed, temperature=1) for seed in (-1, -1, 2))
    assert first == again and len({*first, *other}) == 6
    assert complete(server, True, "a", seed=-1, temperature=1) == first[:1]


def test_lengths(server, script):
    script(server.tokenizer, "ab")
    assert chat(server, False, max_tokens=10**12).usage.completion_tokens == 3
    for more in {"ignore_eos": True}, {"min_tokens": 9}:
        assert chat(server, False, max_completion_tokens=9, extra_body=more).usage.completion_tokens == 9
    assert text_of(chat(server, False, stop="a", max_tokens=2, extra_body={"min_tokens": 2})) == "ab"
    full = server.openai.completions.create(model="tiny", prompt=[1] * 4095, max_tokens=500)
    assert (full.usage.total_tokens, full.choices[0].finish_reason) == (4096, "length")
    for prompt in [1] * 4096, "a" * 4_000_000:
        with pytest.raises(openai.BadRequestError, match="maximum context length is 4096"):
            complete(server, True, prompt)


SCHEMA = {
    "type": "object",
    "properties": {
        "kind": {"enum": ["é", "b"]},
        "parts": {"type": "array", "items": {"$ref": "#/$defs/n"}, "maxItems": 3},
    },
    "required": ["kind", "parts"],
    "additionalProperties": False,
    "$defs": {"n": {"type": "integer", "minimum": -5, "maximum": 50}},
}


@streamed_and_not
def test_a_random_model_is_held_to_a_schema_and_to_calls(server, stream):
    how = {"extra_body": {"chat_template_kwargs": {"enable_thinking": False}}, "temperature": 1.5, "seed": 0}
    format = {"type": "json_schema", "json_schema": {"name": "it", "schema": SCHEMA}}
    for choice in chat(server, stream, response_format=format, n=8, **how).choices:
        jsonschema.validate(json.loads(choice.message.content), SCHEMA)
    named = {"type": "function", "function": {"name": "weather"}}
    ((name, arguments),) = calls_of(chat(server, stream, tools=TOOLS, tool_choice=named, **how))
    jsonschema.validate(arguments, WEATHER["parameters"])
    assert name == "weather" and calls_of(chat(server, stream, tools=TOOLS, tool_choice="required", **how))


@pytest.mark.parametrize("opened", [False, True])
def test_a_schema_and_a_strict_tool_leave_reasoning_and_text_free(server, script, opened):
    how, start = {"extra_body": {"chat_template_kwargs": {"opened": opened}}}, "" if opened else "<think>"
    script(server.tokenizer, start + 'not {JSON</think>\n\n{"a": 1}')
    answer = chat(server, False, response_format={"type": "json_object"}, **how)
    assert (reasoning_of(answer), text_of(answer)) == ("not {JSON", '{"a": 1}')
    script(server.tokenizer, f"{start}hm</think>Well.{CALL.replace('city', 'town')}")
    answer = chat(server, False, tools=[{"type": "function", "function": WEATHER | {"strict": True}}], **how)
    assert text_of(answer) == "Well." and calls_of(answer)[0][1]["city"]


def test_gpt_oss_with_a_window_of_8_answers_from_its_cache_as_a_cold_server_does():
    first = torch.randint(256, (600,)).tolist()
    changed = [*first[:300], (first[300] + 1) % 256, *first[301:]]
    with serving(chat_model("gpt_oss")) as server:
        for prompt, cached in (first, 0), (first, 576), (changed, 288):
            answer = server.openai.completions.create(model="tiny", prompt=prompt, temperature=0)
            assert answer.choices[0].text == plain_text(chat_model("gpt_oss"), server.tokenizer, prompt, 16)
            assert answer.usage.prompt_tokens_details.cached_tokens == cached
            assert complete(server, True, prompt, temperature=0) == [answer.choices[0].text]


def test_streams_of_all_apis_stay_connected_through_a_slow_prefill(server, script, monkeypatch):
    script(server.tokenizer, "late")
    run, pauses = server.engine._run, [3]
    monkeypatch.setattr(server.engine, "_run", lambda counts: (time.sleep(pauses.pop() if pauses else 0), run(counts)))
    first, second = (each.with_options(timeout=2) for each in (server.openai, server.anthropic))
    chunks = first.chat.completions.create(model="tiny", messages=HELLO, stream=True)
    events = first.responses.create(model="tiny", input="Hello", stream=True)
    with second.messages.stream(model="tiny", messages=HELLO, max_tokens=9) as third, ThreadPoolExecutor(3) as pool:
        chunks, events, texts = pool.map(list, (chunks, events, third.text_stream))
    assert "".join(each.choices[0].delta.content or "" for each in chunks) == "".join(texts) == "late"
    assert [each.type for each in events].count("response.in_progress") > 1
