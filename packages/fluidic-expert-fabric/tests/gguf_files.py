"""Tiny models as GGUF files, laid out as llama.cpp's converter does it."""

import re
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
import torch
from tokenizers import pre_tokenizers

from tiny_models import tiny_model

ARCHITECTURES = {
    "mixtral": "llama", "granitemoe": "granitemoe", "qwen3_moe": "qwen3moe", "gpt_oss": "gpt-oss",
    "deepseek_v3": "deepseek2", "deepseek_v2": "deepseek2", "granitemoeshared": "granitemoe", "qwen2_moe": "qwen2moe",
    "olmoe": "olmoe",
}  # fmt: skip
MERGES = ["Ġ t", "h e", "Ġt he", "i n", "Ġ a"]
TOKENS = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *(merge.replace(" ", "") for merge in MERGES)]
SPECIAL = ["<|im_start|>", "<|im_end|>", "<|pad|>"]
TEMPLATE = (
    "{% for each in messages %}<|im_start|>{{ each.role }}\n{{ each.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

_YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 64}
_COMMON = {
    "vocab_size": len(TOKENS) + 3, "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 2,
    "num_key_value_heads": 2, "max_position_embeddings": 256, "rms_norm_eps": 1e-3, "bos_token_id": len(TOKENS),
    "eos_token_id": len(TOKENS) + 1, "pad_token_id": len(TOKENS) + 2,
}  # fmt: skip
_GRANITE = {
    "attention_multiplier": 0.11, "embedding_multiplier": 3.0, "residual_multiplier": 0.22, "logits_scaling": 6.0,
    "tie_word_embeddings": True,
}  # fmt: skip
_DEEPSEEK = {
    "num_key_value_heads": 4, "moe_intermediate_size": 32, "intermediate_size": 96, "kv_lora_rank": 64,
    "q_lora_rank": 32, "qk_nope_head_dim": 32, "qk_rope_head_dim": 8, "v_head_dim": 16, "n_routed_experts": 8,
    "num_local_experts": 8, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1, "routed_scaling_factor": 1.5,
    "rope_parameters": _YARN | {"mscale": 0.707, "mscale_all_dim": 0.707, "beta_fast": 4.0},
}  # fmt: skip
_OWN = {
    "mixtral": {"rope_parameters": {"rope_type": "linear", "rope_theta": 500.0, "factor": 2.0}},
    "granitemoe": _GRANITE,
    "granitemoeshared": _GRANITE | {"shared_intermediate_size": 96, "attention_bias": True},
    "qwen2_moe": {"num_experts": 8, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 96},
    "qwen3_moe": {"moe_intermediate_size": 96, "head_dim": 32, "norm_topk_prob": True, "rope_parameters": _YARN},
    "gpt_oss": {"swiglu_limit": 7.0, "rope_parameters": _YARN | {"truncate": False}},
    "deepseek_v3": _DEEPSEEK,
    "deepseek_v2": _DEEPSEEK | {"q_lora_rank": None, "topk_method": "group_limited_greedy"},
    "olmoe": {"num_experts": 8},
}


