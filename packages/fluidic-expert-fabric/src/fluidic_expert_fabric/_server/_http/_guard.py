"""Who may send a request."""

import hmac
from collections.abc import Collection
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from fluidic_expert_fabric._server._http._messages import anthropic_error
from fluidic_expert_fabric._server._http._writer import openai_error
from fluidic_expert_fabric._server._request import Refusal
from fng.local import is_loopback

_OPEN_PATHS = "/", "/health"


def refused(refusal: Refusal, path: str) -> Response:
    """In the form of the API that was called."""
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(refusal.status)
    body = anthropic_error(refusal) if path.startswith("/v1/messages") else openai_error(refusal)
    return JSONResponse(body, refusal.status, headers)


class Guard:
    """Stands before all paths.

    Args:
        is_local: whether only this machine can connect. Any page in its browser still can, also under a name of the
            page's own that leads here.
        origins: the other pages that may send requests.
    """

    def __init__(self, app: ASGIApp, key: str | None, is_local: bool, origins: Collection[str]) -> None:
        self._app, self._key, self._is_local, self._origins = app, key, is_local, origins

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(Headers(scope=scope), scope["path"])
        await (self._app if refusal is None else refused(refusal, scope["path"]))(scope, receive, send)

    def _refusal(self, headers: Headers, path: str) -> Refusal | None:
        host, origin = headers.get("host", ""), headers.get("origin")
        if self._is_local and not _is_local_name(host):
            return Refusal("This server answers only to local host names. Use localhost, or serve with --host.", 403)
        if origin is not None and origin not in (f"http://{host}", f"https://{host}", *self._origins):
            return Refusal("A page of another origin cannot use this server. Name it with --allow-origin.", 403)
        if self._key is None or path in _OPEN_PATHS:
            return None
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        given = bearer.strip() * (scheme.lower() == "bearer"), headers.get("x-api-key", "")
        if any(hmac.compare_digest(each.encode("latin-1"), self._key.encode()) for each in given):
            return None
        return Refusal("The API key is missing or wrong. Send it as a Bearer token.", 401, code="invalid_api_key")


def _is_local_name(host: str) -> bool:
    try:
        return is_loopback(urlsplit(f"//{host}").hostname or "")
    except ValueError:
        return False
