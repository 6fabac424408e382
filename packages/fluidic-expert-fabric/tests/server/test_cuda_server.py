"""The server's engine on a GPU, or on the emulator. The ranks may share one card."""

import pytest
import torch

import emulator
import fluidic_expert_fabric as fef
from chat_models import chat_model, chat_tokenizer, plain_text
from emulator import DEVICE
from fluidic_expert_fabric.serving import Engine, Limits, Request, Sampling, Text, Worker
from jobs import on_ranks


def answer(rank, family):
    emulator.start()
    model = fef.shard(chat_model(family).to(DEVICE), native=False, step_timeout=100)
    worker, plain, tokenizer = Worker(model), chat_model(family).to(DEVICE), chat_tokenizer()
    stem = torch.randint(256, (40,), generator=torch.Generator().manual_seed(0)).tolist()
    prompts, texts = [stem[:3], stem, [*stem[:35], 1]], [""] * 3
    with fef.service(model):
        if rank == 0:
            engine = Engine(model, tokenizer, Limits(cache=256))
            for number, event in engine.stream(Request([each], Sampling(0), 6) for each in prompts):
                texts[number] += event.text if isinstance(event, Text) else ""
            assert engine.runner.description.startswith("the torch step")
            assert texts == [plain_text(plain, tokenizer, each, 6) for each in prompts]
            assert all(sum(each["rows_per_expert"]) and each["memory_bytes"] for each in worker.ranks())
    fef.close(model)


@pytest.mark.quick
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_a_batch_on_two_ranks_gets_the_texts_of_plain_transformers(family):
    on_ranks(2, answer, family)