_KEYS = {
    "block_count": "num_hidden_layers", "context_length": "max_position_embeddings", "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size", "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads", "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.key_length": "head_dim", "attention.value_length": "head_dim", "attention.scale": "attention_multiplier",
    "attention.sliding_window": "sliding_window", "attention.q_lora_rank": "q_lora_rank",
    "attention.kv_lora_rank": "kv_lora_rank", "rope.dimension_count": "qk_rope_head_dim",
    "expert_count": "num_local_experts", "expert_used_count": "num_experts_per_tok", "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group", "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_intermediate_size", "expert_shared_count": "n_shared_experts",
    "expert_weights_scale": "routed_scaling_factor", "leading_dense_block_count": "first_k_dense_replace",
    "embedding_scale": "embedding_multiplier", "residual_scale": "residual_multiplier", "logit_scale": "logits_scaling",
}  # fmt: skip
_ROPE_KEYS = {
    "freq_base": "rope_theta", "scaling.factor": "factor", "scaling.yarn_beta_fast": "beta_fast",
    "scaling.original_context_length": "original_max_position_embeddings",
}  # fmt: skip
_RENAMINGS = [
    ("model.embed_tokens", "token_embd"), ("model.norm", "output_norm"), ("lm_head", "output"), ("model.layers", "blk"),
    ("input_layernorm", "attn_norm"), ("post_attention_layernorm", "ffn_norm"), ("block_sparse_moe", "mlp"),
    ("self_attn.sinks", "attn_sinks.weight"), ("self_attn.o_proj", "attn_output"), ("_proj_with_mqa", "_mqa"),
    (r"self_attn\.(\w+?)(_proj)?\.", r"attn_\1."), ("layernorm", "norm"),
    ("mlp.gate.e_score_correction_bias", "exp_probs_b.bias"), (r"mlp\.(gate|router)\.", "ffn_gate_inp."),
    ("mlp.shared_expert_gate", "ffn_gate_inp_shexp"), (r"mlp\.shared_experts?\.(\w+)_proj", r"ffn_\1_shexp"),
    ("shared_mlp.input_linear", "ffn_gate_up_shexp"), ("shared_mlp.output_linear", "ffn_down_shexp"),
    (r"mlp\.experts\.(\w+)_proj_bias", r"ffn_\1_exps.bias"), (r"mlp\.experts\.(\w+)_proj", r"ffn_\1_exps.weight"),
    (r"mlp\.(\w+)_proj", r"ffn_\1"),
]  # fmt: skip
# Where a block has its float16 scales, for the types that the gguf package cannot quantize.
_SCALES_AT = {"Q2_K": (80, 82), "Q3_K": (108,), "Q4_K": (0, 2), "Q5_K": (0, 2), "Q6_K": (208,)}


@dataclass
class Draft:
    """Change `keys` and `tensors` at will before writing it.

    Attributes:
        model: plain transformers in float32, with the values that the tensors stand for.
        tensors: each as its array and its type's name.
    """

    model: torch.nn.Module
    keys: dict
    tensors: dict

    def write(self, path, **splitting):
        """Returns the first file. `splitting` is `GGUFWriter`'s split_max_tensors and small_first_shard."""
        return write_gguf(path, self.keys, self.tensors, **splitting)


