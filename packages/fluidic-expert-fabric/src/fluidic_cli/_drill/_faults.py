"""The faults of a drill. Each happens to the process that asks for it."""

import os
import random
import signal
import subprocess
import sys
import time
from argparse import Namespace
from dataclasses import dataclass
from typing import Any

import fluidic_expert_fabric as fef
from fluidic_cli._arguments import LOSSES
from fluidic_expert_fabric.tooling import expert_stores
from pim_hbm_bypass import flip_bit
from pim_hbm_bypass.torch import buffers_of

# psutil makes sure that the id has not come to mean another process.
_PAUSE = """
import psutil, sys, time
rank = psutil.Process(int(sys.argv[1]))
rank.suspend()
time.sleep(float(sys.argv[2]))
rank.resume()
"""


@dataclass(frozen=True)
class Fault:
    kind: str
    rank: int
    token: int
    layer: int

    def call(self, layers: int) -> int:
        """The call of a layer from which on it can show. A bit flips before the first."""
        return 0 if self.kind == "flip" else self.token * layers + self.layer


def draw_faults(arguments: Namespace, ranks: int, layers: int) -> list[Fault]:
    """One that loses a rank comes last. None comes in the last token, where nobody might notice."""
    draw, faults = random.Random(arguments.seed), []
    for kind in sorted(arguments.fault or ["flip", "slow", draw.choice(LOSSES)], key=LOSSES.__contains__):
        rank, token, layer = draw.randrange(ranks), draw.randrange(1, arguments.tokens - 1), draw.randrange(layers)
        faults.append(
            Fault(kind, rank if arguments.victim is None else arguments.victim, token * (kind != "flip"), layer)
        )
    return faults


def inject(kind: str, fabric: fef.Fabric, peer_timeout: float) -> None:
    if kind == "kill":
        signal.raise_signal(signal.SIGKILL)
    elif kind == "cut":
        fabric.exchange.grid.cut((fabric.rank + 1) % fabric.world_size)
    elif kind == "slow":
        time.sleep(1.5 * peer_timeout)
    else:
        subprocess.run([sys.executable, "-P", "-c", _PAUSE, str(os.getpid()), str(2 * peer_timeout)])


def damage_and_wait(model: Any, fault: Fault, draw: random.Random) -> dict[str, float]:
    """Seal the model, flip a bit, and wait for the scrubber, since answers until then may be wrong. Collective."""
    fabric, result = fef.fabric_of(model), {"pass_seconds": fef.seal(model)}
    if fabric.rank == fault.rank and (held := fabric.placement.experts[fabric.rank]):
        stack = expert_stores(model)[fault.layer].memory[-1]
        start, version = time.monotonic(), fabric.health.version
        flip_bit(buffers_of([stack], held)[draw.choice(held)][0], draw)
        while fabric.health.version == version:
            if time.monotonic() - start > fabric.exchange.grid.options.step_timeout:
                raise fef.FabricError("The scrubber has not found the flipped bit in time. Raise --step-timeout.")
            time.sleep(0.01)
        result["found_seconds"] = time.monotonic() - start
    fabric.serve()  # unlike fef.serve, it repairs nothing
    return result
