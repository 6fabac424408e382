"""PEFT's wrappers around sharded experts. Each rank holds the adapters of its own banks.

A wrapper's forward makes a merged copy of the stack, and a served layer never passes through it. So we disarm it,
and the layer reads the factors where it computes.
"""

import functools
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor, nn

from fluidic_expert_fabric._core import Fabric, unknown_version
from fluidic_expert_fabric._experts import ExpertStore, adapter_splits, delta_weight, layout_of, refuse_change
from fluidic_expert_fabric._model._overwriting import remember, samples_of
from fluidic_expert_fabric._model._patches import patch


def adopt(wrapper: Any, store: ExpertStore, fabric: Fabric, merging: AbstractContextManager[Any]) -> None:
    """Keep only this rank's factors, now and of adapters to come. Twice is harmless.

    Args:
        merging: held while the stack and the list of merged adapters disagree.
    """
    # PEFT must have taken the whole stack's shape from that attribute, and not that of this rank's share.
    if getattr(wrapper, "num_experts", None) != fabric.num_experts:
        raise unknown_version(wrapper, "num_experts from a parameter's ds_shape")
    _keep_local(wrapper, fabric)
    patch(wrapper, "update_layer", functools.partial(_update_layer, wrapper, fabric))
    patch(wrapper, "forward", functools.partial(_pass_through, wrapper))
    patch(wrapper, "get_delta_weight", functools.partial(_before_merge, wrapper, store, fabric))
    for name in "merge", "unmerge":
        patch(wrapper, name, functools.partial(_holding, merging, getattr(type(wrapper), name), wrapper))


def _holding(lock: AbstractContextManager[Any], method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with lock:
        return method(*args, **kwargs)


def _update_layer(wrapper: Any, fabric: Fabric, /, *args: Any, **kwargs: Any) -> None:
    """A new adapter is drawn whole, so a seed gives what it gives in one process."""
    old = adapter_splits(wrapper)
    type(wrapper).update_layer(wrapper, *args, **kwargs)
    _keep_local(wrapper, fabric, new=adapter_splits(wrapper).keys() - old)


def _keep_local(wrapper: Any, fabric: Fabric, new: Collection[nn.Parameter] = ()) -> None:
    local = fabric.local_experts
    for weight, split in adapter_splits(wrapper).items():
        # A rank may hold all experts, in another order.
        if weight in new or len(split.by_expert(weight)) != len(local):
            if split.axis and not weight.is_meta:
                remember(weight, samples_of(weight, split))
            weight.grad = None
            weight.data = split.take(weight.data, local)


def _pass_through(wrapper: nn.Module, *args: Any, adapter_names: Any = None, **kwargs: Any) -> Any:
    if adapter_names is not None:
        raise ValueError("Adapters on experts apply to a whole batch. Call set_adapter, and leave adapter_names out.")
    return wrapper.get_submodule("base_layer")(*args, **kwargs)


def _before_merge(wrapper: Any, store: ExpertStore, fabric: Fabric, name: str) -> Tensor:
    if layout_of(wrapper.get_param()):
        refuse_change()
    fabric.recovery.before_change("Merging an adapter")
    return delta_weight(wrapper, store, name)
