"""OpenAI's /v1/responses, without stored conversations."""

import itertools
import json
from collections.abc import Iterator
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field

from fluidic_expert_fabric._server._http._completions import described
from fluidic_expert_fabric._server._http._fields import (
    Body,
    Count,
    Effort,
    Fields,
    Function,
    Likeliest,
    Many,
    Name,
    Stop,
    Stops,
    call_of,
    schema_of,
    text_of,
)
from fluidic_expert_fabric._server._http._writer import Writer, new_id
from fluidic_expert_fabric._server._request import (
    Call,
    Chat,
    End,
    Event,
    Json,
    Reasoning,
    Refusal,
    Request,
    Score,
    Text,
)

# OpenAI runs these itself. Agents offer them in every request, and work without them.
_SKIPPED_TOOLS = "web_search", "image_generation", "tool_search"
_ONE_STRING = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class _Item(Fields):
    type: Literal[
        "message", "reasoning", "function_call", "function_call_output", "custom_tool_call", "custom_tool_call_output"
    ] = "message"
    role: Literal["system", "developer", "user", "assistant"] = "user"
    content: str | Many[Json] = ""
    summary: Many[Json] = Field(default_factory=list)
    call_id: str = ""
    name: Name | None = None
    namespace: Name | None = None
    arguments: str = ""
    input: str = ""
    output: str | Many[Json] = ""


class _Offer(Fields):
    type: str
    name: Name | None = None
    tools: Many[Json] = Field(default_factory=list)
    format: Json = Field(default_factory=dict)


class _Offered(NamedTuple):
    """A tool, and what the client calls it."""

    tool: Json
    names: Json
    is_custom: bool


class _TextOptions(Fields):
    format: Json = Field(default_factory=dict)


