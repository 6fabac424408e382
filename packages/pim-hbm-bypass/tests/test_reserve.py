import gc

import psutil
import pytest
import torch

from pim_hbm_bypass import Reserve
from pim_hbm_bypass.torch import banks_of, reserve_like

MIB = 1 << 20


@pytest.mark.quick
def test_a_bank_takes_memory_only_from_its_first_write_until_it_is_freed():
    weights, process = b"\x01" * (64 * MIB), psutil.Process()
    start = process.memory_info().rss

    def grown():
        return round((process.memory_info().rss - start) / (64 * MIB))

    reserve = Reserve(1024, 64 * MIB)
    reserve.take(7), reserve.take(9)
    assert grown() == 0
    reserve.view(7)[:] = reserve.view(9)[:] = weights
    assert grown() == 2
    reserve.free(7)
    assert grown() == 1
    del reserve
    assert grown() == 0


def test_a_freed_bank_is_used_again_as_zeros_and_its_neighbour_is_untouched():
    reserve = Reserve(2, 5)
    assert [reserve.take(4), reserve.take(2), reserve.take(4)] == [0, 1, 0]
    reserve.view(4)[:], reserve.view(2)[:] = b"first", b"other"
    with pytest.raises(MemoryError, match="all 2 are taken"):
        reserve.take(3)
    reserve.free(4)
    assert reserve.experts == (-1, 2)
    assert (reserve.take(3), reserve.view(3), reserve.view(2)) == (0, bytes(5), b"other")


@pytest.mark.parametrize("held", [0, 2])
def test_spare_stacks_are_like_the_rank_s_own_and_do_not_overlap(held):
    stacks = [torch.ones(held, 5, 3).bfloat16(), torch.ones(held, 7), torch.ones(held, 3, 5).mT, torch.ones(held)]
    reserve, spares = reserve_like(stacks, 3)
    for number, (stack, spare) in enumerate(zip(stacks, spares, strict=True), 1):
        assert (spare.shape, spare.dtype, spare.stride()[1:]) == (
            (3, *stack.shape[1:]),
            stack.dtype,
            stack.stride()[1:],
        )
        spare.fill_(number)
    banks = banks_of([stacks[2], spares[2]])
    assert banks.transposed and banks.addresses[held + 1] == spares[2][1].data_ptr()
    reserve.take(5)
    reserve.free(5)
    del reserve
    gc.collect()
    for number, spare in enumerate(spares, 1):
        assert (spare[0] == 0).all() and (spare[1:] == number).all()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Reserve(0, 8), ValueError, "num_banks is 0"),
        (lambda: Reserve(1, 0), ValueError, "bank_bytes is 0"),
        (lambda: Reserve(1, 2**62), MemoryError, "No address space"),
        (lambda: Reserve(1, 8).take(-1), ValueError, "expert is -1"),
        (lambda: Reserve(1, 8).free(-1), ValueError, "no reserve bank"),
        (lambda: Reserve(1, 8).view(3), ValueError, r"take\(3\)"),
        (lambda: reserve_like([], 1), ValueError, "no bytes"),
        (lambda: reserve_like([torch.ones(1, 2, device="meta")], 1), ValueError, "on meta"),
    ],
)
def test_bad_arguments_are_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()
