"""What every save and load needs from the job: its folder, its model without wrappers, and one outcome."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from torch import nn

from fluidic_expert_fabric._core import CheckpointError, Fabric
from fng import Generations

Folder: TypeAlias = str | os.PathLike[str]


@dataclass(frozen=True)
class Job:
    """The ranks, inside one collective span. `failure` opens the text of a file system's error."""

    fabric: Fabric
    gather: Callable[[Any], list[Any]]
    failure: str
    members: tuple[int, ...]

    @property
    def rank(self) -> int:
        return self.fabric.rank

    @property
    def leads(self) -> bool:
        """One rank writes what all have."""
        return self.rank == self.members[0]

    @property
    def experts(self) -> tuple[int, ...]:
        return self.fabric.group.held

    @property
    def own_part(self) -> list[tuple[int, int]]:
        """The banks that this rank writes, with their experts. Of several copies, the first is saved."""
        return [(bank, self.experts[bank]) for bank in self.fabric.group.copies.first]

    @contextmanager
    def stage(self) -> Iterator[None]:
        """Ends in a barrier. If a rank had trouble with a file, all raise the same CheckpointError."""
        cause: OSError | None = None
        text = None
        try:
            yield
        except CheckpointError as error:
            cause, text = error, str(error)
        except OSError as error:
            cause = error
            text = f"{self.failure} on rank {self.rank}: {error}. Check the path, its permissions and the free space."
        if first := next(filter(None, self.gather(text)), None):
            raise CheckpointError(first) from cause

    def agree(self, value: Any, difference: str) -> None:
        """`difference` says what it means if a rank has another value than the first."""
        first, *others = self.gather(value)
        for rank, theirs in zip(self.members[1:], others, strict=True):
            if theirs != first:
                raise CheckpointError(f"Ranks {self.members[0]} and {rank} {difference}")


@contextmanager
def together(fabric: Fabric, name: str, failure: str) -> Iterator[Job]:
    """If any rank leaves this block normally, all have reached its end."""
    fabric.group.check_all_dense(f"call {name}")
    # A newcomer does alone what the others did before they began to serve.
    if name == "load_adapter" and isinstance(fabric.generation, Generations) and fabric.generation.is_loading:
        yield Job(fabric, lambda value: [value], failure, (fabric.rank,))
        return
    with fabric.exchange.together(name) as gather:
        fabric.group.check_covered()
        yield Job(fabric, gather, failure, fabric.members)


def path_of(folder: Folder) -> Path:
    if not isinstance(folder, str | os.PathLike):
        raise TypeError(f"Expected a folder, but got a {type(folder).__name__}. Pass its path.")
    if not os.fspath(folder):
        raise ValueError('The folder\'s name is empty. Pass a path, or "." for the working directory.')
    return Path(folder).expanduser().absolute()


def unwrapped(model: Any) -> Any:
    """Without DistributedDataParallel and torch.compile around it."""
    if isinstance(model, nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    return unwrapped(model._modules["_orig_mod"]) if "_orig_mod" in model._modules else model
