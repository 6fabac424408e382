"""fef.Trainer against transformers.Trainer in one process, at the same total batch."""

import os
import shutil
import time

import pytest
import torch
import transformers

import fluidic_expert_fabric as fef
from jobs import on_ranks
from one_process import weights_of
from trainers import DATA, figures, fresh_model, saved_weights, trainer_for


def train_plain(rank, folder, lora, changes):
    trainer = trainer_for(transformers.Trainer, fresh_model(lora), folder, use_cpu=True, **changes)
    trainer.train()
    return figures(trainer), weights_of(trainer.model)


def train_sharded(rank, ranks, folder, lora, resume, changes):
    trainer = trainer_for(fef.Trainer, fef.shard(fresh_model(lora), step_timeout=60), folder, ranks, **changes)
    trainer.train(resume_from_checkpoint=resume)
    trainer.save_model(folder / "final")
    return figures(trainer)


@pytest.mark.parametrize("lora", [False, True], ids=["full", "LoRA"])
def test_a_run_on_4_ranks_equals_one_process_and_resumes_on_3(lora, tmp_path):
    ((history, weights),) = on_ranks(1, train_plain, tmp_path / "plain", lora, {})
    assert len(history) == 14
    for ranks, resume in (4, None), (3, True):
        for ours in on_ranks(ranks, train_sharded, ranks, tmp_path, lora, resume, {}):
            torch.testing.assert_close(ours, history, rtol=1e-5, atol=1e-5)
        torch.testing.assert_close(saved_weights(tmp_path / "final", lora), weights, rtol=1e-5, atol=1e-5)
        shutil.rmtree(tmp_path / "final")
        (tmp_path / "checkpoint-6/trainer_state.json").write_text('{"global_st')  # as a kill would leave it


def test_the_best_model_comes_back_at_the_end(tmp_path):
    changes = {"load_best_model_at_end": True, "greater_is_better": True, "max_grad_norm": 0, "save_total_limit": 1}
    ((history, _),) = on_ranks(1, train_plain, tmp_path / "plain", False, changes)
    # From its folder, because transformers.Trainer restores no experts that were saved one by one.
    weights = saved_weights(tmp_path / "plain/checkpoint-3", False)
    for ours in on_ranks(2, train_sharded, 2, tmp_path, False, None, changes):
        torch.testing.assert_close(ours, history, rtol=1e-5, atol=1e-5)
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-3"]
    torch.testing.assert_close(saved_weights(tmp_path / "final", False), weights, rtol=1e-5, atol=1e-5)


def test_mixed_precision_with_checkpointing_follows_one_process(tmp_path):
    changes = {"bf16": True, "activation_checkpointing": True, "max_steps": 3, "use_cpu": True}
    ((history, _),) = on_ranks(1, train_plain, tmp_path / "plain", False, {"max_steps": 3})
    for ours in on_ranks(2, train_sharded, 2, tmp_path, False, None, changes):
        assert ours != pytest.approx(history, rel=1e-5)
        assert ours[::2] == pytest.approx(history[::2], rel=2**-6)  # the losses


def resume_from_damage(rank, folder):
    model = fef.shard(fresh_model(False), step_timeout=60)
    before = weights_of(model)
    for name in "model.safetensors", "optimizer.safetensors", "scheduler.pt", "trainer_state.json", "data_order.json":
        damaged = folder / name.replace(".", "-")
        if rank == 0:
            os.truncate(shutil.copytree(folder / "checkpoint-1", damaged) / name, 50)
        fef.serve(model)
        with pytest.raises(fef.CheckpointError, match=name):
            trainer_for(fef.Trainer, model, folder, 2).train(str(damaged))
        torch.testing.assert_close(weights_of(model), before, rtol=0, atol=0)
    with pytest.raises(fef.CheckpointError, match="There is no folder"):
        trainer_for(fef.Trainer, model, folder, 2).train(str(folder / "checkpoint-9"))
    with pytest.raises(fef.CheckpointError, match="no finished checkpoint"):
        trainer_for(fef.Trainer, model, folder / "empty", 2).train(True)
    with pytest.raises(ValueError, match="cannot use auto_find_batch_size"):
        trainer_for(fef.Trainer, model, folder, 2, auto_find_batch_size=True)
    with pytest.raises(ValueError, match="not sharded"):
        trainer_for(fef.Trainer, fresh_model(False), folder, 2)


def test_a_damaged_checkpoint_or_a_wrong_argument_raises_and_changes_no_weight(tmp_path):
    on_ranks(2, train_sharded, 2, tmp_path, False, None, {"max_steps": 1})
    on_ranks(2, resume_from_damage, tmp_path)


