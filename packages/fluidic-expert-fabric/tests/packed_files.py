"""Tiny checkpoints in the layouts of gpt-oss, DeepSeek V4 and Kimi K2. Other libraries say what they stand for.

Each function writes `folder`/packed, and in `folder`/plain the dequantized weights.
"""

import copy
import re

import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from every_family import tiny_models_of
from fluidic_expert_fabric import PackedWeight
from fp8_files import FILE, quantize
from saved import edit_json
from tiny_models import tiny_model

WIDE = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}


def expanded_copy(model):
    """Of a model that is not sharded."""
    plain = copy.deepcopy(model)
    new = {old: torch.nn.Parameter(old.dequantize()) for old in plain.parameters() if isinstance(old, PackedWeight)}
    for module in plain.modules():
        module._parameters.update({name: new[old] for name, old in module._parameters.items() if old in new})
    return plain


def formats_in(model):
    return {name: each.packed.format for name, each in model.named_parameters() if isinstance(each, PackedWeight)}


def _publish(folder, model, pack, settings):
    for name in "packed", "plain":
        model.save_pretrained(folder / name)
    packed, plain = {}, {}
    for name, weight in load_file(folder / "plain" / FILE).items():
        stored, plain[name] = pack(name, weight) or ({name: weight}, weight)
        packed |= stored
    for name, tensors in ("packed", packed), ("plain", plain):
        save_file({key: each.contiguous().clone() for key, each in tensors.items()}, folder / "new", {"format": "pt"})
        (folder / "new").replace(folder / name / FILE)
    edit_json(folder / "packed/config.json", quantization_config=settings)


def _random_mxfp4(*shape):
    codes = torch.randint(256, (*shape[:-1], shape[-1] // 2), dtype=torch.uint8)
    return codes, torch.randint(120, 124, (*shape[:-1], shape[-1] // 32), dtype=torch.uint8)


def gpt_oss(folder):
    def pack(name, weight):
        if name.endswith(("gate_up_proj", "down_proj")):
            codes, scales = _random_mxfp4(*weight.mT.shape)
            blocks = codes.unflatten(-1, (-1, 16))
            meant = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
            return {f"{name}_blocks": blocks, f"{name}_scales": scales}, meant

    kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    _publish(folder, tiny_model("gpt_oss", **WIDE), pack, {"quant_method": "mxfp4", "modules_to_not_convert": kept})


def deepseek_v4(folder):
    def pack(name, weight):
        key = name.removesuffix("weight") + "scale"
        if ".experts." in name:
            codes, scales = _random_mxfp4(*weight.shape)
            codes, scales = codes.view(torch.int8), scales.view(torch.float8_e8m0fnu)
            return {name: codes, key: scales}, Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)
        if re.search(r"\.(wq_a|wq_b|wkv|wo_a|wo_b|w[123])\.weight", name) and "compressor" not in name:
            codes, scales, meant = quantize(weight, (128, 128), powers_of_two=True)
            return {name: codes, key: scales}, meant

    (like,) = tiny_models_of("deepseek_v4")
    config = copy.deepcopy(like.config)
    config.moe_intermediate_size = 64
    torch.manual_seed(0)
    model = type(like)(config)
    for name, buffer in model.named_buffers():
        buffer.copy_(like.get_buffer(name))
    settings = {"quant_method": "fp8", "fmt": "e4m3", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
    _publish(folder, model, pack, settings)
    edit_json(folder / "packed/config.json", expert_dtype="fp4")


def kimi(folder, bits=4, group=32, scales=torch.bfloat16, ignored="$^", kept=torch.float32):
    from compressed_tensors.compressors import PackedQuantizationCompressor as Compressor
    from compressed_tensors.quantization import QuantizationScheme

    grouping = {"strategy": "group", "group_size": group} if group else {"strategy": "channel"}
    described = {"targets": ["Linear"], "weights": {"num_bits": bits, "type": "int", "symmetric": True, **grouping}}
    scheme, ignore = (
        QuantizationScheme(**described),
        ["lm_head", "re:.*(self_attn|shared_experts).*", r"re:.*mlp\.\w+_proj"],
    )

    def pack(name, weight):
        stem = name.removesuffix("weight")
        if ".experts." in name and re.search(ignored, name):
            ignore.append(stem[:-1])
            return {name: weight.to(kept)}, weight.to(kept).float()
        elif ".experts." in name:
            peaks = weight.unflatten(1, (-1, group or weight.shape[1])).abs().amax(-1)
            stored = Compressor.compress(
                {"weight": weight, "weight_scale": (peaks / (2 ** (bits - 1) - 0.5)).to(scales)}, scheme
            )
            meant = Compressor.decompress(stored | {"weight_scale": stored["weight_scale"].float()}, scheme)["weight"]
            return {stem + key: each for key, each in stored.items()}, meant

    settings = {
        "quant_method": "compressed-tensors", "format": "pack-quantized", "quantization_status": "compressed",
        "config_groups": {"group_0": described}, "ignore": ignore,
    }  # fmt: skip
    model = tiny_model("deepseek_v3", **WIDE | {"moe_intermediate_size": 64, "num_hidden_layers": 3})
    _publish(folder, model, pack, settings)
    own_code = {
        "AutoConfig": "configuration_deepseek.DeepseekV3Config",
        "AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM",
    }
    edit_json(folder / "packed/config.json", model_type="kimi_k2", auto_map=own_code)
