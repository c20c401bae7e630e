"""What the cluster itself sees of markets: traffic, arbitrage, missing books and tick sizes."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from polybus.exchange.catalogue import Observed
from polybus.runtime.messages.reports import Report, TrafficMeter

OPPORTUNITY_HALF_LIFE_SECS = 3600
NEGLIGIBLE_OPPORTUNITIES = 0.02
NEW_RATE_WEIGHT = 0.3
RATE_MEMORY_SECS = 6 * 3600
"""A market dropped for being quiet would otherwise come straight back on the strength of its volume."""
NOTABLE_CHANGE = 1.5
QUIET_RATE = 0.01
BOOKLESS_SECS = 300
"""Longer than the catalogue takes to confirm a closure, which is the usual reason for a missing book."""
REPORT_GAP_SECS = 10
EXCLUDED_SECS = 1800

_NOTHING = Observed()


@dataclass(slots=True)
class _Rate:
    mean: float
    shown: float
    """Trails `mean` in steps, so that noise does not rewrite every score each minute."""
    at: float


class Observations:
    """Methods that can change markets' ranks return their ids."""

    def __init__(self) -> None:
        self._meter = TrafficMeter()
        self._rates: dict[str, _Rate] = {}
        self._watched: set[str] = set()
        self._opportunities: dict[str, float] = {}
        self._updated_at: float | None = None
        self._bookless: dict[str, tuple[float, float]] = {}
        self._excluded_until: dict[str, float] = {}

    def of(self, market: str) -> Observed:
        rate, opportunities = self._rates.get(market), self._opportunities.get(market, 0)
        return Observed(rate.shown if rate else None, opportunities) if rate or opportunities else _NOTHING

    def restore(self, market: str, observed: Observed, now: float) -> None:
        if observed.events_per_sec is not None:
            self._rates[market] = _Rate(observed.events_per_sec, observed.events_per_sec, now)
        if observed.opportunities:
            self._opportunities[market] = observed.opportunities

    def is_bookless(self, market: str) -> bool:
        return market in self._bookless

    def is_excluded(self, market: str) -> bool:
        return market in self._excluded_until

    def exclude(self, market: str, now: float) -> None:
        self._excluded_until[market] = now + EXCLUDED_SECS

    def add_report(self, report: Report, now: float) -> None:
        self._meter.hear(report)
        for market in report.ingestor.bookless if report.ingestor else ():
            self._bookless[market] = self._bookless.get(market, (now, now))[0], now

    def opportunity(self, markets: Iterable[str]) -> None:
        for market in markets:
            self._opportunities[market] = self._opportunities.get(market, 0) + 1

    def review_bookless(self, now: float) -> list[str]:
        self._bookless = {market: seen for market, seen in self._bookless.items() if now - seen[1] < REPORT_GAP_SECS}
        back = [market for market, until in self._excluded_until.items() if until <= now]
        for market in back:
            del self._excluded_until[market]
        lasting = (market for market, (since, _) in self._bookless.items() if now - since >= BOOKLESS_SECS)
        out = [market for market in lasting if market not in self._excluded_until]
        for market in out:
            self.exclude(market, now)
        return back + out

    def update_averages(self, subscribed: Collection[str], now: float) -> list[str]:
        """Take in the time since the last call. A rate counts only for a market subscribed throughout."""
        changed = self._decay(now)
        rates = self._meter.take()
        if rates is not None:
            watched = self._watched.intersection(subscribed)
            changed += [market for market in watched if self._update_rate(market, rates.get(market, 0.0), now)]
        self._watched = set(subscribed)
        for market in [market for market, rate in self._rates.items() if now - rate.at > RATE_MEMORY_SECS]:
            del self._rates[market]
            changed.append(market)
        return changed

    def _update_rate(self, market: str, measured: float, now: float) -> bool:
        rate = self._rates.get(market)
        if rate is None:
            self._rates[market] = _Rate(measured, measured, now)
            return True
        rate.mean, rate.at = rate.mean + NEW_RATE_WEIGHT * (measured - rate.mean), now
        if max(rate.mean, rate.shown) <= NOTABLE_CHANGE * min(rate.mean, rate.shown) + QUIET_RATE:
            return False
        rate.shown = rate.mean
        return True

    def _decay(self, now: float) -> list[str]:
        elapsed = 0 if self._updated_at is None else max(0, now - self._updated_at)
        kept, self._updated_at = 0.5 ** (elapsed / OPPORTUNITY_HALF_LIFE_SECS), now
        changed = list(self._opportunities)
        decayed = ((market, count * kept) for market, count in self._opportunities.items())
        self._opportunities = {market: count for market, count in decayed if count > NEGLIGIBLE_OPPORTUNITIES}
        return changed


CACHE_SECS = 600
"""Twice as long as the catalogue is known to serve an old row."""


class StreamedTick(NamedTuple):
    """A tick size that came from the stream."""

    tick: str
    replaced: str | None
    at: float

    def outranks(self, listed: str, now: float) -> bool:
        """It outranks a row's until the caches have expired and the row has left the old value."""
        return now - self.at < CACHE_SECS or listed == self.replaced
