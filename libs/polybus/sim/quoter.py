"""The market maker of one book, and the takers who trade with it."""

import random
from decimal import ROUND_UP, Decimal

from polybus.sim.book import ASK, BID, CENT, MILL, MIN_ORDER_SIZE, ONE, Book, size_text
from polybus.sim.floor import Floor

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


class Quoter:
    """Keeps orders on both sides of a band: no bid above `edges[BID]`, and no ask below `edges[ASK]`.

    A single market's band wanders around `home`. A neg-risk member's is moved only by its event.
    """

    __slots__ = ("_floor", "_random", "book", "depth", "edges", "held", "home", "step")

    def __init__(self, floor: Floor, rng: random.Random, book: Book, bid: int, ask: int, depth: int) -> None:
        self.book = book
        self.edges = [bid, ask]
        self.home = bid
        self.depth = depth
        self.step = book.tick
        self.held = False
        """Set while a planted arbitrage needs the book left alone."""
        self._floor = floor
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
        self._mend()
        each = (taken / fills).quantize(LEAST_SIZE, ROUND_UP)
        self._floor.commit_trade(book, side, price, size_text(each), fills)

    def move_edge(self, side: int, price: int) -> None:
        """Move one edge of the band, and cancel what is left inside it."""
        self.edges[side] = price
        self.book.cancel_beyond(side, price)

    def commit(self) -> None:
        self._mend()
        self.commit_as_it_is()

    def commit_as_it_is(self) -> None:
        self._floor.commit(self.book)

    def _wander(self) -> None:
        """Move the band by a step, more often towards home the further away it is."""
        rng, book = self._random, self.book
        up = rng.random() < 0.5 + (self.home - self.edges[BID]) / (20 * self.step)
        shift, passed = (self.step, ASK) if up else (-self.step, BID)
        bid, ask = self.edges[BID] + shift, self.edges[ASK] + shift
        if bid <= 0 or ask >= ONE:
            return
        if book.tick == CENT and min(ask, ONE - bid) <= FINE_TICK_BELOW:
            self._floor.change_tick(book, MILL)
        price = self.edges[passed]
        size = book.sides[passed].get(price)
        self.edges = [bid, ask]
        if size and rng.getrandbits(1):
            # A taker lifts the whole level, and what is left of its order rests there.
            book.place(1 - passed, price, self.size())
            self._mend()
            self._floor.commit_trade(book, passed, price, size)
        else:
            book.remove(passed, price)
            book.place(1 - passed, price, self.size())
            self.commit()

    def _slot(self, side: int, slot: int) -> int:
        return self.edges[side] + AWAY[side] * slot * self.step

    def _mend(self) -> None:
        """Keep each side near the band, never empty and no deeper than `depth`."""
        book = self.book
        for side in (BID, ASK):
            levels = book.sides[side]
            if not levels or (book.best(side) - self.edges[side]) * AWAY[side] > 2 * self.step:
                book.place(side, self.edges[side], self.size())
            while len(levels) > self.depth:
                book.remove(side, min(levels) if side == BID else max(levels))
