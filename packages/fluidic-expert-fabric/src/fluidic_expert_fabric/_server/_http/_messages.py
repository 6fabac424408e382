"""Anthropic's /v1/messages."""

import json
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field

from fluidic_expert_fabric._server._http._fields import (
    Body,
    Count,
    Fields,
    Function,
    Many,
    Name,
    Stops,
    call_of,
    schema_of,
    text_of,
)
from fluidic_expert_fabric._server._http._writer import Writer, kind_of
from fluidic_expert_fabric._server._request import Call, Chat, End, Event, Json, Reasoning, Refusal, Request, Text

# Claude Code starts with such a block. It differs in every request, so no prefix would ever be in the cache.
_BILLING = "x-anthropic-billing-header:"
# Anthropic runs these itself. Agents offer them in every request, and work without them.
_SKIPPED_TOOLS = "web_search", "web_fetch", "tool_search"
_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


def anthropic_error(refusal: Refusal) -> Json:
    kind = "request_too_large" if refusal.status == 413 else kind_of(refusal, "api_error")
    return {"type": "error", "error": {"type": kind, "message": str(refusal)}}


class _Block(Fields):
    type: Literal["text", "thinking", "redacted_thinking", "tool_use", "tool_result"]
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: Name = "unnamed"
    input: Json = Field(default_factory=dict)
    tool_use_id: str = ""
    content: str | Many[Json] = ""
    is_error: bool = False


class _Message(Fields):
    role: Literal["system", "user", "assistant"]
    content: str | Many[_Block]

    def messages(self, place: str) -> Iterator[Json]:
        blocks = [_Block(type="text", text=self.content)] if isinstance(self.content, str) else self.content
        results = [each for each in blocks if each.type == "tool_result"]
        for each in results:
            content = "Error: " * each.is_error + text_of(each.content, place)
            yield {"role": "tool", "content": content, "tool_call_id": each.tool_use_id}
        texts = [each.text for each in blocks if each.type == "text"]
        if self.role == "system":
            texts = [each.partition("\n")[2] if each.startswith(_BILLING) else each for each in texts]
        more = {
            "reasoning_content": "".join(each.thinking for each in blocks),
            "tool_calls": [call_of(each.id, each.name, each.input) for each in blocks if each.type == "tool_use"],
        }
        if any(texts) or not (results or self.role == "system"):
            content = "\n".join(filter(None, texts))
            yield {"role": self.role, "content": content} | {key: each for key, each in more.items() if each}


class _ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class _Thinking(Fields):
    type: str


class _Output(Fields):
    effort: str | None = None
    format: Json = Field(default_factory=dict)


class MessageBody(Body):
    unsupported = {  # noqa: RUF012
        **Body.unsupported,
        **dict.fromkeys(("mcp_servers", "container", "stop", "response_format", "logprobs"), ()),
        "n": (1,),
    }
    messages: Annotated[Many[_Message], Field(min_length=1)]
    system: str | Many[_Block] = ""
    max_tokens: Count | None = None
    stop_sequences: Stops = Field(default_factory=list)
    tools: Many[Json] = Field(default_factory=list)
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: _Thinking | None = None
    output_config: _Output = _Output()
    output_format: Json = Field(default_factory=dict)

    def request(self) -> Request:
        choice, messages = self.tool_choice, list(_Message(role="system", content=self.system).messages("system"))
        for number, each in enumerate(self.messages):
            messages += each.messages(f"messages.{number}")
        if messages and messages[-1] == {"role": "assistant", "content": ""}:
            messages.pop()
        if not messages:
            raise Refusal("The messages are empty. Give some text.", param="messages")
        chat = Chat(
            messages,
            list(self._tools()),
            "required" if choice.type in ("any", "tool") else choice.type,
            choice.name if choice.type == "tool" else None,
            not choice.disable_parallel_tool_use,
            self.template_variables(
                self.output_config.effort, self.thinking.type != "disabled" if self.thinking else None
            ),
            continues=messages[-1]["role"] == "assistant",
        )
        schema = schema_of(self.output_config.format or self.output_format, "output_config.format")
        return self.asking([chat], self.stop_sequences, max_tokens=self.max_tokens, schema=schema)

    def _tools(self) -> Iterator[Json]:
        for number, given in enumerate(self.tools):
            if (kind := str(given.get("type") or "custom")) == "custom":
                yield Function.of(given | {"parameters": given.get("input_schema")}, "tools", number).tool()
            elif not kind.startswith(_SKIPPED_TOOLS):
                raise Refusal(
                    f"A tool has the type {kind[:50]}. Give it only a name, a description and an input_schema.",
                    param="tools",
                )


class MessageWriter(Writer):
    prefix = "msg_"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._blocks: list[Json] = []
        self._open: type | None = None

    def start(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self.whole()}

    def heartbeat(self) -> str:
        return self.frame({"type": "ping"})

    def add(self, number: int, event: Event) -> Iterator[Json]:
        if self._open is not None and (self._open is not type(event) or isinstance(event, Call)):
            self._open = None
            yield self._about("stop")
        if isinstance(event, Call):
            yield self._begin(event, {"type": "tool_use", "id": event.id, "name": event.name, "input": {}})
            self._blocks[-1]["input"] = json.loads(event.arguments)
            yield self._about("delta", delta={"type": "input_json_delta", "partial_json": event.arguments})
        elif isinstance(event, Text | Reasoning):
            key = "text" if isinstance(event, Text) else "thinking"
            if self._open is None:
                yield self._begin(event, {"type": key, key: ""} | ({"signature": ""} if key == "thinking" else {}))
            self._blocks[-1][key] += event.text
            yield self._about("delta", delta={"type": f"{key}_delta", key: event.text})

    def finish(self) -> str:
        whole = self.whole()
        delta = {key: whole[key] for key in ("stop_reason", "stop_sequence")}
        last = {"type": "message_delta", "delta": delta, "usage": whole["usage"]}, {"type": "message_stop"}
        return "".join(map(self.frame, last))

    def fail(self, refusal: Refusal) -> str:
        return self.frame(anthropic_error(refusal))

    def whole(self) -> Json:
        end: End | None = self.ends.get(0)
        return {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": self._blocks,
            "stop_reason": end and ("stop_sequence" if end.stop else _REASONS[end.reason]),
            "stop_sequence": end and end.stop,
            "usage": {
                "input_tokens": self.prompt_tokens - self.cached_tokens,
                "cache_read_input_tokens": self.cached_tokens,
                "cache_creation_input_tokens": 0,
                "output_tokens": self.new_tokens,
            },
        }

    def _begin(self, event: Event, block: Json) -> Json:
        self._open = type(event)
        self._blocks.append(block)
        return self._about("start", content_block=block)

    def _about(self, kind: str, **more: Any) -> Json:
        return {"type": f"content_block_{kind}", "index": len(self._blocks) - 1, **more}
