"""`from_pretrained(ranks=...)`: workers that a notebook or a plain script starts, and that end with its model."""

import logging
import os
import pickle
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import torch
import torch.distributed as dist
import transformers

import fng
from fluidic_expert_fabric._core import Fabric
from fluidic_expert_fabric._hf._sharding import close, serve
from fluidic_expert_fabric._model import fabric_of
from fng import numa
from fng.local import free_port, job_variables, launched, store_file
from fng.torch import TorchStore

_WORK = "from fluidic_expert_fabric._hf._own_workers import work; work()"
# Each gives back the cores that a model has made this process give up. A notebook loads anew while the old one lives.
_shares: list[ExitStack] = []


def with_own_workers(load: Callable[..., Any], name: Any, ranks: Any, keywords: dict[str, Any]) -> Any:
    """This process is rank 0. Until the model closes, it keeps to its share of the cores."""
    while _shares:
        _shares.pop().close()
    nodes = numa.nodes() if ranks == "auto" else []
    count = len(nodes) or fng.check_count("ranks", ranks, most=1024)
    _check_alone(keywords)
    if count == 1:
        return load(name, **keywords)
    with ExitStack() as cleanup:
        variables = cleanup.enter_context(store_file(port := free_port()))
        (path,) = variables.values()
        threads = [node.threads for node in nodes] or [max(1, torch.get_num_threads() // count)] * count
        orders = pickle.dumps((load, name, keywords | {"dense": False}))
        workers: list[subprocess.Popen[bytes]] = []
        cleanup.callback(_end, workers)
        for rank in range(1, count):
            own = job_variables(rank, count, port) | {"OMP_NUM_THREADS": str(threads[rank])}
            with numa.bound(nodes[rank] if nodes else None):
                workers.append(_start(variables | own, orders))
        _shares.append(share := cleanup.enter_context(ExitStack()))
        share.enter_context(numa.bound(nodes[0] if nodes else None, all_threads=True))
        share.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(threads[0])
        seat = fng.Rendezvous(TorchStore(dist.FileStore(path)), 0, count, check=lambda: _check_alive(workers))
        result = load(name, **keywords | {"rendezvous": seat})
        model = result[0] if isinstance(result, tuple) else result
        fabric = fabric_of(model)
        fabric.on_close.enter_context(cleanup.pop_all())
    fabric.group.only_serve(
        "The workers of ranks= only serve. To train, save or move experts, start the ranks with torchrun."
    )
    weakref.finalize(model, _close, fabric).atexit = False
    return result


def _check_alone(keywords: dict[str, Any]) -> None:
    if (launched() and os.environ["WORLD_SIZE"] != "1") or keywords.get("rendezvous") is not None:
        raise ValueError("ranks= starts a job of its own, and this process is already a rank of one. Leave ranks out.")
    if keywords["rejoin"] or not keywords["dense"] or keywords.get("max_tokens") is not None:
        raise ValueError("ranks= does not go with rejoin, dense=False or max_tokens. Start such ranks with a launcher.")


def _start(variables: dict[str, str], orders: bytes) -> subprocess.Popen[bytes]:
    """In a session of its own, since Ctrl-C and a notebook's stop button are meant for the caller alone."""
    path = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), "TORCH_CPP_LOG_LEVEL": "FATAL"}
    command, variables = [sys.executable, "-P", "-c", _WORK], dict(os.environ) | path | variables
    with tempfile.TemporaryFile() as file:
        file.write(orders)
        file.seek(0)
        command.append(str(file.fileno()))
        return subprocess.Popen(
            command, env=variables, stdin=subprocess.PIPE, pass_fds=[file.fileno()], start_new_session=True
        )


def _check_alive(workers: list[subprocess.Popen[bytes]]) -> None:
    for rank, worker in enumerate(workers, 1):
        if worker.poll() is not None:
            raise fng.SetupError(f"Rank {rank} has ended with status {worker.returncode}. See its output above.")


def _end(workers: list[subprocess.Popen[bytes]]) -> None:
    for worker in workers:
        worker.kill()
        worker.communicate()


def _close(fabric: Fabric) -> None:
    with suppress(fng.FabricError):
        fabric.close()


def work() -> None:
    """A worker's whole life. Its input ends when the process that has started it does, in whatever way."""

    def follow_parent() -> None:
        os.read(0, 1)
        os._exit(1)

    threading.Thread(target=follow_parent, daemon=True).start()
    logging.getLogger("fng").setLevel(logging.ERROR)  # rank 0 says the same
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with open(int(sys.argv[1]), "rb") as file:
        load, name, keywords = pickle.load(file)
    with suppress(fng.FabricError):  # rank 0 raises it too
        model = load(name, **keywords | {"output_loading_info": False})
        while serve(model):
            pass
        close(model)
