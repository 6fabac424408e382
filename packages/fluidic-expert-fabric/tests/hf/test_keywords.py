"""Each keyword of transformers' from_pretrained works as it does there, or is refused by name."""

import inspect
import re
import shutil

import pytest
import torch
import tqdm
from safetensors.torch import load_file, save_file
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    GenerationConfig,
    PreTrainedModel,
)
from transformers.distributed import DistributedConfig

import fluidic_expert_fabric as fef
from fluidic_expert_fabric._checkpoints import load_weights
from jobs import on_ranks
from one_process import weights_of
from saved import assert_identical, edit_json
from tiny_models import assert_same_model, prompt_of, tiny_model

OLD, NEW = "1" * 40, "2" * 40
CODE = """
from transformers import MixtralForCausalLM

class Own(MixtralForCausalLM):
    commit = "{}"
"""
RENAMED = {r"^theirs\.": "model."}

# Each value changes the result, if the keyword can do that at all. A tuple has all that the keyword needs.
WORKING = {
    "adapter_kwargs": {}, "adapter_name": "mine", "allow_all_kernels": True, "attn_implementation": "eager",
    "cache_dir": "unused", "code_revision": "main", "config": "other/config.json", "device_map": "cpu",
    "disable_mmap": True, "dtype": "bfloat16", "experts_implementation": "eager", "force_download": True,
    "fusion_config": {"patch_embeddings": True}, "generation_config": GenerationConfig(max_new_tokens=3),
    "ignore_mismatched_sizes": (True, {"vocab_size": 130}), "kernels_mode": None,
    "key_mapping": (RENAMED, {"subfolder": "renamed"}), "local_files_only": True, "offload_buffers": True,
    "offload_folder": "unused", "output_loading_info": False, "proxies": {}, "revision": "main", "subfolder": "other",
    "token": False, "torch_dtype": torch.float16, "tqdm_class": tqdm.tqdm, "trust_remote_code": True,
    "use_kernels": False, "use_safetensors": True, "variant": "second", "weights_only": False,
}  # fmt: skip
REFUSED = [
    ("device_map", {"model": "cpu", "lm_head": "disk"}), ("device_map", "balanced"), ("device_mesh", object()),
    ("distributed_config", DistributedConfig()), ("dtype", torch.float8_e4m3fn), ("dtype", "bf16"),
    ("kernel_config", object()), ("max_memory", {"cpu": "1MB"}),
    ("num_experts_per_tok", 9), ("hidden_act", "SILU"), ("quantization_config", {}), ("state_dict", {}),
    ("torch_dtype", torch.float64), ("tp_plan", "auto"), ("tp_size", 2), ("use_safetensors", False),
]  # fmt: skip


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny_model().save_pretrained(".")
    tiny_model(initializer_range=0.1).save_pretrained(".", variant="second", max_shard_size="200KB")
    tiny_model(initializer_range=0.3, num_experts_per_tok=3).save_pretrained("other")
    tiny_model().config.save_pretrained("renamed")
    tensors = load_file("model.safetensors")
    save_file({re.sub("^model", "theirs", key): each for key, each in tensors.items()}, "renamed/model.safetensors")
    return tmp_path


@pytest.mark.quick
def test_the_tables_have_every_keyword_that_transformers_takes():
    found = set()
    for function in PreTrainedModel.from_pretrained, AutoModelForCausalLM.from_pretrained:
        found |= {
            each.name for each in inspect.signature(function).parameters.values() if each.kind is each.KEYWORD_ONLY
        }
    for kind in PreTrainedModel, AutoModelForCausalLM.__base__:
        found |= set(re.findall(r'kwargs\.pop\(\s*"([a-z]\w+)"', inspect.getsource(kind.from_pretrained)))
    assert len(found) > 30 and found <= {*WORKING, *dict(REFUSED), "gguf_file"}  # which has tests of its own


def test_each_keyword_gives_what_it_gives_in_transformers(folder):
    for name, value in WORKING.items():
        keywords = {name: value[0], **value[1]} if isinstance(value, tuple) else {name: value}
        torch.manual_seed(0)
        model = fef.from_pretrained(folder, device="cpu", **keywords)
        torch.manual_seed(0)
        whole = type(model).from_pretrained(folder, **{k: v for k, v in keywords.items() if k != "code_revision"})
        assert_identical(model.state_dict(), whole.state_dict())
        assert model.config.to_dict() == whole.config.to_dict(), name
        assert model.config._attn_implementation == whole.config._attn_implementation, name
        assert model.generation_config == whole.generation_config, name


def test_kernels_come_from_the_hub_only_on_request(folder):
    assert not fef.from_pretrained(folder, device="cpu").use_kernels
    assert fef.from_pretrained(folder, device="cpu", use_kernels=True).use_kernels


