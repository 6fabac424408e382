"""The keys and the list of tensors at the start of a GGUF file.

The `gguf` package gives only the constants, since its reader makes arrays for every token, which takes 8.5 s and 490 MB
for Qwen's vocabulary.
"""

import math
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from io import BufferedReader
from typing import Any, NamedTuple, TypeVar

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType

from fluidic_expert_fabric._checkpoints._reading import damaged
from fluidic_expert_fabric._core import CheckpointError

Value = TypeVar("Value")

_CODES = {
    GGUFValueType[name].value: code
    for name, code in {
        "UINT8": "B", "INT8": "b", "UINT16": "H", "INT16": "h", "UINT32": "I", "INT32": "i", "UINT64": "Q",
        "INT64": "q", "FLOAT32": "f", "FLOAT64": "d", "BOOL": "?",
    }.items()
}  # fmt: skip
# Far above any real file's. In a file of 50 GB, its size alone would let a damaged count run for minutes.
_MOST_ENTRIES, _MOST_ITEMS, _LONGEST_NAME, _LONGEST_TEXT = 1 << 18, 1 << 22, 1 << 12, 1 << 26


class Record(NamedTuple):
    """A tensor in a file.

    Attributes:
        shape: in torch's order, which is the reverse of the file's.
        offset: from the start of the file.
    """

    name: str
    path: str
    shape: tuple[int, ...]
    type_id: int
    offset: int

    @property
    def format(self) -> str | None:
        """The type's name in lower case, if llama.cpp has it."""
        return GGMLQuantizationType(self.type_id).name.lower() if self.type_id in GGML_QUANT_SIZES else None

    @property
    def row_bytes(self) -> int:
        weights, size = GGML_QUANT_SIZES[GGMLQuantizationType(self.type_id)]
        if self.shape[-1] % weights:
            raise CheckpointError(
                f"{self.name} in {self.path} has rows of {self.shape[-1]} weights, which {str(self.format).upper()}'s "
                f"blocks of {weights} do not divide. Quantize the model again with llama.cpp, which picks a type that "
                "fits."
            )
        return self.shape[-1] // weights * size


class _Array(NamedTuple):
    """Where a list lies. The vocabulary's are large, so each is read when it is asked for."""

    offset: int


@dataclass(frozen=True)
class Header:
    path: str
    values: dict[str, Any]
    records: dict[str, Record]

    def get(self, key: str, kind: type[Value]) -> Value | None:
        found = self.values.get(key)
        if kind is float and type(found) is int:
            found = float(found)
        if found is not None and type(found) is not kind:
            raise self._mistyped(key, f"one {kind.__name__}")
        return found

    def need(self, key: str, kind: type[Value]) -> Value:
        if (found := self.get(key, kind)) is None:
            raise CheckpointError(f"{self.path} lacks the key {key}. Convert the model again with llama.cpp.")
        return found

    def list_of(self, key: str, kind: type[Value]) -> list[Value]:
        """It is empty if the file lacks the key."""
        if (found := self.values.get(key)) is None:
            return []
        if isinstance(found, _Array):
            with _opened(self.path) as cursor:
                cursor.file.seek(found.offset)
                items = cursor.array(keep=True)
            if not items or type(items[0]) is kind:
                return items
        raise self._mistyped(key, f"a list of {kind.__name__}")

    def _mistyped(self, key: str, needed: str) -> CheckpointError:
        return CheckpointError(f"{key} in {self.path} is not {needed}. Convert the model again with llama.cpp.")


