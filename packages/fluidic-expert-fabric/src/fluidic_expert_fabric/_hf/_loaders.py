"""One rank's steps from its keywords to its part of a model: with the dense weights, or with only experts."""

import os
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.utils import logging

import fng
from fluidic_expert_fabric._checkpoints import inject_adapter, keep_extras
from fluidic_expert_fabric._core import (
    CheckpointError,
    Fabric,
    Offer,
    Options,
    RankLost,
    declining,
    logger,
    patience,
    require_names,
    return_freed_memory,
    unknown_version,
)
from fluidic_expert_fabric._experts import (
    CheckedSource,
    Choice,
    ExpertSource,
    ExpertStore,
    Split,
    Wanted,
    dense_choices,
    fill,
    find_experts,
    keep_only,
    packed_dense,
    readers_for,
    replace_parameters,
    stack_names,
)
from fluidic_expert_fabric._hf._config import Outline, checked_name, explained, find_file, outline_of
from fluidic_expert_fabric._hf._description import describe, empty_model, shape_as_described
from fluidic_expert_fabric._hf._reading import Opened, dense_tensors, only_open, through_transformers
from fluidic_expert_fabric._hf._room import size_text
from fluidic_expert_fabric._hf._sharding import connect, install
from fluidic_expert_fabric._hf._sizes import ModelSizes, model_sizes
from fluidic_expert_fabric._hf._stepping import prepare_steps
from fluidic_expert_fabric._hf._terms import Terms, Wishes, agree
from fluidic_expert_fabric._hf._weights import checksums_of, new_head
from fluidic_expert_fabric._model import patched, sharded_layers, watch_of
from fluidic_expert_fabric._recovery import recovery_of


@dataclass(frozen=True)
class Order:
    """The arguments of `from_pretrained`. `keywords` are those for transformers."""

    name: str | os.PathLike[str]
    auto_class: Any
    wanted: Wanted
    native: bool
    wishes: Wishes
    cache_tokens: int
    options: Options
    keywords: dict[str, Any]

    @property
    def dtype(self) -> str:
        given = self.keywords.get("dtype") or self.keywords.get("torch_dtype") or "auto"
        return str(given.get("", "auto") if isinstance(given, dict) else given).removeprefix("torch.")


