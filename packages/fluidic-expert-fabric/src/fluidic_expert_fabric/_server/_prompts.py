"""From a conversation to token ids, in which only the template's own control tokens are tokens."""

import inspect
import json
import re
import sys
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from typing import Any

from transformers.utils.chat_template_utils import encode_marked_chat, mark_control_tokens

from fluidic_expert_fabric._server._dialects import ARGUMENTS, dialect_of
from fluidic_expert_fabric._server._request import Chat, Json, Refusal

_PROBE = "probe_5f3a"
_USER = {"role": "user", "content": "a"}
_REASONING_KEYS = "reasoning_content", "reasoning", "thinking"
_SLICE = 1 << 16
# What transformers puts around a control token that is text. One alone only keeps its neighbours apart.
_START, _, _END = mark_control_tokens("a", re.compile("a"))
_ESCAPED = re.compile(rf"\\({ascii(_START)[2:-1]}|{ascii(_END)[2:-1]})")


def too_long(tokens: int | str, context: int) -> Refusal:
    """Clients know it by these words."""
    return Refusal(
        f"This model's maximum context length is {context} tokens, but the prompt is too long: it has {tokens} tokens, "
        "and the answer needs room too. Shorten it.",
        code="context_length_exceeded",
    )


class Prompts:
    """What a template would drop in silence is put where it shows."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        tokenizer.model_max_length = sys.maxsize  # or it would warn of a prompt that is refused anyway
        templates = tokenizer.chat_template or ""
        self.template: str = "".join(templates.values()) if isinstance(templates, dict) else templates
        self.dialect = dialect_of(self.template)
        added = tokenizer.added_tokens_decoder.values()
        controls = [each.content for each in added if each.special or each.content.strip() in self.template]
        controls = sorted(filter(str.strip, controls), key=len, reverse=True)
        self._controls = re.compile("|".join(map(re.escape, controls)) or "(?!)")
        self._reserved = {*inspect.signature(tokenizer.apply_chat_template).parameters, "messages", "conversations"}
        self._reserved.discard("documents")

        system, reply = {"role": "system", "content": _PROBE}, {"role": "assistant", "content": "b"}
        self._shows_system = self._shows([system, _USER])
        self._shows_later_system = self._shows([_USER, reply, system, _USER])
        schema = {"type": "object", "properties": {}}
        tool = {"type": "function", "function": {"name": _PROBE, "description": "", "parameters": schema}}
        self._shows_tools = self._shows([_USER], [tool])
        # Some add the arguments to a string.
        self._arguments_as = next((kind for kind in (dict, str) if self._shows(_with_call(kind))), None)

    def ids_of(self, prompt: Chat | str | list[int], context: int) -> list[int]:
        """In a plain text, control tokens are tokens."""
        if isinstance(prompt, list):
            return prompt
        if isinstance(prompt, Chat) and not self.template and not prompt.is_parsed:
            text = "\n\n".join(each["content"] for each in prompt.messages)
            self._refuse_long(text, context)
            return list(self._tokenizer.encode(text, split_special_tokens=True))
        text = prompt if isinstance(prompt, str) else self._text_of(prompt)
        self._refuse_long(text, context)
        if isinstance(prompt, Chat):
            return list(encode_marked_chat(self._tokenizer, text))
        ids, first = list(self._tokenizer.encode(text)), self._tokenizer.bos_token
        return ids[1:] if first and text.startswith(first) and len(ids) > 1 and ids[0] == ids[1] else ids

    def _refuse_long(self, text: str, context: int) -> None:
        """Before the whole text is encoded, which takes far more memory than it does."""
        count = 0
        for start in range(0, len(text) if len(text) > max(_SLICE, 6 * context) else 0, _SLICE):
            count += len(self._tokenizer.encode(text[start : start + _SLICE], add_special_tokens=False))
            if count > 2 * context:
                raise too_long(f"more than {context}", context)

    def _text_of(self, chat: Chat) -> str:
        if not self.template:
            raise Refusal("This model has no chat template. Use an instruction-tuned one, or /v1/completions.")
        if reserved := self._reserved.intersection(chat.template_kwargs):
            raise Refusal(
                f"chat_template_kwargs cannot set {min(reserved)}. Leave it out.", param="chat_template_kwargs"
            )
        tools = self._marked(list(chat.tools)) if chat.tool_choice != "none" else []
        messages = self._marked(list(chat.messages))
        if tools and not self._shows_tools:
            first = next((n for n, each in enumerate(messages) if each["role"] != "system"), len(messages))
            messages.insert(first, {"role": "system", "content": self._explained(tools)})
        messages = self._with_calls_shown(self._with_system_shown(messages))
        try:
            text = self._render(messages, tools, chat.continues, self._marked(dict(chat.template_kwargs)))
        except Exception as error:  # a template is a program, and may raise anything
            raise Refusal(f"The model's chat template refuses these messages: {error}", param="messages") from None
        # A template that prints a list as Python does has escaped the marks.
        return _ESCAPED.sub(lambda found: chr(int(found[1][1:], 16)), text)

    def _render(self, messages: list[Json], tools: Any, continues: bool, variables: Mapping[str, Any]) -> str:
        how = {"add_generation_prompt": not continues, "continue_final_message": continues, "tokenize": False}
        return str(self._tokenizer.apply_chat_template(messages, tools=tools or None, **how, **variables))

    def _shows(self, messages: list[Json], tools: Any = None) -> bool:
        try:
            return _PROBE in self._render(messages, tools, False, {})
        except Exception:
            return False

    def _marked(self, value: Any, is_free: bool = False) -> Any:
        """transformers' own option would leave out the keys, and would mark the calls that we write too.

        Args:
            is_free: whether the client chooses the keys, which some templates write as tags.
        """
        if isinstance(value, list):
            return [self._marked(each, is_free) for each in value]
        if not isinstance(value, dict):
            marked = mark_control_tokens(value, self._controls)
            return _ESCAPED.sub(rf"\\{_END}\1", marked) if isinstance(marked, str) else marked
        marked = {}
        for key, each in value.items():
            is_tag = is_free and self._controls.search(f"<{key}></{key}>") is not None
            own = f"{_END}{self._marked(key)}{_START}" if is_tag else self._marked(key)
            marked[own] = self._marked(each, is_free or key in ("parameters", "arguments"))
        return marked

    def _explained(self, tools: Sequence[Json]) -> str:
        if ARGUMENTS not in self.dialect.call:
            raise Refusal("This model's chat template has no place for tools. Leave them out.", param="tools")
        listed = "\n".join(json.dumps(each["function"], ensure_ascii=False) for each in tools)
        example = self.dialect.written([("tool_name", '{"parameter": "value"}')])
        return f"You can call these tools:\n{listed}\n\nWrite a call exactly like this:\n{example}"

    def _with_system_shown(self, messages: list[Json]) -> list[Json]:
        """An instruction for which the template has no place becomes part of the user's turn."""
        turns: list[list[Json]] = []
        is_first, was_moved = True, False
        for message in messages:
            is_first &= (is_system := message["role"] == "system")
            is_moved = is_system and not (self._shows_system if is_first else self._shows_later_system)
            role = "user" if is_moved else message["role"]
            joins = role == "system" or (role == "user" and (is_moved or was_moved))
            if not (joins and turns and turns[-1][0]["role"] == role):
                turns.append([])
            turns[-1].append(message | {"role": role})
            was_moved = is_moved
        return [turn[0] | {"content": "\n\n".join(each["content"] for each in turn)} for turn in turns]

    def _with_calls_shown(self, messages: list[Json]) -> list[Json]:
        if self.dialect.between is None:
            messages = _one_call_each(messages)
        names: dict[str, str] = {}
        for message in messages:
            calls = message.get("tool_calls", [])
            if reasoning := message.get("reasoning_content"):
                message |= dict.fromkeys(_REASONING_KEYS, reasoning)
                if calls and self.dialect.answer:  # gpt-oss has one place for both
                    message |= {"thinking": f"{reasoning}\n{message['content']}".strip(), "content": ""}
            if message["role"] == "tool" and message.get("tool_call_id") in names:
                message.setdefault("name", names[message["tool_call_id"]])
            names |= {call["id"]: call["function"]["name"] for call in calls}
            for function in (call["function"] for call in calls if self._arguments_as is not dict):
                function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
            if calls and self._arguments_as is None:
                if ARGUMENTS not in self.dialect.call:
                    raise Refusal(
                        "This model's chat template has no place for calls. Leave them out.", param="messages"
                    )
                functions = [call["function"] for call in message.pop("tool_calls")]
                message["content"] += self.dialect.written([(each["name"], each["arguments"]) for each in functions])
        return messages


def _with_call(arguments_as: type) -> list[Json]:
    call = {"id": "call12345", "type": "function", "function": {"name": "f", "arguments": {"key": _PROBE}}}
    if arguments_as is str:
        call["function"] = {"name": "f", "arguments": json.dumps({"key": _PROBE})}
    result = {"role": "tool", "content": "c", "tool_call_id": call["id"], "name": "f"}
    return [_USER, {"role": "assistant", "content": "", "tool_calls": [call]}, result]


def _one_call_each(messages: list[Json]) -> list[Json]:
    """Each call becomes a message of its own, just before its result, which the template takes to be of the last."""
    turns: list[list[Json]] = []
    unanswered: defaultdict[str, deque[list[Json]]] = defaultdict(deque)
    for message in messages:
        if message["role"] == "tool" and (waiting := unanswered[message.get("tool_call_id", "")]):
            waiting.popleft().append(message)
            continue
        if message["role"] != "tool":
            unanswered.clear()
        for number, call in enumerate(calls := message.get("tool_calls", ())):
            turns.append([({"role": "assistant", "content": ""} if number else message) | {"tool_calls": [call]}])
            unanswered[call["id"]].append(turns[-1])
        if not calls:
            turns.append([message])
    return [each for turn in turns for each in turn]
