"""The method of `fluidic bench --only decode`. CI has no llama.cpp, so a second model of ours stands in for it."""

import math
import random

import pytest

import fluidic_expert_fabric as fef
from fluidic_cli._bench import _decode
from fluidic_cli._bench._results import Speed
from tiny_models import tiny_model


@pytest.mark.parametrize("pairs", sorted({work.pairs for work in (*_decode.WORKS, _decode.ON_TWO_RANKS)}))
def test_the_interval_holds_the_true_ratio_95_times_in_100(pairs):
    draw, hits = random.Random(0), 0
    for _ in range(2000):
        times = [(1, 2 * math.exp(draw.gauss(0, 0.1))) for _ in range(pairs)]
        low, high = Speed.of_pairs("", "", times, 1, 1).interval
        hits += low < 2 < high
    assert 1870 < hits < 1930


def test_a_ratio_above_its_target_misses_it_if_the_interval_reaches_1():
    assert Speed.of_pairs("", "", [(1, 1.2), (1, 1.21), (1, 1.22)], 1.05, 1).met
    assert not Speed.of_pairs("", "", [(1, 1.0), (1, 1.2), (1, 1.5)], 1.05, 1).met


class InThisProcess:
    def __init__(self, folder):
        self.side = _decode.Ours(folder)

    def call(self, method, *arguments):
        return getattr(self.side, method)(*arguments)


@pytest.mark.quick
def test_each_sample_of_decoding_has_the_same_context_and_one_step_for_each_token(tmp_path, monkeypatch):
    tiny_model(num_hidden_layers=1).save_pretrained(tmp_path)
    monkeypatch.setattr(_decode, "read_rate", lambda: 1e9)
    ours, peer = InThisProcess(tmp_path), InThisProcess(tmp_path)
    work = _decode.Work("decoding", sequences=2, context=40, steps=4, pairs=3, target=0, packed_target=0)
    result = _decode._measure(work, "bf16", list(range(1, 100)), ours, peer, "the peer")
    assert result.samples == 3 and 0 < result.share < 1
    assert ours.side._cache.get_seq_length() == 44
    # The only layer is the last, whose experts get one token of the prompt.
    assert sum(fef.stats(ours.side._model).routed_per_expert) == 2 * 2 * (1 + 4 * 4)
    for each in ours, peer:
        fef.close(each.side._model)
