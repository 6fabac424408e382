"""`fluidic chat`: a conversation in the terminal."""

import importlib
import io
import re
import sys
import time
from argparse import Namespace
from contextlib import suppress
from typing import Any

import fluidic_expert_fabric as fef
from fluidic_cli._arguments import hub_options
from fluidic_cli._loading import first_messages, load_model, load_tokenizer, sampling_of, serve_experts
from fluidic_expert_fabric.serving import Chat, End, Engine, Limits, Reasoning, Refusal, Request, Text
from fng import Rendezvous
from fng.local import on_interrupt

_HELP = 'Ctrl-C stops an answer, /clear starts over, and Ctrl-D or /exit leaves. Put several lines between """ and """.'
_FENCE = '"""'
# A terminal would obey these.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def run(arguments: Namespace, seat: Rendezvous) -> None:
    model = load_model(arguments, seat)
    if seat.rank:
        return serve_experts(model, arguments)
    tokenizer = load_tokenizer(arguments.model, **hub_options(arguments))
    if not tokenizer.chat_template:
        raise ValueError(f"{arguments.model} has no chat template. Use an instruction-tuned model, or `generate`.")
    with fef.service(model):
        engine = Engine(model, tokenizer, Limits(arguments.max_context, arguments.cache_tokens))
        _Conversation(engine, arguments, model).hold()
    fef.close(model)


class _Conversation:
    def __init__(self, engine: Engine, arguments: Namespace, model: Any) -> None:
        self._engine, self._arguments, self._sampling = engine, arguments, sampling_of(arguments, model)
        self._messages = first_messages(arguments)
        self._is_typing = self._is_interrupted = False

    def hold(self) -> None:
        if sys.stdin.isatty():
            with suppress(ImportError):
                importlib.import_module("readline")  # which gives `input` its keys and its history
        if isinstance(sys.stdin, io.TextIOWrapper):
            sys.stdin.reconfigure(errors="replace", newline=None)
        on_interrupt(self._interrupt)
        _note(_HELP)
        while (text := self._read()) != "/exit":
            if text == "/clear":
                self._messages = first_messages(self._arguments)
            elif text in ("/help", "/?"):
                _note(_HELP)
            elif text:
                self._answer(text)

    def _interrupt(self) -> None:
        """A step is never broken off, so the cache stays whole."""
        self._is_interrupted = True
        if self._is_typing:
            self._is_typing = False
            raise KeyboardInterrupt

    def _read(self) -> str:
        try:
            self._is_typing = True
            lines = [input(">>> " * sys.stdin.isatty()).lstrip("\ufeff")]
            if is_fenced := lines[0].startswith(_FENCE):
                lines[0] = lines[0].removeprefix(_FENCE)
            while is_fenced and not lines[-1].rstrip().endswith(_FENCE):
                lines.append(input("... " * sys.stdin.isatty()))
            self._is_typing = self._is_interrupted = False
        except EOFError:
            self._is_typing = False
            return "/exit"
        except KeyboardInterrupt:
            _note(f"\n{_HELP}")
            return ""
        return "\n".join(lines).strip().removesuffix(_FENCE * is_fenced).strip()

    def _answer(self, text: str) -> None:
        question, answer, start = {"role": "user", "content": text}, "", time.perf_counter()
        request = Request([Chat([*self._messages, question])], self._sampling, self._arguments.max_new_tokens)
        first, last, reasons = 0.0, None, False
        try:
            for _, last in self._engine.stream([request], lambda: self._is_interrupted):
                first = first or time.perf_counter()
                if reasons and not isinstance(last, Reasoning):
                    _note("\n")
                if isinstance(last, Text | Reasoning):
                    answer += last.text * isinstance(last, Text)
                    _show(last.text, isinstance(last, Reasoning))
                reasons = isinstance(last, Reasoning)
        except Refusal as refusal:
            if refusal.status >= 500:
                raise
            is_full = refusal.code == "context_length_exceeded"
            reason = (
                f"With this, the conversation would not fit into {self._engine.context} tokens." if is_full else refusal
            )
            return _note(f"{reason} To start over, type /clear.")
        print(flush=True)
        if answer:
            self._messages += question, {"role": "assistant", "content": answer}
        if isinstance(last, End):
            rate = f" at {(last.tokens - 1) / (time.perf_counter() - first):.1f} per second" * (last.tokens > 1)
            cut = ", and cut off by the limit on tokens" * (last.reason == "length")
            _note(f"({last.tokens} tokens{rate}, after {first - start:.2f} s with {last.cached_tokens} cached{cut})\n")


def _show(text: str, is_reasoning: bool) -> None:
    file = sys.stderr if is_reasoning else sys.stdout
    if file.isatty():
        text = _CONTROLS.sub(lambda control: ascii(control[0])[1:-1], text.replace("\r", ""))
        text = f"\x1b[2m{text}\x1b[0m" if is_reasoning else text
    print(text, end="", file=file, flush=True)


def _note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
