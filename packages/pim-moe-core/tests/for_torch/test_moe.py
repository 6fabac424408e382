"""Every CPU path against the plain reference."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from layers import DTYPES, assert_matches, every_dtype, random_layer, transposed
from pim_moe_core import cpu_paths, use_cpu_path
from pim_moe_core.torch import combine, down, matmul, moe, reference, route, up


@pytest.fixture(params=cpu_paths())
def path(request):
    with use_cpu_path(request.param):
        yield


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.quick
@every_dtype
@pytest.mark.parametrize(
    ("tokens", "hidden", "width", "experts", "top_k"),
    [
        (0, 32, 16, 4, 2),
        (1, 1, 1, 1, 1),
        (1, 1024, 512, 8, 4),
        (7, 33, 17, 5, 5),
        (300, 131, 97, 3, 2),
        (120, 1099, 45, 2, 1),
        (400, 1099, 45, 2, 1),  # more than one slab of inputs
        (400, 45, 1099, 2, 1),
        (200, 64, 32, 256, 8),
        (4500, 24, 600, 4, 2),  # more than one part, and several waves
    ],
)
def test_layer_equals_reference(path, dtype, tokens, hidden, width, experts, top_k):
    layer = random_layer(tokens, hidden, width, experts, top_k, dtype)
    expected = reference.moe(*layer)
    assert_matches(moe(*layer), expected, dtype)
    assert_matches(moe(*layer, activation=reference.swiglu), expected, dtype)
    assert_matches(moe(*layer[:3], *map(transposed, layer[3:])), expected, dtype)


@every_dtype
def test_every_block_size_of_one_hot_expert(path, dtype):
    x, ids, weights, *matrices = random_layer(200, 37, 19, 3, 1, dtype)
    ids.fill_(1)
    expected = reference.moe(x, ids, weights, *matrices)
    for rows in range(1, 201):
        assert_matches(moe(x[:rows], ids[:rows], weights[:rows], *matrices), expected[:rows], dtype)


@pytest.mark.parametrize("name", cpu_paths())
@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    st.integers(0, 150),
    st.integers(1, 210),
    st.integers(1, 210),
    st.integers(1, 9),
    st.integers(1, 4),
    st.sampled_from(DTYPES),
)
@example(104, 1, 35, 1, 2, torch.float16)
def test_any_shape_equals_reference(name, tokens, hidden, width, experts, top_k, dtype):
    layer = random_layer(tokens, hidden, width, experts, top_k, dtype)
    # The hidden values have the layer's dtype. Where a sum cancels, their rounding would pass for an error.
    expected = reference.moe(*layer, lambda rows: reference.swiglu(rows).to(dtype).double())
    with use_cpu_path(name):
        # The few outputs of a tiny shape may all cancel to near 0, and still carry the rounding of their terms.
        assert_matches(moe(*layer), expected, dtype, least_scale=0.25)


@every_dtype
@pytest.mark.parametrize("tokens", [3, 150])
def test_matmuls_apart_are_exact_on_small_integers(path, dtype, tokens):
    torch.manual_seed(0)
    x, matrices = torch.randint(-2, 3, (tokens, 21)).to(dtype), torch.randint(-2, 3, (3, 101, 21)).to(dtype)
    ids = torch.randint(-1, 3, (tokens, 2))
    routed = route(ids, 3)
    expected = torch.zeros(len(routed.pairs), 101)
    for place, pair in enumerate(routed.pairs.tolist()):
        if pair >= 0:
            expected[place] = matrices[ids.flatten()[pair]].float() @ x[pair // 2].float()
    assert torch.equal(up(x, routed, matrices).float(), expected)

    gathered = x[routed.pairs.long() // 2]
    gathered[routed.pairs < 0] = torch.nan
    used = routed.pairs >= 0
    summed = torch.zeros(tokens, 101).index_add_(0, routed.pairs[used] // 2, expected[used])
    assert torch.equal(down(gathered, routed, torch.ones(tokens, 2), matrices).float(), summed)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_16_bit_value_is_read_and_rounded_as_torch_does(path, dtype):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    if dtype == torch.bfloat16:  # the bf16 instructions flush denormals
        values = values[~(values.float().abs() < 2.0**-120)]
    for scale in (1.0, 1.5, 0.3):
        y = down(
            torch.ones(1, 1, dtype=dtype),
            route(torch.tensor([[0]]), 1),
            torch.tensor([[scale]]),
            values.view(1, -1, 1),
        )
        torch.testing.assert_close(y[0], (values.float() * scale).to(dtype), rtol=0, atol=0, equal_nan=True)


def test_swiglu_is_accurate_over_the_whole_range(path):
    gates = torch.cat([torch.linspace(-100, 100, 4001), torch.tensor([-3e38, 3e38, 1e-20, torch.nan])])
    x = torch.stack([gates, torch.ones_like(gates)], dim=1)
    ids = torch.zeros(len(x), 1, dtype=torch.long)
    y = moe(x, ids, torch.ones(len(x), 1), torch.eye(2)[None], torch.ones(1, 2, 1))
    expected = torch.nn.functional.silu(gates.double()).float()
    torch.testing.assert_close(y[:, 0], expected, rtol=1e-6, atol=1e-35, equal_nan=True)


@every_dtype
@pytest.mark.parametrize("tokens", [5, 120])
def test_nan_stays_in_its_token_and_unused_slots_are_not_read(path, dtype, tokens):
    x, ids, weights, *matrices = random_layer(tokens, 35, 21, 2, 2, dtype)
    ids[-1] = 0
    clean = moe(x, ids, weights, *matrices)
    x[-1, 3] = torch.nan
    y = moe(x, ids, weights.masked_fill(ids < 0, torch.nan), *matrices)
    assert y[-1].isnan().all()
    assert torch.equal(y[:-1], clean[:-1])


@every_dtype
def test_result_does_not_depend_on_the_thread_count(path, dtype, threads):
    layer = random_layer(900, 77, 700, 6, 3, dtype)
    results = []
    for count in (1, 2, 7):
        threads(count)
        results.append(moe(*layer))
    assert all(torch.equal(result, results[0]) for result in results)


def test_runs_on_torchs_own_threads(threads):
    def started_threads(count):
        threads(count)
        torch.ones(1 << 22).sum()
        before = set(os.listdir("/proc/self/task"))
        moe(*layer)
        return set(os.listdir("/proc/self/task")) - before

    layer = random_layer(64, 64, 64, 4, 2)
    assert started_threads(1) == started_threads(4) == set()
    with open("/proc/self/maps") as maps:
        assert len({line.split()[-1] for line in maps if "libgomp" in line}) == 1


def test_callers_on_several_threads_share_no_scratch():
    layers = [random_layer(50 + 40 * i, 96, 80, 4, 2, torch.bfloat16) for i in range(4)]
    expected = [moe(*layer) for layer in layers]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda layer: moe(*layer), layers * 20))
    assert all(torch.equal(got, want) for got, want in zip(results, expected * 20, strict=True))


def test_banks_may_lie_apart_and_changes_to_them_show():
    x, ids, weights, gate_up, down = random_layer(20, 32, 16, 5, 2)
    spare = gate_up[4:].clone()
    apart = [gate_up[:4], spare], [down[:1].clone(), down[1:]]
    assert torch.equal(moe(x, ids, weights, *apart), moe(x, ids, weights, gate_up, down))
    spare.data += 1
    gate_up[4] += 1
    assert torch.equal(moe(x, ids, weights, *apart), moe(x, ids, weights, gate_up, down))


def test_strided_inputs_and_other_index_dtypes():
    x, ids, weights, *matrices = random_layer(20, 32, 16, 5, 2)
    y = moe(x.T.contiguous().T, ids.int().T.contiguous().T, weights.double(), *matrices)
    assert torch.equal(y, moe(x, ids, weights, *matrices))


def test_own_activation_without_a_gate():
    x, ids, weights, gate_up, down = random_layer(40, 32, 16, 5, 2)
    layer = x, ids, weights, gate_up[:, :16], down
    assert_matches(moe(*layer, activation=torch.relu), reference.moe(*layer, torch.relu), torch.float32)


def test_no_experts_gives_zeros():
    y = moe(torch.ones(3, 8), torch.full((3, 2), -1), torch.ones(3, 2), torch.ones(0, 4, 8), torch.ones(0, 8, 2))
    assert torch.equal(y, torch.zeros(3, 8))


@pytest.mark.parametrize(
    ("argument", "spoil", "error", "message"),
    [
        (0, lambda x: x[:, :5], ValueError, r"x has the shape \[6, 5\].*\[T, 8\]"),
        (0, lambda x: x[None], ValueError, "x has the shape"),
        (0, lambda x: x.half(), TypeError, "x is torch.float16, but must be torch.float32"),
        (0, lambda x: x.tolist(), TypeError, "x is a list"),
        (0, lambda x: x.to("meta"), ValueError, "x is on meta"),
        (0, lambda x: x.to_sparse(), TypeError, "dense"),
        (1, lambda ids: ids.float(), TypeError, "expert_ids is torch.float32"),
        (1, lambda ids: ids[:3], ValueError, r"expert_ids has the shape \[3, 2\]"),
        (1, lambda ids: ids * 0 + 3, ValueError, "expert id 3, but there are 3 experts"),
        (1, lambda ids: ids * 0 - 2, ValueError, "expert id -2"),
        (1, lambda ids: ids * 0 + 2**32, ValueError, "expert id 4294967296"),
        (2, lambda weights: weights[:, :1], ValueError, "weights has the shape"),
        (2, lambda weights: weights.long(), TypeError, "weights is torch.int64"),
        (3, lambda gate_up: gate_up[:2], ValueError, "gate_up holds 2 experts and down 3"),
        (3, lambda gate_up: gate_up[:, :6], ValueError, "SwiGLU needs twice"),
        (3, lambda gate_up: gate_up[..., ::2], ValueError, "neither all row-major nor all transposed"),
        (3, lambda gate_up: gate_up.double(), TypeError, "float64 is not supported"),
        (4, lambda down: down[:, :7], ValueError, "down has the shape"),
        (4, lambda down: down.bfloat16(), TypeError, "down is torch.bfloat16"),
    ],
)
def test_bad_argument_names_its_cause(argument, spoil, error, message):
    layer = list(random_layer(6, 8, 4, 3, 2))
    layer[argument] = spoil(layer[argument])
    with pytest.raises(error, match=message):
        moe(*layer)


@pytest.mark.parametrize(
    ("bias", "error", "message"),
    [
        (torch.zeros(3, 7), ValueError, r"down_bias has the shape \[3, 7\].*\[E, 8\]"),
        (torch.zeros(2, 8), ValueError, "down_bias holds 2 experts and its matrices 3"),
        ([], ValueError, "down_bias holds 0 experts"),
        (torch.zeros(3, 8).half(), TypeError, "down_bias is torch.float16"),
    ],
)
def test_bad_bias_names_its_cause(bias, error, message):
    with pytest.raises(error, match=message):
        moe(*random_layer(6, 8, 4, 3, 2), down_bias=bias)


def test_rows_that_do_not_fit_the_route_are_refused():
    x, ids, weights, gate_up, stack = random_layer(6, 8, 4, 3, 2)
    routed = route(ids.fill_(1), 3)
    for call, message in (
        (lambda: matmul(x, routed, gate_up), r"rows has the shape \[6, 8\].*\[12, 8\]"),
        (lambda: combine(x, routed, weights), r"rows has the shape \[6, 8\].*\[12, H\]"),
        (lambda: combine(x.repeat(2, 1), routed, weights[:5]), r"weights has the shape \[5, 2\]"),
        (lambda: moe(x, ids, weights, gate_up, stack, activation=torch.relu), "activation's result has the shape"),
    ):
        with pytest.raises(ValueError, match=message):
            call()


def test_route_of_other_matrices_is_refused():
    x, ids, _, gate_up, _ = random_layer(6, 8, 4, 3, 2)
    with pytest.raises(ValueError, match="route is for 5 experts"):
        up(x, route(ids, 5), gate_up)


def test_unknown_path_lists_the_known_ones():
    with pytest.raises(ValueError, match=r"cannot run the path 'z80'.*portable"), use_cpu_path("z80"):
        pass


def test_gather_reaches_rows_past_32_bit_offsets():
    x = torch.empty(300_001, 7168, dtype=torch.bfloat16)  # only two rows are ever touched
    ids = torch.full((len(x), 1), -1)
    for value, row in enumerate((150_000, 300_000), 1):
        x[row], ids[row] = value, 0
    out = up(x, route(ids, 1), torch.ones(1, 1, 7168, dtype=torch.bfloat16))
    assert out[:, 0].tolist() == [7168, 2 * 7168]


@pytest.mark.parametrize("transform", [torch.func.functionalize, torch.func.vmap, torch.func.grad])
def test_the_transforms_of_torch_func_are_refused(transform):
    x, *rest = random_layer(4, 8, 8, 3, 2)
    with pytest.raises(TypeError, match=r"x is inside a transform of torch\.func"):
        transform(lambda x: moe(x.view(4, 8), *rest).sum())(x[None])
