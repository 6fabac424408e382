"""How large a model's weights and its KV cache are, before any weight is fetched."""

import os
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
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
from pim_moe_core.torch import QUANTIZED


@dataclass(frozen=True)
class ModelSizes:
    """`bank_bytes` is one expert in all layers, and `dense_bytes` all other weights. `shape` is the widest.

    The formats are those of the weights that stay packed.

    Attributes:
        dense_bytes_read: for one token, which takes only a row of an embedding.
        main_formats: of most of the experts' bytes and of most of those read, or None for ordinary numbers.
        bank_bytes_as: with each choice of `quantize`.
        dense_bytes_as: with each choice of `quantize_dense`.
        bank_lora: the values in LoRA adapters of rank 1 on one expert's matrices in all layers.
        dense_lora: the same on all linear layers but the output head.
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
    dense_bytes_read: int
    main_formats: tuple[str | None, str | None]
    bank_bytes_as: Mapping[str, int]
    dense_bytes_as: Mapping[str, int]
    bank_lora: int
    dense_lora: int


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
        shape, widest = shape_of(stores), max(stores, key=lambda store: store.width)
        _check_limits(name, shape.num_experts, shape.hidden)
        stored = config.dtype or config.get_text_config().dtype or torch.float32
        chosen = stored if dtype == "auto" else getattr(torch, dtype)
        _cast(model, chosen)
        packed = packed_blanks(source, outline, stores)
    kept = _as_stored(model, stores, packed)
    experts, dense = _experts(stores, kept, wanted.experts), _dense(model, stores, kept, wanted.dense)
    looked_up = _only_looked_up(model)
    read = [weight for name, weight in dense.items() if name not in looked_up]
    return ModelSizes(
        model_class=type(model).__name__,
        dtype=str(chosen).removeprefix("torch."),
        layers=len(stores),
        num_experts=shape.num_experts,
        top_k=top_k_of(model, stores),
        shape=hbm.ExpertShape(shape.hidden, widest.width, chosen.itemsize, widest.has_gate),
        bank_bytes=_bytes(experts),
        dense_bytes=_bytes(dense.values()),
        expert_formats=_formats(experts),
        dense_formats=_formats(dense.values()),
        dense_bytes_read=_bytes(read),
        main_formats=(_main_format(experts), _main_format(read)),
        bank_bytes_as={each: _bytes(_experts(stores, kept, each)) for each in QUANTIZED},
        dense_bytes_as={each: _bytes(_dense(model, stores, kept, each).values()) for each in QUANTIZED},
        bank_lora=sum(sum(stack.shape[1:]) for store in stores for stack in store.stacks[:2]),
        dense_lora=_dense_lora(model),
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


def _as_stored(model: Any, stores: list[ExpertStore], packed: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The parameters on the meta device, packed as in the files. Of a stack it gives one expert's entry."""
    stacks = stack_names(stores)
    return {
        name: packed.get(name, weight.detach()[0] if name in stacks else weight.detach()).to(weight.dtype)
        for name, weight in model.named_parameters()
    }


def _experts(stores: list[ExpertStore], kept: Mapping[str, Tensor], choice: Choice) -> list[Tensor]:
    """One expert's tensors, as they are loaded."""
    made: dict[Hashable, Tensor] = {}
    return [
        _once(made, kept[name], index, partial(store.repacked, index, choice=choice)) if index < 2 else kept[name]
        for store in stores
        for index, name in enumerate(store.full_names)
        if name in kept  # layers may share their weights
    ]


def _dense(model: Any, stores: list[ExpertStore], kept: Mapping[str, Tensor], choice: Choice) -> dict[str, Tensor]:
    stacks, made = stack_names(stores), dict[Hashable, Tensor]()
    choices = dense_choices(model, choice, stores[0].dtype, stacks)
    return {
        name: _once(made, weight, choices.get(name), partial(repacked, choice=choices.get(name)))
        for name, weight in kept.items()
        if name not in stacks
    }


def _once(made: dict[Hashable, Tensor], weight: Tensor, use: Hashable, repack: Callable[[Tensor], Tensor]) -> Tensor:
    """Most layers are alike, and packing takes its time even without values."""
    if (key := (weight.shape, weight.dtype, layout_of(weight), use)) not in made:
        made[key] = repack(weight)
    return made[key]


def _only_looked_up(model: Any) -> set[str]:
    """The embeddings, but for one that is the output head too."""
    tables = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    tables -= {module.weight for module in model.modules() if isinstance(module, nn.Linear)}
    return {name for name, weight in model.named_parameters() if weight in tables}


def _dense_lora(model: Any) -> int:
    head = model.get_output_embeddings()
    return sum(sum(each.weight.shape) for each in model.modules() if isinstance(each, nn.Linear) and each is not head)


def _bytes(weights: Iterable[Tensor]) -> int:
    return sum(weight.nbytes for weight in weights)


def _main_format(weights: Iterable[Tensor]) -> str | None:
    sizes = Counter[str | None]()
    for weight in weights:
        sizes[(*layout_of(weight), None)[0]] += weight.nbytes
    return sizes.most_common(1)[0][0]


def _formats(weights: Iterable[Tensor]) -> tuple[str, ...]:
    joined = {layout[0] for layout in map(layout_of, weights) if layout}
    return tuple(sorted({part for each in joined for part in re.split("[+/]", each)}))
