"""fef.Trainer against transformers.Trainer in one process, at the same total batch."""

import json
import os
import shutil

import pytest
import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, TrainingArguments

import fluidic_expert_fabric as fef
from faults import die
from jobs import on_ranks
from one_process import weights_of
from tiny_models import tiny_model

TOKENS = torch.randint(1, 128, (96, 9), generator=torch.Generator().manual_seed(0))
# Examples differ in how many of their tokens count.
DATA = [{"input_ids": row, "labels": row.masked_fill(torch.arange(9) < row[0] % 5, -100)} for row in TOKENS]


def fresh_model(lora):
    model = tiny_model(num_hidden_layers=2)
    config = LoraConfig(r=4, target_modules=["q_proj"], target_parameters=["experts.gate_up_proj", "experts.down_proj"])
    return get_peft_model(model, config) if lora else model


def trainer_for(kind, model, folder, ranks=1, **changes):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    settings = {
        "per_device_train_batch_size": 12 // ranks, "gradient_accumulation_steps": 2, "max_steps": 6, "save_steps": 3,
        "learning_rate": 1e-2, "adam_epsilon": 1e-4, "weight_decay": 0.1, "max_grad_norm": 0.5, "logging_steps": 1,
        "eval_strategy": "steps", "eval_steps": 3, "per_device_eval_batch_size": 12 // ranks, "disable_tqdm": True,
        "dataloader_pin_memory": False,
    }  # fmt: skip
    return kind(model, TrainingArguments(folder, **settings | changes), train_dataset=DATA, eval_dataset=DATA[:12])


def figures(trainer):
    names = ("loss", "grad_norm", "eval_loss")
    return [entry[name] for entry in trainer.state.log_history for name in names if name in entry]


def train_plain(rank, folder, lora, changes):
    trainer = trainer_for(transformers.Trainer, fresh_model(lora), folder, use_cpu=True, **changes)
    trainer.train()
    return figures(trainer), weights_of(trainer.model)


def train_sharded(rank, ranks, folder, lora, resume, changes):
    trainer = trainer_for(fef.Trainer, fef.shard(fresh_model(lora), step_timeout=60), folder, ranks, **changes)
    trainer.train(resume_from_checkpoint=resume)
    trainer.save_model(folder / "final")
    return figures(trainer)


def saved_weights(folder, lora):
    if lora:
        return weights_of(PeftModel.from_pretrained(tiny_model(num_hidden_layers=2), folder))
    return weights_of(AutoModelForCausalLM.from_pretrained(folder))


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
    for name in "model.safetensors", "optimizer.safetensors", "scheduler.pt", "trainer_state.json":
        damaged = folder / name.replace(".", "-")
        if rank == 0:
            os.truncate(shutil.copytree(folder / "checkpoint-1", damaged) / name, 100)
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


class Kill(transformers.TrainerCallback):
    """In the second step, or in the evaluation or the save after it."""

    def __init__(self, where, trainer):
        self.where, self.trainer = where, trainer

    def on_substep_end(self, args, state, control, model, **_):
        if state.global_step != 1:
            return
        block = model.model.layers[1].mlp
        if self.where == "backward":
            block.gate.weight.register_hook(die)
        elif self.where == "callback":
            die()
        elif self.where == "evaluation":
            block.register_forward_pre_hook(lambda block, _: None if block.training else die())
        else:
            setattr(self.trainer.state if self.where == "save_to_json" else self.trainer, self.where, die)


class Rebalance(transformers.TrainerCallback):
    def on_substep_end(self, args, state, control, model, optimizer, **_):
        if state.global_step == 1:
            fef.rebalance(model, optimizer)


def train_through_a_kill(rank, folder, victim, where):
    model, applied = fef.shard(fresh_model(False), replicas=2, step_timeout=60), {}
    changes = {"max_steps": 3, "save_steps": 2, "eval_steps": 2, "optim": "sgd", "lr_scheduler_type": "constant"}
    trainer = trainer_for(
        fef.Trainer, model, folder, 3, **changes, learning_rate=0.5, weight_decay=0, disable_tqdm=False
    )

    # With equal lengths, since transformers' mean otherwise depends on the number of ranks.
    trainer.eval_dataset = [{"input_ids": row, "labels": row} for row in TOKENS[:12]]

    def note(model, _, inputs):
        if model.training:  # a repeat overwrites the attempt before it
            applied.setdefault(trainer.state.global_step, {})[repr(inputs["input_ids"])] = inputs

    model.register_forward_pre_hook(note, with_kwargs=True)
    if rank == victim:
        trainer.add_callback(Kill(where, trainer))
    elif where == "callback":
        trainer.add_callback(Rebalance())
    trainer.train()
    trainer.save_model(folder / "final")
    return applied, trainer.state.log_history, trainer.is_world_process_zero()


def batches_of_an_undisturbed_run(rank, folder):
    return train_through_a_kill(rank, folder, None, None)[0]


@pytest.fixture(scope="module")
def batches(tmp_path_factory):
    return on_ranks(3, batches_of_an_undisturbed_run, tmp_path_factory.mktemp("undisturbed"))


@pytest.mark.quick
@pytest.mark.parametrize(
    ("victim", "where"),
    [(0, "backward"), (0, "callback"), (1, "_clip_grad_norm"), (0, "evaluation"), (0, "save_to_json")],
)
def test_the_trainer_outlives_any_rank(tmp_path, batches, victim, where):
    outcomes = on_ranks(3, train_through_a_kill, tmp_path, victim, where, doomed=[victim])
    whole, history = fresh_model(False), []
    optimizer = torch.optim.SGD(whole.parameters(), lr=0.5)
    for step in range(3):
        ranks = [rank for rank in range(3) if rank != victim or step < 2 - (where in ("backward", "callback"))]
        parts = [part for rank in ranks for part in batches[rank][step].values()]
        loss = whole(**{name: torch.cat([part[name] for part in parts]) for name in DATA[0]}).loss
        loss.backward()
        history.append(torch.nn.utils.clip_grad_norm_(whole.parameters(), 0.5).item())
        optimizer.step()
        optimizer.zero_grad()
        if step == 1:
            saved = weights_of(whole)
            evaluated = whole(TOKENS[:12], labels=TOKENS[:12]).loss.item()
    torch.testing.assert_close(saved_weights(tmp_path / "final", False), weights_of(whole), rtol=1e-5, atol=1e-5)
    torch.testing.assert_close(saved_weights(tmp_path / "checkpoint-2", False), saved, rtol=1e-5, atol=1e-5)
    assert json.loads((tmp_path / "checkpoint-2/trainer_state.json").read_text())["global_step"] == 2
    for index, (_, log, is_main) in enumerate(filter(None, outcomes)):
        assert is_main == (index == 0)
        assert [entry["grad_norm"] for entry in log if "grad_norm" in entry] == pytest.approx(history, rel=1e-4)
        assert next(entry["eval_loss"] for entry in log if "eval_loss" in entry) == pytest.approx(evaluated, rel=1e-5)
        assert [entry["loss"] for entry in log if "loss" in entry][2] == pytest.approx(loss.item(), rel=1e-5)
