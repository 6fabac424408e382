"""Checks of a program's operations against the reference, which the emulated paths run too."""

import itertools
import random

import torch

from pim_moe_core.torch import PAGE_TOKENS, Program, Ragged, reference


def batch_of(counts, lengths=None, tables=None, ids=None, logit_rows=None):
    lengths, tokens = lengths or counts, sum(counts)
    if tables is None:
        tables = torch.zeros(len(counts), max(lengths) // PAGE_TOKENS + 1)
    return Ragged(
        torch.zeros(tokens, dtype=torch.int64) if ids is None else ids,
        torch.arange(tokens) * 37,
        torch.tensor([0, *itertools.accumulate(counts)], dtype=torch.int32),
        torch.tensor(lengths, dtype=torch.int32),
        tables.int(),
        torch.arange(tokens) if logit_rows is None else torch.tensor(logit_rows, dtype=torch.int64),
    )


def run(program, given, batch=None, pools=()):
    """With these buffers filled, and NaN in all others. Returns the arena."""
    tokens = len(next(iter(given.values())))
    arena = program.arena(tokens)
    arena.memory.fill_(255)
    for view, rows in given.items():
        arena[view].copy_(rows.view(tokens, *view.shape))
    program.run(batch or batch_of([tokens]), pools, None, arena)
    return arena


def assert_close(found, expected, tolerance=1e-5):
    """Relative to the largest value, and beside the rounding to the dtype."""
    scale = expected.abs().max().item() * tolerance
    torch.testing.assert_close(found.double(), expected.double(), rtol=torch.finfo(found.dtype).eps, atol=scale)


def attention_of(spans, heads, group, widths, dtype, window=None, sinks=False, latent=False):
    """What the kernel gives for sequences of (new, all) tokens in shuffled pages, and what the reference gives."""
    torch.manual_seed(0)
    program, (key_width, value_width) = Program(), widths
    query_width, out_width = (key_width + value_width, key_width) if latent else widths
    sizes = ("q", heads * group, query_width), ("k", heads, key_width), ("v", heads, value_width)
    views = [program.buffer(name, count * width).by_heads(width) for name, count, width in sizes]
    out = program.buffer("out", heads * group * out_width).by_heads(out_width)
    settings = {
        "scale": 2 * query_width**-0.5,
        "window": window,
        "sinks": torch.randn(heads * group) if sinks else None,
    }
    program.attend(*views, dtype, out, latent=latent, **settings)

    most = max(length for _, length in spans) // PAGE_TOKENS + 1
    tables = torch.randperm(len(spans) * most).view(-1, most)
    pool = torch.full((tables.numel(), *program.page_shapes[0].page), torch.nan, dtype=dtype)
    given, expected = [], []
    for (count, length), table in zip(spans, tables, strict=True):
        queries, rows = (
            torch.randn(count, heads * group, query_width),
            torch.randn(length, heads, sum(widths)).to(dtype),
        )
        old = torch.arange(length - count)
        pool[table[old // PAGE_TOKENS], :, old % PAGE_TOKENS] = rows[old]
        keys, values = rows.split(widths, -1)
        given.append((queries, keys[len(old) :], values[len(old) :]))
        expected.append(reference.attend(queries, *((rows, keys) if latent else (keys, values)), **settings))
    batch = batch_of(*map(list, zip(*spans, strict=True)), tables)
    arena = run(program, dict(zip(views, map(torch.cat, zip(*given, strict=True)), strict=True)), batch, [pool])
    return arena[out], torch.cat(expected)


def assert_attends_on_seeded_shapes(dtype, seeds):
    for seed in range(seeds):
        draw = random.Random(seed)
        counts = [draw.choice([0, 1, 1, 1, 2, 7, 33, 70]) for _ in range(draw.randint(1, 3))] + [1]
        spans = [(count, count + draw.choice([0, 1, 31, 32, 100, 700])) for count in counts]
        widths = draw.choice([(4, 4), (6, 10), (64, 64), (72, 20), (128, 128)])
        options = {"window": draw.choice([None, 1, 5, 40, 600]), "sinks": seed % 3 == 0, "latent": seed % 4 == 1}
        shape = draw.randint(1, 2), draw.choice([1, 2, 3, 8, 20, 50 if max(counts) < 8 else 4]), widths
        assert_close(*attention_of(spans, *shape, dtype, **options))
