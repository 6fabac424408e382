"""The owner of all that one rank of one fabric has for recovery."""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from fluidic_expert_fabric._core import Fabric, Recovery, logger
from fluidic_expert_fabric._experts import CheckedSource
from fluidic_expert_fabric._model import ShardedLayer
from fluidic_expert_fabric._recovery._replicas import ReplicaSource
from fluidic_expert_fabric._recovery._reserves import Fallback, Reserves
from fluidic_expert_fabric._recovery._sealed_banks import SealedBanks
from fng import FabricError, SetupError
from pim_hbm_bypass import Health
from pim_hbm_bypass.nvml import GpuMonitor


class RankRecovery(Recovery):
    """Making one puts it in charge of the fabric.

    Attributes:
        layers: those of a sharded model. A model of your own has none.
        fallback: the checkpoint that stands in for a lost rank, if there is one.
        sealed: this rank's banks, while they are sealed.
        rows_at_rebalance: the rows that each expert had computed here by the last rebalance.
        run_move: calls a move with its arguments. A Trainer's repeats one that a loss has cut short.
    """

    def __init__(self, fabric: Fabric, layers: Sequence[ShardedLayer] = ()) -> None:
        self._fabric, self.layers = fabric, layers
        self.fallback: Fallback | None = None
        self.sealed: SealedBanks | None = None
        self.rows_at_rebalance = [0] * fabric.num_experts
        self.run_move: Callable[..., Any] = operator.call
        self._reserves: list[Reserves] = []
        self._replicas: ReplicaSource | None = None
        self._monitor: GpuMonitor | None = None
        fabric.recovery = self

    @property
    def has_source(self) -> bool:
        return self.fallback is not None

    @property
    def can_reload(self) -> bool:
        return self.fallback is not None and not self.fallback.trained

    @property
    def is_sealed(self) -> bool:
        return self.sealed is not None

    @property
    def reserve_bytes(self) -> int:
        """Of the lost ranks' experts that have been read in here."""
        return sum(reserves.nbytes for reserves in self._reserves)

    def mend(self, expert: int) -> bool:
        return self.sealed is not None and self.sealed.mend_from_checkpoint(expert)

    @torch.compiler.disable
    def repair(self) -> None:
        if self.sealed is not None and self._replicas is not None:
            # Only in a serving call can a rank ask for a copy.
            with self._fabric.exchange.call(serving=True) as serving:
                if serving:
                    self.sealed.repair(self._replicas)

    def before_serving(self) -> None:
        if self.fallback is not None and self._fabric.world_size > 1:
            self.fallback.announce_edits(self.layers)

    def before_change(self, action: str) -> None:
        if self.sealed is not None:
            raise FabricError(f"{action} would change experts that are sealed. Call fef.unseal first.")
        # Reloaded experts would not follow, so the others must be checked against the checkpoint again.
        self._drop_reserves()

    def close(self) -> None:
        if self.sealed is not None:
            self.sealed.stop()
        if self._monitor is not None:
            self._monitor.close()
        # A fabric that is kept for its stats must keep no weights.
        self._drop_reserves()
        self.layers, self._reserves = (), []
        self.sealed = self.fallback = self._replicas = None

    def fall_back_on(self, source: CheckedSource) -> None:
        """From now on a lost rank's experts are read from `source`, which has filled the layers. On all ranks."""
        fabric = self._fabric
        self.fallback = Fallback(source, self.layers)
        self._reserves = [Reserves(layer, self.fallback) for layer in self.layers]
        for layer, reserves in zip(self.layers, self._reserves, strict=True):
            layer.reserves = reserves
        fabric.group.switch(fabric.placement, Health(fabric.world_size))

    def set_seal(self, sealed: SealedBanks | None) -> None:
        """In place of the present one, on all ranks."""
        if self.sealed is not None:
            self.sealed.stop()
        # It takes a layer's number, so all ranks must make it at the same point.
        self._replicas = self._replicas or ReplicaSource(self._fabric, [layer.store for layer in self.layers])
        self.sealed = sealed

    @contextmanager
    def moving(self) -> Iterator[None]:
        """For a block that rebuilds the stacks and switches the table."""
        if self.sealed is not None:
            self.sealed.stop()
        yield
        for layer in self.layers:
            layer.follow_table()
        self._drop_reserves()
        if self.sealed is not None:
            self.sealed.start()

    def watch_gpu(self, device: torch.device) -> None:
        """Take NVML's view of `device` for this rank's health. A rank whose GPU is lost leaves before it answers."""
        if device.type != "cuda" or self._fabric.world_size == 1:
            return
        try:
            uuid = str(torch.cuda.get_device_properties(device).uuid)
            self._monitor = GpuMonitor(self._fabric.health, self._fabric.rank, uuid)
        except (ImportError, SetupError) as error:
            logger.warning("Faults of the GPU's memory will go unnoticed. %s", error)

    def _drop_reserves(self) -> None:
        for reserves in self._reserves:
            reserves.clear()


def recovery_of(fabric: Fabric) -> RankRecovery:
    return fabric.recovery if isinstance(fabric.recovery, RankRecovery) else RankRecovery(fabric)
