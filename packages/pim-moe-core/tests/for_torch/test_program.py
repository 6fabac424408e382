"""Each operation of a step against the reference, on every path of this CPU."""

import ctypes
import itertools
from contextlib import contextmanager

import pytest
import torch

from layers import DTYPES
from pim_moe_core import cpu_paths, use_cpu_path
from pim_moe_core.torch import Product, Program, Rule, moe, quantize, reference
from programs import assert_attends_on_seeded_shapes, assert_close, attention_of, batch_of, run

every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


@pytest.fixture(params=cpu_paths())
def path(request):
    with use_cpu_path(request.param):
        yield


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@every_dtype
def test_attention_equals_the_reference(path, dtype):
    assert_attends_on_seeded_shapes(dtype, 24)


@pytest.mark.quick
def test_a_latent_cache_of_deepseeks_size():
    assert_close(*attention_of([(1, 600), (3, 40)], 1, 128, (512, 64), torch.bfloat16, latent=True))


def test_no_bit_depends_on_the_threads():
    torch.manual_seed(0)
    gate_up, down = torch.randn(4, 80, 200).bfloat16(), torch.randn(4, 200, 40).bfloat16()
    layer = torch.randn(170, 200).bfloat16(), torch.randint(4, (170, 2)), torch.rand(170, 2)

    def results(count):
        with threads(count):
            program = Program()
            x, out = program.buffer("x", 200, torch.bfloat16), program.buffer("out", 320)
            program.multiply(x, Product(quantize(gate_up.flatten(0, 1), "int8"), None, out))
            return [
                attention_of([(1, 3000), (50, 90)], 2, 2, (16, 16), torch.bfloat16)[0],
                *(run(program, {x: layer[0][:tokens]})[out] for tokens in (1, 170)),
                *(moe(*(each[:tokens] for each in layer), gate_up, down) for tokens in (1, 170)),
                moe(*layer, gate_up.mT.contiguous().mT, quantize(down, "int8")),
            ]

    for count in 2, 3, 40:
        torch.testing.assert_close(results(count), results(1), rtol=0, atol=0)


@every_dtype
@pytest.mark.parametrize("tokens", [1, 300])
def test_the_operations_on_rows(path, dtype, tokens):
    torch.manual_seed(0)
    program, weight, rates = Program(), torch.randn(300).to(dtype), torch.rand(5)
    x, y = (program.buffer(name, 3 * 310).by_heads(310) for name in "xy")
    outs = [program.buffer(str(i), 3 * width, dtype).by_heads(width) for i, width in enumerate([300, 10, 10, 310])]
    program.normalize(x.split(300)[0], weight, 0.1, outs[0])
    program.angles(rates, 1.5, angles := program.buffer("angles", 10))
    program.rotate(x.split(300)[1], angles, outs[1])
    program.rotate(x.split(300)[1], angles, outs[2], interleaved=True)
    program.swiglu(x, y, outs[3])
    program.copy(outs[3], y, 0.5, adds=True)
    xs, ys = torch.randn(2, tokens, 3, 310)
    arena, turns = run(program, {x: xs, y: ys}), batch_of([tokens]).positions[:, None].float() * rates
    assert_close(arena[outs[0]], reference.normalize(xs[..., :300], weight, 0.1))
    assert_close(arena[outs[1]], 1.5 * reference.rotate(xs[..., 300:], turns))
    assert_close(arena[outs[2]], 1.5 * reference.rotate(xs[..., 300:], turns, interleaved=True))
    assert_close(arena[outs[3]], reference.swiglu(torch.cat((xs, ys), -1).double()))
    assert_close(arena[y], ys + arena[outs[3]].double() / 2)


def values_of(matrix):
    return (matrix if isinstance(matrix, torch.Tensor) else matrix.dequantize()).double()


def random_matrix(rows, depth, format, dtype):
    matrix = torch.randn(rows, depth).to(dtype)
    return quantize(matrix, format) if format else matrix


