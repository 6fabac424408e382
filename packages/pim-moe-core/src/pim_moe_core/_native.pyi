from collections.abc import Sequence
from typing import TypeAlias

_Engine: TypeAlias = tuple[str, str, int]  # path, dtype, threads
_Packing: TypeAlias = tuple[Sequence[tuple[str, int, int]], bool]  # each part's format, bytes and detail; interleaved
_Banks: TypeAlias = tuple[Sequence[int], int, int, bool, str, int, _Packing]  # addresses, shape, .mT, dtype, bias
_Gate: TypeAlias = tuple[float, float, float, bool]  # limit, alpha, offset, interleaved
_Route: TypeAlias = tuple[int, int, int, int, int, int, int]  # T, K, E, P, and the addresses of offsets, pairs, places
_Rows: TypeAlias = tuple[int, bool]  # address, whether by token

def xla_handler() -> object: ...
def scratch_bytes() -> int: ...
def paths() -> list[str]: ...
def route(route: _Route, ids: int, /) -> None: ...
def to_places(engine: _Engine, route: _Route, rows: _Rows, banks: _Banks, out: int, /) -> None: ...
def to_tokens(engine: _Engine, route: _Route, hidden: int, weights: int, banks: _Banks, y: int, /) -> None: ...
def swiglu_layer(
    engine: _Engine, route: _Route, x: int, weights: int, gate_up: _Banks, down: _Banks, y: int, gates: int, /
) -> None: ...
def moe(
    engine: _Engine,
    x: int,
    ids: int,
    weights: int,
    narrow_weights: bool,
    tokens: int,
    top_k: int,
    gate_up: _Banks,
    down: _Banks,
    y: int,
    gate: _Gate,
    /,
) -> None: ...
def linear(engine: _Engine, x: int, tokens: int, banks: _Banks, out: int, /) -> None: ...
def expand(engine: _Engine, banks: _Banks, out: int, /) -> None: ...
def quantize(engine: _Engine, format: str, matrix: int, rows: int, depth: int, out: int, /) -> None: ...
def sum_places(engine: _Engine, route: _Route, rows: int, width: int, weights: int, y: int, /) -> None: ...
def sum_places_backward(
    engine: _Engine, route: _Route, d_y: int, rows: int, width: int, weights: int, d_rows: int, d_weights: int, /
) -> None: ...
def down_backward(
    engine: _Engine,
    route: _Route,
    d_y: int,
    rows: int,
    gated: bool,
    weights: int,
    banks: _Banks,
    d_rows: int,
    d_weights: int,
    weighted: int,
    /,
) -> None: ...
def matrix_gradient(engine: _Engine, route: _Route, d_out: _Rows, rows: _Rows, out: _Banks, /) -> None: ...
def bias_gradient(engine: _Engine, route: _Route, d_out: int, width: int, weights: int, out: int, /) -> None: ...
