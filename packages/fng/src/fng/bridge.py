"""Tensors between torch and JAX through DLPack, and JAX functions inside torch's autograd."""

# ruff: noqa: E402
import functools
import itertools
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from fng._extras import require

require("jax", needed_by="The bridge")
require("torch", needed_by="The bridge")

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import Tensor

__all__ = ["copies", "from_jax", "to_jax", "to_torch"]

# XLA uses memory in place only if it starts at a multiple of this.
_ALIGNMENT = 64
_WIDE = (torch.int64, torch.uint64, torch.float64, torch.complex128)


class _Count:
    def __init__(self) -> None:
        self.value, self._lock = 0, threading.Lock()

    def add(self) -> None:
        with self._lock:
            self.value += 1


_copies = _Count()
_in_use: deque[tuple[torch.Event, jax.Array]] = deque()


def _unavoidable(copy: bool | None, obstacle: str, remedy: str) -> None:
    if copy is False:
        raise ValueError(f"This cannot cross without a copy, because {obstacle}. {remedy}, or allow the copy.")
    if copy is None:
        _copies.add()


def copies() -> int:
    """How many tensors this process could not share, and so copied."""
    return _copies.value


def to_jax(tensor: Tensor, *, copy: bool | None = None) -> jax.Array:
    """An array on the tensor's memory, which it keeps alive. Do not change the tensor while JAX may read it.

    Args:
        copy: by default only if sharing is impossible. False raises then, and True always copies.
    """
    if not isinstance(tensor, Tensor):
        raise TypeError(f"to_jax got a {type(tensor).__name__}. Pass a torch.Tensor.")
    if tensor.dtype in _WIDE and not jax.enable_x64.value:
        raise TypeError(
            f"JAX would narrow this {tensor.dtype} tensor to 32 bits. Convert it yourself, or set jax_enable_x64."
        )
    tensor = tensor.detach()
    if not tensor.is_contiguous() or tensor.is_neg() or tensor.is_conj():
        _unavoidable(copy, "its values do not lie in order", "Call .contiguous()")
        copy = True
    elif tensor.data_ptr() % _ALIGNMENT:
        _unavoidable(copy, f"it does not start at a multiple of {_ALIGNMENT} bytes", "Call .clone()")
        copy = True
    if copy:
        tensor = tensor.clone(memory_format=torch.contiguous_format)
    if tensor.is_cuda:
        # DLPack orders JAX's stream after torch's. This keeps torch from reusing the memory too early on its own.
        tensor.record_stream(torch.cuda.current_stream(tensor.device))
    # Through one dimension, since torch leaves the stride of a dimension of size 1 arbitrary.
    array: jax.Array = jax.dlpack.from_dlpack(tensor.view(-1).view(tensor.shape))
    return array


def from_jax(array: jax.Array, *, copy: bool | None = None) -> Tensor:
    """A tensor on the array's memory, which it keeps alive. JAX takes that memory for constant.

    Args:
        copy: as for `to_jax`.
    """
    if not isinstance(array, jax.Array) or isinstance(array, jax.core.Tracer):
        raise TypeError(f"from_jax got a {type(array).__name__}. Pass a JAX array, outside of jit and grad.")
    if len(array.sharding.device_set) > 1:
        if array.is_fully_replicated:
            array = array.addressable_data(0)
        elif not array.is_fully_addressable:
            raise ValueError("Parts of this array lie in other processes. Pass one of its addressable_shards.")
        else:
            _unavoidable(copy, "it is split over several devices", "Pass one shard")
            array, copy = jax.device_put(np.asarray(array), min(array.devices(), key=lambda each: each.id)), None
    tensor: Tensor = torch.from_dlpack(array)  # type: ignore[attr-defined]
    if tensor.is_cuda:
        weakref.finalize(tensor.untyped_storage(), _keep_for_stream, array, tensor.device).atexit = False
    return tensor.clone() if copy else tensor


