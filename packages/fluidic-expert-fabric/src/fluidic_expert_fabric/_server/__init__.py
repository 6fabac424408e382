"""Answering requests: scheduling, prompts and answers, and in `_http` the server. docs/serving.md describes it."""

from typing import Any

from fluidic_expert_fabric._server._engine import Engine, Limits
from fluidic_expert_fabric._server._job import Worker
from fluidic_expert_fabric._server._prompts import Prompts
from fluidic_expert_fabric._server._request import Chat, End, Reasoning, Refusal, Request, Sampling, Text

__all__ = [
    "Chat", "End", "Engine", "Limits", "Prompts", "Reasoning", "Refusal", "Request", "Sampling", "Text", "Worker",
    "http_front",
]  # fmt: skip


def http_front() -> Any:
    """The class of the server, which needs an extra."""
    try:
        from fluidic_expert_fabric._server._http import Front
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"Serving needs {error.name}, which is not installed. Run: pip install fastapi uvicorn prometheus-client"
        ) from None
    return Front
