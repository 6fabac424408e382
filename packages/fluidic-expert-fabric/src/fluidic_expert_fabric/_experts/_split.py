"""Which parameters are split over the ranks, and how each holds its experts. All others are dense."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from fluidic_expert_fabric._experts._packed import PackedWeight, memory_of, with_memory
from fluidic_expert_fabric._experts._store import ExpertStore, is_experts

# Adafactor's means, in torch and in transformers: the dimension that each is taken over, and whether it stays.
_MEANS = {"row_var": (-1, True), "col_var": (-2, True), "exp_avg_sq_row": (-1, False), "exp_avg_sq_col": (-2, False)}


@dataclass(frozen=True)
class Split:
    """The dimension `axis` of the tensor is (before, experts, after), flattened."""

    axis: int = 0
    before: int = 1
    after: int = 1

    def by_expert(self, tensor: Tensor) -> Tensor:
        """A view with one entry for each expert first. Of packed weights, it shows the bytes."""
        if isinstance(tensor, PackedWeight):
            return tensor.packed.data
        count = tensor.shape[self.axis] // (self.before * self.after)
        return torch.unflatten(tensor, self.axis, (self.before, count, self.after)).movedim(self.axis + 1, 0)

    def shape(self, shape: Sequence[int], count: int) -> tuple[int, ...]:
        """What `shape` becomes with `count` experts."""
        return (*shape[: self.axis], self.before * count * self.after, *shape[self.axis + 1 :])

    def take(self, tensor: Tensor, experts: Tensor) -> Tensor:
        """A copy that holds only `experts`, in that order."""
        chosen = self.by_expert(tensor)[experts.to(tensor.device)]
        if isinstance(tensor, PackedWeight):
            return with_memory(tensor, chosen)
        return chosen.movedim(0, self.axis + 1).flatten(self.axis, self.axis + 2).contiguous()

    def empty_like(self, tensor: Tensor, count: int) -> Tensor:
        """A tensor of its kind with room for `count` experts."""
        memory = memory_of(tensor)
        return with_memory(tensor, memory.new_empty(self.shape(memory.shape, count)))


def split_parameters(model: nn.Module) -> dict[nn.Parameter, Split]:
    """The experts' weights and biases, and their LoRA adapters."""
    splits: dict[nn.Parameter, Split] = {}
    module: Any
    for module in model.modules():
        if is_experts(module):
            splits |= dict.fromkeys(ExpertStore(module).stacks, Split())
        elif is_param_wrapper(module) and is_experts(module.get_base_layer()):
            splits |= adapter_splits(module)
    return splits


def split_names(model: nn.Module) -> set[str]:
    splits = split_parameters(model)
    return {name for name, weight in model.named_parameters(remove_duplicate=False) if weight in splits}


def keep_only(stores: Sequence[ExpertStore], experts: Sequence[int], but: Collection[Tensor] = ()) -> None:
    """Cut stores that hold all experts down to `experts`, in that order. The parameters keep their identity."""
    # A set, because layers may share their weights.
    for stack in {stack for store in stores for stack in store.stacks} - set(but):
        stack.grad = None
        stack.data = Split().take(stack.data, torch.tensor(experts, dtype=torch.int64, device="cpu"))
    for store in stores:
        store.held = experts


def is_param_wrapper(module: nn.Module) -> bool:
    """Whether this is PEFT's LoRA on one parameter of the module inside it."""
    return "parameter_name" in vars(module) and "lora_A" in module._modules


def adapter_splits(wrapper: Any) -> dict[nn.Parameter, Split]:
    """PEFT's A is [E * rank, inputs], and its B [outputs, rank * E]."""
    splits = {}
    for name in wrapper.lora_A:
        splits[wrapper.lora_A[name].weight] = Split(0, after=wrapper.r[name])
        splits[wrapper.lora_B[name].weight] = Split(1, before=wrapper.r[name])
    return splits


def state_split(key: str, value: Tensor, parameter: Tensor, split: Split) -> Split | str:
    """How an optimizer's `value` for a split parameter holds its experts, or else why it does not."""
    shape = list(parameter.shape)
    if key in _MEANS:
        over, stays = _MEANS[key]
        over %= parameter.ndim
        if over == split.axis:
            return "is a mean over a rank's experts"
        shape[over : over + 1] = [1] * stays
        split = replace(split, axis=split.axis - (not stays and over < split.axis))
    if list(value.shape) != shape:
        return f"has the shape {list(value.shape)}, where {shape} would show each expert's part"
    return split
