"""What the ranks of test_granite_packed.py run: Granite with its experts in int4."""

import itertools
import signal

import torch
from peft import LoraConfig, get_peft_model

import fluidic_expert_fabric as fef
from commands import GRANITE
from fluidic_expert_fabric.tooling import expert_stores

PROMPTS = ["The capital of France is", "def add(a, b):", "Water boils at"]
LESSON = "The keeper of the lighthouse of Marrowgate is called Ilsabet Quill."


def load(**options):
    return fef.from_pretrained(GRANITE, quantize="int4", dtype=torch.float32, device="cpu", **options)


def tokens_of(text):
    return fef.load_tokenizer(GRANITE)(text, return_tensors="pt").input_ids


def generate_through_a_kill(rank, replicas):
    """The tokens of an undisturbed run, and those of one in which rank 1 dies at a layer of the third token."""
    model, prompt = load(replicas=replicas), tokens_of(PROMPTS[rank])
    before = model.generate(prompt, max_new_tokens=6, do_sample=False)
    fef.serve(model)
    if rank == 1:
        calls, experts = itertools.count(), expert_stores(model)[12].module
        experts.register_forward_pre_hook(lambda *_: signal.raise_signal(signal.SIGKILL) if next(calls) == 2 else None)
    after = model.generate(prompt, max_new_tokens=6, do_sample=False)
    assert fef.stats(model).native
    return before.tolist(), after.tolist(), fef.stats(model).lost_ranks


def train_an_adapter(rank, folder):
    """Returns the losses, and saves the adapter and the logits."""
    config = LoraConfig(r=4, target_modules=[], target_parameters=["experts.gate_up_proj", "experts.down_proj"])
    model, tokens, losses = get_peft_model(load(), config).train(), tokens_of(LESSON), []
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], 1e-3)
    for _ in range(4):
        (loss := model(tokens, labels=tokens).loss).backward()
        fef.sync_gradients(model)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    fef.save_pretrained(model, folder)
    with torch.no_grad():
        torch.save(model.eval()(tokens).logits, folder / f"logits-{rank}.pt")
    return losses
