"""A transformers cache over a pool of pages."""

import copy
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor
from transformers import DynamicCache

from fluidic_expert_fabric._model._step._pages import PagePool
from fluidic_expert_fabric._model._step._sequences import Sequences


class PagedCache(DynamicCache):
    """It does on pages what `generate` asks of a cache. For anything else it turns into a DynamicCache, for good.

    That happens as soon as anybody reads `layers`, so no use of it can be wrong.

    Attributes:
        sequences: None once it has turned.
    """

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        """Like a DynamicCache's, and turned from the start. Only `over` makes one with pages."""
        self._plain = DynamicCache(*arguments, **keywords)
        vars(self).update({name: value for name, value in vars(self._plain).items() if name != "layers"})
        self.sequences: Sequences | None = None

    @classmethod
    def over(cls, plain: DynamicCache) -> Self:
        """It takes over an empty cache for the model."""
        cache = cls()
        cache._plain, cache.layer_class_to_replicate, cache.sequences = plain, None, Sequences(PagePool())
        return cache

    @property
    def layers(self) -> Any:
        if self.sequences is not None:
            # At once, or an interrupt could leave it half turned.
            vars(self).update(_plain=self._turned(), sequences=None)
        return self._plain.layers

    @layers.setter
    def layers(self, layers: Any) -> None:
        self._plain.layers, self.sequences = layers, None

    def __len__(self) -> int:
        return len(self._plain)

    def __repr__(self) -> str:
        return f"PagedCache({len(self)} layers, {self.get_seq_length()} tokens)"

    def __deepcopy__(self, memo: Any) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        """What is saved opens without this package."""
        return DynamicCache, (), dict(vars(self._turned()))

    @property
    def is_compileable(self) -> bool:
        return self._plain.is_compileable

    @property
    def is_initialized(self) -> bool:
        return self._plain.is_initialized if self.sequences is None else self.sequences.columns > 0

    @property
    def is_croppable(self) -> bool:
        return self._plain.is_croppable

    @property
    def is_sliding(self) -> list[bool]:
        return self._plain.is_sliding

    def activate_past_recording(self, **keywords: Any) -> None:
        self._plain.activate_past_recording(**keywords)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._plain.get_seq_length(layer_idx) if self.sequences is None else self.sequences.columns

    def reset(self) -> None:
        self._plain.reset()
        if self.sequences is not None:
            self.sequences = Sequences(PagePool())

    def crop(self, tokens_to_remove: int) -> None:
        if self.sequences is None or tokens_to_remove > 0:
            super().crop(tokens_to_remove)
        elif (columns := self.sequences.columns + int(tokens_to_remove)) > 0:
            self.sequences = self.sequences.cropped(columns)
        else:
            self.reset()

    def reorder_cache(self, beam_idx: Any) -> None:
        self.batch_select_indices(beam_idx)

    def batch_select_indices(self, indices: Any) -> None:
        if self.sequences is None:
            super().batch_select_indices(indices)
        self._select(lambda rows: rows[indices.cpu() if isinstance(indices, Tensor) else indices])

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.sequences is None:
            super().batch_repeat_interleave(repeats)
        self._select(lambda rows: rows.repeat_interleave(repeats))

    def _turned(self) -> DynamicCache:
        if (sequences := self.sequences) is None:
            return self._plain
        plain = copy.deepcopy(self._plain)
        for number in sequences.pool.shapes if sequences.columns else ():
            plain.update(*sequences.padded(number), number)
        return plain

    def _select(self, choose: Callable[[Tensor], Tensor]) -> None:
        if (old := self.sequences) is not None and old.columns:
            self.sequences = old.selected(choose(torch.arange(len(old.lengths), device="cpu")).tolist())
            old.release()
