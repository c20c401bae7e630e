"""Ordinary traffic: each book's market maker and takers, and which market acts next."""

import math
import random
from decimal import ROUND_UP, Decimal

from polybus.sim.book import ASK, BID, CENT, MILL, MIN_ORDER_SIZE, ONE, TrueBook, size_text
from polybus.sim.catalogue import SimMarket
from polybus.sim.matching import MatchingEngine
from polybus.sim.timeline import Timeline

AWAY = (-1, 1)
"""For each side, the direction in which its prices get worse."""

MOVE_CHANCE = 0.03
TRADE_CHANCE = 0.04
FINE_TICK_BELOW = 4 * CENT
LEAST_SIZE = Decimal("0.000001")


def _sizes() -> tuple[str, ...]:
    rng = random.Random(0)
    sizes = (Decimal(f"{20 + rng.lognormvariate(5.5, 1.2):.{rng.choice((0, 0, 2, 2, 6))}f}") for _ in range(1024))
    return tuple(map(size_text, sizes))


SIZES = _sizes()


class MarketMaker:
    """Keeps orders on both sides of a band: no bid above `edges[BID]`, and no ask below `edges[ASK]`.

    A single market's band wanders around `home`. A neg-risk member's is moved only by its event.
    """

    __slots__ = ("_engine", "_random", "book", "depth", "edges", "held", "home", "pegged", "step")

    def __init__(
        self, engine: MatchingEngine, rng: random.Random, book: TrueBook, bid: int, ask: int, depth: int
    ) -> None:
        self.book = book
        self.edges = [bid, ask]
        self.home = bid
        self.depth = depth
        self.step = book.tick
        self.held = False
        """Set while a planted arbitrage needs the book left alone."""
        self.pegged = False
        """The band goes straight to `home` when it is two steps away."""
        self._engine = engine
        self._random = rng
        for side in (BID, ASK):
            prices = (self._slot(side, slot) for slot in range(depth))
            book.sides[side].update({price: self.size() for price in prices if 0 < price < ONE})

    def size(self) -> str:
        return SIZES[self._random.getrandbits(10)]

    def act(self) -> None:
        """Do one ordinary thing to the book."""
        chance = self._random.random()
        if chance < TRADE_CHANCE:
            self.trade()
        elif self.pegged and abs(away := self.home - self.edges[BID]) >= 2 * self.step:
            self._shift(up=away > 0)
        elif chance < TRADE_CHANCE + MOVE_CHANCE and not self.book.market.neg_risk:
            self._wander()
        else:
            self.requote()

    def requote(self) -> None:
        """Change a few orders. Now and then one level is set, cancelled and set again in the same burst."""
        rng, book = self._random, self.book
        for _ in range(1 if rng.random() < 0.85 else rng.randint(2, 4)):
            side = rng.getrandbits(1)
            price = self._slot(side, int(rng.random() ** 2 * self.depth))
            if not 0 < price < ONE:
                price = self.edges[side]
            chance, size = rng.random(), self.size()
            if chance < 0.2 and price in book.sides[side]:
                book.remove(side, price)
                continue
            if chance > 0.99:
                book.place(side, price, size)
                book.remove(side, price)
            book.place(side, price, size)
        self.commit()

    def trade(self, fills: int = 1) -> None:
        """Take part or all of a best level, in equal fills."""
        rng, book = self._random, self.book
        side = rng.getrandbits(1)
        if not book.sides[side]:
            book.place(side, self.edges[side], self.size())
        price = book.best(side)
        resting = Decimal(book.sides[side][price])
        taken = round(resting * rng.randint(5, 60) / 100, 2)
        if rng.random() < 0.3 or min(taken, resting - taken) < MIN_ORDER_SIZE:
            taken = resting
            book.remove(side, price, taken=True)
            if rng.random() < 0.6:
                book.place(1 - side, self.edges[1 - side], self.size())
        else:
            book.place(side, price, size_text(resting - taken))
        self._replenish()
        each = (taken / fills).quantize(LEAST_SIZE, ROUND_UP)
        self._engine.commit_trade(book, side, price, size_text(each), fills)

    def clear_and_rebuild(self) -> None:
        """Empty the book in one burst, and quote the same prices in the next. A held book keeps its sizes too."""
        book = self.book
        levels = [(side, price, size) for side in (BID, ASK) for price, size in book.sides[side].items()]
        for side, price, _ in levels:
            book.remove(side, price)
        self._engine.commit(book)
        for side, price, size in levels:
            book.place(side, price, size if self.held else self.size())
        self._engine.commit(book)

    def move_edge(self, side: int, price: int) -> None:
        """Move one edge of the band, and cancel what is left inside it."""
        self.edges[side] = price
        self.book.cancel_beyond(side, price)

    def commit(self) -> None:
        self._replenish()
        self._engine.commit(self.book)

    def _wander(self) -> None:
        """Move the band by a step, more often towards home the further away it is."""
        self._shift(up=self._random.random() < 0.5 + (self.home - self.edges[BID]) / (20 * self.step))

    def _shift(self, *, up: bool) -> None:
        rng, book = self._random, self.book
        shift, passed = (self.step, ASK) if up else (-self.step, BID)
        bid, ask = self.edges[BID] + shift, self.edges[ASK] + shift
        if bid <= 0 or ask >= ONE:
            return
        if book.tick == CENT and min(ask, ONE - bid) <= FINE_TICK_BELOW:
            self._engine.change_tick(book, MILL)
        price = self.edges[passed]
        size = book.sides[passed].get(price)
        self.edges = [bid, ask]
        if self.pegged and 0 < (furthest := self._slot(passed, self.depth - 1)) < ONE:
            book.place(passed, furthest, self.size())  # or a run in one direction would empty that side
        if size and rng.getrandbits(1):
            # A taker lifts the whole level, and what is left of its order rests there.
            book.place(1 - passed, price, self.size())
            self._replenish()
            self._engine.commit_trade(book, passed, price, size)
        else:
            book.remove(passed, price)
            book.place(1 - passed, price, self.size())
            self.commit()

    def _slot(self, side: int, slot: int) -> int:
        return self.edges[side] + AWAY[side] * slot * self.step

    def _replenish(self) -> None:
        """Keep each side near the band, never empty and no deeper than `depth`."""
        book = self.book
        for side in (BID, ASK):
            levels = book.sides[side]
            if not levels or (book.best(side) - self.edges[side]) * AWAY[side] > 2 * self.step:
                book.place(side, self.edges[side], self.size())
            while len(levels) > self.depth:
                book.remove(side, min(levels) if side == BID else max(levels))


