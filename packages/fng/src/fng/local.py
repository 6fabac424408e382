"""Starting the ranks of a job on this machine. Importing it loads no framework, so a parent starts them at once."""

import ctypes
import ipaddress
import json
import os
import select
import signal
import socket
import subprocess
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from fng._checks import check_count
from fng._errors import FabricError, SetupError

__all__ = [
    "LEFT", "free_port", "is_loopback", "job_variables", "launched", "on_interrupt", "report_failure", "run_job",
    "store_file",
]  # fmt: skip

# The status of a rank that has dropped out. For a spare one, that is no failure.
LEFT = os.EX_TEMPFAIL

# The pipe on which a rank tells the process that started it of its error.
_ERRORS_FD = "FNG_ERRORS_FD"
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
    pass_signals: bool = False,
) -> None:
    """Run `command` as each of `count` ranks, which share the cores, and wait for them. None outlives this call.

    The first failure ends them all, and raises FabricError.

    Args:
        port: where the ranks meet. By default they meet in a memory file.
        spare: the ranks whose kill is no failure, unless the others report it as one.
        pass_signals: leave SIGTERM and Ctrl-C to rank 0. If one ends it, it ends this process too.
    """
    count = check_count("count", count, most=1024)
    parent, prctl = os.getpid(), ctypes.CDLL(None).prctl

    def follow_parent() -> None:
        prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:
            os._exit(1)
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C for all

    defaults = {
        "OMP_NUM_THREADS": str(max(1, len(os.sched_getaffinity(0)) // count)),
        "TORCH_CPP_LOG_LEVEL": "FATAL",
    }
    ranks: list[subprocess.Popen[bytes]] = []
    received: list[int] = []
    with ExitStack() as cleanup:
        errors, writer = os.pipe()
        cleanup.callback(os.close, errors)
        cleanup.callback(os.close, writer)
        shared = defaults | dict(os.environ) | {_ERRORS_FD: str(writer), "GLOO_SOCKET_IFNAME": "lo"}
        if not port:
            port = free_port()
            shared |= cleanup.enter_context(store_file(port))
        cleanup.callback(_end, ranks)
        for number in _PASSED_AS if pass_signals else ():
            cleanup.callback(signal.signal, number, signal.signal(number, lambda got, _: received.append(got)))
        try:
            for rank in range(count):
                variables = shared | job_variables(rank, count, port)
                ranks.append(subprocess.Popen(command, env=variables, pass_fds=[writer], preexec_fn=follow_parent))
        except OSError as error:
            raise SetupError(f"Cannot start {count} ranks: {error}. Check the command, or use fewer.") from error
        failure = _first_failure(ranks, errors, spare, received)
    if pass_signals and ranks[0].returncode in (130, -_PASSED_AS[signal.SIGINT]):
        raise KeyboardInterrupt
    if pass_signals and ranks[0].returncode == -signal.SIGTERM:
        signal.raise_signal(signal.SIGTERM)  # a supervisor takes that for a clean end
    if failure:
        raise FabricError(failure)


def on_interrupt(handler: Callable[[], None]) -> None:
    """In rank 0: call `handler` once for each Ctrl-C, whoever has started this process."""
    signal.signal(_PASSED_AS[signal.SIGINT] if _ERRORS_FD in os.environ else signal.SIGINT, lambda *_: handler())


def report_failure(message: str) -> bool:
    """In a rank: make `run_job` raise `message`. False if something else has started this process."""
    if _ERRORS_FD not in os.environ:
        return False
    os.write(int(os.environ[_ERRORS_FD]), json.dumps(message).encode() + b"\n")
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
    fd = os.memfd_create("fng-store", os.MFD_CLOEXEC)
    try:
        os.fchmod(fd, 0o600)
        yield {store_variable(port): f"/proc/{os.getpid()}/fd/{fd}"}
    finally:
        os.close(fd)


def store_variable(port: int) -> str:
    # Named by the port, so that a job which a rank starts does not inherit the store.
    return f"FNG_STORE_{port}"


def _end(ranks: Sequence[subprocess.Popen[bytes]]) -> None:
    for process in ranks:
        process.kill()
    for process in ranks:
        process.wait()


def _first_failure(
    ranks: list[subprocess.Popen[bytes]], errors: int, spare: Collection[int], received: list[int]
) -> str | None:
    """The others notice a kill of one of the `spare` ranks themselves, and say so if they cannot go on."""
    reports = select.poll()
    reports.register(errors, select.POLLIN)
    while True:
        reports.poll(50)
        while received:
            ranks[0].send_signal(_PASSED_AS[received.pop(0)])
        codes = [process.poll() for process in ranks]
        killed = {rank: _killed(rank, code) for rank, code in enumerate(codes) if code and (code < 0 or code == LEFT)}
        if needed := [rank for rank in killed if rank not in spare or len(killed) == len(ranks)]:
            return killed[needed[0]]
        # A killed rank comes first, because what its peers report is only the consequence.
        if reports.poll(0):
            with open(errors, closefd=False) as lines:
                return " ".join([*list(killed.values())[:1], json.loads(lines.readline())])
        for rank, code in enumerate(codes):
            if code and rank not in killed:
                return f"Rank {rank} exited with status {code}. See its output above."
        if None not in codes:
            return None


def _killed(rank: int, code: int) -> str:
    if code == LEFT:
        return f"Rank {rank} has left the job. See its output above."
    hint = " If the machine ran out of memory, use a smaller model or dtype." * (code == -signal.SIGKILL)
    return f"Rank {rank} was ended by signal {-code} ({signal.strsignal(-code)}).{hint}"
