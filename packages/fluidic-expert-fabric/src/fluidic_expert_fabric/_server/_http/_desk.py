"""Where the event loop's requests meet the engine's thread."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from fluidic_expert_fabric._server._engine import Engine
from fluidic_expert_fabric._server._http._fields import Body
from fluidic_expert_fabric._server._http._reply import Inbox, Reply
from fluidic_expert_fabric._server._http._writer import Writer
from fluidic_expert_fabric._server._request import End, Event, Refusal

T = TypeVar("T")
# So that a request which is slow to prepare holds up no other.
_CLERKS = 4


class Desk:
    """Takes at most `places` choices at once.

    Attributes:
        taken: the choices that are being prepared, wait or run.
    """

    def __init__(self, engine: Engine, name: str, places: int) -> None:
        self.taken, self._engine, self._model_name, self._places = 0, engine, name, places
        self._clerk = ThreadPoolExecutor(_CLERKS, "fluidic-intake")
        self._loop: asyncio.AbstractEventLoop | None = None
        self._outbox: list[tuple[Callable[[int, Event], None], int, Event]] = []
        engine.after_step = self._send_events

    async def count_tokens(self, body: Body) -> int:
        self._take(1)
        try:
            return len(await self.prepared(lambda: self._engine.intake.ids_of(*body.request().prompts)))
        finally:
            self.taken -= 1

    async def reply(self, body: Body, kind: type[Writer]) -> Reply:
        request, inbox, self._loop = await self.prepared(body.request), Inbox(), asyncio.get_running_loop()
        if failure := self._engine.failure:
            raise Refusal(failure, 503)
        self._take(held := len(request.prompts) * request.n)

        def deliver(number: int, event: Event) -> None:
            nonlocal held
            inbox.put(number, event)
            # Not only when the client has read it, which may take long.
            if held and isinstance(event, End | Refusal):
                held, self.taken = held - 1, self.taken - 1

        def end() -> None:
            nonlocal held
            held, self.taken = 0, self.taken - held
            for choice in choices:
                choice.is_cancelled = True

        def emit(number: int, event: Event) -> None:
            self._outbox.append((deliver, number, event))

        choices = []
        try:
            choices = await self.prepared(lambda: self._engine.intake.choices(request, emit))
            reply = Reply(kind(body, self._model_name, [each.prompt_length for each in choices], request.n), inbox, end)
        except BaseException:
            end()
            raise
        self._engine.submit(choices)
        return reply

    def _take(self, count: int) -> None:
        if count > self._places:
            raise Refusal(f"It asks for {count} answers, and the server takes {self._places} at once. Split it.")
        if self.taken + count > self._places:
            raise Refusal(f"The server is full, with {self.taken} requests. Try again soon.", 429)
        self.taken += count

    async def prepared(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._clerk, work)

    def _send_events(self) -> None:
        """A whole step's at once, since each wakes the loop, which takes the GIL and a core from the engine."""
        events, self._outbox = self._outbox, []

        def deliver_all() -> None:
            for deliver, number, event in events:
                deliver(number, event)

        if events and self._loop is not None:
            try:
                self._loop.call_soon_threadsafe(deliver_all)
            except RuntimeError:  # the server has stopped, and nobody waits for them
                self._loop = None
