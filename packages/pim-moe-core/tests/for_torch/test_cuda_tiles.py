"""The kernels that multiply routed rows on the tensor cores, by plain or by packed weights."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from cuda_layers import GPT_OSS, READABLE, assert_two_layers_match, has_long_blocks, packed_layer, shifted
from emulator import DEVICE, REAL, capture, needs_real_gpu, on_a_gpu  # noqa: F401
from fng.torch import gpu
from layers import assert_matches, random_layer
from packed_layers import random_packed
from pim_moe_core.torch import _cuda_tiles, linear, matmul, moe, reference, route

HALVES = [torch.bfloat16, torch.float16]
# The emulator builds each anew, so it takes one for each way in which a lane walks through a row.
FORMATS = READABLE if REAL else ["int4", "mxfp4", "fp8_32x32", "q4_k", "q6_k", "iq3_s"]


@pytest.mark.sanitized
@pytest.mark.quick
@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize(
    "shape", [(9, 328, 40, 9, 3), (70, 136, 72, 3, 2), (3, 8, 8, 1, 1), (9, 16, 8, 40, 11)], ids=str
)
def test_four_launches_equal_the_reference(launches, dtype, shape):
    assert_two_layers_match(shape, dtype)
    assert len(launches) == 8


@pytest.mark.sanitized
@pytest.mark.parametrize("seed", range(60 if REAL else 12))
def test_any_stacks_and_any_load_give_exact_sums_of_small_integers(launches, seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    cuts = [draw.choice([1, 2, 33]), *(draw.randrange(4) for _ in range(draw.randrange(3)))]
    counts = torch.tensor([draw.choice([0] * (sum(cuts) // 2) + [1, 8, 16, 17, 64, 65]) for _ in range(sum(cuts))])
    ids = torch.cat([torch.arange(sum(cuts)).repeat_interleave(counts), torch.tensor([-1] * 3)])[:, None].to(DEVICE)
    outputs, inputs, routed = draw.randint(1, 140), 8 * draw.randint(1, 50), route(ids, sum(cuts))
    rows, stack = (
        torch.randint(-3, 4, shape, device=DEVICE).bfloat16()
        for shape in ((len(ids), inputs), (sum(cuts), outputs, inputs))
    )
    # An expert's rows and weights must not reach another's sums, even as a factor of zero.
    rows[-3:], stack[counts == 0] = torch.nan, torch.nan
    found = matmul(rows, routed, [each.clone() for each in stack.split(cuts)])
    expected = reference.matmul(rows[:-3, None], ids[:-3], stack.nan_to_num())[:, 0]
    assert torch.equal(found[:-3], expected.bfloat16()) and not found[-3:].any()
    assert len(launches) == 1 + sum(map(bool, cuts))


@pytest.mark.sanitized
@pytest.mark.parametrize("format", FORMATS)
def test_each_packed_weight_is_the_one_that_dequantize_gives(launches, format):
    """Rows that hold a single 1 pick the weights out. No row's end is that of a step."""
    inputs = 1280 if has_long_blocks(format) else 288
    packed, values = random_packed(format, 36, inputs)
    for dtype in HALVES[: 1 + (format in ("int4", "q6_k") or (REAL and not has_long_blocks(format)))]:
        for picked in [torch.randperm(inputs)[:count] for count in ((inputs, 7) if REAL else (70,))]:
            launches.clear()
            found = linear(torch.eye(inputs, dtype=dtype)[picked].to(DEVICE), packed.to(DEVICE))
            assert torch.equal(found.cpu(), values.to(dtype).T[picked]) and len(launches) == 1


@pytest.mark.parametrize(
    ("format", "tokens", "hidden", "width"),
    [
        ("int4", 70, 96, 32),
        *(
            pytest.param(format, tokens, *sizes, marks=needs_real_gpu)
            for format, *sizes in [
                ("mxfp4", 2880, 2880),
                ("fp8", 7168, 2048),
                ("int4", 7168, 2048),
                ("q4_k", 2048, 768),
            ]
            for tokens in (9, 300)
        ),
    ],
)
def test_a_packed_layer_in_one_stack_or_in_two_replays_from_a_graph(format, tokens, hidden, width):
    (x, ids, weights), packed, values = packed_layer(format, tokens, hidden, width, 2, 2, torch.bfloat16)
    with capture() as graph:
        results = [moe(x, ids, weights, *stacks) for stacks in (packed, [[each[:1], each[1:]] for each in packed])]
    x.normal_()
    ids.random_(-1, 2)
    graph.replay()
    for y in results:
        assert_matches(y, reference.moe(x, ids, weights, *values), torch.bfloat16)
    assert torch.equal(results[0], moe(x, ids, weights, *packed))


