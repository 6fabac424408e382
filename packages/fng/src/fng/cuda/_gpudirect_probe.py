"""A first write between each two GPUs. Registering also succeeds where the IOMMU or a switch then sends it astray."""

import ctypes
from collections.abc import Mapping

from fng._errors import SetupError
from fng._exchange import BaseExchange
from fng._native import VerbsNetwork
from fng._rendezvous import GRACE, polls
from fng.cuda._driver import DriverError, call_on, synchronize
from fng.cuda._memory import AddressRange

_BYTES = 8


def probe(
    exchange: BaseExchange, targets: Mapping[int, tuple[int, int]], heap: AddressRange, outbox: int
) -> dict[int, str]:
    """Collective. Returns what went wrong with each peer, in either direction. Both ends get the same text.

    Args:
        targets: by peer, the address of its heap and the key to it.
        outbox: the address of the part of `heap` that is sent from.
    """
    grid = exchange.grid
    trials = _Trials(exchange, targets)
    try:
        if targets:
            call_on(heap.device, "cuMemsetD8_v2", outbox, _mark(grid.rank), _BYTES)
            synchronize(heap.device)
        trials.write(trials.connect(), outbox)
        exchange.gather("written")
        trials.close()
        arrived = ctypes.create_string_buffer(grid.world_size * _BYTES)
        call_on(heap.device, "cuMemcpyDtoH_v2", arrived, heap.address, len(arrived))
    except DriverError as error:
        raise SetupError(f"Rank {grid.rank} cannot use its GPU. {error}") from None
    finally:
        trials.close()
    seen = memoryview(arrived.raw)
    astray = [peer for peer in targets if set(seen[peer * _BYTES :][:_BYTES]) != {_mark(peer)}]
    failed, missed = zip(*exchange.gather_by_rank([trials.faults, astray]), strict=True)

    faults = {}
    for peer in targets:
        ways = sorted([(grid.rank, peer), (peer, grid.rank)])
        # A queue that has failed takes the other end's with it, so either reason may be the first.
        reasons = [
            f"A first write from rank {source}'s GPU to rank {target}'s failed: {reason}."
            for source, target in ways
            if (reason := failed[source].get(str(target)))
        ] or [
            f"A first write from rank {source}'s GPU did not reach rank {target}'s."
            for source, target in ways
            if source in missed[target]
        ]
        if reasons:
            faults[peer] = " ".join(reasons)
    return faults


class _Trials:
    """Connections of their own, whose failure leaves those of the job as they are."""

    def __init__(self, exchange: BaseExchange, targets: Mapping[int, tuple[int, int]]) -> None:
        self._exchange, self._grid, self._targets = exchange, exchange.grid, targets
        self.faults: dict[int, str] = {}

    @property
    def _network(self) -> VerbsNetwork:
        assert self._grid.rdma is not None
        return self._grid.rdma.native

    def connect(self) -> list[int]:
        """Collective. Returns the peers that are ready to be written to."""
        rank, numbers = self._grid.rank, [-1] * self._grid.world_size
        for peer in self._targets:
            try:
                numbers[peer] = self._network.open_trial(peer)
            except SetupError as error:
                self._note(peer, error)
        theirs = [each[rank] for each in self._exchange.gather_by_rank(numbers)]
        for peer, heap in self._targets.items():
            try:
                if min(numbers[peer], theirs[peer]) >= 0:
                    self._network.connect_trial(peer, theirs[peer], *heap)
            except SetupError as error:
                self._note(peer, error)
        refused = self._exchange.gather_by_rank(list(self.faults))
        return [peer for peer in self._targets if peer not in self.faults and rank not in refused[peer]]

    def write(self, peers: list[int], outbox: int) -> None:
        for peer in peers:
            self._network.start_trial(peer, self._grid.rank * _BYTES, outbox, _BYTES)
        patience = min(self._grid.options.step_timeout / 2, GRACE)
        for _ in polls(patience):
            results = {peer: self._network.trial_result(peer) for peer in peers}
            self.faults |= {peer: result for peer, result in results.items() if result}
            if not (peers := [peer for peer in peers if results[peer] is None]):
                return
        self.faults |= dict.fromkeys(peers, f"there was no answer within {patience:g} s")

    def close(self) -> None:
        if self._grid.rdma:
            self._network.close_trials()

    def _note(self, peer: int, error: SetupError) -> None:
        text = str(error).removesuffix(".")
        self.faults[peer] = text[0].lower() + text[1:]


def _mark(rank: int) -> int:
    """Not zero, as a new heap is."""
    return rank % 255 + 1
