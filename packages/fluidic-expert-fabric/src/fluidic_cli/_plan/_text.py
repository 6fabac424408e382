"""A plan in words. The answer comes first."""

import textwrap
from typing import Any, TypeAlias

from fluidic_cli._runs import runs_in
from fluidic_cli._timing import table

Report: TypeAlias = dict[str, Any]
_LISTED_RANKS, _LINE = 16, 120


def describe(report: Report, with_hbm_table: bool) -> str:
    title = "{model}: {layers} layers of {num_experts} experts, top-{top_k}, {dtype}".format(**report)
    for kind, weights in ("experts", "Experts"), ("dense", "Dense matrices"):
        if formats := report["formats"][kind]:
            title += f"\n{weights} stay packed as {', '.join(formats)}."
    parts = [
        title,
        _wrapped(*_verdict_lines(report), *_one_front_lines(report)),
        _wrapped(*_rate_lines(report)),
        _ranks_table(report),
        _wrapped(*_memory_lines(report)),
        _loss_text(report),
        _simulated_table(report) if with_hbm_table else _wrapped(*_simulated_lines(report)),
    ]
    return "\n\n".join(filter(None, parts))


def _verdict_lines(report: Report) -> list[str]:
    memory = report["memory"]
    lines = [f"It {_result(memory, memory['hosts'])}"]
    if memory["fits"]:
        return lines
    if overfull := [number for number, rank in enumerate(memory["ranks"]) if _beside_experts(rank) > rank["limit"]]:
        rank, host = memory["ranks"][overfull[0]], report["hosts"][overfull[0]]
        lines.append(
            f"Even without experts, rank {overfull[0]} needs {_size(_beside_experts(rank))}, and host {host} has "
            f"{_size(rank['limit'])} for it."
        )
        sizes = [each["memory"] for each in memory["hosts"]]
        if report["fronts"] and rank["dense"] and max(sizes[host:]) > sizes[host]:
            lines[-1] += " The first ranks have the dense weights, so list the largest hosts first."
    if memory["fits_without_caps"]:
        lines.append("It would fit without --expert-memory.")
    if report["train"]:
        return [*lines, "With --lora RANK in place of --train it needs less, and the weights may be packed."]
    return [*lines, _would_fit(memory)]


def _one_front_lines(report: Report) -> list[str]:
    one, memory = report["with_one_front"], report["memory"]
    if one is None or (memory["fits"] and len(memory["ranks"]) == 1):
        return []
    formats = f" {_would_fit(one)}" * (one["would_fit"] != memory["would_fit"] and not one["fits"])
    return [
        "Here every rank has the dense weights, as in from_pretrained. With --fronts 1, which is the default of "
        f"fluidic serve, it {_result(one, memory['hosts'])}{formats}"
    ]


def _result(verdict: Report, hosts: list[Report]) -> str:
    needed, missing = _size(verdict["needed"]), _size(verdict["missing"])
    fits = f"fits, and needs {needed} in all" if verdict["fits"] else f"does not fit: {missing} of {needed} are missing"
    return f"{fits}. {_fewest(verdict, hosts)}".rstrip()


def _fewest(verdict: Report, hosts: list[Report]) -> str:
    fewest = verdict["fewest_hosts"]
    if all(host == hosts[0] for host in hosts):
        return f"The fewest such hosts that hold it: {fewest}." if fewest else "No number of hosts is enough."
    if fewest is None:
        return "More hosts like the last would not help."
    if fewest > len(hosts):
        return f"It takes {fewest - len(hosts)} more like the last host."
    if fewest == len(hosts):
        return ""
    return "The first host alone would hold it." if fewest == 1 else f"The first {fewest} hosts would hold it."


def _would_fit(verdict: Report) -> str:
    choices = [
        " ".join(f"--{keyword.replace('_', '-')} {value}" for keyword, value in keywords.items())
        for keywords in verdict["would_fit"]
    ]
    return f"It would fit with {', or with '.join(choices)}." if choices else "No --quantize format would fit."


def _rate_lines(report: Report) -> list[str]:
    if (rate := report["rate"]) is None:
        return []
    seconds, read = rate["seconds"], rate["bytes"]
    whole, is_spread = sum(seconds.values()), len(rate["bandwidth"]) > 1
    exchange = f", and {_time(seconds['exchange'])} between ranks" * (seconds["exchange"] > 0)
    notes = []
    if is_spread and report["memory"]["fewest_hosts"] == 1 and len(report["hosts"]) == len(rate["bandwidth"]):
        alone = seconds["dense"] + read["experts"] / rate["bandwidth"][0]
        notes += [f"The first host alone would be faster, at {_rounded(1 / alone)} tokens a second."] * (alone < whole)
    if rate["measured"]:
        alike = ", and all hosts were taken to be like it" * is_spread
        speed = _size(rate["bandwidth"][0])
        notes.append(f"This machine's CPU reads these experts at {speed}/s{alike}. For others, pass --bandwidth.")
    if is_spread:
        notes.append(
            f"The network was taken to carry {rate['network'] * 8e-9:g} Gbit/s (--network), with a round trip of "
            f"{_time(rate['latency'])} (--latency)."
        )
    return [
        f"One sequence gets about {_rounded(rate['tokens_per_second'])} tokens a second, at a short context.",
        f"A token takes {_time(whole)}: {_time(seconds['dense'])} for the dense weights, "
        f"{_time(seconds['experts'])} for the experts{exchange}.",
        f"The dense weights are {read['dense'] / sum(read.values()):.0%} of the {_size(sum(read.values()))} that it "
        f"reads, and {seconds['dense'] / whole:.0%} of its time. More hosts do not speed them up, so the limit is "
        f"{_rounded(rate['dense_limit'])} tokens a second.",
        *notes,
    ]


