"""What is known of a model before any weight is fetched: its folder, its config, its class and its shape."""

import copy
import glob
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from transformers import AutoConfig, DeepseekV3Config, PreTrainedConfig, dynamic_module_utils
from transformers.models.auto import auto_factory
from transformers.utils import hub

from fluidic_expert_fabric._checkpoints import GgufModel, Scheme, damaged, files_in_index, read_json, take_scheme
from fluidic_expert_fabric._core import CheckpointError, require_names
from fluidic_expert_fabric._experts import check_sizes, find_experts
from fluidic_expert_fabric._hf._blame import blame, check_depth, check_generation_config
from fluidic_expert_fabric._hf._keywords import DTYPES, HUB_KEYWORDS, check_keywords
from fng import FabricError

# A config would take these too, but they have a meaning of their own in loading.
_LOADING_KEYWORDS = (
    "attn_implementation", "code_revision", "config", "dtype", "experts_implementation", "torch_dtype",
    "trust_remote_code",
)  # fmt: skip


class Outline(NamedTuple):
    """A model with no weights.

    Attributes:
        config: the whole checkpoint's, of which the model's own may be a part.
        stored_depth: the number of layers in its own config.json, whatever the keywords say.
        scheme: how its safetensors are quantized, if they are.
        gguf: the file that stands in for safetensors.
        keywords: for the `from_pretrained` of the model's class.
    """

    model: Any
    config: Any
    stored_depth: int | None
    scheme: Scheme | None
    gguf: GgufModel | None
    keywords: dict[str, Any]


def checked_name(name_or_folder: str | os.PathLike[str]) -> str:
    name = os.path.expanduser(name_or_folder)
    looks_local = not isinstance(name_or_folder, str) or name.startswith(("/", ".")) or name.count("/") > 1
    if not (os.path.isdir(name) or _is_gguf(name)) and (looks_local or os.path.exists(name)):
        raise CheckpointError(
            f"There is no folder {name}. Pass a hub name, the folder that holds config.json, or a .gguf file."
        )
    return name


def gguf_of(name: str, keywords: dict[str, Any]) -> GgufModel | None:
    if (file := keywords.get("gguf_file")) is None:
        return GgufModel(name, None, {}) if _is_gguf(name) else None
    if not isinstance(file, str | os.PathLike):
        raise TypeError(f"gguf_file is {file!r}. Pass the name of one file. The first split stands for all.")
    if _is_gguf(name):
        raise ValueError(f"{name} is a GGUF file already, so leave out gguf_file.")
    # As in transformers, the path of a file wins over the folder.
    if os.path.isfile(path := os.path.expanduser(file)) and not os.path.isfile(os.path.join(name, path)):
        return GgufModel(path, None, {})
    return GgufModel(name, os.fspath(file), _hub_keywords(keywords))


def _is_gguf(name: str) -> bool:
    # Some repositories on the hub are named like a file.
    return name.lower().endswith(".gguf") and not os.path.isdir(name) and (os.path.exists(name) or name.count("/") != 1)


def outline_of(name: str, auto_class: Any, keywords: dict[str, Any]) -> Outline:
    """It takes the steps of transformers' auto classes. A model that we cannot run is refused before it is fetched."""
    check_keywords(keywords)
    # Once, so that the config, the code and the weights are of one commit.
    require_names(hub, "resolve_revision")
    access = {key: keywords[key] for key in ("cache_dir", "local_files_only", "token") if key in keywords}
    if not _is_gguf(name):
        keywords = keywords | {"revision": hub.resolve_revision(name, keywords.get("revision"), **access)}
    given, gguf = keywords.get("config"), gguf_of(name, keywords)
    keywords = {key: value for key, value in keywords.items() if key != "gguf_file"}
    file = None if gguf and given is None else _checked_files(name, keywords, has_weights=not gguf)
    offered = {key: value for key, value in keywords.items() if key not in (*HUB_KEYWORDS, *_LOADING_KEYWORDS)}
    kind: Any = AutoConfig if hasattr(auto_class, "from_config") else auto_class.config_class

    def blamed(error: Exception) -> Exception:
        if file is None or isinstance(error, OSError | FabricError) or "trust_remote_code" in str(error):
            return error
        stored = read_json(file)

        def build(values: dict[str, Any]) -> Any:
            config = kind.for_model(**values) if kind is AutoConfig else kind.from_dict(values)
            take_scheme(config)
            return _build(name, auto_class, config, keywords)

        return blame(error, file, {key: value for key, value in offered.items() if key in stored}, build)

    try:
        if isinstance(given, PreTrainedConfig):
            config, unused = copy.deepcopy(given), offered
        elif gguf and given is None:
            found = gguf.config()
            config, unused = type(found).from_dict(found.to_dict(), return_unused_kwargs=True, **offered)
        elif file and (stored := read_json(file)).get("model_type") == "kimi_k2":
            # It is DeepSeek-V3 under another name. Its own code runs the experts in a way that cannot be split.
            stored = {key: value for key, value in stored.items() if key not in ("model_type", "auto_map")}
            config, unused = DeepseekV3Config.from_dict(stored, return_unused_kwargs=True, **offered)
        else:
            source = _hub_keywords(keywords) | (_code_keywords(keywords) if kind is AutoConfig else {})
            # So that it stands in for a stored one that torch does not know.
            dtype = keywords.get("dtype") or keywords.get("torch_dtype")
            source |= {} if dtype in (None, "auto") or isinstance(dtype, dict) else {"dtype": dtype}
            config, unused = kind.from_pretrained(given or name, return_unused_kwargs=True, **source, **offered)
    except Exception as error:
        raise blamed(error) from error
    # Given the config as stored, transformers would build its own quantized layers.
    scheme = take_scheme(config)
    try:
        model = _build(name, auto_class, config, keywords)
    except Exception as error:
        raise blamed(error) from error
    find_experts(model)
    changed = offered.keys() - unused.keys()
    rest = {key: value for key, value in keywords.items() if key != "code_revision"}
    # A model's own class reads the config itself, and then applies the keywords to the generation config too.
    if kind is AutoConfig or scheme or gguf:
        own = config if type(config) is type(model.config) else config.get_text_config()
        rest = {key: value for key, value in rest.items() if key not in changed} | {"config": own}
    if gguf and rest.get("generation_config") is None:
        rest["generation_config"] = gguf.generation_config()
    return Outline(model, config, None if gguf else _stored_depth(name, keywords), scheme, gguf, rest)


