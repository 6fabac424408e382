"""A GPU's PCI address, by which its rank chooses an RDMA card."""

import pytest
import torch

import emulator
from emulator import card
from fng.cuda import pci_address
from seats import run_ranks


def compare_addresses(rank):
    emulator.start()
    # Before anything else has started the driver.
    ours, expected = pci_address(0), card.GPU
    if emulator.REAL:
        gpu = torch.cuda.get_device_properties(0)
        expected = f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0"
    assert ours == expected
    assert pci_address(1000) is None


@pytest.mark.quick
def test_a_gpu_has_its_address_as_sysfs_writes_it_and_a_missing_one_has_none():
    run_ranks(1, compare_addresses)
