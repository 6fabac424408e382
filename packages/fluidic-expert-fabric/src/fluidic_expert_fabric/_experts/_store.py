"""The experts that one of transformers' experts modules holds: their names, their layout, and how to run them."""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers.activations import SiLUActivation
from transformers.integrations import moe as hook

from fluidic_expert_fabric._core import require_names
from fluidic_expert_fabric._experts._ffn import Factors, Ffn, Projection
from fluidic_expert_fabric._experts._packed import PackedWeight, layout_of, memory_of, refusing_gradients, with_memory
from fluidic_expert_fabric._experts._packing import Choice, cannot_pack, repacked
from fluidic_expert_fabric._experts._share import without_label
from fng import NativeHandler
from fng.torch import gpu
from pim_moe_core.torch import ClampedSwiGLU, PreparedLayer, moe

require_names(hook, "_default_apply_gate")
# For experts that clamp their gate: what they add to the up values, and whether those and the gates take turns.
_CLAMPED = {"GptOssExperts": (1.0, True), "DeepseekV4Experts": (0.0, False)}


def is_experts(module: nn.Module) -> bool:
    # Not hasattr, which is slow on a module, and which a wrapper may answer for what it wraps.
    return "is_concatenated" in vars(module) or _is_llama4(module)


def is_silu(function: object) -> bool:
    return function is nn.functional.silu or type(function) in (nn.SiLU, SiLUActivation)


def our_ids(expert_ids: Tensor, num_experts: int) -> Tensor:
    """transformers marks "no expert" with the id E."""
    return expert_ids.long().masked_fill(expert_ids == num_experts, -1)


def trusted_ids(expert_ids: Tensor, num_experts: int) -> Tensor:
    """Those of a model's own router, for a store. On a GPU they need no kernel of their own, and no wait."""
    if torch.compiler.is_compiling() or not gpu.is_gpu(expert_ids.device):
        return our_ids(expert_ids, num_experts)
    ids = expert_ids.long().contiguous().detach()  # never the caller's own tensor, which would stay marked
    gpu.vouch_for(ids, num_experts)
    return ids


