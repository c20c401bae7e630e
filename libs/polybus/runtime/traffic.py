"""Each market's traffic, averaged from the ingestors' reports."""

from collections import Counter, defaultdict

from polybus.runtime.reports import Report


class TrafficMeter:
    """Call `take` regularly: it is what bounds the memory."""

    def __init__(self) -> None:
        self._sums: defaultdict[str, defaultdict[str, float]] = defaultdict(lambda: defaultdict(float))
        self._samples: Counter[str] = Counter()

    def hear(self, report: Report) -> None:
        load = report.ingestor
        # Without a working socket, silence says nothing about the markets.
        if load is None or load.rates is None or not any(shard.covered for shard in load.shards):
            return
        self._samples[report.member] += 1
        sums = self._sums[report.member]
        for market, rate in load.rates.items():
            sums[market] += rate

    def take(self) -> dict[str, float] | None:
        """Events a second since the last call, for markets that had any; None if nothing was reported."""
        if not self._samples:
            return None
        rates: dict[str, float] = {}
        for member, sums in self._sums.items():
            samples = self._samples[member]
            for market, total in sums.items():  # two ingestors report a market while it is handed over
                rates[market] = max(total / samples, rates.get(market, 0))
        self._sums.clear()
        self._samples.clear()
        return rates
