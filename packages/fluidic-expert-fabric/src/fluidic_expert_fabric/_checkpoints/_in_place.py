"""Loading a saved model's weights into the parameters of one that is already sharded."""

import copy
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from fluidic_expert_fabric._checkpoints._conversion import shape_only
from fluidic_expert_fabric._checkpoints._extras import extras_of
from fluidic_expert_fabric._checkpoints._hub_names import loading_conversions
from fluidic_expert_fabric._checkpoints._job import Folder, path_of, together, unwrapped
from fluidic_expert_fabric._checkpoints._reading import files_in_index, read_json
from fluidic_expert_fabric._checkpoints._schemes import Scheme, scheme_of, settings_in
from fluidic_expert_fabric._checkpoints._source import CheckpointFiles, CheckpointSource
from fluidic_expert_fabric._core import CheckpointError, require_names
from fluidic_expert_fabric._experts import ExpertStore, fill, layout_of, plain_name, stack_names
from fluidic_expert_fabric._model import fabric_of, sharded_layers
from fluidic_expert_fabric._training import forget_steps


def load_weights(model: nn.Module, folder: Folder) -> None:
    """Copy a checkpoint into a sharded model, so that optimizers keep their parameters. Collective.

    All ranks check all names, shapes and checksums first. So only a disk that fails midway leaves a mix of weights.
    """
    fabric = fabric_of(model)
    with together(fabric, "load_weights", "Reading the weights failed") as job:
        bare, path = unwrapped(model), path_of(folder)
        if not isinstance(bare, PreTrainedModel) or getattr(bare, "peft_config", None):
            raise TypeError(
                f"This {type(bare).__name__} is no plain transformers model. For adapters, use load_adapter."
            )
        fabric.recovery.before_change("Loading weights")
        ours = {plain_name(name): tensor for name, tensor in bare.state_dict(keep_vars=True).items()}
        layers = [_under_plain_name(layer.store, bare) for layer in sharded_layers(bare)]
        stacks = stack_names(layers)
        with job.stage():
            files = CheckpointFiles.of_safetensors(_weight_files(path), _scheme_in(path))
            transforms = loading_conversions(bare)
            source = CheckpointSource(files, bare, ours, transforms, stacks, fabric.num_experts)
            try:
                blanks = dict(source.conversion.convert(source.dense, shape_only))
            except (RuntimeError, ValueError) as error:
                raise _misfit(path, f"its tensors cannot be joined ({error})") from error
            _check_fits(bare, ours, blanks | {name: ours[name] for name in stacks}, path)
            blanks |= {
                name: source.blank(layer, index) for layer in layers for index, name in enumerate(layer.full_names)
            }
            for name, blank in blanks.items():
                if name in ours and layout_of(ours[name]) not in ((), layout_of(blank)):
                    raise _misfit(path, f"{name} here is packed as {layout_of(ours[name])[0]}, and there it is not")
            wanted = [entry for entry in source.dense if entry.targets[0] in ours]
            for entry in wanted:
                entry.stored[...]
            for layer in layers:
                for expert in job.experts:
                    source.read(layer, expert)
        job.agree(files.checksum, "have read different checkpoints. Pass the same folder on all ranks.")
        with job.stage(), torch.no_grad():
            for name, tensor in source.conversion.convert(wanted, lambda stored: stored[...]):
                ours[name].copy_(tensor)
            for layer in layers:
                fill(layer, source)
    forget_steps(fabric)


def _under_plain_name(store: ExpertStore, model: nn.Module) -> ExpertStore:
    """The model may be a part of the one that was sharded, and wrappers may have come since."""
    renamed = copy.copy(store)
    renamed.name = plain_name(next(name for name, part in model.named_modules() if part is store.module))
    return renamed


def _scheme_in(folder: Path) -> Scheme | None:
    config = read_json(file) if (file := folder / "config.json").is_file() else {}
    return scheme_of(settings) if (settings := settings_in(config)) else None


def _weight_files(folder: Path) -> list[str]:
    """As transformers chooses them."""
    if (single := folder / "model.safetensors").is_file():
        return [str(single)]
    if not (index := folder / "model.safetensors.index.json").is_file():
        raise CheckpointError(f"There is no file {single}. Pass a folder that save_pretrained wrote.")
    return sorted(str(folder / name) for name in files_in_index(index))


def _check_fits(model: Any, ours: dict[str, Tensor], blanks: dict[str, Tensor], folder: Path) -> None:
    shapes = {name: blank.shape for name, blank in blanks.items()}
    require_names(model, "_keys_to_ignore_on_load_unexpected", "_keys_to_ignore_on_save")
    extras, unused = extras_of(model), model._keys_to_ignore_on_load_unexpected or ()
    for name, shape in shapes.items():
        if name in ours and shape != ours[name].shape:
            raise _misfit(folder, f"{name} here would have the shape {list(shape)}, not {list(ours[name].shape)}")
        if name not in ours and name not in extras and not any(re.search(each, name) for each in unused):
            raise _misfit(folder, f"the model has no place for {name}")
    # By identity, because tied weights are stored under one of their names.
    filled = {id(ours[name]) for name in shapes if name in ours}
    for name, tensor in ours.items():
        if id(tensor) not in filled and name not in (model._keys_to_ignore_on_save or ()):
            raise _misfit(folder, f"it lacks {name}")


def _misfit(folder: Path, reason: str) -> CheckpointError:
    return CheckpointError(
        f"The checkpoint in {folder} does not fit this model: {reason}. Load it with fef.from_pretrained."
    )
