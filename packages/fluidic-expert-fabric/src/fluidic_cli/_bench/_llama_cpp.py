"""llama.cpp through the C interface of llama-cpp-python: making quantized files, and running one."""

import ctypes
import hashlib
import importlib
import importlib.util
import os
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fluidic_cli._bench._machine import cores
from fluidic_cli._bench._worker import Worker

RECIPES = "Q8_0", "Q4_K_M", "Q4_0", "IQ4_XS", "Q2_K"
INSTALL = "pip install --no-binary llama-cpp-python llama-cpp-python"
_BATCH = 512


def is_installed() -> bool:
    return importlib.util.find_spec("llama_cpp") is not None


def quantized_file(source: str, recipe: str) -> str:
    """It is made once, in a cache folder that belongs to this version of the source."""
    status = os.stat(source)
    key = hashlib.sha256(f"{os.path.realpath(source)} {status.st_size} {status.st_mtime_ns}".encode()).hexdigest()[:16]
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fluidic/bench" / key
    if not (path := folder / f"{recipe}.gguf").exists():
        print(f"making {path}", file=sys.stderr, flush=True)
        folder.mkdir(parents=True, exist_ok=True)
        with Worker("llama.cpp", cores()) as worker:
            worker.start(_quantize, source, str(draft := path.with_suffix(".part")), recipe)
            worker.result()
        draft.replace(path)
    return str(path)


def _quantize(source: str, target: str, recipe: str) -> None:
    llama = importlib.import_module("llama_cpp")
    settings = llama.llama_model_quantize_default_params()
    settings.ftype, settings.nthread = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{recipe}"), cores()
    if llama.llama_model_quantize(os.fsencode(source), os.fsencode(target), ctypes.byref(settings)):
        raise ValueError(
            f"llama.cpp cannot quantize {source} to {recipe}. Pass an unquantized file from its convert_hf_to_gguf.py "
            "as --source-gguf, and check that the disk has room."
        )


class LlamaModel:
    """One sequence, on all cores and with llama.cpp's own defaults."""

    def __init__(self, path: str, context: int) -> None:
        llama = self._llama = importlib.import_module("llama_cpp")
        self._model = self._context = None
        llama.llama_backend_init()
        loading, settings = llama.llama_model_default_params(), llama.llama_context_default_params()
        loading.n_gpu_layers = 0
        settings.n_ctx, settings.n_batch = context, _BATCH
        settings.n_threads = settings.n_threads_batch = cores()
        self._model = llama.llama_model_load_from_file(os.fsencode(path), loading)
        self._context = self._model and llama.llama_init_from_model(self._model, settings)
        if not self._context:
            raise ValueError(f"llama.cpp cannot load {path}. Convert the model again, with the installed version.")
        self._vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(self._model))
        self._batch, self._position = llama.llama_batch_init(_BATCH, 0, 1), 0

    def __del__(self) -> None:
        if self._context:
            self._llama.llama_free(self._context)
        if self._model:
            self._llama.llama_model_free(self._model)

    def forget(self) -> None:
        self._llama.llama_memory_clear(self._llama.llama_get_memory(self._context), True)
        self._position = 0

    def feed(self, tokens: list[int], every: bool) -> Tensor:
        """The logits after every one of these further tokens, or after the last."""
        parts = [self._decode(tokens[start : start + _BATCH], every) for start in range(0, len(tokens), _BATCH)]
        return torch.cat(parts) if every else parts[-1]

    def _decode(self, tokens: list[int], every: bool) -> Tensor:
        batch: Any = self._batch
        batch.n_tokens = len(tokens)
        for index, token in enumerate(tokens):
            batch.token[index], batch.pos[index] = token, self._position + index
            batch.n_seq_id[index], batch.seq_id[index][0] = 1, 0
            batch.logits[index] = every or index == len(tokens) - 1
        if status := self._llama.llama_decode(self._context, batch):
            raise ValueError(f"llama_decode returned {status}. Check that --source-gguf is a file of --model.")
        self._position += len(tokens)
        shape = len(tokens) if every else 1, self._vocabulary
        return torch.tensor(np.ctypeslib.as_array(self._llama.llama_get_logits(self._context), shape))
