"""The step's native back end on the CPU. It replaces the model's whole forward, or nothing."""

import logging
import threading
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fluidic_expert_fabric._core import Fabric
from fluidic_expert_fabric._model._install import sharded_layers
from fluidic_expert_fabric._model._layer import ShardedLayer
from fluidic_expert_fabric._model._step._check import Check
from fluidic_expert_fabric._model._step._families import Description, family_of
from fluidic_expert_fabric._model._step._modules import Snapshot, global_hooks
from fluidic_expert_fabric._model._step._pages import PagePool
from fluidic_expert_fabric._model._step._parts import NotCovered
from pim_moe_core.torch import Program, Ragged

_logger = logging.getLogger("fluidic_expert_fabric")
_CPU = torch.device("cpu")
# transformers lets the last of them wrap its own functions.
_LIBRARIES = "torch", "transformers", "kernels"
_OUTPUTS = "output_attentions", "output_hidden_states", "output_router_logits"


class PreparedStep(NamedTuple):
    """It is right for as long as the model stays as it is. Call it inside a serving call."""

    program: Program
    windows: list[int | None]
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


class NativeStep:
    """Follows one model. Whenever that has changed, it is described and checked again."""

    def __init__(self, model: Any, fabric: Fabric) -> None:
        self._model, self._fabric, self._lock = model, fabric, threading.RLock()
        # The model as it was last checked, and its step or why it has failed.
        self._checked: tuple[Snapshot, PreparedStep | str] | None = None

    def current(self) -> PreparedStep:
        """Raises NotCovered if there is none."""
        known = self._checked
        if known is None or not (known[0].holds() and (isinstance(known[1], str) or known[1].program.is_current())):
            with self._lock:
                known = self._follow_model()
        if isinstance(known[1], str):
            raise NotCovered(known[1])
        return known[1]

    def _follow_model(self) -> tuple[Snapshot, PreparedStep | str]:
        known = self._checked
        is_checked = known is not None and isinstance(known[1], PreparedStep) and known[0].holds()
        if known is not None and isinstance(known[1], PreparedStep) and not known[1].program.is_current():
            self._checked = None  # it would keep the weights' old memory alive
        family_of(self._model)
        self._refuse_settings()
        self._refuse_foreign_code()
        snapshot = Snapshot(self._model)
        self._checked = snapshot, self._prepare(is_checked)
        return self._checked

    def _prepare(self, is_checked: bool) -> PreparedStep | str:
        try:
            description = Description(self._model)
            program = description.whole()
        except (NotCovered, ValueError) as error:
            raise NotCovered(str(error).rstrip(".")) from None
        except (AttributeError, TypeError) as error:
            raise NotCovered(f"its modules are not as described ({error})") from None
        try:
            if not is_checked:
                Check(description).run()
        except Exception as error:
            reason = str(error) if isinstance(error, NotCovered) else f"its check has failed ({error!r})"
            _logger.warning("The model runs on transformers' own code, which is slower, because %s.", reason)
            return reason
        return PreparedStep(program, description.windows, list(sharded_layers(self._model)))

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

    def _refuse_foreign_code(self) -> None:
        """Whatever it computes, it may also do something else, such as recording."""
        if any(global_hooks()):
            raise NotCovered("there is a hook on all modules")
        for name, module in self._model.named_modules():
            kind, name, forward = type(module), name or "the model", vars(module).get("forward")
            if module.training and kind not in (nn.Linear, nn.Embedding):  # as a resized one is
                raise NotCovered(f"{name} is in training mode")
            if kind.__module__.startswith("peft."):
                raise NotCovered(f"{name} has an adapter")
            if getattr(kind.forward, "__globals__", {}).get("__name__", "").partition(".")[0] not in _LIBRARIES:
                raise NotCovered(f"{name} is a {kind.__name__} whose forward is not transformers' own")
            if module is self._model:
                continue  # what surrounds its forward still runs
            if not (forward is None or isinstance(forward, ShardedLayer) or getattr(forward, "is_plain", False)):
                raise NotCovered(f"{name} has a forward of its own")
            hooks = *module._forward_hooks.values(), *module._forward_pre_hooks.values()
            # transformers leaves its own in place, and they do nothing unless a call asks for their outputs.
            if any(getattr(hook, "__module__", "") != "transformers.utils.output_capturing" for hook in hooks):
                raise NotCovered(f"{name} has a hook")
