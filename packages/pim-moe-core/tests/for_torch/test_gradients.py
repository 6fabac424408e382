"""Every CPU path's gradients against those of the plain reference."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import pim_moe_core
from layers import (
    DTYPES,
    FORMS,
    assert_all_match,
    assert_matches,
    assert_steps_are_exact,
    every_dtype,
    every_form,
    every_layout,
    exact,
    experts_of_every_size,
    fixed_gradient,
    random_layer,
    run_backward,
    trainable_layer,
    transposed,
    unfused,
)
from pim_moe_core import _native, cpu_paths, use_cpu_path
from pim_moe_core.torch import _ops, combine, down, matmul, moe, reference, route, up
from pim_moe_core.torch._route import Route


@pytest.fixture(params=cpu_paths())
def path(request):
    with use_cpu_path(request.param):
        yield


def assert_all_equal(results, expected):
    torch.testing.assert_close(results, expected, rtol=0, atol=0)


@pytest.mark.quick
@every_dtype
@every_layout
@pytest.mark.parametrize(
    "shape",
    [
        (2, 512, 256, 4, 4),
        (7, 33, 17, 5, 5),
        (600, 131, 97, 2, 2),  # several blocks, and more than one slab of places
        (120, 1099, 45, 2, 1),
        (120, 45, 1099, 2, 1),
        (5, 6301, 3, 3, 2),  # wider than any tile
        (5, 3, 3301, 3, 2),
        (100, 16, 8, 64, 8),
    ],
    ids=str,
)
def test_gradients_equal_reference(dtype, flip, shape):
    layer = trainable_layer(*shape, dtype=dtype, flip=flip)
    expected = run_backward(reference.moe, exact(layer))
    for name, form in itertools.product(cpu_paths(), FORMS):
        with use_cpu_path(name):
            assert_all_match(run_backward(form, layer), expected, dtype)


@every_dtype
@pytest.mark.parametrize("flip", [False, True])
def test_every_block_size(path, dtype, flip):
    for ids in experts_of_every_size():
        assert_steps_are_exact(ids, 37, 19, dtype, flip)


seeded = settings(max_examples=80, derandomize=True, deadline=None, database=None)
shapes = st.tuples(st.integers(0, 150), st.integers(1, 210), st.integers(1, 210), st.integers(1, 9), st.integers(1, 4))


@pytest.mark.parametrize("name", cpu_paths())
@seeded
@given(shapes, st.tuples(st.booleans(), st.booleans()), st.booleans(), st.sampled_from(FORMS))
def test_any_shape_equals_reference(name, shape, flip, biased, form):
    layer = trainable_layer(*shape, flip=flip, biased=biased)
    with use_cpu_path(name):
        results, expected = run_backward(form, layer), run_backward(reference.moe, exact(layer))
    # The few values of a tiny shape may all cancel to near 0, and still carry the rounding of their terms.
    assert_all_match(results, expected, torch.float32, least_scale=1)


@pytest.mark.parametrize("name", cpu_paths())
@seeded
@given(shapes, st.sampled_from(DTYPES), st.booleans())
def test_each_step_is_rounded_only_once(name, shape, dtype, flip):
    _, ids, *_ = random_layer(*shape)
    with use_cpu_path(name):
        assert_steps_are_exact(ids, shape[1], shape[2], dtype, flip)


@every_dtype
@pytest.mark.parametrize("lay", [torch.clone, transposed])
@pytest.mark.parametrize("rank", [1, 2, 8, 33, 64])
def test_narrow_matrices_of_an_adapter(path, dtype, lay, rank):
    def ours(x, expert_ids, weights, a, b):
        routed = route(expert_ids, 3)
        return down(up(x, routed, a), routed, weights, b) + combine(
            matmul(up(x, routed, a), routed, b), routed, weights
        )

    def plain(x, expert_ids, weights, a, b):
        return 2 * reference.combine(
            reference.matmul(reference.up(x, expert_ids, a), expert_ids, b), expert_ids, weights
        )

    for tokens in 4, 150:
        layer = trainable_layer(tokens, 75, rank, 3, 2, dtype=dtype, biased=False)
        a, b = layer.pop("gate_up")[:, :rank], layer.pop("down")
        layer |= {"a": lay(a.detach()).requires_grad_(), "b": lay(b.detach()).requires_grad_()}
        assert_all_match(run_backward(ours, layer), run_backward(plain, exact(layer)), dtype)


def test_swiglu_backward_is_accurate_over_the_whole_range(path):
    gates = torch.cat([torch.linspace(-100, 100, 4001), torch.tensor([-3e38, 3e38, 1e-20, torch.nan])])
    x = torch.stack([gates, torch.ones_like(gates)], dim=1).requires_grad_()
    ids = torch.zeros(len(x), 1, dtype=torch.long)
    moe(x, ids, torch.ones(len(x), 1), torch.eye(2)[None], torch.ones(1, 2, 1))[:, 0].sum().backward()
    (expected,) = torch.autograd.grad(reference.swiglu(x.double()).sum(), x)
    torch.testing.assert_close(x.grad, expected, rtol=1e-6, atol=1e-6, equal_nan=True)


@every_dtype
@every_layout
@pytest.mark.parametrize("shape", [(400, 77, 420, 3, 2), (3, 420, 420, 2, 2)], ids=str)
def test_gradients_do_not_depend_on_the_thread_count(path, dtype, flip, shape):
    layer = trainable_layer(*shape, dtype=dtype, flip=flip)
    before, results = torch.get_num_threads(), []
    try:
        for count in 1, 2, 7:
            torch.set_num_threads(count)
            results.append(run_backward(moe, layer))
    finally:
        torch.set_num_threads(before)
    assert_all_equal(results[1:], [results[0]] * 2)


@every_dtype
@every_layout
def test_training_and_inference_give_the_same_bits(dtype, flip):
    layer = trainable_layer(90, 50, 110, 4, 2, dtype=dtype, flip=flip)
    trained = moe(**layer)
    with torch.no_grad():
        assert torch.equal(moe(**layer), trained)


@every_form
def test_any_choice_of_gradients_gives_the_same_ones(form):
    layer = trainable_layer(40, 21, 13, 3, 2)
    expected = run_backward(form, layer)
    names = [name for name in expected if name != "y"]
    for wanted in itertools.islice(itertools.product([False, True], repeat=len(names)), 1, None):
        for name, needed in zip(names, wanted, strict=True):
            layer[name].requires_grad_(needed)
        results = run_backward(form, layer)
        assert_all_equal(results, {name: expected[name] for name in results})


@pytest.mark.parametrize(
    ("trained", "expected"),
    [
        ("x", ["down_backward", "to_tokens"]),
        ("weights", ["down_backward"]),
        ("gate_up", ["down_backward", "matrix_gradient"]),
        ("down_bias", ["bias_gradient"]),
    ],
)
def test_what_needs_no_gradient_is_skipped(monkeypatch, trained, expected):
    layer = {name: each.requires_grad_(name == trained) for name, each in trainable_layer(9, 8, 4, 3, 2).items()}
    y, calls = moe(**layer), []
    for name in "down_backward", "to_tokens", "matrix_gradient", "bias_gradient":
        real = getattr(_native, name)
        monkeypatch.setattr(_native, name, lambda *given, name=name, real=real: (calls.append(name), real(*given)))
    y.sum().backward()
    assert calls == expected


@every_form
@every_dtype
@every_layout
@pytest.mark.parametrize("tokens", [6, 150])
def test_unused_slots_and_idle_experts_get_zeros_whatever_they_hold(path, form, dtype, flip, tokens):
    layer = trainable_layer(tokens, 35, 21, 3, 2, dtype=dtype, flip=flip)
    ids = layer["expert_ids"]
    ids[ids == 1], ids[2] = -1, -1
    clean = run_backward(form, layer)
    unused = {"x": (ids < 0).all(1), "weights": ids < 0, "gate_up": 1, "down": 1, "gate_up_bias": 1, "down_bias": 1}
    for name, where in unused.items():
        layer[name].data[where] = torch.nan
        assert not clean[name][where].any()
    assert_all_equal(run_backward(form, layer), clean)


@every_dtype
def test_unused_places_are_zeros_and_are_never_read(path, dtype):
    class Spoil(torch.autograd.Function):
        @staticmethod
        def forward(ctx, rows):
            assert not rows[unused].any()
            return rows.masked_fill(unused[:, None], torch.nan)

        backward = forward

    def first_half(rows):
        return rows[:, :21]

    def steps(routed, spoil, x, expert_ids, weights, gate_up, down, gate_up_bias, down_bias):
        hidden = first_half(spoil(up(x, routed, gate_up, gate_up_bias)))
        y = combine(spoil(matmul(hidden, routed, down, down_bias)), routed, weights)
        return y + weighted(hidden, routed, weights, down, down_bias)

    layer, weighted = trainable_layer(70, 35, 21, 2, 2, dtype=dtype), down
    ids = layer["expert_ids"]
    padded = Route(*_ops.route(ids, 2))  # as under torch.compile
    unused = padded.pairs < 0
    assert unused.any()
    results = run_backward(lambda **layer: steps(padded, Spoil.apply, **layer), layer)
    plain = run_backward(lambda **layer: 2 * reference.moe(**layer, activation=first_half), exact(layer))
    assert_all_match(results, plain, dtype)


@every_form
@every_layout
@pytest.mark.parametrize("shape", [(0, 8, 4, 3, 2), (5, 8, 4, 0, 2), (5, 8, 4, 3, 2), (5, 8, 4, 3, 0)], ids=str)
def test_no_work_gives_zeros_that_are_still_connected(form, flip, shape):
    layer = trainable_layer(*shape, flip=flip)
    layer["expert_ids"].fill_(-1)
    for name, result in run_backward(form, layer).items():
        assert torch.equal(result, torch.zeros_like(layer.get(name, layer["x"])))


@pytest.mark.parametrize("form", [moe, unfused])
@every_layout
def test_each_of_several_stacks_gets_its_own_gradient(form, flip):
    layer = trainable_layer(60, 24, 10, 5, 2, flip=flip)
    expected = run_backward(form, layer)
    cuts = {"gate_up": [2, 0, 3], "down": [1, 3, 1], "gate_up_bias": [4, 1]}
    apart = {name: [part.clone().requires_grad_() for part in layer[name].detach().split(cuts[name])] for name in cuts}
    frozen = apart["down"][0].requires_grad_(False)
    y = form(**layer | apart)
    y.backward(fixed_gradient(y))
    assert frozen.grad is None
    for name, parts in apart.items():
        for part, gradient in zip(parts, expected[name].split(cuts[name]), strict=True):
            assert part is frozen or torch.equal(part.grad, gradient)


@every_form
def test_autograd_keeps_a_matrix_gradient_without_a_copy(form):
    layer = trainable_layer(9, 8, 4, 3, 2)
    stored = {"gate_up": layer["gate_up"].detach().mT.contiguous().requires_grad_(), "down": layer["down"]}
    layer["gate_up"], addresses = stored["gate_up"].mT, {}
    for name in stored:
        layer[name].register_hook(lambda gradient, name=name: addresses.__setitem__(name, gradient.data_ptr()))
    form(**layer).sum().backward()
    assert addresses == {name: stack.grad.data_ptr() for name, stack in stored.items()}


def test_a_step_takes_no_scratch_memory_after_the_first():
    layer = trainable_layer(300, 64, 48, 6, 2, dtype=torch.bfloat16)

    def taken():
        before = pim_moe_core.scratch_bytes()
        run_backward(moe, layer)
        with torch.no_grad():
            moe(**layer)
        return pim_moe_core.scratch_bytes() - before

    with ThreadPoolExecutor(1) as thread:  # which has none yet
        first, *others = (thread.submit(taken).result() for _ in range(3))
    assert first > 0 and others == [0, 0]


@every_layout
def test_a_large_gradients_memory_is_used_again_only_once_nothing_views_it(flip):
    layer = trainable_layer(3, 512, 256, 4, 1, flip=flip)
    expected, stack = run_backward(reference.moe, exact(layer))["gate_up"], layer["gate_up"]
    moe(**layer).backward(fixed_gradient(layer["x"]))
    address, view, stack.grad = stack.grad.data_ptr(), stack.grad[1:], None
    other = run_backward(moe, layer | {"x": 2 * layer["x"]})["gate_up"]
    assert other.data_ptr() != address and other.stride() == stack.stride()
    assert_matches(view, expected[1:], torch.float32)
    view.fill_(torch.nan)
    del view
    again = run_backward(moe, layer)["gate_up"]
    assert again.data_ptr() == address
    assert_matches(again, expected, torch.float32)
