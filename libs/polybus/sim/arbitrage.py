"""Prices of neg-risk events: free of arbitrage, except where one is planted.

Each member has an anchor, and an event's anchors sum to 1. Bids stay below their anchor and asks above it, so
the bids never sum to 1 and the asks always sum to more, whichever moment each book is taken from.
"""

import math
import random
from collections import deque
from dataclasses import dataclass
from typing import Literal

from polybus.sim.book import ASK, BID, CENT, MILL, ONE, PRICE_TEXT, parse_size
from polybus.sim.catalogue import SimEvent
from polybus.sim.matching import MatchingEngine
from polybus.sim.timeline import Timeline
from polybus.sim.traffic import AWAY, MarketMaker, Traffic

PlantKind = Literal["no_basket", "yes_basket", "decoy"]

MAX_SKEW_MS = 30_000
"""Books of one event that are no further apart in time than this never show an arbitrage that was not planted."""

MAX_DRIFT_STEPS = 3
PLANTS_KEPT = 10_000


@dataclass(slots=True)
class Plant:
    """A planted basket: `shares` of each leg can be bought at its price. A decoy only looks risk-free."""

    kind: PlantKind
    event: str
    legs: dict[str, str]
    """The price of each token to buy."""
    shares: str
    start_ms: int
    end_ms: int


def opening_anchors(size: int, rng: random.Random) -> tuple[int, list[int]]:
    """A tick and anchors for a new event. The first member is the favourite, which leaves room to plant."""
    tick = CENT if size <= 6 else MILL
    least = 5 * tick
    weights = sorted((rng.uniform(1, 4) for _ in range(size - 1)), reverse=True)
    spare = ONE * rng.uniform(0.52, 0.58) - least * len(weights)
    others = [least + int(spare * weight / sum(weights) / tick) * tick for weight in weights]
    return tick, [ONE - sum(others), *others]


class NegRiskPricer:
    """Moves the anchors of neg-risk events, and plants opportunities in them."""

    def __init__(self, timeline: Timeline, engine: MatchingEngine, traffic: Traffic) -> None:
        self.events: dict[str, SimEvent] = {}
        self.planted: deque[Plant] = deque(maxlen=PLANTS_KEPT)
        self._timeline = timeline
        self._traffic = traffic
        self._engine = engine
        self._random = traffic.random
        self._turn = 0

    def add(self, event: SimEvent) -> None:
        self.events[event.slug] = event
        self._timeline.after(self._random.uniform(0.1, 1) * MAX_SKEW_MS, lambda: self._drift(event, None))

    def plant(self, kind: PlantKind, event: SimEvent | None, secs: float, edge: float, shares: str) -> Plant:
        """Misprice one member, and keep the whole event still for `secs`. `edge` is the profit a share after fees."""
        if not (0 < secs < math.inf and 0 < edge < 1):
            raise ValueError("secs must be positive, and edge between 0 and 1")
        shares = parse_size(shares)
        suitable = [each for each in ([event] if event else self.events.values()) if self._suits(each, kind)]
        if not suitable:
            raise ValueError(f"no open neg-risk event suits a {kind} now")
        event = self._random.choice(suitable)
        makers = self._makers(event)
        side = BID if kind == "no_basket" else ASK
        prices = _mispriced(makers, side, event.tag.fee_rate or 0, edge)
        # The favourite goes last, so the opportunity appears whole.
        for maker, price in reversed(list(zip(makers, prices, strict=True))):
            maker.held = True
            _offer(maker, side, price, shares)
            self._engine.commit(maker.book)
        legs = {
            market.tokens[1 - side]: PRICE_TEXT[price if side == ASK else ONE - price]
            for market, price in zip(event.markets, prices, strict=True)
        }
        plant = Plant(kind, event.slug, legs, shares, self._timeline.ms, int(self._timeline.now + secs * 1000))
        self.planted.append(plant)
        self._timeline.at(plant.end_ms, lambda: self._end_plant(event, side))
        return plant

    def plant_next(self, secs: float) -> None:
        """Plant the two real kinds in turn, where there is an event for them."""
        self._turn += 1
        kinds: list[PlantKind] = ["no_basket"] if self._turn % 2 else ["yes_basket", "no_basket"]
        for kind in kinds:
            try:
                self.plant(kind, None, secs, self._random.uniform(0.02, 0.05), str(self._random.randint(10, 30) * 10))
            except ValueError:
                continue
            return

    def _suits(self, event: SimEvent, kind: PlantKind) -> bool:
        if event.slug not in self.events or self._makers(event)[0].held:
            return False
        return kind == "no_basket" or event.augmented == (kind == "decoy")

    def _makers(self, event: SimEvent) -> list[MarketMaker]:
        return [self._traffic.makers[market.id] for market in event.markets]

    def _end_plant(self, event: SimEvent, side: int) -> None:
        if event.slug in self.events:
            makers = self._makers(event)
            favourite = makers[0]
            favourite.move_edge(side, favourite.edges[side])
            favourite.commit()
            for maker in makers:
                maker.held = False

    def _drift(self, event: SimEvent, moving: tuple[MarketMaker, MarketMaker] | None) -> None:
        """Pass one step of probability from one member to another, in two halves that are `MAX_SKEW_MS` apart.

        First both widen their quotes. Only when no subscriber can still hold the old ones do they close up
        around the new anchors.
        """
        if event.slug not in self.events:
            return
        makers = self._makers(event)
        if not makers[0].held and self._traffic.is_flowing(event.markets):
            if moving:
                _pass_step(*moving, ASK)
            falling, rising = self._random.sample(makers, 2)
            moving = (falling, rising) if _may_drift(falling, -1) and _may_drift(rising, 1) else None
            if moving:
                _pass_step(falling, rising, BID)
        self._timeline.after(MAX_SKEW_MS, lambda: self._drift(event, moving))


def _may_drift(maker: MarketMaker, direction: int) -> bool:
    return abs(maker.edges[BID] + direction * maker.step - maker.home) <= MAX_DRIFT_STEPS * maker.step


def _pass_step(falling: MarketMaker, rising: MarketMaker, falling_side: int) -> None:
    for maker, side, direction in ((falling, falling_side, -1), (rising, 1 - falling_side, 1)):
        maker.move_edge(side, maker.edges[side] + direction * maker.step)
        maker.commit()


def _mispriced(makers: list[MarketMaker], side: int, fee_rate: float, edge: float) -> list[int]:
    """YES prices on `side` that clear `edge` after fees: the favourite's moves, and the rest stay at their edges."""
    prices = [maker.edges[side] for maker in makers]
    step = makers[0].step
    while step < prices[0] < ONE - step:
        fees = sum(fee_rate * price / ONE * (1 - price / ONE) for price in prices)
        if (1 - sum(prices) / ONE) * AWAY[side] - fees >= edge:
            return prices
        prices[0] -= AWAY[side] * step
    raise ValueError(f"the event's prices leave no room for an edge of {edge}")


def _offer(maker: MarketMaker, side: int, price: int, shares: str) -> None:
    """Make `price` the best on its side, and move the other side out of the way."""
    book, other = maker.book, 1 - side
    clear = price + AWAY[other] * maker.step
    book.cancel_beyond(other, clear)
    if not book.sides[other]:
        book.place(other, clear, maker.size())
    book.place(side, price, shares)
