"""However a job ends, no process and no shared memory of it is left, and no peer waits."""

import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import suppress
from pathlib import Path
from shutil import which

import psutil
import pytest

from commands import FLUIDIC, held_port
from fng.local import job_variables


def running(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def eventually(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


class SharedMemory:
    """What one command leaves in /dev/shm, where other programs come and go too.

    The command runs behind `prefix`, which gives it a folder of its own there. Where a mount namespace is not
    allowed, only those files count that `watch` has seen its processes map or hold open.
    """

    def __init__(self, folder, private=True):
        folder.mkdir()
        self.folder, self.seen = folder, set()
        mount = 'mount --bind "$0" /dev/shm && exec "$@"'
        prefix = ["unshare", *["--map-root-user"] * (os.geteuid() != 0), "--mount", "sh", "-c", mount, folder]
        allowed = private and which("unshare") and subprocess.run([*prefix, "true"]).returncode == 0
        self.prefix = prefix if allowed else []

    def watch(self, processes):
        for process in processes:
            self.seen.update(re.findall(r"/dev/shm/.*", Path(f"/proc/{process.pid}/maps").read_text()))
            self.seen.update(file.path for file in process.open_files() if file.path.startswith("/dev/shm/"))

    def left(self):
        return (
            os.listdir(self.folder) if self.prefix else [Path(path).name for path in self.seen if Path(path).exists()]
        )


@pytest.mark.parametrize("private", [True, False])
def test_a_file_that_a_command_leaves_is_found_and_another_programs_is_not(tmp_path, private):
    memory, name = SharedMemory(tmp_path / "shm", private), f"fluidic-test-{uuid.uuid4()}"
    command = [*memory.prefix, "sh", "-c", f"exec 3>/dev/shm/{name}; echo; read line"]
    try:
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
            job.stdout.readline()
            memory.watch([psutil.Process(job.pid)])
        with tempfile.NamedTemporaryFile(dir="/dev/shm"):
            assert memory.left() == [name]
    finally:
        Path("/dev/shm", name).unlink(missing_ok=True)


@pytest.mark.parametrize(
    ("end", "status", "last_line"),
    [
        (lambda job, ranks: os.killpg(job.pid, signal.SIGINT), 130, "fluidic: interrupted"),
        (lambda job, ranks: job.kill(), -signal.SIGKILL, None),
        (lambda job, ranks: ranks[0].kill(), 1, "fluidic: Rank 0 was ended by signal 9"),
    ],
    ids=["ctrl-c", "kill the command", "kill the rank with the prompt"],
)
def test_nothing_outlives_the_command(tiny_folder, tmp_path, end, status, last_line):
    memory, output, errors = SharedMemory(tmp_path / "shm"), tmp_path / "output", tmp_path / "errors"
    endless = "--max-new-tokens", "100000", "--temperature", "5"
    with open(output, "w") as stdout, open(errors, "w") as stderr:
        job = subprocess.Popen(
            [*memory.prefix, FLUIDIC, "generate", tiny_folder, "--prompt", "Hi", "--ranks", "2", *endless],
            stdout=stdout,
            stderr=stderr,
            process_group=0,
            # A shell starts background jobs, and so these tests, with Ctrl-C ignored.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
    try:
        eventually(lambda: output.stat().st_size or job.poll() is not None)
        ranks = sorted(psutil.Process(job.pid).children(), key=lambda rank: rank.environ()["RANK"])
        # A heap has no name, so it lives exactly as long as the processes that map it.
        assert [Path(f"/proc/{rank.pid}/maps").read_text().count("/memfd:fng-") for rank in ranks] == [3, 3]
        memory.watch([psutil.Process(job.pid), *ranks])
        end(job, ranks)
        assert job.wait(60) == status
        eventually(lambda: not any(map(running, ranks)))
    finally:
        job.kill()
    assert not memory.left()
    assert "Traceback" not in errors.read_text()
    assert errors.read_text().count("fluidic: ") == bool(last_line)
    assert errors.read_text().splitlines()[-1].startswith(last_line or "")


def test_the_command_outlives_a_rank_that_only_serves(tiny_folder):
    command = [FLUIDIC, "generate", tiny_folder, "--prompt", "Hi", "--ranks", "2", "--max-new-tokens", "100000"]
    with subprocess.Popen([*command, "--temperature", "5"], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as job:
        try:
            job.stdout.read(1)
            max(psutil.Process(job.pid).children(), key=lambda rank: rank.environ()["RANK"]).kill()
            assert any(b"Rank 0 goes on. Rank 1 is lost" in line for line in job.stderr)
            written = len(job.stdout.read1(1 << 20))
            assert written and len(job.stdout.read(200)) == 200
        finally:
            job.kill()


SCRIPT = """
import multiprocessing.util  # so that its handler for the exit runs after that of torch's operators
import logging, sys, torch, fluidic_expert_fabric as fef
logging.basicConfig(stream=sys.stdout, format="%(message)s")
model = fef.from_pretrained(sys.argv[1], step_timeout=60, native=False)
if fef.rank(model) == 0:
    exec(sys.argv[2])
tokens = model.generate(torch.ones(1, 3, dtype=torch.long), max_new_tokens=20)
print(tokens.shape[1], "tokens, lost", fef.stats(model).lost_ranks)
"""


@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        ("sys.exit()", "23 tokens, lost ()"),
        ("1 / 0", "Rank 1 goes on. Rank 0 left the job. ZeroDivisionError: division by zero\n23 tokens, lost (0,)"),
    ],
)
def test_a_script_serves_at_a_normal_exit_and_tells_its_peer_of_a_crash(tiny_folder, ending, expected):
    with held_port() as port:
        ranks = [
            subprocess.Popen(
                [sys.executable, "-c", SCRIPT, tiny_folder, ending],
                env=os.environ | job_variables(rank, 2, port) | {"OMP_NUM_THREADS": "1", "TEST_FULL_EXIT": "1"},
                stdout=subprocess.PIPE,
                text=True,
            )
            for rank in range(2)
        ]
        assert [rank.communicate(timeout=300)[0] for rank in ranks][1].startswith(expected)
