"""Both JAX forms of the layer against the plain reference."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import emulator
import fng.jax
import pim_moe_core
from pim_moe_core.jax import moe, plain_moe
from pim_moe_core.jax._cuda import cuda_moe
from pim_moe_core.torch import reference

jax.config.update("jax_num_cpu_devices", 4)

TOLERANCES = {"float32": 1e-5, "bfloat16": 2**-6, "float16": 2**-9}


def arrays_for(tokens=19, hidden=33, width=13, experts=5, top_k=3, dtype="float32", gated=True):
    random = np.random.default_rng(tokens)
    shapes = (tokens, hidden), (tokens, top_k), (experts, (1 + gated) * width, hidden), (experts, hidden, width)
    x, weights, gate_up, down = (jnp.asarray(random.standard_normal(shape) / 3, dtype) for shape in shapes)
    return x, jnp.asarray(random.integers(-1, max(experts - 1, 1), (tokens, top_k))), weights, gate_up, down


def with_gradients(layer, x, ids, *others):
    y, pull_back = jax.vjp(lambda x, *others: layer(x, ids, *others), x, *others)
    return y, *pull_back(x)


def check(results, arrays, activation=reference.swiglu):
    x, ids, *others = (torch.tensor(np.asarray(each, np.float64), requires_grad=True) for each in arrays)
    y = reference.moe(x, ids.detach().long(), *others, activation)
    expected = y, *torch.autograd.grad(y, (x, *others), x.detach())
    for ours, theirs in zip(results, expected, strict=False):
        assert ours.dtype == arrays[0].dtype
        plain = theirs.detach().numpy()
        tolerance = TOLERANCES[ours.dtype.name] * np.abs(plain).max(initial=0)
        np.testing.assert_allclose(np.asarray(ours, np.float64), plain, rtol=0, atol=tolerance)


@pytest.mark.quick
@pytest.mark.parametrize("layer", [moe, plain_moe])
@pytest.mark.parametrize(
    "sizes",
    [{}, {"dtype": "bfloat16"}, {"dtype": "float16"}, {"tokens": 0}, {"tokens": 300, "experts": 1, "top_k": 1}],
    ids=str,
)
def test_results_and_gradients_equal_the_reference(layer, sizes):
    arrays = arrays_for(**sizes)
    check([jax.jit(layer)(*arrays)], arrays)
    check(jax.jit(with_gradients, static_argnums=0)(layer, *arrays), arrays)


@pytest.mark.parametrize("path", pim_moe_core.cpu_paths())
def test_every_path_works_eagerly(path):
    with pim_moe_core.use_cpu_path(path):
        check(with_gradients(moe, *arrays_for()), arrays_for())


@pytest.mark.parametrize("layer", [moe, plain_moe])
def test_an_activation_of_ones_own(layer):
    arrays = arrays_for(gated=False)
    check(
        jax.jit(lambda *each: with_gradients(lambda *a: layer(*a, activation=jnp.cos), *each))(*arrays),
        arrays,
        torch.cos,
    )


def test_gradients_are_right_under_shard_map_and_vmap():
    mesh, arrays = jax.sharding.Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("a", "b")), arrays_for(20)
    tokens = jax.P(("a", "b"))
    sharded = jax.shard_map(moe, mesh=mesh, in_specs=(tokens,) * 3 + (jax.P(),) * 2, out_specs=tokens)

    def mapped(*arrays):
        halves = (each.reshape(2, 10, -1) for each in arrays[:3])
        return jax.vmap(moe, (0, 0, 0, None, None))(*halves, *arrays[3:]).reshape(20, -1)

    for layer in sharded, mapped:
        check(jax.jit(with_gradients, static_argnums=0)(layer, *arrays), arrays)


def test_the_plain_layer_has_no_sort_and_frozen_experts_cost_nothing():
    x, ids, *others = arrays_for()
    assert (
        " sort(" not in jax.jit(with_gradients, static_argnums=0).lower(plain_moe, x, ids, *others).compile().as_text()
    )
    text = jax.jit(jax.grad(lambda x: moe(x, ids, *others).sum())).lower(x).compile().as_text()
    assert "up_backward" in text and "_gradient" not in text


@pytest.fixture
def on_gpu(monkeypatch):
    """The layer that `moe` is on a GPU. Without one, XLA's CPU calls the emulator."""
    if jax.default_backend() == "gpu":
        return moe
    if emulator.REAL:
        pytest.skip("needs a JAX that can use the GPU")
    emulator.start(monkeypatch)
    jax.ffi.register_ffi_target(fng.jax._cuda._TARGET, fng._native.xla_launcher(False), platform="cpu")
    monkeypatch.setattr(fng.jax._cuda, "_register_target", lambda: 0)
    return lambda x, ids, weights, *stacks: cuda_moe(None, x, ids, weights.astype("float32"), *stacks)


@pytest.mark.parametrize(
    "sizes", [{}, {"dtype": "bfloat16", "hidden": 64}, {"dtype": "float16"}, {"tokens": 0}, {"tokens": 400}], ids=str
)
def test_the_cuda_kernels_run_through_the_ffi(on_gpu, sizes):
    x, ids, *others = arrays = arrays_for(**sizes)
    with jax.default_matmul_precision("highest"):
        check(jax.jit(with_gradients, static_argnums=0)(on_gpu, *arrays), arrays)
    if not sizes:
        assert jnp.isnan(on_gpu(x, ids.at[3, 0].set(5), *others)).any(1).nonzero()[0].tolist() == [3]


def test_cpu_arrays_stay_on_the_cpu_kernels_beside_a_gpu(on_gpu, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    arrays = jax.device_put(arrays_for(tokens=7), jax.devices("cpu")[0])
    layer = jax.jit(with_gradients, static_argnums=0)
    assert "fng_launch" in str(layer.trace(moe, *arrays).jaxpr)
    assert "fng_launch" not in layer.lower(moe, *arrays).as_text()
    check(layer(moe, *arrays), arrays)


def test_bad_input_is_named():
    x, ids, weights, gate_up, down = arrays_for()
    for arrays, error, message in [
        ((x[:, 1:], ids, weights, gate_up, down), ValueError, "gate_up has the shape"),
        ((x, ids[1:], weights, gate_up, down), ValueError, "expert_ids has the shape"),
        ((x, weights, weights, gate_up, down), TypeError, "Pass integers"),
        ((x, ids, weights, gate_up, down.astype("bfloat16")), TypeError, "down is bfloat16"),
        ((x, ids, weights, gate_up[:, 1:], down), ValueError, "SwiGLU needs twice"),
        ((torch.ones(x.shape), ids, weights, gate_up, down), TypeError, "x is a Tensor"),
        ((x, np.full(ids.shape, 2**32), weights, gate_up, down), ValueError, "id 4294967296"),
        ((x, ids + 5, weights, gate_up, down), (jax.errors.JaxRuntimeError, ValueError), "there are 5 experts"),
    ]:
        with pytest.raises(error, match=message):
            moe(*arrays).block_until_ready()
    assert jnp.isnan(plain_moe(x, ids.at[3, 0].set(5), weights, gate_up, down)).any(1).nonzero()[0].tolist() == [3]
