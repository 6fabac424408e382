"""What users do with a model on a GPU, from loading to saving. The emulator would miss a tensor on the wrong device."""

import copy

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model

import fluidic_expert_fabric as fef
from emulator import DEVICE, needs_real_gpu
from family_checks import shard_every_family
from fp8_files import publish
from gguf_files import tiny_draft
from jobs import on_ranks
from one_process import assert_matches, loss_on, mean_loss, weights_of
from packed_files import WIDE, expanded_copy, formats_in, gpt_oss
from pim_hbm_bypass import Placement
from tiny_models import assert_same_model, prompt_of, tiny_model
from trainers import figures, fresh_model, saved_weights, trainer_for

pytestmark = needs_real_gpu


def test_every_family_equals_eager():
    on_ranks(2, shard_every_family, DEVICE)


def train_move_and_resume(rank, folder, fused):
    def optimizer_of(model):
        return torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-3, fused=fused)

    whole = tiny_model(num_hidden_layers=2).to(DEVICE).train()
    model = fef.shard(copy.deepcopy(whole), step_timeout=100)
    ours, theirs = optimizer_of(model), optimizer_of(whole)
    for step in range(4):
        loss_on(model, rank, step).backward()
        fef.sync_gradients(model)
        fef.clip_grad_norm_(model, 0.5)
        mean_loss(whole, 2, step).backward()
        torch.nn.utils.clip_grad_norm_(whole.parameters(), 0.5)
        for optimizer in ours, theirs:
            optimizer.step()
            optimizer.zero_grad()
        assert_matches(weights_of(model), model, weights_of(whole), 1e-4)
        if step == 0:
            fef.move(model, Placement([[1, 3, 5, 6, 7], [0, 2, 4]]), ours)
        elif step == 1:
            fef.save_pretrained(model, folder)
            fef.save_optimizer(model, ours, folder)
            fef.close(model)
            model = fef.from_pretrained(folder, step_timeout=100).train()
            fef.load_optimizer(model, ours := optimizer_of(model), folder)
        elif step == 2:
            fef.rebalance(model, ours)
    torch.testing.assert_close(weights_of(fef.unshard(model)), weights_of(whole), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("fused", [False, True])
def test_training_equals_one_process_through_moves_and_a_checkpoint(tmp_path, fused):
    on_ranks(2, train_move_and_resume, tmp_path, fused)


def run_trainer(rank, ranks, folder, lora, resume):
    """With no ranks, transformers' own on the CPU."""
    if ranks:
        model = fef.shard(fresh_model(lora).to(DEVICE), step_timeout=100)
        trainer = trainer_for(fef.Trainer, model, folder, ranks)
    else:
        trainer = trainer_for(transformers.Trainer, fresh_model(lora), folder, use_cpu=True)
    trainer.train(resume_from_checkpoint=resume)
    trainer.save_model(folder / "final")
    return figures(trainer), None if ranks else weights_of(trainer.model)


@pytest.mark.parametrize("lora", [False, True], ids=["full", "LoRA"])
def test_the_trainer_on_two_ranks_equals_one_process_and_resumes_on_one(tmp_path, lora):
    ((history, weights),) = on_ranks(1, run_trainer, 0, tmp_path / "plain", lora, None)
    for ranks, resume in (2, None), (1, str(tmp_path / "checkpoint-3")):
        for ours, _ in on_ranks(ranks, run_trainer, ranks, tmp_path, lora, resume):
            torch.testing.assert_close(ours, history, rtol=1e-4, atol=1e-4)
        torch.testing.assert_close(saved_weights(tmp_path / "final", lora), weights, rtol=1e-4, atol=1e-4)


def use_packed(rank, path, options, folder):
    def load(path, dtype, **more):
        return fef.from_pretrained(path, dtype=dtype, step_timeout=100, **more)

    plain = expanded_copy(fef.unshard(load(path, torch.float32, **options)))
    model = load(path, torch.float32, **options)
    assert formats_in(model) and {each.device for each in model.parameters()} == {DEVICE}
    assert_same_model(model, plain, rank)
    fef.save_pretrained(model, folder)
    fef.close(model)

    # On the tensor cores. In bfloat16 a near tie may send a token to another expert, so the median counts.
    model, prompt = load(folder, torch.bfloat16), prompt_of(9).to(DEVICE)
    with torch.no_grad():
        ours, expected = model(prompt).logits.float(), plain(prompt).logits
        noise = (copy.deepcopy(plain).bfloat16()(prompt).logits - expected).norm(dim=-1).median()
    assert (ours - expected).norm(dim=-1).median() <= 2 * noise

    config = LoraConfig(r=8, target_modules=[], target_parameters=["experts.gate_up_proj", "experts.down_proj"])
    model, losses = get_peft_model(model, config), []
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=3e-3)
    for _ in range(8):
        losses.append(loss_on(model, rank))
        losses[-1].backward()
        fef.sync_gradients(model)
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < losses[0]
    fef.close(model)


@pytest.mark.parametrize("kind", ["mxfp4", "fp8", "gguf", "int4"])
def test_a_packed_model_answers_saves_and_trains_an_adapter(tmp_path, kind):
    path, options = tmp_path / "packed", {}
    if kind == "mxfp4":
        gpt_oss(tmp_path)
    elif kind == "fp8":
        publish(tmp_path, (16, 16), moe_intermediate_size=32)
        path = tmp_path / "fp8"
    elif kind == "gguf":
        draft = tiny_draft(
            types={"down_exps": "Q6_K", "exps": "Q4_K", "": "Q8_0"}, hidden_size=256, intermediate_size=256
        )
        path = draft.write(tmp_path / "tiny.gguf")
    else:
        tiny_model(**WIDE).save_pretrained(path)
        options = {"quantize": "int4", "quantize_dense": "int8"}
    on_ranks(2, use_packed, path, options, tmp_path / "saved")
