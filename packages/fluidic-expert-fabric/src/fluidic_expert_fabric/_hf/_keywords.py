"""The keywords of transformers' `from_pretrained` that cannot work on a sharded model. All others go to it."""

from collections.abc import Mapping
from typing import Any

import torch

HUB_KEYWORDS = "cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token"

_SPLIT = 'To let transformers split the model, load it there, with ep_implementation="fluidic".'
REFUSED = {
    "state_dict": "Load it into a plain model, and pass that to fef.shard.",
    "max_memory": "To limit what a rank gives to experts, pass expert_memory.",
    "quantization_config": "A quantized checkpoint loads without it. To quantize or expand weights, pass quantize=.",
    "distributed_config": _SPLIT,
    "device_mesh": _SPLIT,
    "tp_plan": _SPLIT,
    "tp_size": _SPLIT,
    "kernel_config": "It may replace the layers that reach the other ranks' experts.",
}
DTYPES = torch.float32, torch.bfloat16, torch.float16


def check_keywords(keywords: Mapping[str, Any]) -> None:
    for name, reason in REFUSED.items():
        if keywords.get(name) is not None:
            raise ValueError(f"fef.from_pretrained cannot use {name}, so leave it out. {reason}")
    if keywords.get("use_safetensors") is False:
        raise ValueError("Only safetensors files can be read in parts, so leave out use_safetensors=False.")
    for name in "dtype", "torch_dtype":
        given = keywords.get(name)
        for dtype in given.values() if isinstance(given, dict) else [given]:
            if (vars(torch).get(dtype, dtype) if isinstance(dtype, str) else dtype) not in (None, "auto", *DTYPES):
                raise ValueError(f'{name} is {dtype!r}. Pass torch.float32, torch.bfloat16, torch.float16 or "auto".')
