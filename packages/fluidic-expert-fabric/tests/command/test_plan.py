import json
import sys
from types import SimpleNamespace

import pytest
from transformers import AutoConfig

from fluidic_cli import _plan
from fluidic_cli._arguments import parse
from fluidic_expert_fabric import FabricError
from fluidic_expert_fabric.tooling import model_sizes
from pim_hbm_bypass import Health
from tiny_models import tiny_model

# Mixtral 8x7B, which is transformers' default, has 46,702,792,704 weights.
EXPERT = 32 * 3 * 4096 * 14336 * 2
DENSE = 2 * 46_702_792_704 - 8 * EXPERT


@pytest.fixture
def plan(tmp_path, capsys):
    """Runs the command on a folder that holds only a config."""

    def run(flags, config=None):
        (config or AutoConfig.for_model("mixtral", dtype="bfloat16")).save_pretrained(tmp_path)
        usual = ["--tokens", "1", "8", "--bandwidth", "40GB/s"]
        _plan.run(parse(["plan", str(tmp_path), *usual, *flags.split()]), SimpleNamespace(rank=0))
        text = capsys.readouterr().out
        return json.loads(text) if "--json" in flags else text

    return run


@pytest.mark.quick
def test_replicas_on_three_hosts(plan):
    report = plan("--hosts 3 --replicas 2 --memory 80GB --json")
    assert report["experts"] == [[0, 1, 2, 3, 4, 5], [0, 1, 2, 6, 7], [3, 4, 5, 6, 7]]
    assert report["memory"]["per_rank"] == [DENSE + banks * EXPERT for banks in (6, 5, 5)]
    assert (report["memory"]["fits"], report["memory"]["fewest_hosts"]) == (True, 3)
    left = {"after_any_ranks": 1, "after_any_hosts": 1, "not_after_ranks": [0, 1], "experts_lost_then": [0, 1, 2]}
    assert report["a_copy_is_left"] == left
    # One token reads its two experts from its own rank, or from another, at just under 3 TB/s.
    one = report["simulated"]["layer"][0]
    assert one["pim_seconds"] < one["seconds"] and 2 <= one["seconds"] * 2.99e12 / (EXPERT / 32) < 6.1

    text = plan("--hosts 2 --replicas 2 --memory 80GB")
    assert "It does not fit: 41.8 GB of 193.4 GB are missing. The fewest such hosts that hold it: 3." in text
    assert "Training needs a copy of each" in text and "Simulated, not measured" in text


def test_training_and_ranks_that_share_a_host(plan):
    report = plan("--ranks-per-host 4 --replicas 2 --memory 1TiB --train --dtype float32 --json")
    assert report["memory"]["per_rank"] == [8 * (DENSE + 4 * EXPERT)] * 4
    assert (report["memory"]["limit_per_rank"], report["memory"]["fits"]) == (2**38, False)
    assert report["a_copy_is_left"]["after_any_hosts"] == 0
    assert "No number of hosts is enough" in plan("--hosts 20 --memory 10GB")


@pytest.mark.quick
@pytest.mark.parametrize("family", ["deepseek_v3", "gpt_oss", "llama4_text"])
def test_sizes_equal_those_of_the_real_model(plan, family):
    model = tiny_model(family, tie_word_embeddings=True)
    memory = plan("--memory 1GB --json", model.config)["memory"]
    assert memory["per_rank"] == [sum(weight.nbytes for weight in model.parameters())]
    routed = [weight for name, weight in model.named_parameters() if ".experts." in name]
    assert memory["per_expert"] == sum(weight[0].nbytes for weight in routed)


@pytest.mark.parametrize("file", ["config.json", "large.json"])
def test_a_config_s_file_gives_the_plan_of_its_folder(plan, tmp_path, monkeypatch, file):
    plan("--memory 80GB")
    expected = model_sizes(str(tmp_path), "auto")
    (tmp_path / "config.json").rename(tmp_path / file)
    monkeypatch.chdir(tmp_path)
    assert model_sizes(str(tmp_path / file), "auto") == model_sizes(file, "auto") == expected
    (tmp_path / file).write_text("{")
    with pytest.raises(FabricError, match=f"{file} is not a valid JSON"):
        model_sizes(file, "auto")
    with pytest.raises(FabricError, match=r"There is no file other\.json"):
        model_sizes("other.json", "auto")


@pytest.mark.parametrize(
    ("changes", "hosts", "message"),
    [
        ({"num_local_experts": 100_000}, 1, "config of .* has 100000 experts.* more than 65536 cannot be loaded"),
        ({"hidden_size": 2**25}, 1, "config of .* has 33554432 hidden values.* more than 16777216"),
        ({"num_local_experts": 65_536}, 33, "--hosts .* 33 ranks.* at most 32 ranks"),
    ],
)
def test_sizes_past_a_limit_are_refused(plan, changes, hosts, message):
    with pytest.raises(ValueError, match=message):
        plan(f"--memory 1GB --hosts {hosts}", AutoConfig.for_model("mixtral", **changes))


