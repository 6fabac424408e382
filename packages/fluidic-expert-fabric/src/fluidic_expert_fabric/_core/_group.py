"""Who is in the job, and which experts each rank holds."""

from collections.abc import Sequence

from fluidic_expert_fabric._core._copies import Copies
from fluidic_expert_fabric._core._errors import listed
from fluidic_expert_fabric._core._offers import Offer
from fluidic_expert_fabric._core._table import Routes, Table
from fng import FabricError, Generation, RankLost
from fng.torch import Exchange
from pim_hbm_bypass import Change, Health, Placement, State


class Group:
    """One rank's view. Only a loss changes the members, and only `switch` the table."""

    def __init__(self, generation: Generation[Exchange], table: Table) -> None:
        self._generation, self._table = generation, table
        self._copies = Copies(table.placement, self._exchange)
        table.health.on_change = self._note_change

    @property
    def _exchange(self) -> Exchange:
        return self._generation.exchange

    @property
    def offers(self) -> Sequence[Offer]:
        return self._table.offers

    @property
    def gone(self) -> tuple[int, ...]:
        """The ranks that get no rows: the lost ones, and newcomers that are still loading."""
        exchange = self._exchange
        assert isinstance(exchange.directory, Routes)
        return exchange.directory.gone(exchange.grid.lost)

    @property
    def members(self) -> tuple[int, ...]:
        return self._exchange.members

    @property
    def placement(self) -> Placement:
        return self._table.placement

    @property
    def held(self) -> tuple[int, ...]:
        """The expert in each bank of this rank."""
        return self._table.held

    @property
    def servings(self) -> int:
        """How often this rank has begun to serve. Its weights change only between two of these."""
        return self._table.servings

    @property
    def health(self) -> Health:
        self._table.note_losses()
        return self._table.health

    @property
    def copies(self) -> Copies:
        """Which of this rank's experts other members hold too."""
        if not self._copies.is_of(self._exchange):
            self._copies = Copies(self.placement, self._exchange)
        return self._copies

    def switch(self, placement: Placement, shared: Health) -> None:
        """To another table, on all ranks after one commit. `shared` is the health on which they have agreed."""
        table, exchange = self._table, self._exchange
        table.switch(placement, shared)
        if table.recovery.has_source or placement.replicas > 1 or not all(placement.experts):
            exchange.grid.start_surviving()
        exchange.relocate(placement.owners(exchange.grid.rank, shared), table.banks())
        self._copies = Copies(placement, exchange)

    def check_all_dense(self, action: str) -> None:
        if workers := [rank for rank, offer in enumerate(self.offers) if not offer.has_dense]:
            raise FabricError(
                f"Cannot {action}: rank {listed(workers)} holds only experts, so the job can only serve. Use generate, "
                "or eval mode under torch.no_grad(). For anything else, load without dense=False or ranks=."
            )

    def outage(self) -> RankLost | None:
        """What a call would raise, while the job waits for a rank whose experts nobody else has."""
        exchange = self._exchange
        return exchange.directory.outage(exchange.grid.lost, ())

    def only_serve(self, reason: str) -> None:
        """From now on, a call in step raises with this text."""
        self._table.only_serves = reason

    def bypass_native_handlers(self) -> None:
        for exchange in self._generation.exchanges:
            exchange.bypass_native_handlers()

    def check_covered(self) -> None:
        """Raise unless every expert is in a parameter of some member."""
        self._table.check_covered(self.members)

    def bad_banks(self) -> list[int]:
        """The experts whose bank on this rank is lost. If the rank itself is, it leaves the job."""
        return self._table.bad_banks()

    def first_to_differ(self, values: Sequence[object]) -> int | None:
        """Of one value from each member, the first member whose value is not the lowest member's."""
        return next((rank for rank, value in zip(self.members, values, strict=True) if value != values[0]), None)

    def _note_change(self, change: Change) -> None:
        """A native handler would go on answering from a damaged bank."""
        if change.rank == self._exchange.grid.rank and change.state is State.LOST:
            self.bypass_native_handlers()
