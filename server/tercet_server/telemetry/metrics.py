"""Prometheus metrics. No label holds a client's text, so the number of series is bounded."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from functools import partial
from itertools import accumulate

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from tercet_engine import Statistics

_ReadStatistics = Callable[[], Mapping[str, Statistics]]  # by model

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
_TOKENS = [digit * 10**power for power in range(6) for digit in (1, 2, 5)]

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
_FOR_GATEWAYS: dict[str, tuple[str, Callable[[Statistics], float]]] = {
    "num_requests_running": ("Replies being computed.", lambda its: its.running),
    "num_requests_waiting": ("Replies in the queue.", lambda its: its.waiting),
    "kv_cache_usage_perc": ("From 0 to 1.", lambda its: its.blocks_held / max(its.blocks_total, 1)),
}


class Metrics(Collector):
    def __init__(
        self, models: Iterable[str], statistics: _ReadStatistics, dropped_logs: Callable[[], int]
    ) -> None:
        self._statistics, self._dropped_logs = statistics, dropped_logs
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)
        counter = partial(Counter, registry=self.registry)
        self.requests = counter("tercet_requests", "Requests ended.", ["model", "outcome"])
        self.key_requests = counter("tercet_key_requests", "Requests ended.", ["key", "outcome"])
        self.key_tokens = counter("tercet_key_tokens", "Tokens of ended requests.", ["key", "kind"])
        seconds = partial(Histogram, labelnames=["model"], registry=self.registry, buckets=_SECONDS)
        self.queue = seconds("tercet_queue_seconds", "From admission to the first step.")
        self.first_token = seconds("tercet_first_token_seconds", "From arrival to the first token.")
        self.whole = seconds("tercet_request_seconds", "From arrival to the end.")
        tokens = partial(seconds, buckets=_TOKENS)
        self.prompt_length = tokens("tercet_request_prompt_tokens", "A request's prompt.")
        self.output_length = tokens("tercet_request_generated_tokens", "A request's replies.")
        self.token_gap = _TokenGaps()
        self.registry.register(self.token_gap)
        for model in models:  # so that each series starts at zero
            self.requests.labels(model, "completed")
            lengths = self.prompt_length, self.output_length
            for histogram in self.queue, self.first_token, self.whole, *lengths:
                histogram.labels(model)
            self.token_gap.observe(model, 0, count=0)

    def collect(self) -> Iterator[Metric]:
        """Read the engines' statistics at each scrape, so that metrics cost a step nothing."""
        loaded = self._statistics()
        for name, field, meaning in _FROM_STATISTICS:
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            family = kind(f"tercet_{name}", meaning, labels=["model"])
            for model_id, statistics in loaded.items():
                family.add_metric([model_id], getattr(statistics, field))
            yield family
        for name, (meaning, read) in _FOR_GATEWAYS.items():
            family = GaugeMetricFamily(f"vllm:{name}", meaning, labels=["model_name"])
            for model_id, statistics in loaded.items():
                family.add_metric([model_id], read(statistics))
            yield family
        meaning = "Log lines that standard error did not take."
        yield CounterMetricFamily("tercet_log_lines_dropped_total", meaning, self._dropped_logs())

    def totals(self, histogram: Collector, models: Container[str]) -> dict[str, float]:
        """The `sum` and the `count` of all that it has seen of these models."""
        totals = {"sum": 0.0, "count": 0.0}
        for family in histogram.collect():
            for sample in family.samples:
                kind = sample.name.rpartition("_")[2]
                if kind in totals and sample.labels["model"] in models:
                    totals[kind] += sample.value
        return totals


class KeyView(Collector):
    """The metrics without the series of other keys, or of the models that this one may not use."""

    def __init__(self, source: Collector, key: str, sees_model: Callable[[str], bool]) -> None:
        self._source, self._key, self._sees_model = source, key, sees_model

    def collect(self) -> Iterator[Metric]:
        for family in self._source.collect():
            own = (s for s in family.samples if s.labels.get("key", self._key) == self._key)
            models = ((s, s.labels.get("model") or s.labels.get("model_name", "")) for s in own)
            family.samples = [sample for sample, model in models if self._sees_model(model)]
            yield family


class _TokenGaps(Collector):
    """A histogram that takes many equal values at once. The library's takes a lock for each."""

    def __init__(self) -> None:
        self._counts: defaultdict[str, list[int]] = defaultdict(lambda: [0] * (len(_SECONDS) + 1))
        self._sums: defaultdict[str, float] = defaultdict(float)

    def observe(self, model: str, seconds: float, count: int) -> None:
        self._counts[model][bisect_left(_SECONDS, seconds)] += count
        self._sums[model] += seconds * count

    def collect(self) -> Iterator[HistogramMetricFamily]:
        meaning, bounds = "Between two tokens of a reply.", [*map(float, _SECONDS), "+Inf"]
        family = HistogramMetricFamily("tercet_token_gap_seconds", meaning, labels=["model"])
        for model, counts in [*self._counts.items()]:
            buckets = zip(map(str, bounds), accumulate(counts), strict=True)
            family.add_metric([model], [*buckets], self._sums[model])
        yield family
