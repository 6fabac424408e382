"""Writing safetensors files from all ranks at once.

The library writes a whole file from one process's memory. Here every rank works out the same headers, and
writes its own bytes at their offsets.
"""

import json
import math
import os
import struct
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from fluidic_expert_fabric._checkpoints._job import Job
from fluidic_expert_fabric._checkpoints._reading import DTYPES, VERSION, VERSION_KEY, StoredTensor

_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_CHUNK_BYTES = 16 << 20


class Piece(NamedTuple):
    """`data` is a whole tensor, or number `part` of its equal, consecutive parts."""

    name: str
    data: Tensor
    part: int = 0


@dataclass(frozen=True)
class Blank:
    """A tensor that is yet to be written."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def blank_like(tensor: Tensor) -> Blank:
    return Blank(tuple(tensor.shape), tensor.dtype)


def expert_pieces(name: str, by_expert: Tensor, job: Job) -> Iterator[Piece]:
    """This rank's part of a stored tensor that has one entry for each expert first."""
    return (Piece(name, by_expert[bank], expert) for bank, expert in enumerate(job.experts))


def create_files(
    job: Job, folder: Path, files: Mapping[str, Mapping[str, Blank]], metadata: Mapping[str, str]
) -> dict[str, StoredTensor]:
    """Make files with a header and room for their tensors, and return where each tensor goes. Collective."""
    targets, headers, checksum = {}, {}, 0
    for file_name, tensors in files.items():
        # The widest types go first, so that every tensor is aligned.
        names = sorted(tensors, key=lambda name: (-tensors[name].dtype.itemsize, name))
        entries, starts, size = {}, {}, 0
        for name in names:
            blank = tensors[name]
            if blank.dtype not in _DTYPE_NAMES:
                raise TypeError(f"{name} is {blank.dtype}, which safetensors cannot hold. Cast it before saving.")
            starts[name], size = size, size + blank.nbytes
            entries[name] = {
                "dtype": _DTYPE_NAMES[blank.dtype],
                "shape": blank.shape,
                "data_offsets": (starts[name], size),
            }
        described = {"__metadata__": {"format": "pt", VERSION_KEY: str(VERSION), **metadata}, **entries}
        text = json.dumps(described, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        header, path = struct.pack("<Q", len(text)) + text, str(folder / file_name)
        headers[path], checksum = (header, len(header) + size), zlib.crc32(header, checksum)
        for name, start in starts.items():
            targets[name] = StoredTensor(path, len(header) + start, tensors[name].shape, tensors[name].dtype)

    job.agree(checksum, "would save different tensors. Give every rank the same model, adapters and arguments.")
    with job.stage():
        for path, (header, size) in headers.items() if job.leads else ():
            with open(path, "xb") as file:
                file.write(header)
                file.truncate(size)
    return targets


def write_pieces(job: Job, targets: Mapping[str, StoredTensor], pieces: Iterable[Piece]) -> None:
    """Once this returns, all ranks' pieces are on disk. Collective."""
    with job.stage(), ExitStack() as cleanup, torch.no_grad():
        files: dict[str, int] = {}
        for name, data, part in pieces:
            target = targets[name]
            if target.path not in files:
                files[target.path] = os.open(target.path, os.O_WRONLY)
                cleanup.callback(os.close, files[target.path])
            offset = target.offset + part * data.nbytes
            for chunk in _chunks(data.detach()):
                rest = chunk.cpu().contiguous().view(-1).as_strided((chunk.numel(),), (1,)).view(torch.uint8).numpy()
                while rest.size:
                    written = os.pwrite(files[target.path], rest.data, offset)
                    rest, offset = rest[written:], offset + written
        # Some file systems report a full disk only now.
        for file in files.values():
            os.fsync(file)


def _chunks(tensor: Tensor) -> Iterator[Tensor]:
    """Views in row-major order, each small enough to copy from a GPU or out of its strides."""
    if tensor.nbytes <= _CHUNK_BYTES:
        if tensor.numel():
            yield tensor
    elif len(tensor) == 1:
        yield from _chunks(tensor[0])
    else:
        for part in tensor.split(max(1, _CHUNK_BYTES // tensor[0].nbytes)):
            yield from _chunks(part)
