"""Our description of libibverbs against its own header. `nox -s rdma` installs that, and runs this on the host."""

import subprocess
from pathlib import Path

import pytest


@pytest.mark.rdma
def test_layouts_and_constants_equal_the_headers():
    command = ["c++", "-std=c++20", "-fsyntax-only", Path(__file__).with_name("verbs_abi.cpp")]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
