"""The experts of a model of your own, which are passed beside its Fabric as `stacks=`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fluidic_expert_fabric._core import Fabric
from fng.torch import check_tensor


def check_stacks(target: object, fabric: Fabric, stacks: Sequence[Tensor]) -> None:
    """`target` is what the caller passed: a sharded model, or the fabric itself."""
    if (target is fabric) != bool(len(stacks)) or isinstance(stacks, Tensor):
        raise TypeError("Pass a sharded model, or a Fabric and as stacks= a list of all its tensors [banks, ...].")
    for stack in stacks:
        check_tensor("A stack", stack, (len(fabric.group.held), *["N"] * (getattr(stack, "ndim", 1) - 1)))


def add_up_copies(target: object, fabric: Fabric, stacks: Sequence[Tensor]) -> None:
    """`sync_gradients` for stacks."""
    with fabric.exchange.together("sync_gradients") as gather, torch.no_grad():
        check_stacks(target, fabric, stacks)
        outlines = gather([[stack.shape[1:], str(stack.dtype), stack.requires_grad] for stack in stacks])
        if any(each != outlines[0] for each in outlines):
            raise ValueError("The ranks' stacks differ. Pass the same tensors in the same order on all.")
        for stack in stacks if fabric.group.copies else ():
            if stack.requires_grad:
                stack.grad = torch.zeros_like(stack) if stack.grad is None else stack.grad
                fabric.group.copies.add_up(stack.grad)
