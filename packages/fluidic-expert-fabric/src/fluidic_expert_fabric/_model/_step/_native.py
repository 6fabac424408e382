"""The step's native back end on the CPU. It replaces the model's whole forward, or nothing."""

import logging
import threading
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fluidic_expert_fabric._core import Fabric
from fluidic_expert_fabric._model._install import sharded_layers
from fluidic_expert_fabric._model._layer import ShardedLayer
from fluidic_expert_fabric._model._step._check import Check
from fluidic_expert_fabric._model._step._families import Description, family_of
from fluidic_expert_fabric._model._step._modules import Snapshot, foreign_code
from fluidic_expert_fabric._model._step._pages import PagePool
from fluidic_expert_fabric._model._step._parts import NotCovered
from pim_moe_core.torch import Program, Ragged

_logger = logging.getLogger("fluidic_expert_fabric")
_CPU = torch.device("cpu")
_OUTPUTS = "output_attentions", "output_hidden_states", "output_router_logits"


@dataclass(frozen=True)
class PreparedStep:
    """It is right for as long as the model stays as it is. Call it inside a serving call."""

    program: Program
    layers: list[ShardedLayer]

    def __call__(self, batch: Ragged, pool: PagePool) -> Tensor:
        """The logits [L, vocabulary]."""
        shapes = self.program.page_shapes
        if not pool.fits(shapes):
            raise NotCovered("had another model's cache")
        if not all(map(ShardedLayer.takes_native_rows, self.layers)):
            raise NotCovered("met experts that have changed their dtype")
        pools = [pool.layer(number, shape, _CPU) for number, shape in enumerate(shapes)]
        return self.program.run(batch, pools, self.layers[0].fabric.exchange.relay())


class _Refusal(NamedTuple):
    """It stands until the model or a weight changes."""

    reason: str
    weights: list[Tensor]
    states: list[tuple[int, int]]


class NativeStep:
    """Follows one model. Whenever that has changed, it is described and checked again."""

    def __init__(self, model: Any, fabric: Fabric) -> None:
        self._model, self._fabric, self._lock = model, fabric, threading.RLock()
        self._known: tuple[Snapshot, PreparedStep | _Refusal] | None = None
        # Of the model as it last passed the check, so that a hook which comes and goes costs no new one.
        self._passed: int | None = None
        self._has_warned = False

    def current(self) -> PreparedStep:
        """Raises NotCovered if there is none."""
        if (found := self._still_right()) is None:
            with self._lock:
                found = self._still_right() or self._follow_model()
        if isinstance(found, _Refusal):
            raise NotCovered(found.reason)
        return found

    def _still_right(self) -> PreparedStep | _Refusal | None:
        if (known := self._known) is None or not known[0].holds():
            return None
        found = known[1]
        is_right = _states(found.weights) == found.states if isinstance(found, _Refusal) else found.program.is_current()
        return found if is_right else None

    def _follow_model(self) -> PreparedStep | _Refusal:
        self._known = None  # it keeps old weights alive
        family_of(self._model)
        self._refuse_settings()
        snapshot, found = Snapshot(self._model), None
        try:
            found = self._prepare(snapshot.fingerprint())
        except (NotCovered, ValueError) as error:
            reason = str(error).rstrip(".")
        except (AttributeError, TypeError) as error:
            reason = f"its modules are not as described ({error})"
        weights: list[Tensor] = [each for each in self._model.parameters() if type(each) is nn.Parameter]
        self._known = known = snapshot, found or _Refusal(reason, weights, _states(weights))
        return known[1]

    def _prepare(self, fingerprint: int) -> PreparedStep:
        if reason := foreign_code(self._model):
            raise NotCovered(reason)
        program = (description := Description(self._model)).whole()
        if fingerprint != self._passed:
            self._check(description)
            self._passed = fingerprint
        return PreparedStep(program, list(sharded_layers(self._model)))

    def _check(self, description: Description) -> None:
        try:
            Check(description).run()
        except Exception as error:
            reason = str(error) if isinstance(error, NotCovered) else f"its check has failed ({error!r})"
            if not self._has_warned:
                _logger.warning("The model runs on transformers' own code, which is slower, because %s.", reason)
            self._has_warned = True
            raise NotCovered(reason) from None

    def _refuse_settings(self) -> None:
        config, fabric = self._model.config, self._fabric
        if fabric.device.type != "cpu" or self._model.device.type != "cpu":
            raise NotCovered("the model is not on the CPU")
        if fabric.max_tokens is not None:
            raise NotCovered("with max_tokens all calls move in step")
        if config._attn_implementation not in ("eager", "sdpa"):
            raise NotCovered(f"its attention is {config._attn_implementation}")
        for name, usual in (*((name, False) for name in _OUTPUTS), ("return_dict", True), ("is_causal", True)):
            if bool(getattr(config, name, usual)) != usual:
                raise NotCovered(f"its config has {name}={getattr(config, name)}")


def _states(weights: list[Tensor]) -> list[tuple[int, int]]:
    """A change that this misses only keeps the model on its own code."""
    return [(each.data_ptr(), 0 if each.is_inference() else each._version) for each in weights]
