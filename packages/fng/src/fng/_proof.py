"""How ranks prove to each other that they belong to the job, and so come by its key.

Each rank posts a fresh public key. From that and rank 0's, the two derive a key that also depends on the job's secret
and on all that was posted. A message under it is the proof, and rank 0 answers with the job's key. So nothing of an
earlier job fits, and a reader of the store can test no guess at the secret. One who poses as rank 0 can, but pays for
Argon2id with each guess.
"""

import hashlib
import json
import os
import re
import secrets
from collections.abc import Callable, Iterable
from typing import Any

from nacl.exceptions import CryptoError
from nacl.public import Box, PrivateKey, PublicKey
from nacl.pwhash import argon2id
from nacl.secret import Aead

from fng._board import Board
from fng._errors import SetupError
from fng._host import memory_domain
from fng._memory_file import memory_file
from fng._secret import PASS_IT_ON, job_secret, secret_is_set, secret_source

# Waits for these ranks' valid values under a topic, and returns them by rank.
Collect = Callable[[str, Iterable[int], Callable[[Any], bool]], dict[int, Any]]

_HELLO = {"key": str, "world_size": int, "host": str, "has_secret": bool, "pid": int, "fd": int}
# Fixed, since libsodium's own defaults may change: two passes over 64 MiB.
_PASSES, _MEMORY = 2, 64 << 20


class Proof:
    """One rank's part. Until `close`, it also shows the other processes of this user and host which key is its own.

    Args:
        host: the name that the user has given this rank's host, if any.
    """

    def __init__(self, rank: int, world_size: int, host: str | None) -> None:
        self._rank, self._own = rank, PrivateKey.generate()
        key = bytes(self._own.public_key).hex()
        self._badge = memory_file(_badge_name(key))
        self.hello = {
            "key": key,
            "world_size": world_size,
            "host": _digest([memory_domain(), host]).hex(),
            "has_secret": secret_is_set(),
            "pid": os.getpid(),
            "fd": self._badge,
        }

    def close(self) -> None:
        os.close(self._badge)

    def earn_key(self, hellos: dict[int, dict[str, Any]], board: Board, collect: Collect) -> bytes:
        """Collective. Raises unless the other side proves itself too. The first of `hellos` has rank 0's part."""
        transcript, rank, (first, *others) = _digest(list(hellos.values())), self._rank, hellos
        topic = transcript.hex()
        neighbours = all(each["host"] == self.hello["host"] and not each["has_secret"] for each in hellos.values())
        if neighbours:
            board.set(f"{topic}/near/{rank}", near := all(_shows_badge(each, self._badge) for each in hellos.values()))
            neighbours = all(collect(f"{topic}/near", hellos, _is_flag).values()) and near
        # Among neighbours, the kernel has vouched for each public key.
        secret = b"" if neighbours else argon2id.kdf(32, job_secret(rank), transcript[:16], _PASSES, _MEMORY)
        boxes = {
            peer: self._box(peer, hellos[peer], secret, transcript) for peer in ([first] if rank != first else others)
        }

        if rank != first:
            board.set(f"{topic}/proof/{rank}", boxes[first].encrypt(b"", b"proof").hex())
            key = _opened(boxes[first], collect(f"{topic}/key for {rank}", [first], _is_hex)[first], b"key")
            if key is None:
                raise self._refusal(first)
            return key
        for peer, proof in collect(f"{topic}/proof", others, _is_hex).items():
            if _opened(boxes[peer], proof, b"proof") is None:
                raise self._refusal(peer)
        key = secrets.token_bytes(32)
        for peer in others:
            board.set(f"{topic}/key for {peer}/{first}", boxes[peer].encrypt(key, b"key").hex())
        return key

    def _box(self, peer: int, hello: dict[str, Any], secret: bytes, transcript: bytes) -> Aead:
        try:
            shared = Box(self._own, PublicKey(bytes.fromhex(hello["key"]))).shared_key()
        except CryptoError:
            raise self._refusal(peer) from None
        return Aead(hashlib.blake2b(shared + transcript, key=secret, digest_size=32).digest())

    def _refusal(self, peer: int) -> SetupError:
        return SetupError(
            f"Rank {peer} does not have the secret that rank {self._rank} has in {secret_source()}. {PASS_IT_ON} "
            "If you have, a stranger or another job is writing to the store at MASTER_PORT."
        )


def is_hello(value: Any) -> bool:
    if not isinstance(value, dict) or {name: type(field) for name, field in value.items()} != _HELLO:
        return False
    return _is_hex(value["key"]) and len(value["key"]) == 64


def _is_hex(value: Any) -> bool:
    return isinstance(value, str) and bool(re.fullmatch("([0-9a-f]{2}){1,100}", value))


def _is_flag(value: Any) -> bool:
    return isinstance(value, bool)


def _digest(value: Any) -> bytes:
    return hashlib.blake2b(json.dumps(value, sort_keys=True).encode(), digest_size=32).digest()


def _opened(box: Aead, text: str, purpose: bytes) -> bytes | None:
    try:
        return box.decrypt(bytes.fromhex(text), purpose)
    except (CryptoError, ValueError):
        return None


def _badge_name(key: str) -> str:
    return f"fng.rank.{key}"


def _shows_badge(hello: dict[str, Any], own_badge: int) -> bool:
    """Whether a process of this user holds a memory file that is named after the key."""
    try:
        # Opened first, so that name and owner are those of one file.
        file = os.open(f"/proc/{hello['pid']}/fd/{hello['fd']}", os.O_PATH | os.O_CLOEXEC)
    except OSError:
        return False
    try:
        named = os.readlink(f"/proc/self/fd/{file}") == f"/memfd:{_badge_name(hello['key'])} (deleted)"
        # With mounts of their own, strangers could give that name to any file but a memory file.
        theirs, ours = os.fstat(file), os.fstat(own_badge)
        return named and (theirs.st_uid, theirs.st_dev) == (ours.st_uid, ours.st_dev)
    except OSError:
        return False
    finally:
        os.close(file)
