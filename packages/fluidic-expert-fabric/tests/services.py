"""A service of real processes that a test kills and starts again, while its fronts generate and check every answer."""

import faulthandler
import functools
import gc
import logging
import multiprocessing
import os
import signal
import threading
import time
import traceback
from contextlib import ExitStack, suppress

import psutil
import torch
import tqdm
import transformers

import fluidic_expert_fabric as fef
import jobs
from fng import Grid
from fng.local import free_port, job_variables, store_file
from tiny_models import prompt_of, tiny_model

PATIENCE = 120  # a restart loads a model
until = functools.partial(jobs.until, patience=PATIENCE)


def save_model(folder, seed=0):
    model = tiny_model(num_hidden_layers=2)
    with torch.no_grad():
        model.model.layers[1].mlp.experts.down_proj[:, -1, -1] += seed  # which no sample of the files has
    model.save_pretrained(folder)
    return folder


def answer(model, number):
    return model.generate(prompt_of(number).to(model.device), max_new_tokens=6, do_sample=False).tolist()


class Process:
    def __init__(self, rank, host, variables, name, keywords, prepare):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(jobs.PRELOAD)
        self.rank, (self._pipe, theirs) = rank, context.Pipe()
        self._process = context.Process(target=_live, args=(theirs, host, variables, name, keywords, prepare))
        self._process.start()
        theirs.close()
        self.pid, self.error = self._process.pid, None

    def ask(self, question="status"):
        """None once it has ended, and then `error` says why."""
        with suppress(OSError):
            self._pipe.send(question)
        try:
            assert self._pipe.poll(PATIENCE), f"Rank {self.rank} does not answer."
            if isinstance(reply := self._pipe.recv(), dict):
                return reply
            self.error = reply
        except (EOFError, OSError):
            self.error = self.error or "It has ended."
        return None

    def status(self):
        status = self.ask()
        assert status, f"Rank {self.rank}: {self.error}"
        assert not status["faults"], status["faults"]
        return status

    def await_answers(self, count):
        before = self.status()["answers"]
        until(lambda: self.status()["answers"] >= before + count, "answers")

    def ending(self):
        until(lambda: not self.ask(), f"the end of a rank {self.rank}")
        self.kill()
        return self.error

    def signal(self, number):
        os.kill(self.pid, number)

    def kill(self):
        self._process.kill()
        self._process.join()
        self._pipe.close()


class Service(ExitStack):
    """`meeting` is "file", "port", a list of test hosts, or variables. `own` has keywords or a "name" by rank."""

    def __init__(self, folder, size, meeting="file", fronts=1, own=None, prepare=None, **keywords):
        super().__init__()
        self.folder, self.size, self.fronts, self.own, self.prepare = str(folder), size, fronts, own or {}, prepare
        self.keywords = {"rejoin": True, "step_timeout": PATIENCE, "device": "cpu"} | keywords
        self.hosts, self.port = meeting if isinstance(meeting, list | tuple) else None, free_port()
        meeting = self.enter_context(store_file(self.port)) if meeting == "file" else meeting
        self.variables = meeting if isinstance(meeting, dict) else {}
        self.ranks = [self.spawn(rank) for rank in range(size)]

    def __enter__(self):
        try:
            self.settle()
        except BaseException:
            self.close()
            raise
        return self

    def spawn(self, rank, variables=None, **changes):
        """A process that nothing waits for."""
        host, keywords = self.hosts and self.hosts[rank], self.keywords | {"dense": rank < self.fronts}
        keywords |= self.own.get(rank, {}) | changes
        ours = (
            job_variables(rank, self.size, self.port) | self.variables | (host.variables(self.hosts[0]) if host else {})
        )
        name, prepare = keywords.pop("name", self.folder), keywords.pop("prepare", self.prepare)
        process = Process(rank, host, ours | (variables or {}), str(name), keywords, prepare)
        self.callback(process.kill)
        return process

    def kill(self, rank):
        self.ranks[rank].kill()
        self.ranks[rank] = None

    def start(self, rank, variables=None, **changes):
        self.ranks[rank] = self.spawn(rank, variables, **changes)

    def statuses(self):
        return {each.rank: each.status() for each in self.ranks if each}

    def settle(self, answers=2):
        """Until all ranks agree on who is there, have no change under way, and the fronts have answered since."""
        lost = [rank for rank, process in enumerate(self.ranks) if not process]
        until(
            lambda: all(each["lost"] == lost and each["settled"] for each in self.statuses().values()),
            f"{lost} alone to be lost",
        )
        for process in filter(None, self.ranks[: self.fronts]):
            process.await_answers(answers)
        return self.statuses()

    def end(self):
        """In good order."""
        for process in filter(None, self.ranks):
            process.ask("stop")
        assert [each.ending() for each in self.ranks if each] == ["It has closed."] * sum(map(bool, self.ranks))


