"""The placement table of a running job: where each expert's tokens go, given what has failed."""

from collections.abc import Collection, Sequence
from typing import Any

from torch import Tensor

import fng
from fluidic_expert_fabric._core._errors import RankLost, listed, with_experts
from fluidic_expert_fabric._core._offers import Offer, in_turn, stand_ins
from fluidic_expert_fabric._core._recovery import Recovery
from pim_hbm_bypass import Health, Placement, State


class Table:
    """It answers the exchange's questions, through `Routes`. All others ask the `Group`.

    Attributes:
        grid: the newest.
        offers: those that came with it.
        health: all that this rank knows. Tokens follow only what the ranks have shared, and losses and refusals.
        only_serves: why the job can make no call in step, if it cannot.
    """

    grid: fng.Grid

    def __init__(self, rank: int, placement: Placement) -> None:
        self._rank, self.offers = rank, [Offer()] * placement.num_ranks
        self.health = Health(placement.num_ranks)
        self.recovery, self.servings = Recovery(), 0
        self.only_serves: str | None = None
        self.switch(placement, self.health.copy())

    def switch(self, placement: Placement, shared: Health) -> None:
        self.placement, self._shared, self.held = placement, shared, placement.experts[self._rank]
        self._covered_by: tuple[int, ...] = ()

    def follow(self, grid: fng.Grid, offers: list[Offer]) -> None:
        self.grid, self.offers, self._covered_by = grid, offers, ()
        for rank in set(range(grid.world_size)) - {*grid.absent, self._rank}:
            if self.health.state(rank) is State.LOST:
                for health in self.health, self._shared:
                    health.replace(rank, "it has come back")
        if not grid.absent:
            self.placement = self.placement.on_hosts(grid.hosts)

    def banks(self) -> list[int]:
        """Each expert's bank. With a source, B + e stands for expert e in a reserve."""
        banks = self.placement.banks(self._rank)
        if not self.recovery.has_source or self.placement.num_ranks == 1:
            return banks
        return [len(self.held) + expert if bank < 0 else bank for expert, bank in enumerate(banks)]

    def owners(self, offers: Sequence[Offer], gone: Collection[int], refused: Collection[tuple[int, int]]) -> list[int]:
        """With -1 for an expert that nobody can answer for."""
        owners = self._holders_without(gone, refused)
        if gone and self.recovery.can_reload:
            for expert, (rank,) in stand_ins(self.placement, offers, gone, 1, refused).items():
                if offers[rank].has_files or expert in offers[rank].spares:
                    owners[expert] = rank
        return owners

    def detours(
        self,
        owners: Sequence[int],
        avoided: Collection[int],
        lost: Collection[int],
        refused: Collection[tuple[int, int]],
        serving: bool,
    ) -> list[int]:
        """To a replica, or else in a serving call to a reserve."""
        found, others = list(owners), self._holders_without({*lost, *avoided}, refused)
        without_reserves = {*lost, *avoided, *self.recovery.unable_ranks}
        for expert, (usual, other) in enumerate(zip(owners, others, strict=True)):
            if usual in avoided:
                other = self._reloader(expert, without_reserves) if other < 0 and serving else other
                found[expert] = usual if other < 0 else other
        return found

    def note_losses(self, lost: Collection[int] = ()) -> None:
        for rank in {*lost, *self.grid.lost}:
            self.health.mark(rank, State.LOST, "it left the job")

    def bad_banks(self) -> list[int]:
        """The experts whose bank on this rank is lost. If the rank itself is, it leaves the job."""
        self.recovery.await_check()
        if not self.health.version:
            return []
        faults = [each for each in self.health.faults if each.rank == self._rank and each.state is State.LOST]
        for fault in faults:
            if fault.expert is None:
                text = f"Rank {self._rank} is marked as lost: {fault.reason}. Check its hardware."
                self.grid.leave(error := RankLost(text, [self._rank]))
                raise error
        return [fault.expert for fault in faults if fault.expert in self.held]

    def before_serving(self) -> None:
        self.servings += 1
        self.recovery.before_serving()

    def may_refuse(self) -> bool:
        return any(each.rank == self._rank and each.state is State.LOST for each in self.health.faults)

    def refusal(self, banks: Tensor) -> int | None:
        for expert in self.bad_banks():
            if (banks == self.held.index(expert)).any() and not self.recovery.mend(expert):
                return expert
        if self.recovery.is_sealed and (asked := banks.numpy()).max(initial=-1) >= len(self.held):
            # While an expert's holder lives, a reserve that cannot be filled must not end the job.
            lost = set(self.grid.lost)
            for expert in sorted(set((asked[asked >= len(self.held)] - len(self.held)).tolist())):
                if not lost.issuperset(self.placement.holders(expert)) and not self.recovery.take_over(expert):
                    return int(expert)
        return None

    def check_in_step(self, members: tuple[int, ...]) -> None:
        self.check_covered(members)
        for expert in self.bad_banks():
            if not self.recovery.is_sealed:
                raise fng.FabricError(
                    f"Rank {self._rank}'s bank of expert {expert} is marked as lost. Call fef.rebalance to replace it."
                )
            if not self.recovery.mend(expert):
                raise fng.FabricError(
                    f"Rank {self._rank}'s expert {expert} is damaged, and cannot be repaired inside a call in step. "
                    "Call the model again, or fef.serve, on all ranks: both repair it first."
                )

    def check_covered(self, members: tuple[int, ...]) -> None:
        """Raise unless every expert is in a parameter of one of `members`."""
        if members is not self._covered_by:
            gone = [rank for rank in range(self.placement.num_ranks) if rank not in members]
            if missing := self.placement.lost_with(gone):
                raise RankLost(
                    f"The experts {listed(missing)} were lost with rank {listed(gone)}, and only serving calls read "
                    "them from the checkpoint. Call fef.rebalance to take them in for good.",
                    gone,
                    missing,
                )
            self._covered_by = members

    def _holders_without(self, ranks: Collection[int], refused: Collection[tuple[int, int]]) -> list[int]:
        view = self._shared.copy()
        for rank in ranks:
            view.mark(rank, State.LOST, "lost")
        for rank, expert in refused:
            view.mark(rank, State.LOST, "refused", expert)
        return self.placement.owners(self._rank, view)

    def _reloader(self, expert: int, lost: Collection[int]) -> int:
        ranks = in_turn(self.placement, expert) if self.recovery.can_reload else []
        return next((rank for rank in ranks if rank not in lost and self.offers[rank].has_files), -1)


