"""The forward of one experts module of a sharded model."""

import threading
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from fluidic_expert_fabric._core import Fabric, Options, is_serving
from fluidic_expert_fabric._experts import (
    ExpertStore,
    Split,
    adapter_splits,
    check_wrappers,
    factors_of,
    our_ids,
    unwrapped_name,
    variant_of,
    wrappers_from,
)
from fluidic_expert_fabric._model._adapters import adopt
from fluidic_expert_fabric._model._overwriting import Watch
from fng import FabricError, NativeHandler, OutOfStep
from fng.torch import gpu
from pim_moe_core.torch import PreparedLayer


class ReserveBanks(Protocol):
    def take_in(self, banks: Tensor) -> tuple[ExpertStore, Tensor]:
        """`banks` [R, K] name an expert e that is in no parameter as B + e. Gives a store with all, and its banks."""
        ...


class ShardedLayer:
    """It stands in for the forward of the store's module, which `block` calls.

    Attributes:
        options: those with which the model was sharded.
        reserves: if set, it takes in a lost rank's experts when their rows arrive.
        lock: held while Python answers. Another thread may meanwhile want to unmerge an adapter, or free a reserve.
    """

    def __init__(self, store: ExpertStore, block: nn.Module, fabric: Fabric, options: Options, watch: Watch) -> None:
        self.store, self.fabric, self.options, self.watch = store, fabric, options, watch
        self.reserves: ReserveBanks | None = None
        self._block, self._child = block, unwrapped_name(store.name).rpartition(".")[2]
        self._layer, self._prepared = fabric.layer_for(self._compute, self), PreparedLayer()
        self._prepared_at: list[int] | None = None
        self.lock = threading.RLock()
        self.follow_table()

    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        y: Tensor
        if not torch.compiler.is_compiling():
            if self._prepared_at is not None and self._serves_plainly(hidden_states, top_k_index):
                return self.fabric.exchange.request(
                    hidden_states, top_k_index, top_k_weights, self._layer.number, 0, self.fabric.num_experts
                )
            y = self._outside_graphs(hidden_states, top_k_index, top_k_weights)
        # Only then can a graph hold the layer.
        elif self.fabric.max_tokens is not None and not self.wrappers():
            y = self._layer.forward(*self._inputs(hidden_states, top_k_index, top_k_weights))
        else:
            y = self._outside_graphs(hidden_states, top_k_index, top_k_weights)
        return y.to(hidden_states.dtype)

    @property
    def number(self) -> int:
        """In the exchange."""
        return self._layer.number

    def takes_native_rows(self) -> bool:
        """Before a step that sends the layer's rows without calling it."""
        if self.store.addresses() == self._prepared_at:
            return True
        if self._prepared_at is not None:
            self._forget_preparation()
        return self.store.dtype == self.fabric.dtype

    def wrappers(self) -> list[Any]:
        """PEFT's, around the module now. It adds and removes them without telling us."""
        module = self.store.module
        outermost = self._block._modules.get(self._child, module)
        return [] if outermost is module else wrappers_from(outermost)

    def adopt(self, wrappers: list[Any]) -> None:
        check_wrappers(wrappers, self.store)
        self._forget_preparation()
        for wrapper in wrappers:
            adopt(wrapper, self.store, self.fabric, self.lock)

    def follow_table(self) -> None:
        """Call it once the stacks hold the experts that the table gives this rank."""
        self.store.held = self.fabric.group.held
        self.adopt(self.wrappers())

    def splits(self) -> dict[nn.Parameter, Split]:
        """Its stacks, and their adapters."""
        found = dict.fromkeys(self.store.stacks, Split())
        for wrapper in self.wrappers():
            found |= adapter_splits(wrapper)
        return found

    def prepare(self) -> NativeHandler | None:
        self._prepared_at = None
        if self.fabric.max_tokens is not None or self.wrappers() or self.store.dtype != self.fabric.dtype:
            return None
        try:
            self.watch.before_answering()
            handler = self.store.native_handler(self._prepared)
        except (FabricError, TypeError, ValueError):
            return None  # `answer` raises it, if any rows come
        self._prepared_at = self.store.addresses() if handler else None
        return handler

    def _forget_preparation(self) -> None:
        self._prepared_at = None
        self.fabric.group.bypass_native_handlers()

    def _serves_plainly(self, x: Tensor, expert_ids: Tensor) -> bool:
        """Whether a prepared layer's call needs nothing but the engine."""
        return (
            self.store.addresses() == self._prepared_at
            and is_serving(self.store.module)
            and not torch.is_autocast_enabled("cpu")
            and self.fabric.exchange.in_serving_call
            and x.is_cpu
            and expert_ids.shape[-1] == self.fabric.top_k
        )

    @torch.compiler.disable
    def _outside_graphs(self, x: Tensor, expert_ids: Tensor, weights: Tensor) -> Any:
        serving, wrappers = is_serving(self.store.module), self.wrappers()
        if self._prepared_at is not None and self.store.addresses() != self._prepared_at:
            self._forget_preparation()
        try:
            inputs = self._inputs(x, expert_ids, weights)
            with self.lock:
                variant = variant_of(wrappers) if wrappers else 0
        except Exception:
            with self.fabric.call(serving):  # which tells the peers
                raise
        try:
            return self._layer.in_one_call(*inputs, serving, variant)
        except OutOfStep as error:
            if wrappers:
                error.add_note(
                    "A layer's variant is its active adapters, as scaled. In step, activate the same on all ranks."
                )
            raise

    def _inputs(self, x: Tensor, expert_ids: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        fabric = self.fabric
        if (dtype := self.store.dtype) != fabric.dtype:
            raise TypeError(
                f"The model was sharded as {fabric.dtype} and is now {dtype}. "
                "Cast it before sharding, or pass dtype= to from_pretrained."
            )
        expert_ids = our_ids(expert_ids, fabric.num_experts)
        if (spare := fabric.top_k - expert_ids.shape[-1]) > 0:
            expert_ids = nn.functional.pad(expert_ids, (0, spare), value=-1)
            weights = nn.functional.pad(weights, (0, spare))
        return x, expert_ids, weights

    def _compute(self, rows: Tensor, banks: Tensor, weights: Tensor) -> Tensor:
        """Rows in step, with this rank's own adapters."""
        if rows.device == (device := self.store.device):
            return self._run(self.store, (rows, banks, weights), None)
        return self._run(self.store, (rows.to(device), banks.to(device), weights.to(device)), None).to(rows.device)

    def answer(self, rows: Tensor, banks: Tensor, weights: Tensor, variant: int) -> Tensor:
        """Served rows. The result must not depend on what this rank happens to be doing."""
        self.watch.before_answering()
        store = self.store
        with self.lock:
            if self.reserves is not None and banks.numpy().max(initial=-1) >= len(self.fabric.group.held):
                store, banks = self.reserves.take_in(banks)
            inputs, device = (rows, banks, weights), store.device
            if not (device.type == "cpu" and rows.is_cpu):
                inputs = rows.to(device), banks.to(device), weights.to(device)
            if not torch.is_autocast_enabled(device.type):
                return self._run(store, inputs, variant)
            with torch.autocast(device.type, enabled=False):
                return self._run(store, inputs, variant)

    def _run(self, store: ExpertStore, inputs: tuple[Tensor, Tensor, Tensor], variant: int | None) -> Tensor:
        wrappers = self.wrappers()
        if gpu.is_gpu(inputs[1].device) and not torch.compiler.is_compiling():  # the exchange has checked the ids
            gpu.vouch_for(inputs[1], store.banks if store.held is None else len(store.held))
        adapters = factors_of(wrappers, store, variant) if wrappers or variant else None
        divisor = self.fabric.group.copies.divisor(inputs[0]) if torch.is_grad_enabled() else 1
        return store.run(*inputs, adapters, divisor)
