"""A transformers model whose experts are split over the ranks."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, TypeVar, Unpack

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import logging

from fluidic_expert_fabric._core import Fabric, Offer, Options, Stats, declining, take_seat
from fluidic_expert_fabric._experts import (
    Choice,
    ExpertStore,
    Split,
    Wanted,
    dense_choices,
    find_experts,
    keep_only,
    memory_of,
    packed_dense,
    replace_parameters,
    shape_of,
    split_names,
    split_parameters,
    top_k_of,
)
from fluidic_expert_fabric._hf._calls import has_whole_calls, make_calls_whole
from fluidic_expert_fabric._hf._guards import guard_packed, hide_experts_from_ddp, install_guards, refuse_own_saving
from fluidic_expert_fabric._hf._stepping import check_native, prepare_steps, steppers_of, why_not_native
from fluidic_expert_fabric._hf._weights import checksums_of, drawn_by_each_rank
from fluidic_expert_fabric._model import (
    fabric_of,
    find_sharded,
    install_layers,
    remember,
    samples_of,
    sharded_layers,
    unpatch_model,
)
from fluidic_expert_fabric._recovery import RankRecovery, recovery_of
from pim_hbm_bypass import Placement

Model = TypeVar("Model", bound=nn.Module)


def shard(
    model: Model,
    *,
    quantize: Choice = None,
    quantize_dense: Choice = None,
    native: bool = True,
    **options: Unpack[Options],
) -> Model:
    """Keep only this rank's experts of `model`, in place, and reach the others' through the fabric.

    Collective, with the same weights on every rank. Twice is harmless.

    Args:
        quantize: packs the experts, as in `from_pretrained`.
        quantize_dense: packs the other matrices.
        native: whether the native step may run the dense part.
        options: `Fabric`'s keywords.
    """
    if found := find_sharded(model):
        before = {**(Fabric.__init__.__kwdefaults__ or {}), **found.options}
        changed = [name for name, value in options.items() if before.get(name) != value]
        wanted, stores = Wanted.of(quantize, quantize_dense), [layer.store for layer in sharded_layers(model)]
        changed += ["native"] * any(stepper.native and not check_native(native) for stepper in steppers_of(model))
        if changed := changed + ["quantize"] * bool(_repacking(model, stores, wanted, [])):
            raise ValueError(f"The model is already sharded with another {changed[0]}. Load it again to change that.")
        _adopt(model, found.fabric)
        return model
    seat = take_seat(options.get("rendezvous"), options.get("step_timeout"))
    with declining(seat):
        check_native(native)
        stores, wanted = find_experts(model), Wanted.of(quantize, quantize_dense)
        if any(store.device.type == "meta" for store in stores):
            raise ValueError("The model's experts are on the meta device. Load it with fef.from_pretrained.")
        checksums = checksums_of(model, drawn_by_each_rank(model)) if seat.world_size > 1 else {}
        fabric = connect(model, stores, options | {"rendezvous": seat}, checksums, stores[0].device, wanted)
    try:
        # First, so that an error leaves the model as it was.
        changes = _repacking(model, stores, wanted, fabric.group.held)
        if fabric.world_size > 1:
            for stack in stores[0].stacks[1], stores[-1].stacks[1]:
                remember(stack, samples_of(stack, Split()))
            keep_only(stores, fabric.group.held, but=changes)
        replace_parameters(model, changes)
    except BaseException as error:
        fabric.give_up(error)
        raise
    install(model, stores, fabric, options)
    prepare_steps(model, native)
    return model


def _repacking(
    model: nn.Module, stores: Sequence[ExpertStore], wanted: Wanted, held: Sequence[int]
) -> dict[Tensor, Tensor]:
    """What should stand in place of each parameter that is not as wanted. Stacks hold only `held`."""
    changes: dict[Tensor, Tensor] = {}
    for store in logging.tqdm(stores, desc="Quantizing experts", disable=not (wanted.experts and held)):
        for index, stack in enumerate(store.stacks[:2]):
            none = stack.detach()[:0]
            if stack not in changes and (like := store.repacked(index, none, wanted.experts)) is not none:
                changes[stack] = Split().empty_like(like, len(held))
                for bank, expert in zip(memory_of(changes[stack]), held, strict=True):
                    bank.copy_(memory_of(store.repacked(index, stack.detach()[expert], wanted.experts)))
    if wanted.dense is None:
        return changes
    skipped = drawn_by_each_rank(model) | split_names(model)
    return changes | packed_dense(model, dense_choices(model, wanted.dense, stores[0].dtype, skipped).items())


def unshard(model: Model) -> Model:
    """Give every rank all experts again, in place, and close the fabric. Collective.

    The experts' gradients are dropped, and an optimizer's state for them no longer fits.
    """
    fabric = fabric_of(model)
    fabric.group.check_all_dense("unshard")
    fabric.recovery.repair()
    with fabric.exchange.together("unshard"):
        fabric.group.check_covered()
        splits = split_parameters(model) if fabric.world_size > 1 else {}
        whole = {weight: _gathered(weight.detach(), split, fabric) for weight, split in splits.items()}
    for weight, data in whole.items():
        weight.grad, weight.data = None, data
    unpatch_model(model)
    guard_packed(model)
    fabric.close()
    return model


def rank(model: nn.Module | Fabric) -> int:
    return fabric_of(model).rank


def world_size(model: nn.Module | Fabric) -> int:
    return fabric_of(model).world_size


def serve(model: nn.Module | Fabric) -> bool:
    """A barrier that serves this rank's experts while it waits. Call it before any torch.distributed collective.

    Returns False once nobody is left to bring work, so a worker can loop with `while fef.serve(model)`.
    """
    fabric = fabric_of(model)
    return fabric.generation.serve(fabric.recovery.repair if fabric.group.bad_banks() else None)


def service(model: nn.Module | Fabric) -> AbstractContextManager[None]:
    """Inside this block a thread answers the other ranks, and a serving call from any thread waits for none of theirs.

    All ranks enter it, or call `serve`. Leaving it is `serve`.
    """
    return fabric_of(model).service()


def stats(model: nn.Module | Fabric) -> Stats:
    fabric = fabric_of(model)
    if isinstance(model, Fabric):
        return fabric.stats()
    splits, sizes = (
        split_parameters(model),
        {weight: weight.nbytes * (not weight.is_meta) for weight in model.parameters()},
    )
    in_experts = sum(sizes[weight] for weight in splits)
    expert_bytes, dense_bytes = in_experts + recovery_of(fabric).reserve_bytes, sum(sizes.values()) - in_experts
    reason = why_not_native(model)
    return replace(
        fabric.stats(), expert_bytes=expert_bytes, dense_bytes=dense_bytes, native=reason is None, why_not_native=reason
    )


def close(model: nn.Module | Fabric, error: BaseException | None = None) -> None:
    """Serve until every rank is done with this model, then let go of it. A normal exit does the same.

    With an `error`, go at once. The other ranks then raise RankLost with its text.
    """
    fabric_of(model).close(error)


def connect(
    model: nn.Module,
    stores: Sequence[ExpertStore],
    options: Options,
    checksums: Mapping[str, int],
    device: Any,
    wanted: Wanted,
    placement: Placement | None = None,
    offer: Offer | None = None,
) -> Fabric:
    shape = shape_of(stores)
    settings = {
        "the experts' class": sorted({type(store.module).__name__ for store in stores}),
        "the number of expert layers": len(stores),
        "the experts' width": sorted({store.width for store in stores}),
        "the experts' activation": sorted({store.activation_settings for store in stores}),
        "quantize": wanted.experts,
        "quantize_dense": wanted.dense,
        **{
            f"the checksum of their weights ({part}, which must be from one checkpoint or one seed)": f"{value:x}"
            for part, value in checksums.items()
        },
    }
    return Fabric(
        shape.hidden,
        shape.num_experts,
        top_k_of(model, stores),
        shape.dtype,
        device=device,
        placement=placement,
        settings=settings,
        offer=offer,
        **options,
    )


def install(model: nn.Module, stores: Sequence[ExpertStore], fabric: Fabric, options: Options) -> None:
    """The stores already hold only this rank's experts."""
    RankRecovery(fabric, install_layers(model, stores, fabric, options)).watch_gpu(stores[0].device)
    install_guards(model, stores, fabric)
    _adopt(model, fabric)


def _adopt(model: nn.Module, fabric: Fabric) -> None:
    """Also for a module around one that is sharded already."""
    if fabric.world_size > 1:
        hide_experts_from_ddp(model)
    for part in [part for part in model.modules() if part is model or isinstance(part, PreTrainedModel)]:
        if not has_whole_calls(part) and any(map(find_sharded, part.children())):
            make_calls_whole(part, fabric)
            if fabric.world_size > 1:
                refuse_own_saving(part)
    guard_packed(model)


def _gathered(weight: Tensor, split: Split, fabric: Fabric) -> Tensor:
    own = split.by_expert(weight)
    experts = [fabric.placement.experts[rank] for rank in fabric.members]
    parts = [
        own if rank == fabric.rank else own.new_empty(len(held), *own.shape[1:])
        for rank, held in zip(fabric.members, experts, strict=True)
    ]
    fabric.exchange.share(parts)
    whole = split.empty_like(weight, fabric.num_experts)
    for held, part in zip(experts, parts, strict=True):
        split.by_expert(whole)[list(held)] = part
    return whole
