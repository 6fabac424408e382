"""From one choice's tokens to its events: text, reasoning and calls, cut at a stop string."""

import codecs
import itertools
import re
import secrets
from collections.abc import Callable, Sequence
from typing import Any

from fluidic_expert_fabric._server._markup import CALLS, Markup
from fluidic_expert_fabric._server._request import Call, Chat, Event, Reasoning, Request, Text
from fluidic_expert_fabric._server._vocabulary import Vocabulary

# No character. It keeps the parser from taking ordinary tokens for the control token that they spell.
_BREAK = "\ufdd3"
_REASONING_FIELDS = "reasoning_content", "reasoning", "thinking"


class Answer:
    """Call `add` for each token until it returns False, and then `close`.

    Attributes:
        stop: the stop string that has ended it.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        emit: Callable[[Event], None],
        request: Request,
        chat: Chat | None,
        markup: Markup | None,
    ) -> None:
        self.calls = self.reasoning_tokens = self._tokens = 0
        self.stop: str | None = None
        self._vocabulary, self._emit, self._request, self._markup = vocabulary, emit, request, markup
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._parser: Any = markup.parser() if markup else None
        self._marks = markup.marks if markup else set()
        self._spellings = tuple(vocabulary.added[each] for each in self._marks)
        self._drops_space = vocabulary.adds_space and chat is not None and not chat.continues
        self._is_one_call = chat is not None and not chat.parallel_calls
        self._field = "reasoning" if self._parser and self._parser.initial_events else "content"
        # The latest ordinary text, text that may begin a stop string, and white space that may end a part.
        self._recent = self._unsure = self._spaces = ""
        self._is_after_mark = self._field != "content"

    def is_text(self, token: int) -> bool:
        return token not in self._marks and token not in self._vocabulary.special

    def add(self, token: int) -> bool:
        self._tokens += 1
        if (is_mark := token in self._marks) or self.is_text(token):
            text = self._decoder.decode(self._vocabulary[token])
            if self._drops_space and text:
                text, self._drops_space = text.removeprefix(" "), False
            self._read(text, is_mark)
        self.reasoning_tokens += self._field in _REASONING_FIELDS
        return self._goes_on()

    def close(self) -> None:
        self._read(self._decoder.decode(b"", final=True), False)
        if self._parser:
            self._follow(self._parser.finalize()[1])
        self._say(self._spaces if not self.calls and self._field == "content" else "")
        if self.stop is None:
            self._flush()

    @property
    def _stops(self) -> Sequence[str]:
        return self._request.stop if self._tokens >= self._request.min_tokens else ()

    def _goes_on(self) -> bool:
        return self.stop is None and not (self._is_one_call and self.calls)

    def _read(self, text: str, is_mark: bool) -> None:
        if self._parser is None:
            return self._say(text)
        if is_mark:
            self._recent = ""
        self._follow(self._parser.feed(text if is_mark else "".join(map(self._defused, text))))

    def _defused(self, letter: str) -> str:
        self._recent = self._recent[-64:] + letter
        return _BREAK + letter if self._recent.endswith(self._spellings) else letter

    def _follow(self, events: list[dict[str, Any]]) -> None:
        for event in itertools.takewhile(lambda _: self._goes_on(), events):
            kind, field = event["type"], event["field"]
            if field == CALLS:
                if kind == "region_close":
                    self._call(*(each.replace(_BREAK, "") for each in event["value"]))
            elif kind == "region_open" and (field, self._field) != ("content", "content"):
                self._begin(field)
            elif kind == "region_chunk":
                self._write(event["text"].replace(_BREAK, ""), field in _REASONING_FIELDS)

    def _call(self, *parts: str) -> None:
        """What is no call after all reaches the client as text, so that nothing is lost."""
        assert self._markup is not None
        if not (calls := self._markup.calls_in(*parts)):
            self._field = "content"
            return self._write("".join(parts), False)
        self._begin(CALLS)
        for name, arguments in calls[:1] if self._is_one_call else calls:
            self.calls += 1
            self._emit(Call(f"call_{secrets.token_hex(12)}", name, arguments))

    def _begin(self, field: str) -> None:
        self._flush()
        self._field, self._is_after_mark, self._spaces = field, True, ""

    def _flush(self) -> None:
        if self._unsure:
            self._emit(Text(self._unsure))
        self._unsure = ""

    def _write(self, text: str, is_reasoning: bool) -> None:
        """White space around a mark belongs to the mark."""
        text = self._spaces + text
        if body := text.rstrip():
            text, self._spaces = body, text[len(body) :]
            if self._is_after_mark:
                text, self._is_after_mark = re.sub(r"^\s*\n", "", text), False
            self._emit(Reasoning(text)) if is_reasoning else self._say(text)
        else:
            self._spaces = text
        if (
            not is_reasoning
            and not self._is_after_mark
            and any(each in self._unsure + self._spaces for each in self._stops)
        ):
            self._say(self._spaces)

    def _say(self, text: str) -> None:
        if self.stop is not None:
            return
        text = self._unsure + text
        if found := [(at + len(each), at, each) for each in self._stops if (at := text.find(each)) >= 0]:
            _, sure, self.stop = min(found)
        else:
            sure = min((_start_of(each, text) for each in self._stops), default=len(text))
        self._unsure = text[sure:]
        if sure:
            self._emit(Text(text[:sure]))


def _start_of(stop: str, text: str) -> int:
    """Where the longest end of `text` begins with which `stop` starts."""
    at = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) if at < 0 else at
