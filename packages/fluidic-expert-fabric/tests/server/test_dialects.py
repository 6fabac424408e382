"""Each family's published template, as TRL ships it, writes an answer. The server must read that back."""

import importlib.util
import json
import re
from pathlib import Path

import openai
import pytest

from chat_models import chat_tokenizer
from servers import HELLO, TOOLS, calls_of, chat, serving

FOLDER = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
BAR = "\uff5c"
# The template, its last token, and how to ask it for reasoning, if it has any.
FAMILIES = {
    "Qwen3": ("qwen3", "<|im_end|>", {}),
    "Qwen3-Coder": ("qwen3_coder", "<|im_end|>", None),
    "Qwen3.5": ("qwen3_5_think", "<|im_end|>", {}),
    "DeepSeek-R1": ("deepseekv3", f"<{BAR}end▁of▁sentence{BAR}>", {}),
    "DeepSeek-V3": ("deepseekv3_v4", f"<{BAR}end▁of▁sentence{BAR}>", None),
    "DeepSeek-V3.1": ("deepseekv3_v5", f"<{BAR}end▁of▁sentence{BAR}>", {"thinking": True}),
    "DeepSeek V4": ("deepseekv4_1_flash", f"<{BAR}end▁of▁sentence{BAR}>", {"enable_thinking": True}),
    "GLM": ("glm4moe", "<|observation|>", {}),
    "gpt-oss": ("gptoss", "<|return|>", {}),
}
CALLS = [("weather", {"city": "a<b\n c", "days": 3}), ("clock", {})]
WRITTEN = {
    "gpt-oss": [
        "<|channel|>analysis<|message|>hm<|end|><|start|>assistant" + head + json.dumps(CALLS[0][1]) + "<|call|>"
        for head in (
            " to=functions.weather<|channel|>commentary json<|message|>",
            "<|channel|>commentary to=functions.weather <|constrain|>json<|message|>",
        )
    ]
}


def tokenizer_of(family):
    name, eos, _ = FAMILIES[family]
    template = (FOLDER / f"{name}.jinja").read_text()
    special = {*re.findall(r"<\|\w+\|>", template), *(["<|constrain|>"] if family == "gpt-oss" else [])}
    marks = set(re.findall(rf"<{BAR}[\w▁]+{BAR}>|{BAR}DSML{BAR}|</?(?:think|tool_call|arg_key|arg_value)>", template))
    if "</think>" in template:
        marks |= {"<think>", "</think>"}
    return chat_tokenizer(template, sorted(special - {eos}), sorted(marks - {eos}), eos)


def calls_as_written(tokenizer, family):
    as_text = family in ("DeepSeek-R1", "DeepSeek-V3", "DeepSeek-V3.1")
    calls = [{"name": name, "arguments": json.dumps(each) if as_text else each} for name, each in CALLS]
    turn = {
        "role": "assistant",
        "content": "HERE",
        "tool_calls": [{"type": "function", "function": each} for each in calls],
    }
    text = tokenizer.apply_chat_template([*HELLO, turn], tokenize=False)
    return text.partition("HERE")[2].partition(tokenizer.eos_token)[0]


@pytest.mark.quick
@pytest.mark.parametrize("family", FAMILIES)
def test_reasoning_and_calls_go_out_and_come_back(family, script):
    tokenizer, variables = tokenizer_of(family), FAMILIES[family][2]
    how = {"tools": TOOLS, "extra_body": {"chat_template_kwargs": variables or {}}}
    start = tokenizer.apply_chat_template(HELLO, tokenize=False, add_generation_prompt=True, **variables or {})
    thought = "" if variables is None else "<think>\n" * (not start.rstrip().endswith("<think>")) + "hm\n</think>\n\n"
    expected = CALLS[:1] if family == "gpt-oss" else CALLS
    with serving(tokenizer=tokenizer) as server:
        for text in WRITTEN.get(family) or [thought + calls_as_written(tokenizer, family)]:
            prompts = script(tokenizer, text)
            for stream in False, True:
                said = (answer := chat(server, stream, **how)).choices[0].message
                assert calls_of(answer) == expected and answer.choices[0].finish_reason == "tool_calls"
                assert not said.content and getattr(said, "reasoning", None) == (None if variables is None else "hm")
            assert "The weather in a city" in tokenizer.decode(prompts[0])
        assert calls_of(chat(server, False, tool_choice="required", max_tokens=500, **how)) == expected

        final = "<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>final<|message|>"
        prompts = script(tokenizer, (final if family == "gpt-oss" else thought) + '{"a": 1}')
        calls = [
            {"id": name, "type": "function", "function": {"name": name, "arguments": json.dumps(each)}}
            for name, each in CALLS
        ]
        history = [
            *HELLO,
            {"role": "assistant", "content": "I look", "reasoning": "why", "tool_calls": calls},
            *({"role": "tool", "tool_call_id": name, "content": f"RESULT-{name}"} for name, _ in CALLS),
            {"role": "developer", "content": "LATER"},
            {"role": "user", "content": "Go on"},
        ]
        for format in "text", "json_object":
            assert (
                chat(server, True, history, response_format={"type": format}, **how).choices[0].message.content
                == '{"a": 1}'
            )
        text = tokenizer.decode(prompts[0]).partition("Hello")[2]
        assert re.search(r"weather.*a<b.*clock", text, re.DOTALL) and text.count("RESULT-") == 2
        assert "LATER" in tokenizer.decode(prompts[0])