def _live(pipe, host, variables, name, keywords, prepare):
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR2)
    if host:
        host.enter()
    os.environ.update(variables)
    torch.set_num_threads(1)
    tqdm.std.TqdmDefaultWriteLock.mp_lock = None
    transformers.logging.disable_progress_bar()
    logging.basicConfig(format=f"%(relativeCreated)d {variables['RANK']}/{os.getpid()} %(message)s", force=True)
    state = {"model": None, "answers": 0, "waits": 0, "faults": [], "stop": False}
    sending = threading.Lock()
    threading.Thread(target=_answer_questions, args=(pipe, state, sending), daemon=True).start()
    try:
        keywords.pop("before", int)()
        model = fef.from_pretrained(name, **keywords)
        model = prepare(model) if prepare else model
        if keywords["dense"]:
            _work(model, name, prepare, state)
        else:
            state["model"] = model
            while fef.serve(model):
                pass
        state["model"] = None
        fef.close(model)
        last = "It has closed."
    except BaseException as error:
        last = f"{type(error).__name__}: {error}" if isinstance(error, fef.FabricError) else traceback.format_exc()
    sending.acquire()
    pipe.send(last)
    os._exit(0)


def _work(model, name, prepare, state):
    whole = transformers.AutoModelForCausalLM.from_pretrained(name, experts_implementation="eager")
    expected = [answer(prepare(whole) if prepare and not number else whole, number) for number in range(3)]
    with fef.service(model):
        state["model"] = model
        while not state["stop"]:
            try:
                if answer(model, number := state["answers"] % 3) != expected[number]:
                    state["faults"].append("a wrong answer")
                state["answers"] += 1
            except fef.RankLost as error:
                if error.fatal:
                    raise
                state["waits"] += 1
            time.sleep(0.02)  # the other ranks need the two cores as well


def _answer_questions(pipe, state, sending):
    while True:
        try:
            state["stop"] |= (question := pipe.recv()) == "stop"
        except (EOFError, OSError):
            os._exit(0)
        status = {name: state[name] for name in ("answers", "waits", "faults")} | {"lost": None, "settled": False}
        if (model := state["model"]) is not None:
            fabric, stats = fef.fabric_of(model), fef.stats(model)
            offer, this = fabric.group.offers[fabric.rank], psutil.Process()
            status |= {
                "lost": list(stats.lost_ranks),
                "settled": fabric.generation.is_settled,
                "bytes": stats.expert_bytes,
            }
            status |= {
                "held": list(fabric.group.held),
                "spares": list(offer.spares),
                "rows": sum(stats.rows_per_expert),
            }
            status |= {"files": this.num_fds(), "threads": this.num_threads(), "transports": stats.transports}
            status["exchange"] = type(fabric.exchange)
        if question == "grids":
            gc.collect()
            status["grids"] = sum(type(each) is Grid for each in gc.get_objects())
        with sending:
            pipe.send(status)
