"""Seals on a GPU, or on the emulator. A fault is a byte that the test changes in device memory."""

import queue
import random
import time

import pytest
import torch
import xxhash

import emulator
from emulator import DEVICE, needs_real_gpu, on_a_gpu  # noqa: F401
from fng.cuda import _driver, uuid_of
from pim_hbm_bypass import Health, Scrubber, State, _gpu_buffer, flip_bit, seal
from pim_hbm_bypass.nvml import GpuMonitor
from pim_hbm_bypass.torch import buffers_of, remappable

MIB = 1 << 20


def random_bytes(*shape):
    return torch.randint(256, shape, dtype=torch.uint8)


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@pytest.mark.sanitized
@pytest.mark.quick
@pytest.mark.parametrize("offset", [0, 3, 8])
def test_the_kernel_gives_the_checksums_of_the_library(offset, monkeypatch):
    monkeypatch.setattr(_gpu_buffer, "_PIECES_AT_ONCE", 7)
    edges = [size + step for size in (256, 320, 1024, 1088, 2048, 32768, 33792, 65536) for step in (-1, 0, 1)]
    sizes, data = [1, 7, 240, 241, *edges, 100_003, 4 * MIB + 5], random_bytes(4 * MIB + 16)
    (buffer,) = buffers_of([data.to(DEVICE)[None]], [0])[0]
    on_gpu = seal({0: [buffer[offset : offset + size] for size in sizes]})
    on_host = [data.numpy()[offset : offset + size] for size in sizes]
    assert on_gpu.digests(0) == seal({0: on_host}).digests(0)
    assert on_gpu.digests(0)[-3] == xxhash.xxh3_64_intdigest(on_host[-2])


def test_any_flipped_bit_shows_in_its_own_part_only():
    stacks = [torch.randn(3, 40, 33).bfloat16().mT, random_bytes(3, 5, 17), torch.randn(3, 3)]
    buffers, draw = buffers_of([stack.to(DEVICE) for stack in stacks], [4, 0, 9]), random.Random(0)
    sealed = seal(buffers)
    for _ in range(50):
        expert, part, seed = draw.choice([4, 0, 9]), draw.randrange(3), draw.random()
        flip_bit(buffers[expert][part], random.Random(seed))
        assert {each: sealed.damaged_parts(each) for each in buffers} == {4: [], 0: [], 9: []} | {expert: [part]}
        flip_bit(buffers[expert][part], random.Random(seed))


@pytest.mark.parametrize("transposed", [False, True])
def test_mending_gives_damaged_bytes_other_memory_at_the_same_address(transposed):
    right = random_bytes(3, 1000, 3001).mT if transposed else random_bytes(3, 3001, 1000)
    with emulator.counting_memory() as memory:
        stack = remappable(right.to(DEVICE))
        assert len(memory) == 5 and stack.stride() == right.stride() and remappable(stack) is stack
        sealed, copies = seal(buffers_of([stack], range(3))), buffers_of([right.to(DEVICE)], range(3))
        with emulator.capture() as graph:
            seen = stack + 0
        stack[1, 500, 500] += 1
        assert not sealed.mend(1, 0, copies[2][0]) and len(memory) == 5
        # The bank lies in two parts, which it shares with its neighbours. Their old memory stays out of use.
        assert sealed.mend(1, 0, copies[1][0]) and len(memory) == 7
        graph.replay()
        assert torch.equal(seen.cpu(), right) and all(map(sealed.intact, range(3)))
        del stack, sealed, graph
        assert not memory


@pytest.mark.parametrize("full", [False, True])
def test_what_cannot_be_remapped_is_mended_where_it_lies_with_a_warning(full, monkeypatch, caplog):
    right = random_bytes(2, 5000)
    stack = remappable(right.to(DEVICE)) if full else right.to(DEVICE, copy=True)
    sealed = seal(buffers_of([stack], range(2)))
    monkeypatch.setitem(_driver.functions(), "cuMemCreate", lambda *_: _driver.OUT_OF_MEMORY)
    stack[1, 0] += 1
    assert sealed.mend(1, 0, right[1].numpy()) and torch.equal(stack.cpu(), right)
    assert "Expert 1 is mended in the memory that damaged it" in caplog.text


def test_the_scrubber_works_beside_a_capture_and_finds_all_banks_that_one_fault_has_hit():
    stack, health, found = random_bytes(4, 5000).to(DEVICE), Health(1), queue.Queue()
    with Scrubber(seal(buffers_of([stack], range(4))), health, 0, found.put, duty=1) as scrubber:
        with emulator.capture() as graph:
            goal = scrubber.passes + 2
            wait_until(lambda: scrubber.passes >= goal)
            stack[1:3, 7] += 1
        graph.replay()
        assert {found.get(timeout=120), found.get(timeout=120)} == {1, 2}
    stack[0, 0] += 1
    stack.cpu()  # a check does not wait for what is queued
    scrubber.check()
    assert found.get_nowait() == 0 and health.state(0, 3) is health.state(0) is State.HEALTHY


def test_a_gpu_that_cannot_be_read_loses_the_rank(monkeypatch):
    sealed, health = seal(buffers_of([random_bytes(1, 8).to(DEVICE)], [0])), Health(1)
    monkeypatch.setitem(_driver.functions(), "cuStreamSynchronize", lambda _: 214)  # CUDA_ERROR_ECC_UNCORRECTABLE
    with Scrubber(sealed, health, 0):
        wait_until(lambda: health.state(0) is State.LOST)
    assert "its GPU cannot be read" in health.log[0].reason and "(214)" in health.log[0].reason


@needs_real_gpu
def test_the_real_nvml_finds_the_card_and_answers(caplog):
    """It only reads."""
    assert uuid_of(0) == str(torch.cuda.get_device_properties(0).uuid)
    with GpuMonitor(Health(1), 0, uuid_of(0), interval=None) as monitor:
        assert State.LOST not in (monitor.poll(), monitor.poll_events())
        print("NVML does not support:", monitor.unsupported or "nothing")
    assert "did not answer" not in caplog.text
