"""A process that exits normally first serves its experts, until its peers are done too."""

import atexit
import sys
from multiprocessing.util import Finalize

from fluidic_expert_fabric._core._errors import logger
from fng import FabricError, Generation
from fng.torch import Exchange

# Strong references: peers may need these experts after this rank's last use of them.
_open: dict[Generation[Exchange], Finalize] = {}


def serve_at_exit(generation: Generation[Exchange]) -> None:
    # Unlike atexit, this also runs in the workers that multiprocessing forks.
    _open[generation] = Finalize(None, _on_exit, (getattr(sys, "last_value", None),), exitpriority=0)
    # And before the handler of weakref.finalize, which may have been registered later, and removes torch's operators.
    atexit.register(_open[generation])


def forget(generation: Generation[Exchange]) -> None:
    if finalizer := _open.pop(generation, None):
        finalizer.cancel()
        atexit.unregister(finalizer)


def _on_exit(earlier_error: BaseException | None) -> None:
    error = sys.exception() or getattr(sys, "last_value", None)
    interactive = hasattr(sys, "ps1")
    if error is earlier_error or interactive or (isinstance(error, SystemExit) and not error.code):
        error = None
    try:
        if error is None:
            Exchange.close_together([generation.last(None) for generation in _open])
        else:
            for generation in _open:
                generation.last(error).close(error)
    except FabricError as failure:
        logger.error("Stopped serving at exit: %s", failure)
