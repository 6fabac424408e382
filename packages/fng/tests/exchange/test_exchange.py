"""The exchange against a plain model of it. Data movement and the order of sums are exact."""

import random
import time

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fng
from exchanges import KEYS, ask, batch, multiplied, open_exchange, owned
from fng.torch import Exchange, launcher_rendezvous
from seats import on_threads, run_ranks


def step(exchange, seed, tokens):
    x, keys, weights = batch(seed, tokens)
    received, receipt = exchange.dispatch(x, keys, weights)
    assert torch.equal(exchange.combine(multiplied(1, *received), receipt), x * (keys >= 0).sum(1, True))


@pytest.mark.quick
@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.integers(0, 40), min_size=1, max_size=5),
    st.sampled_from([1, 7, 64, 1031]),
    st.integers(1, 4),
    st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    st.sampled_from([1, 3, 100]),
)
def test_dispatch_and_combine_equal_the_plain_model(tokens, width, per_row, dtype, capacity):
    ranks = len(tokens)
    batches = [batch(rank, count, width, per_row, dtype) for rank, count in enumerate(tokens)]

    def partial(rows, rank):
        return rows * (-3.3) ** rank

    def rank(seat):
        exchange = open_exchange(seat, width, per_row, dtype, capacity)
        received, receipt = exchange.dispatch(*batches[seat.rank])
        y = exchange.combine(partial(received.rows, seat.rank), receipt)
        exchange.close()
        return received, y, exchange.counters()

    for me, (received, y, counters) in enumerate(on_threads(ranks, rank)):
        x, keys, weights = (torch.cat(parts) for parts in zip(*batches, strict=True))
        here = owned(keys, me, ranks)
        assert torch.equal(received.rows, x[here.any(1)])
        assert torch.equal(received.keys, torch.where(here, keys + 10, -1)[here.any(1)])
        assert torch.equal(received.weights, (weights * here)[here.any(1)])
        assert counters.received_per_key == keys[here].bincount(minlength=KEYS).tolist()

        x, keys, _ = batches[me]
        expected = torch.zeros(x.shape)
        for peer in range(ranks):
            expected += partial(x, peer).float() * owned(keys, peer, ranks).any(1, True)
        assert torch.equal(y, expected.to(dtype))
        assert counters.sent_per_key == keys[keys >= 0].bincount(minlength=KEYS).tolist()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_16_bit_value_is_added_as_torch_does(dtype):
    torch.manual_seed(0)
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    parts = [values.expand(3, -1), torch.stack([values, values.roll(1), values[torch.randperm(2**16)]])]

    def rank(seat):
        exchange = open_exchange(seat, 2**16, 2, dtype)
        tokens = 3 * (seat.rank == 0)
        _, receipt = exchange.dispatch(parts[0][:tokens], torch.tensor([0, 1]).expand(tokens, 2), torch.ones(tokens, 2))
        y = exchange.combine(parts[seat.rank], receipt)
        exchange.close()
        return y

    expected = (parts[0].float() + parts[1].float()).to(dtype)
    torch.testing.assert_close(on_threads(2, rank)[0], expected, rtol=0, atol=0, equal_nan=True)


def send_far_rows(rank):
    exchange = open_exchange(launcher_rendezvous(30), 7168, 1, torch.bfloat16)
    x = torch.empty(300_001, 7168, dtype=torch.bfloat16)  # only two rows are ever touched
    keys = torch.full((len(x), 1), -1)
    for row in (150_000, 300_000):
        x[row], keys[row] = row // 150_000 + 2 * rank, 1 - rank
    rows = exchange.dispatch(x, keys, torch.ones(len(x), 1))[0].rows
    exchange.close()
    return rows.unique(dim=1).tolist()


def test_dispatch_reaches_rows_past_32_bit_offsets():
    assert run_ranks(2, send_far_rows) == [[[3], [4]], [[1], [2]]]


def random_program(rank, seed):
    """All ranks draw the same plan, and each its own sizes, layers and delays."""
    plan, own = random.Random(seed), random.Random(seed * 100 + rank)
    exchange = open_exchange(launcher_rendezvous(30))

    def size():
        if own.random() < 0.1:
            time.sleep(own.random() / 500)
        return own.getrandbits(30), own.choice([0, 1, 3, 17])

    for _ in range(400):
        match plan.choice(["step", "dispatches", "call", "uneven calls", "serve", "bad step"]):
            case "step":
                step(exchange, *size())
            case "dispatches":  # combined in reverse, but for the first, which never is
                batches = [batch(*size()) for _ in range(3)]
                sent = [(x, keys, *exchange.dispatch(x, keys, weights)) for x, keys, weights in batches]
                for x, keys, received, receipt in sent[:0:-1]:
                    assert torch.equal(
                        exchange.combine(multiplied(1, *received), receipt), x * (keys >= 0).sum(1, True)
                    )
            case "call":
                with exchange.call(serving=True):
                    for _ in range(own.randrange(4)):
                        ask(exchange, *size(), own.randrange(3))
            case "uneven calls":
                for _ in range(own.randrange(4)):
                    ask(exchange, *size(), own.randrange(3))
                exchange.serve()
            case "serve":
                exchange.serve()
            case "bad step" if plan.randrange(exchange.grid.world_size) == rank:
                with pytest.raises(ValueError, match="Token 0 has the id 7"):
                    exchange.dispatch(torch.ones(1, 5), torch.tensor([[0, KEYS]]), torch.ones(1, 2))
            case "bad step":
                with pytest.raises(fng.StepAborted, match="Token 0 has the id 7"):
                    step(exchange, *size())
    for _ in range(rank):  # the lower ranks are already closing
        ask(exchange, *size())
    exchange.close()
    return exchange.grid.lost


