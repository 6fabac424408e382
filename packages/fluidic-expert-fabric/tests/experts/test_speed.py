from types import SimpleNamespace

import pytest
import torch

from fluidic_expert_fabric._experts import _speed
from fluidic_expert_fabric.tooling import expert_speed
from pim_moe_core.torch import FORMATS, moe

CPU = torch.device("cpu")


def watch(monkeypatch, seconds):
    """The real kernel, on a clock by which each call takes the next of `seconds`. Gives each call's ids and stacks."""
    calls, clock = [], SimpleNamespace(perf_counter=lambda: sum(seconds[: len(calls)]))

    def watched(x, ids, weights, *stacks):
        assert moe(x, ids, weights, *stacks).isfinite().all()
        calls.append((ids, stacks))

    monkeypatch.setattr(_speed, "moe", watched)
    monkeypatch.setattr(_speed, "time", clock)
    return calls


@pytest.mark.quick
def test_it_is_all_bytes_over_all_time_after_the_first_call(monkeypatch):
    calls, state = watch(monkeypatch, [9, 0.01, 0.2, 0.01, 0.18]), torch.get_rng_state()
    assert expert_speed(1024, 512, torch.bfloat16, "int4", CPU) == pytest.approx(4 * 8 * 3 * 1024 * 16 * 18 / 0.4)
    # No expert is read twice in a row, so none is in the cache.
    assert len({expert for ids, _ in calls for expert in ids.flatten().tolist()}) == 5 * 8
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("format", [None, *sorted(FORMATS), "fp8_16x12", "q4_0+q5_1", "mxfp4/q8_0"])
def test_every_format_runs_and_tiny_experts_end_soon(monkeypatch, format):
    calls = watch(monkeypatch, [1, 0.004])
    speed = expert_speed(256, 40, torch.float16, format, CPU, tokens=3)
    ids, (gate_up, down) = calls[-1]
    assert (len(calls), ids.shape, gate_up.shape, down.shape) == (2, (3, 8), (8, 80, 256), (8, 256, 40))
    assert speed == pytest.approx((gate_up.nbytes + down.nbytes) / 0.004)


@pytest.mark.parametrize(("hidden", "width"), [(7168, 2048), (2**24, 2**24)])
def test_wide_experts_are_narrowed(monkeypatch, hidden, width):
    calls = watch(monkeypatch, [1, 1])
    expert_speed(hidden, width, torch.float32, None, CPU)
    assert 48e6 < sum(stack.nbytes for stack in calls[0][1]) < 128e6


def test_bad_arguments_say_why():
    with pytest.raises(ValueError, match="no packed format 'q9'"):
        expert_speed(64, 64, torch.float32, "q9", CPU)
    with pytest.raises(ValueError, match="tokens"):
        expert_speed(64, 64, torch.float32, None, CPU, tokens=0)
