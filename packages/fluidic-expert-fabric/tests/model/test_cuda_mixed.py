"""Dense weights on a GPU with the experts in host memory, and GPU and CPU ranks in one job."""

import pytest
import torch
import torch._lazy.ts_backend

import emulator
import fluidic_expert_fabric as fef
from emulator import DEVICE
from fluidic_expert_fabric._hf import _loading
from fng.torch import Exchange, GpuExchange, gpu
from jobs import on_ranks
from one_process import batch_of
from services import Service, save_model, until
from tiny_models import assert_near, assert_same_model, prompt_of, tiny_model


def gpu_beside_cpu(rank, folder):
    if rank == 0:
        emulator.start()
    device = DEVICE if rank == 0 else "cpu"
    model = fef.from_pretrained(folder, device=device, step_timeout=100)
    assert type(fef.fabric_of(model).exchange) is Exchange
    assert gpu.is_gpu(model.model.layers[0].mlp.experts.down_proj.device) == (rank == 0)
    assert_same_model(model, tiny_model().to(device), rank)
    fef.close(model)


@pytest.mark.quick
def test_a_gpu_rank_and_a_cpu_rank_in_one_job(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    on_ranks(2, gpu_beside_cpu, tmp_path)


def experts_on_the_host(rank, folder):
    """The emulator has only CPU tensors. So with no GPU, torch's lazy device stands in, which mixes with no other."""
    device = DEVICE
    if not emulator.REAL:
        torch._lazy.ts_backend.init()
        device = torch.device("lazy", 0)
        _loading.device_of = lambda *_: device
        torch.is_autocast_enabled = lambda *_: False
        torch.Tensor.is_cuda = property(lambda tensor: tensor.device.type == "lazy")
        gpu.is_gpu, gpu.is_capturing = (lambda each: each.type == "lazy"), lambda _: False
    model = fef.from_pretrained(folder, device=device, expert_device="cpu", dense=rank == 0, step_timeout=100)
    for name, weight in model.named_parameters():
        assert weight.device.type == ("cpu" if ".experts." in name else "meta" if rank else device.type)
    plain = tiny_model(num_hidden_layers=2)
    if rank == 0:
        with torch.no_grad():
            logits = model(prompt_of(1).to(device)).logits
        assert logits.device == device and fef.stats(model).staged_bytes > 0
        assert_near(logits.cpu(), plain(prompt_of(1)).logits.detach())
    if fef.world_size(model) == 1:
        model(**{name: each.to(device) for name, each in batch_of(0, 0).items()}).loss.backward()
        plain(**batch_of(0, 0)).loss.backward()
        for (name, weight), expected in zip(model.named_parameters(), plain.parameters(), strict=True):
            assert_near(weight.grad.cpu(), expected.grad, name)
    fef.close(model)


@pytest.mark.parametrize("ranks", [1, 2])
def test_dense_weights_on_a_gpu_and_experts_in_host_memory(ranks, tmp_path):
    tiny_model(num_hidden_layers=2).save_pretrained(tmp_path)
    on_ranks(ranks, experts_on_the_host, tmp_path)


def test_gpu_ranks_come_back_with_their_rows_on_the_gpus(tmp_path):
    with Service(save_model(tmp_path), 3, device=DEVICE, before=emulator.start) as service:
        for victims in [1], [1, 2]:
            for rank in victims:
                service.kill(rank)
            until(lambda: sum(len(each["held"] + each["spares"]) for each in service.statuses().values()) == 8)
            assert service.settle()[0]["exchange"] is GpuExchange
            for rank in victims:
                service.start(rank)
            assert all(each["exchange"] is GpuExchange and not each["waits"] for each in service.settle().values())
        service.end()
