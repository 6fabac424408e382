"""The parts that take `--formats`. Rank 0 runs them, and starts what processes they need."""

from argparse import Namespace
from collections.abc import Callable, Iterator

import torch.distributed as dist

from fluidic_cli._bench import _accuracy, _decode, _kt_kernel, _packed_layer, _packed_memory, _server
from fluidic_cli._bench._results import Cost, Divergence, Memory, Speed
from fng import Rendezvous

_Result = Speed | Memory | Divergence | Cost
_PARTS: dict[str, tuple[Callable[[Namespace], Iterator[_Result]], tuple[str, ...]]] = {
    "packed-layer": (_packed_layer.measure_packed_layers, _packed_layer.FORMATS),
    "packed-memory": (_packed_memory.measure_packed_memory, _packed_memory.FORMATS),
    "kt-kernel": (_kt_kernel.measure_kt_kernel, _kt_kernel.FORMATS),
    "llama.cpp": (_accuracy.measure_llama_cpp, _accuracy.FORMATS),
    "decode": (_decode.measure_decode, _decode.FORMATS),
    "serve": (_server.measure_server, _server.FORMATS),
}


def check_quantized(arguments: Namespace) -> None:
    """Before anything is timed."""
    known = {format for part, (_, formats) in _PARTS.items() if part in arguments.only for format in formats}
    if unknown := sorted(set(arguments.formats or ()) - known):
        remedy = f"Use some of: {', '.join(sorted(known))}." if known else "Pass --only quantized too."
        raise ValueError(f"None of these parts measures the format {unknown[0]}. {remedy}")
    if "llama.cpp" in arguments.only and arguments.source_gguf:
        _accuracy.check_reference(arguments)


def measure_quantized(arguments: Namespace, seat: Rendezvous) -> Iterator[_Result]:
    for part, (measure, formats) in _PARTS.items():
        if part in arguments.only and set(formats) & set(arguments.formats or formats):
            if seat.rank == 0:
                yield from measure(arguments)
            dist.barrier()  # so that no one wait of the other ranks has to outlast all parts
