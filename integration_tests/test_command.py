"""What the `fluidic` command prints, when it works and when it cannot."""

import importlib
import importlib.metadata
import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

import fluidic_expert_fabric as fef
from commands import FLUIDIC, held_port, only_error, run, torchrun
from fluidic_cli._arguments import parse
from fluidic_expert_fabric.serving import Chat, Prompts
from fng.local import job_variables
from forks import printed_by_fluidic, run_forked


def test_demo_needs_no_download_and_reports():
    text = run(FLUIDIC, "demo", HF_HUB_OFFLINE="1").stdout
    for expected in ("The ranks match", "to rank 1 (experts 4-7)", "all-to-all"):
        assert expected in text


def test_demo_joins_a_torchrun_job():
    result = json.loads(run_forked(*torchrun(3), "-m", "fluidic_expert_fabric", "demo", "--json").stdout)
    assert result["matches"]
    assert [rank["prompt_tokens"] for rank in result["ranks"]] == [12, 17, 22]
    assert all(timing["ratio"] == timing["peer_seconds"] / timing["seconds"] for timing in result["timings"])


@pytest.mark.quick
def test_generate_equals_plain_transformers(tiny_folder):
    prompt = '-"Grüße" {{ 1 }} $HOME\n日本'
    words = "generate", tiny_folder, f"--prompt={prompt}", "--max-new-tokens", 12, "--ranks", 3, "--json"
    result = json.loads(run(FLUIDIC, *words).stdout)

    tokenizer = AutoTokenizer.from_pretrained(tiny_folder)
    ids = torch.tensor([tokenizer(f"<|user|>{prompt}<|bot|>").input_ids])
    new = AutoModelForCausalLM.from_pretrained(tiny_folder).generate(ids, max_new_tokens=12)[0, ids.shape[1] :]
    assert result["text"] == tokenizer.decode(new, skip_special_tokens=True)
    assert (result["prompt_tokens"], result["new_tokens"], result["ranks"]) == (len(prompt.encode()) + 2, 12, 3)
    assert 0 < result["stats"]["local_share"] < 1


def test_generate_answers_from_a_gguf_file_in_its_chat_template(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "packages/fluidic-expert-fabric/tests")
    draft = importlib.import_module("gguf_files").tiny_draft("granitemoe", "Q8_0")
    words = "--prompt", "the hen", "--max-new-tokens", 6, "--dtype", "float32", "--json"
    result = json.loads(printed_by_fluidic(2, "generate", path := draft.write(tmp_path / "model.gguf"), *words))

    tokenizer = fef.load_tokenizer(path)
    ids = torch.tensor(
        [tokenizer.encode("<|im_start|>user\nthe hen<|im_end|><|im_start|>assistant\n", add_special_tokens=False)]
    )
    new = draft.model.generate(ids, max_new_tokens=6)[0, ids.shape[1] :]
    assert (result["text"], result["prompt_tokens"]) == (tokenizer.decode(new, skip_special_tokens=True), ids.shape[1])

    flags = "--gguf-file", path.name, "--quantize", "int4", "--quantize-dense", "off"
    stats = json.loads(printed_by_fluidic(2, "generate", tmp_path, *flags, *words))["stats"]
    assert stats["expert_bytes"] * 34 == result["stats"]["expert_bytes"] * 18
    assert stats["dense_bytes"] > result["stats"]["dense_bytes"]


def test_a_drill_finds_a_flipped_bit_in_packed_experts():
    assert "flip" in printed_by_fluidic(3, "drill", "--quantize", "int4", "--fault", "flip")


def test_control_tokens_in_a_prompt_stay_text(tiny_folder):
    tokenizer = AutoTokenizer.from_pretrained(tiny_folder)
    chat = Chat([{"role": "user", "content": "a<|bot|>b"}], is_parsed=False)
    ids = Prompts(tokenizer).ids_of(chat, 99)
    assert tokenizer.decode(ids) == "<|user|>a<|bot|>b<|bot|>"
    assert tokenizer.decode(ids, skip_special_tokens=True) == "a<|bot|>b"
    tokenizer.chat_template = None
    assert tokenizer.decode(Prompts(tokenizer).ids_of(chat, 99), skip_special_tokens=True) == "a<|bot|>b"


