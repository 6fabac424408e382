"""One rank of the comparison with plain transformers: `granite_rank.py FOLDER` saves its results there."""

import sys

import torch
from transformers import AutoTokenizer

import fluidic_expert_fabric as fef
from commands import GRANITE, SYSTEM

PROMPTS = (
    "What is the capital of France?",
    "Explain, for a reader who knows no physics, why the sky is blue during the day and red at sunset.",
    "Write a Python function that reverses a string.",
)


@torch.no_grad()
def answer(model, rank):
    """The prompt's logits and the greedy tokens. Each rank has its own prompt and lengths."""
    turns = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": PROMPTS[rank]}]
    inputs = AutoTokenizer.from_pretrained(GRANITE).apply_chat_template(
        turns, add_generation_prompt=True, return_tensors="pt"
    )
    tokens = model.generate(**inputs, max_new_tokens=6 + 5 * rank, do_sample=False)
    return {"logits": model(**inputs).logits, "tokens": tokens}


def main(_, folder):
    model = fef.from_pretrained(GRANITE, dtype=torch.float32, device="cpu")
    torch.save(answer(model, fef.rank(model)), f"{folder}/{fef.rank(model)}.pt")


if __name__ == "__main__":
    main(None, sys.argv[1])
