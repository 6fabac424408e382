"""One choice of a request while it is generated."""

import codecs
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from time import monotonic

from fluidic_expert_fabric._server._answer import Answer
from fluidic_expert_fabric._server._grammar import Constraint
from fluidic_expert_fabric._server._request import End, Event, Reason, Request, Score, Text
from fluidic_expert_fabric._server._sampling import Logits, Sampler, scores_of
from fluidic_expert_fabric._server._scheduler import Tokens
from fluidic_expert_fabric._server._vocabulary import Vocabulary


@dataclass(eq=False, kw_only=True)
class Choice(Tokens):
    """Only the engine's thread touches it once it is submitted, except that any may set `is_cancelled`.

    Attributes:
        echo: the prompt's text, which is the first event.
        offset: of the next token in the text. It starts below 0 if the tokenizer has put something before the prompt.
        ends: the tokens that end it.
        times: of its arrival, its start, its first token and its latest.
    """

    request: Request
    vocabulary: Vocabulary
    sampler: Sampler
    answer: Answer
    constraint: Constraint | None
    emit: Callable[[Event], None]
    prompt_length: int
    most_tokens: int
    ends: Sequence[int]
    echo: str
    offset: int
    is_cancelled: bool = False
    times: list[float] = field(default_factory=lambda: [monotonic()])
    _letters: codecs.IncrementalDecoder = field(
        default_factory=lambda: codecs.getincrementaldecoder("utf-8")("replace")
    )

    @property
    def new_tokens(self) -> int:
        return len(self.ids) - self.prompt_length

    def begin(self) -> None:
        self.times.append(monotonic())
        if self.echo:
            self.emit(Text(self.echo))
        if self.request.echo and self.request.logprobs is not None:
            self._tell(self.ids[0], None, [], True)

    def read(self, positions: range, rows: Sequence[Logits]) -> Reason | None:
        """Takes the logits of these positions. Returns why it has ended, if it has."""
        for position, logits in zip(positions, rows, strict=True):
            self.scored = position + 1
            if position + 1 < len(self.ids):
                self._score(logits, self.ids[position + 1], True)
            elif reason := self._generate(logits):
                return self._end(reason)
        return None

    def _generate(self, logits: Logits) -> Reason | None:
        if self.new_tokens == self.most_tokens:
            return "length"
        allowed = self.constraint.allowed() if self.constraint else None
        token = self.sampler.choose(logits, allowed, self.ends if self.new_tokens < self.request.min_tokens else ())
        self.ids.append(token)
        if token in self.ends:
            return "stop"
        if self.constraint:
            self.constraint.add(token)
        self._score(logits, token, self.answer.is_text(token))
        if not self.answer.add(token):
            return "stop"
        return "length" if self.new_tokens == self.most_tokens else None

    def _score(self, logits: Logits, token: int, is_text: bool) -> None:
        if self.request.logprobs is not None:
            self._tell(token, *scores_of(logits, token, self.request.logprobs), is_text)

    def _tell(self, token: int, logprob: float | None, likeliest: list[tuple[int, float]], is_text: bool) -> None:
        others = [(self.vocabulary[each], of) for each, of in likeliest]
        self.emit(Score(self.vocabulary[token], logprob, others, max(self.offset, 0), is_text))
        self.offset += len(self._letters.decode(self.vocabulary[token])) if is_text else 0

    def _end(self, reason: Reason) -> Reason:
        answer = self.answer
        answer.close()
        if answer.stop is not None:
            reason = "stop"
        elif answer.calls and reason == "stop":
            reason = "tool_calls"
        self.emit(End(reason, self.new_tokens, self.cached or 0, answer.reasoning_tokens, answer.stop))
        return reason
