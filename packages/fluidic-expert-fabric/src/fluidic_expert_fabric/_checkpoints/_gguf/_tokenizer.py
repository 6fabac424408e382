"""A GGUF file's vocabulary as a transformers tokenizer."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers, processors
from tokenizers.models import BPE
from transformers import TokenizersBackend

from fluidic_expert_fabric._checkpoints._gguf._header import Header
from fluidic_expert_fabric._checkpoints._reading import damaged
from fluidic_expert_fabric._core import CheckpointError

_REMEDY = "Load the original model's tokenizer with transformers' AutoTokenizer."
_SPECIAL = (TokenType.CONTROL, TokenType.UNKNOWN)
_ROLES = {"bos": "bos", "eos": "eos", "pad": "padding", "unk": "unknown"}
# Files name one or two of the tokens that end a turn, and llama.cpp knows the others by their text.
_STOPS = {
    "</s>", "<|call|>", "<|end|>", "<|end_of_text|>", "<|endoftext|>", "<|eom_id|>", "<|eot_id|>", "<|im_end|>",
    "<|return|>", "<\uff5cend\u2581of\u2581sentence\uff5c>", "[EOS]", "[EOT]",
}  # fmt: skip

_CONTRACTION, _LEAD, _SPACES = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_SIGNS, _THREE_DIGITS = r" ?[^\s\p{L}\p{N}]+", r"\p{N}{1,3}"


def _words(digits: str) -> str:
    return "|".join([_CONTRACTION, _LEAD + r"\p{L}+", digits, _SIGNS + r"[\r\n]*", _SPACES])


def _words_by_case(letters: str, after_signs: str) -> str:
    """It also splits camelCase. `letters` narrows the classes of letters."""
    upper, lower = (rf"[{own}\p{{Lm}}\p{{Lo}}\p{{M}}{letters}]" for own in (r"\p{Lu}\p{Lt}", r"\p{Ll}"))
    words = [f"{_LEAD}{word}{_CONTRACTION}?" for word in (f"{upper}*{lower}+", f"{upper}+{lower}*")]
    return "|".join([*words, _THREE_DIGITS, f"{_SIGNS}[{after_signs}]*", _SPACES])


class _Splitting(NamedTuple):
    """What `tokenizer.ggml.pre` stands for.

    Attributes:
        patterns: each splits the pieces of the one before. With none, it is GPT-2's.
        whole_words: a piece that is in the vocabulary is one token, whatever the merges would make of it.
    """

    patterns: tuple[str, ...] = ()
    nfc: bool = False
    whole_words: bool = False
    add_bos: bool = False


_LLAMA3 = _Splitting((_words(_THREE_DIGITS),), whole_words=True, add_bos=True)
_QWEN2 = _Splitting((_words(r"\p{N}"),), nfc=True)
_DEEPSEEK3 = (
    _THREE_DIGITS,
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
)
_SPLITTINGS = {
    "dbrx": _Splitting(_LLAMA3.patterns),
    "deepseek-r1-qwen": _QWEN2,
    "deepseek-v3": _Splitting(_DEEPSEEK3),
    "gpt-2": _Splitting(),
    "gpt-4o": _Splitting((_words_by_case("", r"\r\n/"),), whole_words=True),
    "kimi-k2": _Splitting((r"\p{Han}+|" + _words_by_case(r"&&[^\p{Han}]", r"\r\n"),), whole_words=True),
    "llama-bpe": _LLAMA3,
    "llama-v3": _LLAMA3,
    "llama3": _LLAMA3,
    "olmo": _Splitting(nfc=True),
    "qwen2": _QWEN2,
    # Granite's. llama.cpp splits off digits first, but Granite's own tokenizer.json does not.
    "refact": _Splitting(),
}


def token_ids(header: Header) -> dict[str, int | None]:
    """Under the names that configs have for them."""
    return {f"{role}_token_id": _id_of(header, _ROLES[role]) for role in ("bos", "eos", "pad")}


def stop_ids(header: Header) -> list[int]:
    tokens, types = _vocabulary(header)
    named = {token: id for id, token in enumerate(tokens) if token in _STOPS and types[id] != TokenType.NORMAL}
    if "<|return|>" in named and "<|call|>" in named:
        named.pop("<|end|>", None)  # in gpt-oss it ends the reasoning, and the answer follows
    found = [*(_id_of(header, role) for role in ("eos", "eot", "eom")), *named.values()]
    return list(dict.fromkeys(id for id in found if id is not None))


def tokenizer_of(header: Header, keywords: dict[str, Any]) -> Any:
    kind = header.get("tokenizer.ggml.model", str)
    tokens, types = _vocabulary(header)
    if kind not in ("gpt2", "llama") or not tokens:
        found = f"a tokenizer of the kind {kind}, which Fluidic does not read" if tokens else "no tokenizer"
        raise CheckpointError(f"{header.path} has {found}. {_REMEDY}")
    # The converter pads the list to the embedding's rows.
    while len(tokens) > 1 and types[len(tokens) - 1] == TokenType.UNUSED:
        tokens.pop()
    ids = {role: _id_of(header, key) for role, key in _ROLES.items()}
    roles = {role: (tokens[id], id) for role, id in ids.items() if id is not None and id < len(tokens)}
    backend, add_bos = _byte_level(header, tokens) if kind == "gpt2" else (_sentencepiece(header, tokens, types), True)
    backend.add_tokens(
        [
            AddedToken(token, special=type_ in _SPECIAL, normalized=False)
            for token, type_ in zip(tokens, types, strict=False)
            if type_ in _SPECIAL or type_ == TokenType.USER_DEFINED
        ]
    )
    backend.post_processor = _framing(header, roles, add_bos)
    context = header.get(f"{header.get('general.architecture', str)}.context_length", int)
    stored = {"chat_template": _templates(header), "clean_up_tokenization_spaces": False, "model_max_length": context}
    stored |= {f"{role}_token": token for role, (token, _) in roles.items()}
    return TokenizersBackend(tokenizer_object=backend, **stored | keywords)


def _id_of(header: Header, role: str) -> int | None:
    found = header.get(f"tokenizer.ggml.{role}_token_id", int)
    if found is None and header.get("tokenizer.ggml.model", str) == "llama":
        return {"unknown": 0, "bos": 1, "eos": 2}.get(role)
    # Some converters wrote -1 for none, also as an unsigned number.
    return found if found is not None and 0 <= found < 1 << 31 else None


def _vocabulary(header: Header) -> tuple[list[str], list[int]]:
    tokens = header.list_of("tokenizer.ggml.tokens", str)
    types = header.list_of("tokenizer.ggml.token_type", int) or [TokenType.NORMAL.value] * len(tokens)
    if len(types) != len(tokens):
        raise damaged(header.path, f"it has {len(tokens)} tokens, but {len(types)} token types")
    return tokens, types


def _byte_level(header: Header, tokens: list[str]) -> tuple[Tokenizer, bool]:
    """Also whether texts start with a token, unless the file says."""
    name = header.get("tokenizer.ggml.pre", str)
    if name not in _SPLITTINGS:
        found = f"names the pre-tokenizer {name}, which Fluidic does not know" if name else "names no pre-tokenizer"
        raise CheckpointError(f"{header.path} {found}, so the ids could be wrong. {_REMEDY}")
    splitting = _SPLITTINGS[name]
    merges = [tuple(merge.split(" ")) for merge in header.list_of("tokenizer.ggml.merges", str)]
    if not merges:
        raise CheckpointError(f"{header.path} lacks the key tokenizer.ggml.merges. {_REMEDY}")
    backend = _bpe(header, tokens, merges, ignore_merges=splitting.whole_words)
    if splitting.nfc:
        backend.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not splits)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes]) if splits else to_bytes
    backend.decoder = decoders.ByteLevel()
    return backend, splitting.add_bos


def _sentencepiece(header: Header, tokens: list[str], types: list[int]) -> Tokenizer:
    scores = header.list_of("tokenizer.ggml.scores", float)
    if len(scores) != len(types):
        raise damaged(header.path, f"it has {len(types)} tokens, but {len(scores)} scores")
    pieces = {token: scores[id] for id, token in enumerate(tokens) if types[id] == TokenType.NORMAL}
    unknown = tokens[types.index(TokenType.UNKNOWN)] if TokenType.UNKNOWN in types else None
    backend = _bpe(header, tokens, _merges_by_score(pieces), unk_token=unknown, fuse_unk=True, byte_fallback=True)
    spaced = header.get("tokenizer.ggml.add_space_prefix", bool) is not False
    # Only at the start of the text, as in the original. llama.cpp also puts a space after each added token.
    backend.pre_tokenizer = pre_tokenizers.Metaspace("▁", "first" if spaced else "never", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)] if spaced else steps)
    return backend


def _merges_by_score(pieces: dict[str, float]) -> list[tuple[str, str]]:
    """SentencePiece joins the two neighbours that make the best piece, and of equals the leftmost."""
    if len(set(pieces.values())) == 1:  # a file made from tokenizer.json has no real scores, but has their order
        pieces = {piece: -place for place, piece in enumerate(pieces)}
    pairs = [
        (piece[:cut], piece[cut:])
        for piece in pieces
        for cut in range(1, len(piece))
        if piece[:cut] in pieces and piece[cut:] in pieces
    ]
    return sorted(pairs, key=lambda pair: (-pieces[pair[0] + pair[1]], -len(pair[0]), -len(pair[1])))


def _bpe(header: Header, tokens: list[str], merges: Sequence[Any], **options: Any) -> Tokenizer:
    vocabulary = {token: id for id, token in enumerate(tokens)}
    # Checked here, since the library panics on some bad merges.
    for merge in merges:
        if len(merge) != 2 or not all(piece in vocabulary for piece in (*merge, "".join(merge))):
            raise damaged(header.path, f"its merge {' '.join(merge)!r} does not fit its vocabulary")
    return Tokenizer(BPE(vocabulary, list(merges), **options))


def _framing(header: Header, roles: dict[str, tuple[str, int]], add_bos: bool) -> processors.TemplateProcessing:
    """It puts the first and last tokens around a text."""
    added = []
    for role, default in (("bos", add_bos), ("eos", False)):
        wanted = header.get(f"tokenizer.ggml.add_{role}_token", bool)
        if role in roles and (default if wanted is None else wanted):
            added.append(role)
    first, second = (
        [f"{part}:{number}" for part in ("bos", text, "eos") if part == text or part in added]
        for number, text in enumerate(("$A", "$B"))
    )
    specials = [{"id": role, "ids": [roles[role][1]], "tokens": [roles[role][0]]} for role in added]
    return processors.TemplateProcessing(single=first, pair=first + second, special_tokens=specials)


def _templates(header: Header) -> str | dict[str, str] | None:
    key = "tokenizer.chat_template"
    named = {
        each.removeprefix(f"{key}."): header.need(each, str) for each in header.values if each.startswith(f"{key}.")
    }
    default = header.get(key, str)
    return (named | ({"default": default} if default else {})) if named else default
