"""Experts across ranks, for a model of your own."""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from types import TracebackType
from typing import TYPE_CHECKING, Any, NoReturn, Self, TypeAlias

import torch
from torch import Tensor

import fng
from fluidic_expert_fabric import _exit
from fluidic_expert_fabric._copies import Copies
from fluidic_expert_fabric._setup import checked_device, declining, rows_stay_on, take_seat
from fluidic_expert_fabric._stats import Stats, collect_stats
from fluidic_expert_fabric._table import Table
from fng.torch import (
    Exchange,
    GpuExchange,
    Receipt,
    Rows,
    StaticGpuExchange,
    check_tensor,
    combine,
    dispatch,
    dtype_name,
    gpu,
)
from pim_hbm_bypass import Health, Placement

if TYPE_CHECKING:
    from fluidic_expert_fabric._sealing import Sealed

ExpertsFunction: TypeAlias = Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True, eq=False)
class Batch:
    """What `dispatch` brought to this rank: one row for each token with an expert here, by rank and token.

    Attributes:
        rows: [R, H].
        banks: [R, K] int64, the bank of each slot's expert, or -1 where it is elsewhere.
        weights: [R, K] float32, and 0 where the bank is -1.
    """

    rows: Tensor
    banks: Tensor
    weights: Tensor
    _receipt: Receipt = field(repr=False)
    _fabric: "Fabric" = field(repr=False)


