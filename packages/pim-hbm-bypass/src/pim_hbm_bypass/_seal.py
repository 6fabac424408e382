"""Checksums of banks whose weights are final."""

import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from fng import check_count, require

# About 0.4 ms of hashing: short beside a step, and long beside the two turns of the GIL that it costs.
_PIECE_BYTES = 4 << 20


class Piece(NamedTuple):
    part: int
    memory: memoryview
    digest: int


class Seal:
    """The XXH3 checksums of one rank's banks. It keeps their memory alive, and any thread may call any method."""

    def __init__(self) -> None:
        # One call that runs outside the GIL.
        self._digest = require("xxhash", needed_by="seal").xxh3_64_intdigest
        # Held to change the banks, and by a scrubber while it condemns one, so that it never condemns a removed one.
        self._banks_lock = threading.Lock()
        self._banks: dict[int, tuple[Piece, ...]] = {}
        self._seconds: dict[int, float] = {}

    def add(self, expert: int, buffers: Iterable[Any], digests: Sequence[int] | None = None) -> None:
        """Checksum the bank of `expert` as it is now, in place of any earlier checksum.

        Args:
            buffers: its parts, such as a matrix of each layer. Each is a contiguous buffer, as an array or bytearray.
            digests: those of the bank that this one was copied from, so that damage on the way is found too.
        """
        expert = check_count("expert", expert, 0)
        views = [bytes_in(buffer, f"A part of expert {expert}") for buffer in buffers]
        cuts = [(part, memory) for part, view in enumerate(views) for memory in _cut(view)]
        if not cuts:
            raise ValueError(f"Expert {expert} has no bytes to seal. Pass a list of the buffers of its weights.")
        if digests is not None and len(digests) != len(cuts):
            raise ValueError(f"Expert {expert} needs {len(cuts)} digests, not {len(digests)}. Pass a copy's.")
        start = time.thread_time()
        found = [self._digest(memory) for _, memory in cuts]
        pieces = tuple(Piece(*cut, digest) for cut, digest in zip(cuts, digests or found, strict=True))
        with self._banks_lock:
            self._banks[expert], self._seconds[expert] = pieces, time.thread_time() - start

    def remove(self, expert: int) -> None:
        """Forget a bank, if it is sealed. Call it before the bank is changed on purpose, or freed."""
        with self._banks_lock:
            self._banks.pop(expert, None)
            self._seconds.pop(expert, None)

    @property
    def experts(self) -> tuple[int, ...]:
        with self._banks_lock:
            return tuple(self._banks)

    @property
    def nbytes(self) -> int:
        with self._banks_lock:
            return sum(len(piece.memory) for pieces in self._banks.values() for piece in pieces)

    @property
    def hash_seconds(self) -> float:
        """The processor time that sealing took, and so about what one check of all banks takes."""
        with self._banks_lock:
            return sum(self._seconds.values())

    def checksum(self, expert: int) -> int:
        """64 bits for the bank as it was sealed. Copies that were sealed in the same parts have the same."""
        return int(self._digest(b"".join(digest.to_bytes(8) for digest in self.digests(expert))))

    def digests(self, expert: int) -> list[int]:
        """The checksums of its pieces, for `add`."""
        return [piece.digest for piece in self._pieces(expert)]

    def intact(self, expert: int) -> bool:
        """Read the bank now, and say whether it is as it was sealed."""
        return all(map(self._matches, self._pieces(expert)))

    def damaged_parts(self, expert: int) -> list[int]:
        """Read the bank now, and give the indices of the buffers that are not as they were sealed."""
        return sorted({piece.part for piece in self._pieces(expert) if not self._matches(piece)})

    def mend(self, expert: int, part: int, buffer: Any) -> bool:
        """Write `buffer` over that part if it is what was sealed, and say whether it was."""
        pieces = [piece for piece in self._pieces(expert) if piece.part == part]
        offered = _cut(bytes_in(buffer, "buffer"))
        if [self._digest(memory) for memory in offered] != [piece.digest for piece in pieces]:
            return False
        for piece, memory in zip(pieces, offered, strict=True):
            piece.memory[:] = memory
        return True

    def _matches(self, piece: Piece) -> bool:
        return bool(self._digest(piece.memory) == piece.digest)

    def _pieces(self, expert: int) -> tuple[Piece, ...]:
        if (pieces := self._banks.get(expert)) is None:
            raise ValueError(f"Expert {expert} is not sealed. Add it first.")
        return pieces


def seal(banks: Mapping[int, Iterable[Any]]) -> Seal:
    """Checksum each expert's buffers where they lie. `pim_hbm_bypass.torch.buffers_of` gives those of tensors."""
    sealed = Seal()
    for expert, buffers in banks.items():
        sealed.add(expert, buffers)
    return sealed


def _cut(view: memoryview) -> list[memoryview]:
    return [view[start : start + _PIECE_BYTES] for start in range(0, len(view), _PIECE_BYTES)]


def bytes_in(buffer: Any, name: str) -> memoryview:
    try:
        view = memoryview(buffer)
    except TypeError:
        raise TypeError(
            f"{name} is a {type(buffer).__name__}, which is not a buffer. "
            "Pass a list of arrays or bytearrays, or use pim_hbm_bypass.torch.buffers_of for tensors."
        ) from None
    if not view.c_contiguous:
        raise ValueError(f"{name} is not contiguous. Pass the memory as it lies, without gaps or transposing.")
    return view.cast("B") if view.nbytes else memoryview(b"")
