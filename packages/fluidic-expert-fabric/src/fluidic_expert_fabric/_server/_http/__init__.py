"""The server. Only this folder needs the extra `serve`."""

from fluidic_expert_fabric._server._http._front import Front

__all__ = ["Front"]
