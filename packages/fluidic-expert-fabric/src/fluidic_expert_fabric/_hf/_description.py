"""All that a rank needs to know of a model in order to hold its experts, for one that may have none of its files."""

import json
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from fluidic_expert_fabric._experts import ExpertStore, PackedWeight, layout_of, memory_of
from pim_moe_core.torch import Packed


def describe(model: Any, stores: Sequence[ExpertStore], blanks: Sequence[Sequence[Tensor]], sample: int) -> Any:
    """As JSON. `blanks` are each store's stacks as they will be held, with one bank."""
    modules = [
        {
            name: _form_of(tensor)
            for name, tensor in [*zip(store.stack_names, stacks, strict=True), *store.others().items()]
        }
        for store, stacks in zip(stores, blanks, strict=True)
    ]
    is_known = getattr(transformers, type(model).__name__, None) is type(model)
    return {
        "class": type(model).__name__ if is_known else None,
        "config": json.loads(json.dumps(model.config.to_dict(), default=str)),
        "dtype": _name_of(stores[0].dtype),
        "modules": dict(zip((store.name for store in stores), modules, strict=True)),
        "bank_bytes": sum(stack.nbytes for stacks in blanks for stack in stacks),
        "sample": sample,
    }


def empty_model(description: Any) -> Any:
    """On the meta device. None if it is not one of transformers' own."""
    if (kind := getattr(transformers, description["class"] or "", None)) is None:
        return None
    config = transformers.AutoConfig.for_model(**description["config"])
    with torch.device("meta"):
        return kind(config)


def shape_as_described(stores: Sequence[ExpertStore], description: Any, device: torch.device) -> None:
    """The stacks keep their number of banks, and stay on the meta device. The modules' other tensors get memory."""
    for store in stores:
        banks = store.banks
        for name, (shape, dtype, layout) in description["modules"][store.name].items():
            is_stack, (path, _, leaf) = name in store.stack_names, name.rpartition(".")
            where: Any = {
                "device": "meta" if is_stack else device,
                "dtype": torch.uint8 if layout else getattr(torch, dtype),
            }
            tensor = torch.empty([banks, *shape[1:]] if is_stack else shape, **where)
            tensor = PackedWeight(Packed(tensor, *layout), getattr(torch, dtype)) if layout else tensor
            owner = store.module.get_submodule(path)
            old = getattr(owner, leaf)
            setattr(owner, leaf, nn.Parameter(tensor, old.requires_grad) if isinstance(old, nn.Parameter) else tensor)


def _form_of(tensor: Tensor) -> list[Any]:
    return [list(memory_of(tensor).shape), _name_of(tensor.dtype), list(layout_of(tensor))]


def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
