"""The flags of `fluidic plan`. They lie outside its folder, whose import takes seconds."""

import argparse
from argparse import Action, ArgumentParser, Namespace
from collections.abc import Callable
from typing import Any

import fng
from fluidic_cli import _values as values

_MOST_RANKS, _MOST_STACKS = 1024, 2**14
# These take one value for all hosts, or one for each.
_BY_HOST: dict[str, Callable[[str], Any]] = {
    "memory": values.size,
    "reserve": values.size_or_zero,
    "expert_memory": values.size_or_zero,
    "bandwidth": values.speed,
}
_USUAL_HBM = {"hbm": "HBM3", "stacks": 4, "tokens": [1, 16, 256]}


def add_plan_flags(plan: ArgumentParser, model_help: str, extend: type[Action]) -> None:
    plan.set_defaults(default_ranks=1, ranks=None, port=None, step_timeout=fng.GridOptions.step_timeout)
    # A list of hosts that stands before it takes it in, so `_read_lists` asks for it instead.
    plan.add_argument("model", metavar="MODEL", help=f"{model_help}, or a config's .json file").required = False
    plan.add_argument("--plot", type=values.picture, metavar="FILE", help="also draw the plan, as .png, .svg or .pdf")
    plan.add_argument("--json", action="store_true", help="print the result as JSON")
    plan.add_argument("--traceback", action="store_true", help="show where an error was raised")
    count = values.whole(1, _MOST_RANKS)

    add = plan.add_argument_group("the hosts", "A list has one value for all hosts, or one for each.").add_argument
    add("--memory", nargs="+", required=True, metavar="SIZE", help="such as 64GB 32GB 16GB")
    add("--hosts", type=count, metavar="N", help="how many there are (default: as many as the lists have)")
    text = "to leave to the system (default: a tenth of the first 32GB, and a fiftieth of the rest)"
    add("--reserve", nargs="+", metavar="SIZE", help=text)
    add("--expert-memory", nargs="+", metavar="SIZE", help="the most that each of a host's ranks gives to experts")
    text = "at which a host reads its weights, such as 40GB/s (default: this machine's, which is measured)"
    add("--bandwidth", nargs="+", metavar="SPEED", help=text)
    add("--latency", type=values.duration, default="0.2ms", metavar="TIME", help="of a round trip (default 0.2ms)")
    add("--network", type=values.speed, default="1Gbit/s", metavar="SPEED", help="between hosts (default 1Gbit/s)")

    add = plan.add_argument_group("the job").add_argument
    add("--ranks-per-host", type=count, default=1, metavar="N", help="(default 1)")
    text = "only the first N ranks have the dense weights, as in fluidic serve (default: all have them)"
    add("--fronts", type=count, metavar="N", help=text)
    add("--replicas", type=count, default=1, metavar="N", help="copies of each expert (default 1)")
    text = "count a KV cache of N tokens on each rank with dense weights"
    add("--context", type=values.whole(1, 2**24), default=0, metavar="N", help=text)
    add("--dtype", choices=("auto", "bfloat16", "float16", "float32"), default="auto", help="(default: the config's)")
    add("--train", action="store_true", help="count gradients and AdamW's state too")
    text = "count adapters of this rank on the experts and the linear layers, with their gradients and AdamW's state"
    add("--lora", type=values.whole(1, 2**16), metavar="RANK", help=text)

    add = plan.add_argument_group("the simulated HBM", "Any of these adds its table to the text.").add_argument
    add("--hbm", type=str.upper, choices=("HBM2", "HBM3"), help="(default HBM3)")
    add("--stacks", type=count, metavar="N", help="for each rank (default 4)")
    text = "each rank's batches (default 1 16 256)"
    add("--tokens", nargs="+", action=extend, type=values.whole(1, 2**16), metavar="T", help=text)


def check_plan_flags(plan: ArgumentParser, arguments: Namespace, packs: bool) -> None:
    """Also fills in what the flags leave open. Afterwards each list has a value for each host, which may be None."""
    _read_lists(plan, arguments)
    _count_hosts(plan, arguments)
    arguments.asks_for_hbm = any(getattr(arguments, name) for name in _USUAL_HBM)
    for name, usual in _USUAL_HBM.items():
        setattr(arguments, name, getattr(arguments, name) or usual)
    if (ranks := arguments.hosts * arguments.ranks_per_host) > _MOST_RANKS:
        plan.error(f"these hosts have {ranks} ranks. Plan for at most {_MOST_RANKS}")
    if ranks * arguments.stacks > _MOST_STACKS:
        most = _MOST_STACKS // ranks
        plan.error(f"a plan simulates at most {_MOST_STACKS} stacks. For {ranks} ranks, pass --stacks {most}")
    if any((reserve or 0) >= memory for reserve, memory in zip(arguments.reserve, arguments.memory, strict=True)):
        plan.error("--reserve takes all of a host's --memory. Pass less")
    for name in "replicas", "fronts":
        if (count := getattr(arguments, name) or 0) > ranks:
            plan.error(f"each of {count} {name} needs a rank, and these hosts have {ranks}. Use fewer")
    if arguments.train and arguments.lora:
        plan.error("--train trains every weight, and --lora only adapters. Pass one of them")
    if arguments.train and packs:
        plan.error("packed weights cannot be trained. Use --lora for --train, or leave out the --quantize flags")
    if arguments.fronts and (arguments.train or arguments.lora):
        plan.error("in training every rank has the dense weights. Leave out --fronts")


def _read_lists(plan: ArgumentParser, arguments: Namespace) -> None:
    given: dict[str, list[str]] = {name: words for name in _BY_HOST if (words := getattr(arguments, name))}
    if arguments.model is None:
        ends = [words for name, words in given.items() if len(words) > 1 and not _is_list(name, words[-1])]
        if not ends:
            plan.error("the following arguments are required: MODEL")
        # A mistyped value may end another list. It starts with a digit, which a model's name seldom does.
        arguments.model = min(ends, key=lambda words: words[-1][:1].isdigit()).pop()
    for name, words in given.items():
        try:
            setattr(arguments, name, _values_in(name, ",".join(words)))
        except argparse.ArgumentTypeError as error:
            plan.error(f"argument {_flag(name)}: {error}")


def _count_hosts(plan: ArgumentParser, arguments: Namespace) -> None:
    lists = {name: getattr(arguments, name) or [None] for name in _BY_HOST}
    longest = max(lists, key=lambda name: len(lists[name]))
    source = "--hosts" if arguments.hosts else _flag(longest)
    arguments.hosts = hosts = arguments.hosts or len(lists[longest])
    for name, each in lists.items():
        if len(each) not in (1, hosts):
            plan.error(
                f"{_flag(name)} has {len(each)} values, but {source} gives {hosts} as the number of hosts. "
                "Pass one value for all hosts, or one for each"
            )
        setattr(arguments, name, each * (hosts // len(each)))


def _values_in(name: str, text: str) -> list[Any]:
    parts = [part.strip() for part in text.split(",") if part.strip()]
    return [_BY_HOST[name](part) for part in parts or [text]]


def _is_list(name: str, text: str) -> bool:
    try:
        return bool(_values_in(name, text))
    except argparse.ArgumentTypeError:
        return False


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
