"""Plans for hosts that differ, with fronts, for LoRA, and the predicted rate."""

import itertools
import json
import random
import statistics
from dataclasses import replace

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from fluidic_cli._arguments import parse
from fluidic_cli._plan import _rate, make_report
from fluidic_cli._plan._text import describe
from fluidic_expert_fabric.tooling import model_sizes
from tiny_models import tiny_model

# Mixtral 8x7B. A token reads all its dense weights but the embedding.
EXPERT = 32 * 3 * 4096 * 14336 * 2
DENSE = 2 * 46_702_792_704 - 8 * EXPERT
READ = DENSE - 32000 * 4096 * 2


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    AutoConfig.for_model("mixtral", dtype="bfloat16").save_pretrained(folder := tmp_path_factory.mktemp("mixtral"))
    return model_sizes(str(folder), "auto")


def plan(sizes, flags, bandwidth="--bandwidth 40GB/s"):
    arguments = parse(["plan", "model", "--tokens", "1", *bandwidth.split(), *flags.split()])
    return json.loads(json.dumps(make_report(arguments, sizes)))


def text_of(report):
    return " ".join(describe(report, False).split())


def banks_of(report):
    return list(map(len, report["experts"]))


@pytest.mark.parametrize(
    "words",
    [
        "name --memory 64GB 32GB --bandwidth 1GB/s",
        "--memory 64GB 32GB name --bandwidth 8Gbit/s",
        "--memory 64GB,32GB --bandwidth 1GB/s 8Gb/s name",
        "--bandwidth 1000MB/s name --memory 64GB, 32GB --hosts 2",
        "--memory 64GB 32GB --bandwidth 1GB/s --json name",
    ],
)
def test_the_model_may_stand_anywhere_among_the_lists(words):
    arguments = parse(["plan", *words.split()])
    assert (arguments.model, arguments.hosts) == ("name", 2)
    assert (arguments.memory, arguments.bandwidth, arguments.reserve) == ([64e9, 32e9], [1e9, 1e9], [None, None])


