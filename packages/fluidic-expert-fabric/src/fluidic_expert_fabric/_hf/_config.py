"""What is known of a model before any weight is fetched: its folder, its config and its shape."""

import copy
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError
from transformers import AutoConfig, PreTrainedConfig

from fluidic_expert_fabric._checkpoints import damaged, read_json, take_fp8_block
from fluidic_expert_fabric._core import CheckpointError
from fluidic_expert_fabric._experts import find_experts

_HUB_KEYWORDS = (
    "cache_dir", "code_revision", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token",
    "trust_remote_code",
)  # fmt: skip
# A config takes these too, but transformers gives them a meaning of their own when it loads.
_MODEL_KEYWORDS = ("attn_implementation", "config", "dtype", "experts_implementation", "torch_dtype")


def checked_name(name_or_folder: str | os.PathLike[str]) -> str:
    name = os.path.expanduser(name_or_folder)
    looks_local = not isinstance(name_or_folder, str) or name.startswith(("/", ".")) or name.count("/") > 1
    if not os.path.isdir(name) and (looks_local or os.path.exists(name)):
        raise CheckpointError(f"There is no folder {name}. Pass a hub name, or the folder that holds config.json.")
    return name


def empty_model(
    name: str, auto_class: Any, keywords: dict[str, Any]
) -> tuple[Any, tuple[int, int] | None, dict[str, Any]]:
    """The model without memory, the size of its FP8 blocks if it has any, and the keywords for its class.

    So a model that we cannot run is refused before its weights are fetched.
    """
    if keywords.get("quantization_config") is not None or keywords.get("gguf_file"):
        raise ValueError(
            "Fluidic's kernels take plain weights, so leave out quantization_config and gguf_file. "
            "A block-scaled FP8 checkpoint is converted without them."
        )
    try:
        config, changes = read_config(name, keywords)
        block = take_fp8_block(config)
        with torch.device("meta"):
            if hasattr(auto_class, "from_config"):
                empty = auto_class.from_config(
                    copy.deepcopy(config), trust_remote_code=keywords.get("trust_remote_code")
                )
            else:
                empty = auto_class(copy.deepcopy(config))
    except (KeyError, StrictDataclassError) as error:
        reason = " ".join(str(error).split())
        raise CheckpointError(
            f"The config of {name} has a value that transformers cannot use: {reason}. Correct config.json."
        ) from error
    find_experts(empty)
    keywords = {key: value for key, value in keywords.items() if key != "code_revision"}
    if block:
        # Given the config as stored, transformers would build its own FP8 layers.
        plain = config if type(config) is type(empty.config) else config.get_text_config()
        keywords = {key: value for key, value in keywords.items() if key not in changes} | {"config": plain}
    return empty, block, keywords


def read_config(name: str, keywords: dict[str, Any]) -> tuple[Any, set[str]]:
    """The config with the keywords that change it applied, and their names."""
    if isinstance(given := keywords.get("config"), PreTrainedConfig):
        return copy.deepcopy(given), set()
    hub = {key: keywords[key] for key in _HUB_KEYWORDS if key in keywords}
    folder = os.path.join(name, hub.get("subfolder", ""))
    if given is None and os.path.isdir(name) and not os.path.exists(os.path.join(folder, "config.json")):
        if os.path.exists(os.path.join(folder, "adapter_config.json")):
            raise CheckpointError(f"{name} holds only an adapter. Load its base model, then call fef.load_adapter.")
        raise CheckpointError(f"{name} holds no config.json. Pass a folder that save_pretrained wrote.")
    # transformers would pass over an unreadable generation_config.json, and generate with other settings.
    for file in ("config.json", "generation_config.json") if given is None else ():
        if os.path.isfile(path := os.path.join(folder, file)):
            read_json(path)
    offered = {key: value for key, value in keywords.items() if key not in (*_HUB_KEYWORDS, *_MODEL_KEYWORDS)}
    config, unused = AutoConfig.from_pretrained(given or name, return_unused_kwargs=True, **hub, **offered)
    return config, offered.keys() - unused.keys()


@contextmanager
def explained(name: str | os.PathLike[str]) -> Iterator[None]:
    """Turns what transformers raises for a bad folder into errors that name the cause."""
    try:
        yield
    except CheckpointError:
        raise
    except SafetensorError as error:
        raise damaged(f"A file of {name}", str(error)) from error
    except json.JSONDecodeError as error:
        raise damaged(f"A JSON file of {name}, such as its index,", str(error)) from error
    except RuntimeError as error:
        if "ignore_mismatched_sizes" not in str(error):
            raise
        if os.path.exists(os.path.join(name, "adapter_config.json")):
            remedy = "transformers cannot split the adapter there: move it to its own folder, for fef.load_adapter."
        else:
            remedy = "Use the config that was saved with these weights."
        raise CheckpointError(f"Tensors in {name} do not have the config's shape (see above). {remedy}") from error
    except OSError as error:
        reason = " ".join(str(error).split())
        raise CheckpointError(
            f"Cannot load {name}: {reason} Check the name or folder, and that it holds the config and all weights."
        ) from error
