"""transformers' own expert parallelism, with our exchange."""

import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig

from fluidic_expert_fabric._hf._registries import _fabrics
from jobs import on_ranks, start_gloo
from one_process import batch_of, gradients_of, mean_loss
from tiny_models import prompt_of, tiny_model


def whole_tensors(tensors):
    return {name: each.full_tensor() if hasattr(each, "full_tensor") else each for name, each in tensors.items()}


def train_split(rank, folder, family, sizes):
    start_gloo()
    config = DistributedConfig(**sizes, ep_implementation="fluidic")
    model = AutoModelForCausalLM.from_pretrained(folder, distributed_config=config).train()
    whole, batch = tiny_model(family).train(), rank // config.tp_size
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1, foreach=False) for each in (model, whole)]
    for step in range(3):
        loss = model(**batch_of(batch, step)).loss
        torch.testing.assert_close(loss, whole(**batch_of(batch, step)).loss)
        loss.backward()
        mean_loss(whole, config.dp_size, step).backward()
        torch.testing.assert_close(whole_tensors(gradients_of(model)), gradients_of(whole), rtol=1e-5, atol=1e-5)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    settings = {"max_new_tokens": 3 + batch, "do_sample": False}
    prompt = prompt_of(batch)
    assert torch.equal(model.eval().generate(prompt, **settings), whole.eval().generate(prompt, **settings))

    ((fabric,),) = (each.values() for each in _fabrics.values())
    assert fabric.stats().bytes_sent > 0


@pytest.mark.quick
@pytest.mark.parametrize(
    ("ranks", "family", "sizes"),
    [
        (2, "mixtral", {"ep_size": 2, "fsdp_size": 2}),
        (2, "gpt_oss", {"ep_size": 2, "fsdp_size": 2}),
        (2, "qwen3_moe", {"ep_size": 2, "tp_size": 2, "tp_plan": {}}),
        (4, "deepseek_v3", {"ep_size": 2, "fsdp_size": 4}),
    ],
)
def test_it_trains_and_generates_as_plain_transformers_does(ranks, family, sizes, tmp_path):
    tiny_model(family).save_pretrained(tmp_path)
    on_ranks(ranks, train_split, tmp_path, family, sizes)
