"""Ranks that hold only experts, that have little memory or are slow, and workers that a script starts for itself."""

import gc
import os
import signal
import time
from pathlib import Path

import peft
import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM

import fluidic_expert_fabric as fef
import fng
import packed_files
from every_family import tiny_models_of
from fluidic_expert_fabric._hf import _loaders, _room, _terms
from fng import numa
from gguf_files import tiny_draft
from jobs import FAMILIES, on_ranks
from tiny_models import assert_generates_alike, assert_native_if_covered, prompt_of, tiny_model

EXPERT = 3 * 3 * 32 * 24 * 4
NOWHERE = "/no/such/folder"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    tiny_model().save_pretrained(path := tmp_path_factory.mktemp("model"))
    return path


def work(model):
    stats = fef.stats(model)
    assert stats.expert_bytes and stats.dense_bytes < 2000
    with pytest.raises(fef.FabricError, match="holds only experts"):
        model.generate(prompt_of(0))
    while fef.serve(model):
        pass
    assert sum(fef.stats(model).rows_per_expert) > 0
    fef.close(model)


def with_two_workers(rank, cases):
    """Rank 1 has the files, and rank 2 has none."""
    for path, keywords in cases:
        if rank:
            work(fef.from_pretrained(NOWHERE if rank == 2 else path, dense=False, heap_bytes=2**14, **keywords))
            continue
        alone = fef.from_pretrained(path, rendezvous=fng.Rendezvous(fng.MemoryStore(), 0, 1), **keywords)
        model = fef.from_pretrained(path, heap_bytes=2**14, **keywords)
        assert_generates_alike(model, packed_files.expanded_copy(fef.unshard(alone)), 2)
        assert_native_if_covered(model)
        fef.close(model)


@pytest.mark.quick
def test_workers_read_only_their_experts_from_files_or_over_the_fabric(tmp_path):
    for family in (*FAMILIES, "llama4_text"):
        tiny_model(family, **{"intermediate_size": 32} if family == "mixtral" else {}).save_pretrained(
            tmp_path / family
        )
    with_norms = next(model for model in tiny_models_of("ergo") if model.can_generate())
    for name, weight in with_norms.named_parameters():
        torch.nn.init.normal_(weight, 1, 0.5) if "post_expert_norm" in name else None
    with_norms.save_pretrained(tmp_path / "norms")
    cases = [(path, {}) for path in tmp_path.iterdir()] + [(tmp_path / "mixtral", {"quantize": "int4"})]
    packed_files.gpt_oss(tmp_path / "mxfp4")
    cases.append((tmp_path / "mxfp4/packed", {"dtype": torch.float32}))
    tiny_draft("qwen3_moe", {"down_exps": "Q5_0", "exps": "Q4_0", "": "Q8_0"}).write(tmp_path / "a.gguf")
    on_ranks(3, with_two_workers, [*cases, (tmp_path / "a.gguf", {"dtype": torch.float32})])


def shard_again(rank, folder):
    model = fef.unshard(fef.from_pretrained(folder, quantize="int8"))
    plain = packed_files.expanded_copy(model)
    assert_generates_alike(fef.shard(model), plain, rank)
    fef.close(model)


def test_a_model_that_is_packed_already_can_be_sharded(tmp_path):
    tiny_model(intermediate_size=32).save_pretrained(tmp_path)
    on_ranks(2, shard_again, tmp_path)


def capped(rank, folder):
    model = fef.from_pretrained(folder, expert_memory=["0", f"{2 * EXPERT}B", 6 * EXPERT + 5][rank])
    assert fef.stats(model).expert_bytes == (0, 2, 6)[rank] * EXPERT
    assert_generates_alike(model, tiny_model(), rank)
    with pytest.raises((ValueError, fef.StepAborted), match="its expert_memory holds 0"):
        fef.move(model, fef.fabric_of(model).placement.even(8, 3))
    with pytest.raises(fef.RankLost, match="Experts with no copy left: 0, 1"):
        fef.serve(model)
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        model.generate(prompt_of(2), max_new_tokens=20)
        fef.serve(model)
    assert fef.stats(model).expert_bytes == (0, 2, 6)[rank] * EXPERT


def test_ranks_hold_what_their_caps_allow_and_no_more_after_a_loss(folder):
    on_ranks(3, capped, folder, doomed=[1])


def errors_of(rank, cases):
    found = []
    for name, own in cases:
        with pytest.raises((fef.FabricError, ValueError, TypeError)) as caught:
            fef.from_pretrained(own[rank].pop("name", name), step_timeout=60, **own[rank])
        found.append(str(caught.value))
    return found


