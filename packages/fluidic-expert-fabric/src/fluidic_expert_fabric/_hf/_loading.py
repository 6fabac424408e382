"""Loading a model so that each rank reads only its own experts."""

import os
import threading
from collections.abc import Collection
from contextlib import ExitStack
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging

from fluidic_expert_fabric._checkpoints import (
    CheckpointFiles,
    CheckpointSource,
    Lazy,
    StoredTensor,
    inject_adapter,
    keep_extras,
)
from fluidic_expert_fabric._core import (
    CheckpointError,
    Fabric,
    Options,
    RankLost,
    declining,
    require_names,
    take_seat,
    unknown_version,
)
from fluidic_expert_fabric._experts import (
    CheckedSource,
    Choice,
    ExpertStore,
    Split,
    Wanted,
    cannot_pack,
    dense_choices,
    fill,
    find_experts,
    keep_only,
    layout_of,
    packed_dense,
    repacked,
    replace_parameters,
    stack_names,
)
from fluidic_expert_fabric._hf._config import Outline, checked_name, explained, find_file, gguf_of, outline_of
from fluidic_expert_fabric._hf._keywords import HUB_KEYWORDS
from fluidic_expert_fabric._hf._sharding import connect, install
from fluidic_expert_fabric._hf._stepping import check_native, prepare_steps
from fluidic_expert_fabric._hf._weights import checksums_of, new_head
from fluidic_expert_fabric._model import patched, sharded_layers, watch_of
from fluidic_expert_fabric._recovery import recovery_of
from fng.cuda import cupy_cuda

_BAND_ROWS = 4096


def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    *,
    device: torch.device | str | int | None = None,
    auto_class: Any = AutoModelForCausalLM,
    quantize: Choice = None,
    quantize_dense: Choice = None,
    native: bool = True,
    **keywords: Any,
) -> Any:
    """Load a transformers model with its experts split over the ranks. Collective.

    Args:
        name_or_folder: a hub name, a folder, or a GGUF file.
        device: by default this rank's GPU if there is one, and otherwise the CPU.
        auto_class: the transformers class to load with.
        quantize: packs the experts as "int8", "int4", "mxfp4" or "fp8". False expands all packed weights. By default
            each weight stays as the files have it.
        quantize_dense: the same for the matrices of linear layers and embeddings.
        native: whether the native step may run the dense part. With False, transformers' own code always does.
        keywords: `Fabric`'s replicas, transport, host, peer_timeout, step_timeout, max_tokens, heap_bytes and
            rendezvous. All others, such as dtype, go to transformers, or are refused by name.
    """
    options = cast(Options, {name: keywords.pop(name) for name in Options.__annotations__ if name in keywords})
    seat = take_seat(options.get("rendezvous"), options.get("step_timeout"))
    loader = _Loader(options | {"rendezvous": seat})
    try:
        with declining(seat), explained(name_or_folder), loader.cleanup:
            name = loader.name = checked_name(name_or_folder)
            check_native(native)
            loader.wanted = Wanted.of(quantize, quantize_dense)
            device_map = {"": _device(device, keywords.pop("device_map", None), seat.rank)}
            wants_report = keywords.pop("output_loading_info", False)
            outline = loader.outline = outline_of(name, auto_class, keywords)
            # transformers must not see a GGUF file, which it would read in its own way.
            source, more = (None, {"state_dict": dict[str, Tensor]()}) if outline.gguf else (name, {})
            model, report = loader.subclass(type(outline.model)).from_pretrained(
                source, device_map=device_map, output_loading_info=True, **outline.keywords, **more
            )
            if outline.gguf:
                model.name_or_path = model.config.name_or_path = name
        if loader.fabric is None:
            raise CheckpointError(f"{name} cannot be read in parts. Load it with transformers and call fef.shard.")
        _check_complete(model, name, report["missing_keys"], outline.config.architectures)
        drawn = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
        # Those that a conversion has made from several stored tensors.
        replace_parameters(
            model, packed_dense(model, (each for each in loader.choices.items() if each[0] not in drawn))
        )
        install(model, find_experts(model), loader.fabric, options)
        loader.finish(model, drawn)
        if loader.adapter is not None:
            inject_adapter(model, *loader.adapter)
        prepare_steps(model, native)
    except BaseException as error:
        if loader.fabric is not None:
            loader.fabric.give_up(error)
        raise
    return (model, report) if wants_report else model


