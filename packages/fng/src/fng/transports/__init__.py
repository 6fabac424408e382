"""The ways in which a rank reaches its peers' heaps. `fng.Grid` chooses among them."""

from fng._native import Heap
from fng.transports._wiring import TRANSPORTS

__all__ = ["TRANSPORTS", "Heap"]
