"""What a rank tells all others about itself, without a call that they share."""

from enum import IntFlag

from fng import Grid


class Mark(IntFlag):
    EDITED = 1  # its experts differ from the checkpoint's
    DRAINED = 2  # its GPU's memory keeps failing
    UNABLE = 4  # it cannot take in a drained rank's experts
    STOPPING = 8  # it takes no more requests


# Above the flags: a digest of the rank's adapters.
_ADAPTER_SHIFT, _ADAPTER_BITS = 8, 2**48 - 1


def set_mark(grid: Grid, mark: Mark, value: bool) -> None:
    """Peers see it before anything that this rank sends later."""
    grid.set_marks(mark.value, mark.value * value)


def marked(grid: Grid, mark: Mark) -> list[int]:
    """The ranks that have it, including lost ones."""
    return [rank for rank, marks in enumerate(grid.marks()) if marks & mark.value]


def show_adapters(grid: Grid, digest: int) -> None:
    grid.set_marks(_ADAPTER_BITS << _ADAPTER_SHIFT, digest << _ADAPTER_SHIFT)


def shows_adapters(grid: Grid, digest: int) -> bool:
    """A newcomer starts with its predecessor's marks."""
    return (grid.marks()[grid.rank] >> _ADAPTER_SHIFT ^ digest) & _ADAPTER_BITS == 0
