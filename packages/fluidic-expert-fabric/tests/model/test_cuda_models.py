"""Models and fabrics on a GPU, or on the emulator. The ranks may share one card."""

import os

import pytest
import torch

import emulator
import fluidic_expert_fabric as fef
import fng
import trials
from emulator import DEVICE, card
from faults import die, kill_inside_a_layer
from fng.torch import Exchange, GpuExchange, StaticGpuExchange
from jobs import FAMILIES, Experts, loss_of, on_ranks, open_fabric, tokens_for
from one_process import gradients_of, loss_on
from packed_files import expanded_copy, formats_in, gpt_oss
from pim_hbm_bypass import Placement
from pim_moe_core.torch import moe, reference
from tiny_models import assert_same_model, prompt_of, tiny_model


def load(folder, **options):
    emulator.start()
    return fef.from_pretrained(folder, device=DEVICE, step_timeout=100, **options)


def load_and_compare(rank, folder, family, experts, options):
    model = load(folder, **options)
    assert type(fef.fabric_of(model).exchange) is GpuExchange
    assert_same_model(model, tiny_model(family, **experts).to(DEVICE), rank)
    staged = fef.fabric_of(model).exchange._rows_on_device.staged_bytes
    assert (staged > 0) == bool(options) and fef.stats(model).staged_bytes >= staged
    fef.close(model)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("family", "ranks", "experts", "options"),
    [
        *((family, 2, {}, {}) for family in FAMILIES),
        ("mixtral", 1, {}, {}),
        ("mixtral", 3, {"num_local_experts": 2}, {}),
        ("mixtral", 3, {}, {"transport": "tcp", "heap_bytes": 16384}),
    ],
    ids=str,
)
def test_tokens_and_logits_equal_plain_transformers(family, ranks, experts, options, tmp_path):
    tiny_model(family, **experts).save_pretrained(tmp_path)
    on_ranks(ranks, load_and_compare, tmp_path, family, experts, options)


def run_packed(rank, folder):
    model = load(folder / "packed", quantize_dense="int8")
    assert all(weight.device.type == torch.device(DEVICE).type for weight in model.parameters())
    assert set(formats_in(model).values()) == {"mxfp4", "int8"}
    plain = expanded_copy(fef.unshard(load(folder / "packed", quantize_dense="int8")))
    assert_same_model(model, plain, rank)
    if rank == 1:
        kill_inside_a_layer(model, call=1)
    prompt = prompt_of(rank).to(DEVICE)
    assert torch.equal(*(each.generate(prompt, max_new_tokens=4, do_sample=False) for each in (model, plain)))


def test_packed_weights_stay_packed_also_in_reserves(tmp_path):
    gpt_oss(tmp_path)
    on_ranks(2, run_packed, tmp_path, doomed=[1])


def train(rank, options):
    """A step, then the loss of a rank, and another step."""
    emulator.start()
    model = fef.shard(trials.new_model().to(DEVICE).train(), replicas=2, step_timeout=100, **options)
    whole = trials.new_model().to(DEVICE).train()

    for ranks in (0, 1, 2), (1, 2):
        model.zero_grad()
        loss_on(model, rank).backward()
        fef.sync_gradients(model)
        whole.zero_grad()
        (sum(loss_on(whole, each) for each in ranks) / len(ranks)).backward()
        held = fef.fabric_of(model).local_experts
        expected = {name: each[held] if ".experts." in name else each for name, each in gradients_of(whole).items()}
        torch.testing.assert_close(gradients_of(model), expected, rtol=1e-4, atol=1e-5)
        if rank == 0:  # for a static exchange, after the hosts have met and before the GPUs do
            emulator.fail("cuLaunchKernel", die)
        if 0 in ranks:
            with pytest.raises(fef.RankLost, match="Make the call again"):
                loss_on(model, rank)


@pytest.mark.parametrize("options", [{}, {"max_tokens": 64}], ids=str)
def test_training_equals_one_process_before_and_after_a_loss(options):
    on_ranks(3, train, options, doomed=[0])


def serve_through_a_kill(rank, folder, replicas):
    model, prompt = load(folder, replicas=replicas), prompt_of(rank).to(DEVICE)
    if rank == 0:
        kill_inside_a_layer(model, call=1)
    tokens = [each.generate(prompt, max_new_tokens=3, do_sample=False) for each in (model, tiny_model().to(DEVICE))]
    assert torch.equal(*tokens) and fef.stats(model).lost_ranks == (0,)
    fef.close(model)


@pytest.mark.parametrize("replicas", [1, 2])
def test_serving_fails_over_to_reserves_or_replicas(tmp_path, replicas):
    tiny_model().save_pretrained(tmp_path)
    on_ranks(3, serve_through_a_kill, tmp_path, replicas, doomed=[0])


def across_hosts(rank, function, *arguments):
    card.plug_in(fetch_microseconds=0)
    os.environ |= {"FNG_HOST": "aab"[rank], "FNG_GPUDIRECT": "1"}
    return function(rank, *arguments)


def generate_directly(rank, folder):
    model = load(folder, heap_bytes=16384)
    assert_same_model(model, tiny_model().to(DEVICE), rank)
    fef.close(model)
    return fef.stats(model).gpudirect_ranks, fef.stats(model).staged_bytes


