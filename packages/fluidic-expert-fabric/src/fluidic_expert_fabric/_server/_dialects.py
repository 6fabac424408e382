"""How each family of chat models writes its reasoning and its calls of tools.

`fields` are those of transformers' response templates, whose parser reads the answers.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from fluidic_expert_fabric._server._request import Json

NAME, ARGUMENTS = "\0name", "\0arguments"
THINK, THOUGHT = "<think>", "</think>"


class Dialect(NamedTuple):
    """Calls are written as `start`, then `call` for each with `between` between them, and `end`.

    Attributes:
        sign: a pattern that the chat templates of this dialect contain.
        call: without `ARGUMENTS`, they are not JSON, and it is only a call's beginning.
        between: None if a message has only one call.
        calls: the field for one call, or for a list of them.
        dropped: a pattern for the marks that mean nothing to a client.
        reasoning: what opens and closes it.
        answer: what opens the answer.
        after_name: what may follow `call`, if that ends with the name.
    """

    sign: str
    start: str = ""
    call: str = ""
    between: str | None = "\n"
    end: str = ""
    calls: Json | None = None
    dropped: str = "(?!)"
    reasoning: tuple[str, str] = THINK, THOUGHT
    answer: str = ""
    after_name: tuple[str, ...] = ()

    def written(self, calls: Sequence[tuple[str, str]]) -> str:
        """From each call's name and JSON text."""
        each = (self.call.replace(NAME, name).replace(ARGUMENTS, arguments) for name, arguments in calls)
        return self.start + (self.between or "").join(each) + self.end

    def response_template(self, reasons: bool, has_tools: bool) -> Json:
        fields: Json = {"content": {"close_pattern": self.dropped}}
        if reasons:
            opening, closing = self.reasoning
            # Later on, a model only speaks of the tag.
            start = re.escape(opening) if self.answer else rf"\A\s*{opening}"
            fields["reasoning_content"] = {"open_pattern": start, "close": closing}
        if self.calls and (has_tools or self.answer):
            fields["tool_calls"] = self.calls
        return {"start_anchor": "\0", "fields": fields}


def _named(opening: str, closing: str, tag: str | None = None, **more: Json) -> Json:
    """A call whose opening has its name. Its arguments are JSON, or else in tags."""
    content = {"content": "xml-inline", "content_args": {"tag_pattern": tag, **more}} if tag else {"content": "text"}
    function = {"name": "{name}", "arguments": "{content}"}
    return {"open_pattern": opening, "close_pattern": closing, "transform": {"function": function}, **content}


def _bars(text: str) -> str:
    """DeepSeek's tokens have wide bars and raised underscores."""
    return text.replace("!", "\uff5c").replace("_", "\u2581")


_OBJECT = f'{{"name": "{NAME}", "arguments": {ARGUMENTS}}}'
_BEGIN, _SEPARATOR, _END = map(_bars, ("<!tool_call_begin!>", "<!tool_sep!>", "<!tool_call_end!>"))
_ALL_BEGIN, _ALL_END, _DSML = map(_bars, ("<!tool_calls_begin!>", "<!tool_calls_end!>", "!DSML! ?"))
_CHANNEL, _MESSAGE = r"<\|channel\|>", r"(?:<\|constrain\|>[^<]*)?<\|message\|>"
_TO = r" to=(?:functions\.)?(?P<name>[^\s<]+)[^<]*"
_DEEPSEEK = Dialect("", _ALL_BEGIN, end=_ALL_END, dropped=f"{_ALL_BEGIN}|{_ALL_END}")

# The first whose sign a template has is its own.
DIALECTS = {
    "gpt-oss": Dialect(
        r"<\|channel\|>",
        call=f"<|channel|>commentary to=functions.{NAME} <|constrain|>json<|message|>{ARGUMENTS}",
        between=None,
        calls=_named(
            rf"(?:(?:\A|<\|start\|>assistant){_TO}{_CHANNEL}[^<]*|{_CHANNEL}\w+{_TO}){_MESSAGE}", r"<\|(?:call|end)\|>"
        ),
        dropped=rf"<\|start\|>assistant|<\|end\|>|{_CHANNEL}(?:final|commentary) ?{_MESSAGE}",
        reasoning=("<|channel|>analysis<|message|>", "<|end|>"),
        answer="<|channel|>final<|message|>",
    ),
    "DeepSeek V4": Dialect(
        _bars("!DSML!"),
        _bars("<!DSML! calls>\n"),
        _bars('<!DSML! invoke name="') + f'{NAME}">',
        calls=_named(
            rf'<{_DSML}invoke name="(?P<name>[^"]+)">',
            f"</{_DSML}invoke>",
            rf'<{_DSML}parameter name="(?P<key>[^"]+)" string="(?P<kind>\w+)">(?P<value>.*?)</{_DSML}parameter>',
            value_parser_by={"group": "kind", "parsers": {"false": {"name": "json"}}},
        ),
        dropped=rf"</?{_DSML}\w*calls>",
    ),
    "DeepSeek-V3": _DEEPSEEK._replace(
        sign=f"(?s){_SEPARATOR}.*```json",
        call=f"{_BEGIN}function{_SEPARATOR}{NAME}\n```json\n{ARGUMENTS}\n```{_END}",
        calls=_named(rf"{_BEGIN}function{_SEPARATOR}(?P<name>\S+)\s*```json", rf"```\s*{_END}"),
    ),
    "DeepSeek-V3.1": _DEEPSEEK._replace(
        sign=_SEPARATOR,
        call=f"{_BEGIN}{NAME}{_SEPARATOR}{ARGUMENTS}{_END}",
        between="",
        calls=_named(rf"{_BEGIN}(?P<name>[^\s<]+){_SEPARATOR}", _END),
    ),
    "Qwen3-Coder": Dialect(
        "<function=",
        call=f"<tool_call>\n<function={NAME}>",
        calls=_named(
            r"<tool_call>\s*<function=(?P<name>[^>\s]+)>",
            r"</function>\s*</tool_call>",
            r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>",
        ),
    ),
    "GLM": Dialect(
        "<arg_key>",
        call=f"<tool_call>{NAME}",
        after_name=("\n", "<arg_key>", "</tool_call>"),
        calls=_named(
            r"<tool_call>(?P<name>[^\s<]+)",
            "</tool_call>",
            r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>",
        ),
    ),
    "Qwen3": Dialect(
        "<tool_call>",
        call=f"<tool_call>\n{_OBJECT}\n</tool_call>",
        calls={"open": "<tool_call>", "close": "</tool_call>", "content": "json"},
    ),
    # The small ones often spell the mark out, and without its bars.
    "Granite": Dialect(
        r"<\|tool_call\|>",
        "<|tool_call|>[",
        _OBJECT,
        ", ",
        "]",
        {"open_pattern": r"<\|tool_call\|>|\A\s*<tool_call>", "content": "json"},
    ),
}


def dialect_of(chat_template: str) -> Dialect:
    return next((each for each in DIALECTS.values() if re.search(each.sign, chat_template)), Dialect(""))
