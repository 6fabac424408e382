"""The scheduler, the cache and the ways to run a model, against plain transformers."""

import random
import sys

import numpy as np
import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import fluidic_expert_fabric as fef
from chat_models import chat_model, chat_tokenizer, plain_text
from fluidic_expert_fabric._model import PagePool
from fluidic_expert_fabric._server._prefixes import Prefixes
from fluidic_expert_fabric._server._sampling import Sampler
from fluidic_expert_fabric._server._scheduler import Scheduler, Tokens, ragged
from fluidic_expert_fabric._server._vocabulary import Vocabulary
from fluidic_expert_fabric.serving import Engine, Limits, Request, Sampling, Text
from pim_moe_core.torch import PAGE_TOKENS


@pytest.mark.quick
@pytest.mark.parametrize("seed", range(20))
def test_every_token_sees_its_own_past_and_all_pages_come_back(seed):
    """A page holds each token's whole prefix here, so a wrong share or a stale page shows."""
    chance, size = random.Random(seed), 8
    scheduler, memory = Scheduler(Prefixes(PagePool(size), size), chance.randint(1, 6)), {}
    stems = [[chance.randrange(3) for _ in range(200)] for _ in range(2)]
    goals, seen = {}, {}
    for _ in range(30):
        ids = [*chance.choice(stems)[: chance.choice([0, 31, 32, 64, 150])], chance.randrange(3)]
        sequence = Tokens(ids=ids, scored=chance.choice([0, len(ids) - 1, len(ids) - 1]))
        goals[sequence], seen[sequence] = len(ids) + chance.randint(1, 100), sequence.scored
    arriving = list(goals)
    while arriving or scheduler.running or scheduler.waiting:
        if arriving and chance.random() < 0.1:
            scheduler.waiting.append(arriving.pop())
        if (present := [*scheduler.running, *scheduler.waiting]) and chance.random() < 0.003:
            scheduler.remove(chance.choice(present))
            continue
        counts = scheduler.plan(budget := chance.randint(2, 70))
        assert bool(counts) == bool(present) and sum(each for each in counts.values() if each > 1) <= budget
        if not counts:
            continue
        batch = ragged(counts)
        wanted = iter(batch.positions[batch.logit_rows].tolist())
        for table, (sequence, count) in zip(batch.block_table.tolist(), counts.items(), strict=True):
            prefix = 0
            for position, token in enumerate(sequence.ids[: sequence.done + count]):
                place, prefix = (table[position // PAGE_TOKENS], position % PAGE_TOKENS), hash((prefix, token))
                if position >= sequence.done:
                    memory[place] = prefix
                assert memory[place] == prefix and place[0] < size
            for position in sequence.wanted(count):
                assert next(wanted) == position == seen[sequence]
                sequence.scored = seen[sequence] = position + 1
            scheduler.advance(sequence, count)
            if not sequence.left:
                sequence.ids.append(chance.randrange(3))
            if len(sequence.ids) == goals[sequence]:
                scheduler.remove(sequence)
    assert scheduler.prefixes.room == size


def test_equal_prompts_are_read_once_and_a_short_one_overtakes_a_long_one():
    scheduler = Scheduler(Prefixes(PagePool(64), 64), 8)
    first, twin, short = (Tokens(ids=ids, scored=len(ids) - 1) for ids in ([1] * 200, [1] * 200, [2] * 20))
    scheduler.waiting += first, twin, short
    assert scheduler.plan(64) == {first: 44, short: 20}
    scheduler.advance(first, 200)
    first.ids.append(0)
    assert scheduler.plan(64) == {first: 1, twin: 8, short: 20} and twin.cached == 192


@pytest.mark.parametrize(
    ("family", "changes", "way"),
    [
        ("mixtral", {}, "the native step"),
        ("gpt_oss", {}, "the native step"),
        ("olmoe", {}, "the torch step"),
        ("qwen3_next", {}, "one request at a time"),
        (
            "mixtral",
            {"head_dim": 8, "rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}},
            "one request",
        ),
    ],
)
def test_requests_that_overfill_the_cache_get_what_each_would_alone(family, changes, way):
    plain, tokenizer = chat_model(family, **changes), chat_tokenizer()
    stem = torch.randint(256, (90,)).tolist()
    prompts = [[*stem[:length], number] for number, length in enumerate([0, 90, 33, 64, 5, 90, 31])]
    model, texts = fef.shard(chat_model(family, **changes)), [""] * len(prompts)
    with fef.service(model):
        engine = Engine(model, tokenizer, Limits(cache=192))
        for number, event in engine.stream(Request([each], Sampling(0), 40) for each in prompts):
            texts[number] += event.text if isinstance(event, Text) else ""
    assert engine.runner.description.startswith(way) and engine.scheduler.prefixes.room == 6
    assert texts == [plain_text(plain, tokenizer, each, 40) for each in prompts]


@pytest.mark.parametrize(
    ("limits", "message"),
    [
        (Limits(context=5000), "at most 4096 tokens"),
        (Limits(context=200, cache=100), "Raise --cache-tokens"),
        (Limits(cache=sys.maxsize), "GB are free"),
    ],
)
def test_sizes_that_cannot_be_met(limits, message):
    with pytest.raises(ValueError, match=message):
        Engine(fef.shard(chat_model()), chat_tokenizer(), limits)


@pytest.mark.parametrize(
    ("settings", "processors"),
    [
        (Sampling(0.7, top_p=0.8), [transformers.TemperatureLogitsWarper(0.7), transformers.TopPLogitsWarper(0.8)]),
        (Sampling(1, top_p=0.9, top_k=5), [transformers.TopKLogitsWarper(5), transformers.TopPLogitsWarper(0.9)]),
        (Sampling(2, min_p=0.3), [transformers.TemperatureLogitsWarper(2.0), transformers.MinPLogitsWarper(0.3)]),
        (Sampling(1, top_p=0), [transformers.TopKLogitsWarper(1)]),
        (Sampling(1, repetition_penalty=3), [transformers.RepetitionPenaltyLogitsProcessor(3.0)]),
    ],
)
def test_tokens_are_drawn_as_by_transformers(settings, processors):
    logits, prompt = torch.randn(1, 30) * 2, list(range(15))
    shares = transformers.LogitsProcessorList(processors)(torch.tensor([prompt]), logits.clone()).softmax(1)[0].numpy()
    settings = Sampling(**vars(settings) | {"seed": 0})
    tokens = [Sampler(settings, prompt, number).choose(logits[0].numpy()) for number in range(3000)]
    found = np.bincount(tokens, minlength=30) / 3000
    assert (np.abs(found - shares) <= 5 * np.sqrt(shares / 3000)).all()


def test_penalties_count_the_answers_tokens_and_a_bias_is_added():
    settings = Sampling(0, presence_penalty=0.5, frequency_penalty=1, logit_bias={2: 1.2})
    sampler = Sampler(settings, [0, 0, 0], 0)
    assert [sampler.choose(np.array([4, 2, 0], np.float32)) for _ in range(6)] == [0, 0, 1, 0, 2, 0]


def test_the_bytes_of_sentencepiece_tokens():
    pieces = ["▁", "a", "b", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    inner = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, [("▁", "a")], byte_fallback=True))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    vocabulary = Vocabulary(tokenizer := transformers.PreTrainedTokenizerFast(tokenizer_object=inner))
    assert (
        b"".join(vocabulary[each] for each in tokenizer.encode("a 🦊b")).decode() == " a 🦊b" and vocabulary.adds_space
    )
