"""JSON values in the job's store, where strangers may read and write too."""

import builtins
import hashlib
import json
from collections.abc import Callable
from typing import Any, Protocol

from fng._errors import SetupError


class Store(Protocol):
    def set(self, key: str, value: bytes) -> None: ...

    def get(self, key: str) -> bytes | None:
        """The value, or None if nobody has set it. It must not wait for one."""


class Shelf:
    """A part of a store, which remembers what it has touched there."""

    def __init__(self, store: Store, prefix: str) -> None:
        self._store, self._prefix, self._touched = store, prefix, builtins.set[str]()

    def set(self, key: str, value: bytes) -> None:
        self._touched.add(key)
        self._store.set(f"{self._prefix}/{key}", value)

    def get(self, key: str) -> bytes | None:
        if value := self._store.get(f"{self._prefix}/{key}"):
            self._touched.add(key)
        return value or None

    def clear(self, store: Store) -> None:
        """Through `store`, since its own connection may be gone. One that cannot delete keeps the keys, but empty."""
        delete = getattr(store, "delete", lambda key: store.set(key, b""))
        for key in list(self._touched):
            delete(f"{self._prefix}/{key}")


class Board:
    """In the open. What is not JSON, or not `valid`, counts as not yet set."""

    def __init__(self, store: Store, prefix: str) -> None:
        self._store, self._prefix = store, prefix

    def set(self, name: str, value: Any) -> None:
        self._write(f"{self._prefix}/{name}", json.dumps(value).encode())

    def get(self, name: str, valid: Callable[[Any], bool] = lambda _: True) -> Any:
        data = self._read(f"{self._prefix}/{name}")
        try:
            value = json.loads(data or b"null")
        except (ValueError, RecursionError):
            return None
        return value if value is not None and valid(value) else None

    def _write(self, name: str, data: bytes) -> None:
        self._store.set(name, data)

    def _read(self, name: str) -> bytes | None:
        return self._store.get(name)


class SealedBoard(Board):
    """Without `key`, nobody can read a value, forge or move one, or tell beforehand where one will lie."""

    def __init__(self, store: Store, prefix: str, key: bytes) -> None:
        # A rank that is alone does not pay for this import.
        from nacl.secret import Aead

        super().__init__(store, prefix)
        self._box = Aead(hashlib.blake2b(b"values", key=key, digest_size=32).digest())
        self._naming_key = hashlib.blake2b(b"names", key=key).digest()

    def _place(self, name: str) -> str:
        return f"{hashlib.blake2b(name.encode(), key=self._naming_key, digest_size=16).hexdigest()}/{name}"

    def _write(self, name: str, data: bytes) -> None:
        self._store.set(self._place(name), bytes(self._box.encrypt(data, name.encode())))

    def _read(self, name: str) -> bytes | None:
        from nacl.exceptions import CryptoError

        sealed = self._store.get(self._place(name))
        try:
            return None if sealed is None else self._box.decrypt(sealed, name.encode())
        except (CryptoError, ValueError):
            raise SetupError(
                "What a rank sent was changed in the job's store. Give each job its own MASTER_PORT, and close that "
                "port to strangers."
            ) from None
