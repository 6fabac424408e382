"""Training across ranks against training in one process."""

import copy
import functools

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

import fluidic_expert_fabric as fef
from fluidic_expert_fabric._experts import split_parameters
from jobs import FAMILIES, on_ranks
from one_process import assert_matches, batch_of, gradients_of, mean_loss, pair, weights_of
from tiny_models import assert_same_model, tiny_model

OPTIMIZERS = {
    "SGD": functools.partial(torch.optim.SGD, lr=0.02, momentum=0.9),
    "AdamW": functools.partial(torch.optim.AdamW, lr=1e-3, eps=1e-4),
}
STEPS, ACCUMULATE_AT, OVERFLOW_AT, EVALUATE_AT = 20, (0, 5, 6, 11, 19), 5, 10


def with_auxiliary_loss(family):
    # With larger weights, steps amplify rounding until transformers' own implementations differ by more than 1e-5.
    settings = {"initializer_range": 0.1, "output_router_logits": True, "router_aux_loss_coef": 0.1}
    return tiny_model(family, num_hidden_layers=2, **settings).train()


def train(model, optimizer, batches, overflowing, sync, clip, evaluate):
    """`batches` are the ranks whose batches this process runs. That of `overflowing` overflows float16 once."""
    optimizer, history = OPTIMIZERS[optimizer](model.parameters()), []
    scaler = torch.amp.GradScaler("cpu", init_scale=64)
    for step in range(STEPS):
        parts = 2 if step in ACCUMULATE_AT else 1
        losses = torch.zeros(parts, len(batches))
        for part in range(parts):
            for index, rank in enumerate(batches):
                output = model(**batch_of(rank, step, part))
                assert model.config.model_type == "deepseek_v3" or output.aux_loss > 0
                loss = output.loss
                losses[part, index] = loss.item()
                if (rank, step, part) == (overflowing, OVERFLOW_AT, 0):
                    loss = (loss.half() * 6e4).float()
                scaler.scale(loss / (parts * len(batches))).backward()
        sync()
        scaler.unscale_(optimizer)
        gradients, norm = gradients_of(model), clip()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        assert (norm.isfinite(), scaler.get_scale()) == (step != OVERFLOW_AT, 64 if step < OVERFLOW_AT else 32)
        if step == OVERFLOW_AT:
            gradients, norm = {}, torch.zeros(())
        evaluation = evaluate() if step == EVALUATE_AT else None
        history.append((losses, gradients, norm, weights_of(model), evaluation))
    return history


@torch.no_grad()
def evaluation_loss(model):
    losses = [model.eval()(**batch_of(5, step)).loss for step in range(3)]
    model.train()
    return sum(losses)


def train_sharded(rank, family, optimizer):
    model = fef.shard(with_auxiliary_loss(family), step_timeout=60)

    def evaluate():
        loss = evaluation_loss(model) if rank == 0 else None
        fef.serve(model)
        return loss

    sync, clip = functools.partial(fef.sync_gradients, model), functools.partial(fef.clip_grad_norm_, model, 1)
    history = train(model, optimizer, [rank], fef.world_size(model) - 1, sync, clip, evaluate)
    splits = split_parameters(model)
    held = {name: len(weight) for name, weight in model.named_parameters() if weight in splits}
    fef.close(model)
    return tree_map_only(torch.Tensor, torch.Tensor.numpy, history), held  # arrays are far quicker to pickle


def train_with_each_optimizer(rank, family):
    return [train_sharded(rank, family, optimizer) for optimizer in OPTIMIZERS]


@pytest.mark.quick
@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
@pytest.mark.parametrize("family", FAMILIES)
def test_twenty_steps_equal_one_process(family, ranks):
    by_rank = tree_map_only(np.ndarray, torch.from_numpy, on_ranks(ranks, train_with_each_optimizer, family))
    for optimizer, *results in zip(OPTIMIZERS, *by_rank, strict=True):
        compare_with_one_process(family, optimizer, *zip(*results, strict=True))


def compare_with_one_process(family, optimizer, histories, held):
    whole, ranks = with_auxiliary_loss(family), len(histories)
    expected = train(
        whole,
        optimizer,
        range(ranks),
        ranks - 1,
        lambda: None,
        lambda: nn.utils.clip_grad_norm_(whole.parameters(), 1),
        lambda: evaluation_loss(whole),
    )
    assert any(norm > 1 for _, _, norm, _, _ in expected)

    def joined(parts):
        for name, tensor in parts[0].items():
            assert name in held[0] or all(torch.equal(tensor, part[name]) for part in parts)
        return {
            name: torch.cat([part[name] for part in parts]) if name in held[0] else parts[0][name] for name in parts[0]
        }

    for step, theirs in enumerate(expected):
        losses, gradients, norms, weights, evaluations = zip(*(history[step] for history in histories), strict=True)
        assert len(set(map(float, norms))) == 1
        ours = torch.cat(losses, 1), joined(gradients), norms[0], joined(weights), evaluations[0]
        torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-5, msg=f"{optimizer}, step {step}: {{}}".format)


