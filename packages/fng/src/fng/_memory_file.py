"""Files that live in memory alone. conda's Python is built for old systems, and so has no `os.memfd_create`."""

import ctypes
import os

_CLOSE_ON_EXEC = 1


def memory_file(name: str) -> int:
    """A new file's descriptor, which the caller closes. `name` shows in /proc."""
    if (file := ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _CLOSE_ON_EXEC)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return int(file)