class Fabric:
    """One rank's end of the exchange. Making it is collective.

    Args:
        dtype: of the rows. By default torch's default dtype.
        replicas: the copies of each expert. With more than one, the others go on when a rank is lost.
        transport: "shm", "verbs" or "nixl" for all peers, or "auto" for the first of those that reaches each.
        host: a name for this rank's host. By default FNG_HOST, or else one that ranks which can share memory share.
        peer_timeout: seconds without a heartbeat before a rank counts as lost.
        step_timeout: seconds to wait for a live rank, or for one to join.
        max_tokens: the most tokens of one call. R is then always world_size * max_tokens, spare rows have
            the bank -1, and the ranks move in step.
        heap_bytes: each rank's receive memory. Batches that do not fit go in chunks.
        device: a GPU on which rows stay while they travel. By default torch's default device. Without one, a GPU's
            rows still work, and go through host memory.
        placement: where the experts live. By default they are spread evenly, in order.
        rendezvous: this rank's seat in the job. By default the launcher's, or a job of one rank.
        settings: further JSON values that must be equal on all ranks.
    """

    def __init__(
        self,
        hidden: int,
        num_experts: int,
        top_k: int,
        dtype: torch.dtype | None = None,
        *,
        replicas: int = 1,
        transport: str = "auto",
        host: str | None = None,
        peer_timeout: float = fng.GridOptions.peer_timeout,
        step_timeout: float = fng.GridOptions.step_timeout,
        max_tokens: int | None = None,
        heap_bytes: int | None = None,
        device: torch.device | str | None = None,
        placement: Placement | None = None,
        rendezvous: fng.Rendezvous | None = None,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        seat = take_seat(rendezvous, step_timeout)
        self.rank, self.world_size = seat.rank, seat.world_size
        with declining(seat):
            self.hidden = fng.check_count("hidden", hidden, most=2**24)
            self.num_experts = fng.check_count("num_experts", num_experts, most=2**16)
            self.top_k = fng.check_count("top_k", top_k, most=2**16)
            self.dtype = torch.get_default_dtype() if dtype is None else dtype
            most = (2**31 - 1) // (self.top_k * self.world_size)
            self.max_tokens = None if max_tokens is None else fng.check_count("max_tokens", max_tokens, most=most)
            first, self.device = self._checked(placement, replicas), checked_device(device)
            on_gpu = rows_stay_on(self.device)
            row_format = fng.RowFormat(self.hidden, self.top_k, dtype_name(self.dtype))
            if heap_bytes is None:
                heap_bytes = row_format.default_heap_bytes(self.world_size)
            row_format.capacity(self.world_size, fng.check_count("heap_bytes", heap_bytes, most=2**47 - 1))
            agreed = {
                "hidden": self.hidden,
                "num_experts": self.num_experts,
                "top_k": self.top_k,
                "dtype": str(self.dtype),
                "max_tokens": self.max_tokens,
                "replicas": first.replicas,
                "placement (each expert's rank)": first.owners(),
                "placement (each rank's banks)": first.experts,
                "whether rows stay on a GPU (device and FNG_PEER_ACCESS)": on_gpu,
                **(settings or {}),
            }
            options = fng.GridOptions(transport, peer_timeout, step_timeout, host=host, survive=first.replicas > 1)
            grid = fng.Grid(seat, heap_bytes, options, agreed)
        self.replicas = first.replicas
        # Only now are the hosts known, over which the copies are spread.
        if placement is None:
            first = Placement.even(self.num_experts, self.world_size, replicas, grid.hosts)
        self._table = Table(grid, first.on_hosts(grid.hosts))
        owners = self.placement.owners(self.rank)
        arguments = grid, row_format, owners, self._table.places()
        if not on_gpu:
            self._exchange = Exchange(*arguments, self.max_tokens)
        elif self.max_tokens is not None and len(set(grid.hosts)) == 1 and transport in ("auto", "shm"):
            self._exchange = StaticGpuExchange(*arguments, self.max_tokens, device=self.device)
        else:
            self._exchange = GpuExchange(*arguments, self.max_tokens, device=self.device)
        self._exchange.directory = self._table
        self._known_copies = Copies(self.placement, self._exchange)
        self._rows_at_rebalance = [0] * self.num_experts
        self._sealed: Sealed | None = None
        # A Trainer repeats a move that a loss has cut short.
        self._run_move: Callable[..., Any] = operator.call
        # Threads that watch this rank's health.
        self._watchers = ExitStack()
        if self.world_size > 1:
            _exit.serve_at_exit(self._exchange)

    @property
    def placement(self) -> Placement:
        """Where the experts live now. It is the same on all ranks."""
        return self._table.placement

    @property
    def health(self) -> Health:
        """What this rank knows of all ranks and banks, with a log. You may mark faults in it."""
        self._table.note_losses(self._exchange.grid.lost)
        return self._table.health

    @property
    def local_experts(self) -> Tensor:
        """[B] int64, the expert in each bank of this rank."""
        return torch.tensor(self.placement.experts[self.rank], dtype=torch.int64, device="cpu")

    @property
    def members(self) -> tuple[int, ...]:
        """The ranks that move in step. A lost one leaves when a call raises RankLost for it."""
        return self._exchange.members

    def dispatch(self, x: Tensor, expert_ids: Tensor, weights: Tensor) -> Batch:
        """Write each token once to every rank that holds one of its experts. All ranks call it, in step.

        Args:
            x: [T, H]. T may be 0, and may differ between ranks.
            expert_ids: [T, K] integers; -1 marks an unused slot.
            weights: [T, K] routing weights.
        """
        return self._dispatch(x, expert_ids, weights, layer=-1)

    def combine(self, partial: Tensor, batch: Batch) -> Tensor:
        """Write each row's sum back, and add the ranks' parts at its token. All ranks call it, in step.

        Args:
            partial: [R, H], for each row of `batch` the weighted sum of its experts here.
                In the dtype of `batch.rows`, or in float32, which is rounded to that.

        Returns:
            [T, H] for the tokens that this rank dispatched.
        """
        if not isinstance(batch, Batch) or batch._fabric is not self:
            with self._call(serving=False):  # which tells the peers
                raise TypeError("combine needs the batch that this fabric's dispatch returned. Pass it second.")
        return combine(self._exchange, partial, Rows(batch.rows, batch.banks, batch.weights), batch._receipt)

    def layer(self, function: ExpertsFunction, device: torch.device | str | None = None) -> "Layer":
        """Dispatch, `function(rows, banks, weights)` and combine as one module, which can also serve.

        All ranks make their layers in the same order, before the first call.

        Args:
            device: where `function` wants its rows. By default where the layer's latest input was.
        """
        if not callable(function):
            raise TypeError(f"layer got a {type(function).__name__}. Pass a function(rows, banks, weights).")
        return Layer(self, function, device)

    def serving(self) -> AbstractContextManager[bool]:
        """Make the layer calls inside one serving call, so that ranks may make different ones.

        The block ends once every rank has ended its own or is in `serve`.
        """
        return self._call(serving=True)

    def serve(self) -> None:
        """A barrier that answers the other ranks' rows while it waits."""
        self._exchange.serve()

    def synchronize(self) -> None:
        """Wait for the GPU, and raise if an exchange that was only queued or replayed has failed. In step."""
        with self._call(serving=False, confirm=True):
            pass

    def stats(self) -> Stats:
        return collect_stats(self._exchange, self.placement)

    def close(self, error: BaseException | None = None) -> None:
        """Serve until every rank is closing, then free the heap. With an `error`, tell the peers and go."""
        _exit.forget(self._exchange)
        with self._watchers:
            self._exchange.close(error)
        self._exchange.handlers.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.close(None if isinstance(error, SystemExit) and not error.code else error)

    def __reduce__(self) -> NoReturn:
        raise TypeError("A fabric or a sharded model cannot be copied or pickled. Copy the model before sharding.")

    @property
    def _copies(self) -> Copies:
        if self._known_copies.members != self._exchange.members:
            self._known_copies = Copies(self.placement, self._exchange)
        return self._known_copies

    def _switch(self, placement: Placement, shared: Health) -> None:
        """To another table, on all ranks after one commit."""
        table, exchange = self._table, self._exchange
        table.switch(placement, shared)
        if table.source is not None or placement.replicas > 1 or not all(placement.experts):
            exchange.grid.start_surviving()
        exchange.relocate(placement.owners(self.rank, shared), table.places())
        self._known_copies = Copies(placement, exchange)

    def _check_not_sealed(self, action: str) -> None:
        if self._sealed is not None:
            raise fng.FabricError(f"{action} would change experts that are sealed. Call fef.unseal first.")

    def _check_stacks(self, target: object, stacks: Sequence[Tensor]) -> None:
        if (target is self) != bool(len(stacks)) or isinstance(stacks, Tensor):
            raise TypeError("Pass a sharded model, or a Fabric and as stacks= a list of all its tensors [banks, ...].")
        for stack in stacks:
            check_tensor("A stack", stack, (len(self._table.held), *["N"] * (getattr(stack, "ndim", 1) - 1)))

    def _give_up(self, error: BaseException) -> None:
        """For a rank that cannot start. The others raise too, even if they have its experts."""
        self._exchange.grid.leave(error, end_job=True)
        self.close(error)

    def _dispatch(self, x: Tensor, expert_ids: Tensor, weights: Tensor, layer: int) -> Batch:
        received, receipt = dispatch(self._exchange, x, expert_ids, weights, layer)
        if self.max_tokens is not None and not torch.compiler.is_compiling():
            gpu.vouch_for(received.keys, len(self._table.held))
        return Batch(received.rows, received.keys, received.weights, receipt, self)

    def _call(self, serving: bool, confirm: bool = False) -> AbstractContextManager[bool]:
        return self._exchange.call(serving and self.max_tokens is None, confirm)

    @contextmanager
    def _together(self, name: str) -> Iterator[Callable[[Any], list[Any]]]:
        """A block that ends on all ranks or raises on all. It gives a function that gathers their JSON values."""
        with self._exchange.together(name):
            yield self._exchange.gather

    def _checked(self, placement: Placement | None, replicas: int) -> Placement:
        fng.check_count("replicas", replicas)
        if placement is None:
            return Placement.even(self.num_experts, self.world_size, replicas)
        if not isinstance(placement, Placement):
            raise TypeError(f"placement is a {type(placement).__name__}. Pass a pim_hbm_bypass.Placement.")
        if (placement.num_experts, placement.num_ranks) != (self.num_experts, self.world_size):
            raise ValueError(
                f"The placement has {placement.num_experts} experts on {placement.num_ranks} ranks. "
                f"Pass one with {self.num_experts} on {self.world_size}."
            )
        if replicas not in (1, placement.replicas):
            raise ValueError(f"replicas is {replicas}, but the placement has {placement.replicas}. Leave replicas out.")
        return placement


class Layer(torch.nn.Module):
    """One expert layer across the ranks, from `Fabric.layer`.

    It starts in eval mode. There, a call without gradients is a serving call. Any other moves in step.
    """

    def __init__(self, fabric: Fabric, function: ExpertsFunction, device: torch.device | str | None) -> None:
        super().__init__()
        self.eval()
        self.fabric, self.function = fabric, function
        self._fixed_device = None if device is None else torch.device(device)
        self._latest_device = [fabric.device]  # in a list, since setting a module's attribute is slow
        self._index = len(fabric._exchange.handlers)
        fabric._exchange.handlers.append(self._compute)

    def forward(self, x: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
        """The weighted sum of each token's experts, [T, H]. The arguments are those of `Fabric.dispatch`."""
        # Only with max_tokens are the shapes static and the mode certain, so that a graph can hold the layer.
        if torch.compiler.is_compiling() and self.fabric.max_tokens is not None:
            return self._in_step(x, expert_ids, weights, self._index)
        y: Tensor = self._in_one_call(x, expert_ids, weights, is_serving(self))
        return y

    @torch.compiler.disable
    def _in_one_call(self, x: Tensor, expert_ids: Tensor, weights: Tensor, serving: bool, variant: int = 0) -> Tensor:
        fabric, number = self.fabric, self._index + variant * Exchange.VARIANT_STEP
        with fabric._call(serving) as serving:
            if not isinstance(x, Tensor):
                check_tensor("x", x, ("T", fabric.hidden))
            self._latest_device[0] = x.device
            if not serving:
                return self._in_step(x, expert_ids, weights, number)
            if x.is_floating_point() and torch.is_autocast_enabled(x.device.type):
                y = fabric._exchange.request(x.to(fabric.dtype), expert_ids, weights, number)
                y = y.to(torch.get_autocast_dtype(x.device.type))
            else:
                y = fabric._exchange.request(x, expert_ids, weights, number)
            served: Tensor = _Served.apply([y], x.new_empty(0).requires_grad_()) if torch.is_grad_enabled() else y
            return served

    def _in_step(self, x: Tensor, expert_ids: Tensor, weights: Tensor, number: int) -> Tensor:
        batch = self.fabric._dispatch(x, expert_ids, weights, number)
        return self.fabric.combine(self._compute(batch.rows, batch.banks, batch.weights, x.device), batch)

    def _compute(self, rows: Tensor, banks: Tensor, weights: Tensor, device: torch.device | None = None) -> Tensor:
        device = self._fixed_device or device or self._latest_device[0]
        if rows.device != device or banks.device != device:
            rows, banks, weights = rows.to(device), banks.to(device), weights.to(device)
        return self.function(rows, banks, weights)


class _Served(torch.autograd.Function):
    """Makes a backward pass raise, where it would otherwise stop in silence."""

    @staticmethod
    def forward(ctx: Any, result: list[Tensor], anchor: Tensor) -> Tensor:
        return result[0]  # in a list, autograd does not take it for an input and turn it into a view

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        raise fng.FabricError("A serving call has no backward pass. Call the layer outside of serving() or generate.")


def is_serving(module: torch.nn.Module) -> bool:
    # Gradient mode alone would not do: reentrant checkpointing turns it off during training.
    return not (module.training or torch.is_grad_enabled())
