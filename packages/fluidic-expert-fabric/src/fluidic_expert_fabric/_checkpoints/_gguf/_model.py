"""A model in one GGUF file or in several splits."""

import os
import re
from collections.abc import Callable
from typing import Any

from transformers import GenerationConfig, PreTrainedConfig
from transformers.utils import hub

from fluidic_expert_fabric._checkpoints._gguf._config import config_of
from fluidic_expert_fabric._checkpoints._gguf._header import Header, read_header
from fluidic_expert_fabric._checkpoints._gguf._lazy import GgufTensor
from fluidic_expert_fabric._checkpoints._gguf._tensors import tensors_of
from fluidic_expert_fabric._checkpoints._gguf._tokenizer import stop_ids, token_ids, tokenizer_of
from fluidic_expert_fabric._core import CheckpointError

_SPLIT = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf", re.DOTALL)


class GgufModel:
    """Making one reads only the headers. It holds no file open.

    Args:
        name: a GGUF file, or else a folder or hub name with `gguf_file` in it. Any split stands for all.

    Attributes:
        paths: the splits' absolute paths, in order.
    """

    def __init__(self, name: str, gguf_file: str | None, hub_keywords: dict[str, Any]) -> None:
        def header_of(file: str, remedy: str) -> Header:
            if gguf_file is None:
                path = file if os.path.isfile(file) else None
            else:
                path = hub.cached_file(name, file, **hub_keywords, _raise_exceptions_for_missing_entries=False)
            if path is None:
                raise CheckpointError(f"There is no file {file}{f' in {name}' if gguf_file else ''}. {remedy}")
            return read_header(os.path.abspath(path))

        splits = _splits_of(os.fspath(name if gguf_file is None else gguf_file), header_of)
        self.paths = [split.path for split in splits]
        self._header = _joined(splits)

    def config(self) -> PreTrainedConfig:
        return config_of(self._header, token_ids(self._header))

    def generation_config(self) -> GenerationConfig:
        stops = stop_ids(self._header)
        ids = token_ids(self._header) | {"eos_token_id": stops[0] if len(stops) == 1 else stops or None}
        return GenerationConfig(**ids)

    def tokenizer(self, **keywords: Any) -> Any:
        """The keywords are those of transformers' tokenizers, and win over the file."""
        return tokenizer_of(self._header, keywords)

    def tensors(self, config: PreTrainedConfig) -> dict[str, GgufTensor]:
        """By the names of the model's parameters. A tensor that has no place keeps its own name."""
        return tensors_of(self._header, config)


def _splits_of(file: str, header_of: Callable[[str, str], Header]) -> list[Header]:
    stem, count = (match[1], int(match[2])) if (match := _SPLIT.fullmatch(file)) else (file, 1)
    if count <= 1:
        splits = [header_of(file, "Check the name.")]
    else:
        remedy = f"The model has {count} splits. Put all of them in one folder, under their own names."
        splits = [header_of(f"{stem}-{number:05}-of-{count:05}.gguf", remedy) for number in range(1, count + 1)]
    for number, split in enumerate(splits):
        place, total = split.get("split.no", int) or 0, split.get("split.count", int) or 1
        if (place, total) != (number, len(splits)):
            raise CheckpointError(
                f"{split.path} is split {place + 1} of {total}, but its name does not say so. Give each split its own "
                f"name, such as model-{place + 1:05}-of-{total:05}.gguf."
            )
    return splits


def _joined(splits: list[Header]) -> Header:
    first, records = splits[0], {name: record for split in splits for name, record in split.records.items()}
    found = sum(len(split.records) for split in splits)
    if {found, *(split.get("split.tensors.count", int) or found for split in splits)} != {len(records)}:
        raise CheckpointError(
            f"The splits of {first.path} do not belong together: they repeat or lack tensors. Download all of them "
            "again, from one version of the model."
        )
    return Header(first.path, first.values, records)
