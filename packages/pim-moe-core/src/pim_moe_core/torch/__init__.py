"""The layer for torch tensors: `moe` whole, or its steps apart. All are differentiable once."""

import fng.torch  # noqa: F401  (explains a missing torch)
from pim_moe_core._formats import FORMATS, QUANTIZED, fp8_format, line_bytes
from pim_moe_core.torch._gate import ClampedSwiGLU
from pim_moe_core.torch._layer import combine, down, linear, matmul, moe, route, up
from pim_moe_core.torch._packed import Packed
from pim_moe_core.torch._prepared import PreparedLayer
from pim_moe_core.torch._program import Program
from pim_moe_core.torch._quantizing import from_codes, integer_format, quantize, to_codes
from pim_moe_core.torch._ragged import PAGE_TOKENS, PageShape, Ragged
from pim_moe_core.torch._route import Route
from pim_moe_core.torch._views import Product, Rule, View

__all__ = [
    "FORMATS",
    "PAGE_TOKENS",
    "QUANTIZED",
    "ClampedSwiGLU",
    "Packed",
    "PageShape",
    "PreparedLayer",
    "Product",
    "Program",
    "Ragged",
    "Route",
    "Rule",
    "View",
    "combine",
    "down",
    "fp8_format",
    "from_codes",
    "integer_format",
    "line_bytes",
    "linear",
    "matmul",
    "moe",
    "quantize",
    "route",
    "to_codes",
    "up",
]
