"""Which of a model's weights `quantize=` and `quantize_dense=` pack, and in which format."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from fluidic_expert_fabric._core import require_names
from fluidic_expert_fabric._experts._packed import PackedWeight, expanded, layout_of
from pim_moe_core.torch import QUANTIZED, quantize

# A format, False for ordinary numbers, or None for the weights as they are.
Choice: TypeAlias = str | Literal[False] | None

_ROUTER_NAME = re.compile(r"(^|\.)(gate|router\w*|wg)(\.|$)")
_ROUTER_CLASS = re.compile(r"Router|(Mo[eE]|TopK)Gat(e|ing)")
_ADAPTER_NAME = re.compile(r"lora_|modules_to_save|trainable_tokens")
_LEAST_WIDTH = 32


class Wanted(NamedTuple):
    experts: Choice = None
    dense: Choice = None

    @classmethod
    def of(cls, quantize: Any, quantize_dense: Any) -> "Wanted":
        """quantize=False also expands the dense weights, unless they have a choice of their own."""
        for keyword, choice in ("quantize", quantize), ("quantize_dense", quantize_dense):
            if not (choice is None or choice is False or (isinstance(choice, str) and choice in QUANTIZED)):
                names = ", ".join(f'"{name}"' for name in QUANTIZED)
                raise ValueError(f"{keyword} is {choice!r}. Pass one of {names}, or False to expand packed weights.")
        return cls(quantize, False if quantize is False and quantize_dense is None else quantize_dense)


def repacked(tensor: Tensor, choice: Choice, transposed: bool = False) -> Tensor:
    """Matrices [..., outputs, inputs], or if `transposed` [..., inputs, outputs], as `choice` wants them."""
    if choice is None or (choice and layout_of(tensor)[::2] == (choice, transposed)):
        return tensor
    if choice is False:
        return expanded(tensor)
    values = expanded(tensor.float()) if layout_of(tensor) else expanded(tensor)
    return PackedWeight(quantize(values.mT, choice).mT if transposed else quantize(values, choice), tensor.dtype)


def dense_choices(
    model: nn.Module, choice: Choice, dtype: torch.dtype, skipped: Collection[str] = ()
) -> dict[str, Choice]:
    """By name, for the matrices of linear layers and embeddings.

    Routers decide too much to be rounded, and so do weights that the model keeps in a wider dtype. Adapters must train.
    """
    if not choice:
        return {name: choice for name, _ in model.named_parameters(remove_duplicate=False) if name not in skipped}
    modules = dict(model.named_modules(remove_duplicate=False))
    routers = tuple(f"{name}." for name, module in modules.items() if _ROUTER_CLASS.search(type(module).__name__))
    heads = {module.get_output_embeddings() for module in modules.values() if hasattr(module, "get_output_embeddings")}
    in_heads = {part for head in heads if isinstance(head, nn.Module) for part in head.modules()}
    chosen, skipped = dict[str, Choice](), {*skipped, *kept_wider(model, dtype)}
    for prefix, module in modules.items():
        name, weight = f"{prefix}.weight", module._parameters.get("weight")
        is_embedding = isinstance(module, nn.Embedding) and module.max_norm is None
        if weight is None or not (is_embedding or type(module) is nn.Linear) or name in skipped:
            continue
        if name.startswith(routers) or _ROUTER_NAME.search(prefix) or _ADAPTER_NAME.search(prefix):
            continue
        if weight.dtype == dtype and min(weight.shape) >= _LEAST_WIDTH:
            # With 4 bits, these two would do more harm than all other dense matrices together.
            chosen[name] = "int8" if (is_embedding or module in in_heads) and "4" in choice else choice
    return chosen


def kept_wider(model: nn.Module, dtype: torch.dtype) -> set[str]:
    """The parameters that transformers loads in float32 when asked for `dtype`."""
    if not isinstance(model, PreTrainedModel):
        return set()
    require_names(model, "_get_dtype_plan")
    patterns = [part.replace("*", ".*") for part in model._get_dtype_plan(dtype)]
    return {name for name, _ in model.named_parameters() if any(re.search(each, name) for each in patterns)}


def packed_dense(model: nn.Module, choices: Iterable[tuple[str, Choice]]) -> dict[Tensor, Tensor]:
    """What should stand in place of each parameter that is not yet as chosen. The model stays as it is."""
    changes: dict[Tensor, Tensor] = {}
    for name, choice in choices:
        if (weight := model.get_parameter(name)) not in changes:
            try:
                values = repacked(old := weight.detach(), choice)
            except ValueError as error:
                raise cannot_pack(name, error) from None
            if values is not old:
                changes[weight] = values
    return changes


def replace_parameters(model: nn.Module, changes: Mapping[Tensor, Tensor]) -> None:
    """Tied ones stay tied. A parameter cannot change its class, so each is a new one."""
    new = {old: nn.Parameter(values, old.requires_grad) for old, values in changes.items()}
    for module in model.modules():
        for leaf, old in module._parameters.items():
            if old is not None and old in new:
                module._parameters[leaf] = new[old]


def cannot_pack(name: str, error: Exception) -> ValueError:
    return ValueError(f"Cannot quantize {name}. {error} Check the weights, or leave them unquantized.")
