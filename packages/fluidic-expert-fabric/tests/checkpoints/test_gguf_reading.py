"""A GGUF file's config and tensors, and what is said of a file that we cannot use."""

import os
import struct
import tracemalloc
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from fluidic_expert_fabric import CheckpointError
from fluidic_expert_fabric._checkpoints._gguf import GgufModel
from fluidic_expert_fabric._experts import PackedWeight
from gguf_files import ARCHITECTURES, tiny_draft
from tiny_models import assert_near, prompt_of

WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1, "num_local_experts": 3}
STACK = "model.layers.0.mlp.experts.gate_up_proj"
VECTOR = np.ones(4, np.float32), "F32"


def opened(path):
    return GgufModel(str(path), None, {})


def read_all(path, config=None):
    file = opened(path)
    return file.tensors(config or file.config())


def plain(tensor):
    return tensor.packed.dequantize() if isinstance(tensor, PackedWeight) else tensor.float()


def assert_reads_as(path, whole, config=None):
    """The weights bit for bit, and the config by the logits that plain transformers makes of both."""
    config = config or opened(path).config()
    tensors, expected = read_all(path, config), whole.state_dict()
    assert tensors.keys() == expected.keys() - ({"lm_head.weight"} if config.tie_word_embeddings else set())
    for name, lazy in tensors.items():
        values, blank = lazy[...], lazy.blank()
        assert torch.equal(plain(values), expected[name]), name
        assert blank.is_meta and (type(blank), blank.dtype) == (type(values), values.dtype)
        assert lazy.shape == blank.shape == values.shape
        if ".experts." in name:
            assert torch.equal(plain(lazy.take([2, 0, 1]).take([0, 2])[...]), expected[name][[2, 1]]), name
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32, experts_implementation="eager").eval()
    model.load_state_dict(expected)
    assert type(model) is type(whole)
    assert_near(model(prompt_of(2)).logits, whole(prompt_of(2)).logits, tolerance=1e-5)


@pytest.mark.quick
@pytest.mark.parametrize("family", ARCHITECTURES)
@pytest.mark.parametrize(("types", "fused"), [("Q8_0", False), ("F32", False), ("Q4_0", True), ("BF16", True)])
def test_a_file_reads_as_the_model_that_it_was_made_of(family, types, fused, tmp_path):
    draft = tiny_draft(family, types, fused=fused)
    path = draft.write(tmp_path / "tiny.gguf")
    assert_reads_as(path, draft.model)
    assert opened(path).config().architectures == [type(draft.model).__name__]
    for name, lazy in read_all(path).items():
        is_matrix = name.endswith(("proj", "proj.weight", "mqa.weight", "linear.weight", "s.weight", "head.weight"))
        assert isinstance(lazy.blank(), PackedWeight) == (is_matrix and types[0] == "Q" and "kv_b" not in name), name


@pytest.mark.parametrize(
    ("family", "gate", "up", "rest"),
    [
        ("mixtral", "Q2_K", "Q3_K", "Q5_K"),
        ("mixtral", "F16", "IQ4_XS", "IQ1_M"),
        ("mixtral", "F16", "BF16", "IQ2_XXS"),
        ("gpt_oss", "MXFP4", "MXFP4", "Q5_1"),
        ("gpt_oss", "IQ3_S", "BF16", "Q4_1"),
    ],
)
def test_each_tensor_has_its_own_type(family, gate, up, rest, tmp_path):
    draft = tiny_draft(family, {"gate_exps": gate, "up_exps": up, "": rest}, **WIDE, head_dim=64)
    assert_reads_as(draft.write(tmp_path / "tiny.gguf"), draft.model)


@pytest.mark.parametrize(
    ("types", "dtype"),
    [("F32", torch.float32), ("F16", torch.float16), ("BF16", torch.bfloat16), ({"attn_v": "Q8_0"}, torch.bfloat16)],
)
def test_the_dtype_follows_the_matrices(types, dtype, tmp_path):
    assert opened(tiny_draft(types=types).write(tmp_path / "tiny.gguf")).config().dtype == dtype


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


