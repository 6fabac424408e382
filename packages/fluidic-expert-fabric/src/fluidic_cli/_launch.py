"""Running a command as its ranks' parent or as one of them, and reporting an error once."""

import importlib
import os
import sys
import time
import traceback
from argparse import Namespace
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NoReturn

import fng
from fluidic_cli._arguments import is_started_alone, restarted_ranks, takes_ranks_back
from fng import numa
from fng.local import report_failure, run_job

_EXPECTED = (fng.FabricError, ValueError, OSError, ImportError)


def start_ranks(arguments: Namespace, words: Sequence[str]) -> int:
    """Run this command again as each rank."""
    nodes = numa.nodes() if arguments.ranks == "auto" else []
    count = len(nodes) or arguments.ranks or arguments.default_ranks
    # Rank 0 has the prompts.
    is_server = arguments.command == "serve"
    first_spare = {"serve": 1, "chat": 1, "generate": 1, "drill": 0}.get(arguments.command, count)
    fronts = range(min(arguments.fronts, count) if is_server else arguments.command == "chat")
    command = [sys.executable, "-P", "-m", "fluidic_cli", *words]
    how: Any = {"spare": range(first_spare, count), "fronts": fronts, "nodes": nodes if len(nodes) > 1 else []}
    try:
        run_job(command, count, port=arguments.port, restart=restarted_ranks(arguments, count), **how)
    except fng.FabricError as error:
        _print(str(error))
        return 1
    return 0


def take_seat(arguments: Namespace) -> None:
    """`--rank`, `--ranks` and `--master` stand for a launcher's variables."""
    host, port = arguments.master
    os.environ.update(
        RANK=str(arguments.rank), WORLD_SIZE=str(arguments.ranks), MASTER_ADDR=host, MASTER_PORT=str(port)
    )


def join_job(arguments: Namespace) -> int:
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "FATAL")
    seat, is_alone = None, is_started_alone(arguments)
    try:
        command = importlib.import_module(f"fluidic_cli._{arguments.command}")
        from fng.torch import launcher_rendezvous

        taken = launcher_rendezvous(arguments.step_timeout, takes_ranks_back(arguments))
        # Otherwise its peers are running, or wait for it to be started again, so it tells them of no error.
        seat = None if takes_ranks_back(arguments) else taken
        if arguments.ranks not in (None, "auto", taken.world_size):
            raise ValueError(
                f"--ranks is {arguments.ranks}, but the launcher started {taken.world_size}. Leave it out."
            )
        command.run(arguments, taken)
    except KeyboardInterrupt:
        _fail("interrupted", seat, is_alone, 130)
    except Exception as error:
        if arguments.traceback:
            _fail(traceback.format_exc().rstrip(), seat, is_alone)
        line = " ".join(str(error).split())
        line = line if isinstance(error, _EXPECTED) else f"{type(error).__name__}: {line} (--traceback shows where)"
        _fail(line, seat, is_alone)
    return 0


def _fail(message: str, seat: fng.Rendezvous | None, is_alone: bool, status: int = 1) -> NoReturn:
    with suppress(OSError):
        sys.stdout.flush()
    if not report_failure(message):
        _print_once(message, seat, is_alone)
    # An ordinary exit would stay to serve the other ranks.
    os._exit(status)


def _print_once(message: str, seat: fng.Rendezvous | None, is_alone: bool) -> None:
    if seat is None or is_alone or _is_first(seat):
        _print(message)
        if seat is not None:  # for peers that are still waiting to connect
            seat.decline(fng.SetupError(message), timeout=1)
    else:
        time.sleep(1)  # torchrun would end the rank that is printing


def _is_first(seat: fng.Rendezvous) -> bool:
    from fng.torch import TorchStore

    try:
        return not isinstance(seat.store, TorchStore) or seat.store.claim("fluidic/error")
    except fng.FabricError:
        return True


def _print(message: str) -> None:
    print(f"fluidic: {message}", file=sys.stderr, flush=True)