@pytest.mark.quick
@pytest.mark.parametrize(("ranks", "seed"), [(2, 1), (3, 2), (3, 3), (5, 4)])
def test_any_mix_of_calls_gives_the_right_sums(ranks, seed):
    assert run_ranks(ranks, random_program, seed) == [()] * ranks


def test_a_rank_that_closes_early_serves_through_the_others_serves():
    def rank(seat):
        exchange = open_exchange(seat)
        for turn in range(3 * (seat.rank > 0)):
            ask(exchange, turn, 9)
            exchange.serve()
        exchange.close()

    on_threads(3, rank)


def test_exchanges_that_close_together_all_serve():
    def rank(seat):
        exchanges = [open_exchange(seat), open_exchange(seat)]
        for turn in range(6 * seat.rank):
            ask(exchanges[turn % 2], turn, 9)
        Exchange.close_together(exchanges)

    on_threads(2, rank)


def combine_the_second(exchange, first):
    sent = [exchange.dispatch(*batch(seed, 3)) for seed in range(2)]
    received, receipt = sent[not first]
    exchange.combine(received.rows, receipt)


@pytest.mark.parametrize(
    ("calls", "message"),
    [
        ((lambda e: step(e, 0, 3), lambda e: ask(e, 0, 3)), "makes a serving call"),
        ((lambda e: step(e, 0, 3), lambda e: e.serve()), "Rank"),
        ((lambda e: step(e, 0, 3), lambda e: e.close()), "Rank"),
        ((lambda e: [step(e, 0, 3), step(e, 0, 3)], lambda e: [step(e, 0, 3), e.serve()]), "has ended its calls"),
        ((lambda e: step(e, 0, 3), lambda e: [e.dispatch(*batch(0, 3)) for _ in range(2)]), "combines"),
        ((lambda e: e.dispatch(*batch(0, 3), layer=4), lambda e: e.dispatch(*batch(0, 3), layer=5)), "runs layer 4"),
        ((lambda e: combine_the_second(e, True), lambda e: combine_the_second(e, False)), "combines with another"),
    ],
)
def test_ranks_out_of_step_all_raise(calls, message):
    def rank(seat):
        with pytest.raises(fng.OutOfStep, match=f"{message}.*Make the same calls"):
            calls[seat.rank](open_exchange(seat))

    on_threads(2, rank)


def test_a_timeout_names_peer_and_phase_and_reaches_the_slow_rank():
    def rank(seat):
        exchange = open_exchange(seat, step_timeout=1)
        received, receipt = exchange.dispatch(*batch(0, 3))
        while seat.rank == 1 and not exchange.grid.lost:
            time.sleep(0.05)
        with pytest.raises((fng.StepTimeout, fng.RankLost)[seat.rank], match="waited 1 s for rank 1 to combine"):
            exchange.combine(received.rows, receipt)

    on_threads(2, rank)


def test_a_handler_that_raises_leaves_no_peer_waiting():
    def rank(seat):
        exchange = open_exchange(seat)
        layer = exchange.add_layer(lambda rows, *_: rows * (1 / (1 - seat.rank)))
        with pytest.raises((fng.RankLost, ZeroDivisionError)[seat.rank], match="division by zero"):
            ask(exchange, 0, 9, layer) if seat.rank == 0 else exchange.serve()

    on_threads(2, rank)


def test_a_heap_too_small_for_one_row_says_what_is_needed():
    row_format = fng.RowFormat(1000, 2, "float32")
    least = row_format.heap_bytes(2, 1)
    assert row_format.capacity(2, least) == 1
    with pytest.raises(ValueError, match=f"at least {least}"):
        row_format.capacity(2, least - 1)


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
def test_a_rank_that_is_alone_goes_on_after_any_error(error):
    def fail(*_):
        raise error

    exchange = open_exchange(fng.Rendezvous(fng.MemoryStore(), 0, 1))
    layer = exchange.add_layer(fail)
    for go_on in (ask, step):
        with pytest.raises(error):
            ask(exchange, 0, 3, layer)
        go_on(exchange, 0, 3)


def test_a_generator_that_is_dropped_ends_its_call_in_good_order():
    def stream(exchange):
        with exchange.call(serving=True):
            while True:
                yield ask(exchange, 0, 3)

    def rank(seat):
        exchange = open_exchange(seat)
        answers = stream(exchange)
        next(answers)
        answers.close()
        step(exchange, 0, 3)
        exchange.close()

    on_threads(2, rank)
