"""`fluidic serve`: the first ranks answer HTTP, and all serve their experts."""

import ctypes
import json
import os
import signal
import sys
import threading
import time
from argparse import Namespace
from typing import Any

import fluidic_expert_fabric as fef
from fluidic_cli._arguments import hub_options, is_started_alone
from fluidic_cli._loading import leave, load_model, load_tokenizer, serve_experts
from fluidic_expert_fabric.serving import Engine, Limits, Worker, http_front
from fng import Rendezvous
from fng.local import LEFT, on_interrupt, report_loss, report_ready

# In which the other ranks would have said that they are stopping too.
_NOTICE_SECONDS = 5
_LOOK_SECONDS = 0.1
_M_ARENA_MAX = -8


def run(arguments: Namespace, seat: Rendezvous) -> None:
    # Each join brings new threads, and glibc would keep what they have freed in an arena for each.
    if "MALLOC_ARENA_MAX" not in os.environ and (set_option := getattr(ctypes.CDLL(None), "mallopt", None)):
        set_option(_M_ARENA_MAX, 1)
    if seat.rank >= arguments.fronts:
        return _work(load_model(arguments, seat, rejoin=True), arguments)
    port = arguments.http_port and arguments.http_port + int(os.environ.get("LOCAL_RANK", 0))
    front = http_front()(arguments.host, port, arguments.api_key, arguments.allow_origin)
    model, is_local = load_model(arguments, seat, rejoin=True), os.path.exists(arguments.model)
    name = arguments.model_name or (os.path.basename(os.path.abspath(arguments.model)) if is_local else arguments.model)
    worker, tokenizer = Worker(model), load_tokenizer(arguments.model, **hub_options(arguments))

    def interrupt() -> None:
        if front.is_stopping:
            os._exit(130)
        stop("\nFinishing the open requests. Press Ctrl-C again to drop them.")

    def stop(notice: str) -> None:
        if not front.is_stopping:
            front.stop()
            os.write(2, f"{notice}\n".encode())  # print may not be called inside another print

    def announce() -> None:
        signal.signal(signal.SIGTERM, lambda *_: stop("Finishing the open requests."))
        on_interrupt(interrupt)
        _keep_the_parent_told(model)
        facts = {
            "rank": seat.rank,
            "url": front.url,
            "model": name,
            "context": engine.context,
            "cache_tokens": engine.cache_tokens,
        }
        if arguments.json:
            print(json.dumps(facts | ({"api_key": front.made_key} if front.made_key else {})), flush=True)
            return
        size = engine.cache_tokens * engine.runner.token_bytes / 1e9
        cache = f" The cache holds {engine.cache_tokens}, in up to {size:.1f} GB." * engine.runner.batches
        print(f"The model runs on {engine.runner.description}.", file=sys.stderr)
        print(f"A prompt and its answer may have {engine.context} tokens.{cache}", file=sys.stderr)
        if front.made_key:
            print(f"Other hosts can connect, so requests need this API key: {front.made_key}")
        print(f"Serving {name} at {front.url}/v1. To chat, open {front.url}", flush=True)

    with fef.service(model):
        engine = _engine_for(model, tokenizer, arguments)
        front.run(engine, worker, name, arguments.max_queue, announce)
        if _other_fronts_go_on(model, worker, arguments.fronts):
            status = 0 if is_started_alone(arguments) else LEFT  # to our own parent, 0 means that the job is over
            leave(model, "It has finished its requests, and the other fronts go on.", status)
    fef.close(model)


def _engine_for(model: Any, tokenizer: Any, arguments: Namespace) -> Engine:
    """It makes a first step, and a front that has come back may have to wait for another rank to do the same."""
    while True:
        try:
            return Engine(model, tokenizer, Limits(arguments.max_context, arguments.cache_tokens, arguments.max_batch))
        except fef.RankLost as error:
            if error.fatal:
                raise
            time.sleep(_LOOK_SECONDS)


def _keep_the_parent_told(model: Any) -> None:
    """Once nothing can keep this rank from serving. An error before that would come again at every restart."""
    if (fabric := fef.fabric_of(model)).world_size > 1:
        threading.Thread(target=_tell_the_parent, args=(fabric,), daemon=True).start()


def _tell_the_parent(fabric: fef.Fabric) -> None:
    """Which ranks it should start again. It sees for itself only those whose processes end."""
    while fabric.rank in fabric.group.gone:
        time.sleep(_LOOK_SECONDS)
    report_ready()
    known = fabric.exchange.grid.lost
    while not (grid := fabric.exchange.grid).ended:
        for rank in set(lost := grid.lost) - set(known):
            report_loss(rank)
        known = lost
        time.sleep(_LOOK_SECONDS)


def _other_fronts_go_on(model: Any, worker: Worker, fronts: int) -> bool:
    deadline = time.monotonic() + _NOTICE_SECONDS
    while set(range(fronts)) - worker.stopping() - set(fef.fabric_of(model).group.gone):
        if time.monotonic() > deadline:
            return True
        time.sleep(_LOOK_SECONDS)
    return False


def _work(model: Any, arguments: Namespace) -> None:
    """A supervisor may signal all ranks at once, and a front then needs this one for its open requests."""
    worker = Worker(model)

    def leave_unless_needed() -> None:
        time.sleep(_NOTICE_SECONDS)
        while worker.stopping():
            time.sleep(_LOOK_SECONDS)
        if not fef.fabric_of(model).exchange.grid.closed:
            leave(model, "It was asked to end.")

    signal.signal(signal.SIGTERM, lambda *_: threading.Thread(target=leave_unless_needed, daemon=True).start())
    _keep_the_parent_told(model)
    serve_experts(model, arguments)