def load_tokenizer(name_or_folder: str | os.PathLike[str], **keywords: Any) -> Any:
    """The tokenizer of what `from_pretrained` loads under this name. That of a GGUF file has its chat template."""
    with explained(name_or_folder):
        gguf = gguf_of(name := checked_name(name_or_folder), keywords)
        if gguf is None:
            return AutoTokenizer.from_pretrained(name, **keywords)
        for_the_file = *HUB_KEYWORDS, "gguf_file", "trust_remote_code"
        return gguf.tokenizer(**{key: value for key, value in keywords.items() if key not in for_the_file})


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


class _Loader:
    """Steps in where transformers has built the empty model and is about to fill it. It has no hook there.

    Attributes:
        adapter: the folder and the name of one that lies beside the model.
        choices: the dense weights that are to be packed or expanded.
    """

    name: str
    outline: Outline
    wanted: Wanted
    choices: dict[str, Choice]

    def __init__(self, options: Options) -> None:
        self.options, self.cleanup = options, ExitStack()
        self.fabric: Fabric | None = None
        self.adapter: tuple[str, str] | None = None

    def finish(self, model: Any, drawn: Collection[str]) -> None:
        """If any rank could not load, all of them raise here. From then on the checkpoint stands in for a lost one."""
        assert self.fabric is not None
        fabric = self.fabric
        recovery_of(fabric).fall_back_on(self._source)
        stores = [layer.store for layer in sharded_layers(model)]
        if not all(self._source.matches(stores[0], expert) for expert in fabric.group.held[:1]):
            raise unknown_version(model, "_is_hf_initialized for a parameter")
        skipped = {*drawn, *stack_names(stores)}
        checksums = checksums_of(model, skipped) if fabric.world_size > 1 else {}
        try:
            with fabric.exchange.together("from_pretrained") as gather:
                _check_alike(gather(checksums))
                self._source.compare(gather)
                watch_of(model).check_together()
        except RankLost:
            with fabric.call(serving=False):  # which names the experts
                fabric.exchange.grid.native.end_job("Start the job again.")

    def subclass(self, base: Any) -> Any:
        require_names(base, "_load_pretrained_model", "load_adapter")

        def load(model: Any, state_dict: Any, files: list[str], config: Any, *rest: Any, **more: Any) -> Any:
            model.__class__ = base
            # Later calls through the subclass are not expected, and it must not keep the fabric alive.
            del derived._load_pretrained_model
            return self._load(model, files, config)

        names = {"__module__": base.__module__, "__qualname__": base.__qualname__}
        derived: Any = type(base.__name__, (base,), names | {"_load_pretrained_model": staticmethod(load)})
        return derived

    def _load(self, model: Any, paths: list[str], config: Any) -> Any:
        require_names(config, "device_map", "weight_mapping", "ignore_mismatched_sizes", "download_kwargs")
        stores, device, outline, wanted = find_experts(model), config.device_map[""], self.outline, self.wanted
        if outline.gguf:
            files = CheckpointFiles(outline.gguf.paths, outline.gguf.tensors(model.config))
        else:
            files = CheckpointFiles.of_safetensors(paths, outline.scheme)
        # Connecting first lets heartbeats cover the long read.
        fabric = self.fabric = connect(model, stores, self.options, {"a sample": files.checksum}, device, wanted)
        stacks, transforms, parameters = stack_names(stores), config.weight_mapping or (), model.state_dict()
        # On the empty twin, so that the source keeps no weight alive.
        source = CheckpointSource(files, outline.model, parameters, transforms, stacks, fabric.num_experts)
        self._source = CheckedSource(source)
        keep_only(stores, fabric.group.held)
        self.choices = dense_choices(model, wanted.dense, stores[0].dtype, stacks)
        dense = self._dense(source, stores[0].dtype if wanted.dense else torch.float32)
        report, offloaded = model._load_pretrained_model(model, dense, paths, config)
        if report.mismatched_keys and not config.ignore_mismatched_sizes:
            key, found, needed = min(report.mismatched_keys)
            raise CheckpointError(
                f"Tensors in {self.name} do not have the config's shape: {key} is "
                f"{list(found)}, not {list(needed)}. Use the config that was saved with these weights."
            )
        for store in logging.tqdm(stores, desc="Loading experts"):
            self._load_experts(store, source, device)
        report.missing_keys -= stacks
        require_names(model, "_weight_conversions")  # by which a save gives the tensors their stored names
        keep_extras(model, {key: stored for key, stored in source.unused.items() if self._is_carried(key, model)})

        def postpone(name: str, adapter_name: str, adapter_kwargs: dict[str, Any], **rest: Any) -> Any:
            where = config.download_kwargs | adapter_kwargs
            paths = [find_file(name, f"adapter_{file}", where) for file in ("config.json", "model.safetensors")]
            self.adapter = os.path.dirname(paths[0] or name), adapter_name
            return report

        self.cleanup.enter_context(patched(model, "load_adapter", postpone))
        return report, offloaded

    def _dense(self, source: CheckpointSource, dtype: torch.dtype) -> dict[str, Any]:
        """By their stored names, for transformers to read. Those with a choice pass through `dtype`."""
        found, lock = dict[str, Any](), threading.Lock()
        for key, stored, (name, *_), pattern in source.dense:
            choice = None if pattern else self.choices.get(name)
            changes = len(stored.shape) == 2 if choice else choice is False and layout_of(stored.blank())
            found[key] = _Repacked(name, stored, choice, dtype, lock) if changes else stored
        return found

    def _load_experts(self, store: ExpertStore, source: CheckpointSource, device: torch.device) -> None:
        blanks = (store.repacked(index, source.blank(store, index)[None], self.wanted.experts) for index in (0, 1))
        replace_parameters(
            store.module,
            {old: Split().empty_like(new, store.banks) for old, new in zip(store.stacks, blanks, strict=False)},
        )
        store.allocate(device)
        fill(store, self._source)
        for stack in store.stacks:
            stack._is_hf_initialized = True  # or transformers would draw random values for it

    def _is_carried(self, key: str, model: Any) -> bool:
        """Whether a save keeps this unused tensor. It leaves out the parts that the caller chose not to load."""
        architectures = self.outline.config.architectures or [type(model).__name__]
        depth = getattr(model.config.get_text_config(), "num_hidden_layers", None)
        if self.outline.gguf or self.outline.stored_depth not in (None, depth) or not model.can_generate():
            return False
        return type(model).__name__ in architectures or "mtp" in key.split(".")


