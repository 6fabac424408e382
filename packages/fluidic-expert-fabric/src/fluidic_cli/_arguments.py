"""The command's flags."""

import argparse
import importlib.metadata
import importlib.util
import math
import os
import random
from collections.abc import Sequence
from typing import Any

import fng
from fluidic_cli import _values as values
from fluidic_cli._plan_flags import add_plan_flags, check_plan_flags
from fng.local import is_loopback, launched
from fng.transports import TRANSPORTS

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
LOSSES = ("kill", "pause", "cut")
BENCH_PARTS = (
    "layer", "wide", "scaling", "backward", "exchange", "served", "network", "model", "saving", "rebalance", "jax",
)  # fmt: skip
# `--only quantized` stands for these. They take long, and so run only when they are named.
QUANTIZED_PARTS = ("packed-layer", "packed-memory", "kt-kernel", "llama.cpp")
_QUANTIZED, _OFF = ("int8", "int4", "mxfp4", "fp8"), "off"
LASTING = "serve", "chat"
_MODEL = "a hub name, a folder or a .gguf file"


class _Parser(argparse.ArgumentParser):
    """Takes no abbreviation, which a later flag could make ambiguous."""

    def __init__(self, **keywords: Any) -> None:
        super().__init__(allow_abbrev=False, **keywords)


