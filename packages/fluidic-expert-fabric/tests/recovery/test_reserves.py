"""With one replica, the survivors read a lost rank's experts from the checkpoint, or refuse."""

import copy
import os
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

import fluidic_expert_fabric as fef
import trials
from faults import die, kill_inside_a_layer, serve_before_the_end
from fluidic_expert_fabric._model import sharded_layers
from fp8_files import publish
from jobs import on_ranks
from one_process import batch_of
from saved import assert_holds_its_share, change_one_value
from tiny_models import assert_same_model, prompt_of, tiny_model


def load(folder):
    return fef.from_pretrained(folder, device="cpu", dtype=torch.float32, step_timeout=60)


def serve_through_kills(rank, folder, plain, victims):
    model, whole = load(folder), AutoModelForCausalLM.from_pretrained(plain, experts_implementation="eager")
    for step, victim in enumerate(victims):
        if rank == victim:
            kill_inside_a_layer(model, call=1)
        torch.testing.assert_close(
            *(trials.generate(each, rank, step) for each in (model, whole)), rtol=1e-5, atol=1e-5
        )
    assert fef.stats(model).lost_ranks == tuple(sorted(victims))
    reloaded = {expert for layer in sharded_layers(model) for expert in layer.reserves.experts}

    with pytest.raises(fef.RankLost, match="only in the checkpoint") as caught:
        model(prompt_of(rank))
    assert not caught.value.fatal
    for call in lambda: model(prompt_of(rank)), lambda: fef.save_pretrained(model, folder / "new"):
        with pytest.raises(fef.RankLost, match=r"Call fef\.rebalance"):
            call()
    fef.rebalance(model)
    assert not any(layer.reserves.experts for layer in sharded_layers(model))
    assert_holds_its_share(model, whole)
    assert_same_model(model, whole, rank)
    return reloaded


@pytest.mark.quick
@pytest.mark.parametrize(
    ("family", "victims", "lost"),
    [("mixtral", [0, 2], {0, 1, 2, 6, 7}), ("gpt_oss", [1], {3, 4, 5}), ("llama4_text", [2], {6, 7})],
)
def test_the_survivors_reload_in_the_same_step_and_later_for_good(tmp_path, family, victims, lost):
    tiny_model(family, initializer_range=0.1).save_pretrained(tmp_path)
    reloaded = on_ranks(3, serve_through_kills, tmp_path, tmp_path, victims, doomed=victims)
    assert sorted(expert for each in reloaded for expert in each or ()) == sorted(lost)


def test_reloaded_fp8_experts_get_their_scales(tmp_path):
    publish(tmp_path, [8, 8], initializer_range=0.1)
    on_ranks(3, serve_through_kills, tmp_path / "fp8", tmp_path / "plain", [1], doomed=[1])


def refuse_to_reload(rank, folder, change):
    model, file = load(folder), folder / "model.safetensors"
    if change == "trained":
        model(**batch_of(rank)).loss.backward()
    elif change == "edited":
        model.model.layers[1].mlp.experts.down_proj.data *= 2
    elif change.startswith("only the lost rank's"):
        stack = model.model.layers[1].mlp.experts.gate_up_proj
        if rank == 2:
            stack.data[1].zero_() if change.endswith("expert") else stack.detach()[1, 5, 7].add_(1)
    elif change == "adapted":
        model = get_peft_model(model, LoraConfig(target_modules=[], target_parameters=["experts.down_proj"]))
    elif rank == 0 and change == "replaced":
        os.replace(shutil.copy(file, folder / "copy"), file)
    elif rank == 0:
        file.unlink()
    before = {name: weight.clone() for name, weight in model.named_parameters()}
    serve_before_the_end(model)
    with pytest.raises(fef.RankLost) as caught:
        for step in range(2):
            die() if rank == 2 else trials.generate(model, rank, step)
    torch.testing.assert_close(dict(model.named_parameters()), before, rtol=0, atol=0)
    return caught.value.ranks, caught.value.experts, str(caught.value)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("trained", "Start the job again"),
        ("edited", "changed since they were loaded"),
        ("only the lost rank's expert", "changed since they were loaded"),
        ("only the lost rank's value", "changed since they were loaded"),
        ("adapted", "adapters, which are not in the checkpoint"),
        ("replaced", "changed on disk since it was loaded"),
        ("deleted", "changed on disk since it was loaded"),
    ],
)
def test_a_checkpoint_that_would_give_other_experts_is_refused(tmp_path, change, message):
    tiny_model().save_pretrained(tmp_path)
    for ranks, experts, text in on_ranks(3, refuse_to_reload, tmp_path, change, doomed=[2])[:2]:
        assert (ranks, experts) == ((2,), (6, 7))
        assert message in text


def change_after_reloading(rank, folder, change):
    model, prompt = load(folder), torch.arange(1, 100)[None]
    if rank == 1:
        die()
    with torch.inference_mode():
        for token in prompt.T[:2]:
            model(token[None])
    with torch.no_grad():
        torch.testing.assert_close(model(prompt).logits, tiny_model()(prompt).logits, rtol=1e-4, atol=1e-4)
        if change == "merged":
            config = LoraConfig(target_modules=[], target_parameters=["experts.down_proj"], init_lora_weights=False)
            model = get_peft_model(model, config).merge_and_unload().eval()
        elif change == "by hand":
            model.model.layers[1].mlp.experts.gate_up_proj.data[:, 5, 7] += 1
        else:
            state = copy.deepcopy(model.state_dict())
            state["model.layers.1.mlp.experts.down_proj"] *= 2
            model.load_state_dict(state)
        with pytest.raises(fef.RankLost, match="changed since they were loaded"):
            model(prompt)


@pytest.mark.parametrize("change", ["merged", "loaded", "by hand"])
def test_reserves_fill_in_any_mode_and_do_not_outlive_a_change(tmp_path, change):
    tiny_model().save_pretrained(tmp_path)
    on_ranks(2, change_after_reloading, tmp_path, change, doomed=[1])


def reload_from_another_copy(rank, folder):
    model = load(folder / str(rank))
    if rank == 1:
        die()
    with pytest.raises(fef.RankLost, match=r"Expert 7 of .* differs on disk from the one that the job loaded"):
        model.generate(torch.arange(1, 100)[None], max_new_tokens=1)


def test_a_ranks_copy_of_the_checkpoint_must_have_the_lost_ranks_values(tmp_path):
    for rank in "01":
        tiny_model().save_pretrained(tmp_path / rank)
    change_one_value(tmp_path / "0/model.safetensors", "1.block_sparse_moe.experts.7")
    on_ranks(2, reload_from_another_copy, tmp_path, doomed=[1])


def die_while_loading(rank, folder, replicas):
    if rank == 1:
        fef._hf._loaders.fill = die
    with pytest.raises(fef.RankLost, match="Rank 1 is lost"):
        fef.from_pretrained(folder, device="cpu", replicas=replicas, step_timeout=60)


@pytest.mark.parametrize("replicas", [1, 2])
def test_a_job_does_not_start_without_a_rank(tmp_path, replicas):
    tiny_model().save_pretrained(tmp_path)
    on_ranks(3, die_while_loading, tmp_path, replicas, doomed=[1])
