"""The keywords that every way of connecting takes, and errors that come before connecting."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TypedDict

import torch

from fng import FabricError, GridOptions, Rendezvous, SetupError
from fng.cuda import allows_peer_access, pci_address
from fng.torch import gpu, launcher_rendezvous


class Options(TypedDict, total=False):
    """See `Fabric`."""

    replicas: int
    transport: str
    host: str | None
    peer_timeout: float
    step_timeout: float
    max_tokens: int | None
    heap_bytes: int | None
    rendezvous: Rendezvous | None


def take_seat(rendezvous: Rendezvous | None, step_timeout: float | None, rejoin: bool = False) -> Rendezvous:
    return rendezvous or launcher_rendezvous(patience(step_timeout), rejoin)


def patience(step_timeout: float | None) -> float:
    """A bad timeout is refused later, when the other ranks can be told."""
    usable = isinstance(step_timeout, int | float) and step_timeout > 0
    return step_timeout if usable and step_timeout else GridOptions.step_timeout


@contextmanager
def declining(rendezvous: Rendezvous) -> Iterator[None]:
    """If the block raises before it has tried to connect, tell the ranks that are waiting to."""
    meetings = rendezvous.meetings
    try:
        yield
    except Exception as error:
        if rendezvous.meetings == meetings:
            with suppress(FabricError):
                rendezvous.decline(error)
        raise


def checked_device(device: torch.device | str | None) -> torch.device:
    """With its index, if it is a GPU."""
    try:
        found = torch.empty(0, device=device).device
    except (AssertionError, RuntimeError) as error:
        raise ValueError(f'Cannot use the device {device!r} ({error}). Pass "cpu", or a CUDA GPU.') from None
    return found if found.type == "cuda" else torch.device("cpu")


def gpu_address(device: torch.device) -> str | None:
    """By which the rank chooses its RDMA card."""
    return pci_address(gpu.index_of(device)) if gpu.is_gpu(device) else None


def rows_may_stay_on_gpu() -> bool:
    allowed = allows_peer_access()
    if not allowed and os.environ.get("FNG_GPUDIRECT") == "1":
        raise SetupError("FNG_PEER_ACCESS=0 sends rows through host memory, which FNG_GPUDIRECT=1 forbids. Unset one.")
    return allowed
