"""Loading checkpoints that are published quantized, and saving packed models."""

import json
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import every_family
import fluidic_expert_fabric as fef
import packed_files
from fluidic_expert_fabric._checkpoints import load_weights
from fluidic_expert_fabric._experts import expanded, memory_of
from fp8_files import FILE
from jobs import on_ranks
from packed_files import WIDE, expanded_copy, formats_in
from pim_moe_core.torch import quantize
from saved import assert_holds_its_share, assert_identical, change_one_value, edit_json
from tiny_models import assert_native_if_covered, assert_near, assert_same_model, prompt_of, tiny_model

# How each is written, and the formats in which it must stay.
PUBLISHED = {
    "gpt-oss": (packed_files.gpt_oss, {"mxfp4"}),
    "V4": (packed_files.deepseek_v4, {"mxfp4", "fp8"}),
    "Kimi": (packed_files.kimi, {"int4"}),
    "fp16 scales": (partial(packed_files.kimi, scales=torch.float16), {"q4_0"}),
    "groups of 64": (partial(packed_files.kimi, group=64, scales=torch.float32), {"int4_f32"}),
    "8 bits by row": (partial(packed_files.kimi, bits=8, group=None), {"int8"}),
    "8 bits, fp32 scales": (partial(packed_files.kimi, bits=8, scales=torch.float32), {"int8_f32"}),
    "a layer ignored": (partial(packed_files.kimi, ignored=r"layers\.1\."), {"int4"}),
    "a layer in bf16": (partial(packed_files.kimi, ignored=r"layers\.1\.", kept=torch.bfloat16), {"int4"}),
    "an expert ignored": (partial(packed_files.kimi, ignored=r"1\.mlp.experts\.3\.up"), {"int4"}),
}
load = partial(fef.from_pretrained, device="cpu", step_timeout=60, dtype=torch.float32)
load_plain = partial(AutoModelForCausalLM.from_pretrained, dtype=torch.float32, experts_implementation="eager")


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    folder = tmp_path_factory.mktemp("published")
    for name, (write, _) in PUBLISHED.items():
        write(folder / name)
    return folder


def settings_of(folder):
    return json.loads((folder / "config.json").read_text()).get("quantization_config", {})


def load_each(rank, published, saved):
    for name, (_, formats) in PUBLISHED.items():
        model, report = load(published / name / "packed", output_loading_info=True)
        whole = load_plain(published / name / "plain")
        assert not any(report.values()) and set(formats_in(model).values()) == formats, name
        assert_holds_its_share(model, whole)
        assert_native_if_covered(model)
        assert_same_model(model, whole, rank)
        fef.save_pretrained(model, saved / name)
        fef.close(model)


@pytest.mark.quick
@pytest.mark.parametrize("ranks", [1, 3])
def test_published_layouts_stay_packed_match_transformers_and_are_saved_as_they_came(ranks, published, tmp_path):
    on_ranks(ranks, load_each, published, tmp_path)
    for name in PUBLISHED:
        before = published / name / "packed"
        assert settings_of(tmp_path / name)["quant_method"] == settings_of(before)["quant_method"], name
        assert_holds_its_share(load(tmp_path / name), load_plain(published / name / "plain"))
    for name in "gpt-oss", "Kimi", "fp16 scales", "a layer ignored":
        assert_identical(load_file(tmp_path / name / FILE), load_file(published / name / "packed" / FILE))
    with torch.no_grad():
        theirs, plain = (
            load_plain(folder)(prompt_of(0)).logits for folder in (tmp_path / "V4", published / "V4/plain")
        )
    assert_near(theirs, plain)
    assert load_file(tmp_path / "V4" / FILE).keys() == load_file(published / "V4/packed" / FILE).keys()


@pytest.mark.parametrize("name", ["gpt-oss", "V4", "Kimi"])
def test_quantize_false_gives_an_ordinary_model_and_bfloat16_is_near(name, published):
    model, whole = load(published / name / "packed", quantize=False), load_plain(published / name / "plain")
    assert not formats_in(model)
    assert_identical(model.state_dict(), whole.state_dict())
    model(prompt_of(0)).logits.sum().backward()
    packed = load(published / name / "packed", dtype=torch.bfloat16)
    plain = load(published / name / "plain", dtype=torch.bfloat16)
    assert_holds_its_share(packed, plain)
    assert fef.stats(packed).expert_bytes < 0.35 * fef.stats(plain).expert_bytes
    experts = [next(part for key, part in each.named_modules() if key.endswith(".experts")) for each in (packed, plain)]
    inputs = torch.randn(9, model.config.hidden_size).bfloat16(), torch.randint(8, (9, 2)), torch.rand(9, 2)
    with torch.no_grad():
        assert_near(*(each(*inputs) for each in experts), tolerance=2**-5)


