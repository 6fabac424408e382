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
        pages = _Pages(batch, pool, self._windows, device := self._model.device)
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
    """One step's cache. It hands a layer the tokens that its sequences see, end to end.

    All indices go to the device at the start, so that no layer waits for it.
    """

    def __init__(self, batch: Ragged, pool: PagePool, windows: list[int | None], device: torch.device) -> None:
        self._page_pool, self._windows, table = pool, windows, batch.block_table.cpu().long()
        counts, ends = batch.query_starts.cpu().diff().long(), batch.context_lengths.cpu().long()
        self._counts = counts.tolist()
        self._new = _last_places(table, ends, counts).to(device)
        lengths = {each: ends.minimum(counts - 1 + each) if each else ends for each in set(windows)}
        self._seen = {each: (_last_places(table, ends, own).to(device), own.tolist()) for each, own in lengths.items()}

    def get_seq_length(self, layer: int = 0) -> int:
        return 0  # the positions are given

    def update(self, keys: Tensor, values: Tensor, layer: int, **_: Any) -> tuple[Tensor, Tensor]:
        shape = PageShape(keys.shape[1], keys.shape[3], values.shape[3], keys.dtype)
        by_head = self._page_pool.layer(layer, shape, keys.device).transpose(0, 1)
        by_head[:, self._new[0], self._new[1]] = torch.cat((keys[0], values[0]), -1)
        (pages, rows), _lengths = self._seen[self._windows[layer]]
        seen = by_head[:, pages, rows][None]
        return seen[..., : shape.key_width], seen[..., shape.key_width :]

    def attend(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, scale: float, sinks: Any) -> Tensor:
        """From [1, heads, tokens, width] to [1, T, heads, width]."""
        _, lengths = self._seen[window := self._windows[layer]]
        parts = queries.split(self._counts, 2), keys.split(lengths, 2), values.split(lengths, 2)
        outs = [_attend(*each, scale, window, sinks) for each in zip(*parts, strict=True)]
        return torch.cat(outs, 2).transpose(1, 2)


def _last_places(table: Tensor, ends: Tensor, counts: Tensor) -> Tensor:
    """[2, tokens]: the page and the row of each sequence's last `counts` tokens."""
    sequences = torch.repeat_interleave(counts)
    places = torch.arange(len(sequences), device="cpu") + (ends - counts.cumsum(0))[sequences]
    return torch.stack((table[sequences, places // PAGE_TOKENS], places % PAGE_TOKENS))


def _attend(queries: Tensor, keys: Tensor, values: Tensor, scale: float, window: int | None, sinks: Any) -> Tensor:
    """One sequence, whose queries are its last tokens."""
    (_, heads, count, _), length, outs = queries.shape, keys.shape[2], []
    if count == 1 and sinks is None:  # it has been handed just what it sees
        return torch.nn.functional.scaled_dot_product_attention(queries, keys, values, scale=scale, enable_gqa=True)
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
