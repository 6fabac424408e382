"""How large a model's weights and its KV cache are, before any weight is fetched."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from fluidic_expert_fabric._core import MOST_EXPERTS, MOST_HIDDEN, CheckpointError
from fluidic_expert_fabric._experts import (
    Choice,
    ExpertStore,
    Wanted,
    dense_choices,
    find_experts,
    kept_wider,
    layout_of,
    repacked,
    shape_of,
    stack_names,
    top_k_of,
)
from fluidic_expert_fabric._hf._cache_size import cache_bytes
from fluidic_expert_fabric._hf._config import checked_name, explained, outline_of
from fluidic_expert_fabric._hf._hub_headers import headers_only
from fluidic_expert_fabric._hf._stored_formats import packed_blanks
from pim_hbm_bypass import hbm


@dataclass(frozen=True)
class ModelSizes:
    """`bank_bytes` is one expert in all layers, and `dense_bytes` what every rank holds. `shape` is the widest.

    The formats are those of the weights that stay packed.
    """

    model_class: str
    dtype: str
    layers: int
    num_experts: int
    top_k: int
    shape: hbm.ExpertShape
    bank_bytes: int
    dense_bytes: int
    expert_formats: tuple[str, ...]
    dense_formats: tuple[str, ...]
    cache_bytes: int


def model_sizes(
    name: str, dtype: str, *, quantize: Choice = None, quantize_dense: Choice = None, context: int = 0, **keywords: Any
) -> ModelSizes:
    """Builds the model without memory, so the sizes are right for every family that we can run.

    Args:
        name: a hub name, a folder, a GGUF file, or a config's file.
        dtype: the name of one, or "auto" for the checkpoint's.
        context: the tokens in the KV cache.
        keywords: `from_pretrained`'s gguf_file, revision and trust_remote_code.
    """
    wanted = Wanted.of(quantize, quantize_dense)
    with explained(name), headers_only(*_source_of(name, keywords)) as (source, keywords):
        outline = outline_of(source, AutoModelForCausalLM, keywords)
        model, config = outline.model, outline.config
        stores = find_experts(model)
        shape, stacks, widest = shape_of(stores), stack_names(stores), max(stores, key=lambda store: store.width)
        _check_limits(name, shape.num_experts, shape.hidden)
        stored = config.dtype or config.get_text_config().dtype or torch.float32
        chosen = stored if dtype == "auto" else getattr(torch, dtype)
        _cast(model, chosen)
        packed = packed_blanks(source, outline, stores)
    experts, dense = _as_loaded(model, stores, packed, wanted, stacks)
    return ModelSizes(
        model_class=type(model).__name__,
        dtype=str(chosen).removeprefix("torch."),
        layers=len(stores),
        num_experts=shape.num_experts,
        top_k=top_k_of(model, stores),
        shape=hbm.ExpertShape(shape.hidden, widest.width, chosen.itemsize, widest.has_gate),
        bank_bytes=sum(weight.nbytes for weight in experts),
        dense_bytes=sum(weight.nbytes for weight in dense),
        expert_formats=_formats(experts),
        dense_formats=_formats(dense),
        cache_bytes=cache_bytes(model, stores, context) if context else 0,
    )


def _source_of(name: str, keywords: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The name and the keywords that lead to the config."""
    path = os.path.expanduser(name)
    if not path.endswith(".json") or os.path.isdir(path):
        return checked_name(name), keywords
    if not os.path.isfile(path):
        raise CheckpointError(f"There is no file {path}. Pass a hub name, a model's folder, or its config.json.")
    return path, keywords | {"config": path}


def _check_limits(name: str, experts: int, hidden: int) -> None:
    for what, count, most in ("experts", experts, MOST_EXPERTS), ("hidden values", hidden, MOST_HIDDEN):
        if count > most:
            raise ValueError(
                f"The config of {name} has {count} {what}, and a model with more than {most} cannot be loaded. "
                "Correct the config, or choose another model."
            )


def _cast(model: Any, dtype: torch.dtype) -> None:
    """Gives each parameter the dtype that loading would."""
    wider = kept_wider(model, dtype)
    for name, weight in model.named_parameters():
        if name not in wider and weight.is_floating_point():
            weight.data = weight.data.to(dtype)


def _as_loaded(
    model: Any, stores: list[ExpertStore], packed: Mapping[str, Tensor], wanted: Wanted, skipped: set[str]
) -> tuple[list[Tensor], list[Tensor]]:
    """One expert's tensors and the dense ones, on the meta device."""
    parameters, experts = dict(model.named_parameters()), []
    for store in stores:
        for index, name in enumerate(store.full_names):
            if (stack := parameters.pop(name, None)) is not None:  # layers may share their weights
                one = packed.get(name, stack.detach()[0]).to(stack.dtype)
                experts.append(store.repacked(index, one, wanted.experts) if index < 2 else one)
    choices = dense_choices(model, wanted.dense, stores[0].dtype, skipped)
    dense = [
        repacked(packed.get(name, weight.detach()).to(weight.dtype), choices.get(name))
        for name, weight in parameters.items()
    ]
    return experts, dense


def _formats(weights: list[Tensor]) -> tuple[str, ...]:
    joined = {layout[0] for layout in map(layout_of, weights) if layout}
    return tuple(sorted({part for each in joined for part in re.split("[+/]", each)}))
