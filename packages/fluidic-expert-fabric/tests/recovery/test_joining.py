"""A lost rank of a service comes back, and the service heals meanwhile."""

import functools
import os
import shutil
import signal
import time
from contextlib import closing

import peft
import pytest
import torch

import fluidic_expert_fabric as fef
import joining_trials
from fluidic_expert_fabric._recovery import _reserves
from fng import Grid
from fng.hosts import linked_hosts
from services import Service, save_model, until
from tiny_models import tiny_model

EXPERT = 2 * 3 * 32 * 24 * 4


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


def copies(statuses):
    return [sum(expert in each["held"] + each["spares"] for each in statuses.values()) for expert in range(8)]


def is_back_to(before, service):
    return all(now[key] == before[rank][key] for rank, now in service.statuses().items() for key in ("bytes", "spares"))


@pytest.mark.quick
@pytest.mark.parametrize(("size", "replicas", "transport"), [(3, 2, "shm"), (2, 1, "tcp")])
def test_workers_with_no_files_come_back_in_turn_and_the_copies_follow(folder, size, replicas, transport):
    own = {rank: {"name": "/no/such/folder"} for rank in range(1, size)}
    with Service(folder, size, own=own, replicas=replicas, transport=transport) as service:
        first, counts = service.statuses(), []
        for turn in range(4):
            service.kill(victim := 1 + turn % (size - 1))
            until(lambda: copies(service.statuses()) == [replicas] * 8, "new copies")
            assert all(
                each["bytes"] == EXPERT * len(each["held"] + each["spares"]) for each in service.settle().values()
            )
            service.start(victim)
            service.settle()
            until(lambda: is_back_to(first, service), "the copies to go")
            counts.append(service.settle()[0])
        assert len({(each["files"], each["threads"]) for each in counts[1:]}) == 1
        assert service.ranks[0].ask("grids")["grids"] <= 3, "Old generations are kept."
        assert counts[-1]["waits"] == 0 and counts[-1]["rows"] > counts[0]["rows"] > first[0]["rows"]
        assert counts[-1]["transports"] == ("local", *[transport] * (size - 1))
        service.end()


def test_two_fronts_outlive_each_other_at_a_port(folder):
    with Service(folder, 3, "port", fronts=2) as service:
        for victims in [0], [1], [0, 2]:
            for rank in victims:
                service.kill(rank)
            service.settle()
            for rank in victims[::-1]:
                service.start(rank)
            assert not any(each["waits"] for each in service.settle().values())
        service.end()