# The family, the keywords, and the method under which the model must be saved.
SAVED = [
    ("mixtral", {"quantize": "int4"}, "compressed-tensors"),
    ("qwen3_moe", {"quantize": "int8"}, "compressed-tensors"),
    ("gpt_oss", {"quantize": "mxfp4"}, "mxfp4"),
    ("deepseek_v3", {"quantize": "fp8"}, "fp8"),
    ("mixtral", {"quantize": "mxfp4"}, "fluidic"),
    ("mixtral", {"quantize": "fp8"}, "fluidic"),  # its gate ends inside a block
    ("granitemoe", {"quantize": "int4", "quantize_dense": "int8"}, "fluidic"),
    ("gpt_oss", {"quantize": "int4", "quantize_dense": "fp8"}, "fluidic"),
    ("llama4_text", {"quantize": "int8", "quantize_dense": "mxfp4"}, "fluidic"),
    ("deepseek_v3", {"quantize_dense": "int4"}, "fluidic"),
]


def model_to_save(family):
    sizes = {"hidden_size": 128, "moe_intermediate_size": 128, "tie_word_embeddings": family == "granitemoe"}
    return tiny_model(family, **WIDE | sizes)


def quantize_and_save(rank, folder):
    for number, (family, keywords, _) in enumerate(SAVED):
        model = load(folder / family, replicas=1 + number % 2, **keywords)
        fef.save_pretrained(model, folder / str(number), max_shard_size="300KB")
        fef.close(model)


def load_saved(rank, folder):
    for number, (family, keywords, _) in enumerate(SAVED):
        model, again = load(folder / str(number)), fef.shard(model_to_save(family), **keywords)
        assert formats_in(model) == formats_in(again) != {}, number
        assert_identical(*({name: memory_of(each) for name, each in one.named_parameters()} for one in (model, again)))
        for weight in again.parameters():
            memory_of(weight).zero_()
        load_weights(again, folder / str(number))
        with torch.no_grad():
            assert torch.equal(model(prompt_of(rank)).logits, again(prompt_of(rank)).logits)
        for each in model, again:
            fef.close(each)


def test_a_saved_packed_model_loads_bit_for_bit_on_other_ranks_and_in_transformers(tmp_path):
    for family in {family for family, *_ in SAVED}:
        model_to_save(family).save_pretrained(tmp_path / family)
    on_ranks(3, quantize_and_save, tmp_path)
    on_ranks(2, load_saved, tmp_path)
    for number, (_, _, method) in enumerate(SAVED):
        folder = tmp_path / str(number)
        assert settings_of(folder)["quant_method"] == method, number
        if method == "fluidic":
            with pytest.raises(RuntimeError, match="mismatched"):
                load_plain(folder)
            continue
        with torch.no_grad():
            expected = load(folder)(prompt_of(0)).logits
            # transformers rounds the weights of some layouts to bfloat16.
            theirs = torch.nn.Module.float(load_plain(folder))
            assert_near(theirs(prompt_of(0)).logits, expected, str(number), 0.05)


@pytest.mark.parametrize("family", ["granitemoe", "hy_v3", "cohere2_moe", "phimoe", "deepseek_v4", "zaya"])
def test_transformers_reads_a_published_layout_rightly_or_raises_for_ours(family, tmp_path, monkeypatch):
    """These store their experts as stacks, rename their dense layers, or tie their head."""
    for key in "hidden_size", "intermediate_size", "moe_intermediate_size":
        monkeypatch.setitem(every_family._SMALL, key, 128)
    for format in "int8", "fp8":
        model = fef.shard(every_family.tiny_models_of(family)[0], quantize=format)
        fef.save_pretrained(model, tmp_path)
        assert (settings_of(tmp_path)["quant_method"] == "fluidic") == (family in ("granitemoe", "zaya"))
        if family in ("granitemoe", "zaya"):
            with pytest.raises(RuntimeError, match="mismatched"):
                load_plain(tmp_path)
        else:
            with torch.no_grad():
                theirs = torch.nn.Module.float(load_plain(tmp_path))
                assert_near(theirs(prompt_of(0)).logits, model(prompt_of(0)).logits, format, 0.05)


def test_a_tall_matrix_is_quantized_in_bands_and_still_checked(tmp_path):
    whole = tiny_model(**WIDE, vocab_size=9000)
    fef.save_pretrained(fef.shard(whole), tmp_path)
    for format in "fp8", "int8":
        assert torch.equal(
            load(tmp_path, quantize_dense=format).lm_head.weight.packed.data,
            quantize(whole.lm_head.weight, format).data,
        )
    change_one_value(tmp_path / FILE, "lm_head")
    with pytest.raises(fef.CheckpointError, match=r"lm_head\.weight does not match the checksum"):
        load(tmp_path, quantize_dense="int8")


