"""Finding the experts in a model, and why some are refused."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers.integrations import moe as hook

from fluidic_expert_fabric._experts._lora import check_wrappers, wrappers_from
from fluidic_expert_fabric._experts._packed import PackedWeight
from fluidic_expert_fabric._experts._store import ExpertStore, is_experts

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_QUANTIZERS = ("transformers.integrations.", "transformers.quantizers.")
_MIXTURE = re.compile(r"(Experts|Mo[eEA]|Mo[eE]Block|SparseMLP)$")
_TOP_K_NAMES = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k", "num_experts_per_token")


@dataclass(frozen=True)
class ExpertsShape:
    """What all layers of a model must share to use one fabric."""

    hidden: int
    num_experts: int
    dtype: torch.dtype


def find_experts(model: nn.Module) -> list[ExpertStore]:
    """A store for each of the model's experts modules. Raises unless there are some, and we can run them all."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"Expected a transformers model, but got a {type(model).__name__}. Pass the model itself.")
    found = [ExpertStore(module, name) for name, module in model.named_modules() if is_experts(module)]
    for store in found:
        if "modules_to_save" in (name := store.name).split("."):
            raise ValueError(
                f"PEFT's modules_to_save made a copy of the experts ({name}), which cannot be split. "
                "Name their weights in target_parameters, or train them without PEFT."
            )
        check_experts(store, model.get_submodule(block_name(name)))
        check_wrappers(wrappers_from(model.get_submodule(unwrapped_name(name))), store)
    check_other_layers(model)
    if not found:
        raise ValueError(
            f"{type(model).__name__} has no experts: it is a dense model. Use a Mixture-of-Experts "
            "model such as Mixtral, DeepSeek-V3, Qwen3-MoE or GraniteMoE, or Fabric for a model of your own."
        )
    return found


def unwrapped_name(name: str) -> str:
    """The name that an experts module had before PEFT wrapped it, which its outermost wrapper has now."""
    parts = name.split(".")
    while parts and parts[-1] == "base_layer":
        parts.pop()
    return ".".join(parts)


def plain_name(name: str) -> str:
    """What a parameter is called where no part of the model is compiled or checkpointed."""
    return ".".join(part for part in name.split(".") if part not in ("_orig_mod", "_checkpoint_wrapped_module"))


def block_name(name: str) -> str:
    """The name of the module that calls these experts."""
    return unwrapped_name(name).rpartition(".")[0]


def shape_of(stores: Sequence[ExpertStore]) -> ExpertsShape:
    shapes = {ExpertsShape(store.hidden, store.banks, store.dtype) for store in stores}
    if len(shapes) > 1:
        raise ValueError(
            f"The model's expert layers differ ({', '.join(sorted(map(str, shapes)))}), and one fabric carries "
            'one kind. Shard each part by itself, or use experts_implementation="fluidic" in one process.'
        )
    return shapes.pop()


def top_k_of(model: nn.Module, stores: Sequence[ExpertStore]) -> int:
    """The most experts per token of any layer: its router knows, or else its config."""
    counts = []
    for store in stores:
        candidates = [getattr(part, "top_k", None) for part in model.get_submodule(block_name(store.name)).modules()]
        candidates += [getattr(vars(store.module).get("config"), key, None) for key in _TOP_K_NAMES]
        counts.append(next((count for count in candidates if isinstance(count, int)), 0))
    if not all(counts):
        raise ValueError("The model does not say how many experts a token takes. Set config.num_experts_per_tok.")
    return max(counts)


def check_sizes(model: nn.Module) -> None:
    """A config may hold numbers that no model can have, with which transformers still builds one."""
    for name, module in model.named_modules():
        store = ExpertStore(module, name)
        if is_experts(module) and all(leaf in module._parameters for leaf in store.stack_names):
            if not (store.banks and store.hidden and store.width):
                raise ValueError(f"The model has {store.banks} experts of {store.hidden} by {store.width} values")
            if not 0 < (top_k := top_k_of(model, [store])) <= store.banks:
                raise ValueError(f"A token cannot take {top_k} of {store.banks} experts")


def stack_names(stores: Sequence[ExpertStore]) -> set[str]:
    """The names of the parameters that hold one matrix, or one bias, for each expert."""
    return {name for store in stores for name in store.full_names}


def check_experts(store: ExpertStore, block: nn.Module) -> None:
    """Raise unless we compute what the module's own forward does."""
    module, kind = store.module, type(store.module).__name__
    stacks = [module._parameters.get(leaf) for leaf in store.stack_names]
    if _is_quantized(module) or any(stack is not None and stack.element_size() == 1 for stack in stacks):
        raise _quantized(module)
    for leaf, stack in zip(store.stack_names, stacks, strict=True):
        if stack is None or type(stack.data) not in (Tensor, PackedWeight):
            raise ValueError(
                f"{kind}.{leaf} is not a plain parameter, so it cannot be split by expert. "
                "Shard the model before anything quantizes, parametrizes or distributes its experts."
            )
        if stack.dtype not in _DTYPES:
            raise TypeError(f"{kind}.{leaf} is {stack.dtype}. Cast the model to float32, bfloat16 or float16.")
    store.require_flags()
    if store.is_llama4:
        if type(block).__name__ != "Llama4TextMoe":
            raise ValueError(f"{kind} gets no routing by itself. Shard the Llama4TextMoe around it, or the model.")
    elif not _is_on_hook(module):
        raise ValueError(
            f"{kind} replaces the forward of transformers' experts hook, and a sharded layer would skip that code. "
            "Move it to _apply_gate, or to the module that calls the experts."
        )


def check_other_layers(model: nn.Module) -> None:
    """Raise if the model has a mixture that we cannot split, since every rank would hold all of it."""
    for name, module in reversed(list(model.named_modules())):
        kind = type(module).__name__
        if not (_MIXTURE.search(kind) or "experts" in module._modules) or "shared_expert" in name:
            continue
        if any(is_experts(part) for part in module.modules()):
            continue
        if _is_quantized(module):
            raise _quantized(module)
        if _is_on_hook(module):
            ExpertStore(module).require_flags()
        raise ValueError(
            f"{type(model).__name__} is a Mixture-of-Experts model, but its {kind} ({name or 'the model itself'}) "
            "runs the experts with code of its own, not through transformers' experts hook, so they cannot be "
            "split. Run it with plain transformers, or write that layer with fef.Fabric."
        )


def _is_on_hook(module: nn.Module) -> bool:
    return getattr(getattr(type(module).forward, "__code__", None), "co_filename", None) == hook.__file__


def _is_quantized(module: nn.Module) -> bool:
    return type(module).__module__.startswith(_QUANTIZERS)


def _quantized(module: nn.Module) -> ValueError:
    return ValueError(
        f"{type(module).__name__} holds quantized experts in a layout that the kernels do not read. Load the "
        "checkpoint with fef.from_pretrained, which keeps it packed, or shard an unquantized model with quantize=."
    )
