"""A layer on the CPU that fng's engine calls with no Python."""

from typing import Any

import torch
from torch import Tensor

from fng import NativeHandler
from pim_moe_core._paths import chosen_path
from pim_moe_core.torch import _cpu
from pim_moe_core.torch._gate import SWIGLU, ClampedSwiGLU
from pim_moe_core.torch._layer import moe
from pim_moe_core.torch._packed import Packed


class PreparedLayer:
    """It remembers where the weights lay, and prepares again only if they have moved. It does not keep them alive."""

    def __init__(self) -> None:
        self._known: tuple[object, tuple[int, int, object]] | None = None

    def handler(
        self,
        dtype: torch.dtype,
        gate_up: Tensor | Packed,
        down: Tensor | Packed,
        gate: ClampedSwiGLU | None = None,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
    ) -> NativeHandler | None:
        """`moe` for rows of `dtype`, on the present threads and CPU path, with the weights where they lie.

        None if any of them is not on the CPU, or would have to be converted.
        """
        gate, biases = gate or SWIGLU, (gate_up_bias, down_bias)
        weights = [each.data for each in (gate_up, down, *biases) if each is not None]
        places = [(each.data_ptr(), each.shape, each.stride(), each.dtype) for each in weights]
        settings = dtype, gate, places, _layout(gate_up), _layout(down), chosen_path.get(), torch.get_num_threads()
        if self._known is None or self._known[0] != settings:
            plain = [each for each in (gate_up, down, *biases) if isinstance(each, Tensor)]
            if not all(each.is_cpu for each in weights) or any(each.dtype != dtype for each in plain):
                return None
            if not all(bias is None or bias.is_contiguous() for bias in biases):
                return None
            x, ids = torch.empty(0, down.shape[1], dtype=dtype, device="cpu"), torch.empty(0, 1, device="cpu")
            # Only for its checks.
            activation: Any = gate
            moe(
                x, ids.long(), ids, gate_up, down, activation=activation, gate_up_bias=gate_up_bias, down_bias=down_bias
            )
            self._known = settings, _cpu.prepare(x, [gate_up], [down], *biases, gate)
        function, context, owner = self._known[1]
        return NativeHandler(function, context, len(down), (owner, weights))


def _layout(stack: Tensor | Packed) -> Any:
    return (stack.format, stack.depth, stack.transposed) if isinstance(stack, Packed) else None
