"""The families that the native step covers, each as a description in the shared parts."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from fluidic_expert_fabric._model._step._parts import NotCovered, Parts, Routed, weight_of
from fluidic_expert_fabric._model._step._torch import windows_of
from pim_moe_core.torch import Program, Rule, View


class Family(NamedTuple):
    """A decoder whose layers add attention and then experts or a dense FFN, each after an RMS norm.

    Attributes:
        rule: of a router.
        window: of a layer, given the config and its number.
        block: a layer's name for the module with its experts, and `router` that module's name for its router.
    """

    rule: Callable[[Any], Rule] = lambda router: Rule(router.top_k)
    attention: Callable[[Parts, Any, View, int | None], View] = Parts.grouped_attention
    window: Callable[[Any, int], int | None] = lambda config, number: None
    block: str = "mlp"
    router: str = "gate"
    embedding_scale: Callable[[Any], float] = lambda decoder: 1
    residual_scale: Callable[[Any], float] = lambda layer: 1
    logit_scale: Callable[[Any], float] = lambda config: 1


FAMILIES = {
    "DeepseekV3ForCausalLM": Family(
        attention=Parts.latent_attention,
        rule=lambda router: Rule(
            router.top_k,
            sigmoid=True,
            normalizes=bool(router.norm_topk_prob),
            scale=router.routed_scaling_factor,
            bias=weight_of(router, "e_score_correction_bias"),
            groups=router.num_group,
            kept_groups=router.topk_group,
        ),
    ),
    "GptOssForCausalLM": Family(
        router="router",
        window=lambda config, number: config.sliding_window if "sliding" in config.layer_types[number] else None,
    ),
    "GraniteMoeForCausalLM": Family(
        block="block_sparse_moe",
        router="router",
        embedding_scale=lambda decoder: decoder.embedding_multiplier,
        residual_scale=lambda layer: layer.residual_multiplier,
        logit_scale=lambda config: 1 / config.logits_scaling,
    ),
    "MixtralForCausalLM": Family(window=lambda config, number: config.sliding_window),
    "Qwen3MoeForCausalLM": Family(
        rule=lambda router: Rule(router.top_k, normalizes=bool(router.norm_topk_prob)),
        window=lambda config, number: config.sliding_window,
    ),
}


def family_of(model: Any) -> Family:
    for kind in type(model).__mro__:
        if kind.__name__ in FAMILIES and kind.__module__.startswith("transformers.models."):
            return FAMILIES[kind.__name__]
    raise NotCovered(f"{type(model).__name__} has no description. These have one: {', '.join(FAMILIES)}")


class Description:
    """Writes a model, or a piece of it, as a program."""

    def __init__(self, model: Any) -> None:
        self.model, self.family, self.layers = model, family_of(model), list(model.model.layers)
        self.windows = [self.family.window(model.config, number) for number in range(model.config.num_hidden_layers)]
        numbers = [layer.self_attn.layer_idx for layer in self.layers]
        if numbers != list(range(len(self.windows))) or self.windows != windows_of(model.config):
            raise NotCovered("its layers or their windows are not those of its config")

    def whole(self) -> Program:
        parts = self.new_parts()
        self.embed(parts)
        for number in range(len(self.layers)):
            self.layer(parts, number, keeps=number == len(self.layers) - 1)
        self.head(parts)
        return parts.program

    def new_parts(self) -> Parts:
        table = self.model.model.embed_tokens.weight
        return Parts(Program(), table.shape[1], table.dtype, self.model.model.rotary_emb)

    def embed(self, parts: Parts) -> None:
        parts.embed(self.model.model.embed_tokens, self.family.embedding_scale(self.model.model))

    def head(self, parts: Parts) -> None:
        parts.head(self.model.model.norm, self.model.lm_head, self.family.logit_scale(self.model.config))

    def block(self, layer: Any) -> Any:
        return getattr(layer, self.family.block)

    def layer(self, parts: Parts, number: int, keeps: bool = False) -> Routed | None:
        """With `keeps`, only the tokens whose logits are wanted go on after attention."""
        family, layer = self.family, self.layers[number]
        block, scale, attention = self.block(layer), family.residual_scale(layer), layer.self_attn
        attended = family.attention(parts, attention, parts.normed(layer.input_layernorm), self.windows[number])
        if keeps:
            parts.program.keep(parts.residual, attended)
        parts.add(attention.o_proj, attended, scale)
        x, routed = parts.normed(layer.post_attention_layernorm), None
        if hasattr(block, "experts"):
            router, wider = getattr(block, family.router), partial(parts.normed, layer.post_attention_layernorm)
            routed = parts.experts(block.experts, router, family.rule(router), wider, x, scale)
        if (dense := block if routed is None else getattr(block, "shared_experts", None)) is not None:
            parts.dense_ffn(dense, x, scale)
        return routed
