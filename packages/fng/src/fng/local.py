"""Starting the ranks of a job on this machine. Importing it loads no framework, so a parent starts them at once."""

import ctypes
import ipaddress
import json
import os
import signal
import socket
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from subprocess import Popen

from fng import numa
from fng._checks import check_count
from fng._errors import FabricError, SetupError
from fng._memory_file import memory_file
from fng._supervisor import LEFT, Supervisor

__all__ = [
    "LEFT", "free_port", "is_loopback", "job_variables", "launched", "on_interrupt", "report_failure", "report_loss",
    "report_ready", "run_job", "store_file",
]  # fmt: skip

# The pipe on which a rank tells the process that started it how it is doing.
_REPORTS_FD = "FNG_REPORTS_FD"
_PR_SET_PDEATHSIG = 1
# A terminal sends its SIGINT to the ranks too. So they ignore that, and get another signal in its place.
_PASSED_AS: dict[int, int] = {signal.SIGINT: signal.SIGUSR1, signal.SIGTERM: signal.SIGTERM}


def launched() -> bool:
    """Whether a launcher has started this process as a rank."""
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def is_loopback(host: str) -> bool:
    """Names are not looked up, since many a host's own name leads to loopback, but only on that host."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def run_job(
    command: Sequence[str],
    count: int,
    *,
    port: int | None = None,
    spare: Collection[int] = (),
    fronts: Collection[int] = (),
    restart: Collection[int] = (),
    nodes: Sequence[numa.Node] = (),
) -> None:
    """Run `command` as each of `count` ranks, which share the cores, and wait for them. None outlives this call.

    The first failure ends them all, and raises FabricError.

    Args:
        port: where the ranks meet. By default they meet in a memory file.
        spare: the ranks whose kill is no failure, unless the others report it as one.
        fronts: the ranks that SIGTERM and Ctrl-C are left to. If one ends the first, it ends this process too.
        restart: the ranks that are started again if they fail, once all have called `report_ready`, and for as long as
            another runs.
        nodes: the NUMA node of each rank, if they are to be bound.
    """
    count = check_count("count", count, most=1024)
    parent, prctl = os.getpid(), ctypes.CDLL(None).prctl

    def follow_parent() -> None:
        prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:
            os._exit(1)
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C for all

    def start(rank: int) -> Popen[bytes]:
        threads = nodes[rank].threads if nodes else max(1, len(os.sched_getaffinity(0)) // count)
        variables = {"OMP_NUM_THREADS": str(threads), "TORCH_CPP_LOG_LEVEL": "FATAL"} | shared
        variables |= job_variables(rank, count, meeting_port)
        try:
            with numa.bound(nodes[rank] if nodes else None):
                return Popen(command, env=variables, pass_fds=[writer], preexec_fn=follow_parent)
        except OSError as error:
            raise SetupError(f"Cannot start {count} ranks: {error}. Check the command, or use fewer.") from error

    with ExitStack() as cleanup:
        reports, writer = os.pipe()
        cleanup.callback(os.close, reports)
        cleanup.callback(os.close, writer)
        shared = dict(os.environ) | {_REPORTS_FD: str(writer), "GLOO_SOCKET_IFNAME": "lo"}
        meeting_port = port or free_port()
        if not port:
            shared |= cleanup.enter_context(store_file(meeting_port))
        supervisor = Supervisor(start, reports, spare, fronts, restart)
        cleanup.callback(supervisor.end)
        for number, passed in _PASSED_AS.items() if fronts else ():
            before = signal.signal(number, lambda *_, passed=passed: supervisor.pass_on(passed))
            cleanup.callback(signal.signal, number, before)
        failure = supervisor.run(count)
    # A front that is only just starting again dies of the signal, and that says nothing about the others.
    statuses = [supervisor.ranks[rank].returncode for rank in fronts if supervisor.is_stopping]
    status = statuses[0] if statuses and 0 not in statuses else None
    if status in (130, -_PASSED_AS[signal.SIGINT]):
        raise KeyboardInterrupt
    if status == -signal.SIGTERM:
        signal.raise_signal(signal.SIGTERM)  # a supervisor takes that for a clean end
    if failure:
        raise FabricError(failure)


def on_interrupt(handler: Callable[[], None]) -> None:
    """In a front: call `handler` once for each Ctrl-C, whoever has started this process."""
    signal.signal(_PASSED_AS[signal.SIGINT] if _REPORTS_FD in os.environ else signal.SIGINT, lambda *_: handler())


def report_failure(message: str) -> bool:
    """In a rank: make `run_job` raise `message`. False if something else has started this process."""
    return _report("failure", message)


def report_ready() -> None:
    """In a rank: it is in the job, and serves."""
    _report("ready", True)


def report_loss(rank: int) -> None:
    """In a rank: the job has lost that one. If its process is still there, `run_job` ends it and starts another."""
    _report("lost", rank)


def _report(kind: str, value: object) -> bool:
    if _REPORTS_FD not in os.environ:
        return False
    os.write(int(os.environ[_REPORTS_FD]), json.dumps([int(os.environ["RANK"]), kind, value]).encode() + b"\n")
    return True


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))
        return int(probe.getsockname()[1])


def job_variables(rank: int, world_size: int, port: int) -> dict[str, str]:
    """What a launcher sets for one rank on this machine."""
    numbers = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": world_size, "MASTER_PORT": port}
    return {"MASTER_ADDR": "127.0.0.1"} | {name: str(number) for name, number in numbers.items()}


@contextmanager
def store_file(port: int) -> Iterator[dict[str, str]]:
    """A further variable, with which the ranks meet in a memory file of this process and not at the port.

    torch's TCP store asks the name server about every connection, even on loopback, and a lost answer costs 5 s.
    """
    fd = memory_file("fng-store")
    try:
        os.fchmod(fd, 0o600)
        yield {store_variable(port): f"/proc/{os.getpid()}/fd/{fd}"}
    finally:
        os.close(fd)


def store_variable(port: int) -> str:
    # Named by the port, so that a job which a rank starts does not inherit the store.
    return f"FNG_STORE_{port}"
