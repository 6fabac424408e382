"""A real pretrained model with packed experts."""

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

import granite_packed_rank as ranks
from commands import GRANITE
from fng.testing import run_ranks
from pim_moe_core.torch import quantize

pytestmark = pytest.mark.timeout(1200)
OPTIONS = {"preload": ["fluidic_expert_fabric", "warmed"], "timeout": 500}


@pytest.mark.parametrize("replicas", [1, 2])
def test_a_kill_changes_no_token(replicas):
    first, _, last = run_ranks(3, ranks.generate_through_a_kill, replicas, doomed=[1], **OPTIONS)
    for before, after, lost in first, last:
        assert after == before and lost == (1,)


@torch.no_grad()
def test_lora_learns_and_plain_peft_loads_its_adapter(tmp_path):
    losses, _ = run_ranks(2, ranks.train_an_adapter, tmp_path, **OPTIONS)
    print(losses)
    assert losses[-1] < losses[0] / 2
    base = AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float32, experts_implementation="eager")
    for name, weight in base.named_parameters():
        if ".experts." in name:
            weight.copy_(quantize(weight, "int4").dequantize())
    expected = PeftModel.from_pretrained(base, tmp_path)(ranks.tokens_of(ranks.LESSON)).logits
    for rank in range(2):
        assert (torch.load(tmp_path / f"logits-{rank}.pt") - expected).abs().max() <= 1e-4 * expected.abs().max()
