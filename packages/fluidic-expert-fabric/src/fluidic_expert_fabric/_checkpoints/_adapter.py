"""PEFT adapters of sharded models, in PEFT's own files."""

import copy
import dataclasses
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from fluidic_expert_fabric._checkpoints._job import Folder, Job, path_of, together, unwrapped
from fluidic_expert_fabric._checkpoints._reading import StoredTensor, open_file, read_json
from fluidic_expert_fabric._checkpoints._replacing import replacing
from fluidic_expert_fabric._checkpoints._stamps import STAMPS_KEY, stamp_of
from fluidic_expert_fabric._checkpoints._writing import (
    Blank,
    Files,
    Piece,
    blank_like,
    expert_pieces,
)
from fluidic_expert_fabric._core import CheckpointError, Fabric, require_names
from fluidic_expert_fabric._experts import ExpertShare, Split, checksum, layout_of, plain_name, split_parameters
from fluidic_expert_fabric._model import fabric_of, remember, samples_of
from fng import require

_WEIGHTS, _PREFIX = "adapter_model.safetensors", "base_model.model."
_JSON_TYPES: dict[str, Any] = {"bool": int | None, "int": int, "float": int | float}


def adapter_names(model: Any, selected: Sequence[str] | None) -> list[str]:
    """The adapters to save. A model that has none saves its own weights."""
    present = sorted(getattr(model, "peft_config", None) or ())
    if selected is not None and (isinstance(selected, str) or not selected or set(selected) - set(present)):
        raise ValueError(f"selected_adapters is {selected!r}. Pass a list of some of the model's: {present}.")
    return present if selected is None else sorted(set(selected))


def save_adapter(fabric: Fabric, model: Any, name: str, folder: Path) -> None:
    with replacing(fabric, "save_pretrained", folder) as (job, new):
        tensors, splits = _tensors_of(model, name, "auto")
        blanks = {key: _whole(tensor, splits.get(key), fabric.num_experts) for key, tensor in tensors.items()}
        with job.stage():
            if job.leads:
                _write_config(model, name, new)
        files = Files(job, new, {_WEIGHTS: blanks}, {STAMPS_KEY: json.dumps(adapter_stamp(job, model, name))})
        files.write(_pieces(job, tensors, splits))
        # PEFT interleaves the experts of lora_B, which would take a write for each number. So they were
        # written one after another, and now the ranks take turns to put one factor in order.
        interleaved = sorted(key for key, split in splits.items() if _is_interleaved(split))
        mine = interleaved[job.members.index(job.rank) :: len(job.members)]
        files.write(Piece(key, _in_order(files.targets[key], splits[key])) for key in mine)
        files.finish()


def adapter_stamp(job: Job, model: Any, name: str) -> dict[str, str]:
    tensors, _ = _tensors_of(model, name, embeddings=False)
    return {f"adapter {name}": stamp_of(job, (tensors[key] for key in sorted(tensors)), split_parameters(model))}


def load_adapter(model: nn.Module, folder: Folder, adapter_name: str = "default", is_trainable: bool = False) -> Any:
    """Load a PEFT adapter into a sharded model, and return the PeftModel. Each rank keeps only its experts' factors.

    Collective. A folder that is damaged or does not fit raises before the model changes. A PeftModel is
    changed in place: an adapter of this name gets the saved values, or else is added, as by PEFT's `load_adapter`.
    """
    return _load(model, folder, adapter_name, is_trainable, wrap=True)


def inject_adapter(model: nn.Module, folder: Folder, name: str) -> None:
    """As transformers does with one that lies beside a model, which stays a transformers model."""
    _load(model, folder, name, is_trainable=False, wrap=False)


