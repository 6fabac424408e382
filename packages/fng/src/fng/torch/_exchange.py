"""The exchange of rows, for torch tensors."""

import contextvars
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple, TypeAlias
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.utils.checkpoint import _StopRecomputationError

from fng import _native
from fng._errors import FabricError, RankLost, SetupError, StepAborted
from fng._exchange import BaseExchange
from fng._grid import Grid
from fng._row_format import RowFormat
from fng._serving import NativeHandler
from fng.torch import gpu
from fng.torch._modes import current_modes, in_modes
from fng.torch._tensors import check_routing, check_tensor, dtype_name

# (rows [R, width], local keys [R, K], weights [R, K], variant) -> sums [R, width]
Handler: TypeAlias = Callable[[Tensor, Tensor, Tensor, int], Tensor]

_CPU = torch.device("cpu")
_HALVES = (torch.bfloat16, torch.float16)
NATIVE = {dtype: _native.DType[dtype_name(dtype)] for dtype in (torch.float32, *_HALVES)}
# torch's operators take no objects, so they name an exchange by its handle.
by_handle: WeakValueDictionary[int, "Exchange"] = WeakValueDictionary()
_handles = itertools.count()


class Rows(NamedTuple):
    """Contiguous: [R, width], [R, K] int64 and [R, K] float32."""

    rows: Tensor
    keys: Tensor
    weights: Tensor

    def addresses(self) -> tuple[int, int, int, int]:
        return self.rows.data_ptr(), self.keys.data_ptr(), self.weights.data_ptr(), self.rows.shape[0]


class Receipt(NamedTuple):
    """What a dispatch leaves for its combine and for the gradients of both. The tensors are int64.

    Attributes:
        keys: [T, K], a copy of the tokens' keys.
        origins: [R], each received row's chunk * world_size + source rank, or -1 for a spare row.
        ticket: tells this dispatch from all others, so that ranks cannot mix two up. 0 is unknown.
    """

    keys: Tensor
    origins: Tensor
    ticket: int


