"""A sharded model of any family against transformers' own code."""

import copy

import torch

import fluidic_expert_fabric as fef
from every_family import hooked_classes, output_of, tiny_models_of
from fluidic_expert_fabric import fabric_of
from fluidic_expert_fabric._experts import find_experts, split_parameters
from one_process import own_part
from tiny_models import assert_near


def gradients_of(model):
    """With zeros for an expert that nobody chose, where transformers' own code leaves None."""
    return {name: torch.zeros_like(each) if each.grad is None else each.grad for name, each in model.named_parameters()}


def loss_of(output):
    # Not a mean of squares, which is constant after a norm.
    return (output * torch.arange(output.numel(), device=output.device).view_as(output).sin()).sum()


def assert_same_gradients(ours, theirs, tolerance=1e-4):
    # A gradient that is zero in exact arithmetic, such as a key bias's, is only the rounding of larger ones.
    largest = {name: each.abs().max().item() if each.numel() else 0 for name, each in theirs.items()}
    floor = max(largest.values()) / 100
    for name, expected in theirs.items():
        allowed = tolerance * max(largest[name], floor)
        torch.testing.assert_close(ours[name], expected, rtol=0, atol=allowed, msg=f"{name}: {{}}".format)


def compare_sharded(rank, whole, **options):
    """Served, in step, and the gradients of the mean of the ranks' losses. Returns the sharded model."""
    model = fef.shard(copy.deepcopy(whole), step_timeout=60, **options)
    ranks, top_ks = fef.world_size(model), []
    for store in find_experts(model):
        store.module.register_forward_pre_hook(lambda module, inputs: top_ks.append(inputs[1].shape[1]))
    expected = [output_of(whole, seed) for seed in range(ranks)]
    (sum(map(loss_of, expected)) / ranks).backward()
    with torch.no_grad():
        assert_near(output_of(model, rank), expected[rank], "served")
    output = output_of(model, rank)
    assert_near(output, expected[rank], "in step")
    loss_of(output).backward()
    fef.sync_gradients(model)
    assert_same_gradients(gradients_of(model), own_part(model, gradients_of(whole)))
    assert fabric_of(model).top_k == max(top_ks)
    return model


def shard_every_family(rank, device="cpu"):
    for family in hooked_classes():
        try:
            for whole in tiny_models_of(family):
                model = compare_sharded(rank, whole.to(device))
                assert {len(stack) for stack in split_parameters(model)} == {4}
                fef.close(model)
        except Exception as error:
            error.add_note(f"The family is {family}.")
            raise