def _keep_for_stream(array: jax.Array, device: torch.device) -> None:
    """torch drops a tensor as soon as its last kernel is queued, and JAX could then reuse the memory."""
    _in_use.append((torch.cuda.current_stream(device).record_event(), array))
    while _in_use and _in_use[0][0].query():
        _in_use.popleft()


def to_torch(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` on tensors, with its gradients. Arguments and results may be nested in tuples, lists and dicts."""

    @functools.wraps(function)
    @torch.compiler.disable
    def call(*args: Any, **kwargs: Any) -> Any:
        structure: Any
        leaves, structure = jax.tree.flatten((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        out_structure: list[Any] = []

        def flat(*arrays: jax.Array) -> list[jax.Array]:
            given = iter(arrays)
            args, kwargs = structure.unflatten(next(given) if isinstance(leaf, Tensor) else leaf for leaf in leaves)
            results, found = jax.tree.flatten(function(*args, **kwargs))
            out_structure.append(found)
            return list(map(_as_array, results))

        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            results = _Differentiable.apply(flat, *tensors)
        else:
            results = _results(flat(*map(to_jax, tensors)), {each.data_ptr() for each in tensors})
        return out_structure[0].unflatten(results)

    return call


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, flat: Callable[..., list[jax.Array]], *tensors: Tensor) -> tuple[Tensor, ...]:
        arrays, needed = list(map(to_jax, tensors)), ctx.needs_input_grad[1:]

        def of_needed(*varied: jax.Array) -> list[jax.Array]:
            given = iter(varied)
            return flat(*(next(given) if need else array for array, need in zip(arrays, needed, strict=True)))

        outputs, ctx.pull_back = jax.vjp(of_needed, *itertools.compress(arrays, needed))
        ctx.kept = _addresses(jax.block_until_ready(jax.tree.leaves(ctx.pull_back)))
        results = _results(outputs, {each.data_ptr() for each in tensors})
        # JAX may read these again, so torch must notice a change to them.
        ctx.save_for_backward(*tensors, *(each for each in results if each.data_ptr() in ctx.kept))
        ctx.mark_non_differentiable(*(each for each in results if not _is_inexact(each)))
        ctx.outputs = [(each.shape, each.sharding if each.committed else None) for each in outputs]
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError("The bridge has no double backward. Take the first derivative with jax.grad.")
        ctx.saved_tensors  # noqa: B018  (raises if one has changed)
        # The two libraries' gradients of complex numbers are each other's conjugates.
        cotangents = [
            jax.device_put(to_jax(gradient.conj().resolve_conj().contiguous()), sharding)
            if _is_inexact(gradient)
            else np.zeros(shape, jax.dtypes.float0)
            for gradient, (shape, sharding) in zip(gradients, ctx.outputs, strict=True)
        ]
        found = iter(_results(ctx.pull_back(cotangents), ctx.kept | {each.data_ptr() for each in gradients}))
        return None, *(next(found).conj() if need else None for need in ctx.needs_input_grad[1:])


def _results(outputs: Sequence[jax.Array], taken: set[int]) -> list[Tensor]:
    """Finished, so the inputs are free again. One at a `taken` address is copied, since torch may change it."""
    results = []
    for tensor in map(from_jax, jax.block_until_ready(outputs)):
        if tensor.numel() and tensor.data_ptr() in taken:
            _copies.add()
            tensor = tensor.clone()
        results.append(tensor)
        taken.add(tensor.data_ptr())
    return results


def _as_array(result: Any) -> jax.Array:
    if isinstance(result, jax.Array):
        return result
    array = jnp.asarray(result)
    if getattr(result, "dtype", array.dtype) != array.dtype:
        raise TypeError(f"JAX would narrow this {result.dtype} result. Convert it yourself, or set jax_enable_x64.")
    return array


def _addresses(arrays: Sequence[Any]) -> set[int]:
    shards = (shard for array in arrays if isinstance(array, jax.Array) for shard in array.addressable_shards)
    return {shard.data.unsafe_buffer_pointer() for shard in shards}


def _is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()
