"""A real model beside llama.cpp, on the same quantized files: how far each is from float32."""

import tempfile
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from torch import Tensor

import fluidic_expert_fabric as fef
from fluidic_cli._arguments import hub_options
from fluidic_cli._bench import _llama_cpp
from fluidic_cli._bench._machine import cores
from fluidic_cli._bench._results import Divergence
from fluidic_cli._bench._worker import Worker
from fluidic_cli._loading import load_tokenizer
from fluidic_expert_fabric.tooling import model_sizes

# Each of our own formats is held against the file that is most like it.
_OWN = {"Q8_0": "int8", "Q4_0": "int4"}
FORMATS = (*(recipe.lower() for recipe in _llama_cpp.RECIPES), *_OWN.values())
_TOKENS, _MARGIN, _PEER = 2000, 1.1, "llama.cpp"
# The text is prose from the language reference that comes with Python.
_TOPICS = "objects", "execmodel", "naming", "exceptions", "truth", "comparisons", "types"


def measure_llama_cpp(arguments: Namespace) -> Iterator[Divergence]:
    if not _llama_cpp.can_run("llama.cpp", arguments.source_gguf):
        return
    name, options, wanted = arguments.model, hub_options(arguments), arguments.formats or FORMATS
    tokens = prose(name, **options)[:_TOKENS]
    with tempfile.TemporaryDirectory() as folder, Worker("our model", cores()) as ours, Worker(_PEER, cores()) as peer:
        ours.start(_save_reference, name, options, tokens, reference := f"{folder}/logits.pt")
        ours.result()
        ours.make(_Side, _OurModel, name, options)
        yield Divergence(
            "KL divergence, bf16", rounding := ours.call("divergence", tokens, reference), None, None, True
        )
        for recipe in _llama_cpp.RECIPES:
            own = _OWN.get(recipe)
            if recipe.lower() not in wanted and own not in wanted:
                continue
            path = _llama_cpp.quantized_file(arguments.source_gguf, recipe)
            peer.make(_Side, _llama_cpp.LlamaModel, path, len(tokens))
            theirs = peer.call("divergence", tokens, reference)
            target = _MARGIN * theirs + rounding
            models: list[tuple[str, str, dict[str, Any]]] = [(recipe, path, {})] if recipe.lower() in wanted else []
            if own in wanted:
                models.append((f"{own} against {recipe}", name, options | {"quantize": own, "quantize_dense": own}))
            for label, source, keywords in models:
                ours.make(_Side, _OurModel, source, keywords)
                found = ours.call("divergence", tokens, reference)
                yield Divergence(f"KL divergence, {label}", found, theirs, target, found <= target)


def prose(name: str, **options: Any) -> list[int]:
    """In this model's tokens."""
    text = "\n\n".join(" ".join(each.split()) for topic in _TOPICS for each in topics[topic].split("\n\n"))
    return list(load_tokenizer(name, **options)(text).input_ids)


def check_reference(arguments: Namespace) -> None:
    name, source, options = arguments.model, arguments.source_gguf, hub_options(arguments)
    sizes = model_sizes(name, "float32", **options)
    if sizes.expert_formats or "gguf_file" in options or Path(name).is_file():
        raise ValueError(
            f"The part `llama.cpp` takes plain transformers in float32 as its reference, which cannot load {name}. "
            "Pass the unquantized safetensors model as --model, and its GGUF file as --source-gguf."
        )
    other = model_sizes(source, "float32", quantize=False)
    if (sizes.shape, sizes.layers, sizes.num_experts) != (other.shape, other.layers, other.num_experts):
        raise ValueError(f"{source} does not have the shape of {name}. Pass its own model as --model.")


@torch.no_grad()
def _save_reference(name: str, options: dict[str, Any], tokens: list[int], path: str) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, **options)
    torch.save(model(torch.tensor([tokens]), use_cache=False).logits[0], path)


class _OurModel:
    """With the methods of `LlamaModel`, in bf16 on one rank."""

    def __init__(self, name: str, keywords: dict[str, Any]) -> None:
        self._model = self._cache = None
        self._model = fef.from_pretrained(name, dtype=torch.bfloat16, device="cpu", **keywords)

    def __del__(self) -> None:
        if self._model is not None:
            fef.close(self._model)

    def forget(self) -> None:
        self._cache = None

    @torch.no_grad()
    def feed(self, tokens: list[int], every: bool) -> Tensor:
        assert self._model is not None
        output = self._model(torch.tensor([tokens]), cache=self._cache, logits_to_keep=0 if every else 1)
        self._cache = output.cache
        logits: Tensor = output.logits[0]
        return logits


class _Side:
    """What is measured of either model, in its worker."""

    def __init__(self, kind: Any, *arguments: Any) -> None:
        self._model = kind(*arguments)

    def divergence(self, tokens: list[int], reference: str) -> float:
        self._model.forget()
        expected, found = torch.load(reference, mmap=True), self._model.feed(tokens, True)
        total = 0.0
        for rows in zip(expected.split(64), found.split(64), strict=True):
            p, q = (each.double().log_softmax(-1) for each in rows)
            total += (p.exp() * (p - q)).sum().item()
        return total / len(tokens)
