"""Sending one request's events to its client, for as long as that is there."""

import asyncio
from collections.abc import Callable

from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from fluidic_expert_fabric._server._http._guard import refused
from fluidic_expert_fabric._server._http._writer import Writer
from fluidic_expert_fabric._server._request import End, Event, Refusal

_HEARTBEAT_SECONDS = 0.75
_STREAM = {"Content-Type": "text/event-stream; charset=utf-8", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


class Inbox:
    """The events that a client has yet to get. The engine never waits for it. Only the event loop touches it."""

    def __init__(self) -> None:
        self.is_left = False
        self._events: list[tuple[int, Event]] = []
        self._changed = asyncio.Event()

    def put(self, number: int, event: Event) -> None:
        self._events.append((number, event))
        self._changed.set()

    def leave(self) -> None:
        self.is_left = True
        self._changed.set()

    async def take(self, patience: float | None) -> list[tuple[int, Event]]:
        """Empty if nothing has come for that long, or the client has left."""
        try:
            async with asyncio.timeout(patience):
                await self._changed.wait()
        except TimeoutError:
            pass
        self._changed.clear()
        events, self._events = self._events, []
        return events


class Reply(Response):
    """`on_end` is called however it ends."""

    def __init__(self, writer: Writer, inbox: Inbox, on_end: Callable[[], None]) -> None:
        super().__init__()
        self._writer, self._inbox, self._on_end = writer, inbox, on_end

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def watch() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            self._inbox.leave()

        watcher = asyncio.create_task(watch())
        try:
            if self._writer.body.stream:
                await self._stream(send)
            else:
                await (await self._whole(scope["path"]))(scope, receive, send)
        finally:
            watcher.cancel()
            self._on_end()

    async def _whole(self, path: str) -> Response:
        writer = self._writer
        while len(writer.ends) < writer.choices and not self._inbox.is_left:
            if refusal := self._write(await self._inbox.take(None), lambda data: None):
                return refused(refusal, path)
        return Response() if self._inbox.is_left else JSONResponse(writer.whole())

    async def _stream(self, send: Send) -> None:
        writer, refusal = self._writer, None
        headers = [(name.lower().encode(), value.encode()) for name, value in _STREAM.items()]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        frames, clock = list(map(writer.frame, writer.start())), asyncio.get_running_loop().time
        due = clock() + _HEARTBEAT_SECONDS
        while len(writer.ends) < writer.choices and not (refusal or self._inbox.is_left):
            if frames or clock() >= due:
                text, frames = "".join(frames) or writer.heartbeat(), []
                await send({"type": "http.response.body", "body": text.encode(), "more_body": True})
                due = clock() + _HEARTBEAT_SECONDS
            events = await self._inbox.take(due - clock())
            refusal = self._write(events, lambda data: frames.append(writer.frame(data)))  # noqa: B023
        if not self._inbox.is_left:
            frames.append(writer.fail(refusal) if refusal else writer.finish())
            await send({"type": "http.response.body", "body": "".join(frames).encode()})

    def _write(self, events: list[tuple[int, Event]], keep: Callable[[dict[str, object]], None]) -> Refusal | None:
        for number, event in events:
            if isinstance(event, Refusal):
                return event
            if isinstance(event, End):
                self._writer.ends[number] = event
            for data in self._writer.add(number, event):
                keep(data)
        return None
