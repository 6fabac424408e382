"""A parameter that is still on disk, as one or several of a GGUF file's tensors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from types import EllipsisType
from typing import Self, TypeAlias

import torch
from torch import Tensor

from fluidic_expert_fabric._checkpoints._gguf._header import Record
from fluidic_expert_fabric._checkpoints._reading import StoredTensor
from fluidic_expert_fabric._core import CheckpointError
from fluidic_expert_fabric._experts import PackedWeight
from pim_moe_core.torch import FORMATS, Packed

Values: TypeAlias = Tensor | Packed

PLAIN = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


@dataclass(frozen=True)
class Part:
    """One of the file's tensors, or rows of it.

    Attributes:
        pieces: its values if the format is plain, and else its bytes. There are several only for an old file's experts,
            and each is then a stack of one.
    """

    name: str
    pieces: tuple[StoredTensor, ...]
    format: str
    inputs: int

    @classmethod
    def of(cls, record: Record) -> Self:
        format = record.format
        if format is None or (format not in PLAIN and format not in FORMATS):
            found = format.upper() if format else f"{record.type_id}, of a fork or a newer llama.cpp"
            raise CheckpointError(
                f"{record.name} in {record.path} has the type {found}, which Fluidic does not read. Use a file with "
                "other types, such as Q4_K_M or Q8_0."
            )
        shape = record.shape if format in PLAIN else (*record.shape[:-1], record.row_bytes)
        stored = StoredTensor(record.path, record.offset, shape, PLAIN.get(format, torch.uint8), name=record.name)
        return cls(record.name, (stored,), format, record.shape[-1])

    @classmethod
    def stacked(cls, parts: Sequence[Self]) -> Self:
        for part in parts:
            if (part.format, part.shape) != (parts[0].format, parts[0].shape):
                raise CheckpointError(
                    f"{part.name} differs from {parts[0].name} in its type or shape. The file has the old layout, with "
                    "a tensor for each expert. Convert the model again with llama.cpp."
                )
        pieces = tuple(replace(piece, shape=(1, *piece.shape)) for part in parts for piece in part.pieces)
        return replace(parts[0], pieces=pieces)

    @property
    def shape(self) -> tuple[int, ...]:
        first = self.pieces[0].shape
        return (*(sum(piece.shape[0] for piece in self.pieces), *first[1:])[:-1], self.inputs)

    def take(self, rows: Sequence[int]) -> Self:
        if len(self.pieces) > 1 and rows:
            return replace(self, pieces=tuple(self.pieces[row] for row in rows))
        return replace(self, pieces=(self.pieces[0].take(rows),))

    def between(self, start: int, end: int) -> Self:
        """Those rows of a matrix, or values of a vector, that `of` has made."""
        (piece,) = self.pieces
        rest = piece.shape[1:]
        offset = piece.offset + start * torch.Size(rest).numel() * piece.dtype.itemsize
        piece = replace(piece, offset=offset, shape=(end - start, *rest))
        return replace(self, pieces=(piece,), inputs=self.inputs if rest else end - start)

    def values(self, read: Callable[[StoredTensor], Tensor]) -> Values:
        data = read(self.pieces[0]) if len(self.pieces) == 1 else torch.cat([read(piece) for piece in self.pieces])
        return data if self.format in PLAIN else Packed(data, self.format, self.inputs)


def _unchanged(values: Values) -> Values:
    return values


@dataclass(frozen=True)
class GgufTensor:
    """`tensor[...]` reads it, in the model's layout. What the file has quantized comes as a `PackedWeight`.

    Attributes:
        arrange: makes the parameter from the values of the parts. For a stack it must work on any number of experts.
    """

    parts: tuple[Part, ...]
    shape: tuple[int, ...]
    arrange: Callable[..., Values] = _unchanged

    @property
    def paths(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(piece.path for part in self.parts for piece in part.pieces))

    def take(self, rows: Sequence[int]) -> Self:
        """Those experts of a stack. It reads only their bytes."""
        return replace(self, parts=tuple(part.take(rows) for part in self.parts), shape=(len(rows), *self.shape[1:]))

    def first_bytes(self, count: int) -> bytes:
        return self.parts[0].pieces[0].first_bytes(count)

    def blank(self) -> Tensor:
        """The same kind of tensor on the meta device."""
        return self._made(StoredTensor.blank)

    def __getitem__(self, everything: EllipsisType) -> Tensor:
        return self._made(StoredTensor.read)

    def _made(self, read: Callable[[StoredTensor], Tensor]) -> Tensor:
        values = self.arrange(*(part.values(read) for part in self.parts))
        return PackedWeight(values, torch.float32) if isinstance(values, Packed) else values.contiguous()
