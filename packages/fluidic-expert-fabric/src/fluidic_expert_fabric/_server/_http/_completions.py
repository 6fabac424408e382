"""OpenAI's /v1/completions and /v1/chat/completions."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field, StrictInt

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
from fluidic_expert_fabric._server._http._writer import Writer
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

_Ids = Annotated[list[StrictInt], Field(fail_fast=True)]


class _StreamOptions(Fields):
    include_usage: bool = False


class _Body(Body):
    n: Annotated[int, Field(ge=1, le=128)] = 1
    stop: Stop | Stops = ""
    response_format: Json = Field(default_factory=dict)
    stream_options: _StreamOptions = _StreamOptions()

    def asking(self, *arguments: Any, **more: Any) -> Request:
        return super().asking(*arguments, n=self.n, schema=schema_of(self.response_format, "response_format"), **more)


class CompletionBody(_Body):
    unsupported = {**Body.unsupported, "suffix": (), "best_of": (1,)}  # noqa: RUF012
    prompt: str | Annotated[_Ids | Many[str] | Many[_Ids], Field(min_length=1)]
    max_tokens: Count = 16
    logprobs: Likeliest | None = None
    echo: bool = False

    def request(self) -> Request:
        prompts: Any = [self.prompt] if isinstance(self.prompt, str) or isinstance(self.prompt[0], int) else self.prompt
        return self.asking(prompts, self.stop, max_tokens=self.max_tokens, logprobs=self.logprobs, echo=self.echo)


class _Called(Fields):
    name: Name
    arguments: str | Json = ""


class _ToolCall(Fields):
    id: str = ""
    function: _Called


class _Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Many[Json] = ""
    reasoning_content: str = ""
    reasoning: str = ""
    tool_calls: Many[_ToolCall] = Field(default_factory=list)
    tool_call_id: str = ""
    name: str = ""
    function_call: Json | None = None

    def message(self, number: int) -> Json:
        if self.function_call:
            raise Refusal(f"messages.{number} has a function_call, the old form. Use tool_calls.", param="messages")
        calls = [call_of(each.id, each.function.name, each.function.arguments) for each in self.tool_calls]
        more = {
            "reasoning_content": self.reasoning_content or self.reasoning,
            "tool_calls": calls,
            "tool_call_id": self.tool_call_id,
            "name": self.name,
        }
        role, content = "system" if self.role == "developer" else self.role, text_of(self.content, f"messages.{number}")
        return {"role": role, "content": content} | {key: each for key, each in more.items() if each}


class _Tool(Fields):
    type: Literal["function"] = "function"
    function: Function


class ChatBody(_Body):
    unsupported = {  # noqa: RUF012
        **Body.unsupported,
        **dict.fromkeys(("functions", "audio", "web_search_options", "echo"), ()),
        "modalities": (["text"],),
        "best_of": (1,),
    }
    messages: Annotated[Many[_Message], Field(min_length=1)]
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Likeliest = 0
    tools: Many[_Tool] = Field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | _Tool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    reasoning: Effort = Effort()
    documents: Many[Json] = Field(default_factory=list)
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    def request(self) -> Request:
        if not (self.add_generation_prompt or self.continue_final_message):
            raise Refusal("This server cannot honour add_generation_prompt alone. Set continue_final_message too.")
        variables = self.template_variables(self.reasoning_effort or self.reasoning.effort, self.reasoning.enabled)
        choice = self.tool_choice
        chat = Chat(
            [each.message(number) for number, each in enumerate(self.messages)],
            [each.function.tool() for each in self.tools],
            choice if isinstance(choice, str) else "required",
            None if isinstance(choice, str) else choice.function.name,
            self.parallel_tool_calls,
            ({"documents": self.documents} if self.documents else {}) | variables,
            self.continue_final_message,
        )
        most = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        logprobs = self.top_logprobs if self.logprobs or self.top_logprobs else None
        return self.asking([chat], self.stop, max_tokens=most, logprobs=logprobs)


class _Choices(Writer):
    """A chunk has one choice's new events, and the whole answer has all events of each."""

    kinds: tuple[str, str]

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.events: list[list[Event]] = [[] for _ in range(self.choices)]

    def add(self, number: int, event: Event) -> Iterator[Json]:
        self.events[number].append(event)
        # A score goes out with its token's text.
        if self.body.stream and not isinstance(event, Score):
            new, self.events[number] = self.events[number], []
            yield self.holding([self.choice(number, new)])

    def finish(self) -> str:
        usage = [self.holding([]) | {"usage": self._usage()}] if self.body.stream_options.include_usage else []
        return "".join(map(self.frame, usage)) + "data: [DONE]\n\n"

    def whole(self) -> Json:
        return self.holding([self.choice(*each) for each in enumerate(self.events)]) | {"usage": self._usage()}

    def holding(self, choices: list[Json]) -> Json:
        kind = self.kinds[self.body.stream]
        return {"id": self.id, "object": kind, "created": self.created, "model": self.model, "choices": choices}

    def choice(self, number: int, events: list[Event]) -> Json:
        scores = [each for each in events if isinstance(each, Score)]
        reason = events[-1].reason if isinstance(events[-1], End) else None
        logprobs = self.logprobs(number, scores) if scores else None
        return {"index": number, **self.said(number, events), "logprobs": logprobs, "finish_reason": reason}

    def said(self, number: int, events: list[Event]) -> Json:
        raise NotImplementedError

    def logprobs(self, number: int, scores: list[Score]) -> Json:
        raise NotImplementedError

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.new_tokens,
            "total_tokens": self.prompt_tokens + self.new_tokens,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
        }


