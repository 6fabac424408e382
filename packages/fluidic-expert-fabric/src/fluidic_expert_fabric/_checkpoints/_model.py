"""Saving a sharded model as a folder that plain transformers loads."""

import copy
import itertools
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import split_state_dict_into_shards_factory
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.dynamic_module_utils import custom_object_save
from transformers.modeling_utils import remove_tied_weights_from_state_dict

from fluidic_expert_fabric._checkpoints._adapter import adapter_names, adapter_stamp, save_adapter
from fluidic_expert_fabric._checkpoints._extras import extras_of
from fluidic_expert_fabric._checkpoints._hub_names import HubTensors
from fluidic_expert_fabric._checkpoints._job import Folder, Job, path_of, together, unwrapped
from fluidic_expert_fabric._checkpoints._replacing import replacing
from fluidic_expert_fabric._checkpoints._stamps import STAMPS_KEY, stamp_of
from fluidic_expert_fabric._checkpoints._writing import Files, blank_like
from fluidic_expert_fabric._core import CheckpointError, require_names
from fluidic_expert_fabric._experts import memory_of, plain_name, split_parameters
from fluidic_expert_fabric._model import fabric_of, find_sharded, watch_of
from fluidic_expert_fabric._training import check_still_equal
from fng import check_count

_WEIGHT_FILES = r"model(-\d{5}-of-\d{5})?\.safetensors|model\.safetensors\.index\.json"


def save_pretrained(
    model: nn.Module,
    folder: Folder,
    *,
    max_shard_size: int | str = "50GB",
    save_original_format: bool = True,
    selected_adapters: Sequence[str] | None = None,
) -> None:
    """Save a sharded model for plain transformers, or its adapters for plain PEFT. Collective.

    The ranks share `folder`, and each writes its own experts. Whatever goes wrong, the folder holds either
    the previous checkpoint or the new one, and keeps its other files.

    Args:
        max_shard_size: the weights go in several files if they are larger than this.
        save_original_format: name the tensors as the family's published checkpoints do, and not as in memory.
        selected_adapters: by default all. As in PEFT, any not called "default" goes in a subfolder of its name.
    """
    fabric = fabric_of(model)
    fabric.recovery.repair()
    with together(fabric, "save_pretrained", "Saving failed") as job:
        bare, path = unwrapped(model), path_of(folder)
        _check_size(max_shard_size)
        adapters = adapter_names(bare, selected_adapters)
        if not adapters and not isinstance(bare, PreTrainedModel):
            raise TypeError(f"Cannot save a {type(bare).__name__}. Pass the transformers or PEFT model inside it.")
        watch_of(bare).check_together()
        check_still_equal(bare, fabric)
        job.agree(adapters, "have different adapters to save. Add and select the same ones on every rank.")
    for name in adapters:
        save_adapter(fabric, bare, name, path if name == "default" else path / name)
    if not adapters:
        _save_weights(bare, path, max_shard_size, save_original_format)


def weights_stamps(job: Job, model: Any) -> dict[str, str]:
    """As metadata, for what `save_pretrained` would save of `model`, or of the transformers model inside it."""
    parts = (part for part in unwrapped(model).modules() if hasattr(part, "save_pretrained") and find_sharded(part))
    bare: Any = next(parts, None)
    stamps: dict[str, str] = {}
    for name in adapter_names(bare, None):
        stamps |= adapter_stamp(job, bare, name)
    if not stamps and bare is not None:
        stamps[f"model {type(bare).__name__}"] = stamp_of(job, bare.parameters(), split_parameters(bare))
    return {STAMPS_KEY: json.dumps(stamps)}


def _check_size(size: int | str) -> None:
    if not isinstance(size, str):
        check_count("max_shard_size", size, most=2**63)
    elif not re.fullmatch(r"\d+(\.\d+)? ?[KMGT]B", size.upper()):
        raise ValueError(f'max_shard_size is {size!r}. Pass bytes as an int, or a text in KB, MB, GB or TB, as "5GB".')


def _save_weights(model: Any, folder: Path, max_shard_size: int | str, convert: bool) -> None:
    fabric = fabric_of(model)
    with replacing(fabric, "save_pretrained", folder, _WEIGHT_FILES) as (job, new):
        tensors = HubTensors(model, *_dense_and_stacks(model), fabric.num_experts, convert, job.gather)
        extras = extras_of(model)
        unused = {key: blank for key, blank in extras.blanks(job, model.dtype).items() if key not in tensors.weights}
        layout = tensors.layout
        blanks = tensors.blanks | {key: blank_like(blank) for key, blank in layout.all_stored(unused).items()}
        shards = split_state_dict_into_shards_factory(
            blanks,
            get_storage_size=lambda blank: blank.nbytes,
            filename_pattern="model{suffix}.safetensors",
            max_shard_size=max_shard_size,
        )
        with job.stage():
            if (folder / "adapter_config.json").exists():
                raise CheckpointError(
                    f"{folder} holds an adapter, which transformers would apply on top of these weights. "
                    "Save to another folder."
                )
            if job.leads:
                _write_configs(
                    model,
                    new,
                    layout.settings(tensors.weights | unused, model),
                    extras_lost=bool(extras and not unused),
                )
                if shards.is_sharded:
                    index = {"metadata": shards.metadata, "weight_map": shards.tensor_to_filename}
                    (new / "model.safetensors.index.json").write_text(json.dumps(index, indent=2, sort_keys=True))
        by_file = {file: {name: blanks[name] for name in names} for file, names in shards.filename_to_tensors.items()}
        files = Files(job, new, by_file, weights_stamps(job, model))
        dense = tensors.dense_pieces() if job.leads else ()
        files.write(itertools.chain(dense, tensors.expert_pieces(job.own_part), extras.pieces(job, unused, layout)))
        files.finish()


def _dense_and_stacks(model: Any) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    require_names(model, "_keys_to_ignore_on_save")
    splits, ignored = split_parameters(model), model._keys_to_ignore_on_save or ()
    dense: dict[str, Tensor] = {}
    stacks: dict[str, Tensor] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if tensor.is_meta:
            raise ValueError(f"{name} is on the meta device, so it has no values to save. Load or initialise it.")
        if plain_name(name) not in ignored:
            (stacks if tensor in splits else dense)[plain_name(name)] = tensor.detach()
    # It tells tied weights by their memory.
    kept = remove_tied_weights_from_state_dict({name: memory_of(each) for name, each in dense.items()}, model)
    return {name: dense[name] for name in kept}, stacks


def _write_configs(model: Any, folder: Path, quantization: dict[str, Any] | None, extras_lost: bool) -> None:
    config = copy.deepcopy(model.config)
    if quantization:
        config.quantization_config = quantization
    for key in ("num_nextn_predict_layers", "mtp_num_hidden_layers") if extras_lost else ():
        if hasattr(config.get_text_config(), key):
            setattr(config.get_text_config(), key, 0)
    config.dtype, config.architectures = model.dtype, [type(model).__name__]
    if model.is_remote_code():
        custom_object_save(model, folder, config=config)
    config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)