class Exchange(BaseExchange):
    """Results are new tensors outside autograd. The heap is host memory, so this class stages a GPU's rows.

    A layer's `Handler` gets the rows on `device`, and their local keys and weights on the CPU.
    A call in step may also have rows of a 16-bit dtype that is not the exchange's, as autocast needs.

    Args:
        max_tokens: the most tokens of a dispatch, which then always returns `static_rows` rows.
            The spare ones are zeros, with the local key -1.

    Attributes:
        device: where the rows are while they travel.
        receipt_device: where a receipt's tensors are.
        gpudirect_ranks: the ranks whose rows travel by RDMA from GPU to GPU.
        is_in_a_graph: whether a CUDA graph has captured a dispatch since the keys last moved.
    """

    # A dispatch names a layer's variant by adding this many times its number.
    VARIANT_STEP = 2**20

    # Non-reentrant checkpointing ends its rerun so.
    _early_ends = (_StopRecomputationError,)

    def __init__(
        self,
        grid: Grid,
        row_format: RowFormat,
        owners: Sequence[int],
        local_keys: Sequence[int],
        max_tokens: int | None = None,
    ) -> None:
        super().__init__(grid, row_format, owners, local_keys)
        self._staged_bytes = self.latest_ticket = 0
        self.max_tokens, self.static_rows = max_tokens, max_tokens and max_tokens * grid.world_size
        self.dtype: torch.dtype = getattr(torch, row_format.dtype)
        self.handle = next(_handles)
        by_handle[self.handle] = self
        self.receipt_device = _CPU
        self.gpudirect_ranks: tuple[int, ...] = ()
        self.is_in_a_graph = False
        self._callers_modes, self._callers_context = current_modes(), contextvars.copy_context()
        # Tensors made from this one ignore torch's default device and dtype.
        self._labels_like = torch.empty(0, dtype=torch.int64, device=_CPU)
        self._move_to(_CPU)

    @property
    def staged_bytes(self) -> int:
        """The bytes that were copied from a GPU to host memory on their way."""
        return self._staged_bytes

    def withhold(self, reason: str | None) -> None:
        """From any thread: this rank's sums would be wrong, until it is called with None.

        It is for rounds that no longer ask the directory, being queued on a GPU or replayed. Those send NaN, and the
        next call raises with `reason`.
        """

    def _move_to(self, device: torch.device) -> None:
        self.device, self._like = device, torch.empty(0, dtype=self.dtype, device=device)
        self._no_rows, self._rows_on_host = self._new_rows(0, self.dtype), not gpu.is_gpu(device)

    @contextmanager
    def _connecting(self) -> Iterator[None]:
        """For a subclass's own set-up. If it fails on one rank, all raise and close."""
        try:
            self.grid.native.waive_majority(not self.grid.is_first)
            with self.together("connecting the GPUs"):
                yield
            self.grid.native.waive_majority(False)
        except BaseException as error:
            self.grid.leave(error, end_job=self.grid.is_first)
            self._release(error)
            if isinstance(error, StepAborted | RankLost):
                raise SetupError(str(error)) from None
            raise

    def dispatch(self, x: Tensor, keys: Tensor, weights: Tensor, *, layer: int = -1) -> tuple[Rows, Receipt]:
        """Send x [T, width] by its keys [T, K], in step. Returns what arrived, by rank and then by token.

        Args:
            layer: a number from -1 up that must be equal on all ranks.
        """
        with self._in_step():
            source = self._source(x, keys, weights, self._dtype_for(x))
            self._check_dispatch(len(x))
            shipment = self._exchange.dispatch(source.addresses(), NATIVE[x.dtype], layer)
            received = self._receive(shipment, source, self.static_rows)
            origins = source.keys.new_full((len(received.rows),), -1)
            shipment.write_origins(origins.data_ptr())
            self.latest_ticket = shipment.ticket
            if not (x.is_cpu and received.rows.is_cpu):
                received = Rows(*(part.to(x.device) for part in received))
            return received, Receipt(source.keys.clone(), origins, shipment.ticket)

    def combine(self, sums: Tensor, receipt: Receipt) -> Tensor:
        """Send each received row's `sums` back, in step, and add them at the token's owner. Returns [T, width]."""
        with self._in_step():
            staged = self._rows("The experts' result", sums, len(receipt.origins), self._dtype_for(sums))
            out = staged.new_empty(len(receipt.keys), self.row_format.width)
            self._exchange.combine(self._restore(receipt, sums.dtype), staged.data_ptr(), out.data_ptr())
            return out if sums.is_cpu and out.is_cpu else out.to(sums.device)

    def combine_backward(self, d_out: Tensor, receipt: Receipt) -> Tensor:
        """The gradient of combine's sums: each received row gets its token's row of d_out. Spare rows get zeros."""
        with self._in_step():
            staged = self._rows("The gradient", d_out, len(receipt.keys), self._dtype_for(d_out))
            self.directory.check_in_step(self.members)
            d_sums = staged.new_empty(len(receipt.origins), self.row_format.width)
            restored = self._restore(receipt, d_out.dtype)
            d_sums[restored.rows :] = 0
            self._exchange.combine_backward(restored, staged.data_ptr(), d_sums.data_ptr())
            return d_sums.to(d_out.device)

    def dispatch_backward(self, d_rows: Tensor | None, d_weights: Tensor | None, receipt: Receipt) -> list[Tensor]:
        """The gradients of dispatch's x and weights, for those of the received rows and weights that are given."""
        with self._in_step():
            count, dtype = len(receipt.origins), self._dtype_for(d_rows)
            received, out = self._no_rows, self._no_rows._replace(keys=receipt.keys)
            if d_rows is not None:
                received = received._replace(rows=self._rows("The gradient", d_rows, count, dtype))
                out = out._replace(rows=received.rows.new_empty(len(receipt.keys), self.row_format.width))
            if d_weights is not None:
                check_tensor("The weights' gradient", d_weights, (count, self.row_format.keys_per_row))
                received = received._replace(weights=_plain(d_weights, torch.float32))
                out = out._replace(weights=received.weights.new_empty(receipt.keys.shape))
            self._exchange.dispatch_backward(
                self._restore(receipt, dtype),
                d_rows is not None,
                d_weights is not None,
                received.addresses(),
                (*out.addresses()[:3], len(receipt.keys)),
            )
            pairs = (out.rows, d_rows), (out.weights, d_weights)
            return [result.to(given.device) for result, given in pairs if given is not None]

    def average(self, values: Tensor) -> None:
        """Replace `values` with their mean over the members, in step. All ranks get the same bits."""
        with self._in_step():
            check_tensor("values", values, ("N",) * values.ndim)
            dtype = _native.DType[dtype_name(values.dtype)]
            staged = self._to_host(values.detach(), values.dtype)
            self._exchange.add_up(staged.data_ptr(), staged.numel(), dtype, 1 / len(self.members))
            if staged.data_ptr() != values.data_ptr():
                values.detach().copy_(staged)

    def share(self, parts: Sequence[Tensor]) -> None:
        """Fill each other member's part with that rank's own, in step. Parts may differ in size."""
        with self._in_step():
            if len(parts) != len(self.members):
                raise ValueError("Pass one part for each rank.")
            by_rank = dict(zip(self.members, parts, strict=True))
            with self._as_bytes(by_rank) as extents:
                self._exchange.share(extents)

    def swap(self, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor], longest: int) -> None:
        """Fill `receives[rank]` with what that rank sends to this one, in step.

        Args:
            longest: the same on all ranks, and no fewer bytes than any part of any.
        """
        with self._in_step(), self._as_bytes(sends, fill=False) as ours, self._as_bytes(receives) as theirs:
            self._exchange.swap(ours, theirs, longest)

    @contextmanager
    def _as_bytes(self, parts: Mapping[int, Tensor], fill: bool = True) -> Iterator[list[tuple[int, int]]]:
        """Where each rank's part lies on the host. With `fill`, what the block writes there reaches the parts."""
        for part in parts.values():
            check_tensor("A part", part, ("N",) * part.ndim)
        staged = {rank: self._to_host(part.detach(), part.dtype) for rank, part in parts.items()}
        yield self._by_rank({rank: (part.data_ptr(), part.nbytes) for rank, part in staged.items()})
        for rank, part in parts.items() if fill else ():
            if rank != self.grid.rank and staged[rank].data_ptr() != part.data_ptr():
                part.detach().copy_(staged[rank])

    def request(
        self, x: Tensor, keys: Tensor, weights: Tensor, layer: int, variant: int = 0, spare_key: int = -1
    ) -> Tensor:
        """The sums [T, width] of x's rows, from the handlers for `layer` on the ranks that own their keys.

        Args:
            variant: a number of up to 64 bits, which the handlers get.
            spare_key: marks an unused slot, as -1 does.
        """
        engine, self._callers_modes = self._engine, current_modes()
        with engine.call(True):
            if not self._is_ready(x, keys, weights):
                source = self._source(x, keys, weights, self.dtype)
                out = torch.empty_like(source.rows)
                engine.request(source.addresses(), False, out.data_ptr(), layer, variant, spare_key)
                return out.to(x.device)
            out, addresses = torch.empty_like(x), (x.data_ptr(), keys.data_ptr(), weights.data_ptr(), x.shape[0])
            engine.request(addresses, weights.dtype is not torch.float32, out.data_ptr(), layer, variant, spare_key)
            return out

    def _is_ready(self, x: Tensor, keys: Tensor, weights: Tensor) -> bool:
        """Whether the engine can read them as they are. `_source` takes several times as long to find that."""
        return (
            type(x) is type(keys) is type(weights) is Tensor
            and x.layout is keys.layout is weights.layout is torch.strided
            and x.is_cpu
            and keys.is_cpu
            and weights.is_cpu
            and self._rows_on_host
            and x.dtype is self.dtype
            and keys.dtype is torch.int64
            and (weights.dtype is self.dtype or weights.dtype is torch.float32)
            and x.shape[1:] == (self.row_format.width,)
            and keys.shape == weights.shape == (x.shape[0], self.row_format.keys_per_row)
            and x.is_contiguous()
            and keys.is_contiguous()
            and weights.is_contiguous()
        )

    def _prepare(self) -> list[NativeHandler | None]:
        self._callers_modes, self._callers_context = current_modes(), contextvars.copy_context()
        return super()._prepare()

    def _room(self, count: int) -> Rows:
        return self._new_rows(count, self.dtype)

    def _sums(self, handler: Handler, rows: Rows, variant: int) -> tuple[int, Tensor]:
        if not _native.is_deputy():
            return self._sums_here(handler, rows, variant)
        # A sum must not depend on which of the two threads has computed it.
        with in_modes(self._callers_modes):
            return self._callers_context.run(self._sums_here, handler, rows, variant)

    def _sums_here(self, handler: Handler, rows: Rows, variant: int) -> tuple[int, Tensor]:
        # Not torch.no_grad(), whose end an interrupt could cut short.
        had_grad = torch.is_grad_enabled()
        try:
            torch._C._set_grad_enabled(False)
            sums = rounded(handler(*rows, variant), self.dtype)
            sums = self._rows("The experts' result", sums, len(rows.rows), self.dtype)
        finally:
            torch._C._set_grad_enabled(had_grad)
        return sums.data_ptr(), sums

    def _check_dispatch(self, tokens: int) -> None:
        if self.max_tokens is not None and tokens > self.max_tokens:
            raise ValueError(
                f"Rank {self.grid.rank} has {tokens} tokens, but max_tokens is {self.max_tokens}. "
                f"Split the batch, or set max_tokens to at least {tokens} on every rank."
            )
        self._route(())
        self.directory.check_in_step(self.members)

    def _dtype_for(self, rows: Tensor | None) -> torch.dtype:
        dtype = getattr(rows, "dtype", None)
        return dtype if dtype in _HALVES else self.dtype

    def _source(self, x: Tensor, keys: Tensor, weights: Tensor, dtype: torch.dtype) -> Rows:
        check_tensor("x", x, ("T", self.row_format.width), dtype)
        check_routing(keys, weights, (x.shape[0], self.row_format.keys_per_row), x.device)
        return Rows(self._at_home(x, dtype), _plain(keys, torch.int64), _plain(weights, torch.float32))

    def _rows(self, name: str, rows: Tensor, count: int | str, dtype: torch.dtype) -> Tensor:
        check_tensor(name, rows, (count, self.row_format.width), dtype)
        return self._at_home(rows, dtype)

    def _at_home(self, rows: Tensor, dtype: torch.dtype) -> Tensor:
        if not gpu.is_gpu(rows.device) and self._like.is_cpu:
            return rows.contiguous()
        if gpu.is_gpu(rows.device) and gpu.is_capturing(rows.device):
            raise RuntimeError(
                "Cannot capture this exchange in a CUDA graph, since the host plans it. That takes max_tokens, a "
                "fabric with device= and peer access, and all ranks on one host."
            )
        return self._to_host(rows, dtype) if self._like.is_cpu else rows.detach().to(self.device).contiguous()

    def _restore(self, receipt: Receipt, dtype: torch.dtype) -> _native.Shipment:
        keys, origins, ticket = receipt
        check_tensor("The receipt's keys", keys, ("T", self.row_format.keys_per_row), torch.int64, _CPU)
        check_tensor("The receipt's origins", origins, ("R",), torch.int64, _CPU)
        keys, origins = keys.contiguous(), origins.contiguous()
        return self._exchange.restore(
            keys.data_ptr(), len(keys), origins.data_ptr(), len(origins), ticket, NATIVE[dtype]
        )

    def _receive(self, shipment: _native.Shipment, source: Rows, pad_to: int | None = None) -> Rows:
        if pad_to is not None and pad_to < shipment.rows:
            raise FabricError(
                f"{shipment.rows} rows arrived, but at most {pad_to} fit. Use one max_tokens on all ranks."
            )
        target = self._new_rows(shipment.rows if pad_to is None else pad_to, source.rows.dtype)
        self._exchange.receive(shipment, source.addresses(), target.addresses())
        if pad_to is not None:
            for part, spare in zip(target, (0, -1, 0), strict=True):
                part[shipment.rows :] = spare
        return target

    def _new_rows(self, count: int, dtype: torch.dtype) -> Rows:
        new, labels = self._labels_like.new_empty, (count, self.row_format.keys_per_row)
        rows = self._like.new_empty(count, self.row_format.width, dtype=dtype)
        return Rows(rows, new(labels), new(labels, dtype=torch.float32))

    def _to_host(self, rows: Tensor, dtype: torch.dtype) -> Tensor:
        plain = _plain(rows, dtype)
        if not rows.is_cpu:
            self._staged_bytes += plain.nbytes
        return plain


def rounded(sums: Tensor, dtype: torch.dtype) -> Tensor:
    """Rows times the float32 weights come out as float32, and autocast gives its own dtype. Others are not cast."""
    if not isinstance(sums, Tensor) or sums.dtype == dtype:
        return sums
    if sums.dtype == torch.float32 or (sums.dtype in _HALVES and torch.is_autocast_enabled(sums.device.type)):
        return sums.to(dtype)
    return sums


def _plain(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if tensor.dtype != dtype or not tensor.is_cpu:
        tensor = tensor.detach().to("cpu", dtype)
    return tensor.contiguous()
