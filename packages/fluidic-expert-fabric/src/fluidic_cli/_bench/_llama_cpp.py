"""llama.cpp through the C interface of llama-cpp-python: making quantized files, and running one."""

import ctypes
import hashlib
import importlib
import importlib.util
import itertools
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fluidic_cli._bench._machine import cores
from fluidic_cli._bench._worker import Worker

RECIPES = "Q8_0", "Q4_K_M", "Q4_0", "IQ4_XS", "Q2_K"
INSTALL = "CMAKE_ARGS=-DGGML_RPC=ON pip install --no-binary llama-cpp-python llama-cpp-python"
_BATCH = 512


def is_installed() -> bool:
    return importlib.util.find_spec("llama_cpp") is not None


def can_run(part: str, source: str | None) -> bool:
    """Otherwise it says why the part is left out."""
    if not is_installed():
        print(f"left out {part}, since llama.cpp is not installed: {INSTALL}", file=sys.stderr)
    elif source is None:
        print(f"left out {part}, which needs the model as an unquantized file: --source-gguf FILE", file=sys.stderr)
    return is_installed() and source is not None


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


def has_rpc() -> bool:
    return bool(importlib.import_module("llama_cpp").llama_supports_rpc())


def serve_rpc(endpoint: str) -> None:
    """As llama.cpp's `rpc-server` with one thread. It never returns."""
    ggml = _ggml()
    ggml.ggml_backend_dev_by_name.restype = ctypes.c_void_p
    device, one = ctypes.c_void_p(ggml.ggml_backend_dev_by_name(b"CPU")), ctypes.c_size_t(1)
    ggml.ggml_backend_rpc_start_server(endpoint.encode(), None, one, one, ctypes.byref(device))


def _ggml() -> Any:
    """llama-cpp-python does not wrap these functions, but its library has loaded them."""
    return ctypes.CDLL(importlib.import_module("llama_cpp.llama_cpp")._lib._name)


class LlamaModel:
    """On all cores and with llama.cpp's own defaults, or with all layers on the RPC servers at `endpoints`."""

    def __init__(self, path: str, context: int, endpoints: Sequence[str] = ()) -> None:
        llama = self._llama = importlib.import_module("llama_cpp")
        self._model = self._context = None
        llama.llama_backend_init()
        for endpoint in endpoints:
            (ggml := _ggml()).ggml_backend_rpc_add_server.restype = ctypes.c_void_p
            ggml.ggml_backend_register(ctypes.c_void_p(ggml.ggml_backend_rpc_add_server(endpoint.encode())))
        loading = llama.llama_model_default_params()
        loading.n_gpu_layers, self._threads = (999, 1) if endpoints else (0, cores())
        self._model, self._path = llama.llama_model_load_from_file(os.fsencode(path), loading), path
        self.make_context(context, 1)
        self._vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(self._model))
        self._batch = llama.llama_batch_init(_BATCH, 0, 1)

    def __del__(self) -> None:
        if self._context:
            self._llama.llama_free(self._context)
        if self._model:
            self._llama.llama_model_free(self._model)

    def make_context(self, tokens: int, sequences: int) -> None:
        """An empty one, with room for that many tokens in each sequence."""
        llama, settings = self._llama, self._llama.llama_context_default_params()
        settings.n_ctx, settings.n_seq_max, settings.n_batch = tokens * sequences, sequences, _BATCH
        settings.n_threads = settings.n_threads_batch = self._threads
        if self._context:
            llama.llama_free(self._context)
        self._context, self._position = self._model and llama.llama_init_from_model(self._model, settings), 0
        if not self._context:
            raise ValueError(
                f"llama.cpp cannot load {self._path}. Convert the model again, with the installed version."
            )

    def forget(self, kept: int = 0) -> None:
        """All but each sequence's first tokens."""
        self._llama.llama_memory_seq_rm(self._llama.llama_get_memory(self._context), -1, kept, -1)
        self._position = kept

    def feed(self, tokens: list[int], every: bool) -> Tensor:
        """The logits after every one of these further tokens of one sequence, or after the last."""
        parts = [torch.tensor(each) for each in self.feed_all([tokens], every)]
        return torch.cat(parts) if every else parts[-1]

    def feed_all(self, rows: list[list[int]], every: bool) -> Iterator[Any]:
        """Further tokens for each sequence. Yields each batch's logits, in memory that the next one overwrites."""
        batch, step = self._batch, _BATCH // len(rows)
        for start in range(0, len(rows[0]), step):
            count = min(step, len(rows[0]) - start)
            batch.n_tokens = count * len(rows)
            for index, (row, offset) in enumerate(itertools.product(range(len(rows)), range(count))):
                batch.token[index], batch.pos[index] = rows[row][start + offset], self._position + offset
                batch.n_seq_id[index], batch.seq_id[index][0] = 1, row
                batch.logits[index] = every or offset == count - 1
            if status := self._llama.llama_decode(self._context, batch):
                raise ValueError(f"llama_decode returned {status}. Check that --source-gguf is a file of --model.")
            self._position += count
            shape = batch.n_tokens if every else len(rows), self._vocabulary
            yield np.ctypeslib.as_array(self._llama.llama_get_logits(self._context), shape)
