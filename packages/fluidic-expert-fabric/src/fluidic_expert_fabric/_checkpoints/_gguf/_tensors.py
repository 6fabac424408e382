"""A GGUF file's tensors under the names and in the layouts of a transformers model's parameters."""

import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from gguf import TENSOR_NAMES
from torch import Tensor

from fluidic_expert_fabric._checkpoints._gguf._config import FAMILIES, architecture_of
from fluidic_expert_fabric._checkpoints._gguf._header import Header
from fluidic_expert_fabric._checkpoints._gguf._lazy import PLAIN, GgufTensor, Part, Values
from fluidic_expert_fabric._core import CheckpointError
from pim_moe_core.torch import Packed

_OUTER = {
    "token_embd.weight": "model.embed_tokens.weight",
    "output_norm.weight": "model.norm.weight",
    "output.weight": "lm_head.weight",
}
_PROJECTIONS = "gate", "up", "down"
_LAYER = re.compile(r"blk\.(\d{1,9})\.(.*)", re.DOTALL)
_ONE_EXPERT = re.compile(r"(blk\.\d+\.ffn_(?:gate|up|down))\.(\d{1,9})\.weight")
# llama.cpp computes with every tensor that has one of these stems.
_STEMS = {name.removeprefix("blk.{bid}.") for name in TENSOR_NAMES.values()}


def tensors_of(header: Header, config: Any) -> dict[str, GgufTensor]:
    architecture = architecture_of(header)
    if config.model_type not in (types := FAMILIES[architecture].model_types):
        raise CheckpointError(
            f"{header.path} has the architecture {architecture}, but the config is of a {config.model_type} model. "
            f"Pass a config with the model_type {types[0]}, or none."
        )
    for key in header.values:
        if "hadamard" in key:
            raise CheckpointError(
                f"{header.path} has the key {key}, so its weights need a rotation of the inputs that Fluidic lacks. "
                "Use a file with ordinary weights, such as Q4_K_M or Q8_0."
            )
    parts = _with_stacks({name: Part.of(record) for name, record in header.records.items()})
    tensors = {target: _as_stored(parts.pop(name)) for name, target in _OUTER.items() if name in parts}
    layers: dict[int, dict[str, Part]] = {}
    for name in list(parts):
        if (match := _LAYER.fullmatch(name)) and int(match[1]) < config.num_hidden_layers:
            layers.setdefault(int(match[1]), {})[match[2]] = parts.pop(name)
    for number, own in layers.items():
        tensors |= {f"model.layers.{number}.{name}": tensor for name, tensor in _Layer(own, config).tensors()}
        _check_unneeded(own, header, config)
        parts |= {part.name: part for part in own.values()}
    _check_unneeded({name: part for name, part in parts.items() if not _LAYER.fullmatch(name)}, header, config)
    return tensors | {name: _as_stored(part) for name, part in parts.items()}


def _check_unneeded(parts: dict[str, Part], header: Header, config: Any) -> None:
    for name, part in parts.items():
        if name.rpartition(".")[0] in _STEMS or name in _STEMS:
            raise CheckpointError(
                f"{header.path} has the tensor {part.name}, which changes the result, but this {config.model_type} "
                "model has no place for it. Check the config, or load the original checkpoint with quantize=."
            )


def _with_stacks(parts: dict[str, Part]) -> dict[str, Part]:
    """The first Mixtral files have a tensor for each expert."""
    lists: dict[str, dict[int, Part]] = {}
    for name in list(parts):
        if match := _ONE_EXPERT.fullmatch(name):
            lists.setdefault(match[1], {})[int(match[2])] = parts.pop(name)
    for stem, experts in lists.items():
        if absent := set(range(len(experts))) - experts.keys():
            raise _lacks(f"{stem}.{min(absent)}.weight")
        parts[f"{stem}_exps.weight"] = Part.stacked([experts[number] for number in range(len(experts))])
    return parts


