"""Scrubbing one rank's sealed banks, and repairing one that no longer matches."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fluidic_expert_fabric._core import CheckpointError, Fabric, logger
from fluidic_expert_fabric._experts import ExpertSource, ExpertStore, memory_of
from fng import FabricError
from pim_hbm_bypass import Scrubber, Seal, State
from pim_hbm_bypass.torch import buffers_of


class SealedBanks:
    """A part is one expert's buffer in one stack.

    A part is repaired where it lies, and not in a reserve, so that saving and moving find the right values too.

    Attributes:
        digests: those of all experts, since any may move here.
    """

    def __init__(
        self, fabric: Fabric, stores: Sequence[ExpertStore], checkpoint: ExpertSource | None, duty: float
    ) -> None:
        self._fabric, self._checkpoint, self._duty = fabric, checkpoint, duty
        # By parameter, because layers may share theirs.
        parts = {stack: (store, index) for store in stores for index, stack in enumerate(store.stacks)}
        self._parts = list(parts.values())
        self._seal, self.digests = Seal(), dict[int, list[int]]()
        self._not_in_checkpoint: set[int] = set()
        self._repairs = 0
        # It raises for a bad duty, while the peers can still be told.
        self._scrubber = Scrubber(self._seal, fabric.health, fabric.rank, duty=duty)
        self._scrubber.close()

    def stacks(self) -> list[Tensor]:
        return [store.stacks[index] for store, index in self._parts]

    def measure(self) -> dict[int, list[int]]:
        self._checksum()
        return {expert: self._seal.digests(expert) for expert in self._fabric.group.held}

    def start(self) -> float:
        """Returns the seconds of a pass."""
        if not self._seal.experts:
            self._checksum()
        self._scrubber = Scrubber(self._seal, self._fabric.health, self._fabric.rank, self._warn, duty=self._duty)
        return self._scrubber.pass_seconds

    def pause(self) -> None:
        self._scrubber.close()

    def stop(self) -> None:
        """It lets go of the banks' memory, and `start` looks where they lie then."""
        self.pause()
        for expert in self._seal.experts:
            self._seal.remove(expert)

    def repair(self, replicas: ExpertSource) -> None:
        """Inside a serving call. A rank that cannot repair a bank leaves the job."""
        fabric = self._fabric
        for expert in fabric.group.bad_banks():
            if self.mend_from_checkpoint(expert):
                continue
            has_copy = set(fabric.placement.holders(expert)) - {fabric.rank, *fabric.exchange.grid.lost}
            if not (has_copy and self._mend(expert, replicas, "a replica")):
                error = FabricError(
                    f"Rank {fabric.rank}'s expert {expert} no longer matches its seal, and neither a replica nor the "
                    "checkpoint has the sealed values. If you changed it on purpose, call fef.unseal first."
                )
                fabric.exchange.grid.leave(error)
                raise error

    def mend_from_checkpoint(self, expert: int) -> bool:
        if self._checkpoint is None or expert in self._not_in_checkpoint:
            return False
        try:
            if self._mend(expert, self._checkpoint, "the checkpoint"):
                return True
        except CheckpointError as error:
            logger.warning("%s", error)
        self._not_in_checkpoint.add(expert)
        return False

    def _mend(self, expert: int, source: ExpertSource, origin: str) -> bool:
        for part in self._seal.damaged_parts(expert):
            store, index = self._parts[part]
            # In the order in which the bank has its values in memory.
            sound = torch.empty_like(store.buffers(expert)[index]).copy_(source.read(store, expert)[index])
            if not self._seal.mend(expert, part, buffers_of([sound[None]], [expert])[expert][0]):
                return False
        health, rank = self._fabric.health, self._fabric.rank
        health.mark(rank, State.HEALTHY, f"repaired from {origin}", expert)
        self._repairs += 1
        if self._repairs > 1:
            health.mark(rank, State.DEGRADED, "its memory was damaged more than once")
        return True

    def _checksum(self) -> None:
        for expert, buffers in buffers_of(map(memory_of, self.stacks()), self._fabric.group.held).items():
            self._seal.add(expert, buffers, self.digests.get(expert))

    def _warn(self, expert: int) -> None:
        logger.warning("Rank %d's expert %d is damaged. Recent answers may be wrong.", self._fabric.rank, expert)