def train_with_an_auxiliary_loss(rank, ranks, folder):
    whole = fresh_model(output_router_logits=True, router_aux_loss_coef=0.5)
    model = fef.shard(fresh_model(output_router_logits=True, router_aux_loss_coef=0.5), step_timeout=60)
    changes = {"gradient_accumulation_steps": 1, "max_steps": 1, "train_sampling_strategy": "sequential"}
    trainer = trainer_for(fef.Trainer, model, folder, ranks, **changes, save_strategy="no", eval_strategy="no")
    evaluated = trainer.evaluate()["eval_loss"]
    trainer.train()
    batch = transformers.default_data_collator(DATA[:12])
    auxiliary = sum(whole(part).aux_loss for part in batch["input_ids"].chunk(ranks)) / ranks
    loss = whole(**batch, output_router_logits=False).loss + 0.5 * auxiliary
    loss.backward()
    norm = torch.nn.utils.get_total_norm([weight.grad for weight in whole.parameters()])
    assert [evaluated, *figures(trainer)] == pytest.approx([loss.item(), loss.item(), norm.item()], rel=1e-5)


@pytest.mark.quick
@pytest.mark.parametrize("ranks", [2, 1, 3])
def test_the_auxiliary_loss_is_the_mean_of_the_ranks(tmp_path, ranks):
    on_ranks(ranks, train_with_an_auxiliary_loss, ranks, tmp_path)


def resume_elsewhere_in_the_data(rank, folder):
    model = fef.shard(fresh_model(), step_timeout=60)
    before, checkpoint = weights_of(model), folder / "checkpoint-1"
    refused = {
        r"\* ranks was 24, and is now 16": {"per_device_train_batch_size": 4},  # the arguments of 3 ranks
        r"\* ranks was 24, and is now 12": {"gradient_accumulation_steps": 1},
        "seed, was 42, and is now 1": {"data_seed": 1},
        "strategy was random, and is now sequential": {"train_sampling_strategy": "sequential"},
    }
    with pytest.raises(fef.CheckpointError, match=rf"examples was {len(DATA)}, and is now {len(DATA) - 1}"):
        trainer_for(fef.Trainer, model, folder, 2, DATA[:-1]).train(str(checkpoint))
    for _ in "with our file", "as an earlier version saved it":
        for message, changes in refused.items():
            with pytest.raises(fef.CheckpointError, match=f"would repeat or skip examples.*{message}"):
                trainer_for(fef.Trainer, model, folder, 2, **changes).train(str(checkpoint))
        fef.serve(model)
        (checkpoint / "data_order.json").unlink(missing_ok=True)
        fef.serve(model)
    torch.testing.assert_close(weights_of(model), before, rtol=0, atol=0)

    seen, changes = [], {"save_strategy": "no", "eval_strategy": "no", "max_steps": 2}
    model.register_forward_pre_hook(lambda *call: seen.extend(call[2]["input_ids"].tolist()), with_kwargs=True)
    trainer_for(fef.Trainer, model, folder, 2, **changes).train()
    second_step = seen[12:]
    seen.clear()
    changes |= {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 3}
    trainer_for(fef.Trainer, model, folder, 2, **changes).train(str(checkpoint))
    resumed = list(seen)
    changes |= {"per_device_train_batch_size": 1, "ignore_data_skip": True}
    assert trainer_for(fef.Trainer, model, folder, 2, **changes).train(str(checkpoint)).global_step == 2
    return second_step, resumed


def test_a_resumed_run_goes_on_at_the_next_example_or_raises(tmp_path):
    on_ranks(3, train_sharded, 3, tmp_path, False, None, {"max_steps": 1})
    first, second = on_ranks(2, resume_elsewhere_in_the_data, tmp_path)
    assert len(first[0]) == 12
    assert sorted(first[0] + second[0]) == sorted(first[1] + second[1])


def reduce_in_a_hook(rank, folder):
    model, totals = fef.shard(fresh_model(), step_timeout=60), []

    def add_up(*_):
        totals.append(torch.tensor(rank + 1))
        torch.distributed.all_reduce(totals[-1])

    # So that the other rank is in its collective when this one's last rows arrive.
    model.model.layers[-1].register_forward_pre_hook(lambda *_: time.sleep(0.3 * rank))
    model.lm_head.register_forward_hook(add_up)
    trainer_for(fef.Trainer, model, folder, 2, max_steps=1, eval_steps=1, save_strategy="no").train()
    assert totals == [3, 3, 3]


def test_a_hook_can_reduce_in_training_and_in_evaluation(tmp_path):
    on_ranks(2, reduce_in_a_hook, tmp_path)
