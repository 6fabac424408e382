"""Checking a request and making its choices, which takes too long for the engine's thread."""

import functools
from collections.abc import Callable
from typing import Any

from fluidic_expert_fabric._server._answer import Answer
from fluidic_expert_fabric._server._choice import Choice
from fluidic_expert_fabric._server._dialects import THINK, THOUGHT
from fluidic_expert_fabric._server._grammar import Constraint, Grammars
from fluidic_expert_fabric._server._markup import Markup
from fluidic_expert_fabric._server._prompts import Prompts, too_long
from fluidic_expert_fabric._server._request import MOST_ITEMS, Chat, Event, Json, Refusal, Request
from fluidic_expert_fabric._server._sampling import Sampler, with_defaults
from fluidic_expert_fabric._server._vocabulary import Vocabulary

# The tokens at a prompt's end that may belong to the answer.
_TAIL = 64
_MOST_SCORES, _MOST_LOGITS = 2**20, 2**29


class Intake:
    """Any thread may use it.

    Args:
        config: the model's generation config.
        size: the number of its logits.
        context: the most tokens of a prompt and its answer.
        batches: whether a prompt is read in chunks. Otherwise all of its logits are in memory at once.
    """

    def __init__(self, tokenizer: Any, config: Any, size: int, context: int, batches: bool) -> None:
        self._batches = batches
        self._tokenizer, self._config, self._size, self._context = tokenizer, config, size, context
        self._vocabulary, self._prompts = Vocabulary(tokenizer), Prompts(tokenizer)
        own, template = config.eos_token_id, self._prompts.template
        ends = {*(own if isinstance(own, list) else [own]), tokenizer.eos_token_id}
        # A GGUF file of gpt-oss names only one of its two.
        ends |= {number for number, text in self._vocabulary.added.items() if text == "<|call|>"}
        self._ends = sorted(each for each in ends if each is not None and each < size)
        self._reasons = THOUGHT in template or THOUGHT in self._vocabulary.added.values()
        self._reasons |= bool(self._prompts.dialect.answer)

    def ids_of(self, prompt: Chat | str | list[int]) -> list[int]:
        if isinstance(prompt, Chat):
            self._check_chat(prompt)
        return self._prompts.ids_of(prompt, self._context)

    def choices(self, request: Request, emit: Callable[[int, Event], None]) -> list[Choice]:
        """`emit` gets a choice's number with each of its events."""
        self._check_ids("logit_bias", list(request.sampling.logit_bias))
        self._check_ids("stop_token_ids", list(request.stop_ids))
        sampling, choices, scores = with_defaults(request.sampling, self._config), list[Choice](), 0
        for prompt in request.prompts:
            ids, chat = self.ids_of(prompt), prompt if isinstance(prompt, Chat) else None
            self._check_ids("prompt", ids)
            if not ids:
                raise Refusal("The prompt is empty. Give at least one token.", param="prompt")
            # A whole context can be scored, and one more token drawn, since that is never read.
            if (room := self._context - len(ids) + request.echo) < 1:
                raise too_long(len(ids), self._context)
            tail = self._decoded(ids[-_TAIL:])
            markup = self._markup(chat, tail) if chat and chat.is_parsed else None
            constraint = self._constraint(request, chat, tail)
            if constraint and request.ignore_eos:
                raise Refusal("An answer that is held to a grammar must end. Leave out ignore_eos.", param="ignore_eos")
            ends = [*request.stop_ids, *(() if request.ignore_eos else self._ends)]
            encoded = self._decoded(ids) if request.echo else ""
            echo = prompt if request.echo and isinstance(prompt, str) else encoded
            if is_scored := request.echo and request.logprobs is not None:
                scores += request.n * len(ids) * (1 + (request.logprobs or 0))
                self._check_scores(scores, len(ids))
            for number in range(request.n):
                own = functools.partial(emit, len(choices))
                choice = Choice(
                    ids=list(ids),
                    scored=0 if is_scored else len(ids) - 1,
                    request=request,
                    vocabulary=self._vocabulary,
                    sampler=Sampler(sampling, ids, number),
                    answer=Answer(self._vocabulary, own, request, chat, markup),
                    constraint=constraint and constraint.copy(),
                    emit=own,
                    prompt_length=len(ids),
                    most_tokens=room if request.max_tokens is None else min(room, request.max_tokens),
                    ends=ends,
                    echo=echo,
                    offset=len(echo) - len(encoded),
                )
                choices.append(choice)
        return choices

    def _decoded(self, ids: list[int]) -> str:
        return b"".join(map(self._vocabulary.__getitem__, ids)).decode(errors="replace")

    def _check_ids(self, name: str, ids: list[int]) -> None:
        if ids and not 0 <= min(ids) <= max(ids) < self._size:
            raise Refusal(f"{name} has a token id that the model lacks. Use 0 to {self._size - 1}.", param=name)

    def _check_scores(self, scores: int, tokens: int) -> None:
        if scores > _MOST_SCORES:
            raise Refusal(f"It asks for more than {_MOST_SCORES} scores of its prompts. Split it.", param="logprobs")
        if not self._batches and tokens > (most := _MOST_LOGITS // self._size):
            raise Refusal(f"With this model, a prompt that is scored may have {most} tokens. Shorten it.", param="echo")

    def _check_chat(self, chat: Chat) -> None:
        if sum(1 + len(each.get("tool_calls", ())) for each in chat.messages) > MOST_ITEMS:
            raise Refusal(
                f"There are more than {MOST_ITEMS} messages and calls. Leave out the oldest.", param="messages"
            )
        names = [each["function"]["name"] for each in chat.tools]
        if chat.tool_choice == "required" and not (names if chat.only_tool is None else chat.only_tool in names):
            raise Refusal("tool_choice asks for a call, but tools has no such tool. Add it.", param="tool_choice")
        if names and chat.tool_choice != "none" and not (self._prompts.dialect.calls or self._own_template):
            raise Refusal("The server does not know how this model writes calls. Leave out the tools.", param="tools")

    @property
    def _own_template(self) -> Json | None:
        return None if self._prompts.dialect.calls else getattr(self._tokenizer, "response_template", None)

    def _markup(self, chat: Chat, tail: str) -> Markup | None:
        tools, dialect = list(chat.tools) if chat.tool_choice != "none" else [], self._prompts.dialect
        if not (tools or self._reasons or self._own_template):
            return None
        template = self._own_template or dialect.response_template(self._reasons, bool(tools))
        prefix = tail if self._own_template else THINK * (self._reasoning_after(tail) == "open")
        return Markup(self._tokenizer, self._vocabulary, template, tools, prefix)

    def _reasoning_after(self, tail: str) -> str:
        if not self._reasons or tail.rstrip().endswith(THOUGHT):
            return "none"
        return "open" if tail.rstrip().endswith(THINK) else "free"

    def _constraint(self, request: Request, chat: Chat | None, tail: str) -> Constraint | None:
        tools = chat.tools if chat and chat.tool_choice != "none" else ()
        is_forced = chat is not None and chat.tool_choice == "required"
        if request.schema is None and not is_forced and not any(each["function"].get("strict") for each in tools):
            return None
        if chat is None:
            return self._grammars.constraint(request.schema, None, self._prompts.dialect._replace(answer=""), "none")
        if chat.continues and (is_forced or request.schema is not None):
            raise Refusal("An answer that has begun cannot be held to a grammar. End with the user's message.")
        return self._grammars.constraint(request.schema, chat, self._prompts.dialect, self._reasoning_after(tail))

    @functools.cached_property
    def _grammars(self) -> Grammars:
        return Grammars(self._tokenizer, self._vocabulary, self._size, self._ends)
