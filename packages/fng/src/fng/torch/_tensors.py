"""What every torch front end does before and after it hands raw addresses to native code."""

from collections.abc import Sequence

import torch
from torch import Tensor

_DTYPE_NAMES = {torch.float32: "float32", torch.bfloat16: "bfloat16", torch.float16: "float16"}
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def dtype_name(dtype: torch.dtype) -> str:
    """The name by which native code knows `dtype`."""
    if not isinstance(dtype, torch.dtype) or dtype not in _DTYPE_NAMES:
        raise TypeError(f"The dtype {dtype!r} is not supported. Use torch.float32, torch.bfloat16 or torch.float16.")
    return _DTYPE_NAMES[dtype]


def check_tensor(
    name: str,
    tensor: Tensor,
    shape: Sequence[int | str],
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
) -> None:
    """Raise unless `tensor` is a plain tensor of this shape, in which a string stands for any size."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}. Pass a torch.Tensor.")
    # A subclass that dispatches by itself, such as DTensor, has no memory at its address.
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__ or tensor.layout != torch.strided:
        raise TypeError(f"{name} is a {type(tensor).__name__} ({tensor.layout}). Pass a dense, local tensor.")
    # Nor has a wrapper of torch.func, though it may give an address.
    if not torch.compiler.is_dynamo_compiling() and torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        raise TypeError(f"{name} is inside a transform of torch.func. Call this outside it, and use torch.autograd.")
    if not (tensor.is_cpu or tensor.is_cuda):
        raise ValueError(f"{name} is on {tensor.device}. Move it to the CPU or a CUDA device.")
    found = tensor.shape
    fits = len(found) == len(shape)
    for axis, size in enumerate(shape):
        fits = fits and (size == found[axis] or type(size) is str)
    if not fits:
        wanted = ", ".join(map(str, shape))
        raise ValueError(f"{name} has the shape {list(found)}. Pass a tensor of shape [{wanted}].")
    if dtype is not None and tensor.dtype != dtype:
        raise TypeError(f"{name} is {tensor.dtype}, but must be {dtype}. Convert it with .to({dtype}).")
    if device is not None and tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, but must be on {device}. Move it with .to().")


def check_routing(
    expert_ids: Tensor,
    weights: Tensor | None,
    shape: Sequence[int | str],
    device: torch.device | None = None,
) -> None:
    """Raise unless these are integer ids and floating-point weights, both of this shape."""
    check_tensor("expert_ids", expert_ids, shape, device=device)
    if expert_ids.dtype not in _INTEGERS:
        raise TypeError(f"expert_ids is {expert_ids.dtype}. Pass integers, such as the indices from topk.")
    # Comparing a traced size would make it a guard.
    if isinstance(slots := expert_ids.numel(), int) and not torch.compiler.is_compiling() and slots >= 2**31:
        raise ValueError(f"Cannot route {slots} slots at once. Split the batch.")
    if weights is not None:
        check_tensor("weights", weights, expert_ids.shape, device=device)
        if not weights.is_floating_point():
            raise TypeError(f"weights is {weights.dtype}. Pass floating-point routing weights.")
