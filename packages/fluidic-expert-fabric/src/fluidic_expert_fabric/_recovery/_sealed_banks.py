"""Scrubbing one rank's sealed banks, and repairing one that no longer matches."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fluidic_expert_fabric._core import CheckpointError, Fabric, logger
from fluidic_expert_fabric._experts import ExpertSource, ExpertStore, bytes_as_they_lie, memory_of, with_memory
from fluidic_expert_fabric._recovery._failing import FailingMemory
from fluidic_expert_fabric._recovery._peers import NoReplica
from fng import FabricError
from fng.torch import gpu
from pim_hbm_bypass import Scrubber, Seal, State
from pim_hbm_bypass.torch import buffers_of, remappable


class SealedBanks:
    """A part is one expert's buffer in one stack.

    A part is repaired where it lies, and not in a reserve, so that saving and moving find the right values too, and
    a captured graph stays valid. On a GPU, its address gets other memory first.

    Attributes:
        digests: those of all experts, since any may move here.
    """

    def __init__(
        self,
        fabric: Fabric,
        stores: Sequence[ExpertStore],
        checkpoint: ExpertSource | None,
        failing: FailingMemory,
        duty: float,
    ) -> None:
        self._fabric, self._checkpoint, self._failing, self._duty = fabric, checkpoint, failing, duty
        # By parameter, because layers may share theirs.
        parts = {stack: (store, index) for store in stores for index, stack in enumerate(store.stacks)}
        self._parts = list(parts.values())
        self._seal, self.digests = Seal(), dict[int, list[int]]()
        self._not_in_checkpoint: set[int] = set()
        self._on_gpu = any(gpu.is_gpu(store.device) for store in stores)
        # It raises for a bad duty, while the peers can still be told.
        self._scrubber = Scrubber(self._seal, fabric.health, fabric.rank, self._warn, duty=duty)
        self._scrubber.close()

    def stacks(self) -> list[Tensor]:
        return [store.stacks[index] for store, index in self._parts]

    @torch.inference_mode(False)
    def make_remappable(self) -> None:
        """Before the checksums are taken. A GPU's stacks move, one at a time, unless a graph has their addresses."""
        if not self._on_gpu:
            return
        if self._fabric.exchange.is_in_a_graph:
            self._warn_unmoved("a CUDA graph has their addresses. Seal the model before you capture it.")
            return
        try:
            for stack in self.stacks():
                torch.cuda.empty_cache()  # the driver cannot use what torch keeps
                stack.data = with_memory(stack, remappable(memory_of(stack)))
        except MemoryError:
            self._warn_unmoved("the GPU has no room for a copy of one stack. Free some before you seal the model.")
        torch.cuda.empty_cache()

    def measure(self) -> dict[int, list[int]]:
        self._checksum()
        return {expert: self._seal.digests(expert) for expert in self._fabric.group.held}

    def start(self) -> float:
        """Returns the seconds of a pass."""
        if not self._seal.experts:
            self._checksum()
        self._scrubber = Scrubber(self._seal, self._fabric.health, self._fabric.rank, self._warn, duty=self._duty)
        if self._on_gpu:
            self.check()  # for a report that came while there was nothing to check, and damage that has moved here
        self._failing.guard()
        return self._scrubber.pass_seconds

    def check(self) -> None:
        """Read all banks now. Any thread may call it."""
        self._scrubber.check()

    def await_check(self) -> None:
        self._scrubber.await_check()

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
            if not (self.mend_from_checkpoint(expert) or self._mend_from_replica(expert, replicas)):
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

    def _mend_from_replica(self, expert: int, replicas: ExpertSource) -> bool:
        try:
            return self._mend(expert, replicas, "a replica")
        except NoReplica:
            return False

    def _mend(self, expert: int, source: ExpertSource, origin: str) -> bool:
        fabric = self._fabric
        for part in self._seal.damaged_parts(expert):
            store, index = self._parts[part]
            # In the order in which the bank has its values in memory.
            sound = torch.empty_like(store.buffers(expert)[index], device="cpu")
            sound.copy_(source.read(store, expert)[index])
            torch.cuda.empty_cache()  # remapping needs memory from the driver
            if not self._seal.mend(expert, part, bytes_as_they_lie(sound)):
                return False
            if part in self._seal.damaged_parts(expert):
                fabric.health.mark(fabric.rank, State.LOST, f"its memory does not keep the repair of expert {expert}")
                self._failing.guard()
                fabric.group.bad_banks()  # which leaves the job
        if self._failing.note_repair(expert, origin) and self._on_gpu:
            self._failing.drain(fabric.recovery.can_reload)
        return True

    def _checksum(self) -> None:
        for expert, buffers in buffers_of(map(memory_of, self.stacks()), self._fabric.group.held).items():
            self._seal.add(expert, buffers, self.digests.get(expert))

    def _warn_unmoved(self, cause: str) -> None:
        logger.warning("Rank %d's damaged experts will be repaired without remapping: %s", self._fabric.rank, cause)

    def _warn(self, expert: int) -> None:
        self._failing.guard()
        logger.warning("Rank %d's expert %d is damaged. Recent answers may be wrong.", self._fabric.rank, expert)
