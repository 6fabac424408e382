"""Sealed experts on a GPU, or on the emulator. The tests change bytes in device memory, and mock NVML's reports."""

import copy
import logging
import random
from contextlib import contextmanager
from unittest.mock import Mock

import pytest
import torch
from peft import LoraConfig, get_peft_model

import emulator
import fluidic_expert_fabric as fef
import mock_nvml
from emulator import DEVICE, needs_real_gpu
from fluidic_expert_fabric._recovery import _rank, recovery_of
from fluidic_expert_fabric.tooling import expert_stores, set_scrubbing
from fng.cuda import uuid_of
from jobs import on_ranks, tokens_for, until
from packed_files import expanded_copy, gpt_oss
from pim_hbm_bypass import State, flip_bit
from pim_hbm_bypass.torch import buffers_of
from tiny_models import assert_near, prompt_of, tiny_model


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    tiny_model().save_pretrained(path := tmp_path_factory.mktemp("model"))
    return path


class Rank(logging.Handler):
    """Only a report can find its damage, since it does not scrub."""

    def __init__(self):
        super().__init__()
        emulator.start()
        self.nvml, self.log = mock_nvml.plug_in(pytest.MonkeyPatch(), uuid_of(0)), ""
        logging.getLogger().addHandler(self)

    def emit(self, record):
        self.log += record.getMessage() + "\n"

    def load(self, folder, **options):
        return self.seal(fef.from_pretrained(folder, device=DEVICE, step_timeout=100, **options))

    def shard(self, whole, **options):
        return self.seal(fef.shard(copy.deepcopy(whole), step_timeout=100, **options))

    def seal(self, model):
        self.model, self.fabric = model, fef.fabric_of(model)
        assert fef.seal(model) > 0
        set_scrubbing(model, False)
        return model

    def damage(self, *xids):
        """Every bank, so that any use of one would show."""
        expert_stores(self.model)[0].memory[1].data.view(torch.uint8).fill_(0x55).cpu()
        self.nvml.xids.extend(xids)

    def await_damage(self):
        until(self.fabric.group.bad_banks, "a damaged expert", patience=100)

    def addresses(self):
        return [stack.data_ptr() for store in expert_stores(self.model) for stack in store.memory]

    @contextmanager
    def counting_rows(self):
        before = sum(fef.stats(self.model).rows_per_expert)
        yield
        self.rows = sum(fef.stats(self.model).rows_per_expert) - before

    @torch.no_grad()
    def compare_with(self, whole):
        prompt = prompt_of(self.fabric.rank).to(DEVICE)
        with self.counting_rows():
            assert_near(self.model(prompt).logits, whole(prompt).logits)


def repair_on_a_report(rank, folder, kind):
    ours = Rank()
    if kind == "packed":
        whole = expanded_copy(fef.unshard(fef.from_pretrained(folder, device=DEVICE, step_timeout=100)))
    else:
        whole = tiny_model().to(DEVICE)
    model = ours.load(folder)
    addresses, last = ours.addresses(), rank == ours.fabric.world_size - 1
    assert ours.nvml.users == 1 and model.to(DEVICE) is model
    with pytest.raises(fef.FabricError, match=r"Call fef\.unseal"):
        model.cpu() if emulator.REAL else model.half()

    ours.nvml.xids.append(63)  # which has damaged nothing
    ours.compare_with(whole)
    assert [change.reason for change in ours.fabric.health.log] == ["Xid 63: a row is marked for remapping"]
    with emulator.counting_memory() as new_memory:
        if last:
            ours.damage(48, 94)
        ours.compare_with(whole)
    assert bool(new_memory) == last and ours.addresses() == addresses
    assert ours.fabric.health.state(rank) is State.DEGRADED and not ours.fabric.group.bad_banks()
    ours.compare_with(whole)
    assert ours.rows and "drained" not in ours.log and "damaged it" not in ours.log

    fef.unseal(model)
    ours.compare_with(whole)
    fef.close(model)
    assert ours.nvml.users == 0


@pytest.mark.quick
@pytest.mark.parametrize(("ranks", "kind"), [(2, "plain"), (1, "packed")])
def test_a_report_has_the_damaged_experts_remapped_and_repaired_before_the_next_answer(folder, tmp_path, ranks, kind):
    if kind == "packed":
        gpt_oss(tmp_path)
        folder = tmp_path / "packed"
    on_ranks(ranks, repair_on_a_report, folder, kind)


def repair_from_a_replica(rank, dtype, quantize):
    ours, whole = Rank(), tiny_model("gpt_oss", hidden_size=64, intermediate_size=32).to(DEVICE, dtype)
    whole.model.layers[0].mlp.experts.down_proj.data[:, 0] = -0.0
    model = ours.shard(whole, replicas=2, quantize=quantize)
    stack = expert_stores(model)[0].memory[1].view(torch.uint8)
    before = stack.clone()
    if rank == 1:
        ours.damage(94)
        ours.await_damage()
    fef.serve(model)
    assert torch.equal(stack, before)
    fef.close(model)


