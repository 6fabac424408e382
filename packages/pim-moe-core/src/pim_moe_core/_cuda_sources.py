"""The kernels in kernels/, which torch and JAX both launch."""

from pathlib import Path
from typing import NamedTuple

from fng.cuda import Kernel
from pim_moe_core._formats import BLOCKS, Part

_FOLDER = Path(__file__).with_name("kernels")
ROUTE = Kernel(_FOLDER / "route.cu", "route")
EXPAND = Kernel(_FOLDER / "expand.cu", "expand")
GATHER = Kernel(_FOLDER / "rows.cu", "gather")
SWIGLU = Kernel(_FOLDER / "rows.cu", "swiglu")
SWIGLU_BACKWARD = Kernel(_FOLDER / "rows.cu", "swiglu_backward")
SUM_PLACES_ATOMIC = Kernel(_FOLDER / "sum_places.cu", "sum_places_atomic")
SUM_PLACES_ORDERED = Kernel(_FOLDER / "sum_places.cu", "sum_places_ordered")
SUM_PLACES_BACKWARD = Kernel(_FOLDER / "sum_places.cu", "sum_places_backward")
GATED_ROWS = Kernel(_FOLDER / "few_rows.cu", "gated_rows")
SUMMED_ROWS = Kernel(_FOLDER / "few_rows.cu", "summed_rows")
PLAIN_ROWS = Kernel(_FOLDER / "few_rows.cu", "plain_rows")
GATED_TILES = Kernel(_FOLDER / "tiles.cu", "gated_tiles")
PLAIN_TILES = Kernel(_FOLDER / "tiles.cu", "plain_tiles")


class Tile(NamedTuple):
    """The most rows of a block of tiles.cu, the lines of the matrix in each of its lanes, and its threads."""

    tokens: int
    lines: int
    threads: int

    @property
    def macros(self) -> tuple[str, ...]:
        return tuple(f"-DPIM_{name.upper()}={value}" for name, value in self._asdict().items())


def tile_for(part: Part | None, share: float) -> Tile:
    """For experts that have `share` rows on average. These were the quickest on an H100."""
    threads, is_long = 256 if part else 128, unit_of(part, 8)[0] > 32
    return Tile(16, 2, threads) if share <= 8 else Tile(64, 2 if is_long else 4, threads)


def format_macros(part: Part | None, aligned: bool) -> tuple[str, ...]:
    """For dots.cuh, with rows that are all `aligned` to 16 bytes or not."""
    if part is None:
        return ()
    # Only these have any use for it, and others need not be compiled twice.
    quads = aligned and (part.block is not None or BLOCKS[part.name][1] % 16 == 0)
    return "-DPIM_FP8" if part.block else f"-DPIM_FORMAT={part.name}", f"-DPIM_QUADS={quads:d}"


def unit_of(part: Part | None, pack: int) -> tuple[int, int]:
    """The weights in a block of a row, and the `kRows` of dots.cuh, for few_rows.cu."""
    weights = pack if part is None else 16 if part.block else BLOCKS[part.name][0]
    return weights, 4 if weights <= 32 else 2


def route_threads(pairs: int) -> int:
    if pairs >= 2**31:
        raise ValueError(f"Cannot route {pairs} slots at once. Split the batch.")
    return min(1024, (pairs + 31) // 32 * 32)
