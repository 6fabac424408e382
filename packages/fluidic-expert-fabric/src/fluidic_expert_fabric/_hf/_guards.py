"""Errors for tools that take a sharded model for a whole one, and would lose or mix up its experts."""

import functools
import sys
import traceback
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from fluidic_expert_fabric._core import Fabric
from fluidic_expert_fabric._experts import ExpertStore, split_parameters
from fluidic_expert_fabric._model import keep_hook, patch, sharded_layers
from fng import FabricError

# As package:function.
_DDP = "torch:DistributedDataParallel.__init__"
_FSDP = {"torch:FullyShardedDataParallel.__init__", "torch:contract.<locals>.inner.<locals>.wrapper"}
_TRAINER, _OUR_TRAINER = "transformers:Trainer.train", "fluidic_expert_fabric:Trainer.train"
_SAVERS = {
    "transformers:PreTrainedModel.save_pretrained",
    "peft:PeftModel.save_pretrained",
    "accelerate:Accelerator.get_state_dict",
    "torch:get_model_state_dict",
    "torch:get_state_dict",
}
# These are seen only if they are given the generator of the parameters.
_CLIPS = {"torch:clip_grad_norm_", "accelerate:Accelerator.clip_grad_norm_"}
_ZERO = "torch:ZeroRedundancyOptimizer.__init__"
_HELD = "fluidic_experts"


def install_guards(model: nn.Module, stores: Sequence[ExpertStore], fabric: Fabric) -> None:
    """Wrappers are made later and tell us nothing, so the experts look at who is walking over them."""
    experts = {store.module for store in stores}
    for module in experts:
        patch(module, "named_modules", functools.partial(_named_modules, module, fabric.world_size))
    # Also on the transformers model inside, which PEFT may unwrap.
    models = [
        part
        for part in model.modules()
        if part is model or (isinstance(part, PreTrainedModel) and not experts.isdisjoint(part.modules()))
    ]
    for part in {*models, *experts}:
        patch(part, "_apply", functools.partial(_apply, fabric, part))
        keep_hook(part, part.register_load_state_dict_pre_hook(_before_loading))
    if fabric.world_size == 1:
        return
    for module in experts:
        keep_hook(module, module.register_state_dict_pre_hook(_refuse_savers))
    for part in models:
        keep_hook(part, part.register_state_dict_post_hook(functools.partial(_label_state, fabric)))
        keep_hook(part, part.register_load_state_dict_pre_hook(functools.partial(_check_label, fabric)))


def refuse_own_saving(model: nn.Module) -> None:
    if hasattr(model, "save_pretrained"):
        patch(model, "save_pretrained", _refuse_to_save)


def hide_experts_from_ddp(model: nn.Module) -> None:
    """DistributedDataParallel would copy rank 0's experts over the others', and then average their gradients."""
    name = "_ddp_params_and_buffers_to_ignore"
    patch(model, name, sorted({*_split_names(model), *vars(model).get(name, ())}))


def _refuse_to_save(*args: Any, **kwargs: Any) -> NoReturn:
    raise FabricError(
        "This rank holds only some of the experts, so the checkpoint would be incomplete. "
        "Call fef.save_pretrained(model, folder) on every rank."
    )


def _named_modules(module: nn.Module, world_size: int, *args: Any, **kwargs: Any) -> Any:
    if not torch.compiler.is_compiling():
        _check_wrapper(world_size)
    return type(module).named_modules(module, *args, **kwargs)


def _check_wrapper(world_size: int) -> None:
    callers = _callers()
    if "fluidic_expert_fabric:_split_names" in callers:
        return
    if not _FSDP.isdisjoint(callers):
        raise FabricError(
            "FSDP and its kin cannot wrap a model whose experts fef has sharded. To split the dense weights too, "
            'use plain transformers with DistributedConfig(ep_size=N, fsdp_size=N, ep_implementation="fluidic").'
        )
    if world_size == 1:
        return
    if _TRAINER in callers and _OUR_TRAINER not in callers:
        raise FabricError("transformers.Trainer would clip and save each rank's experts apart. Use fef.Trainer.")
    if not _CLIPS.isdisjoint(callers):
        raise FabricError("This clip would see only this rank's experts. Call fef.clip_grad_norm_(model, max_norm).")
    if _ZERO in callers:
        raise FabricError(
            "ZeroRedundancyOptimizer would copy one rank's experts over the others'. Use a plain optimizer."
        )
    if _DDP in callers:
        names = callers[_DDP].f_locals
        if not _split_names(names["module"]) <= names["self"].parameters_to_ignore:
            raise FabricError(
                "DistributedDataParallel would overwrite this rank's experts with rank 0's. Call fef.sync_gradients "
                "in its place, or pass the very module that you wrap through fef.shard first."
            )


def _split_names(model: nn.Module) -> set[str]:
    splits = split_parameters(model)
    return {name for name, weight in model.named_parameters(remove_duplicate=False) if weight in splits}


def _callers() -> dict[str, FrameType]:
    return {
        f"{frame.f_globals.get('__name__', '').partition('.')[0]}:{frame.f_code.co_qualname}": frame
        # From two frames up: one that held itself would keep the whole stack's tensors alive.
        for frame, _ in traceback.walk_stack(sys._getframe(2))
    }


def _refuse_savers(*args: Any) -> None:
    if not _SAVERS.isdisjoint(_callers()):
        _refuse_to_save()


def _apply(fabric: Fabric, module: nn.Module, fn: Callable[[Tensor], Tensor], *rest: Any, **keywords: Any) -> Any:
    """What `to` and `share_memory` call. A seal watches the memory where it lay."""
    if fabric.recovery.is_sealed:
        probe = torch.zeros(1, dtype=fabric.dtype, device="cpu")
        if fn(probe) is not probe or probe.is_shared():
            fabric.recovery.before_change("Moving or casting the model")
    return type(module)._apply(module, fn, *rest, **keywords)


def _before_loading(module: nn.Module, state: Any, prefix: str, *rest: Any) -> None:
    weights = module.named_parameters(prefix.rstrip("."), remove_duplicate=False)
    loaded = {weight for name, weight in weights if name in state}
    for layer in sharded_layers(module):
        if not loaded.isdisjoint(layer.store.stacks):
            layer.fabric.recovery.before_change("Loading weights")


def _label_state(fabric: Fabric, module: nn.Module, state: Any, prefix: str, metadata: dict[str, Any]) -> None:
    metadata[_HELD] = list(fabric.group.held)


def _check_label(fabric: Fabric, module: nn.Module, state: Any, prefix: str, metadata: Any, *rest: Any) -> None:
    held = list(fabric.group.held)
    if metadata.get(_HELD) == held or _split_names(module).isdisjoint(key.removeprefix(prefix) for key in state):
        return
    if "fluidic_expert_fabric:load_adapter" not in _callers():
        whose = f"the experts {metadata[_HELD]} of another rank" if _HELD in metadata else "experts of an unknown rank"
        raise FabricError(
            f"This state dict holds {whose}, and this rank has {held}. Save with fef.save_pretrained, and load with "
            "fef.from_pretrained or fef.load_adapter. To keep a rank's own in memory, use copy.deepcopy on it."
        )
