"""Running the `fluidic` command and torchrun as a user would."""

import os
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
# Granite's own instruction has today's date. On some days a router then ties, and rounding chooses the expert.
SYSTEM = (
    "You are a helpful assistant. Give your answer in whole sentences, keep to what was asked, and say so if you do "
    "not know. Add no greeting, and no remarks of your own on other matters."
)
FLUIDIC = str(Path(sys.executable).with_name("fluidic"))


def torchrun(ranks):
    return [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]


@contextmanager
def held_port():
    """A port that Linux gives to no other program by chance, but at which a rank may listen."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("", 0))
        yield holder.getsockname()[1]


def run(*command, status=0, **variables):
    done = subprocess.run(
        list(map(str, command)), env=os.environ | variables, capture_output=True, text=True, timeout=500
    )
    assert done.returncode == status, done.stderr
    return done


def only_error(done):
    """The one line that the command printed about its failure."""
    assert "Traceback" not in done.stderr
    (line,) = (line for line in done.stderr.splitlines() if line.startswith("fluidic: "))
    return line
