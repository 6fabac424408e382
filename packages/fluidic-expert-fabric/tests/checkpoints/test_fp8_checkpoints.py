"""Loading block-scaled FP8 checkpoints."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, FineGrainedFP8Config

import fluidic_expert_fabric as fef
from fp8_files import FILE, publish
from jobs import on_ranks
from packed_files import formats_in
from saved import assert_holds_its_share, assert_identical, edit_json
from tiny_models import assert_native_if_covered, assert_same_model


def load_and_compare(rank, folder, reference):
    model, report = fef.from_pretrained(folder / "fp8", device="cpu", step_timeout=60, output_loading_info=True)
    assert not any(report.values())
    assert model.dtype == torch.bfloat16
    assert_native_if_covered(model)
    assert_holds_its_share(model, AutoModelForCausalLM.from_pretrained(folder / "plain", dtype=torch.bfloat16))
    fef.close(model)

    model = fef.from_pretrained(folder / "fp8", device="cpu", step_timeout=60, dtype=torch.float32)
    dequantized = {"quantization_config": FineGrainedFP8Config(dequantize=True)} if reference == "fp8" else {}
    whole = AutoModelForCausalLM.from_pretrained(
        folder / reference, dtype=torch.float32, experts_implementation="eager", **dequantized
    )
    assert_holds_its_share(model, whole)
    assert_same_model(model, whole, rank)
    assert all(name in formats_in(model) for name, _ in model.named_parameters() if "_proj" in name)
    fef.save_pretrained(model, folder / "again")
    fef.close(model)

    model = fef.from_pretrained(folder / "fp8", device="cpu", step_timeout=60, dtype=torch.float32, quantize=False)
    fef.save_pretrained(model, folder / "saved")
    fef.close(model)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("ranks", "block", "reference", "options"),
    [
        (2, (4, 4), "fp8", {}),
        # transformers takes the block size from the scales' shape, which is wrong where the last block is smaller.
        (2, (16, 12), "plain", {}),
        (1, (128, 128), "plain", {"powers_of_two": True}),
        (3, (128, 128), "fp8", {"moe_intermediate_size": 256}),
        (3, (16, 12), "plain", {"family": "mixtral", "stacked": True, "num_local_experts": 2}),
    ],
)
def test_fp8_weights_load_as_what_they_stand_for_and_save_packed_or_plain(ranks, block, reference, options, tmp_path):
    publish(tmp_path, block, **options)
    on_ranks(ranks, load_and_compare, tmp_path, reference)
    assert "quantization_config" not in json.loads((tmp_path / "saved/config.json").read_text())
    assert_identical(load_file(tmp_path / "saved" / FILE), load_file(tmp_path / "plain" / FILE))
    again, first = (load_file(tmp_path / name / FILE) for name in ("again", "fp8"))
    if options.get("stacked"):  # which no other program reads
        assert_holds_its_share(
            fef.from_pretrained(tmp_path / "again"), AutoModelForCausalLM.from_pretrained(tmp_path / "plain")
        )
    else:
        assert_identical(*({name: each.float() for name, each in tensors.items()} for tensors in (again, first)))


def bytes_read_by_loading(rank, folder):
    counts = []
    for _ in range(2):  # the first time, imports read files too
        fef.close(fef.from_pretrained(folder, device="cpu", step_timeout=60))
        counts.append(int(Path("/proc/self/io").read_text().split()[1]))
    return counts[1] - counts[0]


def test_a_rank_reads_only_its_own_experts_and_not_the_unused_layer(tmp_path):
    publish(tmp_path, (128, 128), moe_intermediate_size=8192)
    tensors = load_file(tmp_path / "fp8" / FILE)
    used = {name: tensor.nbytes for name, tensor in tensors.items() if ".61." not in name}
    share = sum(size / 2 if ".experts." in name else size for name, size in used.items())
    for read in on_ranks(2, bytes_read_by_loading, tmp_path / "fp8"):
        assert 1 <= read / share < 1.15


def test_config_keywords_and_a_missing_dtype_work_with_fp8(tmp_path):
    publish(tmp_path, (16, 12), "mixtral")
    edit_json(tmp_path / "fp8/config.json", dtype=None)
    model = fef.from_pretrained(tmp_path / "fp8", device="cpu", num_hidden_layers=1, attn_implementation="eager")
    assert model.config._attn_implementation == "eager"
    assert_holds_its_share(model, AutoModelForCausalLM.from_pretrained(tmp_path / "plain", num_hidden_layers=1))


@pytest.mark.quick
@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"quant_method": "mxfp4"}, fef.CheckpointError, "is FP8, but the config names another"),
        ({"quant_method": "fp8", "weight_block_size": [8, 8]}, fef.CheckpointError, r"in blocks of \[8, 8\] needs"),
        (None, fef.CheckpointError, "is FP8, but the config has no quantization_config"),
    ],
)
def test_a_config_that_does_not_fit_the_weights_raises(settings, error, message, tmp_path):
    publish(tmp_path, (16, 12), "mixtral", num_hidden_layers=1)
    edit_json(tmp_path / "fp8/config.json", quantization_config=settings)
    with pytest.raises(error, match=message):
        fef.from_pretrained(tmp_path / "fp8")


def test_a_missing_scale_and_quantizing_while_loading_raise(tmp_path):
    publish(tmp_path, (16, 12), "mixtral", num_hidden_layers=1)
    tensors = {name: tensor.clone() for name, tensor in load_file(tmp_path / "fp8" / FILE).items()}
    del tensors["model.layers.0.self_attn.q_proj.weight_scale_inv"]
    save_file(tensors, tmp_path / "fp8" / FILE)
    with pytest.raises(fef.CheckpointError, match=r"lacks .*q_proj\.weight_scale_inv"):
        fef.from_pretrained(tmp_path / "fp8")
    with pytest.raises(ValueError, match="cannot use quantization_config"):
        fef.from_pretrained(tmp_path / "plain", quantization_config=FineGrainedFP8Config())