@pytest.mark.parametrize(("dtype", "quantize"), [(torch.float32, None), (torch.bfloat16, "int4")], ids=str)
def test_a_replica_gives_its_exact_bytes_even_if_they_read_as_nan_or_minus_zero(dtype, quantize):
    on_ranks(2, repair_from_a_replica, dtype, quantize)


def drain_on_recurrence(rank, folder, source, options):
    ours, whole = Rank(), tiny_model().to(DEVICE)
    model = ours.shard(whole, replicas=2, **options) if source == "replicas" else ours.load(folder, **options)
    for _ in range(2):
        ours.compare_with(whole)
        assert ours.rows
        if rank == 1:
            ours.damage(94)
        ours.compare_with(whole)
    ours.compare_with(whole)
    assert (ours.rows == 0) == (rank == 1) == ("It is drained: outside training, other ranks answer" in ours.log)
    prompt, settings = prompt_of(rank).to(DEVICE), {"max_new_tokens": 2, "do_sample": False}
    with ours.counting_rows():
        assert torch.equal(model.generate(prompt, **settings), whole.generate(prompt, **settings))
    assert (ours.rows == 0) == (rank == 1)

    # A backward pass must take the way of its forward pass, whatever comes between them.
    with ours.counting_rows():
        losses = [each(prompt, labels=prompt).loss for each in (model, whole)]
    assert ours.rows
    ours.compare_with(whole)
    sum(losses).backward()
    assert_near(*(each.model.embed_tokens.weight.grad for each in (model, whole)))

    assert fef.drain(model, 1).experts[1] == () and fef.restore(model, 1).experts[1]
    set_scrubbing(model, False)
    with emulator.counting_memory() as new_memory:
        if rank == 1:
            ours.damage(94)
        ours.compare_with(whole)
    ours.compare_with(whole)
    assert bool(new_memory) == (rank == 1)
    assert ours.rows or source == "replicas"  # of which those on a degraded rank come last
    fef.close(model)


@pytest.mark.parametrize(
    ("source", "options"), [("the checkpoint", {}), ("replicas", {}), ("replicas", {"max_tokens": 20})], ids=str
)
def test_damage_that_recurs_drains_the_rank_until_it_is_restored(folder, source, options):
    on_ranks(2, drain_on_recurrence, folder, source, options)


def drain_a_rank_that_only_serves(rank, folder, has_room):
    ours, whole = Rank(), tiny_model().to(DEVICE)
    model = ours.load(folder)
    if not has_room:
        _rank.check_room = Mock(side_effect=MemoryError("The GPU is full."))
    for damaged in True, True, False:
        if rank == 1 and damaged:
            ours.damage(94)
            ours.await_damage()
        ours.fabric.serve()
        if rank == 0:
            ours.compare_with(whole)
            fef.serve(model)
        else:
            with ours.counting_rows():
                ours.fabric.serve()
            assert not ours.fabric.group.bad_banks()
    assert (ours.rows == 0) == (rank == 1 and has_room)
    assert ("cannot take in a drained rank's experts. The GPU is full." in ours.log) == (rank == 0 and not has_room)
    fef.close(model)


@pytest.mark.parametrize("has_room", [True, False])
def test_a_rank_that_only_serves_is_drained_unless_the_others_have_no_room(folder, has_room):
    on_ranks(2, drain_a_rank_that_only_serves, folder, has_room)


def damage_a_reserve_and_add_adapters(rank, folder):
    ours, whole = Rank(), tiny_model().to(DEVICE)
    model = ours.load(folder)
    for damaged in True, True, False:
        if rank == 1 and damaged:
            ours.damage(94)
        ours.compare_with(whole)
    with emulator.counting_memory() as new_memory:
        if rank == 0:
            banks = recovery_of(ours.fabric).layers[0].reserves._banks
            banks.buffers(banks.experts[0])[1].fill_(7).cpu()
            ours.nvml.xids.append(94)
        ours.compare_with(whole)
    assert len(new_memory) == ours.log.count("reserve for expert") == (rank == 0)

    # The checkpoint has no adapters, so the tokens go back to the drained rank.
    get_peft_model(model, LoraConfig(target_modules=[], target_parameters=["experts.down_proj"])).eval()
    ours.compare_with(whole)
    assert ours.rows and ("cannot take in a drained rank's experts" in ours.log) == (rank == 0)
    fef.close(model)


def test_reserves_are_checked_on_a_report_and_given_up_for_adapters(folder):
    on_ranks(2, damage_a_reserve_and_add_adapters, folder)


