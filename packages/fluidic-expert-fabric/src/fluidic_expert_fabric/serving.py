"""What the `fluidic` command needs to serve a model and to chat with it. It may change."""

from fluidic_expert_fabric._core import importing_private_names

with importing_private_names():
    from fluidic_expert_fabric._server import (
        Chat,
        End,
        Engine,
        Limits,
        Prompts,
        Reasoning,
        Refusal,
        Request,
        Sampling,
        Text,
        Worker,
        http_front,
    )

__all__ = [
    "Chat", "End", "Engine", "Limits", "Prompts", "Reasoning", "Refusal", "Request", "Sampling", "Text", "Worker",
    "http_front",
]  # fmt: skip
