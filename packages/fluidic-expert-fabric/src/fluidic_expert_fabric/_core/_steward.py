"""Making a rank's exchange: once, or again whenever a lost rank comes back or the copies change."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import torch

import fng
from fluidic_expert_fabric._core._offers import Offer
from fluidic_expert_fabric._core._table import Routes, Table
from fng.torch import Exchange, GpuExchange, StaticGpuExchange
from pim_hbm_bypass import Placement


@dataclass
class Steward:
    """
    Attributes:
        settings: what a newcomer too must have in common with the others.
        first_table: the placement for the ranks' hosts. The ranks compare it as it is for one host.
        offer: this rank's, as it would make it now.
    """

    row_format: fng.RowFormat
    heap_bytes: int
    options: fng.GridOptions
    settings: Mapping[str, Any]
    device: torch.device
    max_tokens: int | None
    first_table: Callable[[Sequence[int] | None], Placement]
    offer: Offer
    table: Table = field(init=False)

    def begin(self, seat: fng.Rendezvous) -> fng.Generation[Exchange]:
        self._rejoins = isinstance(seat, fng.Arrival)
        if isinstance(seat, fng.Newcomer):
            fng.compare({seat.sponsor: seat.briefing["settings"], seat.rank: self._all_settings()})
            self.table = Table(seat.rank, Placement(*seat.briefing["placement"]))
            self.table.offers = [Offer(**each) for each in seat.briefing["offers"]]
        return fng.Generations(seat, self) if isinstance(seat, fng.Arrival) else fng.Generation(self.connect(seat))

    def connect(self, seat: fng.Rendezvous, is_loading: bool = False) -> Exchange:
        offer = asdict(replace(self.offer, is_loading=is_loading))
        if seat.is_first:
            first = self.first_table(None)
            tables = {"placement (each expert's rank)": first.owners(), "placement (each rank's banks)": first.experts}
            grid = fng.Grid(seat, self.heap_bytes, self.options, {**self.settings, **tables}, offer)
        else:
            grid = fng.Grid(seat, self.heap_bytes, replace(self.options, survive=True), None, offer)
        offers = [Offer(**each) for each in grid.offers]
        if seat.is_first:
            self._check_peer_access(grid, offers)
            self.table = Table(seat.rank, self.first_table(grid.hosts).on_hosts(grid.hosts))
            self.table.follow(grid, offers)
        for rank in grid.absent:
            offers[rank] = replace(self.table.offers[rank], spares=(), is_loading=False)
        if not (seat.is_first or is_loading):
            self._check_nothing_is_given_up(grid, offers)
        exchange = self._exchange_over(grid, on_gpu=all(offers[rank].on_gpu for rank in seat.members))
        exchange.directory = Routes(self.table, offers, self._rejoins)
        return exchange

    def note_switch(self, exchange: Exchange) -> None:
        assert isinstance(exchange.directory, Routes)
        self.table.follow(exchange.grid, list(exchange.directory.offers))

    def briefing(self) -> dict[str, Any]:
        placement = self.table.placement
        return self.table.recovery.briefing() | {
            "settings": self._all_settings(),
            "placement": [placement.experts, placement.hosts, placement.drained],
            "offers": list(map(asdict, self.table.offers)),
        }

    def before_service(self, is_newcomer: bool) -> None:
        self.table.recovery.before_service(is_newcomer)

    def _all_settings(self) -> dict[str, Any]:
        """As JSON gives them back."""
        settings = {**self.settings, "transport": self.options.transport, "heap_bytes": self.heap_bytes}
        return dict(json.loads(json.dumps(settings)))

    def _exchange_over(self, grid: fng.Grid, on_gpu: bool) -> Exchange:
        """Rows stay on the GPUs only if every rank has one."""
        arguments = grid, self.row_format, self.table.placement.owners(grid.rank), self.table.banks()
        if not on_gpu:
            return Exchange(*arguments, self.max_tokens)
        if self.max_tokens is not None and len(set(grid.hosts)) == 1 and self.options.transport in ("auto", "shm"):
            return StaticGpuExchange(*arguments, self.max_tokens, device=self.device)
        return GpuExchange(*arguments, self.max_tokens, device=self.device)

    def _check_nothing_is_given_up(self, grid: fng.Grid, offers: Sequence[Offer]) -> None:
        """A rank may have left a copy out of its offer just before the rank that had the other was lost."""
        gone = Routes(self.table, offers, True).gone(grid.absent)
        before, after = (self.table.owners(each, gone, ()) for each in (self.table.offers, offers))
        had = {expert for rank, offer in enumerate(self.table.offers) if rank not in gone for expert in offer.spares}
        if any(before[expert] >= 0 > after[expert] for expert in had):
            grid.close(error := fng.SetupError("The new table would lack an expert."))
            raise error

    def _check_peer_access(self, grid: fng.Grid, offers: Sequence[Offer]) -> None:
        name = "whether rows stay on a GPU (FNG_PEER_ACCESS)"
        if with_gpu := {rank: {name: offer.on_gpu} for rank, offer in enumerate(offers) if offer.on_gpu is not None}:
            try:
                fng.compare(with_gpu)
            except fng.SetupError:
                grid.close()
                raise
