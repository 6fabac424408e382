"""An exchange between the GPUs of one host that never waits for them."""

from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor

from fng import _native
from fng._exchange import Counters
from fng._grid import Grid
from fng._row_format import RowFormat
from fng.cuda import synchronize
from fng.torch import gpu
from fng.torch._exchange import NATIVE, Exchange, Receipt, Rows
from fng.torch._rounds import Rounds
from fng.torch._tensors import check_routing, check_tensor

_NO_ROWS = 0, 0, 0, 0


class StaticGpuExchange(Exchange):
    """Kernels route, write, signal and wait, so its calls in step can be captured in a graph. Making it is collective.

    The hosts still make each exchange, with no rows, before they queue it. That finds a rank that is out of step, has
    raised or is lost. What fails later gives NaN, and raises in the next call.

    Token t of rank s arrives as row s * max_tokens + t, and a receipt's tensors are on the GPU.
    """

    _rounds: Rounds | None = None

    def __init__(
        self,
        grid: Grid,
        row_format: RowFormat,
        owners: Sequence[int],
        local_keys: Sequence[int],
        max_tokens: int,
        *,
        device: torch.device,
    ) -> None:
        super().__init__(grid, row_format, owners, local_keys, max_tokens)
        self.device = self.receipt_device = device
        self._count = max_tokens * grid.world_size
        self._tables = self.members, self.owners, self.local_keys
        with self._connecting():
            self._rounds = Rounds(self, device, max_tokens)
            self._rounds.set_tables(*self._tables)

    def dispatch(self, x: Tensor, keys: Tensor, weights: Tensor, *, layer: int = -1) -> tuple[Rows, Receipt]:
        with self._in_step():
            rows, top_k = self._on_gpu("x", x, "T"), self.row_format.keys_per_row
            check_routing(keys, weights, (len(x), top_k), x.device)
            self.is_in_a_graph = self.is_in_a_graph or gpu.is_capturing(self.device)
            self._check_dispatch(len(x))
            keys = torch.empty(keys.shape, dtype=torch.int64, device=self.device).copy_(keys)
            weights = weights.detach().to(self.device, torch.float32).contiguous()
            received = Rows(*(like.new_empty(self._count, like.shape[1]) for like in (rows, keys, weights)))
            origins = keys.new_empty(self._count)
            rounds = self._ready()
            self.latest_ticket = self._exchange.dispatch(_NO_ROWS, NATIVE[x.dtype], layer).ticket
            with self.or_leave():
                rounds.run("send_tokens", self._count, x.dtype, rows, keys, weights, len(x))
                rounds.meet()
                rounds.run("take_tokens", self._count, x.dtype, *received, origins)
            return Rows(*(part.to(x.device) for part in received)), Receipt(keys, origins, self.latest_ticket)

    def combine(self, sums: Tensor, receipt: Receipt) -> Tensor:
        with self._in_step():
            rows = self._on_gpu("The experts' result", sums, self._count)
            out = rows.new_empty(len(receipt.keys), rows.shape[1])
            self._exchange.combine(self._without_rows(receipt, rows.dtype), 0, 0)
            self._send_back(rows.dtype, rows, None, receipt, out, None)
            return out.to(sums.device)

    def combine_backward(self, d_out: Tensor, receipt: Receipt) -> Tensor:
        with self._in_step():
            rows = self._on_gpu("The gradient", d_out, len(receipt.keys))
            d_sums = rows.new_empty(self._count, rows.shape[1])
            self._exchange.combine_backward(self._without_rows(receipt, rows.dtype), 0, 0)
            assert self._rounds is not None
            with self.or_leave():
                self._rounds.run("send_tokens", self._count, rows.dtype, rows, receipt.keys, None, len(rows))
                self._rounds.meet()
                self._rounds.run("take_tokens", self._count, rows.dtype, d_sums, None, None, None)
            return d_sums.to(d_out.device)

    def dispatch_backward(self, d_rows: Tensor | None, d_weights: Tensor | None, receipt: Receipt) -> list[Tensor]:
        with self._in_step():
            rows, weights, dtype = d_rows, d_weights, self._dtype_for(d_rows)
            if rows is not None:
                rows = self._on_gpu("The gradient", rows, self._count)
            if weights is not None:
                check_tensor("The weights' gradient", weights, (self._count, self.row_format.keys_per_row))
                weights = weights.to(self.device, torch.float32).contiguous()
            outs = [
                None if each is None else each.new_empty(len(receipt.keys), each.shape[1]) for each in (rows, weights)
            ]
            empty = self._without_rows(receipt, dtype)
            self._exchange.dispatch_backward(empty, rows is not None, weights is not None, _NO_ROWS, _NO_ROWS)
            self._send_back(dtype, rows, weights, receipt, *outs)
            pairs = zip(outs, (d_rows, d_weights), strict=True)
            return [out.to(given.device) for out, given in pairs if out is not None and given is not None]

    def relocate(self, owners: Sequence[int], local_keys: Sequence[int]) -> None:
        super().relocate(owners, local_keys)
        self.is_in_a_graph = False
        self._ready()  # now, since the next call may be captured

    def withhold(self, reason: str | None) -> None:
        if (rounds := self._rounds) is not None:
            rounds.withhold(reason)

    def counters(self) -> Counters:
        counters = super().counters()
        if self._rounds is None or self._open is None:
            return counters
        ours = self._rounds.counters()
        return Counters(
            ours.sent_per_key, ours.received_per_key, ours.sent_per_rank, ours.bytes_sent + counters.bytes_sent
        )

    def _on_gpu(self, name: str, rows: Tensor, count: int | str) -> Tensor:
        check_tensor(name, rows, (count, self.row_format.width), self._dtype_for(rows))
        return rows.detach().to(self.device).contiguous()

    def _ready(self) -> Rounds:
        assert self._rounds is not None
        self._rounds.check()
        if (tables := (self.members, self.owners, self.local_keys)) != self._tables:
            if gpu.is_capturing(self.device):
                raise RuntimeError("Cannot capture the first call after a loss. Make one outside the graph first.")
            self._rounds.set_tables(*tables)
            self._tables = tables
        self._rounds.follow_stream()
        return self._rounds

    def _without_rows(self, receipt: Receipt, dtype: torch.dtype) -> _native.Shipment:
        """The shipment for the hosts' own exchange."""
        keys, origins, ticket = receipt
        check_tensor("The receipt's keys", keys, ("T", self.row_format.keys_per_row), torch.int64, self.device)
        check_tensor("The receipt's origins", origins, (self._count,), torch.int64, self.device)
        if len(keys) * self.grid.world_size > self._count or not (keys.is_contiguous() and origins.is_contiguous()):
            raise ValueError("This receipt is not one that dispatch returned. Pass its keys and origins unchanged.")
        self._ready()
        return self._exchange.restore(0, 0, 0, 0, ticket, NATIVE[dtype])

    def _send_back(
        self, dtype: torch.dtype, rows: Tensor | None, weights: Tensor | None, receipt: Receipt, *outs: Tensor | None
    ) -> None:
        assert self._rounds is not None
        with self.or_leave():
            self._rounds.run("send_sums", self._count, dtype, rows, weights, receipt.origins)
            self._rounds.meet()
            self._rounds.run("take_sums", len(receipt.keys), dtype, *outs, receipt.keys)

    def _await_device(self) -> None:
        if self._rounds is not None and not gpu.is_capturing(self.device):
            synchronize(gpu.index_of(self.device))
            self._rounds.check()

    def _release(self, error: BaseException | None) -> None:
        rounds = self._rounds
        if rounds is not None and error is not None:
            self.grid.leave(error)
            rounds.stop_waiting()
        try:
            with suppress(RuntimeError):  # the GPU may be what has failed
                self._last_counters = self.counters()
        finally:
            self._rounds, self._open = None, None
            super()._release(error)
        if rounds is not None:
            rounds.close()
