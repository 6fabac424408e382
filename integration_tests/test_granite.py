"""A real pretrained model. It is downloaded once (2.7 GB), and the tests need about 10 GB of memory."""

import re

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

import finetune_rank
import granite_rank
from commands import FLUIDIC, GRANITE, SYSTEM, run, torchrun
from fng.testing import run_ranks
from forks import run_forked

pytestmark = pytest.mark.timeout(1200)


@pytest.fixture(scope="module")
def expected():
    model = AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float32, experts_implementation="eager")
    return [granite_rank.answer(model, rank) for rank in range(3)]


@pytest.mark.parametrize(("ranks", "under_torchrun"), [(1, False), (3, False), (2, True)])
def test_fp32_equals_plain_transformers(expected, tmp_path, ranks, under_torchrun):
    if under_torchrun:
        run_forked(*torchrun(ranks), granite_rank.__file__, tmp_path)
    else:
        run_ranks(ranks, granite_rank.main, tmp_path, preload=["fluidic_expert_fabric", "warmed"], timeout=500)
    for rank, plain in enumerate(expected[:ranks]):
        ours = torch.load(tmp_path / f"{rank}.pt")
        assert torch.equal(ours["tokens"], plain["tokens"])
        error = (ours["logits"] - plain["logits"]).abs().max() / plain["logits"].abs().max()
        print(f"rank {rank} of {ranks}: logits differ by {error:.1e} of the largest")
        assert error <= 1e-3


def test_the_command_answers_paris():
    words = "generate", GRANITE, "--system", SYSTEM, "--prompt", "What is the capital of France?"
    done = run(FLUIDIC, *words, "--ranks", 2)
    assert done.stdout.startswith("The capital of France is Paris")
    assert "Loading weights" in done.stderr
    assert "tokens per second" in done.stderr


@torch.no_grad()
def test_the_lora_example_learns_and_plain_peft_loads_its_adapter(tmp_path):
    done = run_forked(*torchrun(2), finetune_rank.__file__, "--output", tmp_path, CUDA_VISIBLE_DEVICES="")
    print(done.stdout)
    losses = list(map(float, re.findall(r"loss ([\d.]+)", done.stdout)))
    assert max(losses[-2:]) < min(losses[:2]) / 4
    assert "Marrowgate" in done.stdout

    base = AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float32, experts_implementation="eager")
    untrained = base(finetune_rank.TOKENS).logits
    model = PeftModel.from_pretrained(base, tmp_path)
    assert all(weight.any() for name, weight in model.named_parameters() if "experts" in name and "lora_B" in name)
    expected = model(finetune_rank.TOKENS).logits
    assert (untrained - expected).abs().max() > 1e-2 * expected.abs().max()
    for rank in range(2):
        error = (torch.load(tmp_path / f"logits-{rank}.pt") - expected).abs().max() / expected.abs().max()
        print(f"rank {rank}: logits differ by {error:.1e} of the largest")
        assert error <= 1e-4
