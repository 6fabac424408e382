"""The engine's requests: who gets them, what else they carry, and how a peer's are checked."""

import ctypes
import struct
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fng
from exchanges import ask, batch, multiplied, open_exchange
from seats import on_threads

LETTER = struct.Struct("QqQQQq")
GOOD = {"kind": 0, "count": 1, "span": 2**36, "layer": 0, "variant": 0, "refuses": -1}
KEYS_AT = 2 * 2 * 1088 + 64  # after the ballots and a header
SLOTS = 320  # the bytes for each source, at the end of a heap


def serve_against(changes, key=0, signal=1):
    """Rank 1 writes a request by hand. Returns the rows that rank 0 has computed, or its error."""

    def rank(seat):
        exchange = open_exchange(seat)
        if seat.rank == 1:
            grid, line = exchange.grid, exchange.grid.heap_bytes - SLOTS
            grid.put(fng.address(0, KEYS_AT), struct.pack("qq", key, -1))
            grid.put(fng.address(0, line), LETTER.pack(*(GOOD | changes).values()))
            grid.signal(fng.address(0, line + LETTER.size), signal)
            return grid.leave(RuntimeError("done")) if written.wait(30) else None
        try:
            exchange.grid.wait(exchange.grid.heap_bytes - SLOTS + LETTER.size, 1, source=1)
            with exchange.call(serving=True):
                exchange.request(torch.ones(1, 5), torch.tensor([[2, -1]]), torch.ones(1, 2), 0)
                raise KeyboardInterrupt  # which waits for nobody
        except KeyboardInterrupt:
            return exchange.counters().received_per_key[0]
        except fng.FabricError as error:
            return error
        finally:
            written.set()

    written = threading.Event()
    return on_threads(2, rank)[0]


def test_the_handwritten_request_is_a_good_one():
    assert serve_against({}) == 1


@pytest.mark.quick
@pytest.mark.parametrize(
    "arguments",
    [
        ({"count": 0},),
        ({"count": -1},),
        ({"count": 5},),
        ({"kind": 2},),
        ({"kind": 1, "count": 2**40},),
        ({}, 1),
        ({}, 7),
        ({}, -2),
        ({}, 0, 2),
    ],
    ids=str,
)
def test_a_damaged_request_is_refused(arguments):
    assert "Rank 1 sent a chunk that does not fit" in str(serve_against(*arguments))


def test_a_request_of_another_span_is_left_alone():
    assert serve_against({"span": 2**36 + 1}) == 0


@pytest.mark.parametrize("layer", [3, 2**63])
def test_a_layer_that_does_not_exist_is_refused(layer):
    assert f"A peer sent rows for layer {layer}" in str(serve_against({"layer": layer}))


def test_a_handler_gets_the_variant_and_only_the_ranks_with_a_key_are_asked():
    def rank(seat):
        exchange, seen = open_exchange(seat), []
        layer = exchange.add_layer(lambda rows, keys, weights, variant: seen.append((keys.tolist(), variant)) or rows)
        if seat.rank == 0:
            y = exchange.request(torch.ones(1, 5), torch.tensor([[2, 7]]), torch.ones(1, 2), layer, 2**64 - 1, 7)
            assert torch.equal(y, torch.ones(1, 5))
        exchange.close()
        return seen

    assert on_threads(3, rank) == [[], [], [([[12, -1]], 2**64 - 1)]]


@pytest.mark.quick
def test_messages_go_between_rows_and_may_be_refused():
    def rank(seat):
        exchange, peer = open_exchange(seat), 1 - seat.rank
        exchange.responders["reverse"] = lambda question, most: None if question == b"no" else question[::-1]
        exchange.responders["most"] = lambda question, most: bytes(most)
        with exchange.call(serving=True):
            assert exchange.ask(peer, "reverse", b"a\0b") == b"b\0a"
            ask(exchange, seat.rank, 9)
            assert exchange.ask(peer, "reverse", b"") == b""
            assert exchange.ask(peer, "reverse", b"no") is exchange.ask(peer, "unknown", b"") is None
            most = len(exchange.ask(peer, "most", b""))
            for rank, question in (seat.rank, b""), (2, b""), (peer, bytes(most)):
                with pytest.raises(ValueError, match=f"another rank, in at most {most} bytes"):
                    exchange.ask(rank, "reverse", question)
        exchange.close()

    on_threads(2, rank)