def test_a_published_layout_gives_way_to_ours_when_asked_for_the_names_in_memory(published, tmp_path):
    model = load(published / "Kimi/packed")
    with pytest.raises(fef.FabricError, match=r"Call fef\.save_pretrained"):
        model.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())
    fef.save_pretrained(model, tmp_path, save_original_format=False)
    assert settings_of(tmp_path)["quant_method"] == "fluidic"
    assert_holds_its_share(load(tmp_path), expanded_copy(fef.unshard(model)))
    with pytest.raises(fef.FabricError, match=r"after fef\.shard"):
        model.save_pretrained(tmp_path)
    assert settings_of(tmp_path)["quant_method"] == "fluidic"
    change_one_value(tmp_path / FILE, "experts.down_proj")
    with pytest.raises(fef.CheckpointError, match="down_proj does not match the checksum"):
        load(tmp_path)


def test_kimi_runs_without_its_own_code_also_when_that_is_trusted(published):
    assert type(load(published / "Kimi/packed", trust_remote_code=True)).__name__ == "DeepseekV3ForCausalLM"


def test_a_packed_checkpoint_can_be_quantized_again(published):
    model, plain = (load(published / "gpt-oss" / name, quantize="int8") for name in ("packed", "plain"))
    assert set(formats_in(model).values()) == {"int8"}
    assert_identical(*([expanded(weight) for weight in each.parameters()] for each in (model, plain)))
    with pytest.raises(fef.CheckpointError, match="is packed as int8, and there it is not"):
        load_weights(model, published / "gpt-oss/packed")


def grouped(layout="pack-quantized", **weights):
    group = {"weights": {"num_bits": 4, "group_size": 32, "symmetric": True} | weights}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": {"group_0": group}}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "gptq", "bits": 4}, "quantized with GPTQ"),
        ({"quant_method": "awq"}, "quantized with AWQ"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "quantized with NVFP4"),
        (grouped("nvfp4-pack-quantized"), "quantized with NVFP4"),
        (grouped("float-quantized"), "format 'float-quantized'"),
        (grouped(symmetric=False), "asymmetric"),
        (grouped(num_bits=3), "3 bits in groups of 32"),
        (grouped(group_size=16), "4 bits in groups of 16"),
        (grouped() | {"transform_config": {"config_groups": {}}}, "rotations"),
        ({"quant_method": "compressed-tensors"}, "no config_groups"),
        ({"load_in_4bit": True}, "an unnamed method"),
        ({"quant_method": "fp8", "weight_block_size": None}, "weight_block_size is None"),
    ],
)
def test_other_quantizations_are_refused_by_name(settings, message, tmp_path):
    tiny_model().config.save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", quantization_config=settings)
    with pytest.raises(ValueError, match=f"{message}.*Use an unquantized, GGUF"):
        load(tmp_path)


EXPERT = "model.layers.1.mlp.experts.2.down_proj.weight"
BLOCKS = "model.layers.0.mlp.experts.down_proj"


@pytest.mark.parametrize(
    ("name", "key", "change", "message"),
    [
        ("Kimi", f"{EXPERT}_scale", None, f"lacks {EXPERT}_scale"),
        ("Kimi", f"{EXPERT}_shape", None, f"lacks {EXPERT}_shape"),
        ("Kimi", f"{EXPERT}_packed", None, f"{EXPERT}"),
        ("Kimi", f"{EXPERT}_scale", lambda old: old[:, :1], rf"{EXPERT}_scale has the shape \[64, 1\]"),
        ("Kimi", f"{EXPERT}_scale", lambda old: old.long(), f"{EXPERT}_scale holds scales in torch.int64"),
        ("Kimi", f"{EXPERT}_shape", lambda old: old * 2, f"{EXPERT}_packed is .* fits neither"),
        ("Kimi", f"{EXPERT}_g_idx", lambda old: torch.zeros(64), f"{EXPERT}_g_idx belongs to"),
        ("gpt-oss", f"{BLOCKS}_scales", None, f"lacks {BLOCKS}_scales"),
        ("gpt-oss", f"{BLOCKS}_blocks", lambda old: old[..., :8], f"{BLOCKS}_scales has the shape"),
    ],
)
def test_a_damaged_checkpoint_names_the_tensor(name, key, change, message, published, tmp_path):
    tensors = load_file(published / name / "packed" / FILE)
    old = tensors.pop(key, None)
    save_file(tensors | ({key: change(old).contiguous()} if change else {}), tmp_path / FILE)
    (tmp_path / "config.json").write_bytes((published / name / "packed/config.json").read_bytes())
    with pytest.raises(fef.CheckpointError, match=message):
        load(tmp_path)