class ExpertStore:
    """It reads the module's parameters where they lie, in each call, so a store is cheap to make and never stale.

    A stack is a parameter with one entry for each bank: a matrix or a bias. An expert's buffers are its entries of all
    stacks, which for packed matrices are bytes. Any other parameter is dense. So is a norm with a row for each expert,
    which gets the experts' own ids.

    Attributes:
        name: the module's name in its model.
        held: the expert in each bank, or None while bank e holds expert e.
        is_llama4: its module lacks the hook's flags and gets no routing, and the weights scale the experts' input.
    """

    def __init__(self, module: Any, name: str = "") -> None:
        flags = vars(module)
        self.module, self.name = module, name
        self.held: Sequence[int] | None = None
        self.is_llama4 = _is_llama4(module)
        self.has_gate = bool(flags.get("has_gate", True))
        self.matrix_names = "gate_up_proj" if self.has_gate else "up_proj", "down_proj"
        self._has_bias, self._has_norm = bool(flags.get("has_bias")), bool(flags.get("has_post_expert_norm"))
        self._transposed = bool(flags.get("is_transposed", self.is_llama4))  # stored as [B, inputs, outputs]
        self._spares: Sequence[Sequence[Tensor]] = ()

    @property
    def stack_names(self) -> tuple[str, ...]:
        """In the module."""
        first, second = self.matrix_names
        return (first, second, f"{first}_bias", f"{second}_bias") if self._has_bias else (first, second)

    @property
    def full_names(self) -> list[str]:
        """The stacks' names in the model."""
        return [f"{self.name}.{leaf}".lstrip(".") for leaf in self.stack_names]

    @property
    def stacks(self) -> list[Any]:
        return [getattr(self.module, leaf) for leaf in self.stack_names]

    @property
    def memory(self) -> list[Tensor]:
        """The stacks' numbers or bytes, outside autograd."""
        return [memory_of(stack) for stack in self.stacks]

    @property
    def banks(self) -> int:
        return self._last.shape[0]

    @property
    def hidden(self) -> int:
        return self._last.shape[1 + self._transposed]

    @property
    def width(self) -> int:
        return self._last.shape[2 - self._transposed]

    @property
    def dtype(self) -> torch.dtype:
        return self._last.dtype

    @property
    def device(self) -> torch.device:
        return self._last.device

    @property
    def _last(self) -> Tensor:
        last: Tensor = self.module.down_proj
        return last

    def buffers(self, expert: int) -> list[Tensor]:
        """Views, one for each stack."""
        bank = expert if self.held is None else self.held.index(expert)
        return [stack[bank] for stack in self.memory]

    def others(self) -> dict[str, Tensor]:
        """The module's parameters and buffers that are no stacks, such as a norm's."""
        found = dict(self.module.named_parameters()) | dict(self.module.named_buffers())
        return {name: tensor for name, tensor in found.items() if name not in self.stack_names}

    def allocate(self, device: torch.device) -> None:
        """Give stacks on the meta device memory, whose values are yet to be filled in."""
        for leaf, stack in zip(self.stack_names, self.stacks, strict=True):
            values = with_memory(stack, torch.empty_like(memory_of(stack), device=device))
            self.module.register_parameter(leaf, nn.Parameter(values, stack.requires_grad))

    def repacked(self, index: int, matrices: Tensor, choice: Choice) -> Tensor:
        """Some of the first or the second matrices, as `choice` wants them."""
        try:
            return repacked(matrices, choice, self._transposed)
        except ValueError as error:
            raise cannot_pack(self.full_names[index], error) from None

    def to_buffer(self, index: int, values: Tensor) -> Tensor:
        """One expert's entry of a stack, as the stack holds it."""
        if (layout := layout_of(self.stacks[index])) != layout_of(values):
            values = self.repacked(index, values, layout[0] if layout else False)
        return memory_of(values)

    def with_spare(self, expert: int, buffers: Sequence[Tensor]) -> Self:
        """A store with one more bank, which is in no parameter. It only runs, and with no adapters or gradients."""
        assert self.held is not None
        larger = copy.copy(self)
        larger.held, larger._spares = (*self.held, expert), (*self._spares, [each[None] for each in buffers])
        return larger

    def run(
        self,
        rows: Tensor,
        banks: Tensor,
        weights: Tensor,
        adapters: Mapping[str, Sequence[Factors]] | None = None,
        divisor: float | Tensor = 1,
    ) -> Tensor:
        """Each row's weighted sum over the experts in its `banks`.

        Args:
            adapters: the low-rank terms of each matrix, by its name.
            divisor: of the experts' gradients, as one number or one for each bank.
        """
        first, second = self._projection(0, adapters), self._projection(1, adapters)
        if isinstance(divisor, Tensor) or divisor != 1:
            first, second = first.averaged(divisor), second.averaged(divisor)
        if adapters or self._has_norm or self.is_llama4:
            norm = self._normalize if self._has_norm else None
            y = Ffn(first, second, self._activation(), norm, self.is_llama4).run(rows, banks, weights)
        else:
            activation: Any = None if self._is_swiglu() else self._clamped_gate() or self._activation()
            biases = {"gate_up_bias": first.biases, "down_bias": second.biases}
            y = moe(rows, banks, weights, first.matrices, second.matrices, activation=activation, **biases)
        if not torch.is_grad_enabled():
            return y
        return refusing_gradients(y, [stack for stack in self.stacks if isinstance(stack, PackedWeight)])

    def native_handler(self, prepared: PreparedLayer) -> NativeHandler | None:
        """`run` with no adapters as one C function, where that needs no code of the module's own."""
        if self._has_norm or self.is_llama4 or gpu.is_gpu(self.device) or not self.addresses():
            return None
        gate = None if self._is_swiglu() else self._clamped_gate()
        if gate is None and not self._is_swiglu():
            return None
        first, second = self._projection(0, None), self._projection(1, None)
        return prepared.handler(self.dtype, first.matrices, second.matrices, gate, first.biases, second.biases)

    def addresses(self) -> list[int]:
        """Where the stacks lie. It is empty if one is no parameter, as under a parametrization."""
        try:
            stacks = [self.module._parameters[leaf] for leaf in self.stack_names]
        except KeyError:
            return []
        return [(each.packed.data if isinstance(each, PackedWeight) else each).data_ptr() for each in stacks]

    def low_rank(self, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        """PEFT's A [B, rank, N] and B [B, M, rank] as [B, rank, inputs] and [B, outputs, rank]."""
        # PEFT goes by the module's own flag, without which it takes Llama 4's outputs for its inputs.
        return (b.mT, a.mT) if self._transposed and "is_transposed" not in vars(self.module) else (a, b)

    def product(self, first: Tensor, second: Tensor) -> Tensor:
        """Of the factors from `low_rank`, in the stacks' own layout."""
        return first.mT @ second.mT if self._transposed else second @ first

    @property
    def activation_kind(self) -> type:
        """The class of the function inside the gate."""
        function = getattr(self.module, "act_fn", None)
        return nn.SiLU if is_silu(function) else type(function)

    @property
    def activation_settings(self) -> str:
        """Its class, and the module's other numbers, such as a clamp's limit."""
        numbers = {name: value for name, value in vars(self.module).items() if isinstance(value, float)}
        return f"{self.activation_kind.__name__} {sorted(numbers.items()) or ''}".strip()

    def require_flags(self) -> None:
        """A flag that transformers has renamed would read as false, and the weights be taken in another layout."""
        if not self.is_llama4:
            flags = "is_concatenated", "has_gate", "has_bias", "is_transposed", "has_post_expert_norm"
            require_names(self.module, *flags, "_apply_gate", *["_apply_post_expert_norm"] * self._has_norm)

    def unusual_feature(self) -> str | None:
        """What keeps these from being two plain matrices around the hook's own gate, in words."""
        features = {
            "a routing of its own": self.is_llama4,
            "packed weights": any(map(layout_of, self.stacks)),
            "biases": self._has_bias,
            "transposed weights": self._transposed,
            "no gate": not self.has_gate,
            "a norm after each expert": self._has_norm,
            "a gate function of its own": not self._has_usual_gate(),
        }
        return next((feature for feature, present in features.items() if present), None)

    def sources(self, index: int) -> list[Tensor]:
        """The tensors that the first or the second matrices are made from."""
        return [getattr(self.module, self.matrix_names[index])]

    def matrices(self, index: int, dtype: torch.dtype) -> Tensor:
        """The first or the second matrices as ordinary numbers, outside autograd."""
        return self.sources(index)[0].detach().to(dtype)

    def _projection(self, index: int, adapters: Mapping[str, Sequence[Factors]] | None) -> Projection:
        name = self.matrix_names[index]
        matrices = self._all_banks(name, index, self._transposed)
        biases = self._all_banks(f"{name}_bias", index + 2, False) if self._has_bias else None
        return Projection(matrices, biases, adapters.get(name, ()) if adapters else ())

    def _all_banks(self, leaf: str, index: int, transposed: bool) -> Any:
        own: Any = without_label(getattr(self.module, leaf), self.held)
        spares: list[Any] = [spare[index] for spare in self._spares]
        if isinstance(own, PackedWeight):
            own, spares = own.packed, list(map(own.packed.with_data, spares))
        if not spares:
            return own.mT if transposed else own
        return [each.mT if transposed else each for each in (own, *spares)]

    def _is_swiglu(self) -> bool:
        return self._has_usual_gate() and self.activation_kind is nn.SiLU

    def _has_usual_gate(self) -> bool:
        gate = getattr(self.module, "_apply_gate", None)
        return self.has_gate and getattr(gate, "__func__", None) is hook._default_apply_gate

    def _clamped_gate(self) -> ClampedSwiGLU | None:
        """The kernel's own, where that is what the module computes."""
        module, kind = self.module, type(self.module).__name__
        if kind not in _CLAMPED or "_apply_gate" in vars(module) or torch.compiler.is_compiling():
            return None
        numbers = vars(module).get("limit"), vars(module).get("alpha", 1.0)
        if all(type(each) in (int, float) for each in numbers):
            return _checked_gate(
                type(module)._apply_gate, ClampedSwiGLU(*numbers, *_CLAMPED[kind]), self.activation_kind
            )
        return None

    def _activation(self) -> Callable[[Tensor], Tensor]:
        module = self.module
        if self.is_llama4:
            return lambda rows: hook._default_apply_gate(module, rows)
        activation: Callable[[Tensor], Tensor] = module._apply_gate if self.has_gate else module.act_fn
        return activation

    def _normalize(self, rows: Tensor, banks: Tensor) -> Tensor:
        # An unused place may have the bank -1 or B. Any expert will do for it.
        ids = banks.clamp(0, self.banks - 1) if self.held is None else banks.new_tensor([*self.held, 0])[banks]
        normalized: Tensor = self.module._apply_post_expert_norm(rows, ids)
        return normalized


@functools.lru_cache(maxsize=64)
def _checked_gate(function: Callable[..., Tensor], gate: ClampedSwiGLU, activation: type) -> ClampedSwiGLU | None:
    """By a probe, since another version of transformers may mean something else by the same names."""
    module = SimpleNamespace(limit=gate.limit, alpha=gate.alpha, act_fn=nn.SiLU() if activation is nn.SiLU else None)
    probe = torch.arange(256, dtype=torch.float64, device="cpu").square().sin()[None] * 3 * gate.limit
    try:
        return gate if torch.allclose(function(module, probe), gate(probe)) else None
    except (AttributeError, TypeError):  # it needs more than these
        return None


def _is_llama4(module: nn.Module) -> bool:
    """Giving its experts the hook's flags would change the shapes of PEFT's adapters."""
    return type(module).__name__ == "Llama4TextExperts"