def _stored_depth(name: str, keywords: dict[str, Any]) -> int | None:
    file = None if os.path.isfile(name) else find_file(name, "config.json", keywords)
    stored = read_json(file) if file else {}
    depth = (stored.get("text_config") or stored).get("num_hidden_layers")
    return depth if isinstance(depth, int) else None


def find_file(name: str, file: str, keywords: dict[str, Any]) -> str | None:
    """Its path on this host, if the checkpoint has it."""
    return hub.cached_file(name, file, **_hub_keywords(keywords), _raise_exceptions_for_missing_entries=False)


def _hub_keywords(keywords: dict[str, Any]) -> dict[str, Any]:
    return {key: keywords[key] for key in HUB_KEYWORDS if keywords.get(key) is not None}


def _code_keywords(keywords: dict[str, Any]) -> dict[str, Any]:
    return {key: keywords.get(key) for key in ("code_revision", "trust_remote_code")}


def _checked_files(name: str, keywords: dict[str, Any], has_weights: bool) -> str | None:
    """Reads the JSON files, whose errors transformers would give no name. Returns the config's, if it has one."""
    given = keywords.get("config")
    if has_weights and not os.path.isfile(name):
        variant = f".{keywords['variant']}" if keywords.get("variant") else ""
        is_single = os.path.isfile(os.path.join(name, keywords.get("subfolder", ""), f"model{variant}.safetensors"))
        if not is_single and (index := find_file(name, f"model.safetensors.index{variant}.json", keywords)):
            files_in_index(index)
        if keywords.get("generation_config") is None and (path := find_file(name, "generation_config.json", keywords)):
            check_generation_config(path)
        if adapter := find_file(name, "adapter_config.json", keywords):
            read_json(adapter)
    if isinstance(given, PreTrainedConfig):
        return None
    source = os.fspath(given or name)
    if file := source if os.path.isfile(source) else find_file(source, "config.json", keywords):
        check_depth(file, read_json(file))
    elif given is None and adapter:
        raise CheckpointError(f"{name} holds only an adapter. Load its base model, then call fef.load_adapter.")
    elif os.path.isdir(source) and (found := sorted(glob.glob("*.gguf", root_dir=source))):
        raise CheckpointError(f"{source} holds no config.json. To load a GGUF file, pass gguf_file={found[0]!r}.")
    elif os.path.isdir(source):
        raise CheckpointError(f"{source} holds no config.json. Pass a folder that save_pretrained wrote.")
    return file


def _build(name: str, auto_class: Any, config: Any, keywords: dict[str, Any]) -> Any:
    config = copy.deepcopy(config)
    stored = config.dtype or config.get_text_config().dtype
    if {keywords.get(key) is None or keywords[key] == "auto" for key in ("dtype", "torch_dtype")} == {True}:
        if stored not in (None, *DTYPES):
            raise TypeError(f"The experts cannot be {stored}. Pass float32, bfloat16 or float16 as dtype=")
    else:
        config.dtype = config.get_text_config().dtype = None
    with torch.device("meta"):
        if not hasattr(auto_class, "from_config"):
            model = auto_class(config)
        elif own_class := _own_class(name, auto_class, config, keywords):
            model = own_class(config)
        else:
            model = auto_class.from_config(config, trust_remote_code=False)
    check_sizes(model)
    return model


def _own_class(name: str, auto_class: Any, config: Any, keywords: dict[str, Any]) -> Any:
    """The checkpoint's own code, if that is to run. `from_config` would fetch it without the hub's keywords."""
    if (reference := (getattr(config, "auto_map", None) or {}).get(auto_class.__name__)) is None:
        return None
    require_names(auto_class, "_model_mapping")
    require_names(auto_factory, "add_generation_mixin_to_remote_model")
    local = auto_class._model_mapping.get(type(config), None)
    trusted = dynamic_module_utils.resolve_trust_remote_code(keywords.get("trust_remote_code"), name, bool(local), True)
    # A class that the program has registered wins, as in transformers.
    if not trusted or (isinstance(local, type) and not local.__module__.startswith(("transformers.", "transformers_"))):
        return None
    found: Any = dynamic_module_utils.get_class_from_dynamic_module(
        reference, name, code_revision=keywords.get("code_revision"), **_hub_keywords(keywords)
    )
    found.register_for_auto_class(auto_class)
    return auto_factory.add_generation_mixin_to_remote_model(found)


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
        raise damaged(f"A JSON file of {name}", str(error)) from error
    except OSError as error:
        reason = " ".join(str(error).split())
        raise CheckpointError(
            f"Cannot load {name}: {reason} Check the name or folder, and that it holds the config and all weights."
        ) from error
