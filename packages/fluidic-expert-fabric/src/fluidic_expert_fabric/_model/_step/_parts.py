"""The parts that families share, each as operations of a program."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from fluidic_expert_fabric._experts import PackedWeight, is_silu
from fluidic_expert_fabric._model._layer import ShardedLayer
from pim_moe_core.torch import Product, Program, Rule, View


class NotCovered(Exception):
    """The step cannot stand in for this forward pass. Its text completes "The step is not native, because"."""


class Routed(NamedTuple):
    """The buffers around a layer's experts."""

    rows: View
    ids: View
    weights: View
    sums: View


def weight_of(module: nn.Module, name: str = "weight") -> Any:
    """A parameter or a buffer as it lies, and not what a parametrization makes of it."""
    for tensors in module._parameters, module._buffers:
        if name in tensors:
            return weight.packed if isinstance(weight := tensors[name], PackedWeight) else weight
    raise NotCovered(f"the {name} of a {type(module).__name__} is no parameter")


class Parts:
    """Adds to `program`. Matmuls take their rows in `dtype`, and all else stays in float32.

    Attributes:
        residual: the stream to which each part adds.
    """

    def __init__(self, program: Program, hidden: int, dtype: torch.dtype, rotary: Any) -> None:
        if "dynamic" in rotary.rope_type or rotary.rope_type == "longrope":
            raise NotCovered(f"its rotary embedding, {rotary.rope_type}, changes with the length")
        self.program, self.dtype, self.residual = program, dtype, program.buffer("residual", hidden)
        frequencies = weight_of(rotary, "inv_freq")
        self._angles = program.buffer("angles", 2 * len(frequencies))
        program.angles(frequencies, rotary.attention_scaling, self._angles)

    def embed(self, embedding: Any, scale: float) -> None:
        if type(embedding) is not nn.Embedding or embedding.max_norm is not None:
            raise NotCovered(f"its embedding is a {embedding}")
        self.program.embed(weight_of(embedding), self.dtype, scale, self.residual)

    def head(self, norm: Any, linear: Any, scale: float) -> None:
        x = self.normed(norm)
        self.program.multiply(x, _product(linear, self.program.result(_outputs(linear), self.dtype)), scale=scale)

    def normed(self, norm: Any, dtype: torch.dtype | None = None) -> View:
        """The residual stream's."""
        return self._normalize(
            norm, self.residual, self.program.buffer("normed", self.residual.width, dtype or self.dtype)
        )

    def add(self, linear: Any, x: View, scale: float) -> None:
        self.program.multiply(x, _product(linear, self.residual), scale=scale, adds=True)

    def grouped_attention(self, attention: Any, x: View, window: int | None) -> View:
        """With norms of the queries and keys, and with sinks, if it has those. The result is not yet projected."""
        projected = self._project(x, queries=attention.q_proj, keys=attention.k_proj, values=attention.v_proj)
        queries, keys, values = (each.by_heads(attention.head_dim) for each in projected)
        for name, rows in ("q_norm", queries), ("k_norm", keys):
            if (norm := attention._modules.get(name)) is not None:
                self._normalize(norm, rows, rows)
            self.program.rotate(rows, self._angles, rows)
        out = self.program.buffer("attended", queries.row, self.dtype)
        sinks = weight_of(attention, "sinks") if hasattr(attention, "sinks") else None
        heads = out.by_heads(attention.head_dim)
        self.program.attend(
            queries, keys, values, self.dtype, heads, scale=attention.scaling, window=window, sinks=sinks
        )
        return out

    def latent_attention(self, attention: Any, x: View, window: int | None) -> View:
        """The cache holds one small row for all heads. It is never expanded: each query is taken into its space."""
        program, dtype, heads, interleaved = (
            self.program,
            self.dtype,
            attention.num_heads,
            attention.config.rope_interleave,
        )
        plain, turning, rank = attention.qk_nope_head_dim, attention.qk_rope_head_dim, attention.kv_lora_rank
        if attention.q_lora_rank is None:
            queries, compressed = self._project(x, queries=attention.q_proj, compressed=attention.kv_a_proj_with_mqa)
        else:
            low, compressed = self._project(x, low=attention.q_a_proj, compressed=attention.kv_a_proj_with_mqa)
            low = self._normalize(attention.q_a_layernorm, low, program.buffer("normed low", low.width, dtype))
            (queries,) = self._project(low, queries=attention.q_b_proj)
        latent, turned_key = compressed.split(rank)
        self._normalize(attention.kv_a_layernorm, latent, latent)
        program.rotate(turned_key, self._angles, turned_key, interleaved)

        absorbed = program.buffer("absorbed", heads * (rank + turning)).by_heads(rank + turning)
        narrowed = program.buffer("narrowed", heads * plain, dtype).by_heads(plain)
        plain_queries, turning_queries = queries.by_heads(plain + turning).split(plain)
        program.copy(plain_queries, narrowed)
        into_latent = _product(attention.kv_b_proj, absorbed.split(rank)[0])
        if into_latent.bias is not None:
            raise NotCovered("its kv_b_proj has a bias")
        program.multiply(narrowed, into_latent._replace(rows=slice(plain), transposed=True))
        program.rotate(turning_queries, self._angles, absorbed.split(rank)[1], interleaved)

        mixed = program.buffer("mixed", heads * rank, dtype).by_heads(rank)
        program.attend(absorbed, latent, turned_key, dtype, mixed, scale=attention.scaling, window=window, latent=True)
        out = program.buffer("attended", heads * attention.v_head_dim, dtype)
        program.multiply(mixed, into_latent._replace(out=out.by_heads(attention.v_head_dim), rows=slice(plain, None)))
        return out

    def dense_ffn(self, ffn: Any, x: View, scale: float) -> None:
        gate, up, down, activation = ffn.children()
        if not is_silu(activation):
            raise NotCovered(f"a dense layer's activation is {type(activation).__name__}")
        gates, ups = self._project(x, gates=gate, ups=up)
        self.program.swiglu(gates, ups, hidden := self.program.buffer("hidden", gates.width, self.dtype))
        self.add(down, hidden, scale)

    def experts(
        self, experts: Any, router: Any, rule: Rule, normed: Callable[[torch.dtype], View], x: View, scale: float
    ) -> Routed:
        """`normed` gives x in another dtype, for a router that is kept in a wider one."""
        if not isinstance(layer := vars(experts).get("forward"), ShardedLayer):
            raise NotCovered(f"its experts are in a {type(experts).__name__}")
        fabric, matrix = layer.fabric, weight_of(router)
        found, sharded = (
            (x.width, len(matrix), rule.top_k, x.dtype),
            (fabric.hidden, fabric.num_experts, fabric.top_k, fabric.dtype),
        )
        if found != sharded:
            raise NotCovered(f"a layer's width, experts, top-k and dtype are {found}, but were sharded as {sharded}")
        rows = x if getattr(matrix, "dtype", x.dtype) == x.dtype else normed(matrix.dtype)
        logits = self.program.buffer("router", len(matrix))
        self.program.multiply(
            rows, Product(matrix, weight_of(router, "bias") if hasattr(router, "bias") else None, logits)
        )
        routed = Routed(x, *self.program.choose(logits, rule), self.program.buffer("sums", x.width, self.dtype))
        self.program.exchange(layer.number, *routed)
        self.program.copy(routed.sums, self.residual, scale, adds=True)
        return routed

    def _normalize(self, norm: Any, x: View, out: View) -> View:
        self.program.normalize(x, weight_of(norm), norm.variance_epsilon, out)
        return out

    def _project(self, x: View, **linears: Any) -> list[View]:
        """In one pass, into buffers of these names."""
        products = [_product(each, self.program.buffer(name, _outputs(each))) for name, each in linears.items()]
        self.program.multiply(x, *products)
        return [product.out for product in products]


def _outputs(linear: Any) -> int:
    if type(linear) is not nn.Linear:
        raise NotCovered(f"it has a {type(linear).__name__} in place of a Linear")
    return len(weight_of(linear))


def _product(linear: Any, out: View) -> Product:
    _outputs(linear)
    return Product(weight_of(linear), weight_of(linear, "bias"), out)
