"""Holding an answer to a JSON schema or to calls of tools, through llguidance."""

import json
import re
from collections.abc import Sequence
from typing import Any

import llguidance.hf
import numpy as np
from llguidance import LLMatcher, LLParserLimits
from numpy.typing import NDArray

from fluidic_expert_fabric._server._dialects import ARGUMENTS, NAME, Dialect
from fluidic_expert_fabric._server._request import Chat, Json, Refusal, containers_in
from fluidic_expert_fabric._server._vocabulary import Vocabulary

# With free white space, a model that is stuck writes nothing else.
_SPACES = {"whitespace_pattern": r" |\n[ \t]{0,20}"}
# Compiling takes a time that grows with the square of an object's.
_MOST_PROPERTIES = 1000
_LIMITS = LLParserLimits(verbose_errors=False)


class Constraint:
    """One sequence's place in a grammar."""

    def __init__(self, matcher: LLMatcher, size: int) -> None:
        self._matcher, self._size = matcher, size

    def copy(self) -> "Constraint":
        return Constraint(self._matcher.deep_copy(), self._size)

    def allowed(self) -> NDArray[np.bool_]:
        mask = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)[: self._size].astype(np.bool_)
        if self._matcher.is_error():
            raise _unusable(self._matcher)
        return mask

    def add(self, token: int) -> None:
        if not self._matcher.consume_token(token):
            raise _unusable(self._matcher)


class Grammars:
    def __init__(self, tokenizer: Any, vocabulary: Vocabulary, size: int, ends: Sequence[int]) -> None:
        if not (ends and tokenizer.is_fast):
            raise Refusal("A schema or a forced call needs a tokenizer.json and a last token, which this model lacks.")
        self._size, self._ids = size, {text: number for number, text in vocabulary.added.items() if text.strip()}
        self._added = re.compile(f"({'|'.join(map(re.escape, sorted(self._ids, key=len, reverse=True))) or '(?!)'})")
        self._tokenizer = llguidance.hf.from_tokenizer(tokenizer, max(size, len(tokenizer)), list(ends))

    def constraint(self, schema: Json | None, chat: Chat | None, dialect: Dialect, reasoning: str) -> Constraint:
        """`reasoning` is "open" if the prompt has begun it, "free" if the answer may, and else "none"."""
        rules = [r"TEXT: /(?s:.*)/", r"NEWLINES: /\n{1,2}/"]
        choices = []
        tools = [each["function"] for each in chat.tools] if chat and chat.tool_choice != "none" else []
        if tools and chat:
            choices.append(self._calls(tools, chat, dialect, rules))
        if not (chat and chat.tool_choice == "required"):
            opening = self._literal(dialect.answer)
            if schema is not None:
                rules.append(f"answer: {_json_rule(schema)}")
            # Without a schema, there may be text before the calls.
            before = [] if schema is not None or dialect.answer else [f"TEXT {each}" for each in choices]
            choices += [f"{opening} {'TEXT' if schema is None else 'answer'}", *before]
        opening, closing = dialect.reasoning
        after = self._literal("<|start|>assistant") if dialect.answer else "NEWLINES?"
        thought = f"{self._until(closing, rules)} {after}" if reasoning != "none" else ""
        start = f"({self._literal(opening)} {thought})?" if reasoning == "free" else thought
        lark = "\n".join([f"start: {start} ({' | '.join(choices)})", *rules])
        matcher = LLMatcher(self._tokenizer, lark, log_level=0, limits=_LIMITS)
        (constraint := Constraint(matcher, self._size)).allowed()
        return constraint

    def _calls(self, tools: list[Json], chat: Chat, dialect: Dialect, rules: list[str]) -> str:
        is_json = ARGUMENTS in dialect.call
        if not dialect.call or (not is_json and any(each.get("strict") for each in tools)):
            text = "This model's calls cannot be held to a grammar. Leave out strict, tool_choice and response_format."
            raise Refusal(text, param="tools")
        calls = []
        for number, tool in enumerate(each for each in tools if chat.only_tool in (None, each["name"])):
            head, _, tail = dialect.call.replace(NAME, tool["name"]).partition(ARGUMENTS)
            calls.append(f"{self._literal(head)} {f'arguments{number} {self._literal(tail)}' * is_json}")
            rules.append(f"arguments{number}: {_json_rule(_closed(tool['parameters']), not tool.get('strict'))}")
        rules.append(f"call: {' | '.join(calls)}")
        start = self._literal(dialect.start) if dialect.answer else f"NEWLINES? {self._literal(dialect.start)}"
        if not is_json:
            ends = f"({' | '.join(map(self._literal, dialect.after_name))})" if dialect.after_name else ""
            return f"{start} call {ends} <[*]>*"
        several = chat.parallel_calls and not chat.only_tool and dialect.between is not None
        more = f"({self._literal(dialect.between or '')} call)*" * several
        return f"{start} call {more} {self._literal(dialect.end)}"

    def _literal(self, text: str) -> str:
        pieces = filter(None, self._added.split(text))
        return " ".join(f"<[{self._ids[each]}]>" if each in self._ids else json.dumps(each) for each in pieces)

    def _until(self, closing: str, rules: list[str]) -> str:
        if closing in self._ids:
            return f"TEXT {self._literal(closing)}"
        rules.append(f"thought[lazy]: TEXT {json.dumps(closing)}")
        return "thought"


def _closed(parameters: Json) -> Json:
    """A tool takes only the parameters that it lists, unless it says otherwise."""
    is_plain = not parameters.keys() & {"$ref", "allOf", "anyOf", "oneOf"}
    return {"type": "object"} | ({"additionalProperties": False} if is_plain else {}) | parameters


def _json_rule(schema: Json, lenient: bool = False) -> str:
    if any(isinstance(each, dict) and len(each) > _MOST_PROPERTIES for each in containers_in(schema)):
        raise Refusal(f"An object in a schema has more than {_MOST_PROPERTIES} properties. Simplify it.")
    return "%json " + json.dumps(schema | {"x-guidance": _SPACES | {"lenient": lenient, "coerce_one_of": lenient}})


def _unusable(matcher: LLMatcher) -> Refusal:
    reason = re.sub(r"^at \d+\(\d+\): ", "", matcher.get_error().partition("\n")[0])[:300]
    return Refusal(
        f"An answer cannot be held to this schema ({reason}). Correct or simplify it.", param="response_format"
    )
