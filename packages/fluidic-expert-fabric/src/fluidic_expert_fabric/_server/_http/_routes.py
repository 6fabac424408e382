"""The server's paths."""

import asyncio
import base64
import functools
import hashlib
import re
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

from fastapi import FastAPI, Request
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import HTMLResponse, JSONResponse, Response

from fluidic_expert_fabric._server._engine import Engine, unexpected
from fluidic_expert_fabric._server._http._completions import ChatBody, ChatWriter, CompletionBody, CompletionWriter
from fluidic_expert_fabric._server._http._desk import Desk
from fluidic_expert_fabric._server._http._fields import Body
from fluidic_expert_fabric._server._http._guard import refused
from fluidic_expert_fabric._server._http._messages import MessageBody, MessageWriter
from fluidic_expert_fabric._server._http._metrics import Metrics
from fluidic_expert_fabric._server._http._responses import ResponseBody, ResponseWriter
from fluidic_expert_fabric._server._http._writer import Writer
from fluidic_expert_fabric._server._job import Worker
from fluidic_expert_fabric._server._request import Json, Refusal

PATIENCE_SECONDS = 60
_LEAST_BODY, _BODY_PER_TOKEN = 4 << 20, 32
_APIS: dict[str, tuple[type[Body], type[Writer]]] = {
    "/v1/chat/completions": (ChatBody, ChatWriter),
    "/v1/completions": (CompletionBody, CompletionWriter),
    "/v1/responses": (ResponseBody, ResponseWriter),
    "/v1/messages": (MessageBody, MessageWriter),
}


def application(engine: Engine, worker: Worker, name: str, queue: int) -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False)  # its own pages come from other hosts
    scheduler, most_bytes = engine.scheduler, max(_LEAST_BODY, _BODY_PER_TOKEN * engine.context)
    desk, page = Desk(engine, name, scheduler.most + queue), Path(__file__).with_name("page.html").read_text("utf-8")
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "fluidic"}
    card |= {"type": "model", "display_name": name, "max_model_len": engine.context}
    card |= {"created_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()), "max_input_tokens": engine.context}

    def status() -> Json:
        running, cache = len(scheduler.running), scheduler.prefixes
        return {
            "model": name,
            "failure": engine.failure or engine.outage,
            "runs_on": engine.runner.description,
            "context": engine.context,
            "cache_tokens": engine.cache_tokens,
            "cache_share": min(max(1 - cache.room / cache.size, 0), 1),
            "running": running,
            "waiting": max(desk.taken - running, 0),
            "ranks": worker.ranks(),
        }

    engine.observe = (metrics := Metrics(name, status)).observe

    def post(path: str, kind: type[Body], answer: Callable[[Body], Awaitable[Response]]) -> None:
        async def endpoint(request: Request) -> Response:
            try:
                data = await _read(request, most_bytes)
                return await answer(await desk.prepared(lambda: kind.parsed(data)))
            except Exception as error:
                return refused(error if isinstance(error, Refusal) else unexpected(error), path)

        app.add_api_route(path, endpoint, methods=["POST"])

    async def count(body: Body) -> Response:
        return JSONResponse({"input_tokens": await desk.count_tokens(body)})

    for path, (body, writer) in _APIS.items():
        post(path, body, functools.partial(desk.reply, kind=writer))
    post("/v1/messages/count_tokens", MessageBody, count)

    @app.get("/v1/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [card], "has_more": False})

    @app.get("/v1/models/{any_name:path}")
    async def model() -> Response:
        return JSONResponse(card)

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        fabric, failure = engine.fabric, engine.failure
        ranks = {"ranks": fabric.world_size, "lost_ranks": fabric.group.gone}
        if reason := failure or engine.outage:
            return JSONResponse({"status": "failed" if failure else "waiting", "reason": reason} | ranks, 503)
        return JSONResponse({"status": "ok"} | ranks)

    page_headers = {"Content-Security-Policy": _policy_for(page)}

    @app.api_route("/", methods=["GET", "HEAD"])
    async def first_page() -> Response:
        return HTMLResponse(page, headers=page_headers)

    # These two ask the other ranks, and so run on threads.
    app.get("/status")(lambda: JSONResponse(status()))
    app.get("/metrics")(lambda: Response(metrics.text(), media_type=CONTENT_TYPE_PLAIN_0_0_4))

    @app.exception_handler(HTTPException)
    async def unknown(request: Request, error: HTTPException) -> Response:
        text = f"There is no {request.method[:20]} {request.scope['path'][:200]}. POST to one of {', '.join(_APIS)}."
        return refused(Refusal(text, error.status_code), request.scope["path"])

    return app


async def _read(request: Request, most: int) -> bytes:
    too_large = Refusal(f"The body is larger than the {most} bytes that this server takes. Shorten it.", 413)
    if int(request.headers.get("content-length", 0)) > most:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(PATIENCE_SECONDS):
            async for part in request.stream():
                body += part
                if len(body) > most:
                    raise too_large
    except (TimeoutError, ClientDisconnect):
        raise Refusal(f"The body did not arrive within {PATIENCE_SECONDS} s. Send it again.", 408) from None
    return bytes(body)


def _policy_for(page: str) -> str:
    """Only the page's own script and style run, whatever text gets into it."""
    own = {
        kind: base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
        for kind, text in re.findall(r"<(script|style)>(.*?)</\1>", page, re.DOTALL)
    }
    inline = "".join(f"{kind}-src 'sha256-{digest}'; " for kind, digest in own.items())
    return f"default-src 'none'; {inline}connect-src 'self'; img-src data:; frame-ancestors 'none'; form-action 'none'"
