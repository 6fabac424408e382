"""A mock RDMA card that reaches the emulated GPU. card.cpp says how it behaves, and has its switches."""

import ctypes
import functools

import pytest

import emulator
from emulator import building
from fng.transports import verbs

needs_emulator = pytest.mark.skipif(emulator.REAL, reason="the mock card reaches only an emulated GPU")


@functools.cache
def _library():
    """Once it is loaded, fng finds it under the real library's name."""
    headers = building.HERE.parents[2] / "packages/fng/csrc/transports"
    text = (building.HERE / "card.cpp").read_text()
    text = text.replace('#include "verbs_abi.h"', (headers / "verbs_abi.h").read_text().replace("#pragma once", ""))
    return ctypes.CDLL(building.build(text, "-shared", "-pthread", "-Wl,-soname,libibverbs.so.1"))


def variable(name):
    """One of the card's, or of the emulated driver's."""
    library = _library() if hasattr(_library(), name) else ctypes.CDLL(building.driver())
    return ctypes.c_int.in_dll(library, name)


def plug_in(**switches):
    """For the rest of this process."""
    emulator.start()
    _library()
    gid = verbs.Gid(0, "192.0.2.1", "RoCE v2", "")
    verbs.find_ports = lambda: [verbs.Port("mock0", 1, "ACTIVE", "Ethernet", 400, (gid,))]
    for name, value in switches.items():
        variable(name).value = value
