"""Which of a model's parameters its files hold packed: by their headers where those are at hand, else by its config."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key, revert_weight_conversion

from fluidic_expert_fabric._checkpoints import (
    CheckpointFiles,
    CheckpointSource,
    Scheme,
    files_in_index,
    read_json,
    settings_in,
)
from fluidic_expert_fabric._core import CheckpointError
from fluidic_expert_fabric._experts import ExpertStore, PackedWeight, layout_of, stack_names
from fluidic_expert_fabric._hf._config import Outline, find_file
from pim_moe_core.torch import Packed, fp8_format, integer_format, line_bytes

# From the names of a matrix's module, in the model and in the files, and from its kind, to its format if it has one.
_Rule = Callable[[set[str], str], str | None]


def packed_blanks(name: str, outline: Outline, stores: list[ExpertStore]) -> dict[str, Tensor]:
    """By the parameters' names, on the meta device. Of a stack it is one expert's entry."""
    if gguf := outline.gguf:
        return _by_headers(CheckpointFiles(gguf.paths, gguf.tensors(outline.model.config)), outline.model, stores)
    if outline.scheme is None:
        return {}
    if paths := _safetensors_in(name):
        return _by_headers(CheckpointFiles.of_safetensors(paths, outline.scheme), outline.model, stores)
    stored = read_json(name if os.path.isfile(name) else str(find_file(name, "config.json", outline.keywords)))
    return _by_config(stored, outline.scheme, outline.model, stores)


def _safetensors_in(folder: str) -> list[str]:
    """Nothing unless all are there."""
    single, index = (os.path.join(folder, f"model.safetensors{end}") for end in ("", ".index.json"))
    if os.path.isfile(single):
        return [single]
    paths = [os.path.join(folder, file) for file in files_in_index(index)] if os.path.isfile(index) else []
    return paths if all(map(os.path.isfile, paths)) else []


def _by_headers(files: CheckpointFiles, model: Any, stores: list[ExpertStore]) -> dict[str, Tensor]:
    transforms, stacks = get_model_conversion_mapping(model), stack_names(stores)
    source = CheckpointSource(files, model, model.state_dict(), transforms, stacks, stores[0].banks)
    used = (each for each in source.dense if each.key not in source.unused)
    found = dict(source.conversion.convert(used, lambda stored: stored.blank().float()))
    found |= {store.full_names[index]: source.blank(store, index) for store in stores for index in (0, 1)}
    return {name: blank for name, blank in found.items() if layout_of(blank)}


def _by_config(stored: dict[str, Any], scheme: Scheme, model: Any, stores: list[ExpertStore]) -> dict[str, Tensor]:
    settings = settings_in(stored)
    rule: _Rule
    match settings["quant_method"]:
        case "fp8":
            rule = _fp8_rule({"expert_dtype": stored.get("expert_dtype")} | settings, scheme, model)
        case "mxfp4":
            rule = _mxfp4_rule(settings)
        case "compressed-tensors":
            rule = _compressed_rule(settings)
        case _:
            rule = _own_rule(scheme)
    blanks, aliases = dict[str, Tensor](), _stored_names(model, stack_names(stores))
    for name, kind, shape, transposed in _matrices(model, stores):
        if format := rule({each.removesuffix(".weight") for each in (name, *aliases[name])}, kind):
            outputs, inputs = reversed(shape) if transposed else shape
            # A line of two joined formats has a row of each.
            lines = outputs // len(re.split("[+/]", format))
            data = torch.empty(lines, line_bytes(format, inputs), dtype=torch.uint8, device="meta")
            blanks[name] = PackedWeight(Packed(data, format, inputs, transposed), torch.float32)
    return blanks


def _matrices(model: Any, stores: list[ExpertStore]) -> Iterable[tuple[str, str, torch.Size, bool]]:
    """Each one's name, kind and shape, and whether its inputs come first."""
    for store in stores:
        transposed = layout_of(store.repacked(0, store.stacks[0].detach()[0], "int8"))[2]
        for name, stack in zip(store.full_names[:2], store.stacks, strict=False):
            yield name, "Experts", stack.shape[1:], transposed
    head = model.get_output_embeddings()
    for name, weight in model.named_parameters():
        module = model.get_submodule(name.rpartition(".")[0])
        if weight.ndim == 2 and name.endswith(".weight"):
            kind = "Head" if module is head else "Linear" if isinstance(module, nn.Linear) else type(module).__name__
            yield name, kind, weight.shape, False