class ResponseBody(Body):
    unsupported = {  # noqa: RUF012
        **Body.unsupported,
        **dict.fromkeys(("previous_response_id", "conversation", "background", "prompt"), ()),
        **dict.fromkeys(("max_tokens", "max_completion_tokens", "response_format", "reasoning_effort"), ()),
        "n": (1,),
    }
    input: str | Annotated[Many[_Item], Field(min_length=1)]
    instructions: str | None = None
    max_output_tokens: Count | None = None
    tools: Many[Json] = Field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | Json = "auto"
    parallel_tool_calls: bool = True
    reasoning: Effort = Effort()
    text: _TextOptions = _TextOptions()
    include: Many[str] = Field(default_factory=list)
    top_logprobs: Likeliest = 0
    stop: Stop | Stops = ""

    def request(self) -> Request:
        choice, only = self.tool_choice, None
        if not isinstance(choice, str):
            if choice.get("type") not in ("function", "custom"):
                raise Refusal("tool_choice can name only a function or a custom tool.", param="tool_choice")
            only = _full_name(choice.get("namespace"), choice.get("name"))
            choice = "required"
        tools = [each.tool for each in self.offered().values()]
        chat = Chat(
            self._messages(),
            tools,
            choice,
            only,
            self.parallel_tool_calls,
            self.template_variables(self.reasoning.effort),
        )
        scores = self.top_logprobs if self.top_logprobs or "message.output_text.logprobs" in self.include else None
        schema = schema_of(self.text.format, "text.format")
        return self.asking([chat], self.stop, max_tokens=self.max_output_tokens, logprobs=scores, schema=schema)

    def offered(self) -> dict[str, _Offered]:
        """By the names that the model sees."""
        return dict(_offered(self.tools, None))

    def _messages(self) -> list[Json]:
        messages: Many[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        items = enumerate([_Item(content=self.input)] if isinstance(self.input, str) else self.input)
        for is_own, some in itertools.groupby(items, lambda each: _is_the_models(each[1])):
            placed = [(f"input.{number}", item) for number, item in some]
            messages += [_turn_of(placed)] if is_own else itertools.starmap(_message_of, placed)
        return messages


def _is_the_models(item: _Item) -> bool:
    return item.role == "assistant" if item.type == "message" else not item.type.endswith("_output")


def _message_of(place: str, item: _Item) -> Json:
    if item.type != "message":
        return {"role": "tool", "content": text_of(item.output, place), "tool_call_id": item.call_id}
    return {"role": "system" if item.role == "developer" else item.role, "content": text_of(item.content, place)}


def _turn_of(items: list[tuple[str, _Item]]) -> Json:
    """All that the model has said in one turn is one message."""
    texts, thoughts, calls = [], [], []
    for place, item in items:
        if item.type == "message":
            texts.append(text_of(item.content, place))
        elif item.type == "reasoning":
            parts = item.content or item.summary
            thoughts.append(
                text_of(parts if isinstance(parts, str) else [one | {"type": "text"} for one in parts], place)
            )
        elif item.name is None:
            raise Refusal(f"{place} is a call without a name. Correct it.", param=place)
        else:
            arguments = item.arguments if item.type == "function_call" else {"input": item.input}
            calls.append(call_of(item.call_id, _full_name(item.namespace, item.name), arguments))
    more = {"reasoning_content": "".join(thoughts), "tool_calls": calls}
    return {"role": "assistant", "content": "\n\n".join(texts)} | {key: each for key, each in more.items() if each}


def _full_name(namespace: object, name: object) -> str:
    return f"{namespace}__{name}" if namespace else str(name)


def _offered(tools: list[Json], namespace: str | None) -> Iterator[tuple[str, _Offered]]:
    for number, given in enumerate(tools):
        offer = _Offer.of(given, "tools", number)
        if offer.type == "namespace" and namespace is None:
            yield from _offered(offer.tools, offer.name or "")
        elif offer.type in ("function", "custom"):
            function = Function.of(given, "tools", number)
            names = {"name": function.name} | ({"namespace": namespace} if namespace else {})
            function.name = _full_name(namespace, function.name)
            if offer.type == "custom":
                function.parameters = _ONE_STRING
                if grammar := offer.format.get("definition"):
                    function.description += f"\nThe input must follow this grammar:\n{grammar}"
            yield function.name, _Offered(function.tool(), names, offer.type == "custom")
        elif not offer.type.startswith(_SKIPPED_TOOLS):
            raise Refusal(f"This server has no tool of the type {offer.type[:50]}. Leave it out.", param="tools")


class ResponseWriter(Writer):
    prefix = "resp_"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._output: list[Json] = []
        self._scores: list[Json] = []
        self._open: type | None = None
        self._numbers, self._offered = itertools.count(), self.body.offered()

    def start(self) -> Iterator[Json]:
        for kind in "created", "in_progress":
            yield {"type": f"response.{kind}", "response": self.whole()}

    def heartbeat(self) -> str:
        """Codex does not count a comment as a sign of life."""
        return self.frame({"type": "response.in_progress", "response": self.whole() | {"output": [], "tools": []}})

    def add(self, number: int, event: Event) -> Iterator[Json]:
        if isinstance(event, Score):
            self._scores = [*self._scores, described(event)] if event.is_text else []
            return
        if self._open is not type(event):
            yield from self._close(event)
        if isinstance(event, Call):
            yield from self._call(event)
        elif isinstance(event, Text | Reasoning):
            yield from self._text(event)

    def finish(self) -> str:
        response = self.whole()
        return self.frame({"type": f"response.{response['status']}", "response": response})

    def fail(self, refusal: Refusal) -> str:
        failure = {"status": "failed", "error": {"code": "server_error", "message": str(refusal)}}
        return self.frame({"type": "response.failed", "response": self.whole() | failure})

    def frame(self, data: Json) -> str:
        return super().frame(data | {"sequence_number": next(self._numbers)})

    def whole(self) -> Json:
        body, is_cut = self.body, self.ends and self.ends[0].reason == "length"
        usage = {
            "input_tokens": self.prompt_tokens,
            "input_tokens_details": {"cached_tokens": self.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": self.new_tokens,
            "output_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
            "total_tokens": self.prompt_tokens + self.new_tokens,
        }
        echoed = (
            "instructions",
            "max_output_tokens",
            "parallel_tool_calls",
            "temperature",
            "top_p",
            "tool_choice",
            "tools",
        )
        return {name: getattr(body, name) for name in echoed} | {
            "id": self.id,
            "object": "response",
            "created_at": self.created,
            "model": self.model,
            "status": "incomplete" if is_cut else "completed" if self.ends else "in_progress",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "error": None,
            "output": self._output,
            "store": False,
            "usage": usage if self.ends else None,
        }

    def _text(self, event: Text | Reasoning) -> Iterator[Json]:
        if self._open is None:
            self._open = type(event)
            if isinstance(event, Text):
                item: Json = {"id": new_id("msg_"), "type": "message", "role": "assistant"}
                part: Json = {"type": "output_text", "annotations": [], "logprobs": []}
            else:
                item, part = {"id": new_id("rs_"), "type": "reasoning", "summary": []}, {"type": "reasoning_text"}
            yield self._added(item | {"content": []})
            self._output[-1]["content"].append(part | {"text": ""})
            yield self._about("content_part.added", content_index=0, part=self._output[-1]["content"][0])
        (part,), scores, self._scores = self._output[-1]["content"], self._scores, []
        part["text"] += event.text
        part.get("logprobs", []).extend(scores)
        yield self._about(f"{part['type']}.delta", content_index=0, delta=event.text, logprobs=scores)

    def _close(self, event: Event) -> Iterator[Json]:
        if self._open is not None:
            (part,), self._open = self._output[-1]["content"], None
            scores = part.get("logprobs", [])
            yield self._about(f"{part['type']}.done", content_index=0, text=part["text"], logprobs=scores)
            yield self._about("content_part.done", content_index=0, part=part)
            yield self._done("incomplete" if isinstance(event, End) and event.reason == "length" else "completed")

    def _call(self, call: Call) -> Iterator[Json]:
        _, names, is_custom = self._offered.get(call.name, (None, {"name": call.name}, False))
        kind, key, value = "function_call", "arguments", call.arguments
        if is_custom:
            kind, key, value = "custom_tool_call", "input", str(json.loads(value).get("input", ""))
        yield self._added({"id": new_id("fc_"), "type": kind, "call_id": call.id, **names, key: ""})
        self._output[-1][key] = value
        yield self._about(f"{kind}_{key}.delta", delta=value)
        yield self._about(f"{kind}_{key}.done", name=names["name"], **{key: value})
        yield self._done("completed")

    def _added(self, item: Json) -> Json:
        self._output.append(item | {"status": "in_progress"})
        return self._about("output_item.added", item=self._output[-1])

    def _done(self, status: str) -> Json:
        self._output[-1]["status"] = status
        return self._about("output_item.done", item=self._output[-1])

    def _about(self, kind: str, **more: Any) -> Json:
        place = {"output_index": len(self._output) - 1, "item_id": self._output[-1]["id"]}
        return {"type": f"response.{kind}", **place, **more}
