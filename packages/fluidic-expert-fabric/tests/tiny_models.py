"""Tiny random models, and the check that a sharded one behaves as the whole one does."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import fluidic_expert_fabric as fef

NATIVE = "deepseek_v3", "gpt_oss", "granitemoe", "mixtral", "qwen3_moe"
_COMMON = {
    "vocab_size": 128, "hidden_size": 32, "intermediate_size": 24, "num_hidden_layers": 3, "num_attention_heads": 4,
    "num_key_value_heads": 4, "num_experts_per_tok": 2, "initializer_range": 0.2, "eos_token_id": None,
    "bos_token_id": None, "pad_token_id": 0,
}  # fmt: skip
_OWN = {
    "deepseek_v3": {
        "n_routed_experts": 8, "moe_intermediate_size": 20, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1,
        "kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 8,
    },
    "qwen3_moe": {"num_experts": 8, "moe_intermediate_size": 20},
    "gpt_oss": {"num_local_experts": 8, "head_dim": 8, "sliding_window": 4, "swiglu_limit": 1.0},
    "llama4_text": {"num_local_experts": 8, "head_dim": 8, "intermediate_size_mlp": 28, "moe_layers": [0, 2]},
    "llama": {},
}  # fmt: skip


def tiny_model(family="mixtral", **changes):
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **_COMMON | _OWN.get(family, {"num_local_experts": 8}) | changes)
    model = AutoModelForCausalLM.from_config(config, experts_implementation="eager").eval()
    for name, weight in model.named_parameters():
        if name.endswith("proj_bias"):  # they start as zeros, which would hide a mistake
            torch.nn.init.normal_(weight, std=0.2)
    return model


def prompt_of(rank):
    return torch.randint(1, 128, (1 + rank % 2, 5 + 4 * rank), generator=torch.Generator().manual_seed(rank))


def assert_same_model(model, whole, rank):
    """Each rank has its own prompt and length, and stops after 2, 5 or 9 new tokens."""
    prompt = prompt_of(rank).to(whole.device)
    expected = whole(prompt).logits.detach()
    for gradients in (False, True):  # served, and in step
        with torch.set_grad_enabled(gradients):
            logits = model(prompt).logits.detach()
        torch.testing.assert_close(logits, expected, rtol=0, atol=1e-4 * expected.abs().max().item())
    assert_generates_alike(model, whole, rank)


def assert_native_if_covered(model):
    stats = fef.stats(model)
    assert stats.native == (model.config.model_type in NATIVE), stats.why_not_native


def assert_generates_alike(model, whole, seed, **settings):
    prompt = prompt_of(seed).to(whole.device)
    settings = {"max_new_tokens": (2, 5, 9)[seed % 3], "do_sample": False} | settings
    assert torch.equal(model.generate(prompt, **settings), whole.generate(prompt, **settings))


def assert_near(actual, expected, name="", tolerance=1e-4):
    """Relative to the largest value."""
    scale = expected.abs().max().item() if expected.numel() else 0
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * scale, msg=lambda text: f"{name}: {text}")
