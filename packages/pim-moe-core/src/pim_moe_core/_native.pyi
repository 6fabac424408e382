from collections.abc import Sequence
from typing import TypeAlias

_Engine: TypeAlias = tuple[str, str, int]  # path, dtype, threads
_Packing: TypeAlias = tuple[Sequence[tuple[str, int, int]], bool]  # each part's format, bytes and detail; interleaved
_Banks: TypeAlias = tuple[Sequence[int], int, int, bool, str, int, _Packing]  # addresses, shape, .mT, dtype, bias
_Gate: TypeAlias = tuple[float, float, float, bool]  # limit, alpha, offset, interleaved
_Route: TypeAlias = tuple[int, int, int, int, int, int, int]  # T, K, E, P, and the addresses of offsets, pairs, places
_Rows: TypeAlias = tuple[int, bool]  # address, whether by token
_View: TypeAlias = tuple[int, int, int, int, int, int, str]  # start, a row's bytes, offset, width, heads, step, dtype
_Numbers: TypeAlias = tuple[int, str]  # address, dtype
_Ragged: TypeAlias = tuple[int, int, int, int, Sequence[int]]  # T, S, M, L, and the arrays' addresses
_Site: TypeAlias = tuple[Sequence[int], int, int, int, int, int]  # pools, pages, arena, its tokens, result, row's bytes

PAGE_TOKENS: int
MOST_ROTATED: int
MOST_GROUPS: int

class Program:
    def __init__(self, path: str, /) -> None: ...
    def run(self, batch: _Ragged, site: _Site, function: int, context: int, threads: int, /) -> bool: ...
    def embed(self, dtype: str, table: _Banks, scale: float, out: _View, /) -> None: ...
    def copy(self, x: _View, scale: float, adds: bool, out: _View, /) -> None: ...
    def normalize(self, x: _View, weight: _Numbers, epsilon: float, out: _View, /) -> None: ...
    def angles(self, frequencies: _Numbers, scale: float, out: _View, /) -> None: ...
    def rotate(self, x: _View, angles: _View, interleaved: bool, out: _View, /) -> None: ...
    def swiglu(self, gate: _View, up: _View, out: _View, /) -> None: ...
    def keep(self, buffers: Sequence[_View], /) -> None: ...
    def multiply(
        self, x: _View, matrices: Sequence[_Banks], scale: float, adds: bool, outs: Sequence[_View], /
    ) -> None: ...
    def choose(
        self,
        logits: _View,
        sigmoid: bool,
        normalizes: bool,
        bias: _Numbers,
        groups: int,
        kept_groups: int,
        scale: float,
        ids: _View,
        weights: _View,
        /,
    ) -> None: ...
    def exchange(self, layer: int, x: _View, ids: _View, weights: _View, out: _View, /) -> None: ...
    def attend(
        self,
        layer: int,
        dtype: str,
        queries: _View,
        keys: _View,
        values: _View,
        latent: bool,
        scale: float,
        window: int,
        sinks: _Numbers,
        out: _View,
        /,
    ) -> None: ...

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
def prepare(engine: _Engine, gate_up: _Banks, down: _Banks, gate: _Gate, /) -> tuple[int, int, object]: ...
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
