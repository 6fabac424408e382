"""The kernels in kernels/, which torch and JAX both launch."""

from pathlib import Path

from fng.cuda import Kernel

_FOLDER = Path(__file__).with_name("kernels")
ROUTE = Kernel(_FOLDER / "route.cu", "route")
EXPAND = Kernel(_FOLDER / "expand.cu", "expand")
GATHER = Kernel(_FOLDER / "rows.cu", "gather")
SWIGLU = Kernel(_FOLDER / "rows.cu", "swiglu")
SWIGLU_BACKWARD = Kernel(_FOLDER / "rows.cu", "swiglu_backward")
SUM_PLACES_ATOMIC = Kernel(_FOLDER / "sum_places.cu", "sum_places_atomic")
SUM_PLACES_ORDERED = Kernel(_FOLDER / "sum_places.cu", "sum_places_ordered")
SUM_PLACES_BACKWARD = Kernel(_FOLDER / "sum_places.cu", "sum_places_backward")


def route_threads(pairs: int) -> int:
    if pairs >= 2**31:
        raise ValueError(f"Cannot route {pairs} slots at once. Split the batch.")
    return min(1024, (pairs + 31) // 32 * 32)
