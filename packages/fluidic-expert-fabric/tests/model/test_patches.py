"""All that sharding changes on a model is undone in one way."""

import gc
import weakref

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

import fluidic_expert_fabric as fef
from fluidic_expert_fabric._model import patch, patched, restore
from jobs import on_ranks
from one_process import batch_of
from tiny_models import tiny_model


def outline(model):
    """The names of all attributes, and the number of hooks."""
    return {
        name: {key: len(value) if key.endswith("hooks") else None for key, value in vars(part).items()}
        | {"gradient hooks": len(getattr(part, "_post_accumulate_grad_hooks", None) or ())}
        for name, part in [*model.named_modules(), *model.named_parameters()]
    }


def use_and_unshard(rank, folder):
    models = []
    for load in AutoModelForCausalLM.from_pretrained, fef.from_pretrained:
        config = LoraConfig(r=2, target_modules=["q_proj"], target_parameters=["experts.down_proj"])
        models.append(get_peft_model(load(folder, device_map="cpu", use_kernels=False), config))
        models[-1](**batch_of(rank)).loss.backward()
    plain, model = models
    fef.drain(fef.shard(model), 0)
    assert outline(model) != outline(plain)
    assert outline(fef.unshard(model)) == outline(plain)


@pytest.mark.quick
@pytest.mark.parametrize("family", ["mixtral", "llama4_text"])
def test_an_unsharded_model_keeps_no_trace(tmp_path, family):
    tiny_model(family).save_pretrained(tmp_path)
    on_ranks(2, use_and_unshard, tmp_path)


@pytest.mark.quick
def test_an_attribute_gets_its_first_value_back_and_a_patch_needs_a_reason():
    module = torch.nn.Identity()
    module.forward = abs
    for value in min, max:
        patch(module, "forward", value)
        patch(module, "generate", value)
    with pytest.raises(KeyError, match="no reason to patch train"):
        patch(module, "train", min)
    restore(module)
    assert module.forward is abs and vars(module).keys() - vars(torch.nn.Identity()).keys() == {"forward"}


def test_a_block_inside_another_gives_the_outer_patch_back():
    module = torch.nn.Identity()
    with patched(module, "forward", min):
        with patched(module, "forward", max):
            assert module.forward is max
        assert module.forward is min
    assert "forward" not in vars(module)


def train_a_llama4_block(rank):
    block = fef.shard(tiny_model("llama4_text").model.layers[0].feed_forward, step_timeout=60)
    block.shared_expert.up_proj.weight.data += rank
    block(torch.ones(1, 3, 32))
    return block.shared_expert.up_proj.weight.detach()


def test_a_block_whose_forward_we_replace_is_still_one_call():
    assert torch.equal(*on_ranks(2, train_a_llama4_block))


@pytest.mark.parametrize("end", [fef.close, fef.unshard])
def test_a_closed_fabric_keeps_no_weight_alive(tmp_path, end):
    tiny_model().save_pretrained(tmp_path)
    model = fef.from_pretrained(tmp_path, device="cpu")
    fef.seal(model)
    fabric, stack = fef.fabric_of(model), weakref.ref(model.model.layers[0].mlp.experts.down_proj)
    end(model)
    del model
    gc.collect()
    assert stack() is None and fabric.stats().lost_ranks == ()
