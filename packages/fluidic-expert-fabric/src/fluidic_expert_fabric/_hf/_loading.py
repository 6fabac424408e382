"""Loading a model so that each rank reads only its own experts."""

import os
from collections.abc import Collection
from typing import Any, cast

import torch
from transformers import AutoModelForCausalLM
from transformers.utils import logging

from fluidic_expert_fabric._checkpoints import CheckpointFiles, CheckpointSource
from fluidic_expert_fabric._core import CheckpointError, Fabric, Options, RankLost, declining, take_seat
from fluidic_expert_fabric._experts import CheckedSource, ExpertStore, fill, find_experts, keep_only, stack_names
from fluidic_expert_fabric._hf._config import checked_name, empty_model, explained
from fluidic_expert_fabric._hf._sharding import connect, install
from fluidic_expert_fabric._recovery import recovery_of
from fng.cuda import cupy_cuda


def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    *,
    device: torch.device | str | int | None = None,
    auto_class: Any = AutoModelForCausalLM,
    **keywords: Any,
) -> Any:
    """Load a transformers model with its experts split over the ranks. Collective.

    Args:
        device: by default this rank's GPU if there is one, and otherwise the CPU.
        auto_class: the transformers class to load with.
        keywords: `Fabric`'s replicas, transport, host, peer_timeout, step_timeout, max_tokens, heap_bytes and
            rendezvous. All others, such as dtype, go to transformers.
    """
    options = cast(Options, {name: keywords.pop(name) for name in Options.__annotations__ if name in keywords})
    seat = take_seat(options.get("rendezvous"), options.get("step_timeout"))
    loader = _Loader(options | {"rendezvous": seat})
    try:
        with declining(seat), explained(name_or_folder):
            name = checked_name(name_or_folder)
            device_map = {"": _device(device, keywords.pop("device_map", None), seat.rank)}
            wants_report = keywords.pop("output_loading_info", False)
            loader.empty, loader.fp8_block, keywords = empty_model(name, auto_class, keywords)
            model_class = loader.subclass(type(loader.empty))
            model, report = model_class.from_pretrained(
                name, device_map=device_map, output_loading_info=True, **keywords
            )
        if loader.fabric is None:
            raise CheckpointError(f"{name} cannot be read in parts. Load it with transformers and call fef.shard.")
        _check_complete(model, report["missing_keys"])
        install(model, find_experts(model), loader.fabric, options)
        loader.finish()
    except BaseException as error:
        if loader.fabric is not None:
            loader.fabric.give_up(error)
        raise
    return (model, report) if wants_report else model


class _Loader:
    """Steps in where transformers has built the empty model and is about to fill it. It has no hook there."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.fabric: Fabric | None = None
        self.fp8_block: tuple[int, int] | None = None
        self.empty: Any = None

    def finish(self) -> None:
        """If any rank could not load, all of them raise here. From then on the checkpoint stands in for a lost one."""
        assert self.fabric is not None
        fabric = self.fabric
        recovery_of(fabric).fall_back_on(self._source)
        try:
            with fabric.exchange.together("from_pretrained"):
                pass
        except RankLost:
            with fabric.call(serving=False):  # which names the experts
                fabric.exchange.grid.native.end_job("Start the job again.")

    def subclass(self, base: Any) -> Any:
        def load(model: Any, state_dict: Any, files: list[str], config: Any, *rest: Any, **more: Any) -> Any:
            model.__class__ = base
            # Later calls through the subclass are not expected, and it must not keep the fabric alive.
            del derived._load_pretrained_model
            return self._load(model, files, config)

        names = {"__module__": base.__module__, "__qualname__": base.__qualname__}
        derived: Any = type(base.__name__, (base,), names | {"_load_pretrained_model": staticmethod(load)})
        return derived

    def _load(self, model: Any, paths: list[str], config: Any) -> Any:
        stores, files, device = find_experts(model), CheckpointFiles(paths), config.device_map[""]
        # Connecting first lets heartbeats cover the long read.
        fabric = self.fabric = connect(model, stores, self.options, files.checksum, device)
        stacks, transforms = stack_names(stores), config.weight_mapping or ()
        # On the empty twin, so that the source keeps no weight alive.
        source = CheckpointSource(
            files, self.fp8_block, self.empty, model.state_dict(), transforms, stacks, fabric.num_experts
        )
        self._source = CheckedSource(source)
        keep_only(stores, fabric.group.held)
        dense = {entry.key: entry.stored for entry in source.dense}
        report, offloaded = model._load_pretrained_model(model, dense, paths, config)
        for store in logging.tqdm(stores, desc="Loading experts"):
            self._load_experts(store, device)
        report.missing_keys -= stacks
        return report, offloaded

    def _load_experts(self, store: ExpertStore, device: torch.device) -> None:
        store.allocate(device)
        fill(store, self._source)
        for stack in store.stacks:
            stack._is_hf_initialized = True  # or transformers would draw random values for it


def _check_complete(model: Any, missing: Collection[str]) -> None:
    """transformers only warns, and fills in random numbers. That is right for nothing but a new head."""
    new_head = model.base_model is not model and type(model).__name__ not in (model.config.architectures or ())
    if lacking := [key for key in missing if not new_head or key.startswith(f"{model.base_model_prefix}.")]:
        raise CheckpointError(
            f"The checkpoint lacks {min(lacking)} ({len(lacking)} tensors in all). Download or copy it again."
        )


def _device(device: torch.device | str | int | None, device_map: Any, rank: int) -> torch.device:
    if device is None and device_map != "auto":
        device = device_map[""] if isinstance(device_map, dict) and device_map.keys() == {""} else device_map
    try:
        chosen = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if device is None else device)
    except (RuntimeError, TypeError):
        raise ValueError(f'{device!r} is not a device. A rank runs on one, such as device="cpu" or "cuda:0".') from None
    if chosen.type == "cpu":
        return chosen
    if chosen.type != "cuda" or not torch.cuda.is_available():
        raise ValueError(f'Cannot run on {chosen} here. Pass device="cpu", or use a machine with a CUDA GPU.')
    cupy_cuda()  # so that a missing CuPy is said before the long load
    if chosen.index is None:
        chosen = torch.device("cuda", int(os.environ.get("LOCAL_RANK", rank)) % torch.cuda.device_count())
        torch.cuda.set_device(chosen)  # so that "cuda", new streams and graphs mean this one
    return chosen