class CompletionWriter(_Choices):
    prefix, kinds = "cmpl-", ("text_completion", "text_completion")

    def said(self, number: int, events: list[Event]) -> Json:
        return {"text": _joined(events, Text)}

    def logprobs(self, number: int, scores: list[Score]) -> Json:
        return {
            "tokens": [_shown(each.token) for each in scores],
            "token_logprobs": [each.logprob for each in scores],
            "top_logprobs": [None if each.logprob is None else _with_own(each) for each in scores],
            "text_offset": [each.offset for each in scores],
        }


class ChatWriter(_Choices):
    prefix, kinds = "chatcmpl-", ("chat.completion", "chat.completion.chunk")

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._calls = [0] * self.choices

    def start(self) -> Iterator[Json]:
        delta = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return (self.holding([{"index": number, **delta}]) for number in range(self.choices))

    def said(self, number: int, events: list[Event]) -> Json:
        text, reasoning = _joined(events, Text), _joined(events, Reasoning)
        said: Json = {"reasoning_content": reasoning, "reasoning": reasoning} if reasoning else {}
        if calls := [each for each in events if isinstance(each, Call)]:
            first, self._calls[number] = self._calls[number], self._calls[number] + len(calls)
            said["tool_calls"] = [
                {"id": each.id, "type": "function", "function": {"name": each.name, "arguments": each.arguments}}
                | ({"index": index} if self.body.stream else {})
                for index, each in enumerate(calls, first)
            ]
        if self.body.stream:
            return {"delta": said | ({"content": text} if text else {})}
        return {"message": {"role": "assistant", "content": text or (None if calls else ""), **said}}

    def logprobs(self, number: int, scores: list[Score]) -> Json:
        return {"content": list(map(described, scores))}


def described(score: Score) -> Json:
    def one(token: bytes, logprob: float | None) -> Json:
        return {"token": _shown(token), "logprob": logprob, "bytes": list(token)}

    return one(score.token, score.logprob) | {"top_logprobs": [one(*each) for each in score.likeliest]}


def _joined(events: list[Event], kind: type[Text | Reasoning]) -> str:
    return "".join(each.text for each in events if isinstance(each, kind))


def _shown(token: bytes) -> str:
    return token.decode(errors="backslashreplace")


def _with_own(score: Score) -> Json:
    """Of two tokens with one text, the likelier stays."""
    return {_shown(score.token): score.logprob} | {_shown(token): of for token, of in reversed(score.likeliest)}
