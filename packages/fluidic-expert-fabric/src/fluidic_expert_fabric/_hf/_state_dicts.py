"""The experts in a state dict are labelled as this rank's share, and only a share with that label is loaded."""

import functools
from collections.abc import Collection, Sequence
from typing import Any

from torch import Tensor, nn

from fluidic_expert_fabric._core import Fabric
from fluidic_expert_fabric._experts import (
    ExpertStore,
    PackedWeight,
    block_name,
    label_of,
    plain_name,
    split_names,
    with_label,
)
from fluidic_expert_fabric._model import keep_hook
from fng import FabricError

# Format version 1 has plain tensors, and the label under this key in the metadata of each transformers model.
_VERSION_1_LABEL = "fluidic_experts"


def label_state_dicts(
    model: nn.Module, models: Collection[nn.Module], stores: Sequence[ExpertStore], fabric: Fabric
) -> None:
    """`models` are those that hold experts. Any part of them has a state dict too."""
    blocks = {model.get_submodule(block_name(store.name)) for store in stores}
    experts = {store.module for store in stores}
    # A model checks all its layers before the first is changed. A block has the experts' adapters below it.
    for part in {*models, *blocks, *experts}:
        keep_hook(part, part.register_load_state_dict_pre_hook(functools.partial(_check, fabric)))
    for part in {*blocks, *experts}:
        keep_hook(part, part.register_state_dict_post_hook(functools.partial(_label, fabric)))
        keep_hook(part, part.register_load_state_dict_pre_hook(functools.partial(_unlabel, part in experts)))


def _label(fabric: Fabric, module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    for key in _split_keys(module, state, prefix):
        # With keep_vars the caller asks for the parameters themselves.
        if type(state[key]) in (Tensor, PackedWeight) and not isinstance(state[key], nn.Parameter):
            state[key] = with_label(state[key], fabric.group.held)


def _check(fabric: Fabric, module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any, *rest: Any) -> None:
    held, own = fabric.group.held, set(module.parameters())
    for key in _split_keys(module, state, prefix):
        if state[key] in own:  # from keep_vars
            continue
        if (label := label_of(state[key])) is None:
            label = metadata.get(_VERSION_1_LABEL)
        if label is None or tuple(label) != held:
            whose = "experts of an unknown rank" if label is None else f"the experts {list(label)} of another rank"
            raise FabricError(
                f"This state dict holds {whose} in {key}, and this rank has {list(held)}. Save with "
                "fef.save_pretrained, and load with fef.from_pretrained or fef.load_adapter."
            )
        state[key] = with_label(state[key], held)


def _unlabel(is_experts: bool, module: nn.Module, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    """Or `assign=True` would make a share a parameter. Each is left to the last module that checks it."""
    for key in _split_keys(module, state, prefix):
        if label_of(state[key]) is not None and (is_experts or "lora_" in key.removeprefix(prefix)):
            state[key] = state[key].to_local()


def _split_keys(module: nn.Module, state: dict[str, Any], prefix: str) -> list[str]:
    # A checkpoint wrapper is in the parameters' names, and takes itself out of the keys.
    names = {each for name in split_names(module) for each in (name, plain_name(name))}
    return sorted(key for name in names if (key := prefix + name) in state)
