"""A GGUF file's keys as a transformers config."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from gguf import ExpertGatingFuncType
from transformers import AutoConfig, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from fluidic_expert_fabric._checkpoints._gguf._header import Header, Value
from fluidic_expert_fabric._core import CheckpointError

_PASS_CONFIG = "Pass the original model's config as config=."
# Keys that change the result, with the value at which they do not. Each is refused unless the family has read it.
_NEUTRAL = {
    "attention.causal": True, "attention.clamp_kqv": 0, "attention.scale": 0, "attention.sliding_window": 0,
    "attention.temperature_scale": 0, "expert_weights_scale": 1, "rope.scaling.attn_factor": 1,
    "rope.scaling.yarn_ext_factor": 1, "rope.scaling.yarn_log_multiplier": 0,
}  # fmt: skip

_SOFTMAX, _SIGMOID = ExpertGatingFuncType.SOFTMAX.value, ExpertGatingFuncType.SIGMOID.value
_ROUTING = "expert_gating_func", "expert_group_count", "expert_group_used_count"
# Older converters left out these keys. A model is known by its hidden size, its experts and its vocabulary.
_PUBLISHED = {
    (2048, 64, 102400): (_SOFTMAX, 1, 1, None),  # DeepSeek-V2-Lite
    (5120, 160, 102400): (_SOFTMAX, 8, 3, None),  # DeepSeek-V2
    (7168, 256, 129280): (_SIGMOID, 8, 4, None),  # DeepSeek-V3 and R1
    (7168, 384, 163840): (_SIGMOID, 1, 1, 1.0),  # Kimi K2
}
_PUBLISHED_KEYS = *_ROUTING, "rope.scaling.yarn_beta_fast"


class _Keys:
    """The keys under the architecture's name.

    Attributes:
        defaults: the model's own values for keys that the file lacks.
    """

    def __init__(self, header: Header) -> None:
        self.header, self.architecture = header, architecture_of(header)
        self.defaults: dict[str, Any] = {}
        self._read: set[str] = set()

    def get(self, key: str, kind: type[Value]) -> Value | None:
        self._read.add(key)
        found = self.header.get(f"{self.architecture}.{key}", kind)
        return self.defaults.get(key) if found is None else found

    def need(self, key: str, kind: type[Value]) -> Value:
        if (found := self.get(key, kind)) is None:
            raise CheckpointError(f"{self.header.path} lacks the key {self.architecture}.{key}. {_PASS_CONFIG}")
        return found

    def size(self, key: str) -> int:
        if (found := self.need(key, int)) < 1:
            raise self.refusal(key, found)
        return found

    def has(self, ending: str) -> bool:
        return any(name.endswith(ending) for name in self.header.records)

    def shape(self, *endings: str) -> tuple[int, ...]:
        """Of the first such tensor. Old files lack the keys of some widths."""
        for name, record in self.header.records.items():
            if name.endswith(endings):
                return record.shape
        raise CheckpointError(
            f"{self.header.path} has no tensor {endings[0]}, so it is not a whole model. Pass the model's own file."
        )

    def refusal(self, key: str, value: Any) -> CheckpointError:
        return CheckpointError(
            f"{self.header.path} sets {self.architecture}.{key} to {value!r}, which transformers' model of this family "
            f"cannot follow. Load the original checkpoint with quantize=, or pass its config as config=."
        )

    def check_the_rest(self) -> None:
        for key, neutral in _NEUTRAL.items():
            value = self.header.values.get(f"{self.architecture}.{key}", neutral)
            if key not in self._read and value != neutral:
                raise self.refusal(key, value)


def config_of(header: Header, token_ids: dict[str, int | None]) -> PreTrainedConfig:
    keys = _Keys(header)
    heads = keys.size("attention.head_count")
    values: dict[str, Any] = {
        "vocab_size": keys.shape("token_embd.weight")[0],
        "hidden_size": keys.size("embedding_length"),
        "intermediate_size": keys.size("feed_forward_length"),
        # The count includes the layers that predict further tokens.
        "num_hidden_layers": keys.size("block_count") - (keys.get("nextn_predict_layers", int) or 0),
        "num_attention_heads": heads,
        "num_key_value_heads": keys.get("attention.head_count_kv", int) or heads,
        "num_experts_per_tok": keys.size("expert_used_count"),
        "max_position_embeddings": keys.size("context_length"),
        "rms_norm_eps": keys.need("attention.layer_norm_rms_epsilon", float),
        "tie_word_embeddings": "output.weight" not in header.records,
    }
    if not 0 < values["num_hidden_layers"] <= len(header.records):
        raise keys.refusal("block_count", keys.size("block_count"))
    values |= FAMILIES[keys.architecture].read(keys, values)
    values["rope_parameters"] = _rope(keys)
    keys.check_the_rest()
    values |= {key: id if id is None or id < values["vocab_size"] else None for key, id in token_ids.items()}
    architectures = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[values["model_type"]]]
    try:
        return AutoConfig.for_model(**values, architectures=architectures, dtype=_dtype_of(header))
    except Exception as error:
        reason = " ".join(str(error).split())
        raise CheckpointError(f"The keys of {header.path} make no valid config: {reason} {_PASS_CONFIG}") from error


def architecture_of(header: Header) -> str:
    """Raises unless it is one that we read."""
    name = header.need("general.architecture", str)
    if (kind := header.get("general.type", str)) in ("adapter", "mmproj", "imatrix"):
        raise CheckpointError(f"{header.path} holds an {kind}, and not a model. Pass the model's own file.")
    if name not in FAMILIES:
        raise CheckpointError(
            f"{header.path} has the architecture {name}, and Fluidic reads GGUF files of {', '.join(FAMILIES)}. If the "
            "model has experts, load its original checkpoint with quantize=."
        )
    if name == "llama" and not header.get("llama.expert_count", int):
        raise CheckpointError(f"{header.path} holds a llama model with no experts. Run it with llama.cpp.")
    return name


def _dtype_of(header: Header) -> torch.dtype:
    formats = {record.format for record in header.records.values() if len(record.shape) > 1}
    return torch.float32 if formats <= {"f32"} else torch.float16 if formats <= {"f32", "f16"} else torch.bfloat16


def _rope(keys: _Keys) -> dict[str, Any]:
    rope: dict[str, Any] = {"rope_type": "default", "rope_theta": keys.get("rope.freq_base", float) or 10000.0}
    kind = keys.get("rope.scaling.type", str) or "linear"
    factor = keys.get("rope.scaling.factor", float) or keys.get("rope.scale_linear", float) or 1.0
    if kind not in ("none", "linear", "yarn"):
        raise keys.refusal("rope.scaling.type", kind)
    # DeepSeek's converter stores a tenth of mscale_all_dim, and no mscale. Its models have the two equal.
    tenth = keys.get("rope.scaling.yarn_log_multiplier", float) if keys.architecture == "deepseek2" else None
    if kind != "yarn":
        return rope | {"rope_type": "linear", "factor": factor} if kind == "linear" and factor != 1 else rope
    mscale = round(10 * tenth, 6) if tenth else None
    original = keys.get("rope.scaling.original_context_length", int) or keys.size("context_length")
    optional = {
        "beta_fast": keys.get("rope.scaling.yarn_beta_fast", float),
        "beta_slow": keys.get("rope.scaling.yarn_beta_slow", float),
        "attention_factor": keys.get("rope.scaling.yarn_attn_factor", float),
        "truncate": keys.get("rope.scaling.yarn_truncate", bool),
        "mscale": mscale,
        "mscale_all_dim": mscale,
    }
    rope |= {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": original}
    return rope | {key: value for key, value in optional.items() if value is not None}


def _head_size(keys: _Keys, common: dict[str, Any], adjustable: bool = True) -> int:
    usual: int = common["hidden_size"] // common["num_attention_heads"]
    size = (keys.get("attention.key_length", int) if adjustable else None) or usual
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        if (found := keys.get(key, int)) not in (None, size):
            raise keys.refusal(key, found)
    return size


def _expert_width(keys: _Keys) -> int:
    width = keys.get("expert_feed_forward_length", int)
    return width or keys.shape("ffn_down_exps.weight", "ffn_down.0.weight")[-1]


def _mixtral(keys: _Keys, common: dict[str, Any]) -> dict[str, Any]:
    return {
        "model_type": "mixtral",
        "num_local_experts": keys.size("expert_count"),
        "head_dim": _head_size(keys, common),
    }


def _granite(keys: _Keys, common: dict[str, Any]) -> dict[str, Any]:
    shared, head_size = keys.get("expert_shared_feed_forward_length", int), _head_size(keys, common, adjustable=False)
    return {
        "model_type": "granitemoeshared" if shared else "granitemoe",
        "num_local_experts": keys.size("expert_count"),
        "attention_bias": keys.has("attn_output.bias"),
        "attention_multiplier": keys.get("attention.scale", float) or head_size**-0.5,
        "embedding_multiplier": keys.get("embedding_scale", float) or 1.0,
        "residual_multiplier": keys.get("residual_scale", float) or 1.0,
        "logits_scaling": keys.get("logit_scale", float) or 1.0,
    } | ({"shared_intermediate_size": shared} if shared else {})


def _qwen2(keys: _Keys, common: dict[str, Any]) -> dict[str, Any]:
    _head_size(keys, common, adjustable=False)
    return {
        "model_type": "qwen2_moe",
        "num_experts": keys.size("expert_count"),
        "moe_intermediate_size": _expert_width(keys),
        "shared_expert_intermediate_size": keys.shape("ffn_down_shexp.weight")[-1],
        "qkv_bias": keys.has("attn_q.bias") or keys.has("attn_qkv.bias"),
        "norm_topk_prob": False,
    }


def _qwen3(keys: _Keys, common: dict[str, Any]) -> dict[str, Any]:
    return {
        "model_type": "qwen3_moe",
        "num_experts": keys.size("expert_count"),
        "moe_intermediate_size": _expert_width(keys),
        "head_dim": _head_size(keys, common),
        "attention_bias": keys.has("attn_output.bias"),
        # No key says so. llama.cpp always does it, as do the published models, but transformers' default is not to.
        "norm_topk_prob": True,
    }


def _olmoe(keys: _Keys, common: dict[str, Any]) -> dict[str, Any]:
    _head_size(keys, common, adjustable=False)
    return {"model_type": "olmoe", "num_experts": keys.size("expert_count"), "norm_topk_prob": False}


def _gpt_oss(keys: _Keys, common: dict[str, Any]) -> dict[str, Any]:
    keys.defaults = {"rope.scaling.yarn_truncate": False}
    pattern = "gpt-oss.attention.sliding_window_pattern"
    if type(period := keys.header.values.get(pattern, 2)) is int:
        sliding = [not period or layer % period < period - 1 for layer in range(common["num_hidden_layers"])]
    else:
        sliding = keys.header.list_of(pattern, bool)
    return {
        "model_type": "gpt_oss",
        "num_local_experts": keys.size("expert_count"),
        "intermediate_size": _expert_width(keys),
        "head_dim": _head_size(keys, common),
        "attention_bias": keys.has("attn_output.bias"),
        "sliding_window": keys.size("attention.sliding_window"),
        "layer_types": ["sliding_attention" if each else "full_attention" for each in sliding],
    }


def _deepseek(keys: _Keys, common: dict[str, Any]) -> dict[str, Any]:
    experts, rotated = keys.size("expert_count"), keys.size("rope.dimension_count")
    if published := _PUBLISHED.get((common["hidden_size"], experts, common["vocab_size"])):
        keys.defaults = dict(zip(_PUBLISHED_KEYS, published, strict=True))
    gating, groups, used = (keys.need(key, int) for key in _ROUTING)
    normalized = bool(keys.get("expert_weights_norm", bool))
    if gating not in (_SOFTMAX, _SIGMOID):
        raise keys.refusal("expert_gating_func", gating)
    if gating == _SOFTMAX and normalized:
        raise keys.refusal("expert_weights_norm", normalized)
    # Where kv_b is stored in two parts, the plain keys describe the latent as one large head.
    suffix = "_mla" if keys.get("attention.key_length_mla", int) else ""
    values = {
        "num_key_value_heads": common["num_attention_heads"],
        "q_lora_rank": keys.get("attention.q_lora_rank", int) or None,
        "kv_lora_rank": keys.size("attention.kv_lora_rank"),
        "qk_rope_head_dim": rotated,
        "qk_nope_head_dim": keys.size(f"attention.key_length{suffix}") - rotated,
        "v_head_dim": keys.size(f"attention.value_length{suffix}"),
        "first_k_dense_replace": keys.get("leading_dense_block_count", int) or 0,
        "n_routed_experts": experts,
        "n_shared_experts": keys.need("expert_shared_count", int),
        "moe_intermediate_size": _expert_width(keys),
        "routed_scaling_factor": keys.get("expert_weights_scale", float) or 1.0,
        "norm_topk_prob": normalized,
        "n_group": groups or 1,
        "topk_group": used or 1,
    }
    if gating == _SIGMOID:
        return values | {"model_type": "deepseek_v3", "num_nextn_predict_layers": 0}
    return values | {"model_type": "deepseek_v2", "topk_method": "group_limited_greedy" if groups > 1 else "greedy"}


class Family(NamedTuple):
    model_types: tuple[str, ...]
    read: Callable[[_Keys, dict[str, Any]], dict[str, Any]]


FAMILIES = {
    "deepseek2": Family(("deepseek_v3", "deepseek_v2"), _deepseek),
    "gpt-oss": Family(("gpt_oss",), _gpt_oss),
    "granitemoe": Family(("granitemoe", "granitemoeshared"), _granite),
    "llama": Family(("mixtral",), _mixtral),
    "olmoe": Family(("olmoe",), _olmoe),
    "qwen2moe": Family(("qwen2_moe",), _qwen2),
    "qwen3moe": Family(("qwen3_moe",), _qwen3),
}