def test_a_call_in_tags_that_lacks_one_stays_text(script):
    start = "<tool_call>\n<function=weather>\n<parameter=city>\nParis"
    with serving(tokenizer=tokenizer_of("Qwen3-Coder")) as server:
        for text in start, f"{start}\n</parameter>", f"{start}\n</function>\n</tool_call>":
            script(server.tokenizer, text)
            said = chat(server, True, tools=TOOLS).choices[0].message
            assert (said.content, said.tool_calls) == (text, None)


def test_a_schema_brings_no_control_token_however_the_template_prints_it(script):
    with serving(tokenizer=tokenizer_of("Qwen3-Coder")) as server:
        prompts = script(server.tokenizer, "")
        for typed, key in ("plain", "other"), ("<|im_start|>", "|im_start|"):
            parameters = {"properties": {"a": {"type": ["string", typed], key: 1}}}
            chat(server, False, tools=[{"type": "function", "function": {"name": "f", "parameters": parameters}}])
            assert f"['string', '{typed}']" in (text := server.tokenizer.decode(prompts[-1])) and f"<{key}>" in text
        assert len({each.count(server.tokenizer.convert_tokens_to_ids("<|im_start|>")) for each in prompts}) == 1


def test_gpt_oss_gets_each_result_after_its_own_call_and_streams_its_text(script):
    with serving(tokenizer=tokenizer_of("gpt-oss")) as server:
        prompts = script(server.tokenizer, "<|channel|>final<|message|>f(a, to=b) END and so on")
        calls = [{"id": each, "type": "function", "function": {"name": each}} for each in "ABC"]
        results = [{"role": "tool", "tool_call_id": each, "content": f"of {each}"} for each in "BA"]
        answer = chat(server, True, [*HELLO, {"role": "assistant", "tool_calls": calls}, *results], stop=" END")
        text = server.tokenizer.decode(prompts[0])
        assert re.findall(r"functions\.(\w)", text) == list("AABBC") and re.findall('of (.)"', text) == ["A", "B"]
        assert (answer.choices[0].message.content, answer.usage.completion_tokens) == ("f(a, to=b)", 21)
        script(server.tokenizer, WRITTEN["gpt-oss"][1])
        said = chat(server, False, tools=TOOLS, tool_choice="none").choices[0].message
        assert not said.tool_calls and json.dumps(CALLS[0][1]) in said.content


def test_a_template_with_no_place_for_tools_or_instructions(script):
    tokenizer = tokenizer_of("Qwen3")
    tokenizer.chat_template = "{% for each in messages if each.role != 'system' %}[{{ each.content }}]{% endfor %}"
    with serving(tokenizer=tokenizer) as server:
        prompts = script(tokenizer, "")
        chat(server, False, [{"role": "system", "content": "Be brief"}, *HELLO])
        assert tokenizer.decode(prompts[0]) == "[Be brief\n\nHello]"
        with pytest.raises(openai.BadRequestError, match="how this model writes calls"):
            chat(server, False, tools=TOOLS)


def test_a_tokenizers_own_response_template_is_used_for_another_dialect(script):
    tokenizer = chat_tokenizer("{{ tools | tojson }}{{ messages | tojson }}<|turn|>", marks=())
    calls = {"open": "CALL", "close": "DONE", "content": "json", "repeats": True}
    tokenizer.response_template = {"start_anchor": "<|turn|>", "fields": {"content": {}, "tool_calls": calls}}
    with serving(tokenizer=tokenizer) as server:
        script(tokenizer, 'So CALL{"name": "clock", "arguments": {}}DONE')
        assert calls_of(answer := chat(server, True, tools=TOOLS)) == [("clock", {})]
        assert answer.choices[0].message.content == "So"
