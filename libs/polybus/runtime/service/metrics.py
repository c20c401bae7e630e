"""Prometheus metrics that are read when scraped, so that hot paths only add to plain numbers."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

LATENCY_BOUNDS_MS = (*(tenths / 10 for tenths in range(1, 20)), *range(2, 1001), 2000, 5000)
"""No bucket is wider than a millisecond up to a second, by when a worker calls its books stale."""
EXPORTED_BOUNDS_MS = (
    *(0.1, 0.3, 0.5, 0.7, 1, 1.5),
    *range(2, 11),
    *(12, 15, 20, 25, 30, 35, 40, 50, 60, 75, 100, 150, 200, 300, 500, 1000, 2000, 5000),
)
"""Prometheus keeps a series for each bucket, so it gets only these."""
_BOUNDS_US = [round(bound * 1000) for bound in LATENCY_BOUNDS_MS]

Reading = float | Mapping[Any, float]
"""One number, or a number for each label value (a tuple of them, with several labels)."""


def zeros(*labels: str) -> Counter[str]:
    """A counter whose series exist from the start, so that their first increase shows."""
    return Counter(dict.fromkeys(labels, 0))


class Latency:
    """Counts durations in the buckets of `LATENCY_BOUNDS_MS`, and one beyond them."""

    __slots__ = ("counts", "total_us")

    def __init__(self) -> None:
        self.counts = [0] * (len(_BOUNDS_US) + 1)
        self.total_us = 0

    def add(self, micros: int, times: int = 1) -> None:
        micros = max(micros, 0)  # the clocks of two machines differ
        self.counts[bisect_left(_BOUNDS_US, micros)] += times
        self.total_us += micros * times


def quantile_ms(counts: Sequence[int], share: float) -> float | None:
    """Interpolates within the bucket; None without samples."""
    rank, below = share * sum(counts), 0
    bounds = (0, *LATENCY_BOUNDS_MS, 2 * LATENCY_BOUNDS_MS[-1])
    for index, count in enumerate(counts):
        if count and below + count >= rank:
            return bounds[index] + (bounds[index + 1] - bounds[index]) * (rank - below) / count
        below += count
    return None


class Metrics:
    """Names get the prefix `polybus_`, and counters the suffix `_total`. Label values must be few: never a market."""

    def __init__(self) -> None:
        self._families: list[Callable[[], Metric]] = []
        self._registry = CollectorRegistry()
        ProcessCollector(registry=self._registry)
        self._registry.register(self)

    def gauge(self, name: str, about: str, read: Callable[[], Reading], *labels: str) -> None:
        self._families.append(lambda: _fill(GaugeMetricFamily(f"polybus_{name}", about, labels=labels), read()))

    def counter(self, name: str, about: str, read: Callable[[], Reading], *labels: str) -> None:
        self._families.append(lambda: _fill(CounterMetricFamily(f"polybus_{name}", about, labels=labels), read()))

    def latency(self, stages: Mapping[str, Latency]) -> None:
        def family() -> Metric:
            metric = HistogramMetricFamily("polybus_latency_seconds", "Time spent in each stage", labels=["stage"])
            for stage, latency in stages.items():
                up_to = dict(zip(LATENCY_BOUNDS_MS, accumulate(latency.counts), strict=False))
                buckets = [(f"{bound / 1000:g}", up_to[bound]) for bound in EXPORTED_BOUNDS_MS]
                metric.add_metric([stage], [*buckets, ("+Inf", sum(latency.counts))], latency.total_us / 1e6)
            return metric

        self._families.append(family)

    def collect(self) -> Iterator[Metric]:
        return (family() for family in self._families)

    def render(self) -> bytes:
        return generate_latest(self._registry)


def _fill(metric: GaugeMetricFamily | CounterMetricFamily, reading: Reading) -> Metric:
    values = reading if isinstance(reading, Mapping) else {(): reading}
    for key, value in values.items():
        metric.add_metric([str(part) for part in (key if isinstance(key, tuple) else (key,))], value)
    return metric
