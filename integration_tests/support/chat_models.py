"""Tiny random models with a tokenizer and a chat template, for the tests of the server."""

import torch
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

# It writes calls and reasoning as Qwen3 does.
TEMPLATE = """{{ bos_token }}
{%- if tools %}<|turn|>tools {{ tools | tojson }}<|eos|>{% endif %}
{%- for message in messages %}<|turn|>{{ message.role }} {% if message.reasoning_content -%}
<think>{{ message.reasoning_content }}</think>{% endif %}{{ message.content }}
{%- for call in message.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|eos|>
{%- endfor %}{% if add_generation_prompt %}<|turn|>assistant {% if opened %}<think>
{% endif %}{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"""
_MARKS = "<think>", "</think>", "<tool_call>", "</tool_call>"
_OWN = {
    "gpt_oss": {"head_dim": 8, "sliding_window": 8},
    "olmoe": {"num_experts": 4},
    "qwen3_next": {
        "num_experts": 4, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16, "head_dim": 8,
        "layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 8, "linear_value_head_dim": 8,
        "linear_num_key_heads": 2, "linear_num_value_heads": 2,
    },
}  # fmt: skip


def chat_tokenizer(template=TEMPLATE, special=("<|turn|>",), marks=_MARKS, eos="<|eos|>"):
    """A token for each byte, and one for "!" with a newline. It adds a first token, and so does its template."""
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "!\u010a"]
    inner = Tokenizer(models.BPE({piece: number for number, piece in enumerate(pieces)}, [("!", "\u010a")]))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.ByteLevel(False, use_regex=False), decoders.ByteLevel()
    inner.add_special_tokens(["<|bos|>", eos, *special])
    inner.add_tokens([AddedToken(each, normalized=False) for each in marks])
    inner.post_processor = processors.TemplateProcessing("<|bos|> $A", special_tokens=[("<|bos|>", len(pieces))])
    return PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<|bos|>", eos_token=eos, chat_template=template)


def chat_model(family="mixtral", **changes):
    torch.manual_seed(0)
    sizes = {
        "vocab_size": 288, "hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4,
        "num_key_value_heads": 2, "num_local_experts": 4, "num_experts_per_tok": 2, "initializer_range": 0.2,
        "max_position_embeddings": 4096, "bos_token_id": 257, "eos_token_id": 258, "pad_token_id": 258,
    }  # fmt: skip
    config = AutoConfig.for_model(family, **sizes | _OWN.get(family, {}) | changes)
    return AutoModelForCausalLM.from_config(config, experts_implementation="eager").eval()


def plain_text(model, tokenizer, ids, tokens):
    """What plain transformers makes of this prompt alone."""
    prompt = torch.tensor([ids], device=model.device)
    output = model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=tokens, do_sample=False)
    return tokenizer.decode(output[0, len(ids) :], skip_special_tokens=True, clean_up_tokenization_spaces=False)