def test_taking_an_expert_reads_only_its_bytes_and_no_file_stays_open(tmp_path):
    draft = tiny_draft(types="Q8_0", **WIDE)
    path, descriptors = draft.write(tmp_path / "tiny.gguf"), os.listdir("/proc/self/fd")
    stack = read_all(path)[STACK]
    stack.take([0])[...]  # the first time, imports read files too
    before = bytes_read()
    stack.blank()
    stack.take([1])[...]
    assert 1 <= (bytes_read() - before) / (2 * 256 * 272) < 1.15
    assert stack.first_bytes(9) == draft.tensors["blk.0.ffn_gate_exps.weight"][0].tobytes()[:9]
    assert len(os.listdir("/proc/self/fd")) <= len(descriptors)


def test_a_large_vocabulary_is_not_kept(tmp_path):
    draft = tiny_draft()
    draft.keys["tokenizer.ggml.tokens"] = [f"token {number}" for number in range(30_000)]
    path = draft.write(tmp_path / "tiny.gguf")
    tracemalloc.start()
    try:
        opened(path)
        assert tracemalloc.get_traced_memory()[1] < 500_000
    finally:
        tracemalloc.stop()


def test_any_split_stands_for_all_and_a_missing_or_foreign_one_is_named(tmp_path, monkeypatch):
    draft = tiny_draft(types="Q8_0")
    draft.keys["general.name"] = "tiny"
    draft.write(tmp_path / "tiny.gguf", split_max_tensors=8, small_first_shard=True)
    paths = sorted(tmp_path.iterdir())
    monkeypatch.chdir(tmp_path)
    for file in opened(paths[2].name), GgufModel(str(tmp_path), paths[1].name, {}):
        assert file.paths == list(map(str, paths))
    assert_reads_as(paths[-1], draft.model)
    assert read_all(paths[0])["model.embed_tokens.weight"].paths == (str(paths[1]),)
    paths[1].rename("renamed.gguf")
    for arguments in (str(paths[0]), None), (str(tmp_path), paths[0].name):
        with pytest.raises(CheckpointError, match=rf"no file .*{paths[1].name}.* has 4 splits"):
            GgufModel(*arguments, {})
    with pytest.raises(CheckpointError, match=r"is split 2 of 4.*model-00002-of-00004\.gguf"):
        opened("renamed.gguf")
    (tmp_path / "other").mkdir()
    tiny_draft("granitemoe").write(tmp_path / "other/tiny.gguf", split_max_tensors=8, small_first_shard=True)
    (tmp_path / "other" / paths[1].name).rename(paths[1])
    with pytest.raises(CheckpointError, match="do not belong together"):
        opened(paths[0])


def test_splits_are_found_under_a_hub_name(tmp_path):
    folder = tmp_path / "models--someone--tiny" / "snapshots" / ("a" * 40) / "Q8_0"
    folder.mkdir(parents=True)
    first = tiny_draft().write(folder / "tiny.gguf", split_max_tensors=16)
    keywords = {"cache_dir": tmp_path, "revision": "a" * 40, "local_files_only": True}
    assert GgufModel("someone/tiny", f"Q8_0/{first.name}", keywords).paths == sorted(map(str, folder.iterdir()))


def test_another_alignment_is_followed(tmp_path):
    draft = tiny_draft()
    draft.keys["general.alignment"] = 4096
    assert_reads_as(draft.write(tmp_path / "tiny.gguf"), draft.model)