def test_what_cannot_work_is_refused_on_every_rank(folder, tmp_path):
    # It has no weights, so the refusal comes before any is read.
    tiny_model(intermediate_size=32).config.save_pretrained(tmp_path / "config")
    tiny_model(initializer_range=0.1).save_pretrained(tmp_path / "other")
    tiny_model().save_pretrained(adapted := tmp_path / "adapted")
    peft.get_peft_model(tiny_model(), peft.LoraConfig(target_modules=["q_proj"])).save_pretrained(adapted)
    part, worker = 3 * 3 * 32 * 32 * 4, {"dense": False}
    cases = {
        "36.9 kB are missing": (tmp_path / "config", [{"expert_memory": 3 * part}, {"expert_memory": 4 * part}]),
        "fit with quantize set to int4 or mxfp4.": (tmp_path / "config", [{"expert_memory": part * 3 // 4}] * 2),
        "No format": (tmp_path / "config", [{"expert_memory": 0}] * 2),
        "Every rank has dense=False": (folder, [worker, worker]),
        "differ in dtype": (folder, [{}, worker | {"name": NOWHERE, "dtype": torch.bfloat16}]),
        "differ in quantize": (folder, [{}, worker | {"name": NOWHERE, "quantize": "int8"}]),
        "one checkpoint": (folder, [{}, worker | {"name": tmp_path / "other"}]),
        "Rank 0 has an adapter among": (adapted, [{}, worker | {"name": NOWHERE}]),
        "rank 0 has loaded none": (folder, [{}, {"name": adapted}]),
        "no folder": (NOWHERE, [{}, worker]),
        "differ in shares": (folder, [{}, {"shares": "speed"}]),
        "expert_memory is '48'": (folder, [{}, {"expert_memory": "48"}]),
        "expert_device is": (folder, [{"expert_device": "meta"}, {}]),
        "dense is 0": (folder, [{}, {"dense": 0}]),
    }
    for found in on_ranks(2, errors_of, list(cases.values())):
        assert [text for words, text in zip(cases, found, strict=True) if words not in text] == []


def with_a_worker(rank, folder, tmp_path):
    if rank == 0:  # as if it were downloading
        outline_of = _loaders.outline_of
        _loaders.outline_of = lambda *arguments: time.sleep(4) or outline_of(*arguments)
    model = fef.from_pretrained(folder, dense=rank == 0, step_timeout=2.5)
    for action in fef.unshard, lambda model: fef.save_pretrained(model, tmp_path), lambda model: model(prompt_of(0)):
        with pytest.raises(fef.FabricError, match="holds only experts"):
            action(model)
    assert_generates_alike(model, tiny_model(), 1) if rank == 0 else work(model)


def test_a_worker_waits_for_a_download_and_its_job_can_only_serve(folder, tmp_path):
    on_ranks(2, with_a_worker, folder, tmp_path)


def by_speed(rank, folder, speeds, free):
    _terms.expert_speed, _terms._LEAST_WEIGHTS = lambda *_: speeds[rank], 0
    if free:
        _room.free_bytes, _room._WORKING_BYTES, _room._SPARED = lambda: free[rank], 0, 0
    model = fef.from_pretrained(folder, shares="speed", expert_memory="auto", dense=rank == 0, host=str(rank))
    fabric = fef.fabric_of(model)
    assert_generates_alike(model, tiny_model(), 1) if rank == 0 else work(model)
    return len(fabric.local_experts), fabric.steward.offer.limit


def test_shares_follow_speed_within_the_free_memory(folder):
    dense = sum(each.nbytes for each in tiny_model().parameters()) - 8 * EXPERT
    assert [held for held, _ in on_ranks(2, by_speed, folder, (1.0, 1.2), None)] == [4, 4]
    assert [held for held, _ in on_ranks(2, by_speed, folder, (1.0, 3.0), None)] == [2, 6]
    assert on_ranks(2, by_speed, folder, (3.0, 1.0), (dense + 3 * EXPERT, 7 * EXPERT)) == [(3, 3), (5, 6)]


def test_ranks_that_share_a_host_or_a_gpu_share_its_memory():
    host, gpu, spared = {"host": 100e9, "machine": 200e9}, {"GPU": 10e9}, 1 - _room._SPARED
    front, worker = _room.Claim("auto", host, gpu), _room.Claim("auto", host, {})
    rooms = _room.room_for_experts([front, worker, _room.Claim(20 * 10**9, host, {})], 5 * 10**9, 0)
    assert rooms == [pytest.approx((100e9 * spared - 20e9 - 3 * _room._WORKING_BYTES) / 2)] * 2 + [20e9]
    assert _room.room_for_experts([front, worker], 12 * 10**9, 0)[0] == pytest.approx(10e9 * spared - 12.3e9)


def alone(rank, folder, system):
    for name in "RANK", "WORLD_SIZE":
        del os.environ[name]
    numa.SYSTEM, cpus, this = system, os.sched_getaffinity(0), psutil.Process()
    torch.set_num_threads(2)
    nodes = numa.nodes()
    model, plain = fef.from_pretrained(folder, ranks="auto"), AutoModelForCausalLM.from_pretrained(folder)
    workers = this.children()
    assert fef.world_size(model) == len(nodes) == len(workers) + 1
    for process, node in zip([this, *workers], nodes, strict=True) if workers else ():
        assert set(process.cpu_affinity()) == node.cpus
        with pytest.raises(fef.FabricError, match="only serve"):
            fef.rebalance(model)
    # As when a notebook's cell runs again.
    model = fef.from_pretrained(folder, ranks="auto")
    gc.collect()
    assert fef.world_size(model) == len(nodes) == len(this.children()) + 1
    assert (torch.get_num_threads(), os.sched_getaffinity(0)) == (1, nodes[0].cpus) or not workers
    assert_generates_alike(model, plain, 2)
    del model
    gc.collect()
    assert not this.children() and (torch.get_num_threads(), os.sched_getaffinity(0)) == (2, cpus)


def test_a_script_starts_a_worker_for_each_numa_node_which_ends_with_the_model(folder, tmp_path):
    """The nodes are made up, one for each of two CPUs, since no machine of ours has several."""
    for number, cpus in enumerate([*sorted(os.sched_getaffinity(0))[:2], ""]):
        (node := Path(tmp_path, f"node/node{number}")).mkdir(parents=True)
        (node / "cpulist").write_text(f"{cpus}\n")
    on_ranks(1, alone, folder, tmp_path)


def test_a_thread_that_is_bound_prefers_its_nodes_memory():
    def policies():
        return {line.split()[1] for line in Path("/proc/thread-self/numa_maps").read_text().splitlines()}

    node, before = numa.nodes()[0], policies()
    with numa.bound(node):
        assert f"prefer:{node.number}" in policies()
    assert policies() == before
