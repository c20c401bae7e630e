"""Ordinary traffic: which market acts next, and when."""

import math
import random

from polybus.sim.floor import Floor
from polybus.sim.listing import Market
from polybus.sim.quoter import Quoter
from polybus.sim.timeline import Timeline

ECHO_CHANCE = 0.05

LEAST_RATE = 1e-9
"""One event in thirty years. Below it, the wait for the next cannot always be computed."""


class Flow:
    """A Poisson stream of events over some markets. Those early in the list get more of it."""

    def __init__(self, traffic: "Traffic", quoters: list[Quoter]) -> None:
        self.quoters = quoters
        self.rate = 0.0
        self._traffic = traffic
        self._generation = 0

    def set_rate(self, rate: float) -> None:
        self.rate = rate
        self._generation += 1
        if rate >= LEAST_RATE:
            self._schedule(1)

    def _schedule(self, events: int) -> None:
        traffic, generation = self._traffic, self._generation
        wait_ms = events * traffic.random.expovariate(self.rate / 1000)
        traffic.timeline.at(max(traffic.timeline.now, traffic.resume_ms) + wait_ms, lambda: self._act(generation))

    def _act(self, generation: int) -> None:
        if generation != self._generation:
            return
        traffic, events = self._traffic, 1
        if self.quoters and traffic.timeline.now >= traffic.resume_ms:
            events = traffic.act(self.quoters[int(traffic.random.random() ** 2 * len(self.quoters))])
        self._schedule(max(1, events))


class Traffic:
    """One flow that markets share, and one for each market that was given a rate of its own."""

    def __init__(self, timeline: Timeline, floor: Floor, rng: random.Random, rate: float) -> None:
        self.timeline = timeline
        self.random = rng
        self.quoters: dict[str, Quoter] = {}
        self.paused = False
        self.resume_ms = 0.0
        """No traffic is made before this time. A server that has fallen behind the clock skips ahead with it."""
        self.shared = Flow(self, [])
        self._floor = floor
        self._own: dict[str, Flow] = {}
        self.shared.set_rate(rate)

    def quoter(self, market: Market) -> Quoter:
        if market.id not in self.quoters:
            raise ValueError(f"market {market.slug!r} is not trading")
        return self.quoters[market.id]

    def start(self, market: str, *, busiest: bool = False) -> None:
        """Let a market take part in the shared flow, unless it has a rate of its own."""
        if market in self.quoters and market not in self._own:
            pool = self.shared.quoters
            pool.insert(0 if busiest else len(pool), self.quoters[market])

    def remove(self, market: str) -> None:
        quoter = self.quoters.pop(market)
        quoter.held = True
        self._leave(market, quoter)

    def set_rate(self, rate: float | None, market: str | None) -> None:
        if rate is not None and not (math.isfinite(rate) and 0 <= rate <= 1_000_000):
            raise ValueError(f"a rate is from 0 to 1,000,000 events a second, not {rate}")
        if market is None:
            self.shared.set_rate(rate or 0)
            return
        quoter = self.quoters[market]
        self._leave(market, quoter)
        if rate is None:
            self.start(market)
        else:
            self._own[market] = Flow(self, [quoter])
            self._own[market].set_rate(rate)

    def is_flowing(self, markets: list[Market]) -> bool:
        """Whether all of these markets have traffic, and so may change unasked."""
        return not self.paused and all(self._own.get(market.id, self.shared).rate for market in markets)

    def act(self, quoter: Quoter) -> int:
        """Let a market act if it may, and return the number of events that made."""
        if self.paused or quoter.held:
            return 0
        before = self._floor.events
        quoter.act()
        if self.random.random() < ECHO_CHANCE:
            # A second burst in the same millisecond, so an opening book can fall between the two.
            self.timeline.at(self.timeline.ms + 0.999, lambda: self._echo(quoter))
            return self._floor.events - before + 1
        return self._floor.events - before

    def _echo(self, quoter: Quoter) -> None:
        if not (self.paused or quoter.held):
            quoter.requote()

    def _leave(self, market: str, quoter: Quoter) -> None:
        if flow := self._own.pop(market, None):
            flow.set_rate(0)
        elif quoter in self.shared.quoters:
            self.shared.quoters.remove(quoter)
