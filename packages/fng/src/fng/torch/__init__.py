"""fng for torch tensors and torch's launchers."""

# ruff: noqa: E402
from fng._extras import require

require("torch", needed_by="The torch front end")

from fng.torch._exchange import Exchange, Receipt, Rows
from fng.torch._gpu_rows import GpuExchange
from fng.torch._gpu_static import StaticGpuExchange
from fng.torch._launcher import launcher_rendezvous
from fng.torch._ops import combine, dispatch
from fng.torch._stores import TorchStore
from fng.torch._tensors import check_routing, check_tensor, dtype_name

__all__ = [
    "Exchange",
    "GpuExchange",
    "Receipt",
    "Rows",
    "StaticGpuExchange",
    "TorchStore",
    "check_routing",
    "check_tensor",
    "combine",
    "dispatch",
    "dtype_name",
    "launcher_rendezvous",
]