@pytest.mark.quick
def test_a_keyword_that_cannot_work_is_refused_by_name(folder):
    for name, value in REFUSED:
        with pytest.raises(ValueError, match=name):
            fef.from_pretrained(folder, **{name: value})
    with pytest.raises(ValueError, match="device is 'cpu', but device_map is 'cuda:0'"):
        fef.from_pretrained(folder, device="cpu", device_map="cuda:0")


def reload_with_a_key_mapping(rank, folder):
    model = fef.from_pretrained(folder / "renamed", device="cpu", key_mapping=RENAMED)
    fef.save_pretrained(model, folder / "saved")
    saved = weights_of(model)
    for source in folder / "saved", folder:
        for weight in model.parameters():
            weight.data += 1
        load_weights(model, source)
        assert_identical(weights_of(model), saved)


def test_a_model_with_a_key_mapping_takes_its_own_checkpoint_back(folder):
    on_ranks(2, reload_with_a_key_mapping, folder)


def load_each_commit(rank, cache):
    import transformers.dynamic_module_utils

    transformers.dynamic_module_utils.HF_MODULES_CACHE = str(cache / f"modules-{rank}")
    access = {"cache_dir": cache, "local_files_only": True, "device": "cpu"}
    for keywords, commit in [
        ({}, NEW),
        ({"revision": OLD}, OLD),
        ({"revision": "first"}, OLD),
        ({"revision": NEW, "code_revision": OLD}, OLD),
        ({"revision": OLD, "trust_remote_code": None}, None),
    ]:
        model = fef.from_pretrained("team/model", **access | {"trust_remote_code": True} | keywords)
        assert getattr(model, "commit", None) == commit
        assert_same_model(model, tiny_model(), rank)


def test_a_pinned_revision_pins_the_models_own_code(tmp_path):
    repository = tmp_path / "models--team--model"
    (repository / "refs").mkdir(parents=True)
    for commit, name in (OLD, "first"), (NEW, "main"):
        tiny_model().save_pretrained(snapshot := repository / "snapshots" / commit)
        edit_json(snapshot / "config.json", auto_map={"AutoModelForCausalLM": "own.Own"})
        (snapshot / "own.py").write_text(CODE.format(commit))
        (repository / "refs" / name).write_text(commit)
    on_ranks(2, load_each_commit, tmp_path)


@pytest.fixture
def multimodal(tmp_path):
    text = {
        "vocab_size": 128, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 16,
        "num_key_value_heads": 2, "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 8,
        "shared_expert_intermediate_size": 8, "layer_types": ["full_attention"], "initializer_range": 0.2,
    }  # fmt: skip
    vision = {"depth": 1, "hidden_size": 8, "num_heads": 2, "intermediate_size": 8, "out_hidden_size": 32}
    config = AutoConfig.for_model("qwen3_5_moe", text_config=text, vision_config=vision)
    AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path / "whole")
    return tmp_path / "whole"


def test_the_text_config_of_a_multimodal_checkpoint_can_be_changed(multimodal):
    for auto_class in AutoModelForCausalLM, AutoModelForImageTextToText:
        changes = {"text_config": {"num_experts_per_tok": 4}}
        model = fef.from_pretrained(multimodal, device="cpu", auto_class=auto_class, **changes)
        whole = auto_class.from_pretrained(multimodal, **changes)
        assert type(model) is type(whole) and fef.fabric_of(model).top_k == 4
        torch.testing.assert_close(model(prompt_of(0)).logits, whole(prompt_of(0)).logits, rtol=1e-4, atol=1e-4)
    with pytest.raises(ValueError, match=r"text_config=.*cannot take 9 of 8"):
        fef.from_pretrained(multimodal, device="cpu", text_config={"num_experts_per_tok": 9})


def test_a_multimodal_checkpoint_without_its_head_does_not_load_as_a_text_model(multimodal, tmp_path):
    shutil.copytree(multimodal, headless := tmp_path / "headless")
    tensors = load_file(multimodal / "model.safetensors")
    save_file({key: each for key, each in tensors.items() if key != "lm_head.weight"}, headless / "model.safetensors")
    with pytest.raises(fef.CheckpointError, match=r"lacks lm_head\.weight"):
        fef.from_pretrained(headless, device="cpu")


def test_a_text_model_with_other_settings_still_carries_its_layer_for_a_further_token(multimodal, tmp_path):
    tensors = {key: each.clone() for key, each in load_file(multimodal / "model.safetensors").items()}
    save_file(tensors | {"mtp.fc.weight": torch.ones(32, 64)}, multimodal / "model.safetensors")
    model = fef.from_pretrained(multimodal, device="cpu", text_config={"num_experts_per_tok": 4})
    fef.save_pretrained(model, tmp_path / "text")
    saved = load_file(tmp_path / "text/model.safetensors")
    assert "mtp.fc.weight" in saved and not [key for key in saved if "visual" in key]
