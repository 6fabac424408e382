"""Models loaded from GGUF files behave as plain transformers does on the dequantized weights."""

import pytest
import torch
from transformers import AutoModelForCausalLM

import fluidic_expert_fabric as fef
from gguf_files import ARCHITECTURES, tiny_draft
from jobs import FAMILIES, on_ranks
from tiny_models import assert_native_if_covered, assert_same_model


def load_and_compare(rank, path, whole, **keywords):
    model, report = fef.from_pretrained(
        path, device="cpu", step_timeout=60, dtype=torch.float32, output_loading_info=True, **keywords
    )
    try:
        assert not any(report.values())
        assert type(model) is type(whole)
        assert_native_if_covered(model)
        assert_same_model(model, whole, rank)
    finally:
        fef.close(model)
    return model


def compare_all(rank, folder, families):
    for family in families:
        whole = AutoModelForCausalLM.from_pretrained(folder / family, experts_implementation="eager")
        load_and_compare(rank, folder / f"{family}.gguf", whole)


@pytest.mark.parametrize(("ranks", "families"), [(1, list(ARCHITECTURES)), (3, FAMILIES)])
def test_every_family_matches_transformers(ranks, families, tmp_path):
    for family in families:
        draft = tiny_draft(
            family, {"down_exps": "Q5_0", "exps": "MXFP4" if family == "gpt_oss" else "Q4_0", "": "Q8_0"}
        )
        draft.write(tmp_path / f"{family}.gguf")
        draft.model.save_pretrained(tmp_path / family)
    on_ranks(ranks, compare_all, tmp_path, families)


@pytest.mark.quick
def test_a_tied_qwen3_uses_its_embedding_as_the_head_and_its_top_k_weights_sum_to_1(tmp_path):
    draft = tiny_draft("qwen3_moe", "Q8_0", tie_word_embeddings=True)
    assert "output.weight" not in draft.tensors and not any("weights_norm" in key for key in draft.keys)
    model = load_and_compare(0, draft.write(tmp_path / "tiny.gguf"), draft.model)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    _, weights, _ = model.model.layers[0].mlp.gate(torch.randn(5, 64))
    torch.testing.assert_close(weights.sum(-1), torch.ones(5))


@pytest.mark.parametrize("types", ["F32", "Q8_0"])
def test_deepseek_loads_with_kv_b_whole_or_in_two_parts(types, tmp_path):
    for split in (False, True):
        draft = tiny_draft("deepseek_v3", types, split_kv_b=split, kv_lora_rank=512, qk_rope_head_dim=64)
        assert draft.keys["deepseek2.attention.key_length"] == (576 if split else 96)
        load_and_compare(0, draft.write(tmp_path / f"{split}.gguf"), draft.model)


def test_a_deepseek_file_without_its_routing_asks_for_a_config_and_then_loads(tmp_path):
    draft = tiny_draft("deepseek_v3", "Q8_0")
    draft.keys = {key: value for key, value in draft.keys.items() if "gating" not in key and "group" not in key}
    path = draft.write(tmp_path / "tiny.gguf")
    with pytest.raises(fef.CheckpointError, match="config="):
        fef.from_pretrained(path)
    load_and_compare(0, path, draft.model, config=draft.model.config)


def test_an_old_mixtral_with_a_tensor_for_each_expert_loads(tmp_path):
    draft = tiny_draft("mixtral", "Q4_0")
    for name in [name for name in draft.tensors if "_exps" in name]:
        stack, kind = draft.tensors.pop(name)
        draft.tensors |= {name.replace("_exps", f".{number}"): (data, kind) for number, data in enumerate(stack)}
    load_and_compare(0, draft.write(tmp_path / "tiny.gguf"), draft.model)
    del draft.tensors["blk.1.ffn_up.3.weight"]
    with pytest.raises(fef.CheckpointError, match=r"lacks blk\.1\.ffn_up\.3\.weight"):
        fef.from_pretrained(draft.write(tmp_path / "lacking.gguf"))


def test_matrices_that_we_fuse_may_differ_in_type(tmp_path):
    types = {"gate_exps|attn_q": "Q4_K", "up_exps": "Q6_K", "attn_k": "Q8_0", "attn_v": "F16"}
    draft = tiny_draft("mixtral", types, hidden_size=256, num_hidden_layers=1)
    load_and_compare(0, draft.write(tmp_path / "tiny.gguf"), draft.model)


def test_splits_load_from_a_folder_though_the_first_holds_no_tensor(tmp_path):
    draft = tiny_draft("granitemoe", "Q8_0")
    first = draft.write(tmp_path / "tiny.gguf", split_max_tensors=4, small_first_shard=True)
    load_and_compare(0, tmp_path, draft.model, gguf_file=first.name)
    for tokenizer in fef.load_tokenizer(first), fef.load_tokenizer(tmp_path, gguf_file=first.name):
        assert tokenizer.tokenize("<|im_start|>in the") == ["<|im_start|>", "in", "Ġthe"]


def test_the_tokenizer_takes_transformers_keywords(tmp_path):
    tiny_draft("granitemoe").write(tmp_path / "model.gguf")
    tokenizer = fef.load_tokenizer(tmp_path, gguf_file="model.gguf", padding_side="left", chat_template="hello")
    assert (tokenizer.padding_side, tokenizer.chat_template) == ("left", "hello")
