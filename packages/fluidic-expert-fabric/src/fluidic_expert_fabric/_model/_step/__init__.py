"""The step: a ragged batch through the whole model, over one pool of cache pages. docs/step.md describes it."""

from fluidic_expert_fabric._model._step._cache import PagedCache
from fluidic_expert_fabric._model._step._families import FAMILIES
from fluidic_expert_fabric._model._step._native import NativeStep
from fluidic_expert_fabric._model._step._pages import PagePool
from fluidic_expert_fabric._model._step._parts import NotCovered
from fluidic_expert_fabric._model._step._torch import TorchStep

__all__ = ["FAMILIES", "NativeStep", "NotCovered", "PagePool", "PagedCache", "TorchStep"]
