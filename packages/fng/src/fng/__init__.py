"""Moving bytes between ranks by one-sided writes. The exchange of tensors' rows is in `fng.torch`."""

from fng._address import address, split_address
from fng._board import Store
from fng._checks import check_count
from fng._directory import Directory
from fng._errors import FabricError, OutOfStep, RankLost, Refused, SetupError, StepAborted, StepTimeout
from fng._exchange import Counters
from fng._extras import require
from fng._grid import Grid, GridOptions
from fng._host import host_of, machine
from fng._joining import Arrival, Generation, Generations, Newcomer, Steward, arrive
from fng._rendezvous import MemoryStore, Rendezvous, compare
from fng._row_format import RowFormat
from fng._serving import NativeHandler, Relay

__all__ = [
    "Arrival",
    "Counters",
    "Directory",
    "FabricError",
    "Generation",
    "Generations",
    "Grid",
    "GridOptions",
    "MemoryStore",
    "NativeHandler",
    "Newcomer",
    "OutOfStep",
    "RankLost",
    "Refused",
    "Relay",
    "Rendezvous",
    "RowFormat",
    "SetupError",
    "StepAborted",
    "StepTimeout",
    "Steward",
    "Store",
    "address",
    "arrive",
    "check_count",
    "compare",
    "host_of",
    "machine",
    "require",
    "split_address",
]
