"""Running a script or the command on ranks that have already imported the library."""

import io
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from types import GenericAlias
from unittest.mock import patch

import torch

from fluidic_cli import main
from fng.testing import run_ranks

_OPTIONS = {"preload": ["fluidic_expert_fabric", "warmed"], "timeout": 500}


def printed_by_script(ranks, script):
    return _printed_by_forks(ranks, _run_script, script)


def printed_by_fluidic(ranks, *words, **options):
    """For a test that is not about how the command starts its ranks."""
    return _printed_by_forks(ranks, _run_fluidic, list(map(str, words)), **options)


def run_forked(*command, status=0, cwd=None, **variables):
    """As `commands.run`, with the real launcher, which may be `fluidic` or torchrun. It and its ranks are forks.

    So it cannot show a missing import, a variable that a library reads on import, or how the interpreter ends.
    """
    command, place = list(map(str, command)), cwd or os.getcwd()
    with tempfile.NamedTemporaryFile("r") as stdout, tempfile.NamedTemporaryFile("r") as stderr:
        (code,) = run_ranks(1, _launch, command, place, os.environ | variables, stdout.name, stderr.name, **_OPTIONS)
        done = subprocess.CompletedProcess(command, code, stdout.read(), stderr.read())
    assert done.returncode == status, done.stderr
    return done


def _printed_by_forks(ranks, function, argument, **options):
    return "".join(filter(None, run_ranks(ranks, _printed_by, function, argument, **options | _OPTIONS)))


def _printed_by(rank, function, argument):
    with redirect_stdout(io.StringIO()) as text:
        function(argument)
    return text.getvalue()


def _run_script(script):
    os.chdir(script.parent)
    runpy.run_path(str(script), run_name="__main__")


def _run_fluidic(words):
    sys.argv = ["fluidic", *words]
    assert main() == 0


def _launch(_, command, place, variables, *outputs):
    os.chdir(place)
    for number, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), number)
    patch("fng.local.Popen", _Fork).start()
    patch("torch.distributed.elastic.multiprocessing.subprocess_handler.subprocess_handler.Popen", _Fork).start()
    return _Fork(command, variables).wait()


class _Fork:
    """As much of Popen as the two launchers use."""

    __class_getitem__ = classmethod(GenericAlias)

    def __init__(self, args, env, preexec_fn=None, start_new_session=False, **_):
        prepare = os.setsid if start_new_session else preexec_fn
        self._process = multiprocessing.get_context("fork").Process(target=_become, args=(list(args), env, prepare))
        self._process.start()
        self.pid, self.kill = self._process.pid, self._process.kill

    def poll(self):
        return self._process.exitcode

    returncode = property(poll)

    def wait(self, timeout=None):
        self._process.join(timeout)
        return self.returncode


def _become(words, variables, prepare):
    for number in signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT:  # as exec does
        signal.signal(number, signal.SIG_DFL)
    if prepare:
        prepare()
    if "RANK" in variables:
        patch.stopall()  # a rank has threads, so it must not fork
    os.environ.clear()
    os.environ.update(variables)
    # Now, since torch's first call after a fork replaces its pool, and two threads would race to do so.
    torch.set_num_threads(int(variables.get("OMP_NUM_THREADS", 1)))
    while words[0] in (sys.executable, "-P", "-u"):
        del words[0]
    if words[0] == "-m":
        sys.argv = words[1:]
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = words
        sys.path.insert(0, str(Path(words[0]).resolve().parent))
        runpy.run_path(words[0], run_name="__main__")
