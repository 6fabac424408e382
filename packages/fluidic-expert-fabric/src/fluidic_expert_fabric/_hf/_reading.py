"""Having transformers find a model's files and build it, and stepping in before it reads any weight."""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fluidic_expert_fabric._checkpoints import CheckpointFiles, CheckpointSource, Lazy, StoredTensor
from fluidic_expert_fabric._core import require_names
from fluidic_expert_fabric._experts import Choice, cannot_pack, find_experts, layout_of, repacked, stack_names
from fluidic_expert_fabric._hf._config import Outline

_BAND_ROWS = 4096


class Opened(NamedTuple):
    """A model that transformers is about to fill, with what it would pass to `_load_pretrained_model`."""

    model: Any
    paths: list[str]
    config: Any
    source: CheckpointSource
    sample: int


def through_transformers(name: str, outline: Outline, device: torch.device, load: Callable[[Opened], Any]) -> Any:
    """The model and the report. `load` stands in for `_load_pretrained_model`, for which there is no hook."""
    base = type(outline.model)
    require_names(base, "_load_pretrained_model", "load_adapter")

    def step_in(model: Any, state_dict: Any, paths: list[str], config: Any, *rest: Any, **more: Any) -> Any:
        model.__class__ = base
        # Later calls through the subclass are not expected, and it must not keep the fabric alive.
        del derived._load_pretrained_model
        require_names(config, "device_map", "weight_mapping", "ignore_mismatched_sizes", "download_kwargs")
        stores = find_experts(model)
        if outline.gguf:
            files = CheckpointFiles(outline.gguf.paths, outline.gguf.tensors(model.config))
        else:
            files = CheckpointFiles.of_safetensors(paths, outline.scheme)
        # On the empty twin, so that the source keeps no weight alive.
        arguments = model.state_dict(), config.weight_mapping or (), stack_names(stores), stores[0].banks
        return load(Opened(model, paths, config, CheckpointSource(files, outline.model, *arguments), files.checksum))

    names = {"__module__": base.__module__, "__qualname__": base.__qualname__}
    derived: Any = type(base.__name__, (base,), names | {"_load_pretrained_model": staticmethod(step_in)})
    # transformers must not see a GGUF file, which it would read in its own way.
    source, more = (None, {"state_dict": dict[str, Tensor]()}) if outline.gguf else (name, {})
    keywords = outline.keywords
    # On a GPU transformers would otherwise fetch compiled code from the hub, and fail on a host without a network.
    if keywords.get("use_kernels") is None:
        keywords = keywords | {"use_kernels": keywords.get("kernels_mode") is not None}
    model, report = derived.from_pretrained(
        source, device_map={"": device}, output_loading_info=True, **keywords, **more
    )
    if outline.gguf:
        model.name_or_path = model.config.name_or_path = name
    return model, report


class _Stop(BaseException):
    """No `except Exception` of transformers' catches it."""


def only_open(name: str, outline: Outline) -> Opened | None:
    """For a rank that wants no dense weight, to all of which transformers would go on to give memory."""
    found: list[Opened] = []

    def stop(opened: Opened) -> None:
        found.append(opened)
        raise _Stop

    with suppress(_Stop):
        through_transformers(name, outline, torch.device("cpu"), stop)
    return found.pop() if found else None


def dense_tensors(source: CheckpointSource, choices: dict[str, Choice], dtype: torch.dtype) -> dict[str, Any]:
    """By their stored names, for transformers to read. Those with a choice pass through `dtype`."""
    found, lock = dict[str, Any](), threading.Lock()
    for key, stored, (name, *_), pattern in source.dense:
        choice = None if pattern else choices.get(name)
        changes = len(stored.shape) == 2 if choice else choice is False and layout_of(stored.blank())
        found[key] = _Repacked(name, stored, choice, dtype, lock) if changes else stored
    return found


class _Repacked(NamedTuple):
    """A stored weight that is packed or expanded as transformers reads it."""

    name: str
    stored: Lazy
    choice: Choice
    dtype: torch.dtype
    lock: threading.Lock

    def __getitem__(self, everything: Any) -> Tensor:  # type: ignore[override]
        # transformers reads on several threads, and only one matrix at a time should be in memory twice.
        with self.lock:
            try:
                # An embedding may be as large as all the rest. Whole blocks of FP8 must lie in one band.
                bands = self.stored.bands(_BAND_ROWS) if isinstance(self.stored, StoredTensor) else [self.stored[...]]
                parts = [repacked(band.to(self.dtype), self.choice) for band in bands]
                return parts[0] if len(parts) == 1 else torch.cat(parts)
            except ValueError as error:
                raise cannot_pack(self.name, error) from None
