"""From one choice's tokens to its events: text, reasoning and calls, cut at a stop string."""

import codecs
import re
import secrets
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from fluidic_expert_fabric._server._dialects import calls_in
from fluidic_expert_fabric._server._request import Call, Event, Reasoning, Text
from fluidic_expert_fabric._server._vocabulary import Vocabulary

# No character. It keeps the parser from taking ordinary tokens for the control token that they spell.
_BREAK = "\ufdd3"
_REASONING_FIELDS = "reasoning_content", "reasoning", "thinking"


class Markup(NamedTuple):
    """How to take an answer apart.

    Attributes:
        parser: makes one of transformers' response parsers, from what the prompt has written of the answer.
        marks: the added tokens that the parser knows.
        most_calls: after which the answer ends.
    """

    parser: Callable[[str], Any]
    prefix: str
    marks: Collection[int]
    most_calls: float


class Answer:
    """Call `add` for each token until it returns False, and then `close`.

    Attributes:
        stop: the stop string that has ended it.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        emit: Callable[[Event], None],
        stops: Sequence[str],
        markup: Markup | None,
        is_new_text: bool,
    ) -> None:
        self.calls = self.reasoning_tokens = 0
        self.stop: str | None = None
        self._vocabulary, self._emit, self._stops, self._markup = vocabulary, emit, stops, markup
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._parser: Any = markup.parser(markup.prefix) if markup else None
        self._spellings = [vocabulary.added[each] for each in markup.marks] if markup else []
        self._drops_space = is_new_text and vocabulary.adds_space
        self._field = "reasoning" if markup and self._parser and self._parser.initial_events else "content"
        # The latest ordinary text, text that may begin a stop string, white space that may end a part, and a call.
        self._recent = self._unsure = self._spaces = self._call = ""
        self._is_after_mark = self._field != "content"

    def add(self, token: int) -> bool:
        vocabulary, is_mark = self._vocabulary, self._markup is not None and token in self._markup.marks
        if is_mark or token not in vocabulary.special:
            text = self._decoder.decode(vocabulary[token])
            if self._drops_space and text:
                text, self._drops_space = text.removeprefix(" "), False
            self._read(text, is_mark)
        self.reasoning_tokens += self._field in _REASONING_FIELDS
        return self._goes_on()

    def close(self, is_cut: bool) -> None:
        """A call that the limit on tokens has cut short is only text."""
        if self._goes_on():
            self._read(self._decoder.decode(b"", final=True), False)
        if self._goes_on() and self._parser:
            if is_cut and self._field == "tool_calls":
                self._give_up_call()
            else:
                self._parse(lambda: self._parser.finalize()[1])
        if self.stop is None:
            self._say(self._spaces if not self.calls and self._field == "content" else "")
        if self.stop is None and self._unsure:
            self._emit(Text(self._unsure))

    def _goes_on(self) -> bool:
        return self.stop is None and not (self._markup and self.calls >= self._markup.most_calls)

    def _read(self, text: str, is_mark: bool) -> None:
        if self._parser is None:
            return self._say(text)
        if is_mark:
            self._recent = ""
        else:
            text = "".join(map(self._defused, text))
        self._parse(lambda: self._parser.feed(text))

    def _defused(self, letter: str) -> str:
        self._recent = self._recent[-64:] + letter
        return _BREAK + letter if self._recent.endswith(tuple(self._spellings)) else letter

    def _parse(self, events: Callable[[], list[dict[str, Any]]]) -> None:
        try:
            for event in events():
                if self._goes_on():
                    self._follow(event)
        except (ValueError, KeyError, RecursionError):
            self._give_up_call()

    def _follow(self, event: dict[str, Any]) -> None:
        kind, field = event["type"], event["field"]
        if kind == "region_open":
            if field != "content" or self._field != "content":
                self._is_after_mark, self._spaces = True, ""
            if field != "content" and self._unsure:
                self._emit(Text(self._unsure))
                self._unsure = ""
            self._field = field
        elif kind == "region_chunk" and field == "tool_calls":
            self._call += event["text"]
        elif kind == "region_chunk":
            self._write(event["text"].replace(_BREAK, ""), field in _REASONING_FIELDS)
        elif field == "tool_calls":
            for name, arguments in calls_in(event["value"]):
                if self._goes_on():
                    self.calls += 1
                    self._emit(Call(f"call_{secrets.token_hex(12)}", name, arguments.replace(_BREAK, "")))
            self._call = ""

    def _give_up_call(self) -> None:
        """What is no call after all reaches the client as text, so that nothing is lost."""
        assert self._markup is not None
        text, self._call, self._field, self._parser = self._call, "", "content", self._markup.parser("")
        self._write(text.replace(_BREAK, ""), False)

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