def one_step_on_48_tokens(rank, ranks):
    model, whole = pair()
    tokens = torch.randint(1, 128, (4, 12), generator=torch.Generator().manual_seed(0))
    for each, batch in (model, tokens.chunk(ranks)[rank]), (whole, tokens):
        penalty = sum(weight.square().sum() for weight in each.parameters()) / 100
        (each(batch, labels=batch).loss + penalty).backward()
    for _ in range(2):  # the second changes nothing
        fef.sync_gradients(model)
        assert_matches(gradients_of(model), model, gradients_of(whole))
    for each in model, whole:
        torch.optim.SGD(each.parameters(), lr=1).step()
    assert_matches(weights_of(model), model, weights_of(whole))


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_the_same_tokens_give_the_same_step_on_any_number_of_ranks(ranks):
    on_ranks(ranks, one_step_on_48_tokens, ranks)


def clip_known_gradients(rank):
    model, _ = pair()
    expert, dense = model.model.layers[0].mlp.experts.down_proj, model.lm_head.weight

    def fill():
        expert.grad, dense.grad = torch.zeros_like(expert), torch.zeros_like(dense)
        expert.grad[0, 0, 0], dense.grad[0, 0] = 3 + rank, 12

    fill()
    assert fef.clip_grad_norm_(model, 1) == 13
    torch.testing.assert_close([expert.grad.sum().item(), dense.grad.sum().item()], [(3 + rank) / 13, 12 / 13])
    fill()
    assert [fef.clip_grad_norm_(model, 100, order) for order in (1, float("inf"))] == [19, 12]
    for arguments, error, message in [
        ((model, 1 + rank), (ValueError, fef.StepAborted), "Pass the same on all"),
        ((model, 1 - 2 * rank), ValueError if rank else fef.StepAborted, "max_norm is -1"),
        ((model.parameters(), 1), TypeError, "Pass the model"),
    ]:
        with pytest.raises(error, match=message):
            fef.clip_grad_norm_(*arguments)
    dense.grad *= 1 + rank
    with pytest.raises(fef.FabricError, match=r"Call fef\.sync_gradients before"):
        fef.clip_grad_norm_(model, 1)
    assert expert.grad.sum() == 3 + rank
    fill()
    expert.grad[0, 0, 0] = (1, torch.inf)[rank]
    with pytest.raises(RuntimeError, match="norm is inf"):
        fef.clip_grad_norm_(model, 1, error_if_nonfinite=True)


@pytest.mark.quick
def test_the_clip_counts_each_expert_and_each_dense_weight_once():
    on_ranks(2, clip_known_gradients)


def overflow_on_rank_1(rank, family, where, fused):
    model, _ = pair(family)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=fused)
    scaler, moved = torch.amp.GradScaler("cpu", init_scale=64), []
    for step in range(3):
        before, spoiled = weights_of(model), (rank, step) == (1, 1)
        with torch.autocast("cpu", torch.float16):
            loss = model(**batch_of(rank, step)).loss
        scaler.scale(loss * (1e6 if spoiled and where == "loss" else 1)).backward()
        if spoiled and where == "one expert":
            next(iter(split_parameters(model))).grad[-1, -1] = torch.inf
        fef.sync_gradients(model)
        scaler.unscale_(optimizer)
        if not fused:  # without a clip, nothing else tells the ranks
            assert fef.clip_grad_norm_(model, 1).isfinite() == (step != 1)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        moved.append(any(not torch.equal(weight, before[name]) for name, weight in weights_of(model).items()))
    assert all(weight.isfinite().all() for weight in model.parameters())
    return moved, scaler.get_scale()


@pytest.mark.parametrize(
    ("family", "where", "fused"), [*((family, "loss", False) for family in FAMILIES), ("mixtral", "one expert", True)]
)
def test_all_ranks_skip_a_step_that_overflows_on_one(family, where, fused):
    assert on_ranks(3, overflow_on_rank_1, family, where, fused) == [([True, False, True], 32)] * 3


