"""The JAX layer on a GPU, or on the emulator, against the plain reference."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import emulator.xla
from fng.jax import vary_alike
from jax_layers import TOLERANCES, arrays_for, check, with_gradients
from pim_moe_core.jax import _grouped, _layer, moe

jitted = jax.jit(with_gradients, static_argnums=0)


@pytest.fixture(autouse=True)
def on_gpu(monkeypatch):
    """The layer that `moe` is on a GPU."""
    emulator.xla.start(monkeypatch)

    def emulated(x, ids, weights, *stacks, activation=None):
        return _layer._on_gpu(activation, *vary_alike(x, ids, weights.astype("float32"), *stacks))

    return moe if emulator.REAL else emulated


def real(*values):
    return pytest.param(*values, marks=emulator.needs_real_gpu)


@pytest.mark.quick
@pytest.mark.parametrize(
    "sizes",
    [
        pytest.param({"dtype": "bfloat16", "hidden": 64, "width": 24}, marks=pytest.mark.sanitized),
        pytest.param({}, marks=pytest.mark.sanitized),
        pytest.param({"dtype": "float16"}, marks=pytest.mark.sanitized),
        {"tokens": 0},
        {"tokens": 400},
        real({"dtype": "bfloat16", "tokens": 700, "hidden": 1024, "width": 512, "experts": 32, "top_k": 8}),
    ],
    ids=str,
)
def test_results_and_gradients_equal_the_reference(on_gpu, sizes):
    check(jitted(on_gpu, *arrays_for(**sizes)), arrays_for(**sizes))


@pytest.mark.parametrize(
    ("dtype", "n", "k"),
    [
        ("bfloat16", 136, 168),
        ("float16", 131, 67),
        ("float32", 66, 130),
        *(real(dtype, *sizes) for dtype in TOLERANCES for sizes in [(1, 1), (8, 8), (333, 515), (1024, 2048)]),
    ],
)
def test_each_matmul_equals_a_loop_over_the_experts_and_ignores_the_unused_rows(dtype, n, k):
    counts, random = [0, 130, 1, 0, 0, 128, 65, 0], np.random.default_rng(0)
    offsets = np.cumsum([0, *counts], dtype=np.int32)
    used, runs = offsets[-1], list(map(slice, offsets, offsets[1:]))
    shapes = (used + 70, k), (used + 70, n), (len(counts), n, k)
    rows, d_out, stack = (random.standard_normal(shape).astype(dtype) for shape in shapes)
    rows[used:] = d_out[used:] = stack[np.equal(counts, 0)] = np.nan

    @jax.jit
    def run(rows, d_out, stack, offsets):
        out = _grouped.project(rows, stack, offsets, clear=True)
        return out, _grouped.project_back(d_out, stack, offsets)[:used], _grouped.stack_gradient(d_out, rows, offsets)

    results = run(rows, d_out, stack, offsets)
    rows, d_out, stack = (each.astype(np.float64) for each in (rows, d_out, stack))
    expected = (
        np.concatenate([*(rows[run] @ each.T for run, each in zip(runs, stack, strict=True)), np.zeros((70, n))]),
        np.concatenate([d_out[run] @ each for run, each in zip(runs, stack, strict=True)]),
        np.stack([d_out[run].T @ rows[run] for run in runs]),
    )
    for ours, theirs in zip(results, expected, strict=True):
        # One rounding of a sum in float32.
        limits = {"rtol": float(jnp.finfo(dtype).eps), "atol": 1e-5 * np.abs(theirs).max()}
        np.testing.assert_allclose(np.asarray(ours, np.float64), theirs, equal_nan=False, **limits)


def test_an_activation_of_ones_own(on_gpu):
    arrays = arrays_for(gated=False)
    check(jitted(functools.partial(on_gpu, activation=jnp.cos), *arrays), arrays, torch.cos)


def test_a_wrong_id_spoils_its_token_and_an_unused_slot_nothing(on_gpu):
    x, ids, weights, *stacks = arrays = arrays_for()
    assert jnp.isnan(on_gpu(x, ids.at[3, 0].set(5), weights, *stacks)).any(1).nonzero()[0].tolist() == [3]
    check(jitted(on_gpu, x, ids, jnp.where(ids < 0, jnp.nan, weights), *stacks), arrays)


def test_it_works_under_vmap_and_shard_map(on_gpu):
    mesh = jax.sharding.Mesh(jax.devices()[:2], "a")
    sharded = jax.shard_map(on_gpu, mesh=mesh, in_specs=(jax.P("a"),) * 3 + (jax.P(),) * 2, out_specs=jax.P("a"))

    def mapped(*arrays):
        halves = (each.reshape(2, 10, -1) for each in arrays[:3])
        return jax.vmap(on_gpu, (0, 0, 0, None, None))(*halves, *arrays[3:]).reshape(20, -1)

    for layer in sharded, mapped:
        check(jitted(layer, *arrays_for(20)), arrays_for(20))


def test_frozen_experts_cost_nothing(on_gpu):
    x, ids, *others = arrays_for()
    text = jax.jit(jax.grad(lambda x: on_gpu(x, ids, *others).sum())).lower(x).compile().as_text()
    assert "project_back" in text and "grouped.cu stack_gradient" not in text


def test_cpu_arrays_stay_on_the_cpu_kernels_beside_a_gpu(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    arrays = jax.device_put(arrays_for(tokens=7), jax.devices("cpu")[0])
    traced = str(jitted.trace(moe, *arrays).jaxpr)
    assert "fng_launch" in traced and "ragged_dot" not in traced
    assert "fng_launch" not in jitted.lower(moe, *arrays).as_text()
    check(jitted(moe, *arrays), arrays)
