"""The tokenizer in a GGUF file gives the original's ids."""

import json

import pytest
from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers, trainers
from transformers import AutoTokenizer, GPT2Tokenizer, LlamaTokenizer, Qwen2Tokenizer

from fluidic_expert_fabric import CheckpointError
from fluidic_expert_fabric._checkpoints._gguf import GgufModel
from gguf_files import SPECIAL, TEMPLATE, TOKENS, tiny_draft, write_gguf

TEXTS = [
    "the river runs north, and THEY'LL say it's 12345 metres wide.\n\n1.  then 23",
    "<|im_start|>the river<|im_end|> the <think>north</think>river <|im_end|><|im_start|>",
    "  two spaces\tand a tab \n",
    "cafe\u0301 or caf\u00e9, 河流 🦦 riverBank/\n",
    "",
]
ADDED = {"<|im_start|>": 3, "<|im_end|>": 3, "<think>": 4, "</think>": 4}


def opened(tmp_path, **keys):
    """The keys are those under tokenizer.ggml, unless they have a dot."""
    named = {key if "." in key else f"tokenizer.ggml.{key}": value for key, value in keys.items() if value is not None}
    return GgufModel(str(write_gguf(tmp_path / "tiny.gguf", {"general.architecture": "llama"} | named)), None, {})


