"""`fluidic serve`: rank 0 answers HTTP, and the others serve their experts."""

import json
import os
import signal
import sys
import threading
from argparse import Namespace
from typing import Any

import fluidic_expert_fabric as fef
from fluidic_cli._arguments import hub_options
from fluidic_cli._loading import leave, load_model, load_tokenizer, serve_experts
from fluidic_expert_fabric.serving import Engine, Limits, Worker, http_front
from fng import Rendezvous
from fng.local import on_interrupt

# In which rank 0 would have said that it is stopping too.
_NOTICE_SECONDS = 5


def run(arguments: Namespace, seat: Rendezvous) -> None:
    if seat.rank:
        return _work(load_model(arguments, seat), arguments)
    front = http_front()(arguments.host, arguments.http_port, arguments.api_key, arguments.allow_origin)
    model, is_local = load_model(arguments, seat), os.path.exists(arguments.model)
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
        facts = {"url": front.url, "model": name, "context": engine.context, "cache_tokens": engine.cache_tokens}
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
        engine = Engine(model, tokenizer, Limits(arguments.max_context, arguments.cache_tokens, arguments.max_batch))
        front.run(engine, worker, name, arguments.max_queue, announce)
    fef.close(model)


def _work(model: Any, arguments: Namespace) -> None:
    """A supervisor may signal all ranks at once, and rank 0 then needs this one for its open requests."""
    worker = Worker(model)

    def leave_unless_needed() -> None:
        if not worker.is_stopping:
            leave(model, "It was asked to end.")

    def on_signal(*_: Any) -> None:
        (timer := threading.Timer(_NOTICE_SECONDS, leave_unless_needed)).daemon = True
        timer.start()

    signal.signal(signal.SIGTERM, on_signal)
    serve_experts(model, arguments)