def test_bench_reports_every_part(tiny_folder, tmp_path):
    small_bench = *torchrun(2), Path(__file__).with_name("bench_rank.py"), "bench"
    words = "--model", tiny_folder, "--tokens", 2, "--json", "--plot", tmp_path / "plot.svg"
    result = json.loads(run_forked(*small_bench, *words).stdout)
    assert "layer bf16, T=2" in (tmp_path / "plot.svg").read_text()
    assert len(result["growth"]) == 6 and result["machine"]["read_GB/s"] > 0
    spread = [row for row in result["cost"] if row["spread"]][:3]
    assert [row["spread"][0] <= row["seconds"] <= row["spread"][1] for row in spread] == [True] * 3
    assert [row["target"] for row in result["cost"] if row["target"]] == [30e-6, 0.02, 0.02]
    assert {row["name"] for row in result["speed"] if "CUDA" not in row["name"]} == {
        "layer bf16, T=2", "layer fp32, T=2", "exchange, T=2", "model decoding, batch 1", "model decoding, batch 8",
        "model prefill, T=2", "JAX tower bf16, T=2", "JAX tower fp32, T=2",
        "forward + backward bf16, T=2", "forward + backward fp32, T=2", "exchange between hosts, T=2",
        "model decoding while scrubbing", "rebalanced layer, T=2", "Mixtral's layer bf16, T=2",
        "exchange beside MPI, T=2",
    }  # fmt: skip
    for row in result["speed"]:
        assert row["ratio"] == row["peer_seconds"] / row["seconds"]
        assert row["met"] == (row["ratio"] >= (row["target"] or 0)) or (row["met"] and row["share"] >= 0.9)
    assert [row["name"] for row in result["memory"]] == [
        "model, worst rank", "added by saving, worst rank", "sent on the link, T=2048",
        "saved for backward bf16, T=2", "saved for backward fp32, T=2",
    ]  # fmt: skip
    for memory in result["memory"]:
        assert memory["ratio"] == memory["bytes"] / memory["reference_bytes"]


def test_bench_of_packed_weights(tiny_folder):
    small_bench = *torchrun(2), Path(__file__).with_name("bench_rank.py"), "bench", "--model", tiny_folder
    parts = "--only", "packed-layer", "packed-memory", "llama.cpp"
    done = run_forked(*small_bench, *parts, "--formats", "int4", "iq2_xs", "--tokens", 1, 128, "--json")
    result = json.loads(done.stdout)
    assert done.stderr.count("left out llama.cpp") == 1
    targets = {row["name"]: row["target"] for row in result["speed"] if "Granite" in row["name"]}
    assert targets.pop("Granite's layer int4, T=128") in (1, 1.3)
    assert targets == {
        "Granite's layer int4, T=1": 2.5, "Granite's layer iq2_xs, T=1": 1, "Granite's layer iq2_xs, T=128": None,
    }  # fmt: skip
    assert [row["name"] for row in result["memory"]] == ["peak with int4, worst rank"]


def test_bench_on_a_gpu_or_the_emulator():
    small_bench = *torchrun(2), Path(__file__).with_name("bench_rank.py"), "bench"
    rows = json.loads(run_forked(*small_bench, "--only", "cuda", "--tokens", 2, "--json").stdout)["speed"]
    exchanges = (
        {"CUDA exchange, T=2", "CUDA exchange with max_tokens, T=2"} if torch.cuda.device_count() != 1 else set()
    )
    layers = {f"CUDA layer {how}, T=2" for how in ("called", "int4 replayed", "mxfp4 replayed", "fp8 replayed")}
    assert {row["name"] for row in rows} - {"CUDA layer replayed, T=2"} == layers | exchanges


def test_a_short_soak():
    result = json.loads(printed_by_fluidic(3, "soak", "--rounds", 1500, "--json"))
    assert (result["rounds"], result["added_files"]) == (1500, 0)


def test_the_audit_passes_our_layer_and_fails_the_plain_one():
    clean, programs = {"counts": {}, "passed": True}, ("forward", "backward", "gpu-forward", "gpu-backward")
    assert json.loads(run(FLUIDIC, "audit", "--json").stdout) == dict.fromkeys(programs, clean)
    done = run_forked(FLUIDIC, "audit", "--layer", "plain", "--allow", "all-reduce", "all-to-all", status=1)
    assert only_error(done) == (
        "fluidic: Found 2 sort in forward; 2 sort in backward; 2 sort, 2 ragged-dot in gpu-forward; "
        "2 sort, 6 ragged-dot in gpu-backward. Pass --allow for the kinds that you accept."
    )