class _Layer:
    """It takes out of `parts` those for which the model has a place. They are named without their `blk.N.`."""

    def __init__(self, parts: dict[str, Part], config: Any) -> None:
        self._parts, self._config, self._family = parts, config, config.model_type
        self._block = "block_sparse_moe" if self._family.startswith("granitemoe") else "mlp"

    def tensors(self) -> Iterator[tuple[str, GgufTensor]]:
        yield from self._latent_attention() if self._family.startswith("deepseek") else self._attention()
        yield from self._experts()
        for name, target in self._unpacked_names().items():
            if part := self._parts.pop(name, None):
                # Qwen2's shared expert has one gate, whose row is stored as a vector.
                shape = (1, part.inputs) if name == "ffn_gate_inp_shexp.weight" and len(part.shape) == 1 else part.shape
                yield target, GgufTensor((part,), shape, functools.partial(_expanded, shape=shape))
        for name, target in self._matrix_names().items():
            if part := self._parts.pop(f"{name}.weight", None):
                yield f"{target}.weight", _as_stored(part)
        if self._family == "granitemoeshared" and (pair := self._pair("ffn_gate_shexp.weight", "ffn_up_shexp.weight")):
            yield "shared_mlp.input_linear.weight", _gate_with_up(pair, -2, _joined)

    def _unpacked_names(self) -> dict[str, str]:
        """Norms, routers and biases, which the model uses as plain tensors."""
        family = self._family
        router = f"{self._block}.{'router' if family.startswith(('granitemoe', 'gpt_oss')) else 'gate'}"
        second_norm = "post_attention_norm" if family == "gpt_oss" else "ffn_norm"
        names = {
            "attn_norm.weight": "input_layernorm.weight",
            f"{second_norm}.weight": "post_attention_layernorm.weight",
            "ffn_gate_inp.weight": f"{router}.weight",
        }
        if family in ("qwen3_moe", "olmoe"):
            names |= {f"attn_{each}_norm.weight": f"self_attn.{each}_norm.weight" for each in "qk"}
        if family.startswith("deepseek"):
            names |= {f"attn_{each}_a_norm.weight": f"self_attn.{each}_a_layernorm.weight" for each in ("q", "kv")}
        if getattr(self._config, "attention_bias", False):
            names["attn_output.bias"] = "self_attn.o_proj.bias"
        own = {
            "deepseek_v3": {"exp_probs_b.bias": f"{router}.e_score_correction_bias"},
            "gpt_oss": {"attn_sinks.weight": "self_attn.sinks", "ffn_gate_inp.bias": f"{router}.bias"},
            "qwen2_moe": {"ffn_gate_inp_shexp.weight": "mlp.shared_expert_gate.weight"},
        }
        return names | own.get(family, {})

    def _matrix_names(self) -> dict[str, str]:
        names = {"attn_output": "self_attn.o_proj"}
        if self._family.startswith("deepseek"):
            names |= {f"attn_{each}": f"self_attn.{each}_proj" for each in ("q", "q_a", "q_b", "kv_b")}
            names["attn_kv_a_mqa"] = "self_attn.kv_a_proj_with_mqa"
            names |= {f"ffn_{each}_shexp": f"mlp.shared_experts.{each}_proj" for each in _PROJECTIONS}
        if self._family.startswith(("deepseek", "qwen")):
            names |= {f"ffn_{each}": f"mlp.{each}_proj" for each in _PROJECTIONS}
        if self._family == "qwen2_moe":
            names |= {f"ffn_{each}_shexp": f"mlp.shared_expert.{each}_proj" for each in _PROJECTIONS}
        if self._family == "granitemoeshared":
            names["ffn_down_shexp"] = "shared_mlp.output_linear"
        return names

    def _attention(self) -> Iterator[tuple[str, GgufTensor]]:
        config = self._config
        heads = {"q": config.num_attention_heads} | dict.fromkeys("kv", config.num_key_value_heads)
        biased = getattr(config, "qkv_bias" if self._family == "qwen2_moe" else "attention_bias", False)
        for kind in ("weight", "bias") if biased else ("weight",):
            if fused := self._parts.pop(f"attn_qkv.{kind}", None):
                size, start = _rows_of_each(fused, sum(heads.values())), 0
                for each, count in heads.items():
                    self._parts[f"attn_{each}.{kind}"] = fused.between(start, start := start + count * size)
            for each, count in heads.items():
                if not (part := self._parts.pop(f"attn_{each}.{kind}", None)):
                    continue
                tensor = _as_stored(part)
                if each != "v" and self._family.startswith(("granitemoe", "mixtral")):
                    _rows_of_each(part, 2 * count)
                    tensor = GgufTensor((part,), part.shape, functools.partial(_in_halves, heads=count))
                yield f"self_attn.{each}_proj.{kind}", tensor

    def _latent_attention(self) -> Iterator[tuple[str, GgufTensor]]:
        names = "attn_k_b.weight", "attn_v_b.weight"
        if "attn_kv_b.weight" in self._parts:  # some files have it in both forms
            for name in names:
                self._parts.pop(name, None)
        elif pair := self._pair(*names):
            keys, values = (part.shape for part in pair)
            if not (len(keys) == len(values) == 3 and keys[:2] == values[::2]):
                raise _mismatched(pair)
            yield "self_attn.kv_b_proj.weight", GgufTensor(pair, (keys[0] * (keys[2] + values[1]), keys[1]), _kv_b)

    def _experts(self) -> Iterator[tuple[str, GgufTensor]]:
        stem, is_gpt_oss = f"{self._block}.experts", self._family == "gpt_oss"
        for kind, suffix, dimensions in [("weight", "", 3), *[("bias", "_bias", 2)] * is_gpt_oss]:
            fused, down = (self._parts.pop(f"ffn_{each}_exps.{kind}", None) for each in ("gate_up", "down"))
            pair = (fused,) if fused else self._pair(f"ffn_gate_exps.{kind}", f"ffn_up_exps.{kind}")
            for part in (*pair, *[down] * bool(down)):
                if part and len(part.shape) != dimensions:
                    raise _misshapen(part, "which is no stack of experts")
            if fused and fused.shape[1] % 2:
                raise _misshapen(fused, "which has no two halves")
            found = {}
            if pair:
                found["gate_up_proj"] = _gate_with_up(pair, 1, _interleaved if is_gpt_oss else _joined)
            if down:
                found["down_proj"] = _as_stored(down)
            for name, tensor in found.items():
                yield f"{stem}.{name}{suffix}", _transposed(tensor) if is_gpt_oss and kind == "weight" else tensor

    def _pair(self, first: str, second: str) -> tuple[Part, ...]:
        """Both or none."""
        for name, other in ((first, second), (second, first)):
            if name in self._parts and other not in self._parts:
                raise _lacks(f"{other} beside {self._parts[name].name}")
        return (self._parts.pop(first), self._parts.pop(second)) if first in self._parts else ()


