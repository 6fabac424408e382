"""What a config's quantization_config says of the weights, and which kinds are refused."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

OWN_METHOD = "fluidic"
REMEDY = "Use an unquantized, GGUF, FP8, MXFP4 or compressed-tensors int4 version of the model."
_NAMES = {"gptq": "GPTQ", "awq": "AWQ", "nvfp4": "NVFP4", "modelopt_fp4": "NVFP4"}


@dataclass(frozen=True)
class Scheme:
    """The tensors say most of it themselves.

    Attributes:
        block: the weights that share a scale of FP8.
        groups: for compressed-tensors, each number of bits with the weights that share a scale, or None for a row.
        formats: in our own layout, each packed tensor's format, depth and whether it is transposed.
    """

    block: tuple[int, int] | None = None
    groups: tuple[tuple[int, int | None], ...] = ()
    formats: Mapping[str, Any] = field(default_factory=dict)


def take_scheme(config: Any) -> Scheme | None:
    """If `config` is of a quantized model, it is changed to describe a plain one."""
    scheme = None
    for part in (config, config.get_text_config(decoder=True)):
        if (settings := vars(part).pop("quantization_config", None)) is not None:
            scheme = scheme_of(settings.to_dict() if hasattr(settings, "to_dict") else settings)
    return scheme


def settings_in(stored: Mapping[str, Any]) -> Any:
    """The quantization_config in the values of a config's file, if it has one."""
    return (stored.get("text_config") or {}).get("quantization_config") or stored.get("quantization_config")


def scheme_of(settings: Any) -> Scheme:
    settings = settings if isinstance(settings, dict) else {}
    method = settings.get("quant_method")
    match method := getattr(method, "value", method):
        case "fp8":
            return Scheme(block=_block_of(settings))
        case "mxfp4":
            return Scheme()
        case "compressed-tensors":
            return Scheme(groups=_groups_of(settings))
        case str() if method == OWN_METHOD and isinstance(settings.get("formats"), dict):
            return Scheme(formats=settings["formats"])
    if "fp4" in str(settings.get("quant_algo")).lower():
        raise _refused("NVFP4")
    raise _refused(_NAMES.get(str(method), method or "an unnamed method"))


def _block_of(settings: Mapping[str, Any]) -> tuple[int, int]:
    match settings.get("weight_block_size", (128, 128)):
        case [int(height), int(width)] if 0 < height < 1e9 and 0 < width < 1e9:
            return height, width
        case other:
            raise _refused(f"FP8 whose weight_block_size is {other!r}, and not a block such as [128, 128]")


def _groups_of(settings: Mapping[str, Any]) -> tuple[tuple[int, int | None], ...]:
    if settings.get("transform_config"):
        raise _refused("compressed-tensors' rotations (transform_config)")
    groups, found = settings.get("config_groups"), list[tuple[int, int | None]]()
    if not (isinstance(groups, dict) and all(isinstance(group, dict) for group in groups.values())):
        raise _refused("compressed-tensors but has no config_groups")
    for group in groups.values():
        layout = group.get("format") or settings.get("format")
        match layout, group.get("weights"):
            case "mxfp4-pack-quantized", _:
                pass
            case "nvfp4-pack-quantized", _:
                raise _refused("NVFP4")
            case "pack-quantized", {"symmetric": False}:
                raise _refused("compressed-tensors' asymmetric integers")
            case "pack-quantized", {"num_bits": 4 | 8 as bits, "strategy": "channel"}:
                found.append((bits, None))
            case "pack-quantized", {"num_bits": 4 | 8 as bits, "group_size": int(size)} if size > 0 == size % 32:
                found.append((bits, size))
            case "pack-quantized", {"num_bits": bits, "group_size": size}:
                raise _refused(f"compressed-tensors' integers of {bits} bits in groups of {size}")
            case _:
                raise _refused(f"compressed-tensors' format {layout!r}")
    return tuple(found)


def _refused(kind: Any) -> ValueError:
    return ValueError(f"The model is quantized with {kind}, which Fluidic does not read. {REMEDY}")
