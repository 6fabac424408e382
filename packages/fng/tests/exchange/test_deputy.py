"""A rank whose caller is blocked in the middle of a serving call still answers."""

import random
import threading
import time
from contextvars import ContextVar

import pytest
import torch

import fng
from exchanges import ask, open_exchange
from seats import on_threads


@pytest.mark.quick
@pytest.mark.parametrize("ranks", [2, 3])
def test_ranks_may_wait_for_each_other_between_their_requests(ranks):
    def rank(seat):
        exchange, draw = open_exchange(seat), random.Random(seat.rank)
        for call in range(3):
            with exchange.call(serving=True):
                for turn in range(4):
                    # Uneven numbers of requests and chunks, so that the first to finish is still needed.
                    for layer in range(draw.randrange(4)):
                        ask(exchange, call + turn, draw.randrange(40), layer)
                    barrier.wait(60)
        exchange.close()

    barrier = threading.Barrier(ranks)
    on_threads(ranks, rank)


def test_the_caller_may_come_back_while_its_deputy_answers_and_nothing_is_computed_twice():
    def rank(seat):
        exchange, draw = open_exchange(seat), random.Random(0)
        with exchange.call(serving=True):
            while not done.is_set():
                if seat.rank == 1:
                    time.sleep(draw.uniform(0.09, 0.15))
                    rounds.append(None)
                ask(exchange, len(rounds), 9)
                if len(rounds) == 8:
                    done.set()
        exchange.close()
        return exchange.counters()

    done, rounds = threading.Event(), []
    first, second = on_threads(2, rank)
    sent = [a + b for a, b in zip(first.sent_per_key, second.sent_per_key, strict=True)]
    assert sent == [a + b for a, b in zip(first.received_per_key, second.received_per_key, strict=True)]


def test_a_rank_that_is_between_its_calls_answers_nothing():
    def rank(seat):
        exchange = open_exchange(seat, step_timeout=0.5 if seat.rank == 0 else 30)
        barrier.wait(30)
        with pytest.raises(KeyboardInterrupt), exchange.call(serving=True):
            raise KeyboardInterrupt  # which ends the call, and waits for nobody
        barrier.wait(30)
        if seat.rank == 0:
            with pytest.raises(fng.StepTimeout, match="to answer a request"):
                ask(exchange, 0, 9)
        barrier.wait(30)

    barrier = threading.Barrier(2)
    on_threads(2, rank)


def test_a_handler_that_fails_on_the_deputy_tells_both_ranks_why():
    def fail(rows, *_):
        if threading.current_thread() not in callers:
            raise ZeroDivisionError("a bad expert")
        return rows

    def rank(seat):
        exchange = open_exchange(seat)
        layer = exchange.add_layer(fail)
        callers.append(threading.current_thread())
        with pytest.raises(fng.FabricError, match="a bad expert"), exchange.call(serving=True):
            barrier.wait(30)
            try:
                if seat.rank == 0:
                    ask(exchange, 0, 9, layer)
            finally:
                barrier.wait(30)

    barrier, callers = threading.Barrier(2), []
    on_threads(2, rank)


@pytest.mark.parametrize("enabled", [False, True])
def test_the_deputy_computes_in_its_callers_modes_and_context(enabled):
    def note(rows, *_):
        seen.append(((rows @ rows.T).dtype, torch.is_inference_mode_enabled(), torch.is_grad_enabled(), chosen.get()))
        return rows

    def rank(seat):
        exchange = open_exchange(seat)
        layer = exchange.add_layer(note)
        chosen.set(seat.rank)
        with torch.autocast("cpu", torch.bfloat16, enabled), torch.inference_mode(enabled), exchange.call(serving=True):
            barrier.wait(30)
            if seat.rank == 0:
                exchange.request(torch.ones(1, 5), torch.tensor([[1, -1]]), torch.ones(1, 2), layer)
            barrier.wait(30)
        exchange.close()

    barrier, chosen, seen = threading.Barrier(2), ContextVar("chosen"), []
    on_threads(2, rank)
    assert seen == [(torch.bfloat16 if enabled else torch.float32, enabled, False, 1)]
