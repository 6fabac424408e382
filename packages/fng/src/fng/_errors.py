"""The errors of a job. Bad arguments raise ValueError or TypeError instead."""

from collections.abc import Iterable


class FabricError(RuntimeError):
    """The base of every error that concerns the job rather than one call's arguments."""


class SetupError(FabricError):
    """The ranks could not connect, or their settings differ."""


class Unusable(SetupError):
    """One transport does not work, though another may."""


class Absent(Unusable):
    """Its hardware or its package is not there at all."""


class StepAborted(FabricError):
    """A peer raised during a call in step. That call has no result on any rank, and the next may succeed."""


class StepTimeout(FabricError):
    """A live rank did not do its part within `step_timeout`."""


class OutOfStep(FabricError):
    """Ranks that must make the same calls did not."""


class RankLost(FabricError):
    """`ranks` died, fell silent or left with an error. Unless it is `fatal`, the next call may succeed."""

    def __init__(self, message: str, ranks: Iterable[int] = (), *, fatal: bool = True) -> None:
        super().__init__(message)
        self.ranks, self.fatal = tuple(ranks), fatal


class Refused(Exception):
    """For a layer's handler: this rank cannot answer for `key` now, so its tokens go to another."""

    def __init__(self, key: int) -> None:
        self.key = key


def describe(error: BaseException) -> str:
    """An error in one string that is safe to send to a peer."""
    text = str(error).encode(errors="backslashreplace").decode()
    if isinstance(error, FabricError):
        return text
    return f"{type(error).__name__}: {text}" if text else type(error).__name__
