"""The step's torch back end: the model's own forward with our attention, on any device. It is the reference."""

import copy
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from fluidic_expert_fabric._model._step._modules import Snapshot, twin_of
from fluidic_expert_fabric._model._step._pages import PagePool
from fluidic_expert_fabric._model._step._parts import NotCovered
from pim_moe_core.torch import PAGE_TOKENS, PageShape, Ragged

_ATTENTION = "fluidic_pages"
# The most scores that attention with sinks holds at once.
_SCORES = 2**24


def windows_of(config: Any) -> list[int | None]:
    """The most tokens that each layer's queries see."""
    layers = DynamicCache(config=config).layers
    if unknown := {type(layer) for layer in layers} - {DynamicLayer, DynamicSlidingWindowLayer}:
        raise NotCovered(f"its cache has a {unknown.pop().__name__}")
    return [vars(layer).get("sliding_window") for layer in layers]


class TorchStep:
    """For a causal language model with full, sliding or latent attention. Call it inside a serving call."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._follow_model()

    def __call__(self, batch: Ragged, pool: PagePool) -> Tensor:
        """The logits [L, vocabulary]."""
        batch.sizes()
        if not self._snapshot.holds():
            self._follow_model()
        pages, device = _Pages(batch, pool, self._windows), self._model.device
        ids, positions, rows = (each.to(device) for each in (batch.ids[None], batch.positions[None], batch.logit_rows))
        with torch.no_grad():
            output = self._twin.forward(ids, position_ids=positions, cache=pages, logits_to_keep=rows, pages=pages)
        logits: Tensor = output.logits[0]
        return logits

    def _follow_model(self) -> None:
        # A config chooses the attention, and the model's own may be in use by other threads and models.
        snapshot, config = Snapshot(self._model), copy.deepcopy(self._model.config)
        config._attn_implementation, config.return_dict = _ATTENTION, True
        self._windows, self._twin, self._snapshot = windows_of(config), twin_of(self._model, config), snapshot


class _Pages:
    """One step's cache. It hands a layer the tokens that its sequences see, end to end."""

    def __init__(self, batch: Ragged, pool: PagePool, windows: list[int | None]) -> None:
        self._page_pool, self._windows, self._table = pool, windows, batch.block_table.cpu().long()
        self._counts, self._ends = batch.query_starts.diff().tolist(), batch.context_lengths.tolist()
        sequences = torch.repeat_interleave(torch.tensor(self._counts, device="cpu"))
        places = torch.cat([torch.arange(end - count, end, device="cpu") for count, end in self._spans()])
        self._new = self._table[sequences, places // PAGE_TOKENS], places % PAGE_TOKENS

    def get_seq_length(self, layer: int = 0) -> int:
        return 0  # the positions are given

    def update(self, keys: Tensor, values: Tensor, layer: int, **_: Any) -> tuple[Tensor, Tensor]:
        shape = PageShape(keys.shape[1], keys.shape[3], values.shape[3], keys.dtype)
        pages, rows = (each.to(keys.device) for each in self._new)
        self._page_pool.layer(layer, shape, keys.device)[pages, :, rows] = torch.cat(
            (keys[0], values[0]), -1
        ).transpose(0, 1)
        seen = [
            self._page_pool.read(layer, table, self._first_seen(layer, count, end), end)
            for table, (count, end) in zip(self._table, self._spans(), strict=True)
        ]
        keys, values = (torch.cat(each, 1)[None] for each in zip(*seen, strict=True))
        return keys, values

    def attend(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, scale: float, sinks: Any) -> Tensor:
        """From [1, heads, tokens, width] to [1, T, heads, width]."""
        lengths = [end - self._first_seen(layer, count, end) for count, end in self._spans()]
        parts = queries.split(self._counts, 2), keys.split(lengths, 2), values.split(lengths, 2)
        outs = [_attend(*each, scale, self._windows[layer], sinks) for each in zip(*parts, strict=True)]
        return torch.cat(outs, 2).transpose(1, 2)

    def _spans(self) -> list[tuple[int, int]]:
        return list(zip(self._counts, self._ends, strict=True))

    def _first_seen(self, layer: int, count: int, end: int) -> int:
        return max(0, end - count + 1 - window) if (window := self._windows[layer]) else 0


def _attend(queries: Tensor, keys: Tensor, values: Tensor, scale: float, window: int | None, sinks: Any) -> Tensor:
    """One sequence, whose queries are its last tokens."""
    (_, heads, count, _), length, outs = queries.shape, keys.shape[2], []
    places, most = torch.arange(length, device=keys.device), max(1, _SCORES // (heads * max(length, 1)))
    for some, own in zip(queries.split(most, 2), places[length - count :].split(most), strict=True):
        behind = own[:, None] - places
        seen = (behind >= 0) & (behind < (window or length))
        out = torch.nn.functional.scaled_dot_product_attention(some, keys, values, seen, scale=scale, enable_gqa=True)
        if sinks is not None:
            # A sink is one more score, whose value is zeros, so it only takes a share of the result away.
            scores = (some.float().unflatten(1, (keys.shape[1], -1)) @ keys.float().mT[:, :, None]).flatten(1, 2)
            total = (scores * scale).masked_fill(~seen, -torch.inf).logsumexp(-1, keepdim=True)
            out = (out * (total - sinks.float()[:, None, None]).sigmoid()).to(out.dtype)
        outs.append(out)
    return torch.cat(outs, 2)


def _attention(
    module: Any, queries: Tensor, keys: Tensor, values: Tensor, mask: Any, *, pages: _Pages, scaling: float, **more: Any
) -> tuple[Tensor, None]:
    if mask is not None or more.get("softcap") is not None:
        raise NotCovered("its attention has a mask or a cap of its own")
    return pages.attend(module.layer_idx, queries, keys, values, scaling, more.get("s_aux")), None


AttentionInterface.register(_ATTENTION, _attention)
