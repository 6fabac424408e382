"""`nox -s quick` takes a path through each file of tests, but for those that need more than it may use."""

import pytest

from sources import ROOT

NEED_A_CARD = {"test_cuda_workflows.py", "test_verbs.py", "test_verbs_abi.py"}
NEED_LONG_BUILDS = {"test_cuda_sanitized.py", "test_emulated_paths.py"}


@pytest.mark.quick
def test_every_file_of_a_packages_tests_has_a_quick_one():
    without = {file.name for file in ROOT.glob("packages/*/tests/**/test_*.py") if "mark.quick" not in file.read_text()}
    assert without == NEED_A_CARD | NEED_LONG_BUILDS
