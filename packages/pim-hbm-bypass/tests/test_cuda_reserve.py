"""Reserve banks on a GPU's virtual memory, or on the emulator's."""

import gc

import pytest
import torch

import emulator
from emulator import DEVICE, on_a_gpu  # noqa: F401
from fng.cuda import _driver
from pim_hbm_bypass import GpuReserve
from pim_hbm_bypass.torch import banks_of, reserve_like


@pytest.mark.quick
def test_a_bank_has_memory_only_while_taken_and_keeps_its_address():
    stack = torch.randn(2, 24, 40, device=DEVICE).mT
    with emulator.counting_memory() as memory:
        reserve, (spare,) = reserve_like([stack], num_banks=1000)
        assert isinstance(reserve, GpuReserve) and not memory
        addresses = banks_of([stack, spare]).addresses
        for expert in 7, 9:
            assert not spare[reserve.take(expert)].any()
            spare[reserve.take(expert)] = stack[1]
        bad = set(memory)
        reserve.remap(9)
        assert len(memory) == 3 and bad < memory
        assert torch.equal(spare[0], stack[1]) and not spare[1].any()
        reserve.free(7)
        assert len(memory) == 2 and not spare[reserve.take(8)].any()
        assert banks_of([stack, spare]).addresses == addresses

        del reserve
        spare[1] = 5
        assert len(memory) == 3 and (spare[1] == 5).all()
        del spare
        gc.collect()
        assert not memory


def test_a_full_gpu_changes_nothing(monkeypatch):
    reserve, (spare,) = reserve_like([torch.ones(1, 8, device=DEVICE)], num_banks=2)
    spare[reserve.take(3)] = 1
    monkeypatch.setitem(_driver.functions(), "cuMemCreate", lambda *_: _driver.OUT_OF_MEMORY)
    for call in lambda: reserve.take(4), lambda: reserve.remap(3):
        with pytest.raises(MemoryError, match=r"GPU 0 has no room.*Free some"):
            call()
    assert reserve.experts == (3, -1) and spare[0].all()