def test_a_thousand_replicas_are_planned_without_a_look_at_each_for_each_rank(plan, monkeypatch):
    looks, state = iter(range(1024 * 8)), Health.state

    def counted(*arguments):
        assert next(looks, None) is not None, "There were more looks at a copy's health than there are copies."
        return state(*arguments)

    monkeypatch.setattr(Health, "state", counted)
    report = plan("--hosts 1024 --replicas 1024 --stacks 1 --memory 110GB --json")
    assert report["experts"] == [list(range(8))] * 1024
    assert (report["memory"]["fits"], report["a_copy_is_left"]["after_any_hosts"]) == (True, 1023)
    # Each rank serves itself, so its one token reads two experts, at 745.7 GB/s.
    assert report["simulated"]["layer"][0]["seconds"] == pytest.approx(2 * EXPERT / 32 / 745.7e9, rel=1e-3)


def test_every_token_of_a_large_batch_is_routed(plan):
    # So many tokens are limited by arithmetic: two operations for each weight of two experts.
    seconds = plan("--memory 80GB --tokens 20000 --json")["simulated"]["layer"][-1]["seconds"]
    assert seconds == pytest.approx(20000 * 2 * EXPERT / 32 / 400e12)


def test_a_layer_too_large_for_the_simulated_memory_still_gets_a_plan(plan):
    config = AutoConfig.for_model("mixtral", dtype="bfloat16", num_local_experts=49)  # 16.08 GiB a layer
    text = plan("--memory 80GB --stacks 1", config)
    assert "It does not fit" in text and "do not fit into 1 x HBM3. Raise --stacks" in text
    assert "Simulated, not measured" in plan("--memory 80GB --stacks 2", config)


def test_the_plot_says_what_is_simulated(plan, tmp_path):
    pytest.importorskip("matplotlib")
    plan(f"--hosts 3 --memory 80GB --plot {tmp_path}/plan.svg")
    assert "One layer, simulated" in (tmp_path / "plan.svg").read_text()
    (tmp_path / "taken.png").mkdir()
    with pytest.raises(OSError, match="Cannot write the plot"):
        plan(f"--memory 80GB --plot {tmp_path}/taken.png")


def test_what_cannot_be_planned_says_why(plan, monkeypatch, tmp_path):
    with pytest.raises(FabricError, match=r"holds no config\.json"):
        model_sizes(str(tmp_path), "auto")
    with pytest.raises(ValueError, match="dense model"):
        plan("--memory 1GB", tiny_model("llama").config)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ModuleNotFoundError, match=r"--plot needs matplotlib.*pip install matplotlib"):
        plan("--memory 1GB --plot plan.png")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--memory 80", "with a unit"),
        ("--memory 0GB", "above 0"),
        ("--memory 1GB --hosts 2 --replicas 3", "3 replicas needs a rank, and these hosts have 2"),
        ("--memory 1GB --hosts 1024 --ranks-per-host 2", "at most 1024"),
        ("--memory 1GB --hosts 1024 --stacks 17", "at most 16384 stacks. For 1024 ranks, pass --stacks 16"),
        ("--memory 1GB --plot plan.txt", "does not end in"),
        ("--memory 1GB --train --quantize int4", "packed weights cannot be trained"),
        ("--memory 1GB --quantize q4_k", "invalid choice"),
        ("--memory 1GB 2", "argument --memory: '2' is not a size"),
        ("--memory ,", "',' is not a size"),
        ("--memory 1GB 2GB --hosts 3", "--memory has 2 values, but --hosts gives 3"),
        ("--memory 1GB,2GB,3GB --bandwidth 1GB/s 2GB/s", "--bandwidth has 2 values, but --memory gives 3"),
        (f"--memory {'1GB,' * 1025}", "at most 1024"),
        ("--memory 1GB --bandwidth 40GB", "not a speed above 0 with a unit"),
        ("--memory 1GB --network 0Gbit/s", "not a speed above 0"),
        ("--memory 1GB --latency 0.2", "not a time with a unit"),
        ("--memory 1GB --expert-memory 5", "--expert-memory: '5' is not a size"),
        ("--memory 8GB 1GB --reserve 2GB", "--reserve takes all of a host's --memory"),
        ("--memory 1GB --fronts 2", "2 fronts needs a rank, and these hosts have 1"),
        ("--memory 1GB --fronts 1 --lora 8", "Leave out --fronts"),
        ("--memory 1GB --train --lora 8", "Pass one of them"),
    ],
    ids=lambda text: text[:60],
)
def test_bad_flags_are_refused_before_anything_loads(flags, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        parse(["plan", "model", *flags.split()])
    assert message in capsys.readouterr().err
