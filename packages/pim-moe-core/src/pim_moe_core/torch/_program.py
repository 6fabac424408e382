"""A model's step on the CPU, as a list of operations that is prepared once and runs with no Python."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fng import Relay
from fng.torch import dtype_name
from pim_moe_core import _native
from pim_moe_core._paths import chosen_path
from pim_moe_core.torch import _cpu
from pim_moe_core.torch._packed import Packed
from pim_moe_core.torch._ragged import PageShape, Ragged
from pim_moe_core.torch._views import Arena, Product, Rule, View

# A longer batch goes in several passes, which bounds the buffers.
_PASS_TOKENS = 2048
_FLOATS = torch.float32, torch.bfloat16, torch.float16
_place_of = operator.attrgetter("shape", "dtype")


class Program:
    """Each method but `run` adds an operation, or raises ValueError. All arithmetic is in float32.

    An operation reads float32 and writes any dtype, unless it says otherwise. Weights are read where they lie, so a
    new value shows at once. The program keeps that memory alive, and `is_current` says whether they still lie there.

    Attributes:
        page_shapes: one for each `attend`, in order.
    """

    def __init__(self) -> None:
        self._path = chosen_path.get()
        self._native = _native.Program(self._path)
        self._views: dict[tuple[str, int, torch.dtype], View] = {}
        self._token_bytes, self._has_kept = 0, False
        self._result = View(-1, 0, torch.float32, 0)
        self._weights: list[Tensor] = []
        self._memory: list[Tensor] = []
        self._places: tuple[list[Any], ...] = [], [], []
        self.page_shapes: list[PageShape] = []

    def buffer(self, name: str, width: int, dtype: torch.dtype = torch.float32) -> View:
        """A row for each token. The same arguments give the same buffer."""
        if (key := (name, width, dtype)) not in self._views:
            self._views[key] = View(self._token_bytes, width, dtype, width)
            self._token_bytes += -(-width * dtype.itemsize // 64) * 64
        return self._views[key]

    def result(self, width: int, dtype: torch.dtype) -> View:
        """What `run` returns: a row for each of the batch's logit rows. It comes after `keep`."""
        _require(self._has_kept, "The result must come after keep.")
        self._result = View(-1, width, dtype, width)
        return self._result

    def embed(self, table: Tensor | Packed, dtype: torch.dtype, scale: float, out: View) -> None:
        """out = scale * table[ids], where a packed table's rows are first rounded to `dtype`."""
        banks = self._banks(Product(table, None, out), 1, dtype)
        _require(out.shape == (1, table.shape[1]) and not self._has_kept, f"The embeddings do not fit {out}.")
        self._native.embed(dtype_name(dtype), banks, scale, out.arguments())

    def copy(self, x: View, out: View, scale: float = 1, adds: bool = False) -> None:
        """out = scale * x, which may have any dtype. If it `adds` that to out, that must be float32."""
        _require(x.shape == out.shape, f"Cannot copy {x} to {out}.")
        self._native.copy(x.arguments(), scale, adds, _wide(out) if adds else out.arguments())

    def normalize(self, x: View, weight: Tensor, epsilon: float, out: View) -> None:
        """Each head's RMS norm."""
        _require(x.shape == out.shape, f"Cannot normalize {x} into {out}.")
        self._native.normalize(_wide(x), self._numbers(weight, x.width), epsilon, out.arguments())

    def angles(self, frequencies: Tensor, scale: float, out: View) -> None:
        """The cosines of position * frequencies, and then the sines, all times `scale`."""
        _require(out.heads == 1 and not self._has_kept, f"The angles do not fit {out}.")
        self._native.angles(self._numbers(frequencies, out.width // 2), scale, _wide(out))

    def rotate(self, x: View, angles: View, out: View, interleaved: bool = False) -> None:
        """Turn each head's pairs of columns, which lie in its two halves or side by side. They end in halves."""
        fits = x.shape == out.shape and x.width == angles.width <= _native.MOST_ROTATED and x.width % 2 == 0
        _require(fits, f"Cannot rotate heads of {x.width} by {angles.width // 2} angles.")
        self._native.rotate(_wide(x), _wide(angles), interleaved, out.arguments())

    def swiglu(self, gate: View, up: View, out: View) -> None:
        _require(gate.shape == up.shape == out.shape, f"Cannot gate {up} by {gate} into {out}.")
        self._native.swiglu(_wide(gate), _wide(up), out.arguments())

    def multiply(self, x: View, *products: Product, scale: float = 1, adds: bool = False) -> None:
        """All products in one pass over x, whose dtype the plain matrices and biases share. Otherwise like `copy`."""
        banks = [self._banks(product, x.heads, x.dtype) for product in products]
        for (_, outputs, inputs, *_), product in zip(banks, products, strict=True):
            fits = inputs == x.width and product.out.shape == (x.heads, outputs) and product.out.start != x.start
            _require(fits, f"A matrix [{outputs}, {inputs}] cannot take {x} to {product.out}.")
        outs = [_wide(product.out) if adds else product.out.arguments() for product in products]
        self._native.multiply(x.arguments(), banks, scale, adds, outs)

    def attend(
        self,
        queries: View,
        keys: View,
        values: View,
        dtype: torch.dtype,
        out: View,
        *,
        scale: float,
        window: int | None = None,
        sinks: Tensor | None = None,
        latent: bool = False,
    ) -> None:
        """Put the keys and values into a cache of `dtype`. Then each query attends to its sequence up to itself.

        Args:
            window: the most tokens that a query sees.
            sinks: for each head, one more score, whose value is zeros.
            latent: whether a query is multiplied by a token's key and value side by side, and sums the keys.
        """
        widths = (keys.width + values.width, keys.width) if latent else (keys.width, values.width)
        fits = keys.heads == values.heads and queries.heads % keys.heads == 0 and out.heads == queries.heads
        _require(fits and (queries.width, out.width) == widths, f"{queries} cannot attend to {keys} and {values}.")
        _require((window is None or window > 0) and not self._has_kept, f"Cannot attend in a window of {window}.")
        rows, numbers = map(_wide, (queries, keys, values)), self._numbers(sinks, queries.heads)
        settings: Any = *rows, latent, scale, min(window or 0, 2**31 - 1), numbers, out.arguments()
        self._native.attend(len(self.page_shapes), dtype_name(dtype), *settings)
        self.page_shapes.append(PageShape(keys.heads, keys.width, values.width, dtype))

    def keep(self, *buffers: View) -> None:
        """From here on there are only the batch's logit rows, which only these buffers still hold."""
        _require(not self._has_kept, "The logit rows can be kept only once.")
        self._native.keep([_whole(each) for each in buffers])
        self._has_kept = True

    def choose(self, logits: View, rule: Rule) -> tuple[View, View]:
        """Each token's experts and their weights. It spoils the logits."""
        experts, (top_k, sigmoid, normalizes, scale, bias, groups, kept) = logits.width, rule
        size = experts // groups if 1 <= kept <= groups <= _native.MOST_GROUPS and experts % groups == 0 else 0
        fits = (
            1 <= top_k <= kept * size
            and (kept == groups or size > 1)
            and (sigmoid or (bias is None and kept == groups))
        )
        _require(fits, f"Cannot choose {top_k} of {experts} experts from {kept} of {groups} groups.")
        ids, weights = self.buffer("expert ids", top_k, torch.int64), self.buffer("expert weights", top_k)
        settings = sigmoid, normalizes, self._numbers(bias, experts), groups, kept, scale
        self._native.choose(_wide(logits), *settings, ids.arguments(), weights.arguments())
        return ids, weights

    def exchange(self, layer: int, x: View, ids: View, weights: View, out: View) -> None:
        """Have the relay fill `out` with the sums of a layer's experts. x and out must have its dtype and its width."""
        self._native.exchange(layer, *map(_whole, (x, ids, weights, out)))

    def is_current(self) -> bool:
        weights, (addresses, strides, places) = self._weights, self._places
        return (
            list(map(Tensor.data_ptr, weights)) == addresses
            and list(map(Tensor.stride, weights)) == strides
            and list(map(_place_of, weights)) == places
            and chosen_path.get() == self._path
        )

    def arena(self, tokens: int) -> Arena:
        return Arena(tokens, self._token_bytes)

    def run(self, batch: Ragged, pools: Sequence[Tensor], relay: Relay | None, arena: Arena | None = None) -> Tensor:
        """Call it only while the program is current.

        Args:
            pools: the pages of each `attend`.
            relay: without one, `exchange` does nothing.
            arena: to fill buffers before, or to read them after.
        """
        sizes, pages = batch.sizes(), len(pools[0]) if pools else 2**31
        shapes = [((pages, *each.page), each.dtype) for each in self.page_shapes]
        if list(map(_place_of, pools)) != shapes or not all(each.is_cpu and each.is_contiguous() for each in pools):
            raise ValueError("These are not the program's pages. Make contiguous ones on the CPU, by its page_shapes.")
        arena = arena or self.arena(min(sizes[0], _PASS_TOKENS))
        result = torch.empty(sizes[3], self._result.width, dtype=self._result.dtype, device="cpu")
        arrays = [each.cpu().contiguous() for each in batch]
        ragged = *sizes, list(map(Tensor.data_ptr, arrays))
        site = list(map(Tensor.data_ptr, pools)), pages, arena.memory.data_ptr(), max(arena.tokens, 1)
        written = result.data_ptr(), self._result.width * result.itemsize
        function, context = (relay.function, relay.context) if relay else (0, 0)
        if not self._native.run(ragged, (*site, *written), function, context, torch.get_num_threads()):
            assert relay is not None
            relay.raise_error()
        return result

    def _address(self, weight: Tensor) -> int:
        is_plain = type(weight) in (Tensor, nn.Parameter) and weight.layout == torch.strided
        _require(is_plain and weight.is_cpu, f"A weight is a {type(weight).__name__} on {weight.device}.")
        _require(weight.is_contiguous(), f"A weight {list(weight.shape)} has the strides {list(weight.stride())}.")
        self._weights.append(weight)
        self._memory.append(weight.detach())
        for known, place in zip(self._places, (weight.data_ptr(), weight.stride(), _place_of(weight)), strict=True):
            known.append(place)
        return weight.data_ptr()

    def _numbers(self, weight: Tensor | None, count: int) -> tuple[int, str]:
        if weight is None:
            return 0, "float32"
        fits = weight.shape == (count,) and weight.dtype in _FLOATS
        _require(fits, f"A weight is {list(weight.shape)} in {weight.dtype}, where {count} numbers are needed.")
        return self._address(weight), dtype_name(weight.dtype)

    def _banks(self, product: Product, heads: int, dtype: torch.dtype) -> Any:
        matrix, bias, _, rows, transposed = product
        _require(len(matrix.shape) == 2 and matrix.shape[0] % heads == 0, f"A matrix is {list(matrix.shape)}.")
        share, depth = matrix.shape[0] // heads, matrix.shape[1]
        first, end, _ = rows.indices(share)
        if isinstance(matrix, Packed):
            _require(not matrix.transposed and len(matrix.parts) == 1, f"{matrix} is transposed or joined.")
            memory, packing = matrix.data, _cpu.packing_of(matrix)
        else:
            _require(matrix.dtype == dtype, f"A matrix is in {matrix.dtype}, and its input in {dtype}.")
            memory, packing = matrix, ([], False)
        start, row_bytes = self._address(memory), memory.shape[1] * memory.itemsize
        addresses = [start + (head * share + first) * row_bytes for head in range(heads)]
        outputs, inputs = (depth, end - first) if transposed else (end - first, depth)
        _require(bias is None or bias.dtype == dtype, f"A bias is not in its input's dtype, {dtype}.")
        return (
            addresses,
            outputs,
            inputs,
            transposed,
            dtype_name(dtype),
            self._numbers(bias, heads * outputs)[0],
            packing,
        )


def _require(condition: bool, reason: str) -> None:
    if not condition:
        raise ValueError(reason)


def _wide(view: View) -> tuple[int, int, int, int, int, int, str]:
    _require(view.dtype == torch.float32, f"This operation needs float32, and not {view.dtype}.")
    return view.arguments()


def _whole(view: View) -> tuple[int, int, int, int, int, int, str]:
    _require(view.heads * view.width == view.row and view.start >= 0, "This operation needs a whole buffer.")
    return view.arguments()
