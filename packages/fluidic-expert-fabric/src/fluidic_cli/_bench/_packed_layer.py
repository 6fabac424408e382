"""One expert layer in each packed format, beside our own layer in bf16."""

import math
from argparse import Namespace
from collections.abc import Iterator
from functools import partial

import torch

from fluidic_cli._bench import _layer
from fluidic_cli._bench._limits import all_cores, reading_seconds
from fluidic_cli._bench._machine import has_bf16
from fluidic_cli._bench._packed_weights import ColdLayers, Sizes
from fluidic_cli._bench._results import Speed
from fluidic_cli._timing import OURS, Race, race, random_routing

# Formats that take turns with each other, and their targets by the number of tokens.
_GROUPS: dict[tuple[str, ...], dict[int, float]] = {
    ("int4", "mxfp4", "q4_k", "iq4_xs"): {1: 2.5, 16: 2},
    ("int8", "fp8"): {1: 1.6, 16: 1.4},
    ("q2_k", "q3_k", "iq3_s", "iq3_xxs", "iq2_s", "iq2_xs", "iq2_xxs", "iq1_m", "iq1_s"): {1: 1},
}
FORMATS = tuple(format for group in _GROUPS for format in group)
_TOKENS = {"Granite": (1, 16, 128, 512, 2048), "DeepSeek-V3": (1, 16, 128)}
_PREFILLED, _PEER, _ENOUGH = ("int4", "int8"), "our bf16", 0.8


def measure_packed_layers(arguments: Namespace) -> Iterator[Speed]:
    granite = _layer.HIDDEN, _layer.WIDTH, _layer.EXPERTS, _layer.TOP_K
    for model, sizes in {"Granite": granite, **_layer.WIDE}.items():
        if model in _TOKENS:
            yield from _measure(model, sizes, arguments, _TOKENS[model])


def _measure(model: str, sizes: Sizes, arguments: Namespace, usual: tuple[int, ...]) -> Iterator[Speed]:
    hidden, _, experts, top_k = sizes
    plain = ColdLayers("bf16", sizes)
    for group, targets in _GROUPS.items():
        layers = {each: ColdLayers(each, sizes) for each in group if each in (arguments.formats or group)}
        for tokens in arguments.tokens or usual:
            bars = {each: _target(each, tokens, targets) for each in layers}
            if not (timed := {each: layers[each] for each in layers if bars[each] or arguments.tokens}):
                continue
            routing = partial(random_routing, torch.randn(tokens, hidden, dtype=torch.bfloat16), experts, top_k)
            with all_cores():
                result = race({_PEER: plain, **timed}, routing, budget=len(timed) + 1, together=False, least=5)
            for format, layer in timed.items():
                pair = Race({OURS: result.seconds[format], _PEER: result.seconds[_PEER]}, result.samples)
                limit = reading_seconds(tokens, experts, top_k, layer.expert_bytes)
                # Nothing excuses being slower than bf16, so the limit counts only for the higher targets.
                floor = 0 if targets.get(tokens, 1) > 1 else math.inf
                yield Speed.of(f"{model}'s layer {format}, T={tokens}", pair, bars[format], limit, floor, _ENOUGH)


def _target(format: str, tokens: int, targets: dict[int, float]) -> float | None:
    if format in _PREFILLED and 128 <= tokens <= 2048:
        return 1 if has_bf16() else 1.3
    return targets.get(tokens)