def trained(pre_tokenizer, alphabet=()):
    """Its tokens and merges. The texts are hardly split, so that merges cross the borders that a pattern draws."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizer
    trainer = trainers.BpeTrainer(vocab_size=len(alphabet) + 90, initial_alphabet=list(alphabet), show_progress=False)
    backend.train_from_iterator([TEXTS[0], TEXTS[2], "the north river " * 3], trainer)
    model = json.loads(backend.to_str())["model"]
    return sorted(model["vocab"], key=model["vocab"].get), [tuple(merge) for merge in model["merges"]]


def with_added(original):
    original.add_tokens([AddedToken(token, special=kind == 3, normalized=False) for token, kind in ADDED.items()])
    return original


def assert_same_tokenizer(tokenizer, original):
    assert len(tokenizer) == len(original)
    for text in TEXTS:
        ids = original(text).input_ids
        assert tokenizer(text).input_ids == ids, text
        for skip in (False, True):
            assert tokenizer.decode(ids, skip_special_tokens=skip) == original.decode(ids, skip_special_tokens=skip)


@pytest.mark.quick
@pytest.mark.parametrize(("pre", "kind"), [("qwen2", Qwen2Tokenizer), ("refact", GPT2Tokenizer)])
def test_a_byte_level_tokenizer_gives_the_originals_ids_also_after_saving(pre, kind, tmp_path):
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokens, merges = trained(to_bytes, to_bytes.alphabet())
    none = dict.fromkeys(["unk_token", "bos_token", "eos_token", "pad_token"])
    original = with_added(kind(vocab={token: id for id, token in enumerate(tokens)}, merges=merges, **none))
    tokenizer = opened(
        tmp_path, model="gpt2", pre=pre, tokens=[*tokens, *ADDED, "[PAD]"], merges=list(map(" ".join, merges)),
        token_type=[*[1] * len(tokens), *ADDED.values(), 5],
    ).tokenizer()  # fmt: skip
    assert_same_tokenizer(tokenizer, original)
    tokenizer.save_pretrained(tmp_path / "saved")
    assert_same_tokenizer(AutoTokenizer.from_pretrained(tmp_path / "saved"), original)


@pytest.mark.parametrize(("spaced", "scored"), [(None, True), (False, True), (True, False)])
def test_a_sentencepiece_tokenizer_gives_the_originals_ids(spaced, scored, tmp_path):
    pieces, merges = trained(pre_tokenizers.Metaspace())
    # With scores, the ids need not be in the order of the merges.
    tokens = [
        "<unk>",
        "<s>",
        "</s>",
        *(f"<0x{byte:02X}>" for byte in range(256)),
        *(sorted(pieces) if scored else pieces),
    ]
    vocabulary = {token: id for id, token in enumerate(tokens)}
    original = with_added(LlamaTokenizer(vocabulary, merges, add_prefix_space=spaced, add_bos_token=True))
    tokenizer = opened(
        tmp_path, model="llama", tokens=[*tokens, *ADDED], add_space_prefix=spaced,
        token_type=[2, 3, 3, *[6] * 256, *[1] * len(pieces), *ADDED.values()],
        scores=[-float(pieces.index(token)) if scored and token in pieces else -1000.0 for token in [*tokens, *ADDED]],
    ).tokenizer()  # fmt: skip
    assert_same_tokenizer(tokenizer, original)
    assert (tokenizer.bos_token, tokenizer.eos_token, tokenizer.unk_token) == ("<s>", "</s>", "<unk>")


def tiny_keys(**changes):
    keys = {key.removeprefix("tokenizer.ggml."): value for key, value in tiny_draft().keys.items()}
    return keys | changes


@pytest.mark.parametrize(
    ("pre", "pieces"),
    [
        ("refact", "It|'s| riverBank|.|x| 12345|河流ab| +/|\n"),
        ("qwen2", "It|'s| riverBank|.x| |1|2|3|4|5|河流ab| +/\n"),
        ("llama-bpe", "It|'s| riverBank|.x| |123|45|河流ab| +/\n"),
        ("gpt-4o", "It's| river|Bank|.x| |123|45|河流ab| +\n/"),
        ("kimi-k2", "It's| river|Bank|.x| |123|45|河流|ab| +\n|/"),
        ("deepseek-v3", "It|'s| riverBank|.x| |123|45|河流|ab| +/\n"),
    ],
)
def test_each_pre_tokenizer_splits_in_its_own_way(pre, pieces, tmp_path):
    text, tokenizer = pieces.replace("|", ""), opened(tmp_path, **tiny_keys(pre=pre)).tokenizer()
    spans = tokenizer.backend_tokenizer.pre_tokenizer.pre_tokenize_str(text)
    assert "|".join(text[start:end] for _, (start, end) in spans) == pieces


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, "a"),
        ({"add_bos_token": True}, "<|im_start|>a"),
        ({"add_eos_token": True}, "a<|im_end|>"),
        ({"pre": "llama-bpe"}, "<|im_start|>a"),
        ({"pre": "llama-bpe", "add_bos_token": False}, "a"),
    ],
)
def test_the_first_and_last_tokens_are_added_as_the_file_says(keys, expected, tmp_path):
    tokenizer = opened(tmp_path, **tiny_keys(**keys)).tokenizer()
    assert tokenizer.decode(tokenizer("a").input_ids) == expected
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": "the"}], add_generation_prompt=True)
    assert tokenizer.decode(prompt["input_ids"]) == "<|im_start|>user\nthe<|im_end|><|im_start|>assistant\n"


def test_named_chat_templates_are_kept(tmp_path):
    tokenizer = opened(tmp_path, **tiny_keys(**{"tokenizer.chat_template.tool_use": "tools"})).tokenizer()
    assert tokenizer.chat_template == {"default": TEMPLATE, "tool_use": "tools"}


@pytest.mark.parametrize(
    ("added", "keys", "stops"),
    [
        ([], {}, ["<|im_end|>"]),
        (["<|endoftext|>", "<turn>"], {"eot_token_id": len(TOKENS) + 4}, ["<|im_end|>", "<turn>", "<|endoftext|>"]),
        (["<|end|>"], {}, ["<|im_end|>", "<|end|>"]),
        (["<|end|>", "<|return|>", "<|call|>"], {}, ["<|im_end|>", "<|return|>", "<|call|>"]),
    ],
)
def test_generation_stops_at_every_token_that_ends_a_turn(added, keys, stops, tmp_path):
    tokens = [*TOKENS, *SPECIAL, *added, "</s>"]
    types = [*[1] * len(TOKENS), *[3] * len(SPECIAL + added), 1]
    found = opened(tmp_path, **tiny_keys(tokens=tokens, token_type=types, **keys)).generation_config().eos_token_id
    assert [tokens[id] for id in (found if isinstance(found, list) else [found])] == stops


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"pre": "newest"}, "pre-tokenizer newest.*AutoTokenizer"),
        ({"pre": None}, "names no pre-tokenizer.*AutoTokenizer"),
        ({"model": "bert"}, "of the kind bert"),
        ({"tokens": None, "token_type": None}, "has no tokenizer"),
        ({"merges": None}, "lacks the key tokenizer.ggml.merges"),
        ({"merges": ["x y"]}, "merge 'x y' does not fit"),
        ({"token_type": [1]}, "but 1 token types"),
        ({"tokens": [1, 2]}, "is not a list of str"),
        ({"model": "llama"}, "but 0 scores"),
    ],
)
def test_a_tokenizer_is_never_guessed(keys, message, tmp_path):
    with pytest.raises(CheckpointError, match=message):
        opened(tmp_path, **tiny_keys(**keys)).tokenizer()
