"""The owner of all that one rank of one fabric has for recovery."""

import operator
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from fluidic_expert_fabric._core import CheckpointError, Fabric, Recovery, logger
from fluidic_expert_fabric._experts import CheckedSource, checksum, variant_of
from fluidic_expert_fabric._model import ShardedLayer
from fluidic_expert_fabric._recovery._failing import FailingMemory
from fluidic_expert_fabric._recovery._gpu_watch import GpuWatch
from fluidic_expert_fabric._recovery._healing import Healer
from fluidic_expert_fabric._recovery._marks import Mark, marked, set_mark, show_adapters, shows_adapters
from fluidic_expert_fabric._recovery._peers import PeerSource
from fluidic_expert_fabric._recovery._reserves import Fallback, Reserves, check_room
from fluidic_expert_fabric._recovery._sealed_banks import SealedBanks
from fng import FabricError, Generations, SetupError
from fng.torch import gpu
from pim_hbm_bypass import Health


class RankRecovery(Recovery):
    """Making one puts it in charge of the fabric.

    Attributes:
        layers: those of a sharded model. A model of your own has none.
        fallback: the checkpoint that stands in for a lost rank, if there is one.
        peers: the other ranks as a source, until this one closes.
        sealed: this rank's banks, while they are sealed.
        failing: what has come of the damage so far. It outlasts a seal.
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
        self._taken, self._taken_in = set[int](), -1
        self.peers: PeerSource | None = PeerSource(fabric, [layer.store for layer in layers])
        self._healer: Healer | None = None
        self._facts: Mapping[str, Any] = {}
        self.failing = FailingMemory(fabric)
        self._gpus = GpuWatch(fabric, self._check, self.failing.guard)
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

    @property
    def unable_ranks(self) -> list[int]:
        return marked(self._fabric.exchange.grid, Mark.UNABLE)

    def await_check(self) -> None:
        if self.sealed is not None:
            self.sealed.await_check()

    def take_over(self, expert: int) -> bool:
        # Each call looks again, since adapters may have been added.
        if self._taken_in != (serving := self._fabric.group.servings):
            self._taken, self._taken_in = set(), serving
        if expert in self._taken:
            return True
        if self._fabric.rank in self.unable_ranks or not self._fabric.steward.offer.has_files:
            return False
        try:
            if missing := [reserves for reserves in self._reserves if expert not in reserves.experts]:
                check_room(self.layers[0].store.device, sum(reserves.bank_bytes for reserves in missing))
            for layer, reserves in zip(self.layers, self._reserves, strict=False):
                if reserves in missing or not self._taken:
                    with layer.lock:
                        reserves.fill([expert])
        except (CheckpointError, MemoryError, torch.OutOfMemoryError) as error:
            logger.error("Rank %d cannot take in a drained rank's experts. %s", self._fabric.rank, error)
            set_mark(self._fabric.exchange.grid, Mark.UNABLE, True)
            self._drop_reserves()
            return False
        self._taken.add(expert)
        return True

    @torch.compiler.disable
    def avoid_drained(self) -> None:
        self._fabric.exchange.avoid(marked(self._fabric.exchange.grid, Mark.DRAINED))

    def mend(self, expert: int) -> bool:
        return self.sealed is not None and not self._is_capturing() and self.sealed.mend_from_checkpoint(expert)

    @torch.compiler.disable
    def repair(self) -> None:
        if self.sealed is not None and self.peers is not None and not self._is_capturing():
            self._gpus.catch_up()
            # Only in a serving call can a rank ask for a copy.
            with self._fabric.generation.call(serving=True) as serving:
                if serving:
                    self.sealed.repair(self.peers)

    def before_serving(self) -> None:
        # Under a seal, a difference is damage and no edit.
        if self.fallback is not None and self._fabric.world_size > 1 and self.sealed is None:
            self.fallback.announce_edits(self.layers)

    def before_change(self, action: str) -> None:
        if self.sealed is not None:
            raise FabricError(f"{action} would change experts that are sealed. Call fef.unseal first.")
        # Reloaded experts would not follow, so the others must be checked against the checkpoint again.
        self._drop_reserves()

    def briefing(self) -> dict[str, Any]:
        assert self.fallback is not None
        if self.fallback.trained or marked(self._fabric.exchange.grid, Mark.EDITED):
            raise SetupError(
                "The job's experts have changed since they were loaded, so no rank can join it from the checkpoint. "
                "Save the model, and start all ranks again."
            )
        return {**self._facts, "experts": self.fallback.source.known}

    def before_service(self, is_newcomer: bool) -> None:
        grid, digest = self._fabric.exchange.grid, self._adapters_digest()
        if is_newcomer:
            self.before_serving()
            if not shows_adapters(grid, digest) or grid.rank in marked(grid, Mark.EDITED):
                set_mark(grid, Mark.EDITED, False)  # which would keep the next newcomer out
                error = SetupError(
                    f"Rank {grid.rank}'s experts or its adapters differ from those of the process whose place it "
                    "takes. Start it with the same command and the same files."
                )
                self._fabric.close(error)
                raise error
            set_mark(grid, Mark.DRAINED | Mark.UNABLE | Mark.STOPPING, False)
        show_adapters(grid, digest)

    def take_back_ranks(self, facts: Mapping[str, Any]) -> None:
        """From now on. `facts` are what a newcomer needs beside the experts' checksums."""
        generations = self._fabric.generation
        assert self.fallback is not None
        assert isinstance(generations, Generations)
        self._facts = facts
        self._healer = Healer(self._fabric, self.fallback, self._reserves)
        generations.start()

    def close(self) -> None:
        if self._healer is not None and not self._fabric.exchange.grid.forked:
            self._healer.stop()
        self._gpus.watch([])
        if self.sealed is not None:
            self.sealed.stop()
        # A fabric that is kept for its stats must keep no weights.
        self._drop_reserves()
        self.layers, self._reserves = (), []
        self.sealed = self.fallback = self.peers = self._healer = None

    def fall_back_on(self, source: CheckedSource) -> None:
        """From now on a lost rank's experts are read from `source`, which has filled the layers. On all ranks."""
        fabric = self._fabric
        self.fallback = Fallback(source, self.layers)
        self._reserves = [Reserves(layer, self.fallback) for layer in self.layers]
        for layer, reserves in zip(self.layers, self._reserves, strict=True):
            layer.reserves = reserves
        if fabric.exchange.grid.is_first:  # a newcomer's next exchange will have the reserves' keys
            fabric.group.switch(fabric.placement, Health(fabric.world_size))

    def set_seal(self, sealed: SealedBanks | None) -> None:
        """In place of the present one, on all ranks."""
        if self.sealed is not None:
            self.sealed.stop()
        self.before_serving()
        self.sealed = sealed
        self._start_reserves_afresh()
        self._gpus.watch(layer.store.device for layer in self.layers if sealed or self._fabric.world_size > 1)
        if sealed is not None:
            self._gpus.warn_of_gaps()

    @contextmanager
    def moving(self) -> Iterator[None]:
        """For a block that rebuilds the stacks and switches the table."""
        if self.sealed is not None:
            self.sealed.stop()
        yield
        for layer in self.layers:
            layer.follow_table()
        self._start_reserves_afresh()
        if self.sealed is not None:
            self.sealed.make_remappable()
            self.sealed.start()

    def watch_gpu(self, device: torch.device) -> None:
        """Take NVML's view of `device` for this rank's health. A rank whose GPU is lost leaves before it answers."""
        if device.type == "cuda" and self._fabric.world_size > 1:
            self._gpus.watch([device])

    def _check(self) -> bool:
        """On NVML's report, on the monitor's thread."""
        for reserves in self._reserves:
            reserves.suspect = True
        if (sealed := self.sealed) is not None:
            sealed.check()
        return sealed is not None

    def _adapters_digest(self) -> int:
        digest = zlib.crc32(repr(sorted(self._fabric.loaded_adapters.items())).encode())
        for layer in self.layers:
            if wrappers := layer.wrappers():
                factors = list(layer.splits())[len(layer.store.stacks) :]
                digest = checksum(factors, (digest + variant_of(wrappers)) % 2**64)
        return digest

    def _is_capturing(self) -> bool:
        return gpu.is_gpu(device := self._fabric.device) and gpu.is_capturing(device)

    def _start_reserves_afresh(self) -> None:
        self._drop_reserves()
        set_mark(self._fabric.exchange.grid, Mark.UNABLE, False)

    def _drop_reserves(self) -> None:
        self._taken.clear()
        for reserves in self._reserves:
            reserves.clear()
        if self.fallback is not None:
            self.fallback.release(self.fallback.taken)


def recovery_of(fabric: Fabric) -> RankRecovery:
    return fabric.recovery if isinstance(fabric.recovery, RankRecovery) else RankRecovery(fabric)
