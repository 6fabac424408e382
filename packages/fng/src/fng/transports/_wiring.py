"""Choosing a transport for each peer, and connecting it."""

import logging
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from fng import _native
from fng._errors import Absent, SetupError, Unusable
from fng._host import network_domain
from fng._rendezvous import GRACE, Meeting, polls
from fng.transports import nixl, tcp, verbs
from fng.transports._endpoint import BaseEndpoint
from fng.transports.shm import SharedMemory

_logger = logging.getLogger("fng")

# Nearest first. NIXL lets anyone write who reaches its port, so it is only for those who name it.
_AUTOMATIC = ("shm", "verbs", "tcp")
TRANSPORTS = (*_AUTOMATIC, "nixl")


class Wiring:
    """Collective. Each pair of ranks gets the first transport that works in both directions.

    Attributes:
        hosts: each rank's host, numbered from 0 in the order of the ranks.
        transports: by rank, the name of its transport. This rank's own is "local".
        ways: by rank, what the native grid needs of it.
        rdma: the end of the verbs transport, if any peer is reached through it.
    """

    def __init__(
        self, meeting: Meeting, memory: SharedMemory, transport: str, peer_timeout: float, gpu: str | None = None
    ) -> None:
        self._meeting, self._rank, self._auto = meeting, meeting.seat.rank, transport == "auto"
        self._absent = meeting.seat.absent
        self._cards = meeting.gather("card", memory.card | {"network": network_domain(), "gpu": gpu})
        self._by_distance = any(card["gpu"] for card in self._cards)
        numbers: dict[str, int] = {}
        self.hosts = tuple(numbers.setdefault(card["host"], len(numbers)) for card in self._cards)
        self.transports = {self._rank: "local"}
        self.ways: dict[int, _native.Link | _native.Network] = {self._rank: memory.link(self._rank, memory.card)}
        self.rdma: verbs.Endpoint | None = None
        self._reasons: dict[int, list[str]] = defaultdict(list)

        near = {rank for rank, card in enumerate(self._cards) if card["network"] == self._cards[self._rank]["network"]}
        openers: dict[str, Callable[[list[int]], BaseEndpoint]] = {
            "verbs": lambda peers: verbs.Endpoint(self._rank, memory.heap, peers, peer_timeout, *self._gpus()),
            "tcp": lambda peers: tcp.Endpoint(self._rank, memory.heap, peers, near),
            "nixl": lambda peers: nixl.Endpoint(memory.heap, peers, loopback=near.issuperset(peers)),
        }
        with ExitStack() as self._endpoints:
            for name in _AUTOMATIC if self._auto else [transport]:
                if self._share_memory(memory) if name == "shm" else self._connect(name, openers[name]):
                    return
        if missing := self._missing():
            peer = missing[0]
            raise SetupError(
                f"Rank {self._rank} on {memory.card['name']} cannot reach rank {peer} on {self._cards[peer]['name']}. "
                + " ".join(self._reasons[peer])
            )

    def _missing(self) -> list[int]:
        return [peer for peer in range(len(self.hosts)) if peer not in self.ways and peer not in self._absent]

    def _gpus(self) -> tuple[list[str], int]:
        """Those of this host's ranks, and this rank's index among them. There are none if its own does not count."""
        if not (self._by_distance and self._cards[self._rank]["gpu"]):
            return [], 0
        here = self.hosts[self._rank]
        neighbours = [rank for rank, host in enumerate(self.hosts) if host == here and rank not in self._absent]
        gpus = {rank: gpu for rank in neighbours if (gpu := self._cards[rank]["gpu"])}
        return list(gpus.values()), list(gpus).index(self._rank)

    def _share_memory(self, memory: SharedMemory) -> bool:
        """This and `_connect` return whether the whole job is now connected."""
        links, faults = {}, {}
        for peer in self._missing():
            if self.hosts[peer] == self.hosts[self._rank]:
                try:
                    links[peer] = memory.link(peer, self._cards[peer])
                except Unusable as error:
                    faults[peer] = str(error)
            elif not self._auto:
                self._reasons[peer].append(
                    'They differ in host name, PID namespace or FNG_HOST, so use transport="auto", not "shm".'
                )
        return self._settle("shm", links, faults) and max(self.hosts) == 0

    def _connect(self, name: str, open_endpoint: Callable[[list[int]], BaseEndpoint], again: bool = False) -> bool:
        missing, endpoint, problem, absent = self._missing(), None, "", False
        topic = f"{name} again" if again else name
        try:
            if missing or not self._auto:
                endpoint = open_endpoint(missing)
                self._endpoints.callback(endpoint.stop_listening)
        except Unusable as error:
            problem, absent = f"Rank {self._rank} cannot use {name}. {error}", isinstance(error, Absent)
            if not self._auto:
                raise SetupError(problem) from None
        problems = self._meeting.gather(f"{topic}/opened", problem)
        peers = [peer for peer in missing if not (problem or problems[peer])]
        faults = {
            peer: f"Rank {self._rank} cannot write to rank {peer} by {name}. {fault} {endpoint and endpoint.remedy}"
            for peer, fault in ({} if all(problems) else self._link(topic, endpoint, peers)).items()
        }
        if name == "verbs" and self._by_distance and self._leave_nearest_cards(endpoint, faults):
            return self._connect(name, open_endpoint, again=True)

        if problem and not absent:
            _logger.warning("%s", problem)
        if endpoint and endpoint.notice:
            _logger.warning("Rank %d: %s", self._rank, endpoint.notice)
        for peer in missing:
            if reason := problem or problems[peer]:
                self._reasons[peer].append(reason)
        if all(problems):
            return False
        network = endpoint.native if endpoint else None
        whole = self._settle(name, dict.fromkeys(peers, network), faults)
        if isinstance(endpoint, verbs.Endpoint) and name in self.transports.values():
            self.rdma = endpoint
        if network:
            for peer in self._missing():
                network.cut(peer)
        return whole and not any(problems)

    def _leave_nearest_cards(self, endpoint: BaseEndpoint | None, faults: dict[int, str]) -> bool:
        """A host's cards may be on networks that do not meet. Then all ranks start over, on their host's first."""
        moves = isinstance(endpoint, verbs.Endpoint) and not endpoint.on_first_port
        reports = self._meeting.gather("verbs/nearest", [moves, faults[min(faults)] if faults else ""])
        fault = next((fault for _, fault in reports if fault), "")
        if not (fault and any(moves for moves, _ in reports)):
            return False
        if moves:
            _logger.warning("Rank %d takes its host's first RDMA card, and not its GPU's. %s", self._rank, fault)
        if endpoint:
            del endpoint.native  # or the heap would count twice against the limit on locked memory
        self._by_distance = False
        return True

    def _link(self, topic: str, endpoint: BaseEndpoint | None, peers: list[int]) -> dict[int, str]:
        """Connect to `peers`, and return what went wrong with each. A rank with none needs no `endpoint`."""
        faults, patience = {}, min(self._meeting.timeout / 2, GRACE)
        if endpoint:
            cards = self._meeting.swap(f"{topic}/cards", {peer: endpoint.card(peer) for peer in peers})
            faults = endpoint.connect(cards, patience)
        # Nobody writes before its peer can receive.
        refused = self._meeting.gather(f"{topic}/connected", list(faults))
        ready = [peer for peer in peers if peer not in faults and self._rank not in refused[peer]]
        return faults | (self._probe(endpoint.native, ready, patience) if endpoint else {})

    def _probe(self, network: _native.Network, peers: list[int], patience: float) -> dict[int, str]:
        """Why a first write to each of these failed, where it did."""
        faults: dict[int, str] = {}
        for peer in peers:
            network.probe(peer)
        for _ in polls(patience):
            faults |= {peer: f"The reason: {failure}." for peer in peers if (failure := network.failure(peer))}
            peers = [peer for peer in peers if peer not in faults and not network.delivered(peer)]
            if not peers:
                break
        return faults | dict.fromkeys(peers, f"There was no answer within {patience:g} s.")

    def _settle(self, name: str, ways: dict[int, Any], faults: dict[int, str]) -> bool:
        """Keep the ways with which neither end found fault. True if no rank found any."""
        verdicts = self._meeting.gather(f"{name}/faults", {str(peer): fault for peer, fault in faults.items()})
        for peer in sorted(ways.keys() | faults.keys()):
            if fault := faults.get(peer) or verdicts[peer].get(str(self._rank)):
                self._reasons[peer].append(fault)
            else:
                self.ways[peer], self.transports[peer] = ways[peer], name
        # The last transport's fault is an error.
        if faults and self._auto and name != _AUTOMATIC[-1]:
            _logger.warning("%s", faults[min(faults)])
        return not any(verdicts)
