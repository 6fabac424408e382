"""The way back of an exchange, and its torch operators."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fng
from exchanges import batch, open_exchange, owned
from fng.torch import combine, dispatch, launcher_rendezvous
from seats import on_threads, run_ranks


@pytest.mark.quick
@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.integers(0, 40), min_size=1, max_size=5),
    st.sampled_from([1, 7, 1031]),
    st.integers(1, 4),
    st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    st.sampled_from([1, 3, 100]),
    st.sampled_from([None, 40]),
)
def test_gradients_equal_the_plain_model(tokens, width, per_row, dtype, capacity, max_tokens):
    ranks = len(tokens)
    batches = [batch(rank, count, width, per_row, dtype) for rank, count in enumerate(tokens)]
    d_outs = [batch(9 + rank, count, width, per_row, dtype)[0] for rank, count in enumerate(tokens)]

    def rank(seat):
        # The heap is laid out for float32, as it is under autocast.
        exchange = open_exchange(seat, width, per_row, torch.float32, capacity, max_tokens=max_tokens)
        received, receipt = exchange.dispatch(*batches[seat.rank])
        d_sums = exchange.combine_backward(d_outs[seat.rank], receipt)
        # Slots that are elsewhere get a 1 too, which must not come back.
        results = exchange.dispatch_backward(received.rows * (seat.rank + 1), received.weights + 1, receipt)
        exchange.close()
        return d_sums, *results

    for me, (d_sums, d_x, d_weights) in enumerate(on_threads(ranks, rank)):
        arrived = torch.cat(d_outs)[owned(torch.cat([keys for _, keys, _ in batches]), me, ranks).any(1)]
        assert torch.equal(d_sums[: len(arrived)], arrived)
        assert len(d_sums) == (ranks * max_tokens if max_tokens else len(arrived))
        assert not d_sums[len(arrived) :].any()

        x, keys, weights = batches[me]
        parts = ((x * (peer + 1)).float() * owned(keys, peer, ranks).any(1, True) for peer in range(ranks))
        assert torch.equal(d_x, sum(parts).to(dtype))
        assert torch.equal(d_weights, (weights + 1) * (keys >= 0))


def check_operators(rank, max_tokens):
    exchange = open_exchange(launcher_rendezvous(30), max_tokens=max_tokens, step_timeout=200)
    operators, handle = torch.ops.fng, exchange.handle
    x, keys, weights = batch(rank, 9 + rank)
    (rows, _, arrived), (keys, origins, ticket) = exchange.dispatch(x, keys, weights)

    def leaf(tensor):
        return tensor.clone().requires_grad_()

    for operator, arguments in [
        (operators.dispatch, (leaf(x), keys, leaf(weights), handle, -1, exchange.static_rows)),
        (operators.dispatch, (x, keys, leaf(weights), handle, -1, exchange.static_rows)),
        (operators.combine, (leaf(rows), rows, arrived, keys, origins, ticket, handle)),
        (operators.dispatch_backward, (rows, arrived, keys, origins, ticket, handle)),
        (operators.dispatch_backward, (rows, None, keys, origins, ticket, handle)),
        (operators.combine_backward, (x, keys, origins, ticket, handle)),
    ]:
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}
    exchange.close()


@pytest.mark.parametrize("max_tokens", [None, 12])
def test_the_operators_pass_opcheck(max_tokens):
    run_ranks(2, check_operators, max_tokens, timeout=400)


def test_a_receipt_that_no_dispatch_made_is_refused():
    exchange = open_exchange(fng.Rendezvous(fng.MemoryStore(), 0, 1))
    received, receipt = exchange.dispatch(*batch(0, 9))
    for wrong in receipt._replace(origins=receipt.origins + 1), receipt._replace(keys=receipt.keys * 0 - 1):
        with pytest.raises(ValueError, match="not one that dispatch returned"):
            exchange.combine(received.rows, wrong)


def test_a_backward_pass_after_closing_says_so():
    exchange = open_exchange(fng.Rendezvous(fng.MemoryStore(), 0, 1))
    x, keys, weights = batch(0, 9)
    received, receipt = dispatch(exchange, x.requires_grad_(), keys, weights)
    y = combine(exchange, received.rows, received, receipt)
    exchange.close()
    with pytest.raises(fng.FabricError, match="has closed"):
        y.sum().backward()


def mix_up_two_batches(rank, when):
    """They have the same keys, so only their tickets tell them apart."""
    exchange = open_exchange(launcher_rendezvous(30), max_tokens=9, step_timeout=200)
    x, keys, weights = batch(rank, 9)

    def there_and_back(*batches):
        sent = [dispatch(exchange, each, keys, weights) for each in batches]
        return [combine(exchange, received.rows, received, receipt) for received, receipt in sent[:: 1 - 2 * rank]]

    run = torch.compile(there_and_back, backend="aot_eager", fullgraph=True)
    outputs = [run(x.requires_grad_())[0], run(x)[0]]
    with pytest.raises(fng.OutOfStep, match="with one batch"):
        run(x, x * 2) if when == "forward" else outputs[rank].sum().backward()


@pytest.mark.parametrize("when", ["forward", "backward"])
def test_compiled_ranks_that_answer_different_dispatches_are_out_of_step(when):
    run_ranks(2, mix_up_two_batches, when)