@every_dtype
@pytest.mark.parametrize("tokens", [1, 5, 150])
def test_matrices_of_several_formats_take_the_same_rows_in_one_pass(path, dtype, tokens):
    torch.manual_seed(0)
    program, sizes = Program(), [(200, "int4"), (33, None), (70, "int8"), (130, "fp8"), (9, "int4"), (64, None)]
    x, xs = program.buffer("x", 256, dtype), torch.randn(tokens, 256).to(dtype)
    products = [
        Product(random_matrix(rows, 256, format, dtype), torch.randn(rows).to(dtype), program.buffer(str(i), rows))
        for i, (rows, format) in enumerate(sizes)
    ]
    program.multiply(x, *products, scale=0.5, adds=True)
    arena = run(program, {x: xs} | {each.out: torch.ones(tokens, each.out.width) for each in products})
    for (matrix, bias, out, *_), (_, format) in zip(products, sizes, strict=True):
        # A packed matrix takes 16-bit rows rounded to 8 bits.
        tolerance = 0.02 if format and dtype != torch.float32 else 1e-5
        assert_close(arena[out][:, 0], 1 + (xs.double() @ values_of(matrix).T + bias) / 2, tolerance)


@pytest.mark.parametrize(("format", "dtype"), [(None, torch.bfloat16), (None, torch.float32), ("int8", torch.float32)])
@pytest.mark.parametrize("tokens", [1, 150])
def test_each_head_takes_its_share_of_a_matrix(path, format, dtype, tokens):
    torch.manual_seed(0)
    program, matrix = Program(), random_matrix(3 * 50, 224, format, dtype)
    widths = ("short", 20, dtype), ("long", 224, dtype), ("up", 224, torch.float32), ("down", 30, torch.float32)
    short, long, up, down = (program.buffer(name, 3 * width, kind).by_heads(width) for name, width, kind in widths)
    program.multiply(short, Product(matrix, None, up, slice(20), transposed=True))
    program.multiply(long, Product(matrix, None, down, slice(20, None)))
    shorts, longs = torch.randn(tokens, 3, 20).to(dtype), torch.randn(tokens, 3, 224).to(dtype)
    arena, shares = run(program, {short: shorts, long: longs}), values_of(matrix).view(3, 50, 224)
    assert_close(arena[up], torch.einsum("thk,hkn->thn", shorts.double(), shares[:, :20]))
    assert_close(arena[down], torch.einsum("thk,hnk->thn", longs.double(), shares[:, 20:]))


@pytest.mark.parametrize(
    "rule",
    [
        Rule(1),
        Rule(8),
        Rule(24),
        Rule(3, normalizes=False),
        Rule(3, sigmoid=True, normalizes=False, scale=2.5),
        Rule(4, sigmoid=True, scale=2.5, bias=torch.linspace(-0.3, 0.3, 24).flip(0), groups=4, kept_groups=2),
    ],
)
def test_routers_choose_as_the_reference_does(rule):
    torch.manual_seed(0)
    program, logits = Program(), torch.randn(200, 24) * 2
    logits[-1, 17] = torch.nan
    ids, weights = program.choose(view := program.buffer("logits", 24), rule)
    arena = run(program, {view: logits})
    found = torch.zeros(200, 24).scatter_add_(1, arena[ids][:, 0], arena[weights][:, 0])
    assert_close(found[:-1], reference.choose(logits[:-1], rule))
    assert found[-1].isnan().any()


def embedder(table, dtype=torch.float32):
    program = Program()
    program.embed(table, dtype, 2, rows := program.buffer("rows", table.shape[1]))
    program.keep(rows)
    program.copy(rows, program.result(table.shape[1], dtype))
    return program


@pytest.mark.parametrize("format", [None, "int8", "fp8"])
def test_a_long_batch_goes_in_passes_and_keeps_its_logit_rows(format):
    table, ids = random_matrix(50, 288, format, torch.bfloat16), torch.randint(50, (7000,))
    for rows in [], [0], [6999], [3, 1749, 1750, 6000], list(range(7000)):
        result = embedder(table, torch.bfloat16).run(batch_of([3000, 4000], ids=ids, logit_rows=rows), [], None)
        assert torch.equal(result, 2 * values_of(table).bfloat16()[ids[rows]])


