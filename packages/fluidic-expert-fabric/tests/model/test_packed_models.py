"""`quantize=` and `quantize_dense=`, and everything else that must work on packed weights."""

import copy
import random
import time
from functools import partial

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model

import fluidic_expert_fabric as fef
import trials
from every_family import hooked_classes, output_of, tiny_models_of
from faults import kill_inside_a_layer
from fluidic_expert_fabric._experts import find_experts, memory_of
from jobs import on_ranks, start_gloo
from one_process import assert_matches, batch_of, gradients_of, mean_loss
from packed_files import WIDE, expanded_copy, formats_in
from pim_hbm_bypass import State, flip_bit
from pim_hbm_bypass.torch import buffers_of
from pim_moe_core import cpu_paths, use_cpu_path
from pim_moe_core.torch import QUANTIZED, ClampedSwiGLU
from saved import assert_holds_its_share
from tiny_models import assert_near, assert_same_model, prompt_of, tiny_model
from trainers import figures, trainer_for

BOTH = {"quantize": "int4", "quantize_dense": "int8"}
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
load = partial(fef.from_pretrained, device="cpu", step_timeout=60)


def pair(whole, **keywords):
    """A sharded model, and a plain one with the values of its packed weights."""
    plain = expanded_copy(fef.unshard(fef.shard(copy.deepcopy(whole), step_timeout=60, **keywords)))
    return fef.shard(whole, step_timeout=60, **keywords), plain


