"""Checksums of tensors' bytes, wherever they lie and whatever their strides."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
import xxhash
from torch import Tensor

from fluidic_expert_fabric._experts._packed import memory_of

_CHUNK_BYTES = 16 << 20


def checksum(tensors: Iterable[Tensor], seed: int = 0) -> int:
    digest = xxhash.xxh3_64(seed=seed)
    for tensor in tensors:
        for chunk in byte_chunks(memory_of(tensor)):
            digest.update(chunk.data)
    return digest.intdigest()


def byte_chunks(tensor: Tensor) -> Iterator[Any]:
    """NumPy arrays in row-major order, each small enough to copy from a GPU or out of its strides."""
    if tensor.nbytes <= _CHUNK_BYTES:
        if tensor.numel():
            yield tensor.cpu().contiguous().view(-1).as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy()
    elif len(tensor) == 1:
        yield from byte_chunks(tensor[0])
    else:
        for part in tensor.split(max(1, _CHUNK_BYTES // tensor[0].nbytes)):
            yield from byte_chunks(part)