def _stored_names(model: Any, stacks: set[str]) -> Mapping[str, list[str]]:
    """For each parameter, its tensors in the family's published files. The first expert stands for all."""
    blanks = {name: each[:1] if name in stacks else each for name, each in model.state_dict().items()}
    transforms, names = get_model_conversion_mapping(model, add_legacy=False), defaultdict(list)
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    for key in revert_weight_conversion(model, dict(blanks)):
        names[rename_source_key(key, renamings, converters, model.base_model_prefix, blanks)[0]].append(key)
    return names


def _fp8_rule(settings: dict[str, Any], scheme: Scheme, model: Any) -> _Rule:
    assert scheme.block is not None
    format = fp8_format(scheme.block)
    plain = _listed(settings.get("modules_to_not_convert") or settings.get("ignored_layers"))
    also = _listed(settings.get("modules_to_convert"))
    # DeepSeek V4's config has no list, and this is how transformers knows which of its matrices are not FP8.
    sensitive = _listed([*(model._keep_in_fp32_modules or ()), *(model._keep_in_fp32_modules_strict or ())])

    def rule(names: set[str], kind: str) -> str | None:
        if plain(names):
            return None
        if kind == "Experts":
            return "mxfp4" if settings["expert_dtype"] == "fp4" else format
        is_left = "modules_to_not_convert" not in settings and sensitive(names)
        return format if (kind == "Linear" and not is_left) or also(names) else None

    return rule


def _mxfp4_rule(settings: dict[str, Any]) -> _Rule:
    plain = _listed(settings.get("modules_to_not_convert"))
    return lambda names, kind: "mxfp4" if kind == "Experts" and not plain(names) else None


def _listed(entries: Any) -> Callable[[set[str]], bool]:
    """Whether an entry is a run of whole parts of a name. In an entry, * stands for any text."""
    choices = "|".join(".*".join(map(re.escape, str(entry).split("*"))) for entry in entries or ())
    pattern = re.compile(rf"(^|\.)({choices})(\.|$)")
    return lambda names: bool(choices) and any(map(pattern.search, names))


def _compressed_rule(settings: dict[str, Any]) -> _Rule:
    ignored = _targeted(settings.get("ignore"))
    groups = [(_targeted(group.get("targets")), group) for group in settings["config_groups"].values()]

    def rule(names: set[str], kind: str) -> str | None:
        classes = {"Linear" if kind in ("Experts", "Head") else kind}
        # A group that names the module wins over one that names its class.
        group = next((group for each in (names, classes) for targets, group in groups if targets(each)), None)
        if group is None or ignored(names | classes):
            return None
        if (group.get("format") or settings.get("format")) == "mxfp4-pack-quantized":
            return "mxfp4"
        wide = str(group["weights"].get("scale_dtype")).endswith("float32")
        return integer_format(group["weights"]["num_bits"], torch.float32 if wide else torch.bfloat16)

    return rule


def _targeted(entries: Any) -> Callable[[set[str]], bool]:
    """compressed-tensors' entries are whole names, or patterns after "re:"."""
    whole = set(map(str, entries or ()))
    try:
        patterns = [re.compile(entry[3:]) for entry in whole if entry.startswith("re:")]
    except re.error as error:
        raise CheckpointError(
            f"The quantization_config has the pattern {error.pattern!r}, which is not valid ({error}). Correct it."
        ) from None
    return lambda names: bool(names & whole) or any(pattern.match(name) for pattern in patterns for name in names)


def _own_rule(scheme: Scheme) -> _Rule:
    formats = {}
    for key, entry in scheme.formats.items():
        if not (isinstance(entry, list | tuple) and entry and isinstance(entry[0], str)):
            raise CheckpointError(
                f"The quantization_config has {entry!r} for {key}. Use the config that was saved with these weights."
            )
        formats[key.removesuffix(".weight")] = entry[0]
    return lambda names, kind: next((formats[name] for name in names if name in formats), None)
