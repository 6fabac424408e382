"""GPUDirect RDMA: registering a GPU's heap with the RDMA card, and finding the peers that could do so too."""

import logging
import os

from fng._errors import Absent, SetupError, Unusable
from fng._exchange import BaseExchange
from fng.cuda._driver import DriverError, attribute
from fng.cuda._gpudirect_probe import probe
from fng.cuda._memory import AddressRange
from fng.transports import verbs
from fng.transports._pcie import Distance

_logger = logging.getLogger("fng")

_RDMA_WITH_VIRTUAL_MEMORY, _DMA_BUF, _PCI_ADDRESS = 110, 124, (50, 33, 34)
_CHECK_THE_PATH = "Check that PCIe ACS and the IOMMU let the cards reach the GPUs."
_UNSET = "FNG_GPUDIRECT is 1: unset it to send rows through host memory."


def pci_address(device: int) -> str | None:
    """A GPU's, as sysfs writes it. None if the driver does not say, which whoever needs the driver will report."""
    try:
        return "{:04x}:{:02x}:{:02x}.0".format(*(attribute(device, each) for each in _PCI_ADDRESS))
    except DriverError:
        return None


def gpudirect_obstacle(device: int, port: verbs.Port) -> str | None:
    """Why a rank with this GPU and port would not try GPUDirect RDMA. It raises where that rank would."""
    try:
        _check(device, port, _setting())
    except Unusable as error:
        if _setting() == "1":
            raise SetupError(f"{error} {_UNSET}") from None
        return str(error)
    return None


class GpuDirect:
    """One rank's attempt at it. Use it in `exchange.together`.

    Attributes:
        possible: whether anything speaks for trying, so that the heap must be made for it.
    """

    def __init__(self, exchange: BaseExchange, device: int) -> None:
        self._exchange, self._grid, self._device = exchange, exchange.grid, device
        setting = _setting()
        self._required, self.possible = setting == "1", False
        try:
            if self._grid.rdma:
                _check(device, self._grid.rdma.port, setting)
                self.possible = True
        except Unusable as error:
            self._give_up(error)

    def connect(self, heap: AddressRange, outbox: int) -> tuple[int, ...]:
        """Collective. Returns the peers that this rank now reaches directly, each of which reaches it so too.

        Args:
            outbox: the address of the part of `heap` that is sent from.
        """
        grid, ours = self._grid, None
        try:
            if self.possible and grid.rdma:
                ours = heap.address, self._register(grid.rdma, heap)
        except Unusable as error:
            self._give_up(error)
        cards = self._exchange.gather_by_rank(ours)
        far = [rank for rank, way in enumerate(grid.transports) if way not in ("local", "shm", "none")]
        peers = tuple(rank for rank in far if ours and cards[rank] and grid.transports[rank] == "verbs")
        problem = None
        if self._required and (staged := [rank for rank in far if rank not in peers]):
            way = grid.transports[staged[0]]
            cause = "has not registered its GPU's heap" if way == "verbs" else f"is reached by {way}, not verbs"
            problem = f"FNG_GPUDIRECT is 1 on rank {grid.rank}, but rank {staged[0]} {cause}. Unset it."
        self._raise_on_all(problem)
        if not any(cards):
            return ()
        faults = probe(self._exchange, {peer: cards[peer] for peer in peers}, heap, outbox)
        problem = f"{faults[min(faults)]} {_CHECK_THE_PATH}" if faults else None
        self._raise_on_all(f"{problem} {_UNSET}" if problem and self._required else None)
        if problem:
            names = f"rank{'s' * (len(faults) > 1)} {', '.join(map(str, sorted(faults)))}"
            _logger.warning("Rank %d's rows for %s go through host memory. %s", grid.rank, names, problem)
        peers = tuple(peer for peer in peers if peer not in faults)
        if grid.rdma:
            for peer in peers:
                grid.rdma.native.reach_device(peer, *cards[peer])
            if not peers:
                grid.rdma.native.release_device()
        return peers

    def _raise_on_all(self, problem: str | None) -> None:
        """Or the others would report only that this rank has left."""
        if problem := next(filter(None, self._exchange.gather(problem)), None):
            raise SetupError(problem)

    def _register(self, card: verbs.Endpoint, heap: AddressRange) -> int:
        """The key to the heap. A dma-buf comes first, since it needs no further kernel module."""
        heap.before_freeing.append(card.native.release_device)
        first = "The GPU's driver offers none."
        try:
            if attribute(self._device, _DMA_BUF):
                file = heap.export_dma_buf()
                try:
                    return card.native.register_device(heap.address, heap.stride, file)
                finally:
                    os.close(file)
        except (DriverError, SetupError) as error:
            first = str(error)
        try:
            return card.native.register_device(heap.address, heap.stride, -1)
        except SetupError as error:
            raise Unusable(
                f"{card.port.device} refuses the GPU's heap. As a dma-buf: {first} By its address: {error} Use "
                "NVIDIA's open kernel modules with Linux 5.12 or later, or load nvidia-peermem. "
                "If you have, lower heap_bytes to fit the GPU's BAR1."
            ) from None

    def _give_up(self, error: Unusable) -> None:
        problem = f"Rank {self._grid.rank} cannot use GPUDirect RDMA. {error}"
        if self._required:
            raise SetupError(f"{problem} {_UNSET}") from None
        if not isinstance(error, Absent):
            _logger.warning("%s Its rows for other hosts go through host memory.", problem)


def _setting() -> str:
    setting = os.environ.get("FNG_GPUDIRECT", "")
    if setting not in ("", "0", "1"):
        raise SetupError(f"FNG_GPUDIRECT is {setting!r}. Set it to 0 (never) or 1 (always), or unset it.")
    return setting


def _check(device: int, port: verbs.Port, setting: str) -> None:
    if setting == "0":
        raise Absent("FNG_GPUDIRECT is 0.")
    try:
        if not attribute(device, _RDMA_WITH_VIRTUAL_MEMORY):
            raise Absent(f"GPU {device} does not offer it.")
    except DriverError as error:
        raise SetupError(f"Cannot use GPU {device}. {error}") from None
    # Writes between two devices that pass through the CPU may be very slow, or be dropped.
    distance = port.distance_to(address) if (address := pci_address(device)) else Distance.UNKNOWN
    if setting != "1" and distance != Distance.SWITCH:
        raise Unusable(
            f"GPU {device} and {port.device} are {distance.words}. By default they must share a PCIe switch (see "
            "nvidia-smi topo -m). Set FNG_GPUDIRECT=1 to use it all the same, or FNG_GPUDIRECT=0 to do without."
        )
