from itertools import pairwise

import pytest

from polybus.runtime.cluster.membership import TICK_SECS
from polybus.worker.timers import Heartbeats

START = 1234.567


class Quiet:
    """Notes when it is asked to publish. Only `book_sent_at` can be kept fresh by a test."""

    def __init__(self, clock):
        self.clock, self.removed = clock, False
        self.book_sent_at = self.top_sent_at = START
        self.books, self.tops = [START], [START]

    def publish_heartbeats(self, silent_since):
        if self.book_sent_at <= silent_since:
            self.book_sent_at = self.clock.now
            self.books.append(self.clock.now)
        if self.top_sent_at <= silent_since:
            self.top_sent_at = self.clock.now
            self.tops.append(self.clock.now)


class Bench:
    def __init__(self, markets, heartbeat_secs=5):
        self.now, self.heartbeats = START, Heartbeats(heartbeat_secs)
        self.markets = [Quiet(self) for _ in range(markets)]
        for market in self.markets:
            self.heartbeats.watch(market)

    def run(self, secs):
        for _ in range(round(secs / TICK_SECS)):
            self.now += TICK_SECS
            self.heartbeats.send(self.now)


def silences(times):
    return [later - earlier for earlier, later in pairwise(times)]


@pytest.mark.parametrize("heartbeat_secs", [0.5, 5, 60])
def test_a_quiet_market_publishes_just_before_half_the_heartbeat_is_over(heartbeat_secs):
    bench = Bench(1, heartbeat_secs)
    bench.run(10 * heartbeat_secs)
    (market,) = bench.markets
    assert len(market.books) > 20 and market.tops == market.books
    assert all(-2.01 * TICK_SECS < secs - heartbeat_secs / 2 <= 1e-9 for secs in silences(market.books))


def test_a_busy_subject_gets_no_heartbeat_and_a_removed_market_none_at_all():
    bench = Bench(2)
    busy, removed = bench.markets
    removed.removed = True
    for _ in range(10):
        bench.run(1)
        busy.book_sent_at = bench.now
    assert busy.books == removed.books == removed.tops == [START]
    assert len(busy.tops) == 5


def test_markets_that_came_together_are_spread_out_and_none_falls_silent():
    bench = Bench(5000)
    bench.run(20)
    moments = [at for market in bench.markets for at in market.books[1:]]
    assert max(map(moments.count, set(moments))) < 500
    assert max(max(silences([*market.books, bench.now])) for market in bench.markets) < 3.5


def test_after_a_stall_a_market_publishes_at_once_and_only_once():
    bench = Bench(1)
    bench.now += 3600
    bench.run(1)
    assert silences(bench.markets[0].books) == [pytest.approx(3600 + TICK_SECS)]