@pytest.mark.parametrize("key", ["expert_gating_func", "expert_group_count", "expert_group_used_count"])
def test_deepseeks_routing_is_never_guessed(key, tmp_path):
    draft = tiny_draft("deepseek_v3")
    del draft.keys[f"deepseek2.{key}"]
    path = draft.write(tmp_path / "tiny.gguf")
    with pytest.raises(CheckpointError, match=f"lacks the key deepseek2.{key}.*config="):
        opened(path).config()
    assert_reads_as(path, draft.model, draft.model.config)


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ((7168, 256, 129280), ("deepseek_v3", 8, 4, None)),
        ((7168, 384, 163840), ("deepseek_v3", 1, 1, 1)),
        ((5120, 160, 102400), ("deepseek_v2", 8, 3, None)),
    ],
)
def test_an_old_file_of_a_published_deepseek_gets_that_models_values(sizes, expected, tmp_path):
    draft = tiny_draft(expected[0])
    draft.keys = {
        key: value for key, value in draft.keys.items() if not any(map(key.count, ("gating", "group", "beta")))
    }
    draft.keys |= {"deepseek2.embedding_length": sizes[0], "deepseek2.expert_count": sizes[1]}
    draft.tensors["token_embd.weight"] = np.zeros((sizes[2], 1), np.float32), "F32"
    config = opened(draft.write(tmp_path / "tiny.gguf")).config()
    assert (config.model_type, config.n_group, config.topk_group, config.rope_parameters.get("beta_fast")) == expected


def test_layers_beyond_the_config_and_strangers_keep_their_names(tmp_path):
    draft = tiny_draft("deepseek_v3")
    draft.keys |= {"deepseek2.block_count": 3, "deepseek2.nextn_predict_layers": 1}
    extra = dict.fromkeys(["blk.2.attn_norm.weight", "blk.2.nextn.enorm.weight", "blk.0.notes", "notes"], VECTOR)
    draft.tensors |= extra
    assert read_all(draft.write(tmp_path / "tiny.gguf")).keys() == draft.model.state_dict().keys() | extra.keys()


@pytest.mark.parametrize(
    ("family", "keys", "tensors", "message"),
    [
        ("mixtral", {"general.architecture": "gemma3"}, {}, "architecture gemma3.*granitemoe.*quantize="),
        ("mixtral", {"general.type": "adapter"}, {}, "holds an adapter"),
        ("mixtral", {"llama.expert_count": None}, {}, "no experts"),
        ("mixtral", {"llama.embedding_length": None}, {}, "lacks the key llama.embedding_length.*config="),
        ("mixtral", {"llama.attention.head_count": [4, 2]}, {}, "head_count in .* is not one int"),
        ("mixtral", {"llama.attention.head_count": 0}, {}, "head_count to 0"),
        ("mixtral", {"llama.block_count": 2**31}, {}, "block_count to 2147483648"),
        ("mixtral", {"llama.rope.scaling.type": "longrope"}, {}, "rope.scaling.type to 'longrope'"),
        ("mixtral", {"llama.rope.dimension_count": 8}, {}, "rope.dimension_count to 8"),
        ("mixtral", {"llama.attention.head_count_kv": 3}, {}, r"attn_k.weight has the shape \[32, 64\].*heads"),
        ("mixtral", {"prism.hadamard.version": 1}, {}, "prism.hadamard.version.*rotation"),
        ("mixtral", {}, {"rope_freqs.weight": VECTOR}, "rope_freqs.weight, which changes the result"),
        ("mixtral", {}, {"blk.1.attn_q.bias": VECTOR}, "blk.1.attn_q.bias, which changes the result"),
        ("mixtral", {}, {"blk.1.ffn_up_exps.scale": VECTOR}, "ffn_up_exps.scale, which changes the result"),
        ("mixtral", {}, {"blk.1.ffn_up_exps.weight": None}, "lacks ffn_up_exps.weight beside blk.1.ffn_gate_exps"),
        ("mixtral", {}, {"blk.1.ffn_up_exps.weight": VECTOR}, r"up_exps.weight has the shape \[4\]"),
        ("mixtral", {}, {"token_embd.weight": None}, "no tensor token_embd.weight"),
        ("mixtral", {}, {"output.weight": (np.zeros((2, 54), np.uint8), "TQ1_0")}, "output.weight .* type TQ1_0"),
        ("deepseek_v3", {"deepseek2.attention.temperature_scale": 0.1}, {}, "temperature_scale to 0.1"),
        ("deepseek_v3", {"deepseek2.expert_gating_func": 4}, {}, "expert_gating_func to 4"),
        ("deepseek_v2", {"deepseek2.expert_weights_norm": True}, {}, "expert_weights_norm to True"),
        ("deepseek_v2", {}, {"blk.1.exp_probs_b.bias": VECTOR}, "exp_probs_b.bias, which changes the result"),
        ("deepseek_v3", {}, {"blk.0.attn_v_b.weight": VECTOR}, "does not fit blk.0.attn_v_b.weight"),
    ],
)
def test_what_we_cannot_follow_is_refused_by_name(family, keys, tensors, message, tmp_path):
    draft = tiny_draft(family)
    draft.keys = {key: value for key, value in (draft.keys | keys).items() if value is not None}
    draft.tensors = {name: value for name, value in (draft.tensors | tensors).items() if value is not None}
    with pytest.raises(CheckpointError, match=message):
        read_all(draft.write(tmp_path / "tiny.gguf"))


