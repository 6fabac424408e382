"""Running a script or the command on ranks that have already imported the library."""

import io
import os
import runpy
import sys
from contextlib import redirect_stdout

from fluidic_cli import main
from fng.testing import run_ranks


def printed_by_script(ranks, script):
    return _printed_by_forks(ranks, _run_script, script)


def printed_by_fluidic(ranks, *words, **options):
    """For a test that is not about how the command starts its ranks."""
    return _printed_by_forks(ranks, _run_fluidic, list(map(str, words)), **options)


def _printed_by_forks(ranks, function, argument, **options):
    options |= {"preload": ["fluidic_expert_fabric", "warmed"], "timeout": 500}
    return "".join(filter(None, run_ranks(ranks, _printed_by, function, argument, **options)))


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
