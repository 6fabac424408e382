"""What the tests of several ranks share."""

import os
import socket
import time

import torch
import torch.distributed as dist
import tqdm

import fluidic_expert_fabric as fef
from fng.local import store_variable
from fng.testing import run_ranks
from pim_moe_core.torch import moe, reference

FAMILIES = ("mixtral", "deepseek_v3", "qwen3_moe", "granitemoe", "gpt_oss")

PRELOAD = [
    "pytest",
    "peft",
    "transformers.trainer",
    "fluidic_expert_fabric",
    "jax",
    "torch._dynamo.backends.common",
    "torch._dynamo.repro.after_dynamo",
    "torch._inductor.compile_fx",
    "torch.distributed.optim",
    *(f"transformers.models.{name}.modeling_{name}" for name in FAMILIES),
    "warmed",
]


def until(condition, what="it", patience=60):
    deadline = time.monotonic() + patience
    while not (found := condition()):
        assert time.monotonic() < deadline, f"Waited in vain for {what}."
        time.sleep(0.02)
    return found


def on_ranks(world_size, function, *arguments, **options):
    """`run_ranks`, at a port that no other program can take before gloo or JAX listens there."""
    with socket.socket() as holder:
        # Linux gives a bound port to nobody by chance, but a server that asks for it may still listen.
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("", 0))
        options = {"preload": PRELOAD, "timeout": 500} | options
        return run_ranks(world_size, _as_rank, holder.getsockname()[1], function, *arguments, **options)


def _as_rank(rank, port, function, *arguments):
    if store := os.environ.pop(store_variable(int(os.environ["MASTER_PORT"])), None):  # test hosts have none
        os.environ[store_variable(port)] = store
    os.environ["MASTER_PORT"] = str(port)
    # tqdm's own lock is a named semaphore, which a rank that is killed would leave in /dev/shm.
    tqdm.std.TqdmDefaultWriteLock.mp_lock = None
    # A tiny model touches few pages of its heap, and taking them all is a good part of a short test.
    os.posix_fallocate = lambda fd, offset, size: os.ftruncate(fd, offset + size)
    torch.manual_seed(0)
    return function(rank, *arguments)


def start_gloo():
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo")


def open_fabric(hidden=32, num_experts=8, top_k=2, **options):
    return fef.Fabric(hidden=hidden, num_experts=num_experts, top_k=top_k, **({"step_timeout": 30} | options))


class Experts:
    """The same random experts on every rank. `local` are this rank's, and take gradients."""

    def __init__(self, fabric, seed=0, bias=False):
        generator, count, hidden = torch.Generator().manual_seed(seed), fabric.num_experts, fabric.hidden
        shapes = [(24, hidden), (hidden, 12), *[(24,), (hidden,)] * bias]
        self.whole = [(torch.randn(count, *shape, generator=generator) / 5).to(fabric.dtype) for shape in shapes]
        self.local = [stack[fabric.local_experts].requires_grad_() for stack in self.whole]
        self.fabric = fabric

    def __call__(self, rows, banks, weights):
        return _with_stacks(moe, (rows, banks, weights), self.local)

    def plain(self, inputs, stacks=None):
        return _with_stacks(reference.moe, inputs, stacks or self.whole)

    def check(self, y, inputs, tolerance=1e-5):
        assert y.dtype == self.fabric.dtype
        expected = self.plain([part.detach() for part in inputs])
        torch.testing.assert_close(y.detach().double(), expected, rtol=tolerance, atol=tolerance)

    def check_gradients(self, inputs, tolerance=1e-5):
        """After the backward pass of `loss_of` on all ranks. It takes the gradients away."""
        fabric, stacks = self.fabric, [stack.double().requires_grad_() for stack in self.whole]
        # Through JSON, which shares no code with the gradients' way back.
        x, ids, weights = zip(*fabric.exchange.gather([part.tolist() for part in inputs]), strict=True)
        counts = list(map(len, x))
        x, ids, weights = (
            torch.tensor([row for rows in part for row in rows], dtype=dtype).view(-1, like.shape[1])
            for part, dtype, like in zip(
                (x, ids, weights), (torch.double, torch.long, torch.double), inputs, strict=True
            )
        )
        y = self.plain((x.requires_grad_(), ids, weights.requires_grad_()), stacks)
        sum(loss_of(part, rank) for rank, part in enumerate(y.split(counts))).backward()
        expected = [leaf.grad.split(counts)[fabric.rank] for leaf in (x, weights)]
        expected += [stack.grad[fabric.local_experts] for stack in stacks]
        for leaf, gradient in zip([inputs[0], inputs[2], *self.local], expected, strict=True):
            if leaf.requires_grad:
                size = max(1, gradient.abs().max().item()) if gradient.numel() else 1
                torch.testing.assert_close(leaf.grad.double(), gradient, rtol=0, atol=tolerance * size)
                leaf.grad = None


def _with_stacks(function, inputs, stacks):
    return function(*inputs, *stacks[:2], **dict(zip(("gate_up_bias", "down_bias"), stacks[2:], strict=False)))


def loss_of(y, rank):
    """Every value has its own small whole factor, which any dtype holds exactly."""
    return (y * torch.randint(-3, 4, y.shape, generator=torch.Generator().manual_seed(rank))).sum()


def with_gradients(inputs):
    return [part.clone().requires_grad_(part.is_floating_point()) for part in inputs]


def tokens_for(fabric, count=16, seed=0):
    generator = torch.Generator().manual_seed(1000 * seed + fabric.rank)
    x = torch.randn(count, fabric.hidden, generator=generator).to(fabric.dtype)
    weights, ids = torch.rand(count, fabric.num_experts, generator=generator).topk(fabric.top_k)
    return x, ids, weights


def check_every_way(fabric, inputs, tolerance=1e-5, bias=False):
    """Bare and as a layer in step, with their gradients, and as a served layer."""
    experts, inputs = Experts(fabric, bias=bias), with_gradients(inputs)
    layer = fabric.layer(experts)
    batch = fabric.dispatch(*inputs)
    results = [fabric.combine(experts(batch.rows, batch.banks, batch.weights), batch), layer(*inputs)]
    for y in results:
        loss_of(y, fabric.rank).backward()
        experts.check_gradients(inputs, tolerance)
    with torch.no_grad():
        results.append(layer(*inputs))
    for y in results:
        experts.check(y, inputs, tolerance)
    return results[0].detach(), batch
