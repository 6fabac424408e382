"""Reading parts of safetensors files.

The library's own readers do not fit: a memory map doubles the peak memory, and its pread back end reads a
whole tensor to return a slice. So it only validates the file, and the bytes are read here.
"""

import json
import math
import os
import struct
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from io import BufferedReader
from types import EllipsisType
from typing import Any, Protocol, Self

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor

from fluidic_expert_fabric._core import CheckpointError

# In the metadata of every file that we write. Raise it only for a change that older releases would misread.
VERSION_KEY, VERSION = "fluidic_format", 1
# JSON with a text for each tensor: 16 hex digits for each of its equal parts, which ranks read apart.
CHECKSUMS_KEY = "fluidic_checksums"

DTYPES = {
    "F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "I64": torch.int64,
    "I32": torch.int32, "I16": torch.int16, "I8": torch.int8, "U8": torch.uint8, "BOOL": torch.bool,
    "C64": torch.complex64, "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
}  # fmt: skip


class Lazy(Protocol):
    """A weight that is still on disk, in one tensor or in several."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def paths(self) -> tuple[str, ...]: ...

    def take(self, rows: Sequence[int]) -> Self:
        """Those entries of the first dimension."""

    def first_bytes(self, count: int) -> bytes: ...

    def blank(self) -> Tensor:
        """What a read would give, on the meta device."""

    def __getitem__(self, everything: EllipsisType) -> Tensor: ...


@dataclass(frozen=True)
class StoredTensor:
    """A tensor on disk. `stored[...]` reads it, which is how transformers loads lazy weights.

    With `rows`, it is only those entries of the first dimension of the tensor at `offset`.

    Attributes:
        checksums: one for each `part_bytes` of the whole tensor, if its file has any.
        opened: a descriptor of the file, which then need no longer be at `path`.
    """

    path: str
    offset: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    rows: Sequence[int] | None = None
    name: str = ""
    checksums: Sequence[int] = ()
    part_bytes: int = 0
    opened: int | None = None

    @property
    def paths(self) -> tuple[str, ...]:
        return (self.path,)

    def take(self, rows: Sequence[int]) -> Self:
        chosen = rows if self.rows is None else [self.rows[row] for row in rows]
        return replace(self, shape=(len(rows), *self.shape[1:]), rows=chosen)

    def first_bytes(self, count: int) -> bytes:
        with self._open() as file:
            return os.pread(file.fileno(), min(count, math.prod(self.shape) * self.dtype.itemsize), self.offset)

    def blank(self) -> Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device="meta")

    def __getitem__(self, everything: EllipsisType) -> Tensor:
        return self.read()

    def read(self, into: Tensor | None = None) -> Tensor:
        """Into that tensor's memory if it has the stored layout, and else into new memory."""
        if (
            into is not None
            and (into.shape, into.dtype) == (self.shape, self.dtype)
            and into.is_cpu
            and into.is_contiguous()
        ):
            tensor = into
        else:
            tensor = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        if tensor.numel():
            rows = self.rows or [0]
            with self._open() as file:
                for row, part in zip(rows, tensor.view(len(rows), -1).view(torch.uint8).numpy(), strict=True):
                    file.seek(self.offset + row * part.size)
                    if file.readinto(part.data) != part.size:
                        raise damaged(self.path, "it shrank while it was being read")
                    self._check(row * part.size, part.data)
        return tensor

    def bands(self, rows: int) -> Iterator[Tensor]:
        """A whole matrix, that many rows at a time. Its checksum is compared after the last."""
        if len(self.checksums) > 1 or self.shape[0] <= rows:
            yield self.read()
            return
        digest, row_bytes = xxhash.xxh3_64(), math.prod(self.shape[1:]) * self.dtype.itemsize
        for first in range(0, self.shape[0], rows):
            shape = min(rows, self.shape[0] - first), *self.shape[1:]
            band = replace(self, offset=self.offset + first * row_bytes, shape=shape, part_bytes=0).read()
            digest.update(band.view(torch.uint8).numpy().data)
            yield band
        if self.checksums and digest.intdigest() != self.checksums[0]:
            raise _changed(self.path, self.name)

    def _open(self) -> BufferedReader:
        return open(self.path if self.opened is None else self.opened, "rb", closefd=self.opened is None)

    def _check(self, start: int, data: memoryview) -> None:
        size = self.part_bytes
        for number in range(-(-start // size), (start + len(data)) // size) if size else ():
            if xxhash.xxh3_64_intdigest(data[number * size - start :][:size]) != self.checksums[number]:
                raise _changed(self.path, self.name)


def open_file(path: str) -> tuple[dict[str, StoredTensor], dict[str, str]]:
    """The tensors and the metadata."""
    try:
        with open(path, "rb") as file, safe_open(path, "pt", backend="pread"):
            (length,) = struct.unpack("<Q", file.read(8))
            header = json.loads(file.read(length))
    except FileNotFoundError:
        raise CheckpointError(f"The checkpoint lacks the file {path}. Download or copy it again.") from None
    except SafetensorError as error:
        raise damaged(path, str(error)) from None
    metadata = header.pop("__metadata__", None) or {}
    if (version := metadata.get(VERSION_KEY, "1")) not in map(str, range(1, VERSION + 1)):
        raise CheckpointError(
            f"{path} has format version {version}, and this release reads up to {VERSION}. "
            "Install a newer Fluidic from its repository."
        )
    if unknown := {entry["dtype"] for entry in header.values()} - DTYPES.keys():
        raise CheckpointError(
            f"{path} holds {min(unknown)} tensors, which Fluidic does not read. Use unquantized weights."
        )
    checksums, tensors = _checksums_in(path, metadata), {}
    for name, entry in header.items():
        (start, end), parts = entry["data_offsets"], checksums.get(name, ())
        shape, dtype, part_bytes = tuple(entry["shape"]), DTYPES[entry["dtype"]], parts and (end - start) // len(parts)
        tensors[name] = StoredTensor(path, 8 + length + start, shape, dtype, None, name, parts, part_bytes or 0)
    return tensors, metadata


def _checksums_in(path: str, metadata: dict[str, str]) -> dict[str, tuple[int, ...]]:
    try:
        texts = json.loads(metadata.get(CHECKSUMS_KEY, "{}"))
        found = {name: struct.unpack(f">{len(text) // 16}Q", bytes.fromhex(text)) for name, text in texts.items()}
    except (AttributeError, TypeError, ValueError, struct.error) as error:
        raise damaged(path, f"its {CHECKSUMS_KEY} is unreadable: {error}") from None
    for key, text in metadata.items():
        if found.get(name := f"__metadata__/{key}", ()) not in ((), (xxhash.xxh3_64_intdigest(text.encode()),)):
            raise _changed(path, name)
    return found


def _changed(path: str, name: str) -> CheckpointError:
    return CheckpointError(
        f"{path} is damaged: {name} does not match the checksum with which it was saved. Download or copy the file "
        f"again. If you have changed it on purpose, save it without the key {CHECKSUMS_KEY} in its metadata."
    )


def checksum_of(tensors: Mapping[str, Lazy]) -> int:
    """Of a sample, which tells two checkpoints of one shape apart."""
    keys = sorted(tensors)
    return zlib.crc32(b"".join(tensors[key].first_bytes(256) for key in keys[:: len(keys) // 64 + 1]))


def read_json(path: str | os.PathLike[str]) -> dict[str, Any]:
    """As strictly as transformers and PEFT, which do not say what is wrong."""
    try:
        with open(path, encoding="utf-8") as file:
            found = json.load(file)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(
            f"{path} is not a valid JSON file: {error}. Correct it, and save it as UTF-8 without a byte-order mark."
        ) from None
    if not isinstance(found, dict):
        raise CheckpointError(f"{path} holds a JSON {type(found).__name__}, and not keys with values. Copy it again.")
    return found


def files_in_index(path: str | os.PathLike[str]) -> set[str]:
    names = read_json(path).get("weight_map")
    if not (names and isinstance(names, dict) and all(isinstance(name, str) for name in names.values())):
        raise damaged(str(path), "its weight_map does not name a file for each tensor")
    return set(names.values())


def damaged(path: str, reason: str) -> CheckpointError:
    return CheckpointError(f"{path} is truncated or damaged ({reason}). Download or copy it again.")
