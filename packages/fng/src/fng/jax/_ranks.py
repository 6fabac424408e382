"""One rank for each device, and the exchange between them as calls for a shard_map."""

import functools
import threading
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from fng import _native
from fng._board import Store
from fng._checks import check_count
from fng._errors import SetupError
from fng._grid import Grid, GridOptions
from fng._rendezvous import MemoryStore, Rendezvous
from fng._row_format import RowFormat
from fng.cuda import allows_peer_access, pci_address
from fng.jax import _cuda
from fng.jax._arrays import dtype_name
from fng.jax._ffi import ffi_call
from fng.jax._gpus import Gpu
from fng.jax._private import BACKEND_COMPILE_EVENT, JaxStore

_TARGET = "fng_exchange"
_LEAST_HEAP, _LEAST_REGION, _MOST_REGION = 4 << 20, 256 << 10, 64 << 20
# On a GPU, the host waits for two kernels in each chunk.
_TIMES_FOR_GPUS = 8
# How often each set of processes has met in jax.distributed's store.
_meetings: Counter[str] = Counter()


class MeshReceipt(NamedTuple):
    """What a dispatch leaves for the other calls: keys [T, K] and origins [R], as in `fng.torch.Receipt`."""

    keys: Array
    origins: Array


class Ranks:
    """Connects `devices`, whose order gives their ranks. Collective over the processes that own any.

    The other methods go inside a shard_map over these devices, and take the device's `rank` as an int32. They check
    no shape and have no gradients. Integers are int32, and weights float32. Key k is the local key
    k % `per_rank` of rank k // `per_rank`. A program for GPUs works only while this object lives.

    Args:
        heap_bytes: each rank's receive memory. Rows that do not fit go in chunks.
        settings: JSON values that must be equal in all processes.

    Attributes:
        on_gpus: whether the devices are GPUs. Kernels then move the rows, and the host plans and signals.
    """

    def __init__(
        self,
        devices: Sequence[Any],
        heap_bytes: int | None = None,
        options: GridOptions | None = None,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        if (kinds := sorted({device.platform for device in devices})) not in (["cpu"], ["gpu"]):
            raise SetupError(f"These devices are of the kind {' and '.join(kinds)}. Use only CPUs or only NVIDIA GPUs.")
        local = [rank for rank, device in enumerate(devices) if device.process_index == jax.process_index()]
        if not local:
            raise SetupError(f"Process {jax.process_index()} has none of these devices. Connect only in their own.")
        self.on_gpus = _cuda.gpu_index(devices[local[0]]) is not None
        options = options or GridOptions()
        self.count, regions = len(devices), max(2 * (len(devices) - 1), 1)
        if heap_bytes is None:
            heap_bytes = max(_LEAST_HEAP, regions * _LEAST_REGION) * (_TIMES_FOR_GPUS if self.on_gpus else 1)
        region = min(check_count("heap_bytes", heap_bytes, 1024 * regions, 2**47) // regions, _MOST_REGION)
        # Each call sets its own format, so this one only gives the regions their size.
        row_format, store = RowFormat(region // 4, 1, "float32"), _store_for(devices)
        size = row_format.heap_bytes(self.count, 1)
        if self.on_gpus:
            settings = {**(settings or {}), "whether FNG_PEER_ACCESS allows it": allows_peer_access()}

        def connect(rank: int) -> tuple[Grid, Gpu | None]:
            seat, index = Rendezvous(store, rank, self.count), _cuda.gpu_index(devices[rank])
            own = options if index is None else replace(options, gpu=pci_address(index))
            grid = Grid(seat, size, own, settings)
            return grid, None if index is None else Gpu(seat, grid, index)

        with ThreadPoolExecutor(len(local)) as pool:
            grids, gpus = zip(*pool.map(connect, local), strict=True)
        self._gpus: list[Gpu] = list(filter(None, gpus))
        _register(kinds[0])
        natives = [grid.native for grid in grids], [gpu.native for gpu in self._gpus]
        self._native = _native.XlaRanks(*natives, row_format.layout(1), options.step_timeout)

    def dispatch(
        self, rank: Array, x: Array, ids: Array, weights: Array, table: Array, per_rank: int
    ) -> tuple[Array, Array, Array, MeshReceipt]:
        """Send x [T, H] to the keys `table[ids]`.

        Returns rows [R, H], their local keys and weights [R, K], and the receipt.
        R is T times the number of ranks. Spare rows are zeros with the local key -1. The id -1 is an unused slot, and
        one whose key is -1 is an error.
        """
        count, (_, slots) = self.count * len(x), ids.shape
        results = [
            ((count, x.shape[1]), x.dtype),
            ((count, slots), jnp.int32),
            ((count, slots), jnp.float32),
            (ids.shape, jnp.int32),
            ((count,), jnp.int32),
        ]
        rows, local_keys, arrived, *receipt = self._call("dispatch", per_rank, results, rank, x, ids, weights, table)
        return rows, local_keys, arrived, MeshReceipt(*receipt)

    def combine(self, rank: Array, sums: Array, receipt: MeshReceipt, per_rank: int) -> Array:
        """Each token's sum of its rows' `sums` [R, H]."""
        return self._call(
            "combine", per_rank, [((len(receipt.keys), sums.shape[1]), sums.dtype)], rank, *receipt, sums
        )[0]

    def combine_backward(self, rank: Array, d_out: Array, receipt: MeshReceipt, per_rank: int) -> Array:
        results = [((len(receipt.origins), d_out.shape[1]), d_out.dtype)]
        return self._call("combine_backward", per_rank, results, rank, *receipt, d_out)[0]

    def dispatch_backward(
        self, rank: Array, d_rows: Array, d_weights: Array, receipt: MeshReceipt, per_rank: int
    ) -> list[Array]:
        """The gradients of x and of the weights."""
        results = [((len(receipt.keys), d_rows.shape[1]), d_rows.dtype), (receipt.keys.shape, jnp.float32)]
        return self._call("dispatch_backward", per_rank, results, rank, *receipt, d_rows, d_weights)

    def add_up(self, rank: Array, values: Array, stride: int = 1) -> Array:
        """The sum of `values` over the ranks that equal this one modulo `stride`, with the same bits on those."""
        if stride < 1 or self.count % stride:
            raise ValueError(f"The stride is {stride}. Pass one that divides the {self.count} ranks.")
        if stride == self.count:
            return values
        return self._call("add_up", stride, [(values.shape, values.dtype)], rank, values, aliases={1: 0})[0]

    def _call(self, kind: str, argument: int, results: Any, *arrays: Array, aliases: Any = None) -> list[Array]:
        for gpu in self._gpus:
            gpu.load_kernels(dtype_name(results[0][1]))
        handle = self._native.handle
        return ffi_call(_TARGET, results, *arrays, aliases=aliases, handle=handle, kind=kind, argument=argument)


def _store_for(devices: Sequence[Any]) -> Store:
    processes = sorted({device.process_index for device in devices})
    if len(processes) == 1:
        return MemoryStore()
    name = "-".join(map(str, processes))
    _meetings[name] += 1
    return JaxStore(f"fng/{name}/{_meetings[name]}")


@functools.cache
def _register(platform: str) -> None:
    if platform == "gpu":
        jax.ffi.register_ffi_target(_TARGET, _native.xla_gpu_exchange(True), platform="CUDA")
        return
    type_id, type_info, instantiate, execute = _native.xla_targets()
    jax.ffi.register_ffi_type(_TARGET, {"type_id": type_id, "type_info": type_info}, platform="cpu")
    jax.ffi.register_ffi_target(_TARGET, {"instantiate": instantiate, "execute": execute}, platform="cpu")
    compiles = _Compiles()
    jax.monitoring.register_scalar_listener(functools.partial(compiles.count, 1))
    jax.monitoring.register_event_duration_secs_listener(functools.partial(compiles.count, -1))


class _Compiles:
    """Numbering starts again only once no compile is under way, or two calls of one program could share a number."""

    def __init__(self) -> None:
        self._running, self._lock = 0, threading.Lock()

    def count(self, change: int, event: str, *values: float, **details: str | int) -> None:
        if event == BACKEND_COMPILE_EVENT:
            with self._lock:
                self._running = max(self._running + change, 0)
                if not self._running:
                    _native.end_xla_program()
