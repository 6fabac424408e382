"""Because of this file, pytest lets the tests in the folders below import the helpers beside it."""

import pytest

from fng.cuda import Launch


@pytest.fixture
def launches(monkeypatch):
    """Grows with each CUDA kernel that is queued."""
    found, queue = [], Launch.__call__
    monkeypatch.setattr(Launch, "__call__", lambda *arguments: found.append(1) or queue(*arguments))
    return found
