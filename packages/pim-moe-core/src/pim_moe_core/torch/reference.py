"""The layer and the parts of a step in plain torch, which the kernels are tested against. Autograd gives its gradients.

All is in float64. Between the steps, rows are by pair, [T, K, N], and zeros for unused slots.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from pim_moe_core.torch._views import Rule

__all__ = ["attend", "choose", "combine", "matmul", "moe", "normalize", "rotate", "route", "swiglu", "up"]


def swiglu(rows: Tensor) -> Tensor:
    gate, up = rows.chunk(2, dim=-1)
    return torch.nn.functional.silu(gate) * up


def route(expert_ids: Tensor, num_experts: int) -> tuple[Tensor, Tensor]:
    """The offsets and pairs of a `Route`, from a mask and a running count."""
    ids = expert_ids.flatten().long()
    mask = ids[:, None] == torch.arange(num_experts, device=ids.device)
    offsets = torch.nn.functional.pad(mask.sum(0).cumsum(0), (1, 0))
    places = offsets[:-1] + mask.cumsum(0) - 1
    pairs = torch.full_like(ids, -1)
    pairs[places[mask]] = (ids >= 0).nonzero().flatten()
    return offsets.int(), pairs.int()


def matmul(rows: Tensor, expert_ids: Tensor, matrices: Tensor, bias: Tensor | None = None) -> Tensor:
    """Each pair's row [T, K, M] by its expert's matrix, one expert at a time."""
    out = rows.new_zeros(*expert_ids.shape, matrices.shape[1], dtype=torch.float64)
    rows = rows.double()
    for expert, matrix in enumerate(matrices.double()):
        own = expert_ids == expert
        out[own] = rows[own] @ matrix.T + (0 if bias is None else bias[expert].double())
    return out


def up(x: Tensor, expert_ids: Tensor, matrices: Tensor, bias: Tensor | None = None) -> Tensor:
    return matmul(x.double()[:, None].expand(-1, expert_ids.shape[1], -1), expert_ids, matrices, bias)


def combine(rows: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
    used = expert_ids[..., None] >= 0
    return (rows.double().where(used, 0) * weights.double()[..., None].where(used, 0)).sum(1)


def moe(
    x: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    activation: Callable[[Tensor], Tensor] = swiglu,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
) -> Tensor:
    y = torch.zeros_like(x, dtype=torch.float64)
    x, weights = x.double(), weights.double()
    for expert, (first, second) in enumerate(zip(gate_up, down, strict=True)):
        token, slot = torch.where(expert_ids == expert)
        rows = x[token] @ first.double().T + (0 if gate_up_bias is None else gate_up_bias[expert].double())
        rows = activation(rows) @ second.double().T + (0 if down_bias is None else down_bias[expert].double())
        y.index_add_(0, token, weights[token, slot, None] * rows)
    return y


def normalize(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    x = x.double()
    return x / (x.square().mean(-1, keepdim=True) + epsilon).sqrt() * weight.double()


def rotate(x: Tensor, angles: Tensor, interleaved: bool = False) -> Tensor:
    """x [T, heads, D] by angles [T, D / 2]."""
    pairs = x.double().unflatten(-1, (-1, 2)).unbind(-1) if interleaved else x.double().chunk(2, -1)
    turned = torch.complex(*pairs) * (1j * angles.double()[:, None]).exp()
    return torch.cat((turned.real, turned.imag), -1)


def attend(
    queries: Tensor, keys: Tensor, values: Tensor, scale: float, window: int | None = None, sinks: Tensor | None = None
) -> Tensor:
    """One sequence, of which the queries are the last tokens. All are [tokens, heads, width]."""
    (count, heads, _), length = queries.shape, len(keys)
    keys, values = (each.double().repeat_interleave(heads // each.shape[1], 1) for each in (keys, values))
    behind = torch.arange(length - count, length)[:, None] - torch.arange(length)
    scores = torch.einsum("qhd,khd->hqk", queries.double(), keys) * scale
    scores = scores.masked_fill((behind < 0) | (behind >= (window or length)), -torch.inf)
    if sinks is not None:
        scores = torch.cat((scores, sinks.double()[:, None, None].expand(-1, count, 1)), -1)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., :length], values)


def choose(logits: Tensor, rule: Rule) -> Tensor:
    """Each token's weights [T, E], with zeros for the experts that it does not choose."""
    scores = logits.double().sigmoid() if rule.sigmoid else logits.double().softmax(-1)
    keys = (scores + (0 if rule.bias is None else rule.bias)).unflatten(1, (rule.groups, -1))
    if rule.kept_groups < rule.groups:
        ranks = keys.topk(2).values.sum(-1).argsort(descending=True).argsort()
        keys = keys.masked_fill(ranks[..., None] >= rule.kept_groups, -torch.inf)
    weights = scores * (keys.flatten(1).argsort(descending=True).argsort() < rule.top_k)
    return torch.div(weights, weights.sum(1, keepdim=True) if rule.normalizes else 1) * rule.scale