def test_a_program_reads_its_weights_where_they_lie_and_knows_when_they_move():
    table = torch.nn.Parameter(torch.zeros(4, 4))
    program = embedder(table)
    table.data += 1
    assert program.is_current() and program.run(batch_of([1]), [], None).tolist() == [[2] * 4]
    memory = table.data
    for other in memory.clone(), memory.T, memory[:2], memory.view(torch.int32):
        table.requires_grad_(False).data = other
        assert not program.is_current()


def test_the_relay_gets_each_exchange_and_its_error_ends_the_step():
    class Relay:
        context, layers = 7, []

        @ctypes.CFUNCTYPE(ctypes.c_bool, *[ctypes.c_int64] * 7)
        def call(context, layer, rows, ids, weights, tokens, sums):
            Relay.layers.append((context, layer, tokens))
            return layer < 1

        function = ctypes.cast(call, ctypes.c_void_p).value

        def raise_error(self):
            raise ZeroDivisionError

    program = Program()
    for layer in range(3):
        program.exchange(layer, *[program.buffer("any", 4)] * 4)
    with pytest.raises(ZeroDivisionError):
        program.run(batch_of([5]), [], Relay())
    assert Relay.layers == [(7, 0, 5), (7, 1, 5)]


@pytest.mark.parametrize(
    ("change", "error", "text"),
    [
        ({"ids": [0, 4, 1]}, IndexError, "id 4 is out of range.*4 embeddings"),
        ({"ids": [0, -1, 1]}, IndexError, "id -1 is out of range"),
        ({"ids": [0, 1]}, ValueError, r"cannot take ids \[2\]"),
        ({"query_starts": [0, 4, 3]}, ValueError, "must rise from 0 to the 3 tokens"),
        ({"context_lengths": [1, 1]}, ValueError, "Sequence 0 has the context length 1"),
        ({"context_lengths": [2, 33]}, ValueError, "Sequence 1 has the context length 33"),
        ({"block_table": [[0], [2]]}, ValueError, "one of the 2 pages"),
        ({"logit_rows": [1, 1]}, ValueError, "in order"),
        ({"logit_rows": [3]}, ValueError, "some of the 3 tokens"),
    ],
)
def test_a_batch_that_would_reach_outside_is_refused(change, error, text):
    program = Program()
    program.embed(torch.ones(4, 8), torch.float32, 1, x := program.buffer("x", 8))
    program.attend(x, x, x, torch.float32, program.buffer("out", 8), scale=1)
    batch, pool = batch_of([2, 1]), torch.zeros(2, *program.page_shapes[0].page)
    bad = batch._replace(**{name: getattr(batch, name).new_tensor(value) for name, value in change.items()})
    with pytest.raises(error, match=text):
        program.run(bad, [pool], None)
    assert not pool.any()
    with pytest.raises(ValueError, match="not the program's pages"):
        program.run(batch, [pool.half()], None)


def test_operations_that_do_not_fit_are_refused():
    program = Program()
    x, narrow = program.buffer("x", 8), program.buffer("narrow", 8, torch.bfloat16)
    out, matrices = program.buffer("out", 4), [torch.ones(4, 9), torch.ones(8, 4).T, torch.ones(4, 8).half()]
    for add in itertools.chain(
        (lambda each=each: program.multiply(x, Product(each, None, out)) for each in matrices),
        [
            lambda: program.normalize(narrow, torch.ones(8), 0, x),
            lambda: program.normalize(x, torch.ones(7), 0, x),
            lambda: program.choose(x, Rule(9)),
            lambda: program.attend(x, out, out, torch.float32, out, scale=1),
            lambda: program.result(4, torch.float32),
        ],
    ):
        with pytest.raises(ValueError, match=r"\w+"):
            add()
