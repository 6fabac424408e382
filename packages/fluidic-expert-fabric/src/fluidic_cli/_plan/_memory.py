"""What each rank needs and what it may have, and so whether a model fits."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from fluidic_expert_fabric.tooling import ModelSizes, readers_for
from fng import RowFormat

# A weight, its gradient and AdamW's two moments, which torch keeps in the weight's dtype.
_TRAINING_FACTOR = 4
# PEFT makes its adapters in float32.
_ADAPTER_BYTES = 4 * _TRAINING_FACTOR
# Measured on ranks of `fluidic serve`: Python with torch and transformers, and then a tokenizer and the HTTP server.
_IMPORTS, _FRONT = 400 * 10**6, 60 * 10**6
# The server's longest chunk of a prompt, and the native step's bytes for each of a token's hidden values.
_CHUNK_TOKENS, _BYTES_PER_VALUE = 512, 100
_MOST_RANKS = 1024


class Host(NamedTuple):
    """Its bytes, those that the system keeps, and the most that each of its ranks gives to experts."""

    memory: int
    reserve: int
    expert_memory: int | None

    @classmethod
    def of(cls, memory: int, reserve: int | None, expert_memory: int | None) -> "Host":
        first = min(memory, 32 * 10**9)
        return cls(memory, first // 10 + (memory - first) // 50 if reserve is None else reserve, expert_memory)


class Rank(NamedTuple):
    """What it needs beside its experts, and its share of what its host has left then, which may be below 0."""

    dense: int
    kv_cache: int
    process: int
    left: int
    expert_memory: int | None

    @property
    def room(self) -> int:
        """For experts."""
        return max(0, self.left if self.expert_memory is None else min(self.left, self.expert_memory))


@dataclass(frozen=True)
class Job:
    """A model on some hosts.

    Attributes:
        fronts: None if all ranks have the dense weights.
        lora: the adapters' rank, or 0.
        repacks: whether loading changes the experts' format.
    """

    sizes: ModelSizes
    hosts: tuple[Host, ...]
    ranks_per_host: int
    fronts: int | None
    replicas: int
    train: bool
    lora: int
    repacks: bool

    @property
    def num_ranks(self) -> int:
        return len(self.hosts) * self.ranks_per_host

    @property
    def dense(self) -> int:
        return self._with_training(self.sizes.dense_bytes, self.sizes.dense_lora)

    @property
    def bank(self) -> int:
        return self._with_training(self.sizes.bank_bytes, self.sizes.bank_lora)

    def ranks(self) -> list[Rank]:
        heap = self._heap(self.num_ranks)
        return [rank for host in range(len(self.hosts)) for rank in self._ranks_on(host, heap)]

    def process(self, rank: int, banks: int) -> int:
        """One with fewer experts reads fewer at once. `ranks` counts the most, since the shares are not yet known."""
        return self._process(rank, banks, self._heap(self.num_ranks))

    def banks_on(self, rank: Rank) -> int:
        return min(rank.room // self.bank, self.sizes.num_experts)

    def lacking_banks(self) -> int:
        return max(0, self.replicas * self.sizes.num_experts - sum(map(self.banks_on, self.ranks())))

    def needed(self) -> int:
        """By all ranks together."""
        beside = sum(rank.dense + rank.kv_cache + rank.process for rank in self.ranks())
        return beside + self.replicas * self.sizes.num_experts * self.bank

    def missing(self) -> int:
        """The fewest bytes that the ranks would need on top of what they may have."""
        ranks, lacking = self.ranks(), self.lacking_banks()
        # An expert cannot be split, so further ones go where most of the room for one is left.
        unused = sorted(rank.room % self.bank for rank in ranks if self.banks_on(rank) < self.sizes.num_experts)
        return sum(max(0, -rank.left) for rank in ranks) + lacking * self.bank - sum(unused[::-1][:lacking])

    def fewest_hosts(self) -> int | None:
        """How many it takes from the start of the list, which goes on with more like its last."""
        count = 1
        # More hosts need a larger heap, and that may in turn take more hosts.
        while (needed := self._hosts_with(self._heap(count * self.ranks_per_host))) and needed > count:
            count = needed
        return needed and count

    def without_caps(self) -> Self:
        return replace(self, hosts=tuple(host._replace(expert_memory=None) for host in self.hosts))

    def formats_that_fit(self) -> list[dict[str, str]]:
        """As `from_pretrained`'s keywords. The dense weights are packed only where the experts alone will not do."""
        found: list[dict[str, str]] = []
        for choice in () if self.train else self.sizes.bank_bytes_as:
            found += next(([keywords] for keywords, job in self._packed(choice) if not job.missing()), [])
        return found

    def _packed(self, choice: str) -> Iterator[tuple[dict[str, str], Self]]:
        sizes = replace(self.sizes, bank_bytes=self.sizes.bank_bytes_as[choice])
        yield {"quantize": choice}, replace(self, sizes=sizes, repacks=True)
        for dense in "int8", "int4":
            smaller = replace(sizes, dense_bytes=sizes.dense_bytes_as[dense])
            yield {"quantize": choice, "quantize_dense": dense}, replace(self, sizes=smaller, repacks=True)

    def _with_training(self, weights: int, adapter_values: int) -> int:
        return weights * _TRAINING_FACTOR if self.train else weights + self.lora * adapter_values * _ADAPTER_BYTES

    def _heap(self, ranks: int) -> int:
        rows = RowFormat(self.sizes.shape.hidden, self.sizes.top_k, self.sizes.dtype)
        return rows.default_heap_bytes(min(ranks, _MOST_RANKS))

    def _is_front(self, rank: int) -> bool:
        return self.fronts is None or rank < self.fronts

    def _process(self, rank: int, banks: int, heap: int) -> int:
        sizes, shape = self.sizes, self.sizes.shape
        expanded = shape.weights * shape.itemsize
        expert = expanded if self.repacks else sizes.bank_bytes // sizes.layers
        loading = 2 * expert * readers_for(banks * sizes.bank_bytes, expanded)
        # A prompt's activations come after loading has ended.
        working = _FRONT + max(loading, _CHUNK_TOKENS * _BYTES_PER_VALUE * shape.hidden)
        return _IMPORTS + heap + (working if self._is_front(rank) else loading)

    def _ranks_on(self, number: int, heap: int) -> list[Rank]:
        host, each = self.hosts[min(number, len(self.hosts) - 1)], self.ranks_per_host
        front = self.dense, self.sizes.cache_bytes
        needs = [
            (*(front if self._is_front(rank) else (0, 0)), self._process(rank, self.sizes.num_experts, heap))
            for rank in range(number * each, (number + 1) * each)
        ]
        left = (host.memory - host.reserve - sum(map(sum, needs))) // each
        return [Rank(*need, left, host.expert_memory) for need in needs]

    def _hosts_with(self, heap: int) -> int | None:
        with_fronts = -(-(self.fronts or 0) // self.ranks_per_host)
        lacking, count = self.replicas * self.sizes.num_experts, 0
        while lacking > 0 or count < with_fronts:
            ranks = self._ranks_on(count, heap)
            if ranks[0].left < 0:
                return None
            banks = sum(map(self.banks_on, ranks))
            # From here on all hosts are alike.
            if count >= max(len(self.hosts) - 1, with_fronts):
                return count - (-lacking // banks) if banks else None
            lacking, count = lacking - banks, count + 1
        return count
