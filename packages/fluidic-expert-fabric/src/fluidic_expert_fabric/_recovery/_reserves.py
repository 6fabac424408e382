"""Reserve banks, which take a lost rank's experts from the checkpoint when their rows first arrive."""

import functools
import threading
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from fluidic_expert_fabric._core import CheckpointError, Fabric, logger
from fluidic_expert_fabric._experts import CheckedSource, ExpertStore, memory_of
from fluidic_expert_fabric._model import ShardedLayer, keep_hook
from fluidic_expert_fabric._recovery._marks import Mark, marked, set_mark
from fng import Generations, Refused
from fng.transports.shm import free_bytes
from pim_hbm_bypass import GpuReserve
from pim_hbm_bypass.torch import reserve_like

# The share of a GPU, and the bytes of a host, that reserves leave free for activations and caches.
_GPU_HEADROOM, _HOST_HEADROOM = 0.1, 2**30


class NoRoom(MemoryError):
    """The rank holds as many experts as it may, or as its memory does."""


def check_room(device: torch.device, size: int) -> None:
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        free += torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        if free - size < _GPU_HEADROOM * total:
            raise NoRoom(f"Less than {_GPU_HEADROOM:.0%} of its GPU's memory would be left.")
    elif free_bytes() - size < min(_HOST_HEADROOM, 8 * size):
        raise NoRoom("Too little of its host's memory would be left.")


class Fallback:
    """The source from which the layers were loaded. It has a lost rank's experts only while none has changed.

    Attributes:
        trained: whether an expert has had a gradient. Another rank's may then differ from the source's.
        taken: the experts that have a reserve in any layer.
    """

    def __init__(self, source: CheckedSource, layers: Sequence[ShardedLayer]) -> None:
        # It keeps no layer, since the collector cannot follow a cycle through a gradient's hook.
        self.source, self.trained, self.has_warned = source, False, False
        self.taken, self._taking = set[int](), threading.Lock()
        self._versions, self._samples = _glance(layers)
        self._device, self._expert_bytes = layers[0].store.device, sum(_bank_bytes(each.store) for each in layers)
        for layer in layers:
            for stack in layer.store.stacks:
                keep_hook(layer.store.module, stack.register_post_accumulate_grad_hook(self._note_gradient))

    def take(self, expert: int, fabric: Fabric) -> None:
        with self._taking:
            if expert in self.taken:
                return
            limit = fabric.steward.offer.limit
            if limit is not None and len(fabric.group.held) + len(self.taken) >= limit:
                raise NoRoom(f"Its expert_memory holds only {limit} experts.")
            if isinstance(fabric.generation, Generations):  # only such a job can wait for the rank instead
                check_room(self._device, self._expert_bytes)
            self.taken = self.taken | {expert}

    def release(self, experts: Collection[int]) -> None:
        with self._taking:
            self.taken = self.taken - set(experts)

    def check_unchanged(self, layer: ShardedLayer, skip: Collection[int] = ()) -> None:
        """Raise unless this rank's experts of the layer equal the source's, so that the others' will too."""
        _check_no_adapters(layer)
        held = [expert for expert in layer.fabric.group.held if expert not in skip]
        grid = layer.fabric.exchange.grid
        lost_an_edit = not set(marked(grid, Mark.EDITED)).isdisjoint(layer.fabric.group.gone)
        if self.trained or lost_an_edit or not self._all_match([layer], held):
            raise CheckpointError(
                "The experts have changed since they were loaded, so the checkpoint's would be wrong. Use replicas=2."
            )

    def announce_edits(self, layers: Sequence[ShardedLayer]) -> None:
        """Mark this rank if its experts differ from the source's, which then cannot stand in for it."""
        if self.trained:
            return
        versions, samples = _glance(layers)
        if versions != self._versions or not torch.equal(samples, self._samples):
            fabric = layers[0].fabric
            set_mark(fabric.exchange.grid, Mark.EDITED, not self._all_match(layers, fabric.group.held))
            self._versions, self._samples = versions, samples  # last, since an interrupt may come

    def _all_match(self, layers: Sequence[ShardedLayer], experts: Sequence[int]) -> bool:
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            return all(all(pool.map(functools.partial(self.source.matches, each.store), experts)) for each in layers)

    def _note_gradient(self, stack: Tensor) -> None:
        self.trained = True