def quantize_every_family(rank):
    for number, family in enumerate(hooked_classes()):
        for whole in tiny_models_of(family):
            format = QUANTIZED[number % 4]
            model, plain = pair(whole, quantize=format, quantize_dense=QUANTIZED[number // 4 % 4])
            formats = formats_in(model)
            assert all(formats[name] == format for each in find_experts(model) for name in each.full_names[:2]), family
            assert not any(8 in model.get_parameter(name).shape for name in formats if "experts." not in name), family
            with torch.no_grad():
                assert_near(output_of(model, rank), output_of(plain, rank), family)
            fef.close(model)


def test_every_family_runs_packed():
    on_ranks(2, quantize_every_family)


@pytest.mark.quick
@pytest.mark.parametrize("family", ["granitemoe", "deepseek_v3", "gpt_oss", "qwen3_moe"])
def test_what_is_packed_and_how_many_bytes_it_takes(family, tmp_path):
    counts = {"num_local_experts": 32, "num_experts": 32, "n_routed_experts": 32}
    whole = tiny_model(family, **WIDE, **counts, tie_word_embeddings=family == "granitemoe")
    whole.save_pretrained(tmp_path)
    model = load(tmp_path, quantize="mxfp4", quantize_dense="int4")
    for name, weight in model.named_parameters():
        is_matrix = name.endswith("proj") or (weight.ndim == 2 and min(weight.shape) >= 32 and name.endswith("weight"))
        expected = "mxfp4" if ".experts." in name else "int8" if "embed" in name or "head" in name else "int4"
        is_router = name.endswith(("gate.weight", "router.weight"))
        assert formats_in(model).get(name) == (expected if is_matrix and not is_router else None), name
        if name not in formats_in(model):
            assert torch.equal(weight, whole.get_parameter(name))
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == (family == "granitemoe")
    sizes = {name: memory_of(weight).nbytes for name, weight in model.named_parameters()}
    stats = fef.stats(model)
    assert stats.expert_bytes == sum(size for name, size in sizes.items() if ".experts." in name)
    assert stats.expert_bytes + stats.dense_bytes == sum(sizes.values()) < 0.25 * 4 * whole.num_parameters()
    assert model.get_memory_footprint(return_buffers=False) == sum(sizes.values())
    sharded = fef.shard(whole, quantize="mxfp4", quantize_dense="int4")
    assert all(map(torch.equal, *(map(memory_of, each.parameters()) for each in (model, sharded))))
    assert fef.shard(sharded, quantize="mxfp4") is sharded
    with pytest.raises(ValueError, match="already sharded with another quantize"):
        fef.shard(sharded, quantize="int8")


@pytest.mark.parametrize("family", ["gpt_oss", "deepseek_v4"])
def test_clamped_gates_run_in_the_kernel(family, monkeypatch):
    (whole,) = tiny_models_of(family)
    model = fef.shard(copy.deepcopy(whole))
    with torch.no_grad():
        output_of(model, 0)
        monkeypatch.setattr(ClampedSwiGLU, "__call__", None)
        assert all(store._clamped_gate() for store in find_experts(model))
        assert_near(output_of(model, 0), output_of(whole, 0))


def test_bad_choices_and_weights_raise_and_change_nothing(tmp_path):
    whole = tiny_model(**WIDE)
    whole.model.layers[1].mlp.experts.down_proj.data[5, 3, 2] = torch.inf
    whole.model.layers[1].self_attn.o_proj.weight.data[3, 2] = torch.nan
    whole.save_pretrained(tmp_path)
    for keywords, message in [
        ({"quantize": "q4_k"}, "quantize is 'q4_k'. Pass one of \"int8\""),
        ({"quantize": True}, "quantize is True"),
        ({"quantize_dense": 4}, "quantize_dense is 4"),
        ({"quantize": "int4"}, "Cannot quantize model.layers.1.mlp.experts.down_proj.*infinite or NaN"),
        ({"quantize_dense": "fp8"}, "Cannot quantize model.layers.1.self_attn.o_proj.weight.*infinite or NaN"),
    ]:
        for call in partial(load, tmp_path), partial(fef.shard, whole):
            with pytest.raises(ValueError, match=message):
                call(**keywords)
        assert not formats_in(whole)


def disagree(rank):
    with pytest.raises(fef.SetupError, match=r"quantize.*int4.*int8"):
        fef.shard(tiny_model(), quantize=["int4", "int8"][rank])


def test_ranks_must_agree_on_the_format():
    on_ranks(2, disagree)


def kill_and_move(rank, folder, replicas):
    # The ranks take different paths, as on different machines.
    with use_cpu_path(cpu_paths()[-rank % len(cpu_paths())]):
        plain = expanded_copy(fef.unshard(fef.shard(tiny_model("gpt_oss", **WIDE), **BOTH)))
        model = load(folder, replicas=replicas, **BOTH)
        for move in fef.drain, fef.restore:
            move(model, 0)
            assert_holds_its_share(model, plain)
            assert_same_model(model, plain, rank)
        before = fef.stats(model).expert_bytes
        if rank == 1:
            kill_inside_a_layer(model, call=1)
        torch.testing.assert_close(*(trials.generate(each, rank, 0) for each in (model, plain)), rtol=1e-4, atol=1e-4)
        grown = fef.stats(model).expert_bytes > before
        for _ in range(2):
            try:
                fef.rebalance(model)
            except fef.RankLost as error:
                assert not error.fatal
        assert_holds_its_share(model, plain)
        assert_same_model(model, plain, rank)
        return grown


@pytest.mark.parametrize("replicas", [1, 2])
def test_packed_experts_move_and_outlive_a_rank(replicas, tmp_path):
    tiny_model("gpt_oss", **WIDE).save_pretrained(tmp_path)
    assert any(on_ranks(3, kill_and_move, tmp_path, replicas, doomed=[1])) == (replicas == 1)


def flip_and_repair(rank, folder):
    sharded, plain = pair(tiny_model(**WIDE), replicas=2, **BOTH)
    for model in sharded, load(folder, **BOTH):
        fabric = fef.fabric_of(model)
        fef.seal(model, duty=0.5)
        if rank == 1:
            held = fabric.local_experts.tolist()
            flip_bit(buffers_of(find_experts(model)[1].memory, held)[held[1]][0], random.Random(0))
            while fabric.health.state(rank, held[1]) is not State.LOST:
                time.sleep(0.01)
        fabric.serve()
        with torch.no_grad():
            assert_near(model(prompt_of(rank)).logits, plain(prompt_of(rank)).logits)
        assert_holds_its_share(model, plain)
        fef.close(model)


def test_a_flipped_bit_in_a_packed_expert_is_repaired(tmp_path):
    tiny_model(**WIDE).save_pretrained(tmp_path)
    on_ranks(2, flip_and_repair, tmp_path, timeout=120)


def adapted(model):
    torch.manual_seed(1)
    settings = {
        "r": 4,
        "target_modules": ["q_proj", "lm_head"],
        "target_parameters": EXPERTS,
        "init_lora_weights": False,
    }
    return get_peft_model(model, LoraConfig(**settings))


def train_an_adapter(rank, folder):
    for family, replicas in ("mixtral", 2), ("gpt_oss", 1):
        model, base = pair(tiny_model(family, **WIDE), replicas=replicas, **BOTH)
        model, plain = adapted(model).train(), adapted(copy.deepcopy(base)).train()
        optimizer, losses = torch.optim.AdamW(model.parameters(), 1e-2), []
        mean_loss(plain, 3).backward()
        for step in range(6):
            (loss := model(**batch_of(rank)).loss).backward()
            fef.sync_gradients(model)
            if step == 0:
                assert_matches(gradients_of(model), model, gradients_of(plain), 1e-4)
            if step == 3:
                fef.drain(model, 1, optimizer)
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        assert losses[-1] < losses[0] / 2
        fef.save_pretrained(model, folder / family)
        with torch.no_grad():
            expected = PeftModel.from_pretrained(base, folder / family)(prompt_of(rank)).logits
            assert_near(model.eval()(prompt_of(rank)).logits, expected)
        fef.close(model)


def test_lora_on_packed_weights_learns_and_loads_in_plain_peft(tmp_path):
    on_ranks(3, train_an_adapter, tmp_path)


def try_to_change(rank):
    for keywords in {"quantize": "int8"}, {"quantize_dense": "int8"}:
        model, plain = pair(tiny_model(**WIDE), **keywords)
        with pytest.raises(fef.FabricError, match="quantize=False"):
            model(**batch_of(rank)).loss.backward()
        fef.close(model)

        model, plain = pair(tiny_model(**WIDE), **keywords)
        for name in formats_in(model):
            for each in model, plain:
                each.get_parameter(name).requires_grad_(False)
        model(**batch_of(rank)).loss.backward()
        fef.sync_gradients(model)
        mean_loss(plain, 2).backward()
        assert_matches(gradients_of(model), model, gradients_of(plain), 1e-4)

        model, plain = adapted(model), adapted(plain)
        with pytest.raises(fef.FabricError, match="quantize=False"):
            model.merge_and_unload()
        with torch.no_grad():
            assert_near(model(prompt_of(rank)).logits, plain(prompt_of(rank)).logits)
        fef.close(model)


def test_packed_weights_cannot_train_or_be_merged_into_and_the_others_can():
    on_ranks(2, try_to_change)


def usual_tools(rank, folder):
    model, plain = pair(tiny_model(**WIDE), **BOTH)
    state = model.state_dict()
    torch.save(state, folder / f"{rank}.pt")
    fef.serve(model)
    with pytest.raises(fef.FabricError, match="of another rank"):
        model.load_state_dict(torch.load(folder / f"{1 - rank}.pt"))
    with pytest.raises(fef.FabricError, match="holds only the experts"):
        state["model.layers.0.mlp.experts.down_proj"].sum()
    for assign in False, True:
        model.load_state_dict(torch.load(folder / f"{rank}.pt"), assign=assign)
        assert_same_model(model, plain, rank)
    with torch.no_grad():
        assert_near(torch.compile(model, backend="eager")(prompt_of(rank)).logits, plain(prompt_of(rank)).logits)
    with torch.inference_mode():
        assert_near(model(prompt_of(rank)).logits, plain(prompt_of(rank)).logits)
    whole = fef.unshard(model)
    assert formats_in(whole)
    assert_same_model(whole, plain, rank)

    start_gloo()
    model = fef.shard(adapted(tiny_model(**WIDE)), **BOTH)
    torch.nn.parallel.DistributedDataParallel(model)
    trainer = trainer_for(fef.Trainer, model, folder / "run", 2, max_steps=3)
    trainer.train()
    return figures(trainer)


def test_state_dicts_compile_unshard_and_the_trainer(tmp_path):
    first, second = on_ranks(2, usual_tools, tmp_path)
    assert first == second and len(first) == 7