def write_gguf(path, keys, tensors=(), **options):
    writer = gguf.GGUFWriter(path, keys["general.architecture"], **options)
    for key, value in keys.items():
        if key == "general.alignment":
            writer.add_custom_alignment(value)
        elif key != "general.architecture":
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
    for name, (data, kind) in dict(tensors).items():
        writer.add_tensor(name, data, raw_dtype=gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(Path(path))[0]


def tiny_draft(family="mixtral", types="F32", *, fused=False, split_kv_b=True, **changes):
    """
    Args:
        types: the matrices' type, or a type for each pattern of names, of which the first match counts.
        fused: gate and up are one tensor, and so are q, k and v.
    """
    model = tiny_model(family, **_COMMON | _OWN[family] | changes).requires_grad_(False)
    for name, value in model.state_dict().items():
        if value.ndim == 1:  # ones and zeros would hide a mistake
            value.normal_(float("norm" in name), 0.2)
    tensors, random = {}, np.random.default_rng(0)
    for name, view, shape in _views(model, fused, split_kv_b):
        is_matrix = len(shape) > 1 and name.endswith("weight") and "gate_inp" not in name
        choices = {"": types} if isinstance(types, str) else types | {"": types.get("", "F32")}
        kind = next(kind for pattern, kind in choices.items() if re.search(pattern, name)) if is_matrix else "F32"
        data = _encoded(view.reshape(shape).contiguous().numpy().copy(), kind, random)
        view.copy_(torch.tensor(gguf.dequantize(data, gguf.GGMLQuantizationType[kind])).view(view.shape))
        tensors[name] = data, kind
    for name in [name for name in tensors if fused and ".attn_v." in name]:
        parts = [tensors.pop(name.replace("attn_v", f"attn_{each}")) for each in "qkv"]
        tensors[name.replace("attn_v", "attn_qkv")] = np.concatenate([data for data, _ in parts]), parts[0][1]
    return Draft(model, _keys(model.config, split_kv_b), tensors)


def _encoded(values, name, random):
    kind = gguf.GGMLQuantizationType[name]
    if not name.startswith("IQ") and name not in _SCALES_AT:
        return gguf.quantize(values, kind)
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = random.integers(0, 256, (values.size // weights, size), dtype=np.uint8)

    def with_scale(scale):
        if name == "IQ1_M":  # its scale lies in the top nibbles of the last four words
            bits = int(np.float16(scale).view(np.uint16))
            blocks[:, 49::2] = blocks[:, 49::2] & 15 | np.uint8([(bits >> shift & 15) << 4 for shift in (0, 4, 8, 12)])
        for start in () if name == "IQ1_M" else _SCALES_AT.get(name, (0,)):
            blocks[:, start : start + 2] = np.float16([scale]).view(np.uint8)
        return blocks.reshape(*values.shape[:-1], -1)

    return with_scale(0.05 / np.sqrt(np.mean(gguf.dequantize(with_scale(1), kind) ** 2)))


def _views(model, fused, split_kv_b):
    """The file's tensors as views of the model's, each with the shape that it has in the file."""
    config, family = model.config, model.config.model_type
    for name, value in model.state_dict().items():
        for pattern, replacement in _RENAMINGS:
            name = re.sub(pattern, replacement, name)
        if family == "gpt_oss":
            name = name.replace("ffn_norm", "post_attention_norm")
            value = value.mT if value.ndim == 3 else value
        if name == "output.weight" and config.tie_word_embeddings:
            continue
        if re.search(r"attn_[qk]\.", name) and family.startswith(("mixtral", "granite")):
            heads = config.num_attention_heads if "attn_q" in name else config.num_key_value_heads
            yield name, value.unflatten(0, (heads, 2, -1)).transpose(1, 2), value.shape
        elif "kv_b" in name and split_kv_b:
            by_head = value.unflatten(0, (config.num_attention_heads, -1))
            keys, values = by_head[:, : config.qk_nope_head_dim].mT, by_head[:, config.qk_nope_head_dim :]
            yield name.replace("kv_b", "k_b"), keys, keys.shape
            yield name.replace("kv_b", "v_b"), values, values.shape
        elif "gate_up" in name:
            at = int("exps" in name)
            halves = (
                value.unflatten(1, (-1, 2)).transpose(1, 2) if family == "gpt_oss" else value.unflatten(at, (2, -1))
            )
            if fused and at:
                yield name, halves, value.shape
            else:
                for each, half in zip(("gate", "up"), halves.unbind(at), strict=True):
                    yield name.replace("gate_up", each), half, half.shape
        else:
            yield name, value, value.shape[1:] if "gate_inp_shexp" in name else value.shape


def _keys(config, split_kv_b):
    architecture, rope = ARCHITECTURES[config.model_type], config.rope_parameters
    keys = {key: getattr(config, name, None) for key, name in _KEYS.items()}
    keys |= {f"rope.{key}": rope.get(name) for key, name in _ROPE_KEYS.items()}
    keys["rope.scaling.type"] = rope["rope_type"] != "default" and rope["rope_type"]
    if architecture == "deepseek2":
        lengths = {"key": config.qk_nope_head_dim + config.qk_rope_head_dim, "value": config.v_head_dim}
        keys |= {f"attention.{each}_length{'_mla' * split_kv_b}": length for each, length in lengths.items()}
        if split_kv_b:
            keys["attention.key_length"] = config.kv_lora_rank + config.qk_rope_head_dim
            keys |= {"attention.value_length": config.kv_lora_rank, "attention.head_count_kv": 1}
        keys["expert_gating_func"] = 2 if config.model_type == "deepseek_v3" else 1
        keys["expert_weights_norm"] = config.norm_topk_prob
        keys["rope.scaling.yarn_log_multiplier"] = rope.get("mscale_all_dim", 0) / 10
    own = {f"{architecture}.{key}": value for key, value in keys.items() if value}
    return {"general.architecture": architecture} | own | {
        "tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "qwen2", "tokenizer.ggml.tokens": TOKENS + SPECIAL,
        "tokenizer.ggml.token_type": [1] * len(TOKENS) + [3] * len(SPECIAL), "tokenizer.ggml.merges": MERGES,
        "tokenizer.ggml.bos_token_id": config.bos_token_id, "tokenizer.ggml.eos_token_id": config.eos_token_id,
        "tokenizer.ggml.padding_token_id": config.pad_token_id, "tokenizer.chat_template": TEMPLATE,
    }  # fmt: skip
