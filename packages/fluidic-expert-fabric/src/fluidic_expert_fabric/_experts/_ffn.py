"""The experts' two matmuls and what lies around them, on our kernels."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from pim_moe_core.torch import Packed, combine, down, matmul, route, up


class Factors(NamedTuple):
    """Adds scale * second @ first to each matrix of a stack: [B, outputs, rank] by [B, rank, inputs]."""

    first: Tensor
    second: Tensor
    scale: float


class Projection(NamedTuple):
    """One of the two matmuls. Its matrices [B, outputs, inputs] and biases lie in one stack, or in a list of them."""

    matrices: Any
    biases: Any
    adapters: Sequence[Factors]

    def averaged(self, divisor: float | Tensor) -> Self:
        """The same values, whose gradients are divided by one number, or by one for each bank."""

        def divided(weight: Any) -> Any:
            return _Divided.apply(weight, divisor) if weight is not None and weight.requires_grad else weight

        adapters = [Factors(divided(a), divided(b), scale) for a, b, scale in self.adapters]
        return type(self)(divided(self.matrices), divided(self.biases), adapters)


class Ffn(NamedTuple):
    """Experts that the fused kernel cannot run, in steps.

    Attributes:
        norm: of each expert's result, given the rows and their banks.
        weighs_input: whether the routing weight scales an expert's input, and not its result.
    """

    first: Projection
    second: Projection
    activation: Callable[[Tensor], Tensor]
    norm: Callable[[Tensor, Tensor], Tensor] | None
    weighs_input: bool

    def run(self, rows: Tensor, banks: Tensor, weights: Tensor) -> Tensor:
        first, second = self.first, self.second
        count = (
            first.matrices.shape[0] if isinstance(first.matrices, Tensor | Packed) else sum(map(len, first.matrices))
        )
        routed = route(banks, count)
        hidden = up(rows, routed, first.matrices, first.biases)
        for a, b, scale in first.adapters:
            hidden = hidden + matmul(up(rows, routed, a) * scale, routed, b)
        if self.weighs_input:
            # The first matmul has no bias, so the weight may follow it, and a token still travels once to a rank.
            hidden = (hidden * weights.flatten()[routed.pairs, None]).to(hidden.dtype)
            weights = torch.ones_like(weights)
        hidden = self.activation(hidden)
        terms = [(matmul(hidden, routed, a) * scale, b) for a, b, scale in second.adapters]
        if self.norm is None:
            y = down(hidden, routed, weights, second.matrices, second.biases)
            return sum((down(low, routed, weights, b) for low, b in terms), y)
        out = sum((matmul(low, routed, b) for low, b in terms), matmul(hidden, routed, second.matrices, second.biases))
        return combine(self.norm(out, banks.flatten()[routed.pairs]), routed, weights)


class _Divided(torch.autograd.Function):
    """Here and not in the sync, so that it may run twice, and a penalty on the weights keeps its size."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, divisor: float | Tensor) -> Tensor:
        ctx.divisor = divisor.view(-1, *[1] * (weight.ndim - 1)) if isinstance(divisor, Tensor) else divisor
        return weight.view_as(weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        # It comes straight from a kernel, so nobody else holds it.
        return gradient / ctx.divisor if torch.compiler.is_compiling() else gradient.div_(ctx.divisor), None