def _ranks_table(report: Report) -> str:
    ranks = list(zip(report["hosts"], report["memory"]["ranks"], report["experts"], strict=True))
    columns = {"dense": "dense", "kv_cache": "cache", "experts": "experts", "process": "process"}
    columns = {key: name for key, name in columns.items() if key != "kv_cache" or report["context"]}
    columns |= {"total": "needs", "limit": "may have"}
    rows = [
        [str(rank), str(host), *(_size(sizes[key]) if sizes[key] else "-" for key in columns), _runs(held)]
        for rank, (host, sizes, held) in enumerate(ranks[:_LISTED_RANKS])
    ]
    text = table([["rank", "host", *columns.values(), "which experts"], *rows])
    return text + f"\nand {len(ranks) - _LISTED_RANKS} more, which --json lists" * (len(ranks) > _LISTED_RANKS)


def _memory_lines(report: Report) -> list[str]:
    memory = report["memory"]
    least, most = (_size(pick(host["reserve"] for host in memory["hosts"])) for pick in (min, max))
    kept = least if least == most else f"{least} to {most}"
    lines = [f"An expert takes {_size(memory['per_expert'])}. Each host keeps {kept} for its system (--reserve)."]
    if report["context"]:
        lines.append(f"Dense weights come with {_size(memory['kv_cache'])} of KV cache for {report['context']} tokens.")
    if report["train"] or report["lora"]:
        trained = "the weights'" if report["train"] else f"adapters of rank {report['lora']} with their"
        lines.append(f"The sizes include {trained} gradients and AdamW's state. Leave room for a batch's activations.")
    elif not report["context"]:
        lines.append("Leave room for the KV cache, which --context counts.")
    return lines


def _loss_text(report: Report) -> str:
    left = report["a_copy_is_left"]
    ranks, hosts = left["after_any_ranks"], left["after_any_hosts"]
    if ranks:
        on_hosts = f"or any {hosts} of the hosts" if hosts else "but not the host"
        first = f"A copy of every expert is left after losing any {ranks} of the ranks, {on_hosts}."
    else:
        first = "Each expert has one copy."
    fatal, lost = left["not_after_ranks"], left["experts_lost_then"]
    return (
        f"{first}\nLosing rank{'s' * (len(fatal) > 1)} {_runs(fatal)} "
        f"leaves no copy of expert{'s' * (len(lost) > 1)} {_runs(lost)}.\n"
        "Serving then reads them from the checkpoint. Training needs a copy of each, and a majority of the ranks."
    )


def _simulated_table(report: Report) -> str:
    simulated = report["simulated"]
    if not simulated["layer"]:
        return (
            f"No time is simulated: a rank's experts of one layer do not fit into {simulated['stacks']} x "
            f"{simulated['memory']}. Raise --stacks or --hosts."
        )
    rows = [
        [
            str(row["tokens_per_rank"]),
            f"{row['seconds'] * 1e6:.1f} us",
            f"{row['pim_seconds'] * 1e6:.1f} us",
            str(row["most_activations_per_bank"]),
        ]
        for row in simulated["layer"]
    ]
    unpacked = f" The weights count as {report['dtype']} here." * bool(report["formats"]["experts"])
    return (
        "Simulated, not measured: one layer's experts, forward, with random routing and without the exchange.\n"
        f"Each rank has {simulated['stacks']} x {simulated['memory']} and {simulated['flops'] / 1e12:g} TFLOP/s."
        f"{unpacked}\n"
    ) + table([["tokens a rank", "time", "with PIM", "activations of the busiest bank"], *rows])


def _simulated_lines(report: Report) -> list[str]:
    simulated = report["simulated"]
    return [
        f"Simulated, not measured: on {simulated['stacks']} x {simulated['memory']} a rank, a layer's experts take "
        f"{row['seconds'] * 1e6:.1f} us for one token a rank. --hbm shows more."
        for row in simulated["layer"][:1]
    ]


def _beside_experts(rank: Report) -> int:
    return int(rank["total"] - rank["experts"])


def _wrapped(*lines: str) -> str:
    return "\n".join(textwrap.fill(line, _LINE, break_on_hyphens=False) for line in lines)


def _size(count: float) -> str:
    unit, name = next((each for each in ((1e9, "GB"), (1e6, "MB")) if count >= each[0]), (1e3, "kB"))
    return f"{count / unit:.{2 if count < 10 * unit else 1}f} {name}"


def _time(seconds: float) -> str:
    return f"{_rounded(seconds * 1e3)} ms"


def _rounded(value: float) -> str:
    """A prediction is good for two digits at most."""
    return f"{value:.0f}" if value >= 10 else f"{value:.2g}"


def _runs(numbers: tuple[int, ...]) -> str:
    """0, 1, 2, 5 as "0-2, 5"."""
    return ", ".join(f"{first}-{last}" if last > first else str(first) for first, last in runs_in(numbers)) or "none"