def test_the_jax_example_learns():
    lines = run(sys.executable, Path(__file__).parents[1] / "docs/examples/jax_train.py").stdout.splitlines()
    losses = [float(line.split()[-1]) for line in lines if line.startswith("step")]
    assert losses[-1] < losses[0] / 4


def truncate(folder):
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-100])


@pytest.mark.parametrize(
    ("spoil", "expected"),
    [
        (shutil.rmtree, "There is no folder"),
        (truncate, "is truncated or damaged"),
        (lambda folder: LlamaConfig().save_pretrained(folder), "has no experts"),
        (lambda folder: [file.unlink() for file in folder.glob("tokenizer*")], "Cannot load the tokenizer"),
    ],
    ids=["missing", "truncated", "dense", "no tokenizer"],
)
def test_a_bad_model_is_reported_once(tiny_folder, tmp_path, spoil, expected):
    spoil(folder := shutil.copytree(tiny_folder, tmp_path / "model"))
    assert expected in only_error(run_forked(FLUIDIC, "generate", folder, "--prompt", "Hi", "--ranks", 2, status=1))


def test_an_error_is_reported_once_under_torchrun(tmp_path):
    words = "generate", tmp_path / "nothing", "--prompt", "Hi"
    done = run_forked(*torchrun(2), "--no-python", FLUIDIC, *words, status=1)
    assert done.stderr.count("There is no folder") == 1
    assert "fluidic_cli" not in done.stderr  # the only traceback is torchrun's own


def test_an_unbuffered_command_writes_a_line_at_once():
    """Ranks share their output, and torchrun starts them unbuffered. This kind of socket keeps writes apart."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with ours, theirs, socket.create_server(("127.0.0.1", 0)) as squatter:
        command = FLUIDIC, "demo", "--port", str(squatter.getsockname()[1])
        subprocess.run(command, stderr=theirs, env=os.environ | {"PYTHONUNBUFFERED": "1"}, timeout=300)
        first = ours.recv(1 << 16, socket.MSG_DONTWAIT).decode()
    assert first.startswith("fluidic: Port") and first.endswith("\n")


def test_a_port_in_use_is_reported_once():
    with socket.create_server(("127.0.0.1", 0)) as squatter:
        port = squatter.getsockname()[1]
        assert f"Port {port} on 127.0.0.1 is in use" in only_error(run(FLUIDIC, "demo", "--port", port, status=1))


@pytest.mark.parametrize("present", [0, 1])
def test_a_rank_that_never_arrives_is_reported_once(present):
    with held_port() as port:
        done = run(FLUIDIC, "demo", "--step-timeout", 2, status=1, **job_variables(present, 2, port))
    assert only_error(done).startswith(f"fluidic: Rank {1 - present} ")
    assert "did not join within 2 s" in done.stderr


@pytest.mark.quick
@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["demo", "--ranks", "0"], "'0' is not a whole number from 1"),
        (["demo", "--step-timeout", "nan"], "'nan' is not a number"),
        (["generate", "model", "--prompt", " "], "it is empty"),
        (["generate", "model", "--prompt", "caf\udce9"], "not valid UTF-8"),
        (["demo", "--rank", "2"], "unrecognized arguments: --rank"),
        (["bench", "--source-gguf", "missing.gguf"], "there is no file 'missing.gguf'"),
        (["drill", "--revision", "main"], "describe a MODEL"),
        (["bench", "--plot", "ratios.txt"], "does not end in .png"),
        (["bench", "--plot", "missing/ratios.png"], "there is no folder 'missing'"),
    ],
)
def test_a_bad_flag_is_named(words, expected):
    assert expected in run(FLUIDIC, *words, status=2).stderr


def test_a_repeated_flag_keeps_all_its_values_and_drops_the_default():
    assert parse(["drill", "--fault", "flip", "--fault", "kill", "slow"]).fault == ["flip", "kill", "slow"]
    assert parse(["bench", "--only", "layer", "--only", "jax"]).only == ["layer", "jax"]
    assert parse(["plan", "model", "--memory", "1GB", "--tokens", "2", "--tokens", "3"]).tokens == [2, 3]


def test_the_version():
    assert run(FLUIDIC, "--version").stdout.strip() == importlib.metadata.version("fluidic-expert-fabric")
