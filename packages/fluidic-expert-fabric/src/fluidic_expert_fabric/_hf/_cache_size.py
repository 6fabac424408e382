"""The size of the cache that transformers fills. A pass on the meta device shows it, whatever the family keeps."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import LinearAttentionCacheLayerMixin

from fluidic_expert_fabric._experts import ExpertStore
from fluidic_expert_fabric._model import FAMILIES

# Two lengths that are whole chunks for linear attention, and whole groups for a compressor.
_SHORT, _LONGER = 128, 256


def cache_bytes(model: Any, stores: list[ExpertStore], tokens: int) -> int:
    """For one sequence. It changes `model`, which must be on the meta device."""
    # Their routing depends on values, and they add nothing to the cache.
    for store in stores:
        store.module.forward = lambda rows, *routing, **more: rows
    try:
        layers = DynamicCache(config=model.config).layers
        if tokens <= _LONGER or not any(isinstance(layer, LinearAttentionCacheLayerMixin) for layer in layers):
            return sum(size for size, _ in _parts(model, tokens))
        # Linear attention loops over the tokens in Python, which would take minutes for a long context.
        total = 0
        for (short, _), (longer, window) in zip(_parts(model, _SHORT), _parts(model, _LONGER), strict=True):
            kept = min(tokens, window or tokens)
            total += longer + (longer - short) * max(0, kept - _LONGER) // (_LONGER - _SHORT)
        return total
    except Exception as error:
        reason = str(error).partition("\n")[0] or type(error).__name__
        raise ValueError(
            f"Cannot work out the KV cache of a {model.config.model_type} model without its weights "
            f"({reason}). Leave out --context, and leave room for the cache."
        ) from error


@torch.no_grad()
def _parts(model: Any, tokens: int) -> list[tuple[int, int | None]]:
    """The bytes and the window of each layer, and of what a cache keeps beside its layers."""
    # The step's pages also keep the tokens that have left a window.
    cache = DynamicCache() if type(model).__name__ in FAMILIES else None
    output = model.eval()(torch.zeros(1, tokens, dtype=torch.int64, device="meta"), cache=cache, use_cache=True)
    parts = map(vars, [*output.cache.layers, output.cache])
    return [(sum(each.nbytes for each in _tensors_in(part)), part.get("sliding_window")) for part in parts]


def _tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor) and value.ndim:
        yield value
    elif isinstance(value, dict | list | tuple):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(each)