@ctypes.CFUNCTYPE(
    ctypes.c_void_p,
    *[ctypes.c_void_p] * 4,
    ctypes.POINTER(ctypes.c_int64),
    ctypes.c_int64,
    ctypes.c_int64,
    ctypes.c_void_p,
)
def copy_rows(context, rows, keys, weights, ends, batches, width, sums):
    ctypes.memmove(sums, rows, ends[batches - 1] * 5 * 4)
    return context


def test_a_native_handler_takes_the_plain_variant_of_its_own_keys_until_it_is_bypassed():
    def rank(seat):
        exchange, pointer = open_exchange(seat), ctypes.cast(copy_rows, ctypes.c_void_p).value
        layer = exchange.add_layer(lambda rows, *_: -rows, lambda: fng.NativeHandler(pointer, 0, 13, None))

        def sign(key, variant=0):
            return exchange.request(torch.ones(3, 5), torch.tensor([[key, -1]] * 3), torch.ones(3, 2), layer, variant)

        signs = [sign(1), sign(0), sign(3), sign(1, variant=1)]
        with exchange.call(serving=True):
            exchange.bypass_native_handlers()
            signs.append(sign(seat.rank))
        signs.append(sign(seat.rank))
        exchange.close()
        return [each.mean().item() for each in signs]

    assert on_threads(2, rank) == [[1, 1, -1, -1, -1, 1]] * 2


def test_a_native_handler_that_fails_leaves_no_peer_waiting():
    def rank(seat):
        exchange, pointer = open_exchange(seat), ctypes.cast(copy_rows, ctypes.c_void_p).value
        reason = ctypes.create_string_buffer(b"no memory")
        layer = exchange.add_layer(
            None, lambda: fng.NativeHandler(pointer, ctypes.addressof(reason) * seat.rank, 99, None)
        )
        with pytest.raises(fng.FabricError, match="Rank 1 cannot compute layer 3: no memory"):
            ask(exchange, 0, 9, layer) if seat.rank == 0 else exchange.serve()

    on_threads(2, rank)


@pytest.mark.quick
def test_many_threads_of_all_ranks_share_a_service_and_calls_in_step_follow():
    def rank(seat):
        exchange = open_exchange(seat)
        for turn in range(3):
            with exchange.service(), ThreadPoolExecutor(4) as pool:
                list(pool.map(lambda seed: ask(exchange, seed, seed % 11, seed % 3), range(40 * (seat.rank + turn))))
            x, keys, weights = batch(turn, 9)
            received, receipt = exchange.dispatch(x, keys, weights)
            assert torch.equal(exchange.combine(multiplied(1, *received), receipt), x * (keys >= 0).sum(1, True))
        exchange.close()

    on_threads(3, rank)


def test_a_service_computes_waiting_requests_together_and_refuses_only_those_that_it_must():
    busy, waiting, batches = threading.Event(), threading.Barrier(4), []

    def no_owners(lost, refused):
        waiting.wait(30)  # or the end of the job could come before the others' answers

    class Refusing(fng.Directory):
        def refusal(self, local_keys):
            batches.append(local_keys[:, 0].tolist())
            if len(batches) == 1:
                busy.set()
                for source in 2, 3:  # until their requests lie in the heap
                    self.grid.wait(self.grid.heap_bytes - SLOTS * (4 - source) + LETTER.size, 1, source=source)
            return 4 if 14 in local_keys else None

    def rank(seat):
        exchange = open_exchange(seat)
        if seat.rank == 0:
            exchange.directory = Refusing()
            exchange.directory.grid = exchange.grid
        try:
            with exchange.service():
                if seat.rank > 0:
                    assert seat.rank == 1 or busy.wait(30)
                    keys = torch.tensor([[4 * (seat.rank == 3), -1]])
                    exchange.directory.owners = no_owners
                    assert exchange.request(torch.ones(1, 5), keys, torch.ones(1, 2), 0).all()
                waiting.wait(30)
        except fng.FabricError as error:
            return str(error)

    assert "These refused: rank 0 for id 4" in on_threads(4, rank)[3]
    assert [sorted(each) for each in batches] == [[10], [10, 14], [10]]


def test_a_call_that_an_error_in_step_has_left_alone_raises_at_once():
    def rank(seat):
        exchange = open_exchange(seat)
        if seat.rank == 1:
            with pytest.raises(ValueError, match="has the id 9"):
                exchange.dispatch(torch.ones(1, 5), torch.tensor([[9, 9]]), torch.ones(1, 2))
        with pytest.raises(fng.OutOfStep, match="Rank 1 has ended its calls in step, while rank 0 makes a serving"):
            ask(exchange, 0, 9)

    on_threads(2, rank)
