"""A model of a cluster under load, which drives the real governor on a virtual clock."""

import random
from collections import Counter, defaultdict
from functools import cache

from polybus.governor.governor import Governor
from polybus.governor.load import HostResources
from polybus.registry.records import CatalogueSummary
from polybus.runtime.cluster.assignment import partition_of_key
from polybus.runtime.messages.feed import PARTITIONS
from polybus.runtime.service.metrics import Latency
from tests.support.listings import by_id, make_candidate, market_id
from tests.support.reports import ingestor_report, make_report, shard_report, worker_report
from tests.support.settings import make_settings

START = 1_800_000_000
REPORT_SECS = 2
WORKER_EVENTS_PER_SEC = 1000
SAMPLES = 40
HOST = HostResources(cores=8, memory_bytes=2**34)

partition = cache(partition_of_key)


def worker_of(market):
    return f"worker-{partition(market) % 2}"


class World:
    """Two workers that queue like M/M/1 servers. Market 0 is the best, and the last three are followed.

    A scenario changes the public attributes between calls of `run`.
    """

    def __init__(self, seed=1, markets=200, values=None):
        steps = {"governor.scaling.contract_step": 40, "governor.scaling.expand_step": 20}
        self.settings = make_settings({"profile": "production", **steps, **(values or {})})
        self.rng, self.now = random.Random(seed), float(START)
        self.governor = Governor(self.settings, HOST)
        self.candidates = by_id(
            make_candidate(number, 1 - number / (2 * markets), followed=number >= markets - 3)
            for number in range(markets)
        )
        self.followed = {market for market, row in self.candidates.items() if row.followed}
        self.rates = {market: self.rng.uniform(1, 3) for market in self.candidates}
        self.surge = 1.0
        self.memory = lambda worker, markets: 2**26
        self.lag_ms = lambda shard: 20.0
        self.legs = lambda shard: self.settings.connection_pool.connections_per_shard
        self.closes = defaultdict(Counter)
        self.decisions, self.healths = [], []
        self._latency, self._events = defaultdict(Latency), Counter()
        self.offer()

    def offer(self):
        count = len(self.candidates)
        self.governor.offer(self.candidates, CatalogueSummary("venue", "", "sim", count, count), self.now)

    @property
    def held(self):
        return self.governor.planner.held

    @property
    def health(self):
        return self.healths[-1]

    def changes(self):
        return [(each.action, each.reason) for each in self.decisions if each.action != "hold"]

    def run(self, secs):
        for _ in range(secs // REPORT_SECS):
            self.now += REPORT_SECS
            for report in self._reports():
                self.governor.add_report(report, self.now)
            self.healths.append(self.governor.assess(self.now).health)
            if (self.now - START) % 10 == 0 and (decision := self.governor.check(self.now)):
                self.decisions.append(decision)
            assert self.followed <= self.held.keys() and market_id(0) in self.held

    def _reports(self):
        shards = self.governor.planner.shards.shards
        legs = {number: self.legs(number) for number in shards}
        rates = {market: self.surge * self.rates[market] for market, row in self.held.items() if legs[row.shard]}
        yield make_report("discovery")
        yield ingestor_report(
            [self._shard(number, len(shard.markets), legs[number]) for number, shard in shards.items()], rates=rates
        )
        for index in range(2):
            yield self._worker(index, rates)

    def _shard(self, number, markets, legs):
        lag_ms = self.lag_ms(number) + self.rng.uniform(0, 8) if legs else None
        error = None if legs else "HTTP 429"
        return shard_report(number, markets, legs, closes=dict(self.closes[number]), error=error, lag_ms=lag_ms)

    def _worker(self, index, rates):
        name = f"worker-{index}"
        mine = [market for market in self.held if worker_of(market) == name]
        live = [market for market in mine if market in rates]
        rate = sum(rates[market] for market in live)
        busy = rate / WORKER_EVENTS_PER_SEC
        mean_ms = 2 / max(1 - busy, 0.005)
        for _ in range(SAMPLES if live else 0):
            self._latency[name].add(int(1000 * self.rng.expovariate(1 / mean_ms)))
        self._events[name] += int(rate * REPORT_SECS)
        load = {
            "partitions": list(range(index, PARTITIONS, 2)),
            "books": {"live": len(live), "stale": len(mine) - len(live)},
            "followed_live": sorted(self.followed.intersection(live)),
            "events": self._events[name],
            "latency": list(self._latency[name].counts),
        }
        memory = self.memory(name, len(mine))
        return worker_report(name, load, cpu=min(busy, 1), rss_bytes=memory, uptime_secs=self.now - START)
