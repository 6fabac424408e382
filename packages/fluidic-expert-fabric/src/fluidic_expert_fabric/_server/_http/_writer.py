"""What an API must say to turn a request's events into its answer."""

import json
import secrets
import time
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from fluidic_expert_fabric._server._request import End, Event, Json, Refusal

_KINDS = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 429: "rate_limit_error"}


def openai_error(refusal: Refusal) -> Json:
    kind = kind_of(refusal, "server_error")
    return {"error": {"message": str(refusal), "type": kind, "param": refusal.param, "code": refusal.code}}


def kind_of(refusal: Refusal, own_fault: str) -> str:
    return own_fault if refusal.status >= 500 else _KINDS.get(refusal.status, "invalid_request_error")


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


class Writer:
    """It gets all events whether or not they are streamed, so the two forms of an answer cannot differ.

    Args:
        prompt_tokens: of each choice, of which `n` share a prompt.
    """

    prefix: ClassVar[str]

    def __init__(self, body: Any, model: str, prompt_tokens: Sequence[int], n: int) -> None:
        self.body, self.model, self.choices, self.n = body, model, len(prompt_tokens), n
        self.id, self.created, self.prompt_tokens = new_id(self.prefix), int(time.time()), sum(prompt_tokens[::n])
        self.ends: dict[int, End] = {}

    @property
    def new_tokens(self) -> int:
        return sum(each.tokens for each in self.ends.values())

    @property
    def cached_tokens(self) -> int:
        return sum(each.cached_tokens for number, each in self.ends.items() if number % self.n == 0)

    @property
    def reasoning_tokens(self) -> int:
        return sum(each.reasoning_tokens for each in self.ends.values())

    def start(self) -> Iterator[Json]:
        yield from ()

    def add(self, number: int, event: Event) -> Iterator[Json]:
        """An End is in `ends` already."""
        raise NotImplementedError

    def heartbeat(self) -> str:
        return ": waiting\n\n"

    def finish(self) -> str:
        raise NotImplementedError

    def fail(self, refusal: Refusal) -> str:
        return self.frame(openai_error(refusal))

    def whole(self) -> Json:
        raise NotImplementedError

    def frame(self, data: Json) -> str:
        """In ASCII, since some clients end a line at any of Unicode's line breaks."""
        return (f"event: {data['type']}\n" if "type" in data else "") + f"data: {json.dumps(data)}\n\n"