class Reserves:
    """One layer's. They follow its B banks, and take no memory or address space until an expert is missing.

    Attributes:
        suspect: set by any thread on a fault of the GPU. The banks are then checked before their next use.
    """

    def __init__(self, layer: ShardedLayer, fallback: Fallback) -> None:
        self._layer, self._fallback = layer, fallback
        self._banks: _Banks | None = None
        self._checked_in, self.suspect = -1, False

    @property
    def experts(self) -> list[int]:
        """The expert in each reserve bank."""
        return [] if self._banks is None else self._banks.experts

    @property
    def nbytes(self) -> int:
        return len(self.experts) * self.bank_bytes

    @property
    def bank_bytes(self) -> int:
        return _bank_bytes(self._layer.store)

    def clear(self) -> None:
        self._banks = None

    def take_in(self, banks: Tensor) -> tuple[ExpertStore, Tensor]:
        first, fabric = self._layer.store.banks, self._layer.fabric
        experts = (banks[banks >= first].unique() - first).tolist()
        try:
            if not fabric.steward.offer.has_files and (missing := set(experts) - set(self.experts)):
                raise Refused(min(missing))
            filled = self.fill(experts)
        except NoRoom:
            raise Refused(min(set(experts) - self._fallback.taken)) from None
        except CheckpointError as error:
            if not isinstance(fabric.generation, Generations):
                fabric.exchange.grid.native.end_job(str(error))
            if not self._fallback.has_warned:
                logger.warning("Rank %d cannot stand in for a lost one. %s", fabric.rank, error)
            self._fallback.has_warned = True
            raise Refused(min(set(experts) - set(self.experts) or experts)) from None
        return filled.store, filled.numbers[banks]

    def add(self, expert: int) -> None:
        """From any thread. The layer goes on answering during the read."""
        if expert not in self.experts:
            with self._layer.lock:
                self.fill([])
            self._fallback.take(expert, self._layer.fabric)
            buffers = self._fallback.source.read(self._layer.store, expert)
            with self._layer.lock, torch.inference_mode(False), torch.no_grad():
                if expert not in (banks := self.fill([])).experts:
                    banks.add(expert, buffers)

    def keep_only(self, experts: Collection[int]) -> None:
        """From any thread."""
        with self._layer.lock:
            if self._banks is not None:
                self._banks.keep_only(experts)

    @torch.inference_mode(False)  # or only a call in that mode could fill the next reserve
    @torch.no_grad()
    def fill(self, experts: Sequence[int]) -> "_Banks":
        layer, fabric = self._layer, self._layer.fabric
        _check_no_adapters(layer)
        # Nothing but a seal tells us of an edit by hand, which the reserves would not have followed.
        if self._banks is None or (self._checked_in != fabric.group.servings and not fabric.recovery.is_sealed):
            self._fallback.check_unchanged(layer, skip=fabric.group.bad_banks())
            self._checked_in = fabric.group.servings
        if self._banks is None:
            self._banks = _Banks(layer.store, fabric.num_experts)
        if self.suspect:
            try:
                self.suspect = False
                self._repair(self._banks)
            except BaseException:
                self.suspect = True
                raise
        for expert in experts:
            if expert not in self._banks.experts:
                self._fallback.take(expert, fabric)
                self._banks.add(expert, self._fallback.source.read(layer.store, expert))
        return self._banks

    def _repair(self, banks: "_Banks") -> None:
        store, source = self._layer.store, self._fallback.source
        for expert in banks.experts:
            if not source.matches(store, expert, banks.buffers(expert)):
                logger.warning("Rank %d's reserve for expert %d is damaged.", self._layer.fabric.rank, expert)
                banks.replace(expert, source.read(store, expert))


class _Banks:
    """`store` has the layer's banks and then the reserves. `numbers` gives its bank for B + e, and for the others."""

    def __init__(self, store: ExpertStore, num_experts: int) -> None:
        self.store, self._own, self._first = store, store, store.banks
        self.experts: list[int] = []
        # The last entry is for the bank -1.
        self.numbers = torch.tensor([*range(self._first), *[-1] * (num_experts + 1)], device="cpu")
        self._reserve, self._spares = reserve_like(store.memory, num_experts)

    def add(self, expert: int, buffers: Sequence[Tensor]) -> None:
        try:
            bank = self._reserve.take(expert)
        except MemoryError:
            torch.cuda.empty_cache()  # a reserve cannot use what torch keeps
            bank = self._reserve.take(expert)
        filled = [spare[bank].copy_(buffer) for spare, buffer in zip(self._spares, buffers, strict=True)]
        # An interrupt may come before the last line, and the expert is then added again.
        self.store = self.store.with_spare(expert, filled)
        self.numbers[self._first + expert] = len(self.store.held or ()) - 1
        self.experts.append(expert)

    def keep_only(self, experts: Collection[int]) -> None:
        before, self.experts = self.experts, [expert for expert in self.experts if expert in experts]
        self.store, self.numbers = self._own, self.numbers.clone()
        self.numbers[self._first :] = -1
        for bank, expert in enumerate(self.experts, self._first):
            self.store = self.store.with_spare(expert, self.buffers(expert))
            self.numbers[self._first + expert] = bank
        for expert in set(before) - set(experts):
            self._reserve.free(expert)

    def buffers(self, expert: int) -> list[Tensor]:
        return [spare[self._reserve.take(expert)] for spare in self._spares]

    def replace(self, expert: int, buffers: Sequence[Tensor]) -> None:
        if isinstance(self._reserve, GpuReserve):
            torch.cuda.empty_cache()
            self._reserve.remap(expert)
        for bank, buffer in zip(self.buffers(expert), buffers, strict=True):
            bank.copy_(buffer)


def _bank_bytes(store: ExpertStore) -> int:
    return sum(stack.shape[1:].numel() * stack.itemsize for stack in store.memory)


def _glance(layers: Sequence[ShardedLayer]) -> tuple[list[int], Tensor]:
    """Cheap enough for every call. The versions miss an edit through `.data`, so each bank is sampled too."""
    stacks = [stack for layer in layers for stack in layer.store.stacks]
    flat = [memory_of(stack).flatten(1) for stack in stacks]
    samples = torch.cat([each[:, :: each.shape[1] // 4 + 1] for each in flat], 1).cpu()
    return [0 if stack.is_inference() else stack._version for stack in stacks], samples


def _check_no_adapters(layer: ShardedLayer) -> None:
    if layer.wrappers():
        raise CheckpointError("The lost experts have adapters, which are not in the checkpoint. Use replicas=2.")
