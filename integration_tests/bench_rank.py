"""`fluidic`, with a bench of small layers and the fewest samples. Its figures mean nothing, but every part runs."""

import sys
from unittest.mock import patch

from fluidic_cli import _timing, main

full_race = _timing.race
_timing.race = lambda *arguments, **options: full_race(*arguments, **options | {"budget": 0})

SMALL = {
    "_layer": {"HIDDEN": 64, "WIDTH": 32, "cache_bytes": lambda: 0, "WIDE": {"Mixtral": (64, 96, 8, 2)}},
    "_limits": {"_SECONDS": 0.01, "_DEPTH": 64, "_cold_bytes": lambda: 1 << 20},
    "_backward": {"HIDDEN": 64, "WIDTH": 32},
    "_scrubbing": {"_BUDGET": 0},
    "_served": {"CALLS": 10, "JOBS": 1, "IDLE_SECONDS": 0.01},
    "_cuda": {"_LAYERS": 2},
    "_jax": {"_HIDDEN": 64, "_WIDTH": 32},
}

if __name__ == "__main__":
    for module, values in SMALL.items():
        patch.multiple(f"fluidic_cli._bench.{module}", **values).start()
    if "cuda" in sys.argv:
        import emulator

        emulator.start()
        if not emulator.REAL:
            stand_ins = {"_device_of": lambda seat: (emulator.DEVICE, False), "_can_capture": lambda device: False}
            patch.multiple("fluidic_cli._bench._cuda", _captured=lambda run: run, **stand_ins).start()
    sys.exit(main())