class _Loader:
    _terms: Terms
    _description: Any
    _source: CheckedSource

    def __init__(self, seat: fng.Rendezvous, order: Order) -> None:
        self._seat, self._order = seat, order
        self._briefing = seat.briefing if isinstance(seat, fng.Newcomer) else None
        self._fabric: Fabric | None = None
        self._adapter: tuple[str, str] | None = None  # the folder and the name of one that lies beside the model

    def load(self) -> tuple[Any, Any]:
        """The model, and transformers' report."""
        try:
            with explained(self._order.name):
                loaded = self._load()
            return_freed_memory()  # up to a gigabyte
            return loaded
        except BaseException as error:
            if self._fabric is not None:
                self._fabric.give_up(error)
            raise

    def _load(self) -> tuple[Any, Any]:
        raise NotImplementedError

    def _busy(self) -> AbstractContextManager[None]:
        return self._seat.busy() if self._seat.world_size > 1 else nullcontext()

    def _sizes(self) -> ModelSizes:
        order = self._order
        keywords = {key: value for key, value in order.keywords.items() if key not in ("dtype", "torch_dtype")}
        choices = {"quantize": order.wanted.experts, "quantize_dense": order.wanted.dense}
        return model_sizes(
            os.fspath(order.name),
            order.dtype,
            auto_class=order.auto_class,
            context=order.cache_tokens,
            **choices,
            **keywords,
        )

    def _share_description(self, ours: Any) -> None:
        """With the ranks that have only experts, once the others have fetched their files."""
        seat, options = self._seat, self._order.options
        self._description = ours or (self._briefing and self._briefing["description"])
        if self._terms.workers and not self._briefing:
            first = min(set(range(seat.world_size)) - set(self._terms.workers))
            with seat.meeting(patience(options.get("step_timeout")), options.get("host")) as meeting:
                theirs = meeting.gather("model", ours if seat.rank == first else {})[first]
            self._description = ours or theirs

    def _connect(self, model: Any, stores: list[ExpertStore], sample: int, has_files: bool) -> Fabric:
        """Before the long read, so that heartbeats cover that."""
        order, terms = self._order, self._terms
        options = order.options | {"rendezvous": self._seat}
        offer, device = Offer(terms.limit, has_files, order.wishes.dense), order.wishes.expert_device
        self._fabric = connect(
            model, stores, options, {"a sample": sample}, device, order.wanted, terms.placement, offer
        )
        held, most = len(self._fabric.group.held) * self._description["bank_bytes"], order.wishes.memory
        # The shares were worked out from the config, which may not say how every tensor is stored.
        if isinstance(most, int) and held > most:
            raise fng.SetupError(
                f"Rank {self._seat.rank}'s experts take {size_text(held)} as the files have them, which is more than "
                "its expert_memory. Start again, now that the files are here."
            )
        keep_only(stores, self._fabric.group.held)
        return self._fabric

    def _fill(self, store: ExpertStore) -> None:
        expert = 3 * store.hidden * store.width * store.dtype.itemsize
        fill(store, self._source, readers_for(store.banks * self._description["bank_bytes"], expert))

    def _check_against_the_job(self, source: ExpertSource) -> None:
        self._source = CheckedSource(source, self._briefing["experts"] if self._briefing else ())

    def _finish(self, model: Any, checksums: dict[str, int] | None, fetch: Callable[[], None] | None = None) -> None:
        """If any rank could not load, all of them raise here. From then on the checkpoint stands in for a lost one."""
        assert self._fabric is not None
        fabric, recovery = self._fabric, recovery_of(self._fabric)
        assert recovery.peers is not None
        if fabric.steward.offer.has_files:
            recovery.peers.files = self._source
        if self._briefing:
            assert isinstance(self._seat, fng.Newcomer)
            _check_alike({self._seat.sponsor: self._briefing["dense"], fabric.rank: checksums})
            if fetch:
                fetch()
        elif fabric.world_size > 1 and (self._terms.workers or self._terms.placement):
            # Unlike a call in step, this waits for any time. Unequal ranks may finish an hour apart.
            fabric.exchange.serve()
            fabric.exchange.serve(fetch)
        recovery.fall_back_on(self._source)
        store = next(sharded_layers(model)).store
        if not all(self._source.matches(store, expert) for expert in fabric.group.held[:1]):
            raise unknown_version(model, "_is_hf_initialized for a parameter")
        checksums = self._briefing["dense"] if self._briefing else self._compare(model, checksums)
        if isinstance(fabric.generation, fng.Generations):
            recovery.take_back_ranks({"description": self._description, "dense": checksums})

    def _compare(self, model: Any, checksums: dict[str, int] | None) -> dict[str, int]:
        assert self._fabric is not None
        fabric = self._fabric
        try:
            with fabric.exchange.together("from_pretrained") as gather:
                agreed = _check_alike(dict(enumerate(gather(checksums))))
                _check_adapters(gather(self._adapter is not None))
                self._source.compare(gather)
                watch_of(model).check_together()
        except RankLost:
            with fabric.call(serving=False):  # which names the experts
                fabric.exchange.grid.native.end_job("Start the job again.")
        return agreed


