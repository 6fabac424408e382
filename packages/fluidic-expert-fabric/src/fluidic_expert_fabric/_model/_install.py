"""Putting sharded layers into a model, and finding them again."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn

from fluidic_expert_fabric._core import Fabric, Options
from fluidic_expert_fabric._experts import ExpertStore, Split, block_name, layout_of, wrappers_from
from fluidic_expert_fabric._model._layer import ShardedLayer
from fluidic_expert_fabric._model._overwriting import Watch
from fluidic_expert_fabric._model._patches import patch

_layers: WeakSet[ShardedLayer] = WeakSet()


def install_layers(
    model: nn.Module, stores: Sequence[ExpertStore], fabric: Fabric, options: Options
) -> list[ShardedLayer]:
    """The stores already hold only this rank's experts."""
    _watch_for_adapters()
    layers: list[ShardedLayer] = []
    watch = Watch(fabric, lambda: _witnesses(layers))
    for store in stores:
        block = model.get_submodule(block_name(store.name))
        layers.append(ShardedLayer(store, block, fabric, options, watch))
        patch(store.module, "forward", layers[-1])
        if store.is_llama4:
            patch(block, "forward", functools.partial(_llama4_forward, block))
        for stack in store.stacks:
            patch(stack, "ds_shape", torch.Size(Split().shape(stack.shape, fabric.num_experts)))
    _layers.update(layers)
    return layers


def live_shares() -> dict[Tensor, tuple[Split, Fabric]]:
    """Every parameter of this process that is split over several ranks. It is for hooks that are given no model."""
    return {
        weight: (split, layer.fabric)
        for layer in list(_layers)
        if layer.fabric.world_size > 1 and vars(layer.store.module).get("forward") is layer
        for weight, split in layer.splits().items()
    }


def sharded_layers(model: nn.Module) -> Iterator[ShardedLayer]:
    forwards = (vars(part).get("forward") for part in model.modules()) if isinstance(model, nn.Module) else ()
    return (forward for forward in forwards if isinstance(forward, ShardedLayer))


def find_sharded(model: nn.Module) -> ShardedLayer | None:
    return next(sharded_layers(model), None)


def watch_of(model: nn.Module) -> Watch:
    return next(sharded_layers(model)).watch


def fabric_of(model: nn.Module | Fabric) -> Fabric:
    """The fabric of a sharded model, with its `placement`, `health` and `members`."""
    if isinstance(model, Fabric):
        return model
    if found := find_sharded(model):
        return found.fabric
    raise ValueError(f"This {type(model).__name__} is not sharded. Get it from fef.from_pretrained or fef.shard.")


def _witnesses(layers: Sequence[ShardedLayer]) -> dict[Tensor, Split]:
    """A stack of the first layer and of the last, and the second factors of the last layer that has adapters."""
    adapted = next((layer.splits() for layer in reversed(layers) if layer.wrappers()), {})
    factors = {weight: split for weight, split in adapted.items() if split.axis}
    stacks = [layer.store.stacks[1] for layer in (layers[0], layers[-1])]
    # No collective can write to packed weights.
    return {stack: Split() for stack in stacks if not layout_of(stack)} | factors


def _llama4_forward(block: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    """The block's own runs every token through every expert, most with the weight 0."""
    x = hidden_states.reshape(-1, block.hidden_dim)
    scores, logits = block.router(x)
    weights, expert_ids = scores.topk(block.router.top_k)
    y = block.shared_expert(x)
    return y + block.experts(x, expert_ids, weights).to(y.dtype), logits


@functools.cache
def _watch_for_adapters() -> None:
    """A new wrapper may be merged or served before any forward, so we must see it as PEFT puts it in place."""
    nn.modules.module.register_module_module_registration_hook(_on_new_submodule)


def _on_new_submodule(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if child is not None and (wrappers := wrappers_from(child)):
        forward = vars(wrappers[-1].base_layer).get("forward")
        if isinstance(forward, ShardedLayer):
            forward.adopt(wrappers)
