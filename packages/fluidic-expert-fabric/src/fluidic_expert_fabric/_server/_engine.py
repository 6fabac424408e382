"""The loop that turns requests into events, a step at a time. It knows nothing of HTTP."""

import functools
import itertools
import logging
import queue
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from time import monotonic, sleep
from typing import Any

import torch

from fluidic_expert_fabric._model import PagePool, fabric_of
from fluidic_expert_fabric._server._choice import Choice
from fluidic_expert_fabric._server._intake import Intake
from fluidic_expert_fabric._server._prefixes import Prefixes
from fluidic_expert_fabric._server._request import End, Event, Refusal, Request
from fluidic_expert_fabric._server._runner import Runner
from fluidic_expert_fabric._server._scheduler import Scheduler, ragged
from fng import FabricError, RankLost
from fng.transports.shm import free_bytes
from pim_moe_core.torch import PAGE_TOKENS

_logger = logging.getLogger("fluidic_expert_fabric")
_USUAL_CACHE, _UNKNOWN_CONTEXT = 2**18, 2**15
# Beside sequences that generate, a step with prompts should take the longer of these: seconds, and their usual steps.
_STALL_SECONDS, _STALL_STEPS = 0.4, 5
_LEAST_CHUNK = 16
_RETRY_SECONDS = 0.05


@dataclass(frozen=True)
class Limits:
    """In tokens, and None for what the model and the free memory allow. `batch` counts sequences."""

    context: int | None = None
    cache: int | None = None
    batch: int = 64


class Engine:
    """Use it inside `fef.service`. One thread calls `step`, and any may `submit`.

    Attributes:
        observe: gets each measurement, by its name in the metrics.
        after_step: is called when a step's events are out.
        is_stopping: once set, no request waits for a lost rank.
    """

    def __init__(self, model: Any, tokenizer: Any, limits: Limits = Limits()) -> None:
        self.fabric, self.runner = fabric_of(model), Runner(model)
        self.context, self.cache_tokens = _sizes(model, self.runner.token_bytes, limits)
        batches, pages = self.runner.batches, self.cache_tokens // PAGE_TOKENS
        self.intake = Intake(tokenizer, model.generation_config, self.runner.vocabulary, self.context, batches)
        self._page_pool = PagePool(pages)
        self.scheduler = Scheduler[Choice](Prefixes(self._page_pool, pages), limits.batch if batches else 1, batches)
        self.observe: Callable[[str, float], None] = lambda name, value: None
        self.after_step: Callable[[], None] = lambda: None
        self.is_stopping = False
        self._arrivals: queue.SimpleQueue[Sequence[Choice]] = queue.SimpleQueue()
        self._failure: str | None = None
        self._outage: tuple[str, float] | None = None  # its text, and since when
        self._most_chunk = 512 if self.fabric.device.type == "cpu" else 2048
        self._chunk, self._usual_step = 4 * _LEAST_CHUNK, 0.0

    @property
    def failure(self) -> str | None:
        """Why no request can be answered any more."""
        grid = self.fabric.exchange.grid
        if self._failure is None and grid.ended and not grid.closed:
            return f"The job has ended. {grid.native.reasons().strip()}"
        return self._failure

    @property
    def outage(self) -> str | None:
        """Why requests wait for a lost rank, if they do."""
        if not self.fabric.group.gone:
            return None
        found = self.fabric.group.outage() or (self._outage and self._outage[0])
        return str(found) if found else None

    def submit(self, choices: Sequence[Choice]) -> None:
        self._arrivals.put(choices)

    def stream(
        self, requests: Iterable[Request], is_stopped: Callable[[], bool] = lambda: False
    ) -> Iterator[tuple[int, Event]]:
        """For a caller that is alone: runs the steps, and gives each event with its request's number."""
        events: list[tuple[int, Event]] = []
        running: dict[int, Choice] = {}
        numbered = enumerate(requests)

        def keep(number: int, _: int, event: Event) -> None:
            events.append((number, event))

        try:
            while not is_stopped():
                for number, request in itertools.islice(numbered, self.scheduler.most - len(running)):
                    (running[number],) = choices = self.intake.choices(request, functools.partial(keep, number))
                    self.submit(choices)
                if not running:
                    return
                self.step()
                for number, event in events:
                    if isinstance(event, Refusal):
                        raise event
                    if isinstance(event, End):
                        del running[number]
                    yield number, event
                events.clear()
        finally:
            for choice in running.values():
                choice.is_cancelled = True

    def step(self, patience: float = 0) -> None:
        """With nothing to do, it waits that many seconds for a request."""
        scheduler = self.scheduler
        try:
            is_idle = not (scheduler.running or scheduler.waiting)
            scheduler.waiting += self._arrivals.get(is_idle, patience)
            while True:
                scheduler.waiting += self._arrivals.get_nowait()
        except queue.Empty:
            pass
        for choice in [each for each in (*scheduler.running, *scheduler.waiting) if each.is_cancelled]:
            scheduler.remove(choice)
        if not (self.fabric.group.gone and (scheduler.running or scheduler.waiting or self.fabric.group.outage())):
            self._outage = None
        self._failure = self.failure
        if self._failure is None:
            self._run_plan()
        for choice in [*scheduler.running, *scheduler.waiting] if self._failure else ():
            self._fail(choice, Refusal(self._failure or "", 503))
        self.after_step()

    def _run_plan(self) -> None:
        generates = any(each.left == 1 for each in self.scheduler.running)
        budget = (self._chunk if generates else self._most_chunk) if self.runner.batches else 2 * self.context
        if not (counts := self.scheduler.plan(budget)):
            return
        start, prompts = monotonic(), sum(count for count in counts.values() if count > 1)
        self._run(counts)
        seconds = monotonic() - start
        if self._outage:
            return
        if not prompts:
            self._usual_step += (seconds - self._usual_step) / 4
        elif prompts >= _LEAST_CHUNK:
            fitting = prompts * max(_STALL_SECONDS, _STALL_STEPS * self._usual_step) / seconds
            self._chunk = int(max(_LEAST_CHUNK, min(fitting, 2 * prompts, self._most_chunk)))

    def _run(self, counts: dict[Choice, int]) -> None:
        for choice in counts:
            if len(choice.times) == 1:
                choice.begin()
        try:
            rows = iter(self.runner(ragged(counts), self._page_pool).numpy())
        except FabricError as error:
            if isinstance(error, RankLost) and not error.fatal:
                return self._wait_for_a_rank(str(error))
            self._failure = " ".join(str(error).split())
            _logger.error("No more requests can be answered. %s", self._failure)
            return
        except Exception as error:
            # Each alone, to find the one that is to blame. A step writes only pages that it would write again.
            for choice, count in counts.items():
                self._run({choice: count}) if len(counts) > 1 else self._fail(choice, error)
            return
        self._outage = None
        for choice, count in counts.items():
            positions = choice.wanted(count)
            own, before = list(itertools.islice(rows, len(positions))), choice.new_tokens
            self.scheduler.advance(choice, count)
            try:
                reason = choice.read(positions, own)
            except Exception as error:
                self._fail(choice, error)
                continue
            if reason or choice.new_tokens > before:
                self._measure(choice, reason)
            if reason:
                self.scheduler.remove(choice)

    def _wait_for_a_rank(self, reason: str) -> None:
        """The step is made again, since it writes only pages that it would write again."""
        if self._outage is None:
            _logger.error("Requests wait. %s", reason)
        self._outage = reason, (since := self._outage[1] if self._outage else monotonic())
        for choice in [*self.scheduler.running, *self.scheduler.waiting]:
            if self.is_stopping or monotonic() - since > self.fabric.exchange.grid.options.step_timeout:
                self._fail(choice, Refusal(reason, 503))
        sleep(_RETRY_SECONDS)

    def _fail(self, choice: Choice, error: Exception) -> None:
        self.scheduler.remove(choice)
        choice.emit(error if isinstance(error, Refusal) else unexpected(error))

    def _measure(self, choice: Choice, reason: str | None) -> None:
        observe, times, now = self.observe, choice.times, monotonic()
        observe("generation_tokens", min(choice.new_tokens, 1))
        if len(times) == 2:
            times += now, now
            observe("request_queue_time", times[1] - times[0])
            observe("request_prefill_time", now - times[1])
            observe("time_to_first_token", now - times[0])
            observe("prompt_tokens", choice.prompt_length)
            observe("prefix_cache_queries", choice.prompt_length)
            observe("prefix_cache_hits", choice.cached or 0)
        else:
            observe("inter_token_latency", now - times[3])
            times[3] = now
        if reason:
            observe("length" if reason == "length" else "stop", 1)
            observe("e2e_request_latency", now - times[0])
            observe("request_decode_time", now - times[2])
            observe("request_time_per_output_token", (now - times[2]) / max(choice.new_tokens - 1, 1))