class DenseLoader(_Loader):
    _checked_name: str
    _outline: Outline
    _choices: dict[str, Choice]

    def _load(self) -> tuple[Any, Any]:
        seat, order = self._seat, self._order
        with declining(seat):
            with explained(order.name), self._busy():
                self._checked_name = name = checked_name(order.name)
                # A GGUF file is fetched whole for its outline, so a refusal for lack of memory comes first.
                is_late = "gguf_file" in order.keywords
                outline = None if is_late else outline_of(name, order.auto_class, order.keywords)
            self._terms = agree(seat, order.wishes, order.options, self._sizes)
        with declining(seat), explained(order.name), ExitStack() as self._cleanup, ExitStack() as self._fetching:
            self._fetching.enter_context(self._busy())
            self._outline = outline = outline or outline_of(name, order.auto_class, order.keywords)
            model, report = through_transformers(name, outline, order.wishes.device, self._read)
        if (fabric := self._fabric) is None:
            raise CheckpointError(f"{name} cannot be read in parts. Load it with transformers and call fef.shard.")
        _check_complete(model, name, report["missing_keys"], outline.config.architectures)
        drawn = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
        # Those that a conversion has made from several stored tensors.
        replace_parameters(model, packed_dense(model, (each for each in self._choices.items() if each[0] not in drawn)))
        stores = find_experts(model)
        for tensor in (tensor for store in stores for tensor in store.others().values()):
            tensor.data = tensor.data.to(order.wishes.expert_device)
        install(model, stores, fabric, order.options)
        self._finish(model, checksums_of(model, {*drawn, *stack_names(stores)}) if fabric.world_size > 1 else {})
        if self._adapter is not None:
            inject_adapter(model, *self._adapter)
        prepare_steps(model, order.native)
        return model, report

    def _read(self, opened: Opened) -> Any:
        model, paths, config, source, sample = opened
        self._fetching.close()
        stores, wanted = find_experts(model), self._order.wanted
        blanks = [self._blanks(store, opened) for store in stores]
        self._share_description(describe(model, stores, blanks, sample))
        self._connect(model, stores, sample, has_files=True)
        self._check_against_the_job(source)
        self._choices = dense_choices(model, wanted.dense, stores[0].dtype, stacks := stack_names(stores))
        dense = dense_tensors(source, self._choices, stores[0].dtype if wanted.dense else torch.float32)
        report, offloaded = model._load_pretrained_model(model, dense, paths, config)
        if report.mismatched_keys and not config.ignore_mismatched_sizes:
            key, found, needed = min(report.mismatched_keys)
            raise CheckpointError(
                f"Tensors in {self._checked_name} do not have the config's shape: {key} is "
                f"{list(found)}, not {list(needed)}. Use the config that was saved with these weights."
            )
        for store, forms in zip(logging.tqdm(stores, desc="Loading experts"), blanks, strict=True):
            changes = {
                old: Split().empty_like(new, store.banks) for old, new in zip(store.stacks[:2], forms, strict=False)
            }
            replace_parameters(store.module, changes)
            store.allocate(self._order.wishes.expert_device)
            self._fill(store)
            for stack in store.stacks:
                stack._is_hf_initialized = True  # or transformers would draw random values for it
        report.missing_keys -= stacks
        require_names(model, "_weight_conversions")  # by which a save gives the tensors their stored names
        keep_extras(model, {key: stored for key, stored in source.unused.items() if self._is_carried(key, model)})

        def postpone(name: str, adapter_name: str, adapter_kwargs: dict[str, Any], **rest: Any) -> Any:
            where = config.download_kwargs | adapter_kwargs
            paths = [find_file(name, f"adapter_{file}", where) for file in ("config.json", "model.safetensors")]
            self._adapter = os.path.dirname(paths[0] or name), adapter_name
            return report

        self._cleanup.enter_context(patched(model, "load_adapter", postpone))
        return report, offloaded

    def _blanks(self, store: ExpertStore, opened: Opened) -> list[Tensor]:
        """Its stacks as they will be held, with one bank."""
        wanted = self._order.wanted.experts
        matrices = [store.repacked(index, opened.source.blank(store, index)[None], wanted) for index in (0, 1)]
        return [*matrices, *(bias.detach()[:1] for bias in store.stacks[2:])]

    def _is_carried(self, key: str, model: Any) -> bool:
        """Whether a save keeps this unused tensor. It leaves out the parts that the caller chose not to load."""
        architectures = self._outline.config.architectures or [type(model).__name__]
        depth = getattr(model.config.get_text_config(), "num_hidden_layers", None)
        if self._outline.gguf or self._outline.stored_depth not in (None, depth) or not model.can_generate():
            return False
        return type(model).__name__ in architectures or "mtp" in key.split(".")