SECOND_BURST_CHANCE = 0.05

LEAST_RATE = 1e-9
"""One event in thirty years. Below it, the wait for the next cannot always be computed."""


class Flow:
    """A Poisson stream of events over some markets. Those early in the list get more of it."""

    def __init__(self, traffic: "Traffic", makers: list[MarketMaker]) -> None:
        self.makers = makers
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
        if self.makers and traffic.timeline.now >= traffic.resume_ms:
            events = traffic.act(self.makers[int(traffic.random.random() ** 2 * len(self.makers))])
        self._schedule(max(1, events))


class Traffic:
    """One flow that markets share, and one for each market that was given a rate of its own."""

    def __init__(self, timeline: Timeline, engine: MatchingEngine, rng: random.Random, rate: float) -> None:
        self.timeline = timeline
        self.random = rng
        self.makers: dict[str, MarketMaker] = {}
        self.paused = False
        self.resume_ms = 0.0
        """No traffic is made before this time. A server that has fallen behind the clock skips ahead with it."""
        self.shared = Flow(self, [])
        self._engine = engine
        self._own: dict[str, Flow] = {}
        self.shared.set_rate(rate)

    def maker(self, market: SimMarket) -> MarketMaker:
        if market.id not in self.makers:
            raise ValueError(f"market {market.slug!r} is not trading")
        return self.makers[market.id]

    def start(self, market: str, *, busiest: bool = False) -> None:
        """Let a market take part in the shared flow, unless it has a rate of its own."""
        if market in self.makers and market not in self._own:
            pool = self.shared.makers
            pool.insert(0 if busiest else len(pool), self.makers[market])

    def remove(self, market: str) -> None:
        maker = self.makers.pop(market)
        maker.held = True
        self._leave(market, maker)

    def set_rate(self, rate: float | None, market: str | None) -> None:
        if rate is not None and not (math.isfinite(rate) and 0 <= rate <= 1_000_000):
            raise ValueError(f"a rate is from 0 to 1,000,000 events a second, not {rate}")
        if market is None:
            self.shared.set_rate(rate or 0)
            return
        maker = self.makers[market]
        self._leave(market, maker)
        if rate is None:
            self.start(market)
        else:
            self._own[market] = Flow(self, [maker])
            self._own[market].set_rate(rate)

    def is_flowing(self, markets: list[SimMarket]) -> bool:
        """Whether all of these markets have traffic, and so may change unasked."""
        return not self.paused and all(self._own.get(market.id, self.shared).rate for market in markets)

    def act(self, maker: MarketMaker) -> int:
        """Let a market act if it may, and return the number of events that made."""
        if self.paused or maker.held:
            return 0
        before = self._engine.events
        maker.act()
        if self.random.random() < SECOND_BURST_CHANCE:
            # A second burst in the same millisecond, so an opening book can fall between the two.
            self.timeline.at(self.timeline.ms + 0.999, lambda: self._second_burst(maker))
            return self._engine.events - before + 1
        return self._engine.events - before

    def _second_burst(self, maker: MarketMaker) -> None:
        if not (self.paused or maker.held):
            maker.requote()

    def _leave(self, market: str, maker: MarketMaker) -> None:
        if flow := self._own.pop(market, None):
            flow.set_rate(0)
        elif maker in self.shared.makers:
            self.shared.makers.remove(maker)
