"""A rank that waits in one model serves all the others of its process."""

import threading
import time

import pytest
import torch

import fluidic_expert_fabric as fef
from jobs import on_ranks, open_fabric, tokens_for
from tiny_models import assert_generates_alike, assert_same_model, prompt_of, tiny_model


def two_models(**options):
    wholes = tiny_model(), tiny_model("qwen3_moe", num_hidden_layers=1)
    models = tiny_model(), tiny_model("qwen3_moe", num_hidden_layers=1)
    return [fef.shard(model, step_timeout=60, **options) for model in models], wholes


def with_a_draft(rank, transport):
    (model, draft), (whole, whole_draft) = two_models(transport=transport)
    prompt = prompt_of(rank)[:1]
    for tokens in (4, 12, 0)[rank], (12, 0, 4)[rank]:
        if tokens:
            settings = {"max_new_tokens": tokens, "do_sample": False}
            assert torch.equal(
                model.generate(prompt, assistant_model=draft, **settings), whole.generate(prompt, **settings)
            )
        else:
            assert_generates_alike(model, whole, rank)
        assert_same_model(draft, whole_draft, rank)
        draft(prompt)  # which leaves a span in step open


@pytest.mark.quick
@pytest.mark.parametrize(("ranks", "transport"), [(2, "shm"), (3, "tcp")])
def test_a_sharded_draft_serves_ranks_that_generate_different_lengths(ranks, transport):
    on_ranks(ranks, with_a_draft, transport)


def one_worker_for_both(rank):
    models, wholes = two_models()
    for model in models:
        model(prompt_of(rank))
    for turn in range(5 * (rank == 0)):
        assert_generates_alike(models[1 - turn % 2], wholes[1 - turn % 2], turn)
    fef.serve(models[0])
    for model, whole in zip(models, wholes, strict=True):
        assert_same_model(model, whole, rank)


def test_a_worker_in_serve_answers_for_every_model():
    on_ranks(3, one_worker_for_both)


def edit_between_calls(rank):
    (first, second), (_, whole) = two_models()
    with torch.no_grad():
        for _ in range(30):
            first(prompt_of(rank))
            for each in second, whole:
                each.model.layers[0].mlp.experts.down_proj.neg_()
            torch.testing.assert_close(
                second(prompt_of(rank)).logits, whole(prompt_of(rank)).logits, atol=1e-4, rtol=1e-4
            )


def test_no_rank_answers_with_weights_that_it_is_yet_to_change():
    on_ranks(3, edit_between_calls)


class Scaling:
    """A layer whose result shows which factor each rank has used."""

    def __init__(self):
        self.fabric, self.factor = open_fabric(), 1
        self.layer = self.fabric.layer(lambda rows, banks, _: rows * (banks >= 0).sum(1, True) * self.factor)

    @torch.no_grad()
    def check(self, calls=1):
        x, ids, weights = tokens_for(self.fabric)
        with self.fabric.serving():
            for _ in range(calls):
                torch.testing.assert_close(self.layer(x, ids, weights), 2 * self.factor * x)

    def check_around_a_change(self, rank):
        self.check(1 + 5 * rank)
        time.sleep(0.2 * (rank == 0))
        self.factor = 2
        self.check()


def change_beside_a_wait(rank, where):
    outer, inner = Scaling(), Scaling()
    if where == "inside":
        with outer.fabric.serving():
            inner.check_around_a_change(rank)
            outer.check(1 + 5 * (rank == 0))
            inner.factor = 3
            inner.check()
            inner.layer(*tokens_for(inner.fabric))  # in step
        return
    waiter = threading.Thread(target=outer.fabric.serve)
    if rank == 0:
        waiter.start()
    inner.check_around_a_change(rank)
    inner.layer(*tokens_for(inner.fabric))
    waiter.join() if rank == 0 else outer.fabric.serve()


@pytest.mark.parametrize("where", ["inside", "on another thread"])
def test_calls_of_one_model_stay_apart_while_another_waits(where):
    on_ranks(2, change_beside_a_wait, where)