class ExpertsLoader(_Loader):
    """Its model's other weights stay on the meta device."""

    def _load(self) -> tuple[Any, Any]:
        seat, order = self._seat, self._order
        self._terms = agree(seat, order.wishes, order.options, self._sizes)
        self._share_description(None)
        with declining(seat):
            if order.dtype not in ("auto", theirs := self._description["dtype"]):
                raise fng.SetupError(
                    f"The ranks differ in dtype: rank {seat.rank} has {order.dtype}, and the one with the dense "
                    f"weights has {theirs}. Use the same value on every rank."
                )
            opened = self._own_files()
            model = opened.model if opened else empty_model(self._description) or self._from_its_own_code()
            if [store.name for store in find_experts(model)] != list(self._description["modules"]):
                raise CheckpointError(
                    f"Rank {seat.rank}'s {order.name} is another model. Give all ranks the same checkpoint."
                )
            shape_as_described(stores := find_experts(model.eval()), self._description, order.wishes.expert_device)
            fabric = self._connect(
                model, stores, opened.sample if opened else self._description["sample"], bool(opened)
            )
        for store in stores:
            store.allocate(order.wishes.expert_device)
        install(model, stores, fabric, order.options)
        peers = recovery_of(fabric).peers
        assert peers is not None
        self._check_against_the_job(opened.source if opened else peers)
        for store in logging.tqdm(stores, desc="Loading experts") if opened else ():
            self._fill(store)

        def fetch() -> None:
            for store in logging.tqdm(stores, desc="Fetching experts", disable=True if opened else None):
                peers.read_others(store)
                if not opened:
                    fill(store, self._source, readers=1)

        self._finish(model, None, fetch)
        return model, {"missing_keys": set(), "unexpected_keys": set(), "mismatched_keys": set(), "error_msgs": []}

    def _own_files(self) -> Opened | None:
        """It downloads nothing, since it would get all experts and need only some."""
        order = self._order
        try:
            with explained(order.name):
                name = checked_name(order.name)
                return only_open(name, outline_of(name, order.auto_class, order.keywords | {"local_files_only": True}))
        except CheckpointError as error:
            if os.path.exists(os.path.expanduser(order.name)):
                logger.warning("Rank %d gets its experts from the other ranks. %s", self._seat.rank, error)
            return None

    def _from_its_own_code(self) -> Any:
        order = self._order
        try:
            return outline_of(checked_name(order.name), order.auto_class, order.keywords).model
        except (CheckpointError, OSError) as error:
            raise CheckpointError(
                f"Rank {self._seat.rank} needs the config and the Python files of {order.name}, since its transformers "
                f"has no such model. Copy those, or install the other ranks' version. {error}"
            ) from error


def _check_complete(model: Any, name: str, missing: Collection[str], architectures: Collection[str] | None) -> None:
    """transformers only warns, and fills in random numbers. That is right for nothing but a new head."""
    if lacking := set(missing) - new_head(model, architectures):
        raise CheckpointError(
            f"The checkpoint {name} lacks {min(lacking)} ({len(lacking)} tensors in all). Download or copy it again."
        )


def _check_adapters(found: list[bool]) -> None:
    """Whether each rank has found one beside the model. A worker does not look."""
    if any(found) and not all(found):
        raise CheckpointError(
            f"Rank {found.index(True)} has an adapter among the model's files, and rank {found.index(False)} has "
            "loaded none. An adapter needs the whole model on every rank. Give each rank all of those files, and in "
            "Python leave out dense=False and ranks=. Or merge the adapter into the model."
        )


def _check_alike(checksums: dict[int, Any]) -> dict[str, int]:
    """Those of the dense weights, by rank, and None for a rank that has none."""
    (first, ours), *others = ((rank, each) for rank, each in checksums.items() if each is not None)
    for rank, theirs in others:
        if differing := theirs.items() ^ ours.items():
            raise CheckpointError(
                f"Ranks {first} and {rank} have read different values for {min(differing)[0]}. "
                "Give all ranks the same checkpoint."
            )
    return dict(ours)
