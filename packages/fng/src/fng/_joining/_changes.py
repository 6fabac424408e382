"""One attempt of the live ranks to make the next generation, and the messages that they send for it."""

import hashlib
import json
import queue
import struct
import threading
from collections.abc import Callable
from typing import Any

from fng._board import Store
from fng._errors import FabricError, SetupError
from fng._exchange import BaseExchange
from fng._joining._line import Line
from fng._rendezvous import Rendezvous, rank_names

TOPIC = "fng"
_PIECE = struct.Struct("<i?")  # the sender, and whether it is a message's last
_POLL_SECONDS = 0.002
_FAILED = -1


def change_seat(
    store: Store, rank: int, world_size: int, terms: Any, job_key: bytes, check: Callable[[], None]
) -> Rendezvous:
    key = hashlib.blake2b(terms["id"].encode(), key=job_key, digest_size=32).digest()
    members = tuple(sorted([*terms["members"], *terms["newcomers"]]))
    return Rendezvous(store, rank, world_size, key=key, members=members, is_first=False, check=check)


class Post:
    """JSON messages of any size between the ranks of a service. `handle` gets each, and says whether it agrees."""

    def __init__(self, rank: int, handle: Callable[[int, Any], bool]) -> None:
        self._rank, self._handle = rank, handle
        self._pieces: dict[int, bytes] = {}
        self._sending = threading.Lock()

    def send(self, exchange: BaseExchange, peer: int, message: Any) -> bool:
        text, size = json.dumps(message).encode(), exchange.most_bytes - len(TOPIC) - 1 - _PIECE.size
        with self._sending:
            for start in range(0, len(text), size):
                piece = _PIECE.pack(self._rank, start + size >= len(text)) + text[start : start + size]
                answer = exchange.ask(peer, TOPIC, piece)
        return answer == b"yes"

    def respond(self, piece: bytes, most: int) -> bytes:
        sender, is_last = _PIECE.unpack_from(piece)
        self._pieces[sender] = self._pieces.get(sender, b"") + piece[_PIECE.size :]
        return b"yes" if is_last and self._handle(sender, json.loads(self._pieces.pop(sender))) else b"no"

    def forget(self, rank: int) -> None:
        """A process may have died in the middle of a message."""
        self._pieces.pop(rank, None)


class Change:
    """It is also the meeting's store. Each rank keeps a copy, and the proposer passes on what anyone sets.

    Args:
        exchange: that of the generation which is to be replaced, and over which all messages go.
        terms: its "id", its "proposer", the "members" that are in the job, and the "newcomers", of which there is at
            most one.
        line: the proposer's, to the newcomer.
    """

    def __init__(self, exchange: BaseExchange, post: Post, terms: Any, line: Line | None = None) -> None:
        self.exchange, self.terms, self._post, self._line = exchange, terms, post, line
        self._rank = exchange.grid.rank
        self._others = [rank for rank in terms["members"] if rank != self._rank]
        self._is_proposer = terms["proposer"] == self._rank
        self._values: dict[str, bytes] = {}
        self._outbox: queue.SimpleQueue[dict[str, str]] = queue.SimpleQueue()
        self._verdicts: dict[int, int] = {}  # by rank, the last round in which it has said yes, or _FAILED
        self._failure: str | None = None
        self._ended = threading.Event()
        self._courier = threading.Thread(target=self._pass_on, name="fng-courier", daemon=True)

    def set(self, key: str, value: bytes) -> None:
        self._values[key] = value
        self._outbox.put({key: value.hex()})

    def get(self, key: str) -> bytes | None:
        return self._values.get(key)

    def check(self) -> None:
        grid = self.exchange.grid
        if lost := [rank for rank in self._others if rank in grid.lost]:
            raise SetupError(f"The job has lost {rank_names(lost)} meanwhile.")
        if grid.ended or self._failure or _FAILED in self._verdicts.values():
            raise SetupError(self._failure or "Another rank has called the change off.")

    def take(self, sender: int, message: Any) -> None:
        """On the service's thread."""
        if "verdict" in message:
            self._verdicts[sender] = message["verdict"]
        else:
            self._store(message["values"])

    def invite(self) -> bool:
        """For the proposer. In rising order, so that of two proposers at once only one is refused."""
        return all(self._post.send(self.exchange, rank, {"terms": self.terms}) for rank in self._others)

    def begin(self) -> None:
        self._courier.start()

    def agree(self, has_succeeded: bool) -> bool:
        """Whether all the ranks that are left have succeeded.

        It takes two rounds, since the failure of a rank that is then lost may have reached only some of the others.
        """
        for turn in 1, 2:
            for rank in self._others:
                self._post.send(
                    self.exchange, rank, {"id": self.terms["id"], "verdict": turn if has_succeeded else _FAILED}
                )
            if not has_succeeded:
                return False
            has_succeeded = self._all_say_yes(turn)
        return has_succeeded

    def _all_say_yes(self, turn: int) -> bool:
        grid = self.exchange.grid
        while not grid.ended:
            lost = grid.lost
            lowest = min((self._verdicts.get(rank, 0) for rank in self._others if rank not in lost), default=turn)
            if lowest == _FAILED or lowest >= turn:
                return lowest >= turn
            self._ended.wait(_POLL_SECONDS)
        return False

    def end(self) -> None:
        self._ended.set()
        if self._courier.is_alive():
            self._courier.join()

    def _store(self, values: dict[str, str]) -> None:
        self._values |= {key: bytes.fromhex(text) for key, text in values.items()}
        if self._is_proposer:
            self._outbox.put(values)

    def _pass_on(self) -> None:
        """It makes one more turn after the end, since the newcomer may still lack the last values."""
        is_last = False
        while not is_last:
            is_last = self._ended.wait(_POLL_SECONDS)
            self._with_newcomer(self._listen)
            values: dict[str, str] = {}
            while not self._outbox.empty():
                values |= self._outbox.get()
            if not values:
                continue
            self._with_newcomer(lambda line, values=values: line.send(values))  # type: ignore[misc]
            try:
                for rank in self._others if self._is_proposer else [self.terms["proposer"]]:
                    self._post.send(self.exchange, rank, {"id": self.terms["id"], "values": values})
            except FabricError as error:
                self._failure = str(error)
                return

    def _listen(self, line: Line) -> None:
        while (values := line.poll()) is not None:
            self._store(values)
        line.check()

    def _with_newcomer(self, action: Callable[[Line], None]) -> None:
        """Without it the others may still finish, if they have all that it had to say."""
        try:
            if self._line:
                action(self._line)
        except FabricError as error:
            self._failure, self._line = str(error), None
