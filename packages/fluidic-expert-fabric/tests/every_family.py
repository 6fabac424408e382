"""A tiny model of each family that the installed transformers has on its experts hook."""

import copy
import importlib
import inspect
import re
from pathlib import Path

import torch
import transformers

_EXPERTS, _TOP_K = 8, 3

# Each config takes those of these fields that it has.
_SMALL = {
    "vocab_size": 128, "hidden_size": 32, "intermediate_size": 24, "moe_intermediate_size": 20, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 8, "pad_token_id": 0, "bos_token_id": None,
    "eos_token_id": None, "initializer_range": 0.2, "first_k_dense_replace": 0, "num_dense_layers": 0, "n_group": 1,
    "topk_group": 1, "kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 8,
    "shared_expert_intermediate_size": 12, "shared_intermediate_size": 12, "swiglu_limit": 1.0,
    "max_position_embeddings": 64, "index_n_heads": 2, "index_head_dim": 8, "linear_key_head_dim": 8,
    "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 2, "linear_head_dim": 8,
    "linear_num_heads": 2, "unpadded_vocab_size": 128, "swa_num_attention_heads": 4, "swa_num_key_value_heads": 4,
    "swa_head_dim": 8, "n_shared_experts": 1, "mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 8,
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"], _EXPERTS),
    **dict.fromkeys(["num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k", "num_experts_per_token"], _TOP_K),
}  # fmt: skip
_SPARSE = {"mlp_layer_types": ["sparse"] * 2}
_OWN = {
    "beam": _SPARSE,
    "deepseek_ocr2": _SPARSE,
    "deepseek_v4": {"o_groups": 2, "o_lora_rank": 8, "mlp_layer_types": ["hash_moe", "moe"]},
    "ergo": {"first_dense_intermediate_size": 24},
    "ernie4_5_vl_moe": {"moe_intermediate_size": [20, 12], "rope_parameters": {"mrope_section": [1, 1, 2]}},
    "flint": {"mlp_only_layers": [0]},
    "gemma4": {"enable_moe_block": True, "vocab_size_per_layer_input": 128, "hidden_size_per_layer_input": 8},
    "glm4v_moe": {"rope_parameters": {"mrope_section": [1, 1, 0]}},
    "glm5_next": {"qk_rope_head_dim": 0} | _SPARSE,
    "hy_v4_vl": {"rope_parameters": {"mrope_section": [1, 1, 0]}},
    "inkling2_loop": {
        "num_hidden_layers": 3, "loop_layer_index_start": 1, "loop_layer_index_end": 2,
        "n_layers_per_attn_res_block": 1,
    },
    "kolibri1_1": {"head_dim": 16, "index_num_heads": 1, "mlp_only_layers": []},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "longcat_flash": {
        "num_layers": 1, "head_dim": 4, "ffn_hidden_size": 24, "expert_ffn_hidden_size": 20, "zero_expert_num": 4,
    },
    "mimo_v2_flash": {"num_key_value_heads": 2, "head_dim": 12},
    "muse_spark": {"moe_hidden_size": 16},
    "nemotron_h": {
        "layers_block_type": ["attention", "moe"], "moe_shared_expert_intermediate_size": 12, "moe_latent_size": 16,
    },
    "phimoe": {"num_experts_per_tok": 2},  # its router takes two, whatever this says
    "qwen3_omni_moe": {"shared_expert_intermediate_size": 12},
    "step3p7": {"share_expert_dim": 12, "swiglu_limits": [1.0, 0], "sliding_window": 4} | _SPARSE,
    "zaya": {"num_experts_per_tok": 1},
}  # fmt: skip
_CLASSES = {"qwen3_omni_moe": ["Qwen3OmniMoeThinkerTextModel", "Qwen3OmniMoeTalkerModel"]}


def hooked_classes():
    """The names of the experts classes on the hook, by family. Read from the sources, which is quick."""
    found = {}
    for path in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py")):
        if b"@use_experts_implementation" in (source := path.read_bytes()):
            # With ^ in place of \n, the search takes many times as long.
            names = re.findall(rb"\n@use_experts_implementation.*?\nclass (\w+)", source, re.S)
            found[path.parent.name] = [name.decode() for name in names]
    return found


def tiny_models_of(family):
    """Its causal LM, or else its text model, or else its base model. With the same weights in every process."""
    modeling = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    public = [name for name in modeling.__all__ if "PreTrained" not in name]
    names = [name for end in ("ForCausalLM", "TextModel", "Model") for name in public if name.endswith(end)]
    return [_build(getattr(modeling, name), _OWN.get(family, {})) for name in _CLASSES.get(family, names[:1])]


def output_of(model, seed):
    """The logits or last hidden states, for a batch whose shape and tokens depend on `seed`."""
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(1, 128, (1 + seed, 7 + 2 * seed), generator=generator)
    if "Talker" in type(model).__name__:  # which has no text embedding
        embeddings = torch.randn(*ids.shape, 32, generator=generator)
        return model(inputs_embeds=embeddings.to(model.device), use_cache=False)[0]
    return model(ids.to(model.device), use_cache=False)[0]


def _build(model_class, own):
    fields = inspect.signature(model_class.config_class).parameters
    small = {key: value for key, value in _SMALL.items() if key in fields}
    config = model_class.config_class(**small | copy.deepcopy(own))
    torch.manual_seed(0)
    model = model_class._from_config(config, experts_implementation="eager", attn_implementation="eager")
    with torch.no_grad():
        # Many routers, biases and norms start as constants, which would hide a mistake. Some experts start unset.
        for name, weight in model.named_parameters():
            if weight.ndim == 3 and ".experts." in name:
                weight.normal_(std=0.2)
            elif weight.is_floating_point() and weight.min() == weight.max():
                weight += torch.randn_like(weight) / 5
    return model.eval()
