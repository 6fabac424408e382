"""Finding reasoning and calls in an answer's text, by one of transformers' response templates."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from fluidic_expert_fabric._server._request import Json
from fluidic_expert_fabric._server._vocabulary import Vocabulary

CALLS = "tool_calls"


class Markup:
    """A first parser only cuts each call out, with its marks, and a second reads it. So a bad one can stay text.

    Making a parser does not touch the tokenizer, so any thread may.

    Args:
        prefix: what the prompt has written of the answer.

    Attributes:
        marks: the added tokens that the template knows.
    """

    def __init__(
        self, tokenizer: Any, vocabulary: Vocabulary, template: Json, tools: Sequence[Json], prefix: str
    ) -> None:
        self._tokenizer, self._tools, self._prefix = tokenizer, list(tools), prefix
        known = json.dumps(template, ensure_ascii=False).replace("\\", "")
        self.marks = {number for number, text in vocabulary.added.items() if text.strip() and text in known}
        self._template, self._calls = template, template["fields"].get(CALLS)
        if self._calls:
            opening, closing = _pattern(self._calls, "open"), _pattern(self._calls, "close")
            whole = {"content_args": {"strip": False}, "transform": ["{opening}", "{content}", "{closing}"]}
            marks = {"open_pattern": f"(?P<opening>{opening})(?P<closing>)", "close_pattern": f"(?P<closing>{closing})"}
            self._template = template | {"fields": template["fields"] | {CALLS: marks | whole}}

    def parser(self) -> Any:
        return self._tokenizer.get_response_parser(self._template, prefix=self._prefix)

    def calls_in(self, opening: str, body: str, closing: str) -> list[tuple[str, str]]:
        """The names and the JSON texts of the arguments. It is empty unless all of this is whole calls."""
        tag = self._calls.get("content_args", {}).get("tag_pattern")
        if not self._tools or (tag and (not closing or re.sub(tag, "", body, flags=re.DOTALL).strip())):
            return []
        template = {"start_anchor": "\0", "fields": {CALLS: self._calls | {"repeats": False}}}
        parser = self._tokenizer.get_response_parser(template, prefix="", tools=self._tools)
        with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
            parser.feed(opening + body + closing)
            found = parser.finalize()[0][CALLS]
            return list(map(_name_and_arguments, found if isinstance(found, list) else [found]))
        return []


def _pattern(field: Json, side: str) -> str:
    literals = field.get(side, [])
    choices = map(re.escape, [literals] if isinstance(literals, str) else literals)
    return str(field.get(f"{side}_pattern") or "|".join(choices) or "(?!)")


def _name_and_arguments(found: Json) -> tuple[str, str]:
    call = found.get("function", found)
    name, arguments = call["name"], call.get("arguments", call.get("parameters")) or {}
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    if not (name.encode() and isinstance(arguments, dict)):
        raise ValueError("It is no call.")
    return name, json.dumps(arguments, ensure_ascii=False, allow_nan=False).encode(errors="backslashreplace").decode()
