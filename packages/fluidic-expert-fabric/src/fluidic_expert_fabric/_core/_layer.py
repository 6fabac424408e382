"""Dispatch, a function and combine as one module, which can also serve."""

from collections.abc import Callable
from typing import Any, NoReturn, Protocol, TypeAlias

import torch
from torch import Tensor

from fluidic_expert_fabric._core._calls import Calls
from fng import FabricError, NativeHandler
from fng.torch import Exchange, check_tensor

ExpertsFunction: TypeAlias = Callable[[Tensor, Tensor, Tensor], Tensor]


class Answerer(Protocol):
    """Takes a layer's served rows just as they arrive, so that only rows in step go to its function."""

    def answer(self, rows: Tensor, banks: Tensor, weights: Tensor, variant: int) -> Tensor: ...

    def prepare(self) -> NativeHandler | None:
        """What answers with no Python until this rank next begins to serve, if anything can."""
        ...


class Layer(torch.nn.Module):
    """One expert layer across the ranks, from `Fabric.layer`.

    It starts in eval mode. There, a call without gradients is a serving call. Any other moves in step.
    """

    def __init__(
        self,
        calls: Calls,
        function: ExpertsFunction,
        device: torch.device | str | None,
        first_device: torch.device,
        answerer: Answerer | None = None,
    ) -> None:
        super().__init__()
        self.eval()
        self._calls, self.function = calls, function
        self._fixed_device = None if device is None else torch.device(device)
        self._latest_device = [first_device]  # in a list, since setting a module's attribute is slow
        add = calls.exchange.add_layer
        self.number = add(answerer.answer, answerer.prepare) if answerer else add(self._answer)

    def forward(self, x: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
        """The weighted sum of each token's experts, [T, H]. The arguments are those of `Fabric.dispatch`."""
        # Only with max_tokens are the shapes static and the mode certain, so that a graph can hold the layer.
        if torch.compiler.is_compiling() and self._calls.static:
            return self._in_step(x, expert_ids, weights, self.number)
        y: Tensor = self.in_one_call(x, expert_ids, weights, is_serving(self))
        return y

    @torch.compiler.disable
    def in_one_call(self, x: Tensor, expert_ids: Tensor, weights: Tensor, serving: bool, variant: int = 0) -> Tensor:
        """`forward` in a given mode. The `Answerer` of the rows gets `variant`."""
        with self._calls.call(serving) as serving:
            exchange = self._calls.exchange
            if not isinstance(x, Tensor):
                check_tensor("x", x, ("T", exchange.row_format.width))
            self._latest_device[0] = x.device
            if not serving:
                return self._in_step(x, expert_ids, weights, self.number + variant * Exchange.VARIANT_STEP)
            if x.is_floating_point() and torch.is_autocast_enabled(x.device.type):
                y = exchange.request(x.to(exchange.dtype), expert_ids, weights, self.number, variant)
                y = y.to(torch.get_autocast_dtype(x.device.type))
            else:
                y = exchange.request(x, expert_ids, weights, self.number, variant)
            served: Tensor = _Served.apply([y], x.new_empty(0).requires_grad_()) if torch.is_grad_enabled() else y
            return served

    def _in_step(self, x: Tensor, expert_ids: Tensor, weights: Tensor, number: int) -> Tensor:
        batch = self._calls.dispatch(x, expert_ids, weights, number)
        return self._calls.combine(self._compute(batch.rows, batch.banks, batch.weights, x.device), batch)

    def _answer(self, rows: Tensor, banks: Tensor, weights: Tensor, variant: int) -> Tensor:
        return self._compute(rows, banks, weights)

    def _compute(self, rows: Tensor, banks: Tensor, weights: Tensor, device: torch.device | None = None) -> Tensor:
        device = self._fixed_device or device or self._latest_device[0]
        if rows.device != device or banks.device != device:
            rows, banks, weights = rows.to(device), banks.to(device), weights.to(device)
        return self.function(rows, banks, weights)


class _Served(torch.autograd.Function):
    """Makes a backward pass raise, where it would otherwise stop in silence."""

    @staticmethod
    def forward(ctx: Any, result: list[Tensor], anchor: Tensor) -> Tensor:
        return result[0]  # in a list, autograd does not take it for an input and turn it into a view

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        raise FabricError("A serving call has no backward pass. Call the layer outside of serving() or generate.")


def is_serving(module: torch.nn.Module) -> bool:
    # Gradient mode alone would not do: reentrant checkpointing turns it off during training.
    return not (module.training or torch.is_grad_enabled())
