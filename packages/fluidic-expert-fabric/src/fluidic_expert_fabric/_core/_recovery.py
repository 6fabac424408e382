"""What a fabric and its layers ask of whoever restores lost and damaged experts."""

from typing import Any


class Recovery:
    """This one has no means to restore any. The folder `_recovery` puts one in its place that has."""

    @property
    def has_source(self) -> bool:
        """Whether rows for an expert that this rank lacks may arrive here, to be answered from a reserve."""
        return False

    @property
    def can_reload(self) -> bool:
        """Whether the source may still stand in for a lost rank."""
        return False

    @property
    def is_sealed(self) -> bool:
        return False

    @property
    def unable_ranks(self) -> list[int]:
        """Those that cannot take in a drained rank's experts."""
        return []

    def await_check(self) -> None:
        """If another thread is checking all banks after a fault, return once the damaged ones are marked."""

    def take_over(self, expert: int) -> bool:
        """Try to get a reserve bank ready for an expert of a drained rank."""
        return False

    def avoid_drained(self) -> None:
        """For the rest of a call that has no backward pass, go round the ranks whose memory keeps failing."""

    def mend(self, expert: int) -> bool:
        """Try to restore this rank's bank of `expert` without any peer."""
        return False

    def repair(self) -> None:
        """Restore every damaged bank of this rank, or leave the job.

        It is a serving call of all ranks, or part of the one that is under way. Inside a call in step it does nothing.
        """

    def before_serving(self) -> None:
        """This rank begins to serve. Its experts may have been edited since it last did."""

    def briefing(self) -> dict[str, Any]:
        """What a newcomer needs in order to load. A `SetupError` turns it away."""
        return {}

    def before_service(self, is_newcomer: bool) -> None:
        """In a job that takes lost ranks back, this rank's program enters a service or `serve`."""

    def before_change(self, action: str) -> None:
        """Raise if the experts are sealed. `action` is about to change their values, and opens the error's text."""

    def close(self) -> None:
        """Stop the threads that watch this rank, and let go of its experts."""
