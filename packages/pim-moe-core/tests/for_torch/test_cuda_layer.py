"""The public functions on CUDA tensors, against the plain reference."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from cuda_layers import shifted
from emulator import DEVICE, REAL, capture, needs_real_gpu, on_a_gpu, on_the_cpu  # noqa: F401
from layers import (
    assert_all_match,
    assert_matches,
    every_dtype,
    every_form,
    every_layout,
    exact,
    fixed_gradient,
    random_layer,
    run_backward,
    trainable_layer,
)
from pim_moe_core.torch import down, moe, reference, route, up

needs_grouped_kernel = pytest.mark.skipif(
    REAL and torch.cuda.get_device_capability()[0] not in (9, 10),
    reason="needs sm_90 or sm_100",
)


def cuda_layer(tokens=33, hidden=64, width=32, experts=8, top_k=2, dtype=torch.bfloat16):
    return random_layer(tokens, hidden, width, experts, top_k, dtype, DEVICE)


def assert_layer_matches(*layer):
    expected = reference.moe(*layer)
    assert_matches(moe(*layer), expected, layer[0].dtype)
    assert_matches(moe(*layer, activation=reference.swiglu), expected, layer[0].dtype)


@pytest.mark.quick
@every_dtype
@pytest.mark.parametrize("tokens", [0, 1, 31, 32, 33, 1000])
@pytest.mark.parametrize(
    ("hidden", "width", "experts", "top_k"),
    [(128, 64, 8, 8), (64, 32, 256, 8), (131, 97, 9, 2), (64, 20, 8, 1)],
)
def test_layer_equals_reference(dtype, tokens, hidden, width, experts, top_k):
    assert_layer_matches(*cuda_layer(tokens, hidden, width, experts, top_k, dtype))


@every_dtype
@pytest.mark.parametrize(
    "shape",
    [
        (1, 1, 1, 1, 1),
        (5, 8, 8, 0, 2),
        (5, 8, 8, 4, 0),
        (40, 8, 8, 1024, 2),
        (2048, 1024 if REAL else 16, 512 if REAL else 8, 32, 8),
    ],
)
def test_layer_at_the_extremes(dtype, shape):
    assert_layer_matches(*cuda_layer(*shape, dtype))


@every_dtype
@pytest.mark.parametrize("everywhere", [-1, 0, 7])
def test_one_hot_expert_or_none(dtype, everywhere):
    x, ids, *rest = cuda_layer(1000, top_k=8, dtype=dtype)
    assert_layer_matches(x, ids.fill_(everywhere), *rest)


@every_dtype
@pytest.mark.parametrize("moved", [0, 3, 4])
def test_unaligned_tensor(dtype, moved):
    layer = list(cuda_layer(dtype=dtype))
    layer[moved] = shifted(layer[moved])
    assert layer[moved].data_ptr() % 16
    assert_layer_matches(*layer)


@every_dtype
def test_several_stacks_and_gaps_between_banks(dtype):
    x, ids, weights, gate_up, down = cuda_layer(100, dtype=dtype)
    ids[ids == 3] = -1
    spaced = gate_up.repeat_interleave(2, dim=0)[::2]
    expected = reference.moe(x, ids, weights, gate_up, down)
    assert_matches(moe(x, ids, weights, spaced, [down[:0], down]), expected, dtype)
    apart = [spaced[:3], gate_up[3:4].clone(), gate_up[4:].clone()], [down[:1].clone(), down[1:]]
    assert_matches(moe(x, ids, weights, *apart), expected, dtype)


@every_dtype
@pytest.mark.parametrize(("inputs", "outputs"), [(21, 101), (24, 104)])
def test_matmuls_apart_equal_the_cpus_on_small_integers(dtype, inputs, outputs):
    torch.manual_seed(0)
    x, matrices = torch.randint(-2, 3, (150, inputs)), torch.randint(-2, 3, (3, outputs, inputs))
    ids, hidden = torch.randint(-1, 3, (150, 2)), torch.randint(-2, 3, (300, inputs))

    def both_matmuls(device):
        routed, stack = route(ids.to(device), 3), matrices.to(device, dtype)
        rows = hidden[: len(routed.pairs)].to(device, dtype).masked_fill(routed.pairs[:, None] < 0, torch.nan)
        weights = torch.ones(150, 2, device=device)
        return up(x.to(device, dtype), routed, stack)[routed.pairs >= 0].cpu(), down(rows, routed, weights, stack).cpu()

    with on_the_cpu():
        expected = both_matmuls("cpu")
    torch.testing.assert_close(both_matmuls(DEVICE), expected, rtol=0, atol=0)


@every_dtype
@pytest.mark.parametrize("tokens", [5, 3000])
def test_nan_stays_in_its_token_and_unused_slots_are_not_read(dtype, tokens):
    x, ids, weights, *matrices = cuda_layer(tokens, dtype=dtype)
    ids[-1] = 0
    expected = reference.moe(x, ids, weights, *matrices)
    x[-1, 3] = torch.nan
    y = moe(x, ids, weights.masked_fill(ids < 0, torch.nan), *matrices)
    assert y[-1].isnan().all()
    assert_matches(y[:-1], expected[:-1], dtype)


@every_dtype
def test_strided_inputs_and_other_index_dtypes(dtype):
    x, ids, weights, *matrices = cuda_layer(dtype=dtype)
    y = moe(x.T.contiguous().T, ids.int().T.contiguous().T, weights.double(), *matrices)
    assert torch.equal(y, moe(x, ids, weights, *matrices))


@every_form
@every_dtype
@every_layout
@pytest.mark.parametrize(
    "shape",
    [(0, 64, 32, 8, 2), (5, 8, 8, 0, 2), (3, 64, 32, 8, 2), (33, 131, 97, 9, 2), (1000, 128, 64, 8, 8)],
    ids=str,
)
def test_gradients_equal_the_cpus(form, dtype, flip, shape):
    layer = trainable_layer(*shape, dtype=dtype, device=DEVICE, flip=flip)
    layer["weights"].data[layer["expert_ids"] < 0] = torch.nan
    layer["x"].data[(layer["expert_ids"] < 0).all(1)] = torch.nan
    on_cpu = {
        name: each.detach().to("cpu", torch.float32 if each.requires_grad else None).requires_grad_(each.requires_grad)
        for name, each in layer.items()
    }
    results = {name: each.cpu() for name, each in run_backward(form, layer).items()}
    with on_the_cpu():
        assert_all_match(results, run_backward(form, on_cpu), dtype)


@every_form
@every_layout
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("tokens", [2, 100])
def test_autocast(form, flip, dtype, tokens):
    layer = trainable_layer(tokens, 64, 32, 16, 2, device=DEVICE, flip=flip)
    with torch.autocast(DEVICE.type, dtype):
        results = run_backward(form, layer)
    assert results["y"].dtype == dtype
    assert_all_match(results, run_backward(reference.moe, exact(layer)), dtype)


@every_dtype
@every_layout
def test_gradients_of_several_stacks(dtype, flip):
    layer = trainable_layer(60, 32, 16, 5, 2, dtype=dtype, device=DEVICE, flip=flip)
    cuts = {"gate_up": [2, 0, 3], "down": [1, 3, 1]}
    y = moe(**layer | {name: layer[name].split(cuts[name]) for name in cuts})
    y.backward(fixed_gradient(y))
    expected = run_backward(reference.moe, exact(layer))
    assert_all_match({name: y.detach() if name == "y" else layer[name].grad for name in expected}, expected, dtype)


def test_decoding_under_autocast_casts_only_the_experts_in_use(monkeypatch):
    layer, cast, to = trainable_layer(1, 64, 32, 16, 2, device=DEVICE), [], torch.Tensor.to
    layer["expert_ids"][0] = torch.tensor([3, 9])
    monkeypatch.setattr(torch.Tensor, "to", lambda self, *how: (cast.append(self.numel()), to(self, *how))[1])
    with torch.autocast(DEVICE.type), torch.no_grad():
        moe(**layer)
    assert max(cast) == layer["gate_up"][0].numel()


@every_form
@pytest.mark.parametrize("shape", [(0, 8, 8, 3, 2), (5, 8, 8, 0, 2), (5, 8, 8, 3, 2)], ids=str)
def test_no_work_gives_zeros(form, shape):
    layer = trainable_layer(*shape, dtype=torch.bfloat16, device=DEVICE)
    layer["expert_ids"].fill_(-1)
    for name, result in run_backward(form, layer).items():
        assert torch.equal(result, torch.zeros_like(layer.get(name, layer["x"])))


@needs_real_gpu
@every_form
def test_compiled(form):
    torch.compiler.reset()
    compiled = torch.compile(form, fullgraph=True, dynamic=True)
    for tokens in 5, 60:
        layer = trainable_layer(tokens, 64, 24, 8, 2, dtype=torch.bfloat16, device=DEVICE)
        assert_all_match(run_backward(compiled, layer), run_backward(reference.moe, exact(layer)), torch.bfloat16)


@pytest.mark.parametrize("bad", [8, -2, 2**32, 2**32 - 1, -(2**63)])
def test_bad_id_raises_as_on_the_cpu_and_does_no_harm(bad):
    x, ids, *rest = cuda_layer(1000)
    spoiled = ids.clone()
    spoiled[[700, 999], 1] = bad
    with on_the_cpu(), pytest.raises(ValueError, match="Token 700") as on_cpu:
        route(spoiled.cpu(), 8)
    for call in (lambda: route(spoiled, 8), lambda: moe(x, spoiled, *rest)):
        with pytest.raises(ValueError) as on_cuda:
            call()
        assert str(on_cuda.value) == str(on_cpu.value)
    assert_layer_matches(x, ids, *rest)


@needs_real_gpu
def test_work_follows_the_current_stream():
    x, ids, *rest = cuda_layer()
    expected = moe(x, ids, *rest)
    late_x, late_ids = torch.zeros_like(x), torch.zeros_like(ids)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        moe(x, ids, *rest)  # fills this stream's pool, as a fresh allocation could wait for the device
        torch.cuda._sleep(10**8)
        assert torch.equal(moe(late_x.copy_(x), late_ids.copy_(ids), *rest), expected)
        torch.cuda._sleep(10**8)
        with pytest.raises(ValueError, match="expert id 8"):
            moe(x, late_ids.fill_(8), *rest)


def test_a_bad_id_raises_only_in_its_own_thread():
    x, ids, *rest = cuda_layer()
    expected, spoiled = moe(x, ids, *rest), torch.full_like(ids, 8)
    with ThreadPoolExecutor(4) as pool:
        calls = [pool.submit(moe, x, some, *rest) for some in (ids, spoiled) * 50]
    assert all(torch.equal(call.result(), expected) for call in calls[::2])
    assert all(isinstance(call.exception(), ValueError) for call in calls[1::2])


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_a_device_that_is_not_current():
    assert_layer_matches(*random_layer(33, 64, 32, 8, 2, torch.bfloat16, "cuda:1"))
    assert torch.cuda.current_device() == 0


@needs_grouped_kernel
@pytest.mark.parametrize("tokens", [3, 3000])
@pytest.mark.parametrize("activation", [None, reference.swiglu])
def test_replayed_graph_follows_its_inputs(tokens, activation):
    x, ids, *rest = cuda_layer(tokens)
    with capture() as graph:
        y = moe(x, ids, *rest, activation=activation)
    for _ in range(3):
        x.normal_()
        ids.random_(-1, 8)
        graph.replay()
        assert_matches(y, reference.moe(x, ids, *rest), torch.bfloat16)


@needs_grouped_kernel
@pytest.mark.parametrize(
    ("shape", "stacks", "reason"),
    [
        ({"dtype": torch.float32}, 1, "torch.float32"),
        ({"hidden": 63}, 1, "not aligned"),
        ({"hidden": 63}, 2, "2 stacks"),
    ],
)
def test_capture_that_would_need_the_host_says_why(shape, stacks, reason):
    x, ids, weights, gate_up, down = cuda_layer(**shape)
    with (
        pytest.raises(RuntimeError, match=f"Cannot capture.*{reason}"),
        capture(),
    ):
        moe(x, ids, weights, gate_up.chunk(stacks), down)


@needs_real_gpu
def test_bad_id_in_a_replayed_graph_fails_an_assertion():
    # In its own process, as the assertion ends the CUDA context. The kernel is first loaded during capture.
    program = """if True:
        import torch
        from pim_moe_core.torch import route
        ids = torch.zeros(4, 2, dtype=torch.long, device="cuda")
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            routed = route(ids, 3)
        for expert in (1, 3):
            ids[2, 1] = expert
            graph.replay()
            print(routed.offsets.tolist(), flush=True)
    """
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout == "[0, 7, 8, 8]\n", result.stderr
    assert "expert_ids_out_of_range == 0" in result.stderr
    assert result.returncode != 0
