"""Looking at a model without changing it: whose code it runs, whether it is still the same, and a twin of it."""

import copy
import functools
import inspect
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn
from torch._C._dynamo.guards import dict_version
from transformers import PreTrainedModel
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from fluidic_expert_fabric._core import require_names
from fluidic_expert_fabric._experts import PackedWeight
from fluidic_expert_fabric._model._layer import ShardedLayer

require_names(nn.modules.module, "_global_forward_hooks", "_global_forward_pre_hooks")
_INNER = "_modules", "_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks"
# transformers lets `kernels` wrap its own functions.
_LIBRARIES = {"torch", "transformers", "kernels", "huggingface_hub", "typing_extensions", *sys.stdlib_module_names}


class Snapshot:
    """All on which a model's forward depends, but for its weights' values: modules, hooks, settings and code."""

    def __init__(self, model: nn.Module) -> None:
        self._config, self._watched = model.config, list(model.modules())
        self._types = list(map(type, self._watched))
        self._classes = list(dict.fromkeys(self._types))
        configs = {id(each): each for module in self._watched if (each := vars(module).get("config")) is not None}
        packed = [weight for weight in model.parameters() if isinstance(weight, PackedWeight)]
        dicts: list[Any] = [
            *map(vars, (*self._watched, *configs.values(), *packed, *_sources(self._classes))),
            *(vars(module)[name] for module in self._watched for name in _INNER),
            *_global_hooks(),
        ]
        self._empty, self._full = [each for each in dicts if not each], list(filter(None, dicts))
        self._versions, self._code = list(map(dict_version, self._full)), self._functions()
        self._settings = [each for each in vars(self._config).values() if isinstance(each, list | dict)]
        self._settings_then = copy.deepcopy(self._settings)

    def holds(self) -> bool:
        """It runs before every token, where comparing the dicts' values would take a tenth of Granite's time."""
        return (
            not any(self._empty)
            and list(map(dict_version, self._full)) == self._versions
            and list(map(type, self._watched)) == self._types
            and self._functions() == self._code
            and self._settings == self._settings_then
        )

    def fingerprint(self) -> int:
        """It is the same again once a change is undone. It keeps nothing alive, so a rare change may not show."""
        values = (value for each in self._full for value in list(each.values()))
        return hash((*map(id, values), *map(id, self._code), repr(self._settings_then)))

    def _functions(self) -> list[Any]:
        return [*_methods(self._classes), *_attention(self._config)]


def foreign_code(model: Any) -> str | None:
    """What the model runs beside transformers' own code. Even if it passes a check, it may record, or act later."""
    if any(_global_hooks()):
        return "there is a hook on all modules"
    for name, module in model.named_modules():
        kind, name, forward = type(module), name or "the model", vars(module).get("forward")
        if module.training and kind not in (nn.Linear, nn.Embedding):  # as a resized one is
            return f"{name} is in training mode"
        if kind.__module__.startswith("peft."):
            return f"{name} has an adapter"
        if not _is_library_code(kind.forward):
            return f"{name} is a {kind.__name__} whose forward is not transformers' own"
        if module is model:
            continue  # what surrounds its forward still runs
        if not (forward is None or isinstance(forward, ShardedLayer) or getattr(forward, "is_plain", False)):
            return f"{name} has a forward of its own"
        hooks = *module._forward_hooks.values(), *module._forward_pre_hooks.values()
        # transformers leaves its own in place, and they do nothing unless a call asks for their outputs.
        if any(getattr(hook, "__module__", "") != "transformers.utils.output_capturing" for hook in hooks):
            return f"{name} has a hook"
    classes = list(dict.fromkeys(map(type, model.modules())))
    named = (each for source in _sources(classes) for each in vars(source).values())
    functions = (
        *_methods(classes),
        *(each for each in named if inspect.isroutine(each) or isinstance(each, functools.partial)),
    )
    for function in (*functions, *_attention(model.config)):
        if function is not None and not _is_library_code(function):
            return f"it calls {getattr(function, '__qualname__', function)}, which is not transformers' own"
    return None


def _global_hooks() -> list[Mapping[Any, Any]]:
    return [nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks]


def _sources(classes: list[Any]) -> list[Any]:
    """The Python modules that define the family."""
    names = {base.__module__ for kind in classes for base in kind.__mro__}
    return [sys.modules[name] for name in sorted(names) if name.startswith("transformers.models.")]


def _methods(classes: list[Any]) -> Iterator[Any]:
    return (getattr(kind, name, None) for kind in classes for name in ("forward", "expand_kv"))


def _attention(config: Any) -> tuple[Any, ...]:
    name = config._attn_implementation
    return (
        ALL_ATTENTION_FUNCTIONS.get(name),
        ALL_MASK_ATTENTION_FUNCTIONS.get(name),
        nn.functional.scaled_dot_product_attention,
    )


def _is_library_code(function: Any) -> bool:
    """By where it and all that it wraps were written, since a decorator copies the names."""
    while function is not None and not inspect.isbuiltin(function):
        if hasattr(function, "cache_info"):  # functools' caches are written in C
            function = function.__wrapped__
        if getattr(function, "__globals__", {}).get("__name__", "").partition(".")[0] not in _LIBRARIES:
            return False
        function = getattr(function, "__wrapped__", None)
    return True


def twin_of(module: Any, config: Any = None) -> Any:
    """New modules with the same weights and hooks, whose forward is not yet one call of the fabric.

    Args:
        config: stands in for the model's own.
    """
    twin = object.__new__(type(module))
    attributes = vars(twin)
    attributes.update(vars(module))
    attributes["_modules"] = {
        name: None if child is None else twin_of(child, config) for name, child in module._modules.items()
    }
    if isinstance(module, PreTrainedModel):
        attributes.pop("forward", None)
    if config is not None and type(attributes.get("config")) is type(config):
        attributes["config"] = config
    return twin