@pytest.mark.parametrize("victim", [0, 1])
def test_the_store_does_not_keep_what_newcomers_have_said(folder, victim):
    # As torchrun's agent does, the test holds a store that outlives rank 0.
    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    variables = {"MASTER_PORT": str(store.port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
    with Service(folder, 2, variables) as service:
        for _ in range(3):
            service.kill(victim)
            service.start(victim)
            service.settle()
        # A restart takes at least two visits, and a rank keeps its last four.
        words = f"/line/{1 - victim}/0", "/visit/answer"
        until(lambda: all(0 < sum(key.endswith(each) for key in store.list_keys()) <= 4 for each in words), "few keys")


def test_rank_0_hosts_a_new_store_and_any_survivor_stands_in_for_its_host(folder):
    with linked_hosts(3) as hosts, Service(folder, 3, hosts, replicas=2) as service:
        service.kill(0)
        service.settle()
        service.start(0)
        assert service.settle()[0]["transports"] == ("local", "tcp", "tcp")
        time.sleep(4)  # the survivors' stores must still be watched after a calm spell
        service.kill(0), service.kill(1)
        for rank in 1, 0:
            service.start(rank, {"MASTER_ADDR": hosts[2].address})
            service.settle()
        service.kill(0)  # rank 1 knows only rank 2's address
        service.settle()
        service.start(0)
        service.settle()
        service.end()


def test_a_host_that_was_cut_off_ends_when_it_finds_the_job_going_on(folder):
    with linked_hosts(2) as hosts, Service(folder, 2, hosts, peer_timeout=3) as service:
        hosts[1].run("ip", "link", "set", "cable", "down")
        until(lambda: [each["lost"] for each in service.statuses().values()] == [[1], [0]], "the loss")
        hosts[1].run("ip", "link", "set", "cable", "up")
        assert "the job has gone on with rank 0" in service.ranks[1].ending()
        service.start(1)
        assert service.settle()[0]["waits"] == 0


def test_with_no_room_for_its_experts_calls_raise_until_a_rank_is_back(folder):
    own = {rank: {"expert_memory": count * EXPERT} for rank, count in enumerate([3, 3, 3])}
    with Service(folder, 3, own=own) as service:
        service.kill(1)
        until(lambda: service.ranks[0].status()["waits"], "an error")
        until(lambda: sum(copies(service.statuses())) == 6, "the one copy that fits")
        assert all(each["bytes"] == 3 * EXPERT for each in service.statuses().values())
        assert "Give it more memory" in service.spawn(1, expert_memory=2 * EXPERT).ending()
        service.start(1)
        service.settle()
        service.end()


def with_a_full_host(model):
    _reserves.free_bytes = lambda: 0
    return model


def test_a_rank_whose_host_is_full_takes_in_no_experts(folder):
    with Service(folder, 2, own={0: {"prepare": with_a_full_host}}) as service:
        service.kill(1)
        until(lambda: service.ranks[0].status()["waits"], "an error")
        assert service.ranks[0].status()["bytes"] == 4 * EXPERT
        service.start(1)
        service.settle()
        service.end()


def with_adapter(folder, model):
    if "forward" not in vars(model):  # the plain one
        return peft.PeftModel.from_pretrained(model, folder).merge_and_unload()
    return fef.load_adapter(model, folder)


@pytest.mark.parametrize("experts", [["mlp.experts.gate_up_proj", "mlp.experts.down_proj"], None])
def test_a_newcomer_needs_its_predecessors_adapters(folder, tmp_path, experts):
    for seed in 0, 1:
        model = tiny_model(num_hidden_layers=2)
        torch.manual_seed(seed)
        config = peft.LoraConfig(r=2, target_modules=["q_proj"], target_parameters=experts, init_lora_weights=False)
        peft.get_peft_model(model, config).save_pretrained(tmp_path / str(seed))
    right, wrong = (functools.partial(with_adapter, tmp_path / seed) for seed in "01")
    with Service(folder, 2, fronts=2, replicas=2, prepare=right) as service:
        service.kill(1)
        for prepare in wrong, None:
            assert "adapters differ" in service.spawn(1, prepare=prepare).ending()
        service.start(1)
        service.settle()
        service.end()


def die_in_the_next_change():
    def die(*_):
        time.sleep(1)  # in which the others finish connecting
        os.kill(os.getpid(), signal.SIGKILL)

    Grid.pass_marks_to = die


def test_a_rank_that_dies_before_it_has_spoken_in_a_new_generation_can_come_back(folder):
    with Service(folder, 3, own={1: {"before": die_in_the_next_change}}) as service:
        service.kill(2)
        service.start(2)
        service.ranks[1].ending()
        service.start(1, before=int)
        service.settle()
        service.end()


def test_a_front_that_is_alone_keeps_its_answers_when_the_files_are_gone_and_a_rank_is_paused(folder, tmp_path):
    shutil.copytree(folder, copy := tmp_path / "model")
    with Service(copy, 2, replicas=2, peer_timeout=2) as service:
        shutil.rmtree(copy)
        (paused := service.ranks[1]).signal(signal.SIGSTOP)
        service.start(1)  # which gets its experts from the front's banks
        service.settle()
        paused.signal(signal.SIGCONT)
        assert "count this rank as lost" in paused.ending()
        assert service.settle()[0]["waits"] == 0


def test_ranks_that_differ_at_the_start_say_so(folder):
    with closing(Service(folder, 2, own={1: {"rejoin": False}})) as service:
        assert "differ in rejoin" in service.ranks[1].ending()
        assert "differ in world_size" in service.spawn(1, {"WORLD_SIZE": "3"}, rejoin=True).ending()
        assert "differ in world_size" in service.ranks[0].ending()


@pytest.mark.parametrize("job", range(2))
def test_seeded_trials(job):
    assert sorted(joining_trials.check_job(job, len(joining_trials.FAULTS))) == sorted(joining_trials.FAULTS)
