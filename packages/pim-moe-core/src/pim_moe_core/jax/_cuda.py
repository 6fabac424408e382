"""The layer on a GPU: our kernels route, gather, multiply and sum, and XLA activates."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from fng.cuda import Kernel, row_geometry
from fng.jax import dtype_name, launch
from pim_moe_core import _cuda_sources as sources
from pim_moe_core.jax._checks import Activation
from pim_moe_core.jax._grouped import project, project_back, stack_gradient
from pim_moe_core.jax._kept import Kept
from pim_moe_core.jax._plain import swiglu


@dataclass(frozen=True)
class CudaLayer:
    """`Layer` for a GPU, and for at least one token. An id that is out of range counts as -1.

    The kernels skip the unused places, whose rows therefore hold anything, and no result depends on those.
    """

    activation: Activation | None

    def forward(self, x: Array, ids: Array, weights: Array, gate_up: Array, down: Array) -> Array:
        return self.forward_keeping(x, ids, weights, gate_up, down)[0]

    def forward_keeping(self, x: Array, ids: Array, weights: Array, gate_up: Array, down: Array) -> tuple[Array, Kept]:
        offsets, pairs, places = route = _route(ids, len(gate_up))
        # Cleared, because these may leave the program, where jax_debug_nans would read them.
        gates = project(_gather(x, pairs), gate_up, offsets, clear=True)
        y = _sum_places(project(self._activate(gates), down, offsets), weights, places)
        return y, Kept(x, weights, route, gates)

    def backward(self, kept: Kept, gate_up: Array, down: Array, d_y: Array) -> tuple[Array, Array, Array, Array]:
        """The gradients of x, the weights, gate_up and down."""
        x, weights, (offsets, pairs, places), gates = kept
        hidden, pull_back = jax.vjp(self._activate, gates)
        # The weights are applied to the narrow rows, so the second matmul's result need not be kept.
        d_out, scales = _gather(d_y, pairs), weights.ravel()[pairs, None]
        unscaled = project_back(d_out, down, offsets).astype(jnp.float32)
        d_weights = jnp.where(places >= 0, (unscaled * hidden.astype(jnp.float32)).sum(axis=1)[places], 0)
        (d_gates,) = pull_back((scales * unscaled).astype(x.dtype))
        d_x = _sum_places(project_back(d_gates, gate_up, offsets), jnp.ones_like(weights), places)
        d_gate_up = stack_gradient(d_gates, _gather(x, pairs), offsets)
        d_down = stack_gradient(d_out, (scales * hidden.astype(jnp.float32)).astype(x.dtype), offsets)
        return d_x, d_weights, d_gate_up, d_down

    def _activate(self, gates: Array) -> Array:
        hidden = swiglu(gates.astype(jnp.float32)) if self.activation is None else self.activation(gates)
        return hidden.astype(gates.dtype)


def _route(ids: Array, experts: int) -> list[Array]:
    """The offsets, pairs and places."""
    wide = jnp.stack([ids, ids >> 31], axis=-1)  # int64, which JAX may not have
    results = [jax.ShapeDtypeStruct(shape, jnp.int32) for shape in ((experts + 1,), (ids.size,), ids.shape, (1,))]
    return launch(sources.ROUTE, experts + 1, sources.route_threads(ids.size), wide, ids.size, *results, -1)[:3]


def _gather(x: Array, pairs: Array) -> Array:
    return _on_rows(sources.GATHER, len(pairs), x, pairs, len(pairs) // len(x))


def _sum_places(rows: Array, weights: Array, places: Array) -> Array:
    return _on_rows(sources.SUM_PLACES_ORDERED, len(places), rows, places, weights, 1, places.shape[1])


def _on_rows(kernel: Kernel, count: int, rows: Array, *arguments: Any) -> Array:
    """The kernel makes `count` rows like `rows`."""
    packs, threads, macros = row_geometry(dtype_name(rows.dtype), rows.shape[1], aligned=True)
    out = jax.ShapeDtypeStruct((count, rows.shape[1]), rows.dtype)
    return launch(kernel, count, threads, out, rows, *arguments, packs, macros=macros)[0]
