"""The placement table of a running job: where each expert's tokens go, given what has failed."""

from collections.abc import Collection, Sequence

from torch import Tensor

import fng
from fluidic_expert_fabric._core._errors import RankLost, listed, with_experts
from fluidic_expert_fabric._core._recovery import Recovery
from pim_hbm_bypass import Health, Placement, State


class Table(fng.Directory):
    """It answers the exchange's questions. All others ask the `Group`.

    Attributes:
        health: all that this rank knows. Tokens follow only what the ranks have shared, and losses and refusals.
    """

    def __init__(self, grid: fng.Grid, placement: Placement) -> None:
        self._grid, self._rank = grid, grid.rank
        self.health = Health(grid.world_size)
        self.recovery, self.servings = Recovery(), 0
        self.switch(placement, self.health.copy())

    def switch(self, placement: Placement, shared: Health) -> None:
        self.placement, self._shared, self.held = placement, shared, placement.experts[self._rank]
        self._covered_by: tuple[int, ...] = ()

    def banks(self) -> list[int]:
        """Each expert's bank. With a source, B + e stands for expert e in a reserve."""
        banks = self.placement.banks(self._rank)
        if not self.recovery.has_source or self._grid.world_size == 1:
            return banks
        return [len(self.held) + expert if bank < 0 else bank for expert, bank in enumerate(banks)]

    def owners(self, lost: Collection[int], refused: Collection[tuple[int, int]]) -> list[int] | None:
        self.note_losses(lost)
        owners = self._holders_without(lost, refused)
        for expert in self.placement.lost_with(lost):
            owners[expert] = self._reloader(expert, lost)
        return None if -1 in owners else owners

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

    def note_losses(self, lost: Collection[int]) -> None:
        for rank in lost:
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
                self._grid.leave(error := RankLost(text, [self._rank]))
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
            lost = set(self._grid.lost)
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
            gone = [rank for rank in range(self._grid.world_size) if rank not in members]
            if missing := self.placement.lost_with(gone):
                raise RankLost(
                    f"The experts {listed(missing)} were lost with rank {listed(gone)}, and only serving calls read "
                    "them from the checkpoint. Call fef.rebalance to take them in for good.",
                    gone,
                    missing,
                )
            self._covered_by = members

    def explain(self, error: fng.RankLost) -> fng.RankLost:
        self.note_losses(error.ranks)
        return with_experts(self.placement, error)

    def _holders_without(self, ranks: Collection[int], refused: Collection[tuple[int, int]]) -> list[int]:
        view = self._shared.copy()
        for rank in ranks:
            view.mark(rank, State.LOST, "lost")
        for rank, expert in refused:
            view.mark(rank, State.LOST, "refused", expert)
        return self.placement.owners(self._rank, view)

    def _reloader(self, expert: int, lost: Collection[int]) -> int:
        """The first live rank in a fixed order. It must hold experts, by which it checks the checkpoint."""
        ranks = [rank for rank, held in enumerate(self.placement.experts) if held and expert not in held]
        if not (self.recovery.can_reload and ranks):
            return -1
        first = expert % len(ranks)
        return next((rank for rank in ranks[first:] + ranks[:first] if rank not in lost), -1)
