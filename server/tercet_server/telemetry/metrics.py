"""Prometheus metrics. No label holds a client's text, so the number of series is bounded."""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tercet_engine import Statistics

_ReadStatistics = Callable[[], Mapping[str, Statistics]]  # by model

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)

_FROM_STATISTICS = [  # the metric, its field in the engine's statistics, and its help
    ("requests_running", "running", "Replies being computed."),
    ("requests_waiting", "waiting", "Replies in the queue."),
    ("kv_blocks", "blocks_total", "Blocks in the KV cache."),
    ("kv_blocks_held", "blocks_held", "KV blocks held by live requests."),
    ("kv_blocks_cached", "blocks_cached", "KV blocks that only the prefix cache keeps."),
    ("steps_total", "steps", "Steps computed."),
    ("prompt_tokens_total", "prompt_tokens", "Prompt tokens taken in."),
    ("cached_tokens_total", "cached_tokens", "Prompt tokens found in the prefix cache."),
    ("generated_tokens_total", "generated_tokens", "Tokens generated."),
    ("preemptions_total", "preemptions", "Times that a reply was preempted."),
    ("drafted_tokens_total", "drafted_tokens", "Draft tokens of speculative decoding."),
    ("accepted_tokens_total", "accepted_tokens", "Draft tokens that were accepted."),
]


class Metrics:
    def __init__(self, models: Iterable[str], statistics: _ReadStatistics) -> None:
        self.registry = CollectorRegistry()
        self.registry.register(_EngineCollector(statistics))
        ProcessCollector(registry=self.registry)
        self.requests = Counter(
            "tercet_requests", "Requests ended.", ["model", "outcome"], registry=self.registry
        )
        self.queue = self._seconds("queue", "From admission to the first step.")
        self.first_token = self._seconds("first_token", "From arrival to the first token.")
        self.token_gap = self._seconds("token_gap", "Between two tokens of a reply.")
        for model in models:  # so that each series starts at zero
            self.requests.labels(model, "completed")
            for histogram in self.queue, self.first_token, self.token_gap:
                histogram.labels(model)

    def totals(self, histogram: Histogram, models: Container[str]) -> dict[str, float]:
        """The `sum` and the `count` of all that it has seen of these models."""
        totals = {"sum": 0.0, "count": 0.0}
        for family in histogram.collect():
            for sample in family.samples:
                kind = sample.name.rpartition("_")[2]
                if kind in totals and sample.labels["model"] in models:
                    totals[kind] += sample.value
        return totals

    def _seconds(self, name: str, meaning: str) -> Histogram:
        return Histogram(
            f"tercet_{name}_seconds", meaning, ["model"], registry=self.registry, buckets=_SECONDS
        )


class _EngineCollector(Collector):
    """Reads the engines' statistics at each scrape, so that metrics cost a step nothing."""

    def __init__(self, statistics: _ReadStatistics) -> None:
        self._statistics = statistics

    def collect(self) -> Iterator[Metric]:
        loaded = self._statistics()
        for name, field, meaning in _FROM_STATISTICS:
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            family = kind(f"tercet_{name}", meaning, labels=["model"])
            for model_id, statistics in loaded.items():
                family.add_metric([model_id], getattr(statistics, field))
            yield family
