"""What an exchange asks of whoever knows where the keys' copies are."""

from collections.abc import Collection, Sequence
from typing import Any

from fng._errors import RankLost


class Directory:
    """This one knows of no copies. Override what you know."""

    def owners(self, lost: Collection[int], refused: Collection[tuple[int, int]]) -> Sequence[int] | None:
        """Each key's rank, without the `lost` ranks and the `refused` (rank, key) pairs. None if a key has none."""
        return None

    def outage(self, lost: Collection[int], refused: Collection[tuple[int, int]]) -> RankLost | None:
        """When `owners` gives None: what requests raise until a rank is back. With None, the job ends instead."""
        return None

    def detours(
        self,
        owners: Sequence[int],
        avoided: Collection[int],
        lost: Collection[int],
        refused: Collection[tuple[int, int]],
        serving: bool,
    ) -> Sequence[int]:
        """`owners`, with another rank in place of an `avoided` one wherever there is any."""
        return owners

    def before_serving(self) -> None:
        """This rank begins to serve. Outside a service, its own code runs only between two such calls."""

    def may_refuse(self) -> bool:
        """Whether `refusal` must see all rows. If not, it sees none that a native handler takes."""
        return False

    def refusal(self, local_keys: Any) -> int | None:
        """A key that this rank cannot answer now, among the `local_keys` [R, K] of a request.

        The request's tokens then go again, and that key's to another owner.
        """
        return None

    def before_step(self) -> None:
        """Raise if no call in step can be made. The peers hear nothing of it."""

    def check_in_step(self, members: tuple[int, ...]) -> None:
        """Raise if rows in step or their gradients, which cannot go again, would need a copy that `members` lack."""

    def explain(self, error: RankLost) -> RankLost:
        """The error that a call raises for a loss."""
        return error
