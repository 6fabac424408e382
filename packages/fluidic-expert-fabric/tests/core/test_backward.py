"""Training a model of one's own on real processes. test_fabric.py checks the gradients of its cases too."""

import copy

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fluidic_expert_fabric as fef
import fng
from jobs import Experts, check_every_way, loss_of, on_ranks, open_fabric, tokens_for, with_gradients


def bare(fabric, experts):
    def layer(*inputs):
        batch = fabric.dispatch(*inputs)
        return fabric.combine(experts(batch.rows, batch.banks, batch.weights), batch)

    return layer


def poisoned_buffers(rank):
    # With this, torch fills every new tensor with NaN.
    torch.use_deterministic_algorithms(True)
    with open_fabric(max_tokens=16) as fabric:
        x, ids, weights = tokens_for(fabric, 16)
        for _ in range(2):  # both regions of the heap
            fabric.dispatch(x * torch.nan, torch.tensor([[0, 7]]).expand_as(ids), weights * torch.nan)
        for step in range(3):
            check_every_way(fabric, tokens_for(fabric, (5, 11)[rank], step), bias=True)


def test_nan_in_spare_rows_and_old_buffers_reaches_no_gradient():
    on_ranks(2, poisoned_buffers)


def idle_rank(rank, input_gradient):
    with open_fabric() as fabric:
        experts = Experts(fabric)
        layer, stacks = fabric.layer(experts).train(), [stack.clone().requires_grad_() for stack in experts.whole]
        optimizers = [torch.optim.AdamW(each, lr=0.01, eps=1e-4, weight_decay=0.1) for each in (experts.local, stacks)]
        for step in range(3):
            generator = torch.Generator().manual_seed(step)
            x, ids = torch.randn(2, 16, 32, generator=generator), torch.tensor([0, 1]).expand(16, 2)
            weights = torch.rand(16, 2, generator=generator)
            layer(x[rank].requires_grad_(input_gradient), ids, weights).square().mean().backward()
            sum(experts.plain((each, ids, weights), stacks).square().mean() for each in x).backward()
            assert all(not stack.grad[2 * (rank == 0) :].any() for stack in experts.local)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        torch.testing.assert_close(experts.local, [stack[fabric.local_experts] for stack in stacks])


@pytest.mark.quick
@pytest.mark.parametrize("input_gradient", [True, False])
def test_a_rank_that_receives_nothing_trains_with_zero_gradients(input_gradient):
    on_ranks(2, idle_rank, input_gradient)


def some_gradients(rank):
    with open_fabric(heap_bytes=fng.RowFormat(32, 2, "float32").heap_bytes(3, 2)) as fabric:
        for for_x, for_weights, for_experts in [(True, False, False), (False, True, False), (False, False, True)]:
            experts, (x, ids, weights) = Experts(fabric), tokens_for(fabric, 5 * rank)
            for stack in experts.local:
                stack.requires_grad_(for_experts)
            inputs = x.requires_grad_(for_x), ids.clone(), weights.requires_grad_(for_weights)
            batch = fabric.dispatch(*inputs)
            assert (batch.rows.requires_grad, batch.weights.requires_grad) == (for_x, for_weights)
            inputs[1].fill_(0)  # the batch has a copy
            loss_of(fabric.combine(experts(batch.rows, batch.banks, batch.weights), batch), rank).backward()
            experts.check_gradients((x, ids, weights))


def test_only_the_gradients_that_are_needed_are_made():
    on_ranks(3, some_gradients)


def ignore_the_rows_on_rank_1(rank):
    with open_fabric() as fabric:
        x = torch.ones(3, 32, requires_grad=True)
        layer = fabric.layer(lambda rows, *_: torch.zeros(rows.shape) if rank else 2 * rows)
        layer(x, torch.tensor([[0, 7]] * 3), torch.ones(3, 2)).sum().backward()
        assert (x.grad == 2).all()


def test_a_function_that_ignores_its_rows_on_one_rank_leaves_no_peer_waiting():
    on_ranks(2, ignore_the_rows_on_rank_1)


