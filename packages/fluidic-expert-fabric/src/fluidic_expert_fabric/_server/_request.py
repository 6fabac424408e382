"""The one request and the one stream of events, to which each API is a translation."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

# Some chat templates take a time that grows with the square of the messages.
MOST_ITEMS = 4096
Json: TypeAlias = dict[str, Any]
Reason: TypeAlias = Literal["stop", "length", "tool_calls"]


def containers_in(value: Any) -> Iterator[Json | list[Any]]:
    """All objects and lists in a JSON value."""
    waiting = [value] if isinstance(value, dict | list) else []
    while waiting:
        yield (container := waiting.pop())
        inner = container.values() if isinstance(container, dict) else container
        waiting += [each for each in inner if type(each) in (dict, list)]


class Refusal(ValueError):
    """Why a request gets no answer, with the HTTP status for that."""

    def __init__(self, message: str, status: int = 400, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code


@dataclass(frozen=True)
class Sampling:
    """None stands for the model's own setting."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0
    frequency_penalty: float = 0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None


@dataclass(frozen=True)
class Chat:
    """Messages and tools as transformers' templates take them, with text as content and dicts as arguments.

    Attributes:
        tool_choice: "auto", "none" or "required".
        only_tool: the one tool that may be called.
        continues: whether the last message is the start of the answer.
        is_parsed: whether reasoning and calls are taken out of the answer's text.
    """

    messages: Sequence[Json]
    tools: Sequence[Json] = ()
    tool_choice: str = "auto"
    only_tool: str | None = None
    parallel_calls: bool = True
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    continues: bool = False
    is_parsed: bool = True


@dataclass(frozen=True)
class Request:
    """It has `n` choices for each prompt, numbered from 0.

    Attributes:
        logprobs: how many of the likeliest tokens come with each one's score, or None for no scores.
        echo: whether a choice starts with its prompt.
        schema: a JSON schema for the answer.
    """

    prompts: Sequence[Chat | str | list[int]]
    sampling: Sampling = Sampling()
    max_tokens: int | None = None
    min_tokens: int = 0
    n: int = 1
    stop: Sequence[str] = ()
    stop_ids: Sequence[int] = ()
    ignore_eos: bool = False
    logprobs: int | None = None
    echo: bool = False
    schema: Json | None = None


class Text(NamedTuple):
    text: str


class Reasoning(NamedTuple):
    text: str


class Call(NamedTuple):
    """A whole call of a tool. `arguments` is a JSON object's text."""

    id: str
    name: str
    arguments: str


class Score(NamedTuple):
    """A token's bytes and log-probability, and those of the likeliest. A prompt's first token has none.

    Attributes:
        offset: where it starts in a text that has no marks taken out.
        is_text: whether it is no such mark.
    """

    token: bytes
    logprob: float | None
    likeliest: list[tuple[bytes, float]]
    offset: int
    is_text: bool


class End(NamedTuple):
    """A choice's last event. `stop` is the stop string that has ended it."""

    reason: Reason
    tokens: int
    cached_tokens: int
    reasoning_tokens: int
    stop: str | None


Event: TypeAlias = Text | Reasoning | Call | Score | End | Refusal