@pytest.mark.parametrize(
    ("words", "message"),
    [("--memory 64GB 32GB", "required: MODEL"), ("--memory 64GB 32 --bandwidth 1GB/s name", "'32' is not a size")],
)
def test_a_size_is_not_taken_for_the_model(words, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        parse(["plan", *words.split()])
    assert message in capsys.readouterr().err


@pytest.mark.quick
def test_only_fronts_have_dense_weights_and_a_cache(mixtral):
    report = plan(replace(mixtral, cache_bytes=10**9), "--memory 64GB 48GB 24GB --fronts 1 --context 8000")
    memory = report["memory"]
    assert (memory["fits"], memory["missing"], banks_of(report)) == (True, 0, [4, 3, 1])
    assert memory["per_rank"] == [DENSE + 10**9 + 4 * EXPERT, 3 * EXPERT, EXPERT]
    assert [host["reserve"] for host in memory["hosts"]] == [3.84e9, 3.52e9, 2.4e9]
    for rank, weights, host in zip(memory["ranks"], memory["per_rank"], memory["hosts"], strict=True):
        assert weights + 400e6 < weights + rank["process"] == rank["total"] <= rank["limit"]
        assert rank["limit"] == host["memory"] - host["reserve"]


def test_experts_that_are_packed_while_loading_pass_through_memory_unpacked(mixtral):
    packed = replace(mixtral, bank_bytes=mixtral.bank_bytes_as["int4"])
    stored, converted = (plan(packed, f"--memory 1TB {flag}")["memory"] for flag in ("", "--quantize int4"))
    # A tenth of the packed experts' bytes has room for three that are each held twice.
    assert converted["needed"] - stored["needed"] == 6 * (EXPERT - packed.bank_bytes) // 32


def test_shares_follow_the_bandwidth_within_the_caps(mixtral):
    flags = "--memory 1TB --fronts 1 --bandwidth 10GB/s 20GB/s 50GB/s"
    assert banks_of(plan(mixtral, flags)) == [1, 2, 5]
    assert banks_of(plan(mixtral, f"{flags} --expert-memory 0 1TB 40GB")) == [0, 5, 3]
    capped = plan(mixtral, f"{flags} --expert-memory 30GB")
    assert capped["memory"]["missing"] == 2 * (3 * EXPERT - 30 * 10**9)
    assert "It would fit without --expert-memory." in text_of(capped)


def test_the_bytes_missing_are_just_enough(mixtral):
    def on(size):
        return plan(mixtral, f"--memory {size // 1000}KB --reserve 0")["memory"]

    for size in 10**9, 40 * 10**9, 96 * 10**9:
        enough = size + on(size)["missing"]
        assert on(enough + 1000)["fits"] and not on(enough - 1000)["fits"]


def test_the_fewest_hosts_fit_and_one_less_does_not(mixtral):
    rng, found = random.Random(0), set()
    for _ in range(25):
        each, sizes = rng.randint(1, 2), [f"{rng.randint(16, 100)}GB" for _ in range(rng.randint(1, 4))]
        fronts, replicas = rng.choice(["", "--fronts 1", f"--fronts {each}"]), rng.randint(1, each)
        flags = f"--ranks-per-host {each} --replicas {replicas} {fronts} --memory "
        found.add(fewest := plan(mixtral, flags + ",".join(sizes))["memory"]["fewest_hosts"])
        for count in {fewest - 1, fewest} - {0} if fewest else [40]:
            hosts = (sizes + sizes[-1:] * count)[:count]
            fits = plan(mixtral, flags + ",".join(hosts))["memory"]["fits"]
            assert fits == (count == fewest)
    assert len(found) > 3


def test_what_does_not_fit_says_what_would(mixtral):
    report = plan(mixtral, "--memory 40GB")
    assert report["memory"]["would_fit"] == [{"quantize": "int4"}, {"quantize": "mxfp4"}]
    assert report["rate"] is None and "It would fit with --quantize int4, or with --quantize mxfp4." in text_of(report)
    assert "int4 --quantize-dense int8, or with" in text_of(plan(mixtral, "--memory 34GB"))
    assert "No --quantize format would fit." in text_of(plan(mixtral, "--memory 20GB"))
    assert "list the largest hosts first" in text_of(plan(mixtral, "--memory 4GB 200GB --fronts 1"))

    report = plan(mixtral, "--memory 32GB --hosts 5")
    assert (report["memory"]["fits"], report["memory"]["fewest_hosts"]) == (False, 8)
    assert (report["with_one_front"]["fits"], report["with_one_front"]["fewest_hosts"]) == (True, 5)
    assert "With --fronts 1, which is the default of fluidic serve, it fits" in text_of(report)


def test_deepseek_v3_in_int4_fits_on_8_hosts_of_64_gb(tmp_path):
    AutoConfig.for_model("deepseek_v3", dtype="bfloat16").save_pretrained(tmp_path)
    sizes = model_sizes(str(tmp_path), "auto", quantize="int4")
    report = plan(sizes, "--memory 64GB --hosts 8 --fronts 1")
    assert report["memory"]["fits"] and report["memory"]["fewest_hosts"] <= 8 and sum(banks_of(report)) == 256
    assert max(rank["total"] for rank in report["memory"]["ranks"]) < 61e9
    # Its paper says that a token uses 37 billion weights.
    assert report["rate"]["bytes"]["dense"] / 2 + 8 * 58 * 3 * 7168 * 2048 == pytest.approx(37e9, abs=0.5e9)


@pytest.mark.parametrize("family", ["granitemoe", "gpt_oss", "deepseek_v3"])
def test_lora_takes_what_a_real_model_and_its_optimizer_take(tmp_path, family):
    peft = pytest.importorskip("peft")
    tiny_model(family).save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, dtype="bfloat16")
    linear = [name for name, each in model.named_modules() if isinstance(each, torch.nn.Linear) and name != "lm_head"]
    experts = ["experts.gate_up_proj", "experts.down_proj"]
    model = peft.get_peft_model(model, peft.LoraConfig(r=3, target_modules=linear, target_parameters=experts))
    optimizer = torch.optim.AdamW(trained := [weight for weight in model.parameters() if weight.requires_grad])
    sum(weight.sum() for weight in trained).backward()
    optimizer.step()
    moments = [state[key] for state in optimizer.state.values() for key in ("exp_avg", "exp_avg_sq")]
    real = sum(each.nbytes for each in (*model.parameters(), *(weight.grad for weight in trained), *moments))
    report = plan(model_sizes(str(tmp_path), "bfloat16"), "--memory 1GB --lora 3")
    assert (report["memory"]["per_rank"], report["rate"]) == ([real], None)
    assert "adapters of rank 3 with their gradients" in text_of(report)