def test_a_config_of_another_family_is_refused(tmp_path):
    with pytest.raises(CheckpointError, match="architecture llama, but the config is of a qwen3_moe"):
        read_all(tiny_draft().write(tmp_path / "tiny.gguf"), AutoConfig.for_model("qwen3_moe"))


def after(name, skipped, code, value):
    """Changes a number that lies so many bytes after a name in the header."""

    def change(data):
        start = data.index(name) + len(name) + skipped
        return data[:start] + struct.pack(code, value) + data[start + struct.calcsize(code) :]

    return change


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (after(b"blk.1.attn_v.weight", 20, "<I", 156), r"blk\.1\.attn_v\.weight in .* the type 156, of a fork"),
        (after(b"blk.1.attn_v.weight", 4, "<Q", 48), r"blk\.1\.attn_v\.weight .* 48 weights.*Q8_0's blocks of 32"),
        (after(b"blk.1.attn_v.weight", 12, "<Q", 2**60), r"blk\.1\.attn_v\.weight ends at byte"),
        (after(b"blk.1.attn_v.weight", 12, "<Q", 33), r"overlaps blk\.1\.attn_v\.weight"),
        (after(b"blk.1.attn_v.weight", 0, "<I", 2**31), "2147483648 as the number of a tensor's dimensions"),
        (after(b"tokenizer.ggml.tokens", 8, "<Q", 2**40), "1099511627776 as the length of a list"),
        (after(b"tokenizer.ggml.tokens", 16, "<Q", 2**63), "as the length of a text"),
        (after(b"tokenizer.ggml.tokens", 0, "<I", 99), "unknown kind 99"),
        (after(b"GGUF", 4, "<Q", 2**62), "as the number of tensors"),
        (after(b"GGUF", 0, ">I", 3), "is big-endian"),
        (after(b"GGUF", 0, "<I", 1), "has GGUF version 1"),
        (lambda data: data[:24] + bytes(len(data)), "an empty name"),
        (lambda data: data[:-40], "truncated or damaged .* ends at byte.*Download"),
        (lambda data: data[:1000], "truncated or damaged .*header"),
        (lambda data: b"", "truncated or damaged"),
        (lambda data: b"<!DOCTYPE html>", "not a GGUF file: it starts with b'<!DO'"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git-lfs pointer.*git lfs pull"),
    ],
)
def test_a_damaged_file_is_refused_with_the_cause(change, message, tmp_path):
    path = tiny_draft(types="Q8_0").write(tmp_path / "tiny.gguf")
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(CheckpointError, match=message):
        read_all(path)


def test_no_changed_byte_of_the_header_gives_another_error(tmp_path):
    draft = tiny_draft("gpt_oss", "Q8_0", num_hidden_layers=1)
    draft.keys = {key: value for key, value in draft.keys.items() if not isinstance(value, list)}
    path, random = draft.write(tmp_path / "tiny.gguf"), np.random.default_rng(0)
    data, end = path.read_bytes(), gguf.GGUFReader(path).data_offset
    for place in random.choice(end, 400, replace=False):
        path.write_bytes(data[:place] + bytes([data[place] ^ 1 << random.integers(8)]) + data[place + 1 :])
        try:
            for lazy in read_all(path).values():
                assert len(lazy.first_bytes(1)) == 1
        except CheckpointError:
            pass
