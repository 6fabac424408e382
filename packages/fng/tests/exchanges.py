"""The exchange that the tests open, and their rows."""

from functools import partial

import torch

import fng
from fng.torch import Exchange, dtype_name

KEYS = 7


def multiplied(factor, rows, local_keys, *_):
    """Each row times its number of keys here."""
    return rows * (local_keys >= 0).sum(1, True).to(rows.device) * factor


def open_exchange(
    seat,
    width=5,
    per_row=2,
    dtype=torch.float32,
    capacity=4,
    step_timeout=30,
    max_tokens=None,
    kind=Exchange,
    host=None,
    **keywords,
):
    """Key k belongs to rank k % ranks, which calls it k + 10."""
    row_format = fng.RowFormat(width, per_row, dtype_name(dtype))
    options = fng.GridOptions(step_timeout=step_timeout, host=host)
    grid = fng.Grid(seat, row_format.heap_bytes(seat.world_size, capacity), options)
    owners = [key % seat.world_size for key in range(KEYS)]
    exchange = kind(
        grid,
        row_format,
        owners,
        [key + 10 if owner == seat.rank else -1 for key, owner in enumerate(owners)],
        max_tokens,
        **keywords,
    )
    for layer in range(3):
        exchange.add_layer(partial(multiplied, layer + 1))
    return exchange


def batch(seed, tokens, width=5, per_row=2, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randint(-99, 99, (tokens, width), generator=generator).to(dtype) / 8
    return (
        x,
        torch.randint(-1, KEYS, (tokens, per_row), generator=generator),
        torch.rand(tokens, per_row, generator=generator),
    )


def ask(exchange, seed, tokens, layer=0):
    x, keys, weights = batch(seed, tokens)
    assert torch.equal(exchange.request(x, keys, weights, layer), x * (keys >= 0).sum(1, True) * (layer + 1))


def owned(keys, rank, ranks):
    return (keys >= 0) & (keys % ranks == rank)


def both_ways(exchange, inputs, device):
    """Every result of a forward and a backward pass, without the spare rows."""
    x, keys, weights = (part.to(device) for part in inputs)
    (rows, local_keys, arrived), receipt = exchange.dispatch(x, keys, weights)
    used = (local_keys >= 0).any(1)
    y = exchange.combine(rows * (exchange.grid.rank + 1), receipt)
    d_sums = exchange.combine_backward(x * 2, receipt)
    assert not rows[~used].any() and not d_sums[~used].any() and not arrived[local_keys < 0].any()
    gradients = [
        *exchange.dispatch_backward(rows, arrived * 3, receipt),
        *exchange.dispatch_backward(None, arrived, receipt),
    ]
    return [each.cpu() for each in (rows[used], local_keys[used], arrived[used], y, d_sums[used], *gradients)]


def round_trip(exchange, inputs):
    received, receipt = exchange.dispatch(*inputs)
    return exchange.combine(received.rows, receipt)


def expected_of(x, keys, _, ranks=2):
    return x * sum(((keys >= 0) & (keys % ranks == rank)).any(1, True) for rank in range(ranks))
