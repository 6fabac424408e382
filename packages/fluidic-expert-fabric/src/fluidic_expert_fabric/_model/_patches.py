"""Every change that we make to another library's object, why no supported hook will do, and how it is undone.

A patch sets an attribute of one instance. Its class and its config, which may be shared, stay as they are.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

# Only these may be patched. Before you add one, look for a hook, and give its handle to `keep_hook`.
REASONS = {
    ("forward",): (
        "transformers chooses the experts' code through a config, which other models may share and users may switch "
        "back. PEFT has no hook in its wrapper. Around a model, torch's hooks see no exception, and PEFT skips them."
    ),
    ("generate",): "All its forward passes must be one serving call, and it has no hook at its start or its end.",
    ("_prepare_cache_for_generation",): "`generate` makes its cache there, and knows only its own kinds by name.",
    ("save_pretrained",): "transformers' and PEFT's write a config first, and then perhaps a pickle of one share.",
    ("get_memory_footprint",): "transformers' counts a packed weight by its dtype, and has no hook.",
    ("named_modules",): "FSDP, ZeRO and a bare Trainer announce nothing, but each walks over the modules first.",
    ("_apply",): "`to`, `half` and `share_memory` have no hook, and would move sealed memory.",
    ("_ddp_params_and_buffers_to_ignore",): "DistributedDataParallel takes its exceptions from this attribute alone.",
    ("_clip_grads_with_norm_",): (
        "torch's clip_grad_norm_ has no hook, and users import it by name. This one is on a module of torch and stays, "
        "but lets through every parameter that is not split."
    ),
    ("load_adapter",): "transformers loads an adapter that lies beside a model before we have split its layers.",
    ("ds_shape",): "PEFT takes the whole shape of a split parameter from this attribute alone.",
    ("merge", "unmerge"): "PEFT has no hook around them, and another thread must not answer from half-changed weights.",
    ("update_layer", "get_delta_weight"): "PEFT tells nobody when it adds or merges an adapter.",
    (
        "_fluidic_agreed",
        "_fluidic_extras",
        "_fluidic_known",
        "_fluidic_moved",
        "_fluidic_step",
        "_fluidic_whole_calls",
    ): ("Our own notes on a parameter or a model, which go wherever it goes and end with it."),
    ("create_model_from_path", "hash_module"): (
        "TRL loads its reference model whole, and hashes it, inside its trainers' constructors. These last that long."
    ),
    (
        *("all_gather", "all_gather_object", "all_reduce", "barrier", "broadcast", "broadcast_object_list"),
        *("get_rank", "get_world_size", "backend"),
    ): (
        "Trainer, accelerate and callbacks call torch.distributed's functions by name. A back end of our own would not "
        "do, since a process group cannot lose a rank. These last only while a method of fef.Trainer runs."
    ),
}
_ALLOWED = {name for names in REASONS for name in names}
# On the patched object. The first has what `_replace` returned for each name.
_FORMER, _HOOKS = "_fluidic_patches", "_fluidic_hooks"


def patch(target: object, name: str, value: Any) -> None:
    """Until `restore`."""
    vars(target).setdefault(_FORMER, {}).setdefault(name, _replace(target, name, (value,)))


@contextmanager
def patched(target: object, name: str, value: Any) -> Iterator[None]:
    """For one block, which may lie inside another."""
    former = _replace(target, name, (value,))
    try:
        yield
    finally:
        _replace(target, name, former)


def restore(target: object) -> None:
    """Undo all patches of this one object."""
    for name, former in vars(target).pop(_FORMER, {}).items():
        _replace(target, name, former)


def keep_hook(module: nn.Module, handle: RemovableHandle) -> None:
    """For `unpatch_model` to remove."""
    vars(module).setdefault(_HOOKS, []).append(handle)


def unpatch_model(model: nn.Module) -> None:
    for part in [*model.modules(), *model.parameters()]:
        for handle in vars(part).pop(_HOOKS, ()):
            handle.remove()
        restore(part)


def _replace(target: object, name: str, value: tuple[Any, ...]) -> tuple[Any, ...]:
    """Returns the former value. Each is in a tuple, which is empty where there is no such attribute."""
    if name not in _ALLOWED:
        raise KeyError(f"There is no reason to patch {name}. Use a hook, or add the reason to REASONS.")
    attributes = vars(target)
    former = (attributes[name],) if name in attributes else ()
    if value:
        (attributes[name],) = value
    else:
        attributes.pop(name, None)
    return former