def unexpected(error: Exception) -> Refusal:
    """The log gets where it was raised, and only the client its text, which may quote the prompt."""
    frames = "".join(traceback.format_tb(error.__traceback__))
    _logger.error("A request has failed with a %s:\n%s", type(error).__name__, frames.rstrip())
    return Refusal(f"{type(error).__name__}: {error}", 500)


def _sizes(model: Any, token_bytes: int, limits: Limits) -> tuple[int, int]:
    """The context and the cache, which is whole pages."""
    most = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if most and (limits.context or 0) > most:
        raise ValueError(f"The model takes at most {most} tokens. Pass a --max-context of no more than that.")
    context = limits.context or most or _UNKNOWN_CONTEXT
    free = torch.cuda.mem_get_info(model.device)[0] if model.device.type == "cuda" else free_bytes()
    fitting = free // max(token_bytes, 1)
    cache = limits.cache or max(min(fitting // 2, max(context, _USUAL_CACHE)), limits.context or 0, PAGE_TOKENS)
    cache = -(-cache // PAGE_TOKENS) * PAGE_TOKENS
    if cache > fitting:
        raise ValueError(
            f"A cache of {cache} tokens takes {cache * token_bytes / 1e9:.1f} GB, and {free / 1e9:.1f} GB are free. "
            "Pass a smaller --max-context or --cache-tokens."
        )
    if cache < (limits.context or 0):
        raise ValueError(f"A context of {context} tokens does not fit into a cache of {cache}. Raise --cache-tokens.")
    return min(context, cache), cache
