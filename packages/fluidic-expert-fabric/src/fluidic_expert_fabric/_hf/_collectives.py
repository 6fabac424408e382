"""The collectives that transformers' Trainer and accelerate call, over the fabric and among its members.

While a method of our Trainer runs, these stand in for the default group's. `_model/_patches.py` says why.
"""

import functools
import inspect
import pickle
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from accelerate.state import AcceleratorState, PartialState
from torch import Tensor

from fluidic_expert_fabric._core import Fabric
from fluidic_expert_fabric._model import patched
from fluidic_expert_fabric._recovery import recovery_of
from fng import RankLost

Result = TypeVar("Result")
_NAMES = ("all_gather", "all_gather_object", "barrier", "broadcast", "broadcast_object_list", "get_world_size")


class Collectives:
    """Each ends with a commit, so all survivors know whether it took place. A rank is an index into the members.

    Args:
        on_loss: called once accelerate has been told of fewer processes.
    """

    def __init__(self, fabric: Fabric, on_loss: Callable[[], None]) -> None:
        self._fabric, self._on_loss = fabric, on_loss
        self._installed = self._repeating = False

    @contextmanager
    def installed(self) -> Iterator[None]:
        if self._installed or self._fabric.world_size == 1 or self._fabric.exchange.grid.closed:
            yield
            return
        self.renumber()
        exchange, recovery = self._fabric.exchange, recovery_of(self._fabric)
        with ExitStack() as patches:
            for name in _NAMES:
                patches.enter_context(patched(dist, name, _or_original(getattr(self, name), getattr(dist, name))))
            # Only then does accelerate gather into a list, which may come back shorter.
            patches.enter_context(patched(PartialState(), "backend", "gloo"))
            # A callback may move experts, or catch a loss itself. It may also run a Trainer of its own.
            outer = recovery.run_move, exchange.on_fewer_members
            recovery.run_move, exchange.on_fewer_members, self._installed = self.until_done, self.renumber, True
            try:
                yield
            finally:
                (recovery.run_move, exchange.on_fewer_members), self._installed = outer, False

    def until_done(self, work: Callable[..., Result], *arguments: Any, **keywords: Any) -> Result:
        """Start `work` again whenever it loses a rank. Its last call of the fabric must end with a commit."""
        outer, self._repeating = self._repeating, True
        try:
            with self.installed():
                while True:
                    try:
                        return work(*arguments, **keywords)
                    except RankLost as error:
                        if error.fatal:
                            raise
        finally:
            self._repeating = outer

    def renumber(self) -> None:
        """The lowest member is then the main process, and new data loaders split their data among the members."""
        fabric, members = self._fabric, self._fabric.members
        if PartialState().num_processes == len(members):
            return
        index, hosts = members.index(fabric.rank), fabric.placement.hosts
        local_index = sum(hosts[rank] == hosts[fabric.rank] for rank in members[:index])
        for state in PartialState._shared_state, AcceleratorState._shared_state:
            state.update(num_processes=len(members), process_index=index, local_process_index=local_index)
        self._on_loss()

    def get_world_size(self) -> int:
        return len(self._fabric.members)

    def barrier(self) -> None:
        self._committed("barrier", lambda: None)

    def all_gather(self, tensor_list: list[Tensor], tensor: Tensor) -> None:
        parts = self._committed("all_gather", lambda: self._parts(tensor))
        for target, part in zip(tensor_list, parts, strict=False):
            target.detach().copy_(part)
        del tensor_list[len(parts) :]

    def broadcast(self, tensor: Tensor, src: int) -> None:
        tensor.detach().copy_(self._committed("broadcast", lambda: self._parts(tensor, src)[src]))

    def all_gather_object(self, object_list: list[Any], obj: Any) -> None:
        object_list[:] = map(_unpickled, self._committed("all_gather_object", lambda: self._parts(_pickled(obj))))

    def broadcast_object_list(self, object_list: list[Any], src: int) -> None:
        data = self._committed("broadcast_object_list", lambda: self._parts(_pickled(object_list), src)[src])
        object_list[:] = _unpickled(data)

    def _committed(self, name: str, work: Callable[[], Result]) -> Result:
        def attempt() -> Result:
            with self._fabric.exchange.together(f"torch.distributed.{name}"):
                return work()

        # Inside other work, such as an evaluation, all of that must start again.
        return attempt() if self._repeating else self.until_done(attempt)

    def _parts(self, tensor: Tensor, only: int | None = None) -> list[Tensor]:
        """Each member's tensor. With `only`, the others' are empty."""
        exchange, index = self._fabric.exchange, self._fabric.members.index(self._fabric.rank)
        ours = tensor.detach() if only in (None, index) else tensor.new_empty(0)
        shapes = exchange.gather(list(ours.shape))
        parts = [ours if each == index else ours.new_empty(shape) for each, shape in enumerate(shapes)]
        exchange.share(parts)
        return parts


def _or_original(ours: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    """torch's own function still takes the calls for another group, and the asynchronous ones."""
    signature, needed = inspect.signature(original), list(inspect.signature(ours).parameters)

    @functools.wraps(original)
    def either(*arguments: Any, **keywords: Any) -> Any:
        given = signature.bind(*arguments, **keywords).arguments
        if given.get("group") is not None or given.get("async_op") or any(name not in given for name in needed):
            return original(*arguments, **keywords)
        return ours(*(given[name] for name in needed))

    return either


def _pickled(value: Any) -> Tensor:
    return torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)


def _unpickled(data: Tensor) -> Any:
    return pickle.loads(data.numpy().tobytes())  # from a rank of this job, as in torch.distributed
