"""Looking at a model without changing it: whether it is still the same, and a twin that shares its weights."""

import itertools
import operator
import sys
from collections.abc import Mapping
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from fluidic_expert_fabric._core import require_names
from fluidic_expert_fabric._experts import PackedWeight

require_names(nn.modules.module, "_global_forward_hooks", "_global_forward_pre_hooks")
_INNER = "_modules", "_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks"


def global_hooks() -> list[Mapping[Any, Any]]:
    return [nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks]


class Snapshot:
    """All on which a model's forward depends, but for its weights' values: modules, hooks, settings and code."""

    def __init__(self, model: nn.Module) -> None:
        modules = list(model.modules())
        self._classes: list[Any] = list(dict.fromkeys(map(type, modules)))
        configs = {id(config): config for module in modules if (config := vars(module).get("config")) is not None}
        packed = [weight for weight in model.parameters() if isinstance(weight, PackedWeight)]
        self._dicts: list[Any] = [
            *map(vars, (*modules, *configs.values(), *packed, sys.modules[type(model).__module__])),
            *(vars(module)[name] for module in modules for name in _INNER),
            *global_hooks(),
        ]
        self._modules, self._types = modules, list(map(type, modules))
        self._sizes, self._values = list(map(len, self._dicts)), list(self._all_values())

    def holds(self) -> bool:
        try:
            return (
                list(map(len, self._dicts)) == self._sizes
                and all(map(operator.is_, self._all_values(), self._values))
                and list(map(type, self._modules)) == self._types
            )
        except RuntimeError:  # another thread is changing one
            return False

    def _all_values(self) -> Any:
        return itertools.chain(*map(dict.values, self._dicts), (each.forward for each in self._classes))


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