def damage_inside_a_step(rank, folder, source):
    ours, whole, prompt = Rank(), tiny_model().to(DEVICE), prompt_of(rank).to(DEVICE)
    model = ours.shard(whole, replicas=2) if source == "replicas" else ours.load(folder)
    whole(prompt, labels=prompt).loss.backward()
    loss = model(prompt, labels=prompt).loss
    if rank == 1:
        ours.damage(94)
        ours.await_damage()
    if source == "replicas":
        with pytest.raises(fef.FabricError, match="cannot be repaired inside a call in step"):
            loss.backward()
        model.zero_grad()
        loss = model(prompt, labels=prompt).loss
    loss.backward()
    assert_near(*(each.model.embed_tokens.weight.grad for each in (model, whole)))
    fef.close(model)


@pytest.mark.parametrize("source", ["the checkpoint", "replicas"])
def test_a_step_that_is_under_way_gets_the_repaired_expert_or_raises(folder, source):
    on_ranks(2, damage_inside_a_step, folder, source)


def fail_alone(rank, folder):
    ours, whole = Rank(), tiny_model().to(DEVICE)
    ours.load(folder)
    for _ in range(2):
        assert "drained" not in ours.log
        ours.damage(94)
        ours.compare_with(whole)
    assert "It cannot be drained, since no other rank can answer for the experts" in ours.log

    # Memory that does not keep what is written to it.
    ours.damage(94)
    emulator.fail("cuMemcpyHtoD_v2", 0)
    with pytest.raises(fef.RankLost, match="does not keep the repair of expert"):
        ours.compare_with(whole)


def test_a_rank_that_cannot_be_drained_says_so_and_one_that_cannot_be_repaired_raises(folder):
    on_ranks(1, fail_alone, folder)


def lose_the_gpu(rank, folder):
    ours, whole = Rank(), tiny_model().to(DEVICE)
    ours.load(folder)
    if rank == 0:
        ours.compare_with(whole)
        assert fef.stats(ours.model).lost_ranks == (1, 2)
        return
    if rank == 2:  # the error was in this process's memory, so its context has ended
        emulator.fail("cuStreamSynchronize", 214)
    ours.damage(95 if rank == 1 else 94)
    with pytest.raises(fef.RankLost, match="Xid 95" if rank == 1 else "its GPU cannot be read"):
        ours.compare_with(whole)


def test_a_gpu_that_needs_a_reset_or_has_lost_its_context_loses_its_rank(folder):
    on_ranks(3, lose_the_gpu, folder)


@torch.no_grad()
def replay_through_damage(rank, sealed_first):
    ours, whole = Rank(), tiny_model(hidden_size=64, intermediate_size=32).to(DEVICE, torch.bfloat16)
    model = fef.shard(whole, replicas=2, max_tokens=20, step_timeout=100)
    fabric, layer = fef.fabric_of(model), model.model.layers[0].mlp.experts
    if sealed_first:
        ours.seal(model)
    inputs = [part.to(DEVICE) for part in tokens_for(fabric)]
    expected = layer(*inputs)
    with emulator.capture() as graph:
        y = layer(*inputs)
    ours.seal(model)
    assert ("a CUDA graph has their addresses" in ours.log) != sealed_first

    if rank == 1:
        ours.damage(94)
        ours.await_damage()
    graph.replay()
    assert y.isnan().all() if rank == 1 else torch.equal(y, expected)
    with pytest.raises(fef.FabricError, match=r"Rank 1 has answered with NaN.*was damaged.*fef\.serve"):
        fabric.synchronize()
    with pytest.raises(fef.FabricError, match="cannot be repaired inside a call in step"):
        layer(*inputs)
    with emulator.counting_memory() as new_memory:
        fef.serve(model)
    graph.replay()
    fabric.synchronize()
    assert torch.equal(y, expected) and bool(new_memory) == (sealed_first and rank == 1)
    fef.close(model)


@pytest.mark.skipif(
    emulator.REAL and torch.cuda.get_device_capability()[0] not in (9, 10), reason="needs sm_90 or sm_100"
)
@pytest.mark.parametrize("sealed_first", [True, False])
def test_a_graph_gives_nan_for_a_damaged_expert_and_is_right_again_after_the_repair(sealed_first):
    on_ranks(2, replay_through_damage, sealed_first)


def scrub_with_the_real_nvml(rank, folder):
    model = fef.from_pretrained(folder, device=DEVICE)
    fabric, whole, prompt = fef.fabric_of(model), tiny_model().to(DEVICE), prompt_of(0).to(DEVICE)
    fef.seal(model, duty=0.5)
    assert list(recovery_of(fabric)._gpus._monitors) == [0]
    flip_bit(buffers_of(expert_stores(model)[1].memory, fabric.group.held)[3][1], random.Random(0))
    until(lambda: fabric.health.state(0, 3) is State.LOST, "the scrubber", patience=100)
    with torch.no_grad():
        assert_near(model(prompt).logits, whole(prompt).logits)
    assert fabric.health.log[-1].reason == "repaired from the checkpoint"


@needs_real_gpu
def test_a_sealed_model_reads_the_real_nvml_and_scrubs_for_what_that_does_not_report(folder):
    on_ranks(1, scrub_with_the_real_nvml, folder)
