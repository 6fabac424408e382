"""Tensors between torch and JAX."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import fng
from exchanges import open_exchange
from fng import bridge

jax.config.update("jax_num_cpu_devices", 4)


@pytest.mark.quick
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.int32, torch.bool], ids=str)
@pytest.mark.parametrize("shape", [(16, 32), (1, 5), (), (3, 1, 2)], ids=str)
def test_both_sides_see_the_same_memory(dtype, shape):
    tensor, before = (9 * torch.rand(shape)).to(dtype), bridge.copies()
    array = bridge.to_jax(tensor, copy=False)
    back = bridge.from_jax(array, copy=False)
    assert array.unsafe_buffer_pointer() == tensor.data_ptr() == back.data_ptr()
    assert np.array_equal(np.asarray(array, np.float32), tensor.float().numpy())
    assert (back.dtype, back.shape, bridge.copies()) == (dtype, shape, before)
    assert bridge.to_jax(tensor, copy=True).unsafe_buffer_pointer() != tensor.data_ptr()


@pytest.mark.parametrize(
    ("view", "reason"),
    [
        (lambda x: x.flatten()[1:], "multiple of 64 bytes"),
        (lambda x: x[:, ::2], "do not lie in order"),
        (lambda x: x.T, "do not lie in order"),
        (lambda x: x[:1].expand(3, -1), "do not lie in order"),
    ],
)
def test_a_view_is_copied_and_counted_or_refused(view, reason):
    tensor, before = view(torch.randn(16, 32)), bridge.copies()
    assert np.array_equal(bridge.to_jax(tensor), tensor.numpy())
    with pytest.raises(ValueError, match=reason):
        bridge.to_jax(tensor, copy=False)
    assert bridge.copies() == before + 1


def test_an_array_on_several_devices_is_gathered_and_counted():
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:4], "d"), jax.P("d"))
    array, before = jax.device_put(np.arange(8.0, dtype=np.float32), sharding), bridge.copies()
    assert torch.equal(bridge.from_jax(array), torch.arange(8.0))
    assert bridge.copies() == before + 1
    with pytest.raises(ValueError, match="several devices"):
        bridge.from_jax(array, copy=False)


@pytest.mark.parametrize("dtype", [torch.int64, torch.float64], ids=str)
def test_64_bits_are_never_narrowed(dtype):
    tensor = torch.tensor([2**40 + 1], dtype=dtype)
    with pytest.raises(TypeError, match=r"would narrow.*jax_enable_x64"):
        bridge.to_torch(jnp.negative)(tensor)
    with pytest.raises(TypeError, match="would narrow"):
        bridge.to_torch(tensor.numpy)()
    with jax.enable_x64():
        assert torch.equal(bridge.to_torch(jnp.negative)(tensor), -tensor)


def test_a_buffer_lives_until_jax_has_read_it():
    @jax.jit
    def slow_expert(rows):
        wait = jax.lax.fori_loop(0, 30, lambda _, each: jnp.tanh(each @ each), jnp.eye(128))
        return rows + 0 * wait.sum()

    exchange, routing = open_exchange(fng.Rendezvous(fng.MemoryStore(), 0, 1), 64), torch.ones(256, 2)
    gc.freeze()  # so that each collection is quick
    for _ in range(100):
        rows = exchange.dispatch(torch.ones(256, 64), routing.long(), routing)[0].rows
        first = slow_expert(bridge.to_jax(rows, copy=False))
        del rows
        gc.collect()
        twos = exchange.dispatch(torch.full((256, 64), 2.0), routing.long(), routing)[0].rows
        assert (np.asarray(first) == 1).all() and (twos == 2).all()
    gc.unfreeze()


def mixed(library, pair, index, scale=1):
    a, b = pair
    return {"value": library.sin(a @ b)[index] * scale, "best": a.argmax(1), "same": b}


@pytest.mark.quick
@jax.enable_x64(True)
def test_gradients_equal_torchs_own():
    results = []
    for function in (
        bridge.to_torch(lambda *args, **more: mixed(jnp, *args, **more)),
        lambda *args, **more: mixed(torch, *args, **more),
    ):
        torch.manual_seed(0)
        a, b = (torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((5, 4), (4, 3)))
        out = function((a * 2, b), torch.tensor([4, 0, 0], dtype=torch.int32), scale=3)
        for _ in range(2):
            (out["value"].square().sum() + out["same"].sum()).backward(retain_graph=True)
        results.append([out["value"], out["best"].long(), a.grad, b.grad])
    torch.testing.assert_close(*results)


def test_complex_gradients_are_torchs_and_a_second_derivative_raises():
    z = torch.tensor([1 + 2j], requires_grad=True)
    ours, theirs = (torch.autograd.grad(f(z).abs().square().sum(), z) for f in (bridge.to_torch(turn), turn))
    torch.testing.assert_close(ours, theirs)
    with pytest.raises(NotImplementedError, match="no double backward"):
        torch.autograd.grad(bridge.to_torch(jnp.abs)(z).sum(), z, create_graph=True)


def turn(z):
    return z * z * (2 + 1j)


def test_no_change_in_place_goes_unnoticed():
    x = torch.ones(4, requires_grad=True)
    same = bridge.to_torch(lambda each: each)(x.detach())
    same += 1
    assert (x == 1).all()
    given = x.clone()
    y = bridge.to_torch(jnp.matmul)(given, x)
    given.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward()

    keeps_its_result = jax.custom_vjp(jnp.exp)
    keeps_its_result.defvjp(lambda each: (jnp.exp(each),) * 2, lambda result, d_out: (result * d_out,))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        bridge.to_torch(keeps_its_result)(x).add_(1).sum().backward()


@pytest.mark.skipif(
    not torch.cuda.is_available() or jax.default_backend() != "gpu", reason="needs a GPU for torch and JAX"
)
def test_cuda_tensors_cross_without_a_copy():
    x = torch.randn(64, 64, device="cuda", requires_grad=True)
    assert bridge.to_jax(x, copy=False).unsafe_buffer_pointer() == x.data_ptr()
    bridge.to_torch(jnp.sin)(x).sum().backward()
    torch.testing.assert_close(x.grad, x.detach().cos())
