"""Several models in each process of a job that takes lost ranks back."""

import functools
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from transformers import AutoModelForCausalLM

import fluidic_expert_fabric as fef
from fng.hosts import linked_hosts
from jobs import on_ranks
from services import Service, answer, save_model, until

TIMEOUT = 2


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


def load(folder, **keywords):
    return fef.from_pretrained(folder, rejoin=True, device="cpu", **keywords)


def work_for(model):
    while fef.serve(model):
        pass
    fef.close(model)


def work_until_a_loss(model):
    while fef.serve(model) and not fef.stats(model).lost_ranks:
        pass


def two_models(rank, folder, after_a_change):
    # So that a slow start does not count against the short deadline.
    answer(warm := load(folder, step_timeout=60), 0)
    fef.close(warm)
    models = [load(folder, step_timeout=TIMEOUT) for _ in range(2)]
    for model in models * after_a_change:
        with fef.service(model):
            if rank == 0:
                until(fef.fabric_of(model).generation.change, "a new generation")
    return models


def one_loop_for_two_services(rank, first, second):
    if rank == 1:
        return work_until_a_loss(first)
    with fef.service(first), fef.service(second):
        pass


def one_loop_inside_a_service(rank, first, second):
    with fef.service(first):
        if rank == 1:
            return work_until_a_loss(second)
        # On rank 1 a thread of the job's own makes it, and not the one that will be missing there.
        until(fef.fabric_of(first).generation.change, "a new generation")
        with fef.service(second):
            pass


def in_another_order(rank, *models):
    fef.serve(models[rank])


def with_an_error_in_one_inner_service(rank, first, second):
    with fef.service(first), suppress(KeyError), fef.service(second):
        if rank == 0:
            raise KeyError


def closing_only_after_all_threads(rank, *models):
    if rank > 0:
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(work_until_a_loss, models))
    for model in models:
        fef.close(model)


def closing_what_another_thread_has_called(rank, first, second):
    if rank == 1:
        return work_until_a_loss(first)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(answer, first, 0).result()
        fef.close(second)


def wait_in_different_models(rank, folder, program, after_a_change):
    models = two_models(rank, folder, after_a_change)
    try:
        program(rank, *models)
    except fef.StepTimeout as error:
        for model in models:
            fef.close(model, error)
        return str(error)
    return ""  # the other rank was first, and has left


@pytest.mark.parametrize(
    ("program", "ranks", "after_a_change"),
    [
        pytest.param(one_loop_for_two_services, 2, False, marks=pytest.mark.quick),
        (one_loop_inside_a_service, 2, False),
        (in_another_order, 2, True),
        (with_an_error_in_one_inner_service, 2, False),
        (closing_only_after_all_threads, 3, True),
        (closing_what_another_thread_has_called, 2, False),
    ],
)
def test_ranks_that_wait_for_each_other_in_different_models_raise(folder, program, ranks, after_a_change):
    errors = on_ranks(ranks, wait_in_different_models, folder, program, after_a_change, timeout=90)
    assert "or serve and close each on a thread of its own" in "".join(errors)


def a_thread_for_each(rank, folder):
    models = two_models(rank, folder, after_a_change=True)
    if rank == 1:
        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(work_for, models))
    with fef.service(models[0]):
        time.sleep(2 * TIMEOUT + 1)  # while the worker waits in both
        with fef.service(models[1]):
            answers = [answer(model, 0) for model in models]
    for model in models:
        fef.close(model)
    return answers


def test_a_worker_with_a_thread_for_each_model_waits_without_a_deadline_and_ends_with_its_front(folder):
    expected = answer(AutoModelForCausalLM.from_pretrained(folder), 0)
    assert on_ranks(2, a_thread_for_each, folder, timeout=90) == [[expected] * 2, [None] * 2]


def be_slow_while_another_thread_waits(rank, first, second):
    if rank == 1:
        threading.Thread(target=fef.serve, args=(second,), daemon=True).start()
    with fef.service(first):
        time.sleep(2 * TIMEOUT * rank)
    if rank == 0:
        fef.serve(second)


def be_slow_between_two_serves(rank, *models):
    def serve_twice(model):
        fef.serve(model)
        time.sleep(2 * TIMEOUT * (model is models[0]))
        fef.serve(model)

    if rank == 1:
        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(serve_twice, models))
    for _ in range(2):
        with fef.service(models[0]), fef.service(models[1]):
            pass


def be_slow_after_leaving_a_vote_behind(rank, first, second):
    if rank == 1:
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.5)
        with pytest.raises(KeyboardInterrupt):
            fef.close(second)
        time.sleep(2 * TIMEOUT)
    fef.serve(first)


def wait_for_a_slow_rank(rank, folder, program):
    first, second = two_models(rank, folder, after_a_change=False)
    program(rank, first, second)
    with fef.service(first):
        return answer(first, 0)


@pytest.mark.parametrize(
    "program", [be_slow_while_another_thread_waits, be_slow_between_two_serves, be_slow_after_leaving_a_vote_behind]
)
def test_a_rank_that_is_only_slow_is_not_taken_for_one_that_waits_in_another_model(folder, program):
    expected = answer(AutoModelForCausalLM.from_pretrained(folder), 0)
    assert on_ranks(2, wait_for_a_slow_rank, folder, program, timeout=90) == [expected] * 2


def with_a_second_job(folder, log, workers_serve, model):
    if "forward" not in vars(model):  # the plain one
        return model
    second = load(folder, step_timeout=30, peer_timeout=3)
    if workers_serve and fef.rank(model) > 0:
        threading.Thread(target=work_for, args=(second,), daemon=True).start()
        return model
    model.second_service = fef.service(second)
    model.second_service.__enter__()
    with log.open("a") as file:
        file.write(f"{answer(second, 0)} lost {fef.stats(second).lost_ranks}\n")
    return model


# With work on both sides the larger part goes on, although the first job alone would choose rank 0.
@pytest.mark.parametrize(("workers_serve", "loser", "winners"), [(False, 0, "ranks 1, 2"), (True, 1, "rank 0")])
def test_rank_0_comes_back_into_two_jobs_and_both_choose_the_same_part_after_a_cut(
    folder, tmp_path, workers_serve, loser, winners
):
    prepare = functools.partial(with_a_second_job, folder, log := tmp_path / "log", workers_serve)
    with linked_hosts(3) as hosts, Service(folder, 3, hosts, prepare=prepare, peer_timeout=3) as service:
        service.kill(0)
        service.settle()
        service.start(0)
        service.settle()
        line = f"{answer(AutoModelForCausalLM.from_pretrained(folder), 0)} lost ()\n"
        assert log.read_text() == line * (2 if workers_serve else 4)
        hosts[0].run("ip", "link", "set", "cable", "down")
        until(lambda: [each["lost"] for each in service.statuses().values()] == [[1, 2], [0], [0]], "the loss")
        hosts[0].run("ip", "link", "set", "cable", "up")
        assert f"the job has gone on with {winners}" in service.ranks[loser].ending()
        for rank in [1, 2] if workers_serve else [0]:
            service.ranks[rank].ending()
            service.start(rank)
        service.settle()