def test_a_graph_takes_them_at_any_size_if_it_has_no_other_way(monkeypatch):
    monkeypatch.setattr(_cuda_tiles, "is_quicker", lambda *_: False)
    x, ids, *rest = random_layer(70, 16, 8, 2, 2, torch.float16, DEVICE)
    with capture() as graph:
        y = moe(x, ids, *rest)
    ids.random_(-1, 2)
    graph.replay()
    assert_matches(y, reference.moe(x, ids, *rest), torch.float16)


def test_a_gpu_without_these_tensor_cores_takes_another_way(monkeypatch):
    monkeypatch.setattr(gpu, "major_version", lambda device: 7)
    monkeypatch.delattr(_cuda_tiles, "described")
    inputs, packed, values = packed_layer("int4", 70, 96, 32, 2, 2, torch.bfloat16)
    assert_matches(moe(*inputs, *packed), reference.moe(*inputs, *values), torch.bfloat16)


@needs_real_gpu
@pytest.mark.parametrize("tokens", [16, 300])
def test_no_kernel_reads_what_the_one_ahead_has_yet_to_write(tokens):
    """They overlap, and each layer's route and rows lie where those of the layer before did."""
    x, ids, weights, *stacks = random_layer(tokens, 1024, 512, 32, 8, torch.bfloat16, DEVICE)
    batches = [(x.roll(step, 0), (ids + step) % 32 if step % 3 else torch.full_like(ids, -1)) for step in range(1, 9)]
    expected = [moe(*each, weights, *stacks) for each in batches]
    with capture() as graph:
        results = [moe(*each, weights, *stacks) for each in batches]
    for _ in range(200):
        graph.replay()
        assert all(map(torch.equal, results, expected))
    assert_matches(results[0], reference.moe(*batches[0], weights, *stacks), torch.bfloat16)


@pytest.mark.parametrize("stacks", ["packed", "plain", "unaligned", "unaligned bytes"])
def test_compiled_without_gradients(launches, stacks):
    torch.compiler.reset()
    inputs, packed, values = packed_layer("int4", 70, 96, 32, 2, 2, torch.bfloat16)
    plain = [each.bfloat16() for each in values]
    chosen = {
        "packed": packed,
        "plain": plain,
        "unaligned": list(map(shifted, plain)),
        "unaligned bytes": [each.with_data(shifted(each.data)) for each in packed],
    }[stacks]
    graphed = REAL and "unaligned" not in stacks  # Inductor would align them by a copy
    how = {"mode": "reduce-overhead"} if graphed else {"backend": "aot_eager"}
    compiled = torch.compile(lambda *batch: moe(*batch, *chosen, activation=GPT_OSS), fullgraph=True, **how)
    for _ in range(4 if REAL else 1):
        launches.clear()
        assert_matches(compiled(*inputs), reference.moe(*inputs, *plain, activation=GPT_OSS), torch.bfloat16)
    assert "unaligned" in stacks or len(launches) == (0 if graphed else 4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_one_compiled_graph_takes_every_size_in_its_bounds(dtype):
    torch.compiler.reset()
    how = {} if REAL else {"backend": "aot_eager"}
    compiled, stacks = torch.compile(moe, fullgraph=True, **how), random_layer(1, 16, 8, 4, 2, dtype, DEVICE)[3:]
    least = 8 if dtype == torch.float32 else 2  # which beyond few tokens has other ops
    for tokens in 20, least, 600:
        batch = random_layer(tokens, 16, 8, 4, 2, dtype, DEVICE)[:3]
        for part in batch:
            torch._dynamo.mark_dynamic(part, 0, min=least, max=4096)
        with torch.compiler.set_stance("default" if tokens == 20 else "fail_on_recompile"):
            assert_matches(compiled(*batch, *stacks), reference.moe(*batch, *stacks), dtype)


def test_unaligned_stacks_get_no_tiles_while_another_thread_compiles():
    stack, found = shifted(torch.ones(2, 8, 8, dtype=torch.bfloat16, device=DEVICE)), []

    def backend(graph, inputs):
        with ThreadPoolExecutor() as pool:
            found.append(pool.submit(_cuda_tiles.reads, stack, 9, stack.dtype).result())
        return graph

    torch.compile(lambda x: x + 1, backend=backend)(stack)
    assert found == [False]
