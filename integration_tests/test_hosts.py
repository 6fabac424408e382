"""Jobs on two hosts, which are network namespaces of this machine."""

import json
import subprocess
import sys
from itertools import pairwise

import pytest
from huggingface_hub import snapshot_download

from commands import FLUIDIC, GRANITE, SYSTEM, only_error
from fng.hosts import two_hosts
from fng.testing import run_ranks
from forks import printed_by_fluidic, run_forked
from mixtral_rank import generate_and_train


def test_two_ranks_on_each_host_equal_one_process():
    with two_hosts() as (first, second):
        hosts = [first, first, second, second]
        results = run_ranks(
            4, generate_and_train, {}, hosts=hosts, preload=["fluidic_expert_fabric", "warmed"], timeout=400
        )
    for rank, stats in enumerate(results):
        names = ["local" if peer == rank else "shm" if peer // 2 == rank // 2 else "tcp" for peer in range(4)]
        assert list(stats.transports) == names
        shares = {"local": stats.local_share, "shm": stats.same_host_share, "tcp": stats.remote_share}
        for name, share in shares.items():
            counts = [count for expert, count in enumerate(stats.routed_per_expert) if names[expert // 2] == name]
            assert share == pytest.approx(sum(counts) / sum(stats.routed_per_expert))
            assert share > 0


def under_torchrun(ranks_per_host, *words):
    """What the first host prints when both run the command as docs/hosts.md shows."""
    with two_hosts() as hosts:
        jobs = []
        for number, host in enumerate(hosts):
            launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", f"--node-rank={number}"]
            launcher += [f"--nproc-per-node={ranks_per_host}", f"--master-addr={hosts[0].address}", "--no-python"]
            command = [*host.prefix, "env", "OMP_NUM_THREADS=1", *launcher, FLUIDIC, *words]
            jobs.append(subprocess.Popen(command, stdout=subprocess.PIPE, stderr=None, text=True))
        try:
            outputs = [job.communicate(timeout=500)[0] for job in jobs]
        finally:
            for job in jobs:
                job.terminate()
    assert [job.returncode for job in jobs] == [0, 0]
    return outputs[0]


def test_granite_generates_across_the_two():
    # The hosts reach only each other.
    folder = snapshot_download(GRANITE, allow_patterns=["*.json", "*.safetensors", "*.txt", "*.jinja"])
    words = "generate", folder, "--system", SYSTEM, "--prompt", "What is the capital of France?"
    with two_hosts() as (first, second):
        answer = printed_by_fluidic(4, *words, "--max-new-tokens", 10, hosts=[first, first, second, second])
    assert answer.startswith("The capital of France is Paris")


def test_the_doctor_examines_each_host_and_each_pair():
    report = json.loads(under_torchrun(2, "doctor", "--json"))
    assert list(report["hosts"]) == ["host1", "host2"]
    for findings in report["hosts"].values():
        assert {"CPU", "TCP", "NIXL", "Locked memory", "Shared memory"} < {finding["topic"] for finding in findings}
    pairs = {"{}{}".format(*pair["ranks"]): pair["transport"] for pair in report["pairs"]}
    assert pairs == {"01": "shm", "02": "tcp", "03": "tcp", "12": "tcp", "13": "tcp", "23": "shm"}
    assert all(pair["latency_seconds"] > 0 and pair["bytes_per_second"] > 0 for pair in report["pairs"])


@pytest.mark.parametrize(
    ("transport", "topic", "variable"), [("tcp", "TCP", "FNG_TCP_PORTS"), ("nixl", "NIXL", "UCX_NET_DEVICES")]
)
def test_the_doctor_gives_a_remedy_for_each_fault(transport, topic, variable):
    words = "doctor", "--ranks", 2, "--transport", transport
    done = run_forked(FLUIDIC, *words, status=1, **{variable: "no-such-thing"})
    assert "faults. Each is listed with its remedy." in only_error(done)
    lines = done.stdout.splitlines()
    faults = {line.split()[1]: remedy for line, remedy in pairwise(lines) if "FAULT" in line}
    assert variable in faults[topic]
    assert f"cannot use {transport}" in faults["Job"]