def every_optimizer(rank):
    for name, options in [
        ("AdamW", {"eps": 1e-4, "fused": True}),
        ("AdamW", {"eps": 1e-4, "foreach": True, "amsgrad": True}),
        ("SGD", {"momentum": 0.9, "fused": True}),
        ("Adagrad", {"eps": 1e-4}),
        ("RMSprop", {"eps": 1e-3, "foreach": True}),
        ("NAdam", {"eps": 1e-4}),
    ]:
        model, whole = pair(num_local_experts=2)  # so rank 2 holds none
        optimizers = [getattr(torch.optim, name)(each.parameters(), lr=1e-3, **options) for each in (model, whole)]
        for step in range(3):
            model(**batch_of(rank, step)).loss.backward()
            fef.sync_gradients(model)
            mean_loss(whole, 3, step).backward()
            torch.testing.assert_close(fef.clip_grad_norm_(model, 1), nn.utils.clip_grad_norm_(whole.parameters(), 1))
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        assert_matches(weights_of(model), model, weights_of(whole))
        fef.close(model)


def test_fused_and_foreach_optimizers_work_even_on_a_rank_with_no_expert():
    on_ranks(3, every_optimizer)


def in_other_ways(rank, way):
    model, whole = pair()
    run = model
    if way == "compiled":
        run = torch.compile(model, backend="aot_eager") if rank else model  # in step with an eager peer
    elif way == "only the experts":
        for each in model, whole:
            for name, weight in each.named_parameters():
                weight.requires_grad_(".experts." in name)
    else:
        model.activation_checkpointing_enable({"use_reentrant": way == "reentrant"})
    for step in range(3):  # with a sync after each part, as DistributedDataParallel would
        run(**batch_of(rank, step)).loss.backward()
        fef.sync_gradients(model)
        mean_loss(whole, 2, step).backward()
        assert_matches(gradients_of(model), model, gradients_of(whole))


@pytest.mark.parametrize("way", ["reentrant", "non-reentrant", "compiled", "only the experts"])
def test_gradients_accumulate_with_checkpointing_compile_or_frozen_weights(way):
    on_ranks(2, in_other_ways, way)


class WithHeads(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body, self.heads = body, nn.ModuleList(nn.Linear(32, 1) for _ in range(3))

    def forward(self, head, input_ids, labels):
        return self.heads[head](self.body(input_ids).last_hidden_state).square().mean()


def new_heads(rank):
    model, whole = pair()
    torch.manual_seed(0)
    whole = WithHeads(whole.model)
    torch.manual_seed(rank)
    model = WithHeads(model.model)
    model(rank, **batch_of(rank)).backward()
    with pytest.raises(fef.FabricError, match=r"dense weights of rank 1 differ.*call fef\.shard on the module"):
        fef.sync_gradients(model)
    model.zero_grad()

    fef.shard(model)(rank, **batch_of(rank)).backward()
    fef.sync_gradients(model)
    (sum(whole(each, **batch_of(each)) for each in range(2)) / 2).backward()
    assert_matches(weights_of(model), model, weights_of(whole))
    assert_matches(gradients_of(model), model, gradients_of(whole))
    assert model.heads[2].weight.grad is None

    embeddings = model.body.resize_token_embeddings(129, mean_resizing=False)
    model(rank, **batch_of(rank))
    return embeddings.weight[-1].tolist()


def test_new_weights_start_as_rank_0s_and_may_be_used_on_some_ranks_only():
    first, second = on_ranks(2, new_heads)
    assert first == second


def train_and_unshard(rank, family):
    model, whole = pair(family)
    for each, loss in (model, model(**batch_of(rank)).loss), (whole, mean_loss(whole, 3)):
        loss.backward()
        if each is model:
            fef.sync_gradients(model)
        torch.optim.SGD(each.parameters(), lr=0.1).step()
        each.zero_grad()
    assert fef.unshard(model) is model
    torch.testing.assert_close(model.state_dict(), whole.state_dict())
    for ours, theirs in zip(model.modules(), whole.modules(), strict=True):
        assert vars(ours).keys() == vars(theirs).keys()
    if rank == 0:  # alone now
        for each in model, whole:
            each(**batch_of(0)).loss.backward()
        torch.testing.assert_close(gradients_of(model), gradients_of(whole))
        assert_same_model(copy.deepcopy(model).eval(), whole.eval(), rank)
    assert_same_model(fef.shard(model, step_timeout=60).eval(), whole.eval(), rank)


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_unshard_gives_every_rank_a_plain_model(family):
    on_ranks(3, train_and_unshard, family)
