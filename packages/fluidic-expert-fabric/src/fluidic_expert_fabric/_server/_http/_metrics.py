"""What Prometheus reads, under vLLM's names where it has one."""

from collections.abc import Callable, Iterator
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from fluidic_expert_fabric._server._request import Json

_COUNTERS = {
    "prompt_tokens": "Tokens in prompts",
    "generation_tokens": "Generated tokens",
    "prefix_cache_queries": "Tokens looked up in the cache of prefixes",
    "prefix_cache_hits": "Tokens found in the cache of prefixes",
}
_TIMES = {
    "time_to_first_token": "From a request's arrival to its first token",
    "inter_token_latency": "Between two tokens of a request",
    "e2e_request_latency": "From a request's arrival to its end",
    "request_queue_time": "From a request's arrival to its first step",
    "request_prefill_time": "From a request's first step to its first token",
    "request_decode_time": "From a request's first token to its last",
    "request_time_per_output_token": "A request's mean time between two tokens",
}
_GAUGES = {
    "running": ("vllm:num_requests_running", "Sequences that are in the batch"),
    "waiting": ("vllm:num_requests_waiting", "Sequences that wait for a place or for the cache"),
    "cache_share": ("vllm:kv_cache_usage_perc", "The share of the cache that running sequences hold"),
}
_BUCKETS = [each * 10.0**power for power in range(-3, 3) for each in (1, 2.5, 5)]


class Metrics:
    """`status` gives what /status does."""

    def __init__(self, model: str, status: Callable[[], Json]) -> None:
        self._model, self._status, self._registry = model, status, CollectorRegistry()
        how: Json = {"labelnames": ["model_name"], "registry": self._registry}
        self._observers: dict[str, Callable[[float], None]] = {}
        for name, text in _COUNTERS.items():
            self._observers[name] = Counter(f"vllm:{name}", text, **how).labels(model).inc
        for name, text in _TIMES.items():
            times = Histogram(f"vllm:{name}_seconds", text, buckets=_BUCKETS, **how)
            self._observers[name] = times.labels(model).observe
        ended = Counter("vllm:request_success", "Requests", ["model_name", "finished_reason"], registry=self._registry)
        self._observers |= {reason: ended.labels(model, reason).inc for reason in ("stop", "length")}
        collector: Any = self
        self._registry.register(collector)

    def observe(self, name: str, value: float) -> None:
        self._observers[name](value)

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        status = self._status()
        alive = "fluidic:ranks_alive", "Ranks that are in the job", sum(each["alive"] for each in status["ranks"])
        for name, text, value in *((*names, status[key]) for key, names in _GAUGES.items()), alive:
            (gauge := GaugeMetricFamily(name, text, labels=["model_name"])).add_metric([self._model], value)
            yield gauge
        labels = "model_name", "rank", "expert"
        rows = CounterMetricFamily(
            "fluidic:expert_rows", "Rows that an expert has computed, in all layers", labels=labels
        )
        for rank in status["ranks"]:
            for expert, count in enumerate(rank.get("rows_per_expert", ())):
                if count or expert in rank["experts"]:
                    rows.add_metric([self._model, str(rank["rank"]), str(expert)], count)
        yield rows
