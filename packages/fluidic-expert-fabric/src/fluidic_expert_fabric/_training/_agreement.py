"""Keeping the weights that several ranks hold the same on all of them: the dense ones, and experts' copies."""

import zlib
from collections.abc import Iterable, Mapping, Sequence
from weakref import WeakSet

import torch
from torch import Tensor, nn

from fluidic_expert_fabric._core import Fabric
from fluidic_expert_fabric._experts import Split, layout_of, split_parameters
from fluidic_expert_fabric._model import patch
from fng import FabricError

# On a parameter: which ranks have agreed on its value, and its shape then.
_AGREED = "_fluidic_agreed"
_SAMPLED_TENSORS, _SAMPLED_STACKS, _SAMPLED_VALUES = 64, 5, 16
# The fabrics whose gradients have been synced at least once.
synced: WeakSet[Fabric] = WeakSet()
REMEDY = (
    "Call fef.sync_gradients once before each optimizer step, clip with fef.clip_grad_norm_, and give every rank the "
    "same optimizer and schedule. Then resume from a checkpoint."
)


def start_equal(dense: Sequence[nn.Parameter], scales: object, fabric: Fabric) -> None:
    """Give all ranks the first one's values of new weights, such as an adapter or a head, and check the others."""
    exchange, new = fabric.exchange, _new(dense, fabric)
    trained = [weight for weight in dense if weight.requires_grad]
    check_alike(exchange.gather([signature(new), signature(trained), zlib.crc32(repr(scales).encode())]), fabric)
    for weight in new:
        exchange.share(_from_first(weight, fabric))
    mark_agreed(new, fabric)
    _compare(trained, fabric, REMEDY)


def check_dense_equal(model: nn.Module, fabric: Fabric) -> None:
    """In step, for the weights that train."""
    splits = split_parameters(model)
    trained = agreed((each for each in model.parameters() if each.requires_grad and each not in splits), fabric)
    # After a loss, some ranks may have marked more weights than others.
    alike = fabric.group.first_to_differ(fabric.exchange.gather(signature(trained))) is None
    _compare(trained if alike else [], fabric, REMEDY)


def check_new(dense: Sequence[nn.Parameter], fabric: Fabric) -> None:
    """For weights outside the sharded model, which have already been used when we first see them."""
    new = _new(dense, fabric)
    check_alike(fabric.exchange.gather(signature(new)), fabric)
    if new:
        _compare(new, fabric, "Make them from one seed, or call fef.shard on the module that holds them all.")
    mark_agreed(new, fabric)


def start_copies_equal(splits: Mapping[nn.Parameter, Split], fabric: Fabric) -> None:
    """The same for the copies of experts. Those that are frozen came from one checkpoint."""
    exchange, copies = fabric.exchange, fabric.group.copies
    trained = [weight for weight in splits if weight.requires_grad and not layout_of(weight)]
    new = _new(trained, fabric)
    check_alike(exchange.gather([len(new), len(trained)]), fabric)
    for weight in new:
        copies.take_first(splits[weight].by_expert(weight.detach()))
    mark_agreed(new, fabric)
    if chosen := [splits[each].by_expert(each.detach()) for each in trained[:: len(trained) // _SAMPLED_STACKS + 1]]:
        corners = [each[(slice(None), *[slice(4)] * (each.ndim - 1))].flatten(1).float().cpu() for each in chosen]
        limit = max(1e-4, *(torch.finfo(each.dtype).eps / 4 for each in chosen))
        if (distance := max(map(copies.distance, corners))) > limit:
            raise FabricError(
                f"The experts of rank {fabric.rank} differ from their copies by {distance:.1e} of their size. {REMEDY}"
            )


def agreed(weights: Iterable[nn.Parameter], fabric: Fabric) -> list[nn.Parameter]:
    return [weight for weight in weights if getattr(weight, _AGREED, None) == _agreement(weight, fabric)]


def mark_agreed(weights: Iterable[nn.Parameter], fabric: Fabric) -> None:
    for weight in weights:
        patch(weight, _AGREED, _agreement(weight, fabric))


def signature(tensors: Sequence[Tensor]) -> int:
    return zlib.crc32(repr([(*each.shape, each.dtype) for each in tensors]).encode())


def check_alike(signatures: Sequence[object], fabric: Fabric) -> None:
    if (rank := fabric.group.first_to_differ(signatures)) is not None:
        raise FabricError(
            f"Rank {rank} has other parameters than rank {fabric.members[0]}, trains others, or scales an adapter "
            "otherwise. Add, scale, cast and freeze the same ones on every rank."
        )


def _from_first(values: Tensor, fabric: Fabric) -> list[Tensor]:
    return [values, *[values.new_empty(0)] * (len(fabric.members) - 1)]


def _agreement(weight: nn.Parameter, fabric: Fabric) -> object:
    # A loss may come while some ranks have marked a weight and others have not, so the survivors agree anew.
    return fabric.exchange.handle, fabric.members, weight.shape


def _new(dense: Sequence[nn.Parameter], fabric: Fabric) -> list[nn.Parameter]:
    """Packed weights were compared as they were loaded, and cannot change."""
    plain = (weight for weight in dense if not layout_of(weight))
    return [weight for weight in plain if getattr(weight, _AGREED, None) != _agreement(weight, fabric)]


def _compare(weights: Sequence[nn.Parameter], fabric: Fabric, remedy: str) -> None:
    """By a sample. Once gradients are synced, it allows for what different processors' rounding adds up to."""
    chosen = [weight.detach() for weight in weights if weight.numel() and not layout_of(weight)]
    chosen = chosen[:: len(chosen) // _SAMPLED_TENSORS + 1]
    if not chosen:
        return
    steps = torch.arange(_SAMPLED_VALUES, device=chosen[0].device)
    samples = [each.take((steps * each.numel() // _SAMPLED_VALUES).to(each.device)) for each in chosen]
    ours = torch.stack([each.to(steps.device, torch.float32) for each in samples]).cpu()
    first = ours.clone()
    fabric.exchange.share(_from_first(first, fabric))
    apart = ((ours - first).norm(dim=1) / torch.maximum(ours.norm(dim=1), first.norm(dim=1))).nan_to_num(0).mean()
    limit = max(1e-4, *(torch.finfo(each.dtype).eps / 4 for each in chosen)) if fabric in synced else 0
    for rank, distance in zip(fabric.members, fabric.exchange.gather(apart.item()), strict=True):
        if distance > limit:
            raise FabricError(
                f"The dense weights of rank {rank} differ from rank {fabric.members[0]}'s by {distance:.1e} of "
                f"their size. {remedy}"
            )