def _load(model: nn.Module, folder: Folder, name: str, is_trainable: bool, wrap: bool) -> Any:
    with together(fabric_of(model), "load_adapter", "Reading the adapter failed") as job:
        peft, bare, path = _peft(), unwrapped(model), path_of(folder)
        is_peft = isinstance(bare, peft.PeftModel)
        if not is_peft and not isinstance(bare, PreTrainedModel):
            raise TypeError(
                f"Cannot load an adapter into this {type(bare).__name__}. Pass a transformers model or its PeftModel."
            )
        present = getattr(bare, "peft_config", None) or {}
        is_new = name not in present
        if any(name in vars(part).get("merged_adapters", ()) for part in bare.modules()):
            raise ValueError(f"The adapter {name} is merged into the weights. Call unmerge_adapter first.")
        with job.stage():
            config, stored = _open(path)
            identity = [name, _settings_of(config), checksum(stored[key][...] for key in sorted(stored))]
            if is_new:
                config.inference_mode = not is_trainable
                target = _empty_twin(bare.get_base_model() if is_peft else bare, config, name, path)
            else:
                _check_settings(config, present[name], path)
                target = bare
            state, samples = _read(job, target, name, stored, path)
        job.agree(identity, "have read different adapters. Pass the same folder and name on all ranks.")
        job.fabric.loaded_adapters[name] = identity

    if is_new and is_peft:
        bare.add_adapter(name, config)
    elif is_new and wrap and not present:
        model = bare = _wrapped(bare, config, name)
    elif is_new:
        active = bare.active_adapters() if present else [name]
        bare.add_adapter(config, name)
        bare.set_adapter(active)
    if peft.set_peft_model_state_dict(bare, state, name).unexpected_keys:
        # PEFT does not find all that it saves, such as a grown embedding in a wrapper, or a compiled layer's factors.
        for key, weight in _tensors_of(bare, name, embeddings=True)[0].items():
            if key in state and isinstance(weight, nn.Parameter):
                weight.detach().copy_(state[key])
    for key, weight in _tensors_of(bare, name, embeddings=False)[0].items():
        if key in samples:
            remember(weight, samples[key])
    if is_trainable or (is_new and not isinstance(bare, peft.PeftModel)):
        require("peft.functional", needed_by="An adapter").set_requires_grad(bare, name, is_trainable)
    if is_new and not is_trainable:
        bare.eval()
    return model


def _settings_of(config: Any) -> str:
    """Without those that only say where it came from."""
    origin = "auto_mapping", "base_model_name_or_path", "inference_mode", "peft_version", "revision"
    settings = {key: sorted(each) if isinstance(each, set) else each for key, each in config.to_dict().items()}
    return json.dumps(settings | dict.fromkeys(origin), sort_keys=True, default=str)


def _peft() -> Any:
    return require("peft", needed_by="An adapter")


def _tensors_of(model: Any, name: str, embeddings: bool | str) -> tuple[dict[str, Tensor], dict[str, Split]]:
    """An adapter's own parameters under their names in the file, and how some of them are split."""
    peft, state = _peft(), model.state_dict(keep_vars=True)
    prefix = "" if isinstance(model, peft.PeftModel) else _PREFIX
    found = peft.get_peft_model_state_dict(model, state, name, save_embedding_layers=embeddings)
    # PEFT adds an adapted embedding's own weight in case it was resized, which a packed one cannot be.
    tensors = {prefix + plain_name(key): tensor for key, tensor in found.items() if not layout_of(tensor)}
    splits = split_parameters(model)
    return tensors, {key: splits[tensor] for key, tensor in tensors.items() if tensor in splits}


def _whole(tensor: Tensor, split: Split | None, num_experts: int) -> Blank:
    if split is None:
        return blank_like(tensor)
    return Blank(split.shape(tensor.shape, num_experts), tensor.dtype, 1 if _is_interleaved(split) else num_experts)


def _pieces(job: Job, tensors: dict[str, Tensor], splits: dict[str, Split]) -> Iterator[Piece]:
    for key, tensor in tensors.items():
        if key in splits:
            yield from expert_pieces(key, splits[key].by_expert(tensor.detach()), job)
        elif job.leads:
            yield Piece(key, tensor)


def _in_order(stored: StoredTensor, split: Split) -> Tensor:
    whole = torch.empty(stored.shape, dtype=stored.dtype, device="cpu")
    by_expert = split.by_expert(whole)
    by_expert.copy_(replace(stored, shape=tuple(by_expert.shape))[...])
    return whole


def _write_config(model: Any, name: str, folder: Path) -> None:
    config = copy.deepcopy(model.peft_config[name])
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    config.inference_mode = True
    config.base_model_name_or_path = config.base_model_name_or_path or getattr(base, "name_or_path", None) or None
    # Without a task, PEFT's auto classes need to be told the model's class.
    origin = {"base_model_class": type(base).__name__, "parent_library": type(base).__module__}
    config.save_pretrained(str(folder), auto_mapping_dict=None if config.task_type else origin)


def _open(folder: Path) -> tuple[Any, dict[str, StoredTensor]]:
    if not (path := folder / "adapter_config.json").is_file():
        raise CheckpointError(f"There is no file {path}. Pass a folder that an adapter was saved to.")
    if (folder / "adapter_model.bin").exists() and not (folder / _WEIGHTS).exists():
        raise CheckpointError(
            f"The adapter in {folder} is a pickle, which is not opened. Save it again with PEFT, as safetensors."
        )
    tensors, _ = open_file(str(folder / _WEIGHTS))
    values = read_json(path)
    if (kind := _peft().PEFT_TYPE_TO_CONFIG_MAPPING.get(str(values.get("peft_type")))) is None:
        raise CheckpointError(
            f"PEFT cannot use {path}: its peft_type is {values.get('peft_type')!r}. Correct that, or upgrade peft."
        )
    for field in dataclasses.fields(kind):
        needed, value = getattr(field.type, "__name__", str(field.type)), values.get(field.name, field.default)
        # PEFT declares its alphas as int, and takes any number.
        kinds = _JSON_TYPES.get("float" if needed == "int" and "alpha" in field.name else needed, object)
        if value is not field.default and not isinstance(value, kinds):
            raise CheckpointError(f"In {path}, {field.name} is {value!r}, which is no {needed}. Correct the file.")
    try:
        return kind.from_pretrained(str(folder)), tensors
    except (KeyError, TypeError, ValueError) as error:
        raise CheckpointError(
            f"PEFT cannot use {path} ({type(error).__name__}: {error}). Copy it again, or upgrade peft."
        ) from error


