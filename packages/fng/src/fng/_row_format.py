"""The shape of an exchange's rows, and the heap that they need."""

from dataclasses import dataclass

from fng import _native
from fng._checks import check_count

_DEFAULT_HEAP = 32 << 20
_DEFAULT_LEAST_ROWS = 64


@dataclass(frozen=True)
class RowFormat:
    """A row is `width` values of `dtype`, with `keys_per_row` keys and as many weights."""

    width: int
    keys_per_row: int
    dtype: str

    def __post_init__(self) -> None:
        check_count("width", self.width, most=2**24)
        check_count("keys_per_row", self.keys_per_row, most=2**16)
        if self.dtype not in _native.DType.__members__:
            raise TypeError(f"The dtype {self.dtype!r} is not supported. Use float32, bfloat16 or float16.")

    def heap_bytes(self, world_size: int, capacity: int) -> int:
        """The heap in which each region holds `capacity` rows."""
        return _native.exchange_bytes(self.layout(capacity), world_size)

    def default_heap_bytes(self, world_size: int) -> int:
        return max(_DEFAULT_HEAP if world_size > 1 else 0, self.heap_bytes(world_size, _DEFAULT_LEAST_ROWS))

    def capacity(self, world_size: int, heap_bytes: int) -> int:
        """The rows that each region of this heap holds. More go in several chunks."""
        if (least := self.heap_bytes(world_size, 1)) > heap_bytes:
            raise ValueError(f"A heap of {heap_bytes} bytes holds no row. Set heap_bytes to at least {least}.")
        rows = 0
        for bit in reversed(range(24)):
            if self.heap_bytes(world_size, rows | 1 << bit) <= heap_bytes:
                rows |= 1 << bit
        return rows

    def layout(self, capacity: int) -> _native.Layout:
        return _native.Layout(self.width, self.keys_per_row, _native.DType[self.dtype], capacity)