class _List(argparse.Action):
    """A repeated flag adds to its values. Unlike with "extend", the first replaces the default."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, more: Any, option_string: Any = None) -> None:
        given = getattr(namespace, self.dest)
        setattr(namespace, self.dest, more if given is self.default else given + more)


def parse(words: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(
        prog="fluidic",
        description="Mixture-of-Experts models across ranks. Each command starts its ranks on this machine, "
        "or joins the job under torchrun.",
    )
    parser.add_argument("--version", action="version", version=importlib.metadata.version("fluidic-expert-fabric"))
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, ranks: int, replicas: int | None = None) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=summary, description=summary)
        added.set_defaults(default_ranks=ranks)
        text = f"processes to start, or auto for one on each NUMA node (default {ranks})"
        added.add_argument("--ranks", type=values.ranks, metavar="N", help=text)
        if name != "chat":
            added.add_argument("--json", action="store_true", help="print the result as JSON")
        job = added.add_argument_group("the job")
        if name in LASTING:
            job.add_argument("--rank", type=values.whole(0, 1023), metavar="R", help="be only this one of the --ranks")
            job.add_argument("--master", type=values.address, metavar="HOST:PORT", help="where the ranks meet rank 0")
            text = "the first ranks, which have the dense weights and take requests. The others hold only experts"
            job.add_argument("--fronts", type=values.whole(1, 1024), default=1, metavar="N", help=f"{text} (default 1)")
            text = "by each rank's measured speed, or even, in both cases as far as its memory allows (default speed)"
            job.add_argument("--shares", choices=("speed", "even"), default="speed", help=f"of the experts: {text}")
        else:
            job.add_argument("--port", type=values.whole(1, 65535), help="meet at this TCP port (default: in memory)")
        if replicas:
            text = f"copies of each expert. With 1, a lost rank's come from the checkpoint (default {replicas})"
            job.add_argument("--replicas", type=values.whole(1, 1024), default=replicas, metavar="N", help=text)
        if replicas or name == "bench":
            text = (
                f"the most that a rank gives to experts (default: {'what is free' if name in LASTING else 'no limit'})"
            )
            usual = "auto" if name in LASTING else None
            job.add_argument("--expert-memory", type=values.size_or_zero, metavar="SIZE", help=text)
            added.set_defaults(usual_memory=usual)
        job.add_argument(
            "--transport", choices=("auto", *TRANSPORTS), default="auto", help="(default: the nearest for each peer)"
        )
        for flag, meaning in ("peer", "for a heartbeat"), ("step", "for a live rank, or for one to join"):
            default = getattr(fng.GridOptions, f"{flag}_timeout")
            job.add_argument(
                f"--{flag}-timeout",
                type=values.number(0.001),
                default=default,
                metavar="SECONDS",
                help=f"how long to wait {meaning} (default {default:g})",
            )
        job.add_argument("--traceback", action="store_true", help="show where an error was raised")
        return added

    command("demo", "Run a tiny Mixtral on several ranks, check it, and time it. Needs no download.", 2)

    generate = command("generate", "Answer a prompt with a model whose experts are split over the ranks.", 1, 1)
    asked = generate.add_mutually_exclusive_group(required=True)
    asked.add_argument("--prompt", metavar="TEXT", type=values.prose)
    asked.add_argument("--prompts", metavar="FILE", type=values.file, help="one on each line, as text or in a .jsonl")
    _add_answer_flags(generate, 256)
    _add_loading_flags(generate)

    chat = command("chat", "Talk with a model in the terminal. Ctrl-C stops an answer, and Ctrl-D leaves.", 1, 1)
    _add_answer_flags(chat, None)
    _add_loading_flags(chat)
    _add_cache_flags(chat)

    serve = command("serve", "Serve a model through OpenAI's and Anthropic's APIs, with a page to chat.", 1, 1)
    _add_server_flags(serve)
    _add_loading_flags(serve)
    _add_cache_flags(serve)

    bench = command("bench", "Time the layer, the exchange and a real model, beside transformers.", 2)
    parts = [part for part in BENCH_PARTS if part != "jax" or importlib.util.find_spec("jax")]
    bench.add_argument(
        "--only",
        nargs="+",
        action=_List,
        choices=(*BENCH_PARTS, "cuda", "decode", "serve", "unequal", "restarts", "quantized", *QUANTIZED_PARTS),
        default=parts,
        metavar="PART",
        help=f"of {', '.join(BENCH_PARTS)} and cuda (default: all, but the last two only with JAX and a GPU), "
        "or decode or serve, beside llama.cpp, or unequal or restarts, "
        f"or quantized, which stands for {', '.join(QUANTIZED_PARTS)}",
    )
    bench.set_defaults(usual_parts=parts)
    bench.add_argument("--model", default=GRANITE, help=f"{_MODEL} (default {GRANITE})")
    _add_model_flags(bench)
    bench.add_argument(
        "--source-gguf",
        type=values.file,
        metavar="FILE",
        help="--model as an unquantized GGUF file, for llama.cpp to quantize",
    )
    bench.add_argument(
        "--formats",
        nargs="+",
        action=_List,
        type=str.lower,
        metavar="NAME",
        help="limit decode and the quantized parts to these, such as int4, q4_k or q4_k_m",
    )
    bench.add_argument(
        "--tokens",
        nargs="+",
        action=_List,
        type=values.whole(1, 2**20),
        metavar="T",
        help="other sizes for layer, exchange, network, prefill, packed-layer and kt-kernel, "
        "or some of the contexts of decode",
    )
    bench.add_argument(
        "--plot", type=values.picture, metavar="FILE", help="also draw the ratios, as .png, .svg or .pdf"
    )
    bench.add_argument("--check", action="store_true", help="exit with 1 if a result misses its target")

    drill = command("drill", "Inject faults while a model generates, check every answer, and time the pauses.", 3, 2)
    drill.add_argument("model", nargs="?", metavar="MODEL", help=f"{_MODEL} (default: a tiny Mixtral)")
    _add_model_flags(drill)
    drill.add_argument(
        "--seed", type=values.whole(0, 2**32), default=0, help="chooses faults, ranks and layers (default 0)"
    )
    drill.add_argument(
        "--fault",
        nargs="+",
        action=_List,
        choices=("flip", "slow", *LOSSES, "restart"),
        help="(default: flip, slow, and one of kill, pause and cut)",
    )
    drill.add_argument("--victim", type=values.whole(0, 1023), metavar="RANK", help="(default: by the seed)")
    drill.add_argument("--tokens", type=values.whole(3, 2**16), default=8, metavar="N", help="to generate (default 8)")

    soak = command("soak", "Run many rounds of random sizes, check every value, and watch for leaks.", 3)
    soak.add_argument("--rounds", type=values.whole(1, 2**40), default=100_000, metavar="N", help="(default 100000)")
    soak.add_argument("--seed", type=values.whole(0, 2**32), default=0, help="chooses sizes and values (default 0)")

    command("doctor", "Check CPU, GPUs, RDMA and memory limits. With several ranks, also time each pair.", 1)

    summary = "Count the collectives, sorts and dense steps in the JAX layer, for CPUs and GPUs. It needs no GPU."
    audit = commands.add_parser("audit", help=summary, description=f"{summary} The default sizes are DeepSeek-V3's.")
    audit.set_defaults(default_ranks=1, ranks=None, port=None, step_timeout=fng.GridOptions.step_timeout)
    audit.add_argument(
        "--mesh", type=values.mesh, default=(2, 4), metavar="DxE", help="replicas x expert shards (default 2x4)"
    )
    for flag, size in ("tokens", 4096), ("hidden", 7168), ("width", 2048), ("experts", 256), ("top-k", 8):
        audit.add_argument(
            f"--{flag}", type=values.whole(1, 2**24), default=size, metavar="N", help=f"(default {size})"
        )
    audit.add_argument(
        "--dtype", choices=("bfloat16", "float16", "float32"), default="bfloat16", help="(default bfloat16)"
    )
    audit.add_argument(
        "--layer", choices=("fluidic", "plain"), default="fluidic", help="plain is a sort and all_to_all layer"
    )
    audit.add_argument(
        "--allow",
        nargs="+",
        action=_List,
        default=[],
        metavar="KIND",
        help="opcodes that are no finding, such as sort",
    )
    audit.add_argument("--json", action="store_true", help="print the result as JSON")
    audit.add_argument("--traceback", action="store_true", help="show where an error was raised")
    summary = (
        "Say from its config whether a model fits on some hosts, where its experts would go, and how fast it runs."
    )
    plan = commands.add_parser("plan", help=summary, description=summary)
    add_plan_flags(plan, _MODEL, _List)
    _add_model_flags(plan)
    arguments = parser.parse_args(words)
    if arguments.command in LASTING:
        _check_seat(commands.choices[arguments.command], arguments)
    if arguments.command == "plan":
        check_plan_flags(plan, arguments, packs=any(quantize_options(arguments).values()))
    if arguments.command == "bench" and "quantized" in arguments.only:
        arguments.only = [*arguments.only, *QUANTIZED_PARTS]
    if arguments.command == "drill" and arguments.model is None and hub_options(arguments):
        drill.error("--gguf-file, --revision and --trust-remote-code describe a MODEL. Pass one")
    if arguments.command == "drill" and sum(fault in LOSSES for fault in arguments.fault or ()) > 1:
        drill.error(f"each of {', '.join(LOSSES)} loses a rank. Pass at most one of them")
    if arguments.command == "drill" and "restart" in (arguments.fault or ()) and len(arguments.fault) > 1:
        drill.error("restart is a drill of a service, and the other faults are not. Pass it alone")
    if arguments.command == "audit":
        for flag, devices in ("tokens", math.prod(arguments.mesh)), ("experts", arguments.mesh[1]):
            if getattr(arguments, flag) % devices:
                audit.error(f"this --mesh splits --{flag} over {devices} devices. Pass a multiple of that")
    return arguments


def _check_seat(command: argparse.ArgumentParser, arguments: argparse.Namespace) -> None:
    host, arguments.port = arguments.master or ("localhost", None)
    if arguments.rank is None and not (is_loopback(host) or launched()):
        command.error("with a --master on the network, each host starts a rank of its own. Pass --rank and --ranks")
    count = arguments.ranks if isinstance(arguments.ranks, int) else 0
    if arguments.rank is not None and not (arguments.master and arguments.rank < count):
        command.error("--rank counts from 0, and needs --master and a larger --ranks. Pass all three")


def _add_answer_flags(command: argparse.ArgumentParser, tokens: int | None) -> None:
    add = command.add_argument_group("the answers").add_argument
    add("--system", type=values.prose, metavar="TEXT", help="an instruction that comes before the prompt")
    usual = f"(default {tokens})" if tokens else "(default: as many as fit)"
    add("--max-new-tokens", type=values.whole(1, 2**31), default=tokens, metavar="N", help=usual)
    add("--temperature", type=values.number(0), help="0 is greedy (default: the model's own setting)")
    add("--top-p", type=values.number(0, 1), metavar="P", help="sample from the likeliest tokens that add up to P")
    add("--seed", type=values.whole(0, 2**63), help="makes sampling repeatable")


def _add_loading_flags(command: argparse.ArgumentParser) -> None:
    command.add_argument("model", metavar="MODEL", help=_MODEL)
    add = _add_model_flags(command).add_argument
    add(
        "--dtype", choices=("auto", "bfloat16", "float16", "float32"), default="auto", help="(default: as in the files)"
    )
    add("--device", help="cpu or cuda (default: a GPU if there is one)")
    add("--expert-device", metavar="DEVICE", help="cpu keeps the experts in host memory, and the rest on the GPU")
    add("--adapter", type=os.path.expanduser, metavar="FOLDER", help="a LoRA adapter as PEFT saves it")


def _add_cache_flags(command: argparse.ArgumentParser) -> None:
    add, tokens = command.add_argument_group("the cache").add_argument, values.whole(2, 2**30)
    text = "tokens of a prompt and its answer (default: the model's own, or as many as the cache holds)"
    add("--max-context", type=tokens, metavar="N", help=text)
    text = "(default: 262144 or the context, but no more than fit into half of the free memory)"
    add("--cache-tokens", type=tokens, metavar="N", help=text)


def _add_server_flags(serve: argparse.ArgumentParser) -> None:
    add = serve.add_argument_group("the server").add_argument
    add("--host", default="127.0.0.1", type=values.prose, help="to listen at (default 127.0.0.1)")
    add(
        "--port",
        dest="http_port",
        metavar="PORT",
        type=values.whole(0, 65535),
        default=8000,
        help="for HTTP (default 8000)",
    )
    text = "that clients must send (default: FLUIDIC_API_KEY, or else a new one if other hosts can connect)"
    add("--api-key", type=values.key, default=os.environ.get("FLUIDIC_API_KEY") or None, metavar="KEY", help=text)
    text = "let the pages of this origin send requests. It may be repeated"
    add("--allow-origin", action="append", type=values.origin, default=[], metavar="URL", help=text)
    add("--model-name", type=values.prose, metavar="NAME", help="what clients see (default: MODEL, without its path)")
    add("--max-batch", type=values.whole(1, 4096), default=64, metavar="N", help="answers made at once (default 64)")
    add("--max-queue", type=values.whole(0, 2**16), default=256, metavar="N", help="more that may wait (default 256)")


def _add_model_flags(command: argparse.ArgumentParser) -> Any:
    model = command.add_argument_group("the model")
    for flag, meaning in (
        ("quantize", f"pack the experts. With {_OFF}, expand all packed weights"),
        ("quantize-dense", "the same for the other matrices"),
    ):
        model.add_argument(f"--{flag}", choices=(*_QUANTIZED, _OFF), help=f"{meaning} (default: as in the files)")
    model.add_argument("--gguf-file", metavar="NAME", help="a GGUF file in the hub repository or the folder")
    model.add_argument("--revision", metavar="NAME", help="a branch, tag or commit on the hub")
    model.add_argument("--trust-remote-code", action="store_true", help="run the Python files that come with the model")
    return model


def hub_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """The flags that say which files of a model are meant, where they are given."""
    names = "gguf_file", "revision", "trust_remote_code"
    return {name: value for name in names if (value := getattr(arguments, name))}


def quantize_options(arguments: argparse.Namespace) -> dict[str, Any]:
    choices = {name: getattr(arguments, name) for name in ("quantize", "quantize_dense")}
    return {name: False if choice == _OFF else choice for name, choice in choices.items()}


def model_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """The flags that are keywords of `fef.from_pretrained`, but not of a fabric."""
    return hub_options(arguments) | quantize_options(arguments)


def memory_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """The same for the memory of a rank of the job."""
    return {"expert_memory": arguments.usual_memory if arguments.expert_memory is None else arguments.expert_memory}


def takes_ranks_back(arguments: argparse.Namespace) -> bool:
    return arguments.command == "serve" or "restart" in (getattr(arguments, "fault", None) or ())


def restarted_ranks(arguments: argparse.Namespace, count: int) -> Sequence[int]:
    """Those that the command starts again. A drill has one victim."""
    if arguments.command != "drill":
        return range(count * takes_ranks_back(arguments))
    victim = random.Random(arguments.seed).randrange(count) if arguments.victim is None else arguments.victim
    return [victim] * takes_ranks_back(arguments)


def is_started_alone(arguments: argparse.Namespace) -> bool:
    """With `--rank`, and so with a log of its own."""
    return getattr(arguments, "rank", None) is not None


def job_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """The flags that are keywords of a fabric."""
    names = "replicas", "transport", "peer_timeout", "step_timeout"
    return {name: getattr(arguments, name) for name in names if name in arguments}