def _wrapped(model: Any, config: Any, name: str) -> Any:
    peft = _peft()
    return peft.MODEL_TYPE_TO_PEFT_MODEL_MAPPING.get(config.task_type, peft.PeftModel)(model, config, name)


def _empty_twin(model: Any, config: Any, name: str, folder: Path) -> Any:
    """The whole model with the adapter and no memory. PEFT cannot take an adapter off again without a trace."""
    config = copy.deepcopy(config)
    if isinstance(getattr(config, "init_lora_weights", None), str):  # these compute from the weights
        config.init_lora_weights = True
    with torch.device("meta"):
        twin = type(model)(copy.deepcopy(model.config))
        try:
            return _wrapped(twin, config, name)
        except (TypeError, ValueError) as error:
            raise _misfit(folder, str(error).rstrip(".")) from error


def _check_settings(saved: Any, ours: Any, folder: Path) -> None:
    """Those that change what the same tensors mean."""
    for key in ("peft_type", "r", "lora_alpha", "use_rslora", "alpha_pattern", "trainable_token_indices"):
        if (there := getattr(saved, key, None) or None) != (here := getattr(ours, key, None) or None):
            raise _misfit(folder, f"its {key} is {there}, and that of the model's adapter is {here}")


def _read(
    job: Job, model: Any, name: str, stored: dict[str, StoredTensor], folder: Path
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """This rank's share of the file, which must hold exactly the adapter `name` of `model`, and samples of all."""
    needed, _ = _tensors_of(model, name, embeddings=False)
    allowed, splits = _tensors_of(model, name, embeddings=True)
    found: Mapping[str, StoredTensor | Tensor] = stored
    if stored.keys() - allowed.keys():
        found = _modernised(model, name, stored, folder)
    if lacking := needed.keys() - found.keys():
        raise _misfit(folder, f"it lacks {min(lacking)}")
    for key, tensor in found.items():
        if key not in allowed:
            raise _misfit(folder, f"the model has no place for {key}")
        if (there := tuple(tensor.shape)) != (
            here := _whole(allowed[key], splits.get(key), job.fabric.num_experts).shape
        ):
            raise _misfit(folder, f"{key} has the shape {list(there)}, and the model needs {list(here)}")
    state = {key: _share(each, splits[key], job.experts) if key in splits else each[...] for key, each in found.items()}
    return state, {key: samples_of(found[key][...], split) for key, split in splits.items() if split.axis}


def _modernised(model: Any, name: str, stored: dict[str, StoredTensor], folder: Path) -> dict[str, Tensor]:
    """Adapters from before transformers 5 have other names, and a module for each expert. PEFT converts them."""
    conversion = require("peft.utils.transformers_weight_conversion", needed_by="An adapter")
    require_names(conversion, "convert_peft_adapter_state_dict_for_transformers")
    convert = conversion.convert_peft_adapter_state_dict_for_transformers
    try:
        return dict(convert(model, model.peft_config[name], {key: each[...] for key, each in stored.items()}, name))
    except (RuntimeError, ValueError) as error:
        raise _misfit(folder, f"PEFT cannot convert its tensors ({error})") from error


def _share(whole: StoredTensor | Tensor, split: Split, experts: Sequence[int]) -> Tensor:
    if isinstance(whole, StoredTensor) and not _is_interleaved(split):
        by_expert = replace(whole, shape=(whole.shape[0] // split.after, split.after, *whole.shape[1:]))
        return ExpertShare.of(by_expert.take(experts)[...].flatten(0, 1), experts)
    return ExpertShare.of(split.take(whole[...], torch.tensor(experts, dtype=torch.int64, device="cpu")), experts)


def _is_interleaved(split: Split) -> bool:
    return split.axis > 0 or split.before > 1


def _misfit(folder: Path, reason: str) -> CheckpointError:
    return CheckpointError(
        f"The adapter in {folder} does not fit this model: {reason}. "
        "Check its config, and load it into the model that it was trained on."
    )
