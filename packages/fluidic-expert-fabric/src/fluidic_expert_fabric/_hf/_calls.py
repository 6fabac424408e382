"""Making each call of a model one call of its fabric, whatever number of layers it runs."""

import functools
import inspect
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import nn
from transformers import GenerationMixin

from fluidic_expert_fabric._core import Fabric, is_serving
from fluidic_expert_fabric._hf._stepping import Stepper
from fluidic_expert_fabric._model import patch, sharded_layers, watch_of
from fluidic_expert_fabric._training import prepare_step
from fng import FabricError

_WHOLE = "_fluidic_whole_calls"


def has_whole_calls(model: nn.Module) -> bool:
    return _WHOLE in vars(model)


def make_calls_whole(model: nn.Module, fabric: Fabric) -> None:
    patch(model, _WHOLE, True)
    stepper = Stepper(model, fabric) if isinstance(model, GenerationMixin) else None
    patch(model, "forward", _as_one_call(model, "forward", fabric, functools.partial(is_serving, model), stepper))
    if hasattr(model, "generate"):
        patch(model, "generate", _as_one_call(model, "generate", fabric, lambda: True))


def _as_one_call(
    part: nn.Module, name: str, fabric: Fabric, serving: Callable[[], bool], stepper: Stepper | None = None
) -> MethodType:
    method, has_gpu = (
        getattr(part, name),
        fabric.device.type != "cpu" or any(each.is_cuda for each in part.parameters()),
    )

    def call(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        outermost, sealed, serves = not fabric.exchange.in_call, fabric.recovery.is_sealed, serving()
        if not fabric.steward.offer.has_dense:
            raise FabricError(f"Rank {fabric.rank} holds only experts, so it cannot be called. Call fef.serve on it.")
        if outermost and not serves:
            fabric.group.check_all_dense("make a call that has gradients or trains")
        # The rows of a call in step cannot go again, so its banks are repaired before it begins.
        if sealed and outermost and (not serves or fabric.max_tokens is not None):
            fabric.recovery.repair()
        with fabric.call(serves, confirm=True) as serves:
            if sealed and serves:
                fabric.recovery.repair()
            if sealed and (serves or (outermost and (name == "generate" or not torch.is_grad_enabled()))):
                fabric.recovery.avoid_drained()
            if outermost and name == "forward" and torch.is_grad_enabled():
                if sealed and _trains_experts(part):
                    fabric.recovery.before_change("Training them")
                if fabric.world_size > 1:
                    prepare_step(part, fabric)
            # A call in step on a GPU must not wait for it, or no graph could hold the call.
            elif outermost and not serves and (name == "generate" or fabric.device.type == "cpu"):
                watch_of(part).check_alone()
            if stepper is not None and (output := stepper.forward(serves, args, kwargs)) is not None:
                return output
            if not has_gpu:
                return method(*args, **kwargs)
            # A backward pass inside this call would otherwise run on a thread that waits for its end.
            with torch.autograd.set_multithreading_enabled(False):
                return method(*args, **kwargs)

    # A real method with no __wrapped__, because accelerate strips wrappers and binds what is left.
    signature, first = inspect.signature(method), inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
    vars(call)["__signature__"] = signature.replace(parameters=[first, *signature.parameters.values()])
    vars(call)["is_plain"] = name not in vars(part)  # so that the native step may leave it out
    call.__name__, call.__doc__ = name, method.__doc__
    return MethodType(torch.compiler.disable(call, recursive=False), part)


@torch.compiler.disable
def _trains_experts(model: nn.Module) -> bool:
    return any(stack.requires_grad for layer in sharded_layers(model) for stack in layer.store.stacks)
