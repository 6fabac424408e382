"""Experts across ranks, for a model of your own."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import replace
from types import TracebackType
from typing import Any, NoReturn, Self

import torch
from torch import Tensor

import fng
from fluidic_expert_fabric._core import _exit
from fluidic_expert_fabric._core._calls import Batch, Calls
from fluidic_expert_fabric._core._connecting import (
    checked_device,
    declining,
    gpu_address,
    rows_may_stay_on_gpu,
    take_seat,
)
from fluidic_expert_fabric._core._group import Group
from fluidic_expert_fabric._core._layer import Answerer, ExpertsFunction, Layer
from fluidic_expert_fabric._core._offers import Offer
from fluidic_expert_fabric._core._optimizers import watch_optimizers
from fluidic_expert_fabric._core._recovery import Recovery
from fluidic_expert_fabric._core._stats import Stats, collect_stats
from fluidic_expert_fabric._core._steward import Steward
from fng.torch import Exchange, dtype_name, gpu
from pim_hbm_bypass import Health, Placement

MOST_EXPERTS, MOST_HIDDEN = 2**16, 2**24


class Fabric:
    """One rank's end of the exchange. Making it is collective.

    Args:
        dtype: of the rows. By default torch's default dtype.
        replicas: the copies of each expert. With more than one, the others go on when a rank is lost.
        transport: "shm", "verbs", "tcp" or "nixl" for all peers, or "auto" for the nearest that reaches each.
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
        offer: for `from_pretrained`.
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
        offer: Offer | None = None,
    ) -> None:
        seat = take_seat(rendezvous, step_timeout)
        self.rank, self.world_size = seat.rank, seat.world_size
        with declining(seat):
            self.hidden = fng.check_count("hidden", hidden, most=MOST_HIDDEN)
            self.num_experts = fng.check_count("num_experts", num_experts, most=MOST_EXPERTS)
            self.top_k = fng.check_count("top_k", top_k, most=2**16)
            self.dtype = torch.get_default_dtype() if dtype is None else dtype
            most = (2**31 - 1) // (self.top_k * self.world_size)
            self.max_tokens = None if max_tokens is None else fng.check_count("max_tokens", max_tokens, most=most)
            first, self.device = self._checked(placement, replicas), checked_device(device)
            on_gpu = rows_may_stay_on_gpu() if gpu.is_gpu(self.device) else None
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
                **(settings or {}),
            }
            options = fng.GridOptions(
                transport,
                peer_timeout,
                step_timeout,
                host=host,
                survive=first.replicas > 1,
                gpu=gpu_address(self.device),
            )

            def first_table(hosts: Sequence[int] | None) -> Placement:
                """Only after connecting are the hosts known, over which the copies are spread."""
                return first if placement or not hosts else Placement.even(num_experts, len(hosts), replicas, hosts)

            offer = replace(offer or Offer(), on_gpu=on_gpu)
            self.steward = Steward(
                row_format, heap_bytes, options, agreed, self.device, self.max_tokens, first_table, offer
            )
            self.generation = self.steward.begin(seat)
        self.replicas, self._table = first.replicas, self.steward.table
        self.group = Group(self.generation, self._table)
        self._calls = Calls(self.generation, self.group)
        self.on_close = ExitStack()
        self.loaded_adapters: dict[str, object] = {}  # by name, what tells one from another
        watch_optimizers()
        if self.world_size > 1:
            _exit.serve_at_exit(self.generation)

    @property
    def placement(self) -> Placement:
        """Where the experts live now. It is the same on all ranks."""
        return self.group.placement

    @property
    def health(self) -> Health:
        """What this rank knows of all ranks and banks, with a log. You may mark faults in it."""
        return self.group.health

    @property
    def local_experts(self) -> Tensor:
        """[B] int64, the expert in each bank of this rank."""
        return torch.tensor(self.group.held, dtype=torch.int64, device="cpu")

    @property
    def members(self) -> tuple[int, ...]:
        """The ranks that move in step. A lost one leaves when a call raises RankLost for it."""
        return self.group.members

    def dispatch(self, x: Tensor, expert_ids: Tensor, weights: Tensor) -> Batch:
        """Write each token once to every rank that holds one of its experts. All ranks call it, in step.

        Args:
            x: [T, H]. T may be 0, and may differ between ranks.
            expert_ids: [T, K] integers; -1 marks an unused slot.
            weights: [T, K] routing weights.
        """
        return self._calls.dispatch(x, expert_ids, weights, layer=-1)

    def combine(self, partial: Tensor, batch: Batch) -> Tensor:
        """Write each row's sum back, and add the ranks' parts at its token. All ranks call it, in step.

        Args:
            partial: [R, H], for each row of `batch` the weighted sum of its experts here.
                In the dtype of `batch.rows`, or in float32, which is rounded to that.

        Returns:
            [T, H] for the tokens that this rank dispatched.
        """
        return self._calls.combine(partial, batch)

    def layer(self, function: ExpertsFunction, device: torch.device | str | None = None) -> Layer:
        """Dispatch, `function(rows, banks, weights)` and combine as one module, which can also serve.

        All ranks make their layers in the same order, before the first call.

        Args:
            device: where `function` wants its rows. By default where the layer's latest input was.
        """
        if not callable(function):
            raise TypeError(f"layer got a {type(function).__name__}. Pass a function(rows, banks, weights).")
        return Layer(self._calls, function, device, self.device)

    def serving(self) -> AbstractContextManager[bool]:
        """Make the layer calls inside one serving call, so that ranks may make different ones.

        The block ends once every rank has ended its own or is in `serve`.
        """
        return self.call(serving=True)

    def serve(self) -> bool:
        """A barrier that answers the other ranks' rows while it waits. Returns whether anybody may still bring any."""
        return self.generation.serve()

    def service(self) -> AbstractContextManager[None]:
        """Inside it this rank answers the others at all times, and a serving call waits for none of theirs.

        All ranks enter it, or call `serve`. Any thread may then make serving calls. Leaving it is `serve`.
        """
        if self.max_tokens is not None:
            raise ValueError("With max_tokens all calls move in step, so there is no service. Leave max_tokens out.")
        return self.generation.service()

    def synchronize(self) -> None:
        """Wait for the GPU, and raise if an exchange that was only queued or replayed has failed. In step."""
        with self.call(serving=False, confirm=True):
            pass

    def stats(self) -> Stats:
        return collect_stats(self.generation, self.placement, self.group.gone)

    def close(self, error: BaseException | None = None) -> None:
        """Serve until every rank is closing, then free the heap. With an `error`, tell the peers and go."""
        _exit.forget(self.generation)
        with self.on_close, closing(self.recovery):
            self.generation.last(error).close(error)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.close(None if isinstance(error, SystemExit) and not error.code else error)

    def __reduce__(self) -> NoReturn:
        self._calls.__reduce__()

    # These, `group`, `generation`, `steward` and `on_close` are for the folders above, and are not in the manual.

    @property
    def exchange(self) -> Exchange:
        return self.generation.exchange

    @property
    def recovery(self) -> Recovery:
        return self._table.recovery

    @recovery.setter
    def recovery(self, recovery: Recovery) -> None:
        self._table.recovery = recovery

    def call(self, serving: bool, confirm: bool = False) -> AbstractContextManager[bool]:
        """`Exchange.call`, but always in step with max_tokens."""
        return self._calls.call(serving, confirm)

    def layer_for(self, function: ExpertsFunction, answerer: Answerer) -> Layer:
        return Layer(self._calls, function, None, self.device, answerer)

    def give_up(self, error: BaseException) -> None:
        """For a rank that cannot start. Others that are starting raise too, even if they have its experts."""
        self.exchange.grid.leave(error, end_job=self.exchange.grid.is_first)
        self.close(error)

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
