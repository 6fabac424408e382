"""Starting the ranks of a job on this machine."""

import gc
import os
import subprocess
import sys

import psutil
import pytest

import fng
from fng.local import report_failure, run_job

SCRIPT = """
import os, pathlib, signal, sys, time
from fng.local import launched, report_failure
rank = int(os.environ["RANK"])
assert launched()
exec(sys.argv[1])
"""


def run(line, **options):
    run_job([sys.executable, "-c", SCRIPT, line], 3, **options)


def test_each_rank_gets_its_seat(tmp_path):
    run(f"pathlib.Path({str(tmp_path)!r}, str(rank)).write_text(os.environ['WORLD_SIZE'])")
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"0": "3", "1": "3", "2": "3"}


@pytest.mark.quick
@pytest.mark.parametrize(
    ("failure", "message"),
    [
        ("sys.exit(3)", "Rank 1 exited with status 3"),
        ("signal.raise_signal(9)", "Rank 1 was ended by signal 9"),
        ("report_failure('Grüße\\nzwei')", "^Grüße\nzwei$"),
    ],
)
def test_the_first_failure_ends_all_and_leaves_no_process_or_file(failure, message):
    gc.collect()  # or it might close an earlier test's files meanwhile
    before = set(psutil.Process().children()), len(os.listdir("/proc/self/fd"))
    with pytest.raises(fng.FabricError, match=message):
        run(f"{failure} if rank == 1 else None; time.sleep(1000)")
    assert (set(psutil.Process().children()), len(os.listdir("/proc/self/fd"))) == before


def test_only_a_spare_rank_may_be_killed():
    run("rank == 2 and signal.raise_signal(9)", spare=[2])
    with pytest.raises(fng.FabricError, match="Rank 2 was ended"):
        run("rank == 2 and signal.raise_signal(9)", spare=[1])


def test_a_spare_rank_may_leave():
    run("rank == 2 and sys.exit(75)", spare=[2])
    with pytest.raises(fng.FabricError, match="Rank 2 has left"):
        run("rank == 2 and sys.exit(75)")


@pytest.mark.parametrize(
    ("handler", "number", "status"),
    [("on_interrupt(sys.exit)", 2, 0), ("on_interrupt(lambda: os._exit(130))", 2, -2), ("0", 2, -2), ("0", 15, -15)],
)
def test_a_signal_goes_to_rank_0_and_ends_the_parent_as_it_ends_that(handler, number, status):
    line = f"from fng.local import on_interrupt; {handler}; print(flush=True); time.sleep(1000)"
    command = [sys.executable, "-c", SCRIPT, line]
    program = f"from fng.local import run_job; run_job({command!r}, 1, fronts=[0])"
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        parent.send_signal(number)
        assert parent.wait(60) == status


RESTARTED = """
from fng.local import report_loss, report_ready
lives = pathlib.Path(folder, str(rank))
lives.write_text(text := lives.read_text() + "x" if lives.exists() else "x")
if rank == 1 and len(text) in (2, 3):
    sys.exit(report_failure("It is not ready.") + 2)
report_ready()
if rank == 1 and len(text) == 1:
    while len(list(lives.parent.glob("ready*"))) < 2:
        time.sleep(0.01)
    time.sleep(0.2), signal.raise_signal(9)
rank != 1 and pathlib.Path(folder, f"ready{rank}").touch()
while not (last := pathlib.Path(folder, "2")).exists() or last.read_text() != "xx":
    time.sleep(0.05)
    if rank == 1 and len(text) == 4:
        text = ""
        report_loss(2)
"""


def test_ranks_start_again_after_growing_pauses_and_so_does_one_that_the_job_has_lost(tmp_path, capfd):
    run(f"folder = {str(tmp_path)!r}{RESTARTED}", restart=[1, 2], spare=[1, 2])
    assert {file.name: len(file.read_text()) for file in tmp_path.glob("?")} == {"0": 1, "1": 4, "2": 2}
    lines = capfd.readouterr().err.splitlines()
    assert [line.rpartition(" in ")[2] for line in lines] == ["0.25 s.", "0.5 s.", "1 s.", "0.25 s."]
    assert lines[1].startswith("Rank 1 has failed. It is not ready.")


def test_a_command_that_cannot_start_and_a_process_that_nobody_started():
    with pytest.raises(fng.SetupError, match="Cannot start 2 ranks"):
        run_job(["/no/such/program"], 2)
    assert not report_failure("Nobody listens.")