def test_one_rank_reads_a_token_s_weights_in_turn(mixtral):
    report = plan(mixtral, "--memory 200GB")
    assert report["rate"]["tokens_per_second"] == pytest.approx(40e9 / (READ + 2 * EXPERT))
    assert "The dense weights are 12% of the 25.5 GB that it reads, and 12% of its time." in text_of(report)
    assert "so the limit is 14 tokens a second" in text_of(report) and "This machine" not in text_of(report)


def test_each_layer_waits_for_the_slowest_rank_that_it_asks(mixtral):
    report = plan(
        mixtral, "--memory 200GB --fronts 1 --bandwidth 400GB/s 200GB/s 200GB/s --latency 3ms --network 80Mbps"
    )
    assert banks_of(report) == [4, 2, 2]
    layers = []
    for pair in itertools.combinations([0, 0, 0, 0, 1, 1, 2, 2], 2):
        trip = 3e-3 + (len(set(pair) - {0}) + 1) * 4096 * 2 / 10e6
        ends = [pair.count(rank) * EXPERT / 32 / (200e9 if rank else 400e9) + trip * (rank > 0) for rank in pair]
        layers.append(max(ends))
    expected = READ / 400e9 + 32 * statistics.mean(layers)
    # The plan draws its routes at random.
    assert 1 / report["rate"]["tokens_per_second"] == pytest.approx(expected, rel=0.02)
    assert "The first host alone would be faster, at 16 tokens a second." in text_of(report)
    assert "would be faster" not in text_of(plan(mixtral, "--memory 200GB --hosts 2"))


def test_without_a_bandwidth_this_machine_stands_for_all(mixtral, monkeypatch):
    threads = [8]
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads[-1])
    monkeypatch.setattr(torch, "set_num_threads", threads.append)
    # Four cores are enough for all of the memory's bandwidth.
    speeds = {(None, 4): 30e9, ("int4", 4): 10e9, ("int4", 8): 10e9}
    monkeypatch.setattr(_rate, "expert_speed", lambda hidden, width, dtype, format, _: speeds[format, threads[-1]])
    sizes = replace(mixtral, main_formats=("int4", None))
    report = plan(sizes, "--memory 200GB --ranks-per-host 2", bandwidth="")
    seconds = report["rate"]["seconds"]
    assert (seconds["dense"], seconds["experts"]) == pytest.approx((READ / 30e9, 2 * EXPERT / 10e9))
    assert threads[-1] == 8
    text = text_of(plan(sizes, "--memory 200GB --hosts 2 --ranks-per-host 2", bandwidth=""))
    assert "reads these experts at 10.0 GB/s, and all hosts were taken to be like it" in text


def test_a_tiny_model_is_measured_in_its_own_formats(tmp_path):
    tiny_model("mixtral", hidden_size=64, tie_word_embeddings=True).config.save_pretrained(tmp_path)
    sizes = model_sizes(str(tmp_path), "float32", quantize="int4", quantize_dense="int8")
    assert (sizes.main_formats, sizes.dense_bytes_read) == (("int4", "int8"), sizes.dense_bytes)
    rate = plan(sizes, "--memory 1GB", bandwidth="")["rate"]
    assert rate["measured"] and 0 < rate["tokens_per_second"] < rate["dense_limit"]
