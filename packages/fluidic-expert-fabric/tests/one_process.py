"""One process that runs each rank's batch in turn, and the comparison of a rank with it."""

import copy

import torch

import fluidic_expert_fabric as fef
from fluidic_expert_fabric import fabric_of
from fluidic_expert_fabric._experts import split_parameters
from tiny_models import tiny_model


def pair(family="mixtral", **changes):
    whole = tiny_model(family, num_hidden_layers=2, **changes).train()
    return fef.shard(copy.deepcopy(whole), step_timeout=300), whole


def batch_of(rank, step=0, part=0):
    """Each rank has its own tokens and length."""
    generator = torch.Generator().manual_seed(10_000 * step + 100 * part + rank)
    tokens = torch.randint(1, 128, (1 + rank % 2, 5 + 2 * rank + step % 3), generator=generator)
    return {"input_ids": tokens, "labels": tokens}


def loss_on(model, rank, step=0, part=0):
    """With the batch on the model's device."""
    return model(**{name: each.to(model.device) for name, each in batch_of(rank, step, part).items()}).loss


def mean_loss(whole, ranks, step=0, part=0):
    return sum(loss_on(whole, rank, step, part) for rank in range(ranks)) / ranks


def gradients_of(model):
    return {name: weight.grad.clone() for name, weight in model.named_parameters() if weight.grad is not None}


def weights_of(model):
    return {name: weight.detach().clone() for name, weight in model.named_parameters()}


def own_part(model, tensors):
    """What this rank should hold of `tensors`, which are named like the whole model's parameters."""
    fabric, splits = fabric_of(model), split_parameters(model)

    def part(weight, tensor):
        if weight not in splits:
            return tensor
        own = tensor.new_empty(weight.shape)
        splits[weight].by_expert(own).copy_(splits[weight].by_expert(tensor)[fabric.local_experts])
        return own

    return {name: part(model.get_parameter(name), tensor) for name, tensor in tensors.items()}


def assert_matches(ours, model, theirs, tolerance=1e-5):
    torch.testing.assert_close(ours, own_part(model, theirs), rtol=tolerance, atol=tolerance)