def _check_complete(model: Any, name: str, missing: Collection[str], architectures: Collection[str] | None) -> None:
    """transformers only warns, and fills in random numbers. That is right for nothing but a new head."""
    if lacking := set(missing) - new_head(model, architectures):
        raise CheckpointError(
            f"The checkpoint {name} lacks {min(lacking)} ({len(lacking)} tensors in all). Download or copy it again."
        )


def _check_alike(checksums: list[dict[str, int]]) -> None:
    for rank, theirs in enumerate(checksums):
        if differing := theirs.items() ^ checksums[0].items():
            raise CheckpointError(
                f"Ranks 0 and {rank} have read different values for {min(differing)[0]}. "
                "Give all ranks the same checkpoint."
            )


def _device(device: torch.device | str | int | None, device_map: Any, rank: int) -> torch.device:
    if isinstance(device_map, dict) and device_map.keys() == {""}:
        device_map = device_map[""]
    if device_map not in (None, "auto"):
        named = _named_device("device_map", device_map)
        if device is not None and _named_device("device", device) != named:
            raise ValueError(f"device is {device!r}, but device_map is {device_map!r}. Pass only one of them.")
        device = named
    chosen = _named_device("device", ("cuda" if torch.cuda.is_available() else "cpu") if device is None else device)
    if chosen.type == "cpu":
        return chosen
    if chosen.type != "cuda" or not torch.cuda.is_available():
        raise ValueError(f'Cannot run on {chosen} here. Pass device="cpu", or use a machine with a CUDA GPU.')
    cupy_cuda()  # so that a missing CuPy is said before the long load
    if chosen.index is None:
        chosen = torch.device("cuda", int(os.environ.get("LOCAL_RANK", rank)) % torch.cuda.device_count())
        torch.cuda.set_device(chosen)  # so that "cuda", new streams and graphs mean this one
    return chosen


def _named_device(keyword: str, value: Any) -> torch.device:
    try:
        return torch.device(value)
    except (RuntimeError, TypeError):
        raise ValueError(
            f'{keyword}={value!r} is not a device. A rank runs on one, such as "cpu" or "cuda:0".'
        ) from None
