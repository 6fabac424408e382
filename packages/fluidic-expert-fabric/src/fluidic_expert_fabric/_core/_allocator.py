"""The C library's allocator."""

import ctypes

_trim = getattr(ctypes.CDLL(None), "malloc_trim", id)


def return_freed_memory() -> None:
    """glibc would keep it."""
    _trim(0)