@card.needs_emulator
def test_a_model_across_hosts_stages_nothing_with_gpudirect(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    assert on_ranks(3, across_hosts, generate_directly, tmp_path) == [((2,), 0), ((2,), 0), ((0, 1), 0)]


@card.needs_emulator
def test_serving_and_training_outlive_a_rank_with_gpudirect(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    on_ranks(3, across_hosts, serve_through_a_kill, tmp_path, 2, doomed=[0])
    on_ranks(3, across_hosts, train, {}, doomed=[0])


def contradict(rank):
    emulator.start()
    os.environ |= {"FNG_PEER_ACCESS": "0", "FNG_GPUDIRECT": str(rank)}
    with pytest.raises(fng.SetupError, match="which FNG_GPUDIRECT=1 forbids"):
        open_fabric(device=DEVICE)


def test_gpudirect_without_peer_access_raises_on_all():
    on_ranks(2, contradict)


def own_model(rank, options, peer_access, kind):
    emulator.start()
    os.environ["FNG_PEER_ACCESS"] = peer_access
    with open_fabric(step_timeout=100, device=DEVICE, **options) as fabric:
        assert type(fabric.exchange) is kind
        experts, inputs = Experts(fabric), tokens_for(fabric)
        on_gpu = [part.to(DEVICE, copy=True).requires_grad_(part.is_floating_point()) for part in inputs]
        layer = fabric.layer(lambda *batch: moe(*batch, *(stack.to(DEVICE) for stack in experts.local)))
        with torch.no_grad():
            if rank == 0 or options:  # rank 1 serves before it has had any input
                experts.check(layer(*on_gpu).cpu(), inputs)
        fabric.serve()
        y = (torch.compile(layer, backend="aot_eager", fullgraph=True) if options else layer)(*on_gpu)
        assert y.device == DEVICE
        loss_of(y.cpu(), rank).backward()
        for part, twin in zip(inputs, on_gpu, strict=True):
            if twin.requires_grad:
                part.requires_grad_().grad = twin.grad.cpu()
        experts.check_gradients(inputs)


@pytest.mark.parametrize(
    ("options", "peer_access", "kind"),
    [({}, "1", GpuExchange), ({"max_tokens": 20}, "1", StaticGpuExchange), ({}, "0", Exchange)],
)
def test_a_model_of_ones_own(options, peer_access, kind):
    on_ranks(2, own_model, options, peer_access, kind)


@torch.no_grad()
def capture_a_layer(rank):
    emulator.start()
    model = fef.shard(
        tiny_model(hidden_size=64, intermediate_size=32).to(DEVICE, torch.bfloat16), max_tokens=20, step_timeout=100
    )
    whole = tiny_model(hidden_size=64, intermediate_size=32).bfloat16().model.layers[0].mlp.experts
    fabric, layer = fef.fabric_of(model), model.model.layers[0].mlp.experts
    inputs = [part.to(DEVICE) for part in tokens_for(fabric)]
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr("fng.torch.gpu.Event")  # not even outside a graph does it wait for the routing
        layer(*inputs)
    fef.move(model, Placement([[1, 3, 5, 7], [0, 2, 4, 6]]))
    with emulator.capture() as graph:
        y = layer(*inputs)
    for seed in range(1, 4):
        for part, new in zip(inputs, tokens_for(fabric, seed=seed), strict=True):
            part.copy_(new)
        graph.replay()
        fabric.synchronize()
        expected = reference.moe(*tokens_for(fabric, seed=seed), whole.gate_up_proj, whole.down_proj)
        torch.testing.assert_close(y.cpu().double(), expected, rtol=0, atol=2**-6 * expected.abs().max().item())
    fef.close(model)


@pytest.mark.skipif(
    emulator.REAL and torch.cuda.get_device_capability()[0] not in (9, 10), reason="needs sm_90 or sm_100"
)
def test_a_whole_layer_replays_from_a_graph():
    on_ranks(2, capture_a_layer)


@torch.no_grad()
def run_without_waiting(rank, family, sharded):
    emulator.start()
    model, whole = (tiny_model(family).to(DEVICE) for _ in range(2))
    fef.shard(model, step_timeout=100) if sharded else model.set_experts_implementation("fluidic")
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr("fng.torch.gpu.Event")
        assert_same_model(model, whole, rank)
        # transformers marks an unused slot with the number of experts.
        ours, plain = (each.model.layers[-1].mlp.experts for each in (model, whole))
        x, weights = torch.randn(2, 32, device=DEVICE), torch.rand(2, 2, device=DEVICE)
        ids = torch.tensor([[8, 3], [5, 8]], device=DEVICE)
        torch.testing.assert_close(ours(x, ids, weights), plain(x, ids % 8, weights * (ids < 8)), rtol=1e-4, atol=1e-4)
    with pytest.raises(ValueError, match="expert id 8"):  # the caller's tensor has not become a trusted one
        moe(x, ids, weights, torch.zeros(8, 8, 32, device=DEVICE), torch.zeros(8, 32, 4, device=DEVICE))


@pytest.mark.parametrize(("family", "sharded"), [("mixtral", False), ("gpt_oss", False), ("mixtral", True)])
def test_the_ids_of_a_models_own_router_are_not_awaited(family, sharded):
    on_ranks(1, run_without_waiting, family, sharded)
