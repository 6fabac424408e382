"""An exchange whose rows stay on the GPUs, and whose ways the host plans."""

import ctypes
from collections.abc import Sequence
from pathlib import Path

import torch

from fng import _native
from fng._grid import Grid
from fng._row_format import RowFormat
from fng.cuda import AddressRange, Kernel, Stream, launch, row_geometry
from fng.cuda._gpudirect import GpuDirect
from fng.cuda._heaps import connect_heaps
from fng.torch import gpu
from fng.torch._exchange import Exchange

_SOURCE = Path(__file__).parents[1] / "cuda/moves.cu"


class GpuExchange(Exchange):
    """Kernels write rows into the heaps of this host's GPUs. Other hosts get them by GPUDirect RDMA, or else staged.

    The keys come to the host, and each write is awaited there. So serving and failover work as on the CPU.
    Making it is collective.
    """

    def __init__(
        self,
        grid: Grid,
        row_format: RowFormat,
        owners: Sequence[int],
        local_keys: Sequence[int],
        max_tokens: int | None = None,
        *,
        device: torch.device,
    ) -> None:
        super().__init__(grid, row_format, owners, local_keys, max_tokens)
        self._heaps: list[AddressRange | None] = []
        with self._connecting():
            index, ranks = gpu.index_of(device), range(grid.world_size)
            card = GpuDirect(self, index)
            # Behind the heap is the outbox. It has one region for each peer, where the heap has two.
            size = grid.heap_bytes + grid.heap_bytes // 2 * card.possible
            self._heaps = connect_heaps(self, index, size, card.possible)
            own = self._heaps[grid.rank]
            assert own is not None
            outbox = own.address + grid.heap_bytes
            self.gpudirect_ranks = card.connect(own, outbox)
            direct = [rank in self.gpudirect_ranks for rank in ranks]
            stages = not all(self._heaps[rank] or direct[rank] for rank in self.members)
            self._staging = gpu.pinned(grid.heap_bytes * stages, torch.uint8)
            self._move_to(device)
        self._rows_on_device = _native.DeviceRows(
            [heap.address if heap else 0 for heap in self._heaps],
            _native.FarRows(direct, outbox, self._staging.data_ptr()),
            min(grid.world_size, row_format.keys_per_row),
            _Mover(device, row_format.width),
        )
        self._exchange.use_device(self._rows_on_device)

    @property
    def staged_bytes(self) -> int:
        return super().staged_bytes + self._rows_on_device.staged_bytes

    def _release(self, error: BaseException | None) -> None:
        super()._release(error)
        for heap in filter(None, self._heaps):
            heap.close()


class _Mover:
    """Runs a table of moves to its end. It holds no exchange, since the native one holds it."""

    def __init__(self, device: torch.device, width: int) -> None:
        self._device, self._width = device, width
        self._table = gpu.pinned(0, torch.int64)
        self._unfinished: Stream | None = None

    def __call__(self, add: bool, table: int, lines: int, columns: int, dtype: _native.DType, bits: int) -> None:
        if self._unfinished:  # an interrupt came before its end, so a kernel may still be reading the table
            self._unfinished.synchronize()
        if len(self._table) < lines * columns:
            self._table = gpu.pinned(2 * lines * columns, torch.int64)
        ctypes.memmove(self._table.data_ptr(), table, 8 * lines * columns)
        packs, threads, macros = row_geometry(dtype.name, self._width, bits % 16 == 0)
        kernel, stream = Kernel(_SOURCE, "add_rows" if add else "copy_rows"), gpu.current_stream(self._device)
        self._unfinished = stream
        launch(kernel, stream, lines, threads, self._table.data_ptr(), columns, packs, macros=macros)
        stream.synchronize()
        self._unfinished = None
