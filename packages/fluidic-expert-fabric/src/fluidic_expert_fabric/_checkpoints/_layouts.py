"""The ways in which a save can store packed weights. Each is the inverse of a reader in _published.py."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fluidic_expert_fabric._checkpoints._schemes import OWN_METHOD
from fluidic_expert_fabric._experts import PackedWeight, expanded, layout_of, plain_name
from pim_moe_core.torch import Packed, to_codes

_BITS = {"int4": 4, "q4_0": 4, "int4_f32": 4, "int8": 8, "q8_0": 8, "int8_f32": 8}


class Layout:
    """For a model with no packed weight."""

    def stored(self, name: str, tensor: Tensor) -> dict[str, Tensor]:
        """What the files hold for one weight."""
        if isinstance(tensor, PackedWeight) and self.holds(name, tensor.packed):
            return self._parts(name, tensor.packed)
        return {name: expanded(tensor)}

    def all_stored(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {key: part for name, weight in weights.items() for key, part in self.stored(name, weight).items()}

    def holds(self, name: str, packed: Packed) -> bool:
        """Whether it has a place for these very bits. On the meta device, it goes by the shape."""
        return False

    def settings(self, weights: Mapping[str, Tensor], model: nn.Module) -> dict[str, Any] | None:
        """The quantization_config for a checkpoint of these weights."""
        return None

    def _parts(self, name: str, packed: Packed) -> dict[str, Tensor]:
        raise NotImplementedError


class WholeRows(Layout):
    """Ours, which holds everything: the bytes as they lie, under the weight's own name."""

    def holds(self, name: str, packed: Packed) -> bool:
        return True

    def settings(self, weights: Mapping[str, Tensor], model: nn.Module) -> dict[str, Any]:
        formats = {name: layout for name, weight in weights.items() if (layout := layout_of(weight))}
        return {"quant_method": OWN_METHOD, "formats": formats}

    def _parts(self, name: str, packed: Packed) -> dict[str, Tensor]:
        return {name: packed.data}


class GptOss(Layout):
    def holds(self, name: str, packed: Packed) -> bool:
        return packed.format == "mxfp4" and packed.transposed and packed.depth % 32 == 0

    def settings(self, weights: Mapping[str, Tensor], model: nn.Module) -> dict[str, Any]:
        return {"quant_method": "mxfp4", "modules_to_not_convert": _plain_modules(weights, model)}

    def _parts(self, name: str, packed: Packed) -> dict[str, Tensor]:
        codes, scales = to_codes(packed)
        return {f"{name}_blocks": codes.unflatten(-1, (-1, 16)), f"{name}_scales": scales}


class Fp8(Layout):
    """With `fp4`, it is DeepSeek V4's, whose experts are MXFP4."""

    def __init__(self, block: tuple[int, int], fp4: bool) -> None:
        self._block, self._fp4 = block, fp4

    def holds(self, name: str, packed: Packed) -> bool:
        if not _is_linear(name, packed):
            return False
        if packed.format == "mxfp4":
            return self._fp4 and ".experts." in name and packed.depth % 32 == 0
        if packed.parts[0].block != self._block:
            return False
        # Rows that were joined or split may no longer begin where a block does.
        scales = packed.data[..., packed.depth :]
        bands = () if scales.is_meta else scales.split(self._block[0], -2)
        return all((band == band[..., :1, :]).all() for band in bands)

    def settings(self, weights: Mapping[str, Tensor], model: nn.Module) -> dict[str, Any]:
        common = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
        own = {"weight_block_size": list(self._block), "modules_to_not_convert": _plain_modules(weights, model)}
        return common | own | ({"expert_dtype": "fp4"} if self._fp4 else {})

    def _parts(self, name: str, packed: Packed) -> dict[str, Tensor]:
        codes, scales = to_codes(packed)
        key = f"{name.removesuffix('.weight')}.scale" if self._fp4 else f"{name}_scale_inv"
        if packed.format == "mxfp4":
            return {name: codes.view(torch.int8), key: scales.view(torch.float8_e8m0fnu)}
        return {name: codes.view(torch.float8_e4m3fn), key: scales[..., :: self._block[0], :]}


class CompressedTensors(Layout):
    def holds(self, name: str, packed: Packed) -> bool:
        return _is_linear(name, packed) and packed.format in _BITS and packed.depth % 32 == 0

    def settings(self, weights: Mapping[str, Tensor], model: nn.Module) -> dict[str, Any]:
        by_format = defaultdict(list)
        for name, weight in weights.items():
            if layout := layout_of(weight):
                by_format[layout[0]].append(name)
        groups: dict[str, Any] = {}
        for format, names in sorted(by_format.items(), key=lambda item: -len(item[1])):
            described = {
                "num_bits": _BITS[format],
                "type": "int",
                "symmetric": True,
                "strategy": "group",
                "group_size": 32,
            }
            described |= {"scale_dtype": "torch.float32"} if format.endswith("f32") else {}
            groups[f"group_{len(groups)}"] = {
                "targets": _modules(names) if groups else ["Linear"],
                "weights": described,
            }
        common = {"quant_method": "compressed-tensors", "format": "pack-quantized", "quantization_status": "compressed"}
        return common | {"config_groups": groups, "ignore": _plain_modules(weights, model)}

    def _parts(self, name: str, packed: Packed) -> dict[str, Tensor]:
        codes, scales = to_codes(packed)
        words = (codes ^ 128 if _BITS[packed.format] == 8 else codes).view(torch.int32)
        return {
            f"{name}_packed": words,
            f"{name}_scale": scales,
            f"{name}_shape": torch.tensor(packed.shape, device="cpu"),
        }


def published_layout(model: Any, packed: list[Packed]) -> Layout:
    """The one that other programs would expect these formats in. It may still not hold every weight."""
    blocks = sorted(block for each in packed if (block := each.parts[0].block))
    family, has_fp4 = model.config.get_text_config().model_type, any(each.format == "mxfp4" for each in packed)
    if any(isinstance(part, nn.Embedding) and layout_of(part.weight) for part in model.modules()):
        return WholeRows()  # transformers loads no packed embedding
    if family == "gpt_oss":
        return GptOss()
    if blocks or (has_fp4 and family == "deepseek_v4"):
        return Fp8(blocks[0] if blocks else (128, 128), has_fp4 and family == "deepseek_v4")
    return CompressedTensors()


def _is_linear(name: str, packed: Packed) -> bool:
    """Other programs read no quantized stack of experts, but for gpt-oss'."""
    return name.endswith(".weight") and len(packed.shape) == 2 and len(packed.parts) == 1 and not packed.transposed


def _plain_modules(weights: Mapping[str, Tensor], model: nn.Module) -> list[str]:
    """Programs look for them under their names in the files or in memory, and a tied head is in no file."""
    named = [
        *weights.items(),
        *((plain_name(name), each) for name, each in model.named_parameters(remove_duplicate=False)),
    ]
    return _modules(sorted({name for name, weight in named if weight.ndim == 2 and not layout_of(weight)}))


def _modules(names: list[str]) -> list[str]:
    return [re.sub(r"\.weight$", "", name) for name in names if name.endswith(".weight")]
