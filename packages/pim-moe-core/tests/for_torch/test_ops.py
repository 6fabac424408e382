"""The layer among torch's own machinery: opcheck, autocast, checkpointing, torch.compile and autograd's guards."""

from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from layers import (
    assert_all_match,
    every_form,
    every_layout,
    exact,
    fixed_gradient,
    run_backward,
    trainable_layer,
    unfused,
)
from pim_moe_core.torch import _ops, moe, reference, route


class Calls(TorchDispatchMode):
    """Records the ops that run, with their arguments."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen.append((op, args))
        return op(*args, **kwargs or {})


def saved_by(function, layer):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor), lambda _: None):
        function(**layer)
    return saved


def op_arguments(name, flip):
    layer = trainable_layer(9, 12, 5, 3, 2, flip=flip)
    x, ids, weights, gate_up, down = (layer[key] for key in ("x", "expert_ids", "weights", "gate_up", "down"))
    routed, biases = _ops.route(ids, 3), (layer["gate_up_bias"], layer["down_bias"])
    hidden, gates, outputs = (torch.randn(18, width, requires_grad=True) for width in (5, 10, 12))
    stacks = [part.clone().requires_grad_() for part in down.detach().split([1, 2])]
    return {
        "route": [(ids, 3)],
        "moe": [
            (x, *routed, weights, [gate_up], stacks, *biases),
            (x, *routed, weights.detach(), [gate_up.detach()], [down.detach()], None, None),
        ],
        "product": [
            (x, *routed, None, [gate_up], biases[0], True, False),
            (hidden, *routed, None, stacks, None, False, False),
            (hidden, *routed, weights, [down], biases[1], False, True),
        ],
        "sum_places": [(outputs, *routed, weights)],
        "sum_places_backward": [(x, outputs, *routed, weights, needs) for needs in ([True, False], [False, True])],
        "down_backward": [
            (x, gates, *routed, weights, stacks, biases[1], True, [True, True, False]),
            (x, hidden, *routed, weights, [down], None, False, [False, False, True]),
        ],
        "matrix_gradient": [
            (gates, x, *routed, gate_up, 0, True, False),
            (x, hidden, *routed, stacks[1], 1, False, True),
        ],
        "bias_gradient": [(x, *routed, weights), (gates, *routed, None)],
    }[name]


@every_layout
@pytest.mark.parametrize("name", ["route", "moe", "product", "sum_places"])
def test_forward_ops_pass_opcheck(name, flip):
    for arguments in op_arguments(name, flip):
        assert set(torch.library.opcheck(getattr(_ops, name), arguments).values()) == {"SUCCESS"}


@every_layout
@pytest.mark.parametrize("name", ["sum_places_backward", "down_backward", "matrix_gradient", "bias_gradient"])
def test_backward_ops_pass_opcheck(name, flip):
    for arguments in torch.utils._pytree.tree_map_only(torch.Tensor, torch.detach, op_arguments(name, flip)):
        assert set(torch.library.opcheck(getattr(_ops, name), arguments).values()) == {"SUCCESS"}


@every_form
def test_a_call_that_nobody_records_skips_the_ops(form, monkeypatch):
    layer = trainable_layer(9, 8, 4, 3, 2)
    expected = form(**layer)
    for name in "route", "moe", "product", "sum_places":
        monkeypatch.delattr(_ops, name)
    assert torch.equal(form(**{name: tensor.detach() for name, tensor in layer.items()}), expected)
    with torch.inference_mode():
        assert torch.equal(form(**layer), expected)


@pytest.mark.quick
@every_layout
@pytest.mark.parametrize("form", [moe, unfused])
@pytest.mark.parametrize("tokens", [2, 150])
@pytest.mark.parametrize(
    ("stored", "dtype"),
    [(torch.float32, torch.bfloat16), (torch.float32, torch.float16), (torch.bfloat16, torch.float16)],
    ids=str,
)
def test_autocast_equals_casting_every_operand(form, flip, tokens, stored, dtype):
    layer = trainable_layer(tokens, 211, 199, 3, 2, dtype=stored, flip=flip)
    cast = {
        name: each if name in ("expert_ids", "weights") else each.detach().to(dtype).requires_grad_()
        for name, each in layer.items()
    }
    expected = run_backward(form, cast)
    with torch.autocast("cpu", dtype):
        y = form(**layer)
    torch.testing.assert_close(y, expected.pop("y"), rtol=0, atol=0)
    y.backward(fixed_gradient(y))
    for name, gradient in expected.items():
        if name in ("gate_up", "down"):  # rounded once, to their own dtype
            assert layer[name].grad.dtype == stored
            torch.testing.assert_close(
                layer[name].grad.to(dtype),
                gradient,
                rtol=0 if stored == torch.float32 else 2**-7,
                atol=0 if stored == torch.float32 else 2**-23,
            )
        else:
            assert torch.equal(layer[name].grad, gradient.to(layer[name].dtype))


@every_form
def test_autocast_casts_no_stack(form):
    layer = trainable_layer(1, 16, 8, 4, 2)
    with torch.autocast("cpu"), torch.no_grad(), Calls() as calls:
        assert form(**layer).dtype == torch.bfloat16
    assert {args[0].dim() for op, args in calls.seen if op is torch.ops.aten._to_copy.default} == {2}


def test_an_overflow_in_float16_shows_in_the_gradients():
    layer = trainable_layer(9, 8, 4, 3, 2)
    with torch.autocast("cpu", torch.float16):
        y = moe(**layer)
    (y.float().sum() * 2**20).backward()
    assert not any(tensor.grad.isfinite().all() for tensor in layer.values() if tensor.requires_grad)


@every_form
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("autocast", [False, True])
def test_checkpointing_changes_no_bit(form, reentrant, autocast):
    layer = trainable_layer(40, 16, 8, 3, 2)
    others = {name: tensor for name, tensor in layer.items() if name != "x"}
    with torch.autocast("cpu", enabled=autocast):
        expected = run_backward(form, layer)
        y = checkpoint(lambda x: form(x=x, **others), layer["x"], use_reentrant=reentrant)
    y.backward(fixed_gradient(y))
    results = {name: y if name == "y" else layer[name].grad for name in expected}
    torch.testing.assert_close(results, expected, rtol=0, atol=0)


@every_form
@every_layout
def test_a_hook_on_saved_tensors_may_change_their_layout(form, flip):
    def reversed_strides(tensor):
        return tensor.detach().mT.contiguous().mT if tensor.dim() > 1 else tensor.detach()

    layer = trainable_layer(40, 16, 8, 3, 2, flip=flip)
    with torch.autograd.graph.saved_tensors_hooks(reversed_strides, lambda tensor: tensor):
        results = run_backward(form, layer)
    assert_all_match(results, run_backward(reference.moe, exact(layer)), torch.float32)


@every_form
def test_what_is_saved_does_not_depend_on_the_data(form):
    layers = [trainable_layer(*shape) for shape in ((9, 8, 4, 3, 2), (9, 8, 4, 3, 2), (0, 8, 4, 3, 2), (9, 8, 4, 0, 2))]
    layers[1]["expert_ids"].fill_(-1)
    first, *others = ([(each.dtype, each.dim()) for each in saved_by(form, layer)] for layer in layers)
    assert others == [first] * 3


def test_the_fused_layer_saves_one_row_for_each_used_place():
    layer = trainable_layer(64, 32, 16, 3, 8)
    layer["expert_ids"][:, 1:] = -1
    inputs, used = {tensor.data_ptr() for tensor in layer.values()}, int((layer["expert_ids"] >= 0).sum())
    own = [each.shape for each in saved_by(moe, layer) if each.data_ptr() not in inputs and each.is_floating_point()]
    assert own == [(used, 32)]


@every_form
@pytest.mark.parametrize("dynamic", [None, True])
def test_one_graph_serves_every_token_count(form, dynamic):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    compiled = torch.compile(partial(form), fullgraph=True, dynamic=dynamic, backend=backend)
    for tokens in 5, 9, 60, 31:
        layer = trainable_layer(tokens, 16, 7, 3, 2, flip=(True, False))
        assert_all_match(run_backward(compiled, layer), run_backward(form, layer), torch.float32)
    assert len(graphs) == (1 if dynamic else 2)


@every_form
@pytest.mark.parametrize("shape", [(0, 8, 4, 3, 2), (5, 8, 4, 0, 2)], ids=str)
def test_compiled_with_no_token_or_no_expert(form, shape):
    torch.compiler.reset()
    layer = trainable_layer(*shape)
    results = run_backward(torch.compile(form, fullgraph=True, backend="aot_eager"), layer)
    assert not any(result.any() for result in results.values())


def test_inductor_with_checkpointing_and_autocast():
    def block(x, **others):
        return checkpoint(lambda x: x + unfused(x=x, **others) + moe(x, **others), x, use_reentrant=False)

    torch.compiler.reset()
    compiled = torch.compile(block, fullgraph=True, dynamic=True)
    for tokens in 5, 60:
        layer = trainable_layer(tokens, 16, 7, 3, 2, flip=(True, False))
        with torch.autocast("cpu"):
            results = run_backward(compiled, layer)
        expected = run_backward(lambda **layer: layer["x"] + 2 * reference.moe(**layer), exact(layer))
        assert_all_match(results, expected, torch.bfloat16)


def test_a_bad_id_raises_in_compiled_code():
    compiled = torch.compile(lambda ids: route(ids, 3).offsets, fullgraph=True, backend="aot_eager")
    with pytest.raises(ValueError, match="expert id 3, but there are 3 experts"):
        compiled(torch.tensor([[0, 3]]))


@every_form
def test_double_backward_raises(form):
    layer = trainable_layer(9, 8, 4, 3, 2)
    with pytest.raises(NotImplementedError, match="no double backward"):
        torch.autograd.grad(form(**layer).sum(), layer["x"], create_graph=True)


@every_form
@every_layout
@pytest.mark.parametrize("changed", ["x", "weights", "gate_up", "down"])
def test_a_change_in_place_before_backward_raises(form, flip, changed):
    layer = trainable_layer(9, 8, 4, 3, 2, flip=flip)
    y = form(**layer)
    with torch.no_grad():
        layer[changed].add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@every_form
def test_a_stack_that_was_resized_before_backward_raises(form):
    layer = trainable_layer(9, 8, 4, 3, 2)
    y = form(**layer)
    layer["down"].data = layer["down"].data[:1].clone()
    with pytest.raises(RuntimeError, match=r"changed from \(\[3, 8, 4\].* to \(\[1, 8, 4\]"):
        y.sum().backward()


@every_form
def test_the_result_may_be_changed_in_place_and_backward_run_twice(form):
    layer = trainable_layer(9, 8, 4, 3, 2)
    expected = run_backward(form, layer)
    y = form(**layer).mul_(0.5)
    for _ in range(2):
        y.backward(fixed_gradient(y), retain_graph=True)
    assert torch.equal(layer["down"].grad, expected["down"])