class _Cursor:
    def __init__(self, path: str, file: BufferedReader) -> None:
        self.path, self.file, self.size = path, file, os.fstat(file.fileno()).st_size

    def read(self, count: int) -> bytes:
        if len(data := self.file.read(count)) < count:
            raise damaged(self.path, "it ends within its header")
        return data

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.read(struct.calcsize(code)))[0]

    def count(self, what: str, most: int, code: str = "Q") -> int:
        if (count := int(self.number(code))) > min(most, self.size):
            raise damaged(self.path, f"its header gives {count} as the {what}")
        return count

    def text(self, longest: int = _LONGEST_TEXT) -> str:
        return self.read(self.count("length of a text", longest)).decode(errors="replace")

    def value(self) -> Any:
        kind = self.number("I")
        if kind == GGUFValueType.ARRAY:
            found = _Array(self.file.tell())
            self.array(keep=False)
            return found
        if kind == GGUFValueType.STRING:
            return self.text()
        number = self.number(self._code_of(kind))
        # The shortest decimal that rounds to it is what the original config said: 0.22, not 0.2199999988.
        return float(str(np.float32(number))) if kind == GGUFValueType.FLOAT32 else number

    def array(self, keep: bool) -> list[Any]:
        kind, count = self.number("I"), self.count("length of a list", _MOST_ITEMS)
        if kind != GGUFValueType.STRING:
            items = np.frombuffer(self.read(count * struct.calcsize(code := self._code_of(kind))), f"<{code}")
            return list(items.tolist()) if keep else []
        if keep:
            return [self.text() for _ in range(count)]
        for _ in range(count):
            self.file.seek(self.count("length of a text", _LONGEST_TEXT), os.SEEK_CUR)
        return []

    def _code_of(self, kind: int) -> str:
        if kind not in _CODES:
            raise damaged(self.path, f"its header has a value of the unknown kind {kind}")
        return _CODES[kind]


@contextmanager
def _opened(path: str) -> Iterator[_Cursor]:
    try:
        with open(path, "rb") as file:
            yield _Cursor(path, file)
    except CheckpointError:
        raise
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror}. Check the path, or copy it again.") from None


def read_header(path: str) -> Header:
    values: dict[str, Any] = {}
    records: dict[str, Record] = {}
    with _opened(path) as cursor:
        _check_start(cursor)
        tensors, keys = cursor.count("number of tensors", _MOST_ENTRIES), cursor.count("number of keys", _MOST_ENTRIES)
        for _ in range(keys):
            key = _new_name(cursor, values)
            values[key] = cursor.value()
        for _ in range(tensors):
            name = _new_name(cursor, records)
            sizes = [cursor.number("Q") for _ in range(cursor.count("number of a tensor's dimensions", 4, "I"))]
            if not (sizes and all(sizes)):
                raise damaged(path, f"{name} has the shape {sizes[::-1]}")
            records[name] = Record(name, path, tuple(sizes[::-1]), cursor.number("I"), cursor.number("Q"))
        end, size = cursor.file.tell(), cursor.size
    alignment = values.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
        raise damaged(path, f"its alignment is {alignment!r}, and not a power of two")
    start = end + -end % alignment
    records = {name: record._replace(offset=start + record.offset) for name, record in records.items()}
    _check_extents(list(records.values()), start, size, alignment)
    return Header(path, values, records)


def _check_start(cursor: _Cursor) -> None:
    path = cursor.path
    if cursor.file.peek(32).startswith(b"version https://git-lfs"):
        raise CheckpointError(f"{path} is a git-lfs pointer, and not the file itself. Fetch that with `git lfs pull`.")
    if (magic := cursor.read(4)) != b"GGUF":
        raise CheckpointError(
            f"{path} is not a GGUF file: it starts with {magic!r}. Download it again, or convert the model with "
            "llama.cpp's convert_hf_to_gguf.py."
        )
    if (version := cursor.number("I")) in (2 << 24, 3 << 24):
        raise CheckpointError(
            f"{path} is big-endian. Use a little-endian file, or convert it with gguf-convert-endian."
        )
    if version not in (2, 3):
        raise CheckpointError(
            f"{path} has GGUF version {version}, and Fluidic reads 2 and 3. Convert the model again with llama.cpp."
        )


def _new_name(cursor: _Cursor, known: dict[str, Any]) -> str:
    if not (name := cursor.text(_LONGEST_NAME)) or name in known:
        raise damaged(cursor.path, f"its header has {name} twice" if name else "its header has an empty name")
    return name


def _check_extents(records: list[Record], end: int, size: int, alignment: int) -> None:
    """The format has no checksums, so only this shows a damaged shape, type or offset."""
    last = None
    for record in sorted(records, key=lambda each: each.offset):
        if record.offset < end or record.offset % alignment:
            raise damaged(record.path, f"{record.name} overlaps {last or 'the header'}, or is not aligned")
        end, last = (
            record.offset + (math.prod(record.shape[:-1]) * record.row_bytes if record.format else 0),
            record.name,
        )
        if end > size:
            raise damaged(record.path, f"{record.name} ends at byte {end:,}, but the file has {size:,}")
