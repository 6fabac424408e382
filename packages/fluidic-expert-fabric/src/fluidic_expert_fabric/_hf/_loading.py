"""`from_pretrained`: a model of which each rank reads only its own part."""

import os
from typing import Any, Literal, cast

from transformers import AutoModelForCausalLM, AutoTokenizer

import fng
from fluidic_expert_fabric._core import Options, declining, patience, take_seat
from fluidic_expert_fabric._experts import Choice, Wanted
from fluidic_expert_fabric._hf._config import checked_name, explained, gguf_of
from fluidic_expert_fabric._hf._devices import Device, device_of, expert_device_of
from fluidic_expert_fabric._hf._keywords import HUB_KEYWORDS, check_keywords
from fluidic_expert_fabric._hf._loaders import DenseLoader, ExpertsLoader, Order
from fluidic_expert_fabric._hf._own_workers import with_own_workers
from fluidic_expert_fabric._hf._room import checked_memory
from fluidic_expert_fabric._hf._stepping import check_native
from fluidic_expert_fabric._hf._terms import SHARES, Wishes


def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    *,
    device: Device = None,
    auto_class: Any = AutoModelForCausalLM,
    quantize: Choice = None,
    quantize_dense: Choice = None,
    native: bool = True,
    dense: bool = True,
    expert_memory: int | str | None = None,
    expert_device: Device = None,
    shares: Literal["even", "speed"] = "even",
    cache_tokens: int = 0,
    ranks: int | Literal["auto"] | None = None,
    rejoin: bool = False,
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
        dense: with False, this rank holds only experts. It can serve, cannot be called, and needs no checkpoint.
        expert_memory: the most that this rank gives to experts: bytes, a text such as "48GB", or "auto" for what is
            free.
        expert_device: "cpu" keeps the experts in host memory while the other weights are on a GPU.
        shares: with "speed", each rank's speed is measured, and a faster one gets more experts.
        cache_tokens: with expert_memory="auto", leave room for a KV cache of this many tokens.
        ranks: with no launcher, start this many less one as workers that only serve. "auto" is one for each NUMA node.
        rejoin: let a lost rank come back, while the job is in a service.
        keywords: `Fabric`'s replicas, transport, host, peer_timeout, step_timeout, max_tokens, heap_bytes and
            rendezvous. All others, such as dtype, go to transformers, or are refused by name.
    """
    if ranks is not None:
        ours = {"device": device, "auto_class": auto_class, "quantize": quantize, "quantize_dense": quantize_dense}
        ours |= {"native": native, "dense": dense, "expert_memory": expert_memory, "expert_device": expert_device}
        ours |= {"shares": shares, "cache_tokens": cache_tokens, "rejoin": rejoin}
        return with_own_workers(from_pretrained, name_or_folder, ranks, ours | keywords)
    options = cast(Options, {name: keywords.pop(name) for name in Options.__annotations__ if name in keywords})
    seat = take_seat(options.get("rendezvous"), options.get("step_timeout"), rejoin is True)
    if rejoin is True and seat.world_size > 1:
        seat = fng.arrive(seat, patience(options.get("step_timeout")), options.get("host"))
    with declining(seat):
        check_keywords(keywords)
        _check_roles(dense, rejoin, shares, options)
        device = device_of(device, keywords.pop("device_map", None), seat.rank)
        wishes = Wishes(dense, checked_memory(expert_memory), shares, device, expert_device_of(expert_device, device))
        wants_report, wanted = keywords.pop("output_loading_info", False), Wanted.of(quantize, quantize_dense)
        tokens = fng.check_count("cache_tokens", cache_tokens, 0)
        order = Order(name_or_folder, auto_class, wanted, check_native(native), wishes, tokens, options, keywords)
    model, report = (DenseLoader if dense else ExpertsLoader)(seat, order).load()
    return (model, report) if wants_report else model


def load_tokenizer(name_or_folder: str | os.PathLike[str], **keywords: Any) -> Any:
    """The tokenizer of what `from_pretrained` loads under this name. That of a GGUF file has its chat template."""
    with explained(name_or_folder):
        gguf = gguf_of(name := checked_name(name_or_folder), keywords)
        if gguf is None:
            return AutoTokenizer.from_pretrained(name, **keywords)
        for_the_file = *HUB_KEYWORDS, "gguf_file", "trust_remote_code"
        return gguf.tokenizer(**{key: value for key, value in keywords.items() if key not in for_the_file})


def _check_roles(dense: object, rejoin: object, shares: object, options: Options) -> None:
    for name, value in ("dense", dense), ("rejoin", rejoin):
        if not isinstance(value, bool):
            raise TypeError(f"{name} is {value!r}. Pass True or False.")
    if shares not in SHARES:
        raise ValueError(f'shares is {shares!r}. Pass "even" or "speed".')
    if options.get("max_tokens") is not None and (rejoin or not dense):
        keyword = "rejoin=True" if rejoin else "dense=False"
        raise ValueError(f"With max_tokens all calls move in step, and {keyword} is for serving. Leave one out.")
