"""The memory and the kernels with which JAX's GPUs exchange rows."""

import os
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import fng.cuda
from fng import _native
from fng._errors import RankLost, SetupError, StepAborted
from fng._exchange import BaseExchange
from fng._grid import Grid
from fng._rendezvous import Rendezvous
from fng._row_format import RowFormat
from fng.cuda import AddressRange, DriverError, Kernel, capability, row_macros
from fng.cuda._driver import call_on, context_of
from fng.cuda._heaps import allows_peer_access, connect_heaps
from fng.cuda._launch import load
from fng.cuda._memory import pin
from fng.jax._cuda import address_of

_MOVES = Path(fng.cuda.__file__).with_name("moves.cu")
_FUNCTIONS = "cuCtxSetCurrent", "cuMemcpyAsync", "cuMemsetD8Async", "cuStreamSynchronize", "cuLaunchKernel"
_TABLE_BYTES = 1 << 20


class Gpu:
    """One rank's. Making it is collective, and `seat` is the one from which `grid` was made."""

    def __init__(self, seat: Rendezvous, grid: Grid, device: int) -> None:
        self._device = device
        with ExitStack() as undo:
            with _second_connection(seat, grid) as setup:
                heaps: list[AddressRange | None] = [None] * grid.world_size
                if allows_peer_access():
                    heaps = connect_heaps(setup, device, grid.heap_bytes)
                for heap in filter(None, heaps):
                    undo.enter_context(closing(heap))
                if None in heaps and os.environ.get("FNG_GPUDIRECT") == "1":
                    raise SetupError(
                        "FNG_GPUDIRECT=1 forbids rows in host memory, which under JAX is their way between hosts, "
                        "and with FNG_PEER_ACCESS=0. Unset it."
                    )
                pinned = _pin(device, _TABLE_BYTES + grid.heap_bytes * (None in heaps), undo)
            addresses = [heap.address if heap else 0 for heap in heaps]
            driver = {name: address_of(name) for name in _FUNCTIONS}
            self.native = _native.XlaGpu(driver, context_of(device), addresses, pinned, _TABLE_BYTES)
            undo.callback(self.native.close)
            weakref.finalize(self, _free, undo.pop_all(), os.getpid()).atexit = False

    def load_kernels(self, dtype: str) -> None:
        for aligned in False, True:
            variant = row_macros(dtype, aligned), capability(self._device)
            kernels = (load(Kernel(_MOVES, name), *variant) for name in ("copy_rows", "add_rows"))
            self.native.set_kernels(_native.DType[dtype], aligned, *kernels)


@contextmanager
def _second_connection(seat: Rendezvous, first: Grid) -> Iterator[BaseExchange]:
    """The first one's heap is all XLA's. If the block fails on one rank, it raises on all."""
    row_format = RowFormat(256, 1, "float32")
    setup = BaseExchange(Grid(seat, row_format.heap_bytes(first.world_size, 1), first.options), row_format, [], [])
    try:
        with setup.together("connecting the GPUs"):
            yield setup
    except BaseException as error:
        setup.close(error)
        if isinstance(error, StepAborted | RankLost):
            raise SetupError(str(error)) from None
        raise
    setup.close()


def _pin(device: int, size: int, undo: ExitStack) -> int:
    """The address of host memory that the GPU can reach."""
    try:
        address = pin(device, size)
    except DriverError as error:
        raise SetupError(f"Cannot pin {size >> 20} MiB of host memory. {error} Lower heap_bytes.") from None
    undo.callback(call_on, device, "cuMemFreeHost", address)
    return address


def _free(memory: ExitStack, pid: int) -> None:
    if os.getpid() == pid:
        with suppress(DriverError):  # a context that has failed frees nothing, and has said so before
            memory.close()
