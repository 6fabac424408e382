"""Comparing a description with the model's own forward, on its own weights.

Each piece gets the input that it had in the model, so rounding does not add up over the layers. A fixed result stands
in for the experts, which both sides would run on the same kernels. So the check involves no other rank.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from fluidic_expert_fabric._model._step._families import Description
from fluidic_expert_fabric._model._step._modules import twin_of
from fluidic_expert_fabric._model._step._pages import PagePool
from fluidic_expert_fabric._model._step._parts import NotCovered, Parts
from fluidic_expert_fabric._model._step._sequences import Sequences
from pim_moe_core.torch import View

_TOKENS = 10
# A prompt, and then one token.
_CALLS = slice(_TOKENS - 1), slice(_TOKENS - 1, None)


@dataclass
class _Seen:
    """What went into one of the model's layers and came out. With experts, also their weights [T, E] and sums."""

    before: Tensor
    after: Tensor | None = None
    routing: Tensor | None = None
    sums: Tensor | None = None


class Check:
    def __init__(self, description: Description) -> None:
        self._description, model = description, description.model
        table, generator = model.model.embed_tokens.weight, torch.Generator().manual_seed(0)
        self._ids = torch.randint(len(table), (1, _TOKENS), generator=generator, device="cpu")
        self._positions = torch.arange(_TOKENS, device="cpu")[None] * 7 + 3
        self._seen: list[_Seen] = []
        self._cache, self._dtype = DynamicCache(), table.dtype
        # The model rounds after every operation, and near a tie that makes its router choose otherwise.
        self._tolerance, self._most_rerouted = (3e-4, 0.05) if table.dtype == torch.float32 else (0.1, 0.5)

    @torch.no_grad()
    def run(self) -> None:
        """Raises NotCovered if they differ."""
        description, logits = self._description, self._run_model()
        description.embed(parts := description.new_parts())
        self._compare("embedding", self._run(parts, {}, [parts.residual])[0][0], self._seen[0].before)
        rerouted = []
        for number, seen in enumerate(self._seen):
            routed = description.layer(parts := description.new_parts(), number)
            given = {parts.residual: seen.before} | ({routed.sums: seen.sums} if routed else {})
            (after, *routing, _), cache = self._run(parts, given, [parts.residual, *(routed[1:3] if routed else ())])
            own: Any = self._cache.layers[number]
            for found, expected in zip(cache.padded(0), (own.keys, own.values), strict=True):
                self._compare(f"cache of layer {number}", found, expected)
            self._compare(f"layer {number}", after, seen.after, seen.before)
            if seen.routing is not None:
                distance = (_spread(routing[0], routing[1], seen.routing.shape[1]) - seen.routing).abs().sum(1)
                rerouted.append(~(distance <= self._tolerance * seen.routing.abs().sum(1)))
        if (share := torch.cat(rerouted).float().mean()) > self._most_rerouted:
            raise NotCovered(f"its routers differ from their description for {share:.0%} of the tokens")
        (parts := description.new_parts()).program.keep(parts.residual)
        description.head(parts)
        self._compare("output head", self._run(parts, {parts.residual: self._seen[-1].after}, [])[0][-1], logits)

    def _run_model(self) -> Tensor:
        twin = twin_of(self._description.model)
        for layer in twin.model.layers:
            layer.forward = partial(self._watch_layer, layer.forward)
            if (experts := getattr(self._description.block(layer), "experts", None)) is not None:
                experts.forward = partial(self._watch_experts, experts.forward.fabric.num_experts)
        with torch.autocast("cpu", enabled=False):
            output = twin.forward(self._ids, position_ids=self._positions, cache=self._cache, return_dict=True)
        logits: Tensor = output.logits[0]
        return logits

    def _watch_layer(self, forward: Any, hidden_states: Tensor, *others: Any, **keywords: Any) -> Tensor:
        self._seen.append(seen := _Seen(hidden_states[0].clone()))
        after: Tensor = forward(hidden_states, *others, **keywords)
        seen.after = after[0].clone()
        return after

    def _watch_experts(self, experts: int, rows: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        seen = self._seen[-1]
        seen.routing, seen.sums = _spread(ids, weights, experts), seen.before.roll(1, 1) / 4
        return seen.sums.clone()

    def _run(self, parts: Parts, given: dict[View, Any], wanted: list[View]) -> tuple[list[Tensor], Sequences]:
        """The wanted buffers and then the program's result, for all tokens."""
        program, sequences, found = parts.program, Sequences(PagePool()), []
        for call in _CALLS:
            count = self._ids[:, call].shape[1]
            batch, sequences = sequences.extended(
                self._ids[:, call], self._positions[:, call], [sequences.columns + count], count
            )
            arena = program.arena(count)
            for view, rows in given.items():
                arena[view][:, 0] = rows[call]
            pools = [sequences.pool.layer(0, shape, self._ids.device) for shape in program.page_shapes]
            result = program.run(batch, pools, None, arena)
            found.append([*(arena[view][:, 0] for view in wanted), result])
        return [torch.cat(each) for each in zip(*found, strict=True)], sequences

    def _compare(self, what: str, found: Tensor, expected: Any, before: Tensor | None = None) -> None:
        """Relative to what the piece has added."""
        expected = expected.double()
        size, error = (expected if before is None else expected - before).norm(), (found - expected).norm()
        if not error <= self._tolerance * size + 2 * torch.finfo(self._dtype).eps * expected.norm():
            raise NotCovered(f"its {what} differs from the description by {error / size:.2%}")


def _spread(ids: Tensor, weights: Tensor, experts: int) -> Tensor:
    return weights.new_zeros(len(ids), experts, dtype=torch.float32).scatter_add_(1, ids, weights.float())