class Routes(fng.Directory):
    """The table as one exchange sees it, with the offers that were made for that.

    Args:
        waits: whether the job waits for a lost rank whose experts nobody else can answer for.
    """

    def __init__(self, table: Table, offers: Sequence[Offer], waits: bool) -> None:
        self._table, self.offers, self._waits = table, offers, waits

    def gone(self, lost: Collection[int]) -> tuple[int, ...]:
        return tuple(rank for rank, offer in enumerate(self.offers) if rank in lost or offer.is_loading)

    def owners(self, lost: Collection[int], refused: Collection[tuple[int, int]]) -> list[int] | None:
        self._table.note_losses()
        owners = self._table.owners(self.offers, self.gone(lost), refused)
        return None if -1 in owners else owners

    def outage(self, lost: Collection[int], refused: Collection[tuple[int, int]]) -> RankLost | None:
        if not (self._waits and (gone := self.gone(lost))):
            return None
        owners = self._table.owners(self.offers, gone, refused)
        if not (experts := [expert for expert, owner in enumerate(owners) if owner < 0]):
            return None
        text = (
            f"The experts {listed(experts)} were lost with rank {listed(gone)}, and no other rank can answer for them "
            "now. Start that rank again, and then repeat the call."
        )
        return RankLost(text, gone, experts, fatal=False)

    def detours(self, *arguments: Any) -> list[int]:
        return self._table.detours(*arguments)

    def before_serving(self) -> None:
        self._table.before_serving()

    def may_refuse(self) -> bool:
        return self._table.may_refuse()

    def refusal(self, local_keys: Tensor) -> int | None:
        return self._table.refusal(local_keys)

    def before_step(self) -> None:
        if self._table.only_serves:
            raise fng.FabricError(self._table.only_serves)

    def check_in_step(self, members: tuple[int, ...]) -> None:
        self._table.check_in_step(members)

    def explain(self, error: fng.RankLost) -> fng.RankLost:
        # Only the newest grid knows whether a rank is back.
        self._table.note_losses(error.ranks if error.fatal else ())
        return with_experts(self._table.placement, error)