def under_autocast(rank, dtype, tolerance):
    with open_fabric() as fabric:
        experts, inputs = Experts(fabric), with_gradients(tokens_for(fabric))
        layer = fabric.layer(experts)
        with torch.autocast("cpu", dtype):
            assert fabric.dispatch(*inputs).rows.dtype == dtype
            results = [bare(fabric, experts)(*inputs), layer(*inputs)]
            with torch.no_grad():
                results.append(layer(*inputs))
        for y in results:
            assert y.dtype == dtype
            experts.check(y.float(), inputs, tolerance)
            if y.requires_grad:
                loss_of(y, rank).backward()
                experts.check_gradients(inputs, tolerance)
        with torch.autocast("cpu", dtype, enabled=rank == 0), pytest.raises(fef.OutOfStep, match="sends float32 rows"):
            layer(*inputs)


@pytest.mark.quick
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 2**-5), (torch.float16, 2**-8)], ids=str)
def test_rows_travel_in_the_dtype_of_autocast(dtype, tolerance):
    on_ranks(2, under_autocast, dtype, tolerance)


def two_layers(layers, reentrant):
    def run(x, ids, weights):
        for layer in layers:
            x = x + (
                layer(x, ids, weights)
                if reentrant is None
                else checkpoint(layer, x, ids, weights, use_reentrant=reentrant)
            )
            ids = ids.flip(0)
        return x

    return run


def checkpointed(rank, as_layer, reentrant, max_tokens, options):
    torch._dynamo.config.fail_on_recompile_limit_hit = True
    with open_fabric(max_tokens=max_tokens, step_timeout=300) as fabric:
        experts = [Experts(fabric, seed) for seed in range(2)]
        layers = [fabric.layer(each).train() if as_layer else bare(fabric, each) for each in experts]
        ours = two_layers(layers, reentrant)
        runs = [two_layers(layers, None), ours if options is None else torch.compile(ours, **options)]
        for step in range(20):
            results = []
            for run in runs:
                inputs = with_gradients(tokens_for(fabric, 5 + (17 * step + 29 * rank) % 56, step))
                leaves = [inputs[0], inputs[2], *experts[0].local, *experts[1].local]
                y = run(*inputs)
                loss_of(y, rank).backward()
                results.append([y, *(copy.copy(leaf.grad) for leaf in leaves)])
                for leaf in leaves:
                    leaf.grad = None
            for ours, eager in zip(*results, strict=True):
                torch.testing.assert_close(ours, eager, rtol=0, atol=1e-5 * max(1, eager.abs().max().item()))


@pytest.mark.quick
@pytest.mark.parametrize(
    ("as_layer", "reentrant", "max_tokens", "options"),
    [
        (False, False, None, None),
        (True, False, None, None),
        (True, True, None, None),
        (False, False, None, {"backend": "aot_eager"}),
        (True, True, None, {"backend": "aot_eager"}),
        (True, False, None, {}),
        (False, False, None, {"backend": "aot_eager", "fullgraph": True}),
        (True, False, 64, {"fullgraph": True}),
    ],
    ids=str,
)
def test_checkpointed_and_compiled_layers_equal_eager_mode(as_layer, reentrant, max_tokens, options):
    on_ranks(2, checkpointed, as_layer, reentrant, max_tokens, options)


def backward_out_of_step(rank, mistake):
    with open_fabric() as fabric:
        layer, inputs = fabric.layer(Experts(fabric)), with_gradients(tokens_for(fabric))
        inputs[0].requires_grad_(rank == 0 or mistake != "needs")
        results = [layer(*inputs) for _ in range(2)]
        with pytest.raises(fef.OutOfStep) as caught:
            results[rank * (mistake == "order")].sum().backward()
        return str(caught.value)


@pytest.mark.parametrize(("mistake", "text"), [("needs", "for the routing weights alone"), ("order", "with another")])
def test_backward_passes_that_differ_raise_on_all_ranks(mistake, text):
    assert all(text in message for message in on_ranks(2, backward_out_of_step, mistake))


def test_a_serving_call_has_no_backward_pass():
    with open_fabric() as fabric:
        layer = fabric.layer(Experts(fabric))
        with fabric.serving():
            y = layer(*tokens_for(fabric))
        with pytest.raises(fef.FabricError, match="serving call has no backward pass"):
            y.sum().backward()
