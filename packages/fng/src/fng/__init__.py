"""Moving bytes between ranks by one-sided writes. The exchange of tensors' rows is in `fng.torch`."""

from fng._address import address, split_address
from fng._board import Store
from fng._checks import check_count
from fng._directory import Directory
from fng._errors import FabricError, OutOfStep, RankLost, SetupError, StepAborted, StepTimeout
from fng._extras import require
from fng._grid import Grid, GridOptions
from fng._rendezvous import MemoryStore, Rendezvous
from fng._row_format import RowFormat
from fng._serving import NativeHandler, Relay

__all__ = [
    "Directory",
    "FabricError",
    "Grid",
    "GridOptions",
    "MemoryStore",
    "NativeHandler",
    "OutOfStep",
    "RankLost",
    "Relay",
    "Rendezvous",
    "RowFormat",
    "SetupError",
    "StepAborted",
    "StepTimeout",
    "Store",
    "address",
    "check_count",
    "require",
    "split_address",
]
