"""A peer's header is checked before it is a size or an index. Rank 1 here writes its headers by hand."""

import struct

import pytest
import torch

import fng
from exchanges import batch, open_exchange
from seats import on_threads

HEADER = struct.Struct("BBBBIQqqqQQ")
GOOD = {
    "phase": 0,
    "dtype": 0,
    "rows": 1,
    "weights": 0,
    "history": 0,
    "subject": 2**64 - 1,
    "count": 1,
    "total": 1,
    "chunks": 1,
}
REGION = 2 * 2 * 1088  # after the ballots


def dispatch_against(changes):
    def rank(seat):
        exchange = open_exchange(seat)
        if seat.rank == 0:
            try:
                return len(exchange.dispatch(*batch(0, 0))[0].rows)
            except fng.FabricError as error:
                return error
            finally:
                exchange.close(RuntimeError("done"))
        grid = exchange.grid
        stamp = grid.wait(REGION + HEADER.size, 1, source=0)
        *_, span, index = HEADER.unpack(grid.read(REGION, HEADER.size))
        grid.put(fng.address(0, REGION), HEADER.pack(*(GOOD | {"span": span, "index": index} | changes).values()))
        grid.signal(fng.address(0, REGION + HEADER.size), stamp)
        with pytest.raises(fng.RankLost):
            grid.wait(0, 2**64 - 1, source=0)

    with torch.no_grad():
        return on_threads(2, rank)[0]


def test_the_handwritten_header_is_a_good_one():
    assert dispatch_against({}) == 1


@pytest.mark.quick
@pytest.mark.parametrize(
    "changes",
    [
        {"count": -1},
        {"count": 5, "total": 5, "chunks": 2},
        {"count": 2},
        {"total": -1},
        {"total": 2},
        {"total": 2**62, "chunks": 2**61},
        {"total": 2**33 - 8, "chunks": 2**31 - 1},
        {"chunks": 0},
        {"chunks": -(2**62)},
        {"phase": 99},
        {"span": 1},
        {"index": 7},
    ],
    ids=str,
)
def test_a_damaged_header_is_refused(changes):
    assert "Rank 1 sent a chunk that does not fit" in str(dispatch_against(changes))
