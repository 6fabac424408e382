"""fng inside JAX programs."""

# ruff: noqa: E402
from fng._extras import require

require("jax", needed_by="The JAX front end")

from fng.jax._arrays import check_array, check_routing, dtype_name
from fng.jax._cuda import launch
from fng.jax._ffi import ffi_call, vary_alike
from fng.jax._private import has_started
from fng.jax._ranks import MeshReceipt, Ranks

__all__ = [
    "MeshReceipt",
    "Ranks",
    "check_array",
    "check_routing",
    "dtype_name",
    "ffi_call",
    "has_started",
    "launch",
    "vary_alike",
]
