"""An interrupt at any moment of serving leaves the model usable, if the caller catches it."""

import asyncio
import random
import signal
import sys
import time
from contextlib import nullcontext, suppress

import pytest
import torch

import fluidic_expert_fabric as fef
from jobs import Experts, check_every_way, on_ranks, open_fabric, tokens_for
from tiny_models import assert_same_model, prompt_of, tiny_model

INTERRUPTS = 200


def interrupt(work, seconds, kind=KeyboardInterrupt):
    """Repeat `work` until an interrupt ends it after that long."""

    def handle(*_):
        raise kind

    signal.signal(signal.SIGALRM, handle)
    with suppress(kind):
        # Again and again, since Python drops one that comes in a finalizer.
        signal.setitimer(signal.ITIMER_REAL, seconds + 1e-6, 5)
        while True:
            work()
    signal.setitimer(signal.ITIMER_REAL, 0)


def interrupt_generate(rank, options):
    model, draw = fef.shard(tiny_model(num_hidden_layers=2), step_timeout=60, **options), random.Random(rank)
    whole = tiny_model(num_hidden_layers=2)

    def generate(each=model):
        return each.generate(prompt_of(rank), max_new_tokens=2, do_sample=False)

    if rank == 0:
        expected, start = generate(whole), time.monotonic()
        generate()
        seconds = time.monotonic() - start
        for number in range(INTERRUPTS):
            interrupt(generate, draw.random() * seconds, (KeyboardInterrupt, asyncio.CancelledError)[number % 2])
            assert torch.equal(generate(), expected)
    fef.serve(model)
    torch.set_grad_enabled(True)  # torch's own no_grad may have been cut short
    assert_same_model(model, whole, rank)
    return fef.stats(model).lost_ranks


@pytest.mark.parametrize(("ranks", "options"), [(2, {}), (3, {"transport": "tcp", "heap_bytes": 16384})])
def test_generate_is_right_after_each_interrupt(ranks, options):
    assert on_ranks(ranks, interrupt_generate, options) == [()] * ranks


def interrupt_every_rank(rank, in_service, transport):
    """Here nearly every moment is in our own code, and a rank is as likely to be answering as asking."""
    with open_fabric(heap_bytes=16384, transport=transport) as fabric:
        experts, draw = Experts(fabric), random.Random(rank)
        layer, batches = fabric.layer(experts), [tokens_for(fabric, count, count) for count in (1, 3, 40)]
        with torch.no_grad(), fef.service(fabric) if in_service else nullcontext():
            for _ in range(INTERRUPTS):
                interrupt(lambda: layer(*draw.choice(batches)), draw.random() / 300)
                inputs = draw.choice(batches)
                experts.check(layer(*inputs), inputs)
        fabric.serve()
        check_every_way(fabric, batches[-1])
        return fabric.stats().lost_ranks


@pytest.mark.quick
@pytest.mark.parametrize(("ranks", "in_service", "transport"), [(2, False, "tcp"), (3, False, "shm"), (3, True, "shm")])
def test_a_layer_is_right_after_each_interrupt_on_any_rank(ranks, in_service, transport):
    assert on_ranks(ranks, interrupt_every_rank, in_service, transport) == [()] * ranks


def interrupt_a_worker(rank, folder):
    with open_fabric() as fabric:
        experts, inputs, draw = Experts(fabric), tokens_for(fabric), random.Random(0)
        layer = fabric.layer(experts)
        if rank == 1:
            for _ in range(20):
                interrupt(fabric.serve, draw.random() / 100)
            (folder / "done").touch()
        with torch.no_grad():
            while rank == 0 and not (folder / "done").exists():
                experts.check(layer(*inputs), inputs)
        fabric.serve()  # on rank 1 it goes on with the first, or the ranks would now be out of step
        check_every_way(fabric, inputs)


def test_an_interrupted_serve_goes_on_when_it_is_called_again(tmp_path):
    on_ranks(2, interrupt_a_worker, tmp_path)


def end_in_a_call(rank, kind):
    fabric = open_fabric()
    layer = fabric.layer(Experts(fabric))
    if rank == 0:
        with pytest.raises(fef.RankLost, match=f"Rank 1 left the job. {kind.__name__}"), torch.no_grad():
            while True:
                layer(*tokens_for(fabric))
        return
    signal.signal(signal.SIGALRM, lambda *_: sys.exit(1) if kind is SystemExit else signal.default_int_handler(0, None))
    signal.setitimer(signal.ITIMER_REAL, 0.3)
    # A block that ends with an error closes as an exit does. Only SystemExit needs none, since an exit hides it.
    with pytest.raises(kind), nullcontext() if kind is SystemExit else fabric:
        fabric.serve()


@pytest.mark.parametrize("kind", [KeyboardInterrupt, SystemExit])
def test_one_that_is_not_caught_ends_the_job(kind):
    on_ranks(2, end_in_a_call, kind, timeout=60)
