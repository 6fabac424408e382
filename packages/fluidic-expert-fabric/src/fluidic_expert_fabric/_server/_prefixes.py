"""The cache of prefixes: whole pages stay after their sequence has ended, until their room is needed."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Sequence

from fluidic_expert_fabric._model import PagePool


def key_of(before: bytes, ids: Sequence[int]) -> bytes:
    """Names a page by its tokens and all earlier ones. Nobody can make two alike, and so read another's cache."""
    return hashlib.sha256(before + array("i", ids).tobytes()).digest()


class Prefixes:
    """Hands out `size` pages of `pool`. It holds each page that has a key, and gives up the longest unused first."""

    def __init__(self, pool: PagePool, size: int) -> None:
        self.size, self._page_pool = size, pool
        self._pages: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()

    @property
    def room(self) -> int:
        """The pages that no sequence holds."""
        return self.size - self._page_pool.pages_in_use + len(self._idle)

    def take(self, count: int, keys: Sequence[bytes] = ()) -> tuple[list[int], int] | None:
        """`count` pages, and how many at their start have the first `keys` already. None if there is no room."""
        found = []
        for key in keys:
            if (page := self._pages.get(key)) is None:
                break
            found.append(page)
        if (fresh := count - len(found)) > self.room - sum(page in self._idle for page in found):
            return None
        self._page_pool.hold(found)
        for page in found:
            self._idle.pop(page, None)
        while self.size - self._page_pool.pages_in_use < fresh:
            page, _ = self._idle.popitem(last=False)
            del self._pages[self._keys.pop(page)]
            self._page_pool.release([page])
        return found + self._page_pool.take(fresh), len(found)

    def publish(self, key: bytes, page: int) -> None:
        if key not in self._pages:
            self._pages[key], self._keys[page] = page, key
            self._page_pool.hold([page])

    def release(self, pages: Sequence[int]) -> None:
        self._page_pool.release(pages)
        # From the end, since a page is of no use without those before it.
        for page in reversed(pages):
            if page in self._keys and not self._page_pool.is_shared(page):
                self._idle[page] = None