def _as_stored(part: Part) -> GgufTensor:
    return GgufTensor((part,), part.shape) if len(part.shape) > 1 else GgufTensor((part,), part.shape, _expanded)


def _gate_with_up(parts: tuple[Part, ...], dimension: int, arrange: Callable[..., Values]) -> GgufTensor:
    """From the two, or from one tensor that has the gate's rows first."""
    if parts[0].shape != parts[-1].shape or len(parts[0].shape) < 2:
        raise _mismatched(parts)
    shape = list(parts[0].shape)
    shape[dimension] *= len(parts)
    return GgufTensor(parts, tuple(shape), arrange)


def _transposed(tensor: GgufTensor) -> GgufTensor:
    experts, outputs, inputs = tensor.shape
    return GgufTensor(tensor.parts, (experts, inputs, outputs), lambda *values: tensor.arrange(*values).mT)


def _rows_of_each(part: Part, count: int) -> int:
    if part.shape[0] % count or (len(part.shape) == 1 and part.format not in PLAIN):
        raise _misshapen(part, "which does not fit the config's attention heads")
    return part.shape[0] // count


def _expanded(values: Values, shape: tuple[int, ...] | None = None) -> Tensor:
    plain = values.dequantize() if isinstance(values, Packed) else values
    return plain if shape is None else plain.reshape(shape)


def _with_rows(values: Values, reorder: Callable[[Tensor], Tensor]) -> Values:
    """A packed row is whole blocks, so its bytes move as one."""
    if isinstance(values, Packed):
        return values.with_data(reorder(values.data).contiguous())
    return reorder(values)


def _in_halves(values: Values, heads: int) -> Values:
    """llama.cpp rotates neighbouring rows of a head, and transformers rows that are half a head apart."""
    return _with_rows(values, lambda rows: rows.unflatten(0, (heads, -1, 2)).transpose(1, 2).flatten(0, 2))


def _kv_b(keys: Values, values: Values) -> Tensor:
    """The keys' part is stored transposed, with its blocks along the other side, so it cannot stay packed."""
    return torch.cat([_expanded(keys).mT, _expanded(values)], dim=1).flatten(0, 1)


def _joined(gate: Values, up: Values | None = None) -> Values:
    if up is None:
        return gate
    if isinstance(gate, Tensor) and isinstance(up, Tensor):
        return torch.cat([gate, up], dim=-2)
    return Packed.joined(_packed(gate), _packed(up))


def _interleaved(gate: Values, up: Values | None = None) -> Values:
    """gpt-oss has the gate in the even rows of each expert."""
    if up is None:
        return _with_rows(gate, lambda rows: torch.stack(rows.chunk(2, dim=1), dim=2).flatten(1, 2))
    if isinstance(gate, Tensor) and isinstance(up, Tensor):
        return torch.stack([gate, up], dim=2).flatten(1, 2)
    return Packed.joined(_packed(gate), _packed(up), interleaved=True)


def _packed(values: Values) -> Packed:
    if isinstance(values, Packed):
        return values
    format = next(name for name, dtype in PLAIN.items() if dtype == values.dtype)
    return Packed(values.view(torch.uint8), format, values.shape[-1])


def _lacks(what: str) -> CheckpointError:
    return CheckpointError(f"The GGUF file lacks {what}. Download it again, or convert the model again.")


def _misshapen(part: Part, reason: str) -> CheckpointError:
    return CheckpointError(
        f"{part.name} has the shape {list(part.shape)}, {reason}. Check the config, or download the file again."
    )


def _mismatched(parts: tuple[Part, ...]) -> CheckpointError:
    return _misshapen(parts[0], f"which does not fit {parts[-1].name}'s {list(parts[-1].shape)}")
