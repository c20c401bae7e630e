"""The asks of one token that an order can take, and the size at which a set of them earns most."""

import heapq
from collections.abc import Iterator, Sequence
from decimal import Decimal
from functools import lru_cache
from typing import NamedTuple

from polybus.book import MarketView
from polybus.book.money import LOT, ONE, ZERO, Offer, buy, exact, fee_per_share, round_down, round_up
from polybus.wire.arb import Leg
from polybus.wire.books import LIVE

_ENDED = ("closed", "resolved")
# A Decimal is slow to hash the first time, and each price is hashed to look up its fee.
_price = lru_cache(maxsize=16_384)(Decimal)


def tradable(view: MarketView) -> bool:
    """The book is live, the market has not ended, and its fee is known."""
    record = view.record
    return view.status == LIVE and record.fee is not None and record.state not in _ENDED and bool(view.books)


def crossed(view: MarketView) -> bool:
    """A bid at or above the ask would have traded, so such a book is wrong or its market is not matching."""
    return any(book.best_bid >= book.best_ask for book in view.books.values())


class _Segment(NamedTuple):
    """Any whole number of lots up to `until`, and beyond the stretch before, costs `base + unit * size`."""

    until: Decimal
    base: Decimal
    unit: Decimal


class Ladder:
    """One token of a market whose fee is known."""

    def __init__(self, view: MarketView, token: str) -> None:
        record = view.record
        if record.fee is None:
            raise ValueError(f"the fee of {record.slug} is not known")
        if token not in view.books:
            raise ValueError(f"{record.slug} has no book for token {token!r}")
        self.view, self.token, self.fee = view, token, record.fee
        self.min_size = max(LOT, round_up(Decimal(record.min_order_size), LOT))
        self._tick = _price(view.tick_size)

    def offers(self) -> Iterator[Offer]:
        """Best first, as far as a valid limit price reaches and a share costs less than the 1 that it can pay."""
        asks, highest = self.view.books[self.token].asks, 1 - self._tick
        for text in sorted(asks):
            price = _price(text)
            if price > highest or price + fee_per_share(self.fee, price) >= 1:
                return
            if price:
                yield price, Decimal(asks[text])

    def leg(self, size: Decimal) -> Leg | None:
        """None if an order of that size is too small, or larger than the book."""
        purchase = buy(self.offers(), size, self.fee) if size >= self.min_size else None
        if purchase is None:
            return None
        view, record = self.view, self.view.record
        return Leg(
            market=record.market,
            slug=record.slug,
            token=self.token,
            outcome=next(outcome.name for outcome in record.outcomes if outcome.token == self.token),
            fee_schedule=self.fee,
            tick_size=view.tick_size,
            min_order_size=record.min_order_size,
            taker_delay_ms=record.taker_delay_ms,
            epoch=view.epoch,
            seq=view.seq,
            **purchase.leg_fields(self._tick),
        )

    def _segments(self) -> Iterator[_Segment]:
        """From the minimum size on."""
        depth = outlay = ZERO
        covered = self.min_size - LOT
        for price, size in self.offers():
            unit = price + fee_per_share(self.fee, price)
            until = round_down(depth + size, LOT)
            if until > covered:
                yield _Segment(until, outlay - unit * depth, unit)
                covered = until
            depth += size
            outlay += unit * size


@exact
def best_size(ladders: Sequence[Ladder], payout: Decimal = ONE) -> Decimal | None:
    """The most profitable size at which to buy all of `ladders`, if one share of each pays `payout` together."""
    size, taking = _sweep(ladders, per_leg=ZERO, per_set=payout, need_all=True)
    return size if taking else None


@exact
def best_subset(ladders: Sequence[Ladder]) -> tuple[Decimal, list[Ladder]]:
    """The most profitable size and subset, if one share each of any k pays k - 1. No ladders if none profits."""
    return _sweep(ladders, per_leg=ONE, per_set=-ONE, need_all=False)


def _sweep(
    ladders: Sequence[Ladder], *, per_leg: Decimal, per_set: Decimal, need_all: bool
) -> tuple[Decimal, list[Ladder]]:
    """Profit is `slope * size - base` until some ladder starts, ends or changes level, so only those sizes are tried.

    Where ladders are optional, each that can supply a size adds to its profit, as a share costs less than 1.
    """
    walks = [ladder._segments() for ladder in ladders]
    current: dict[int, _Segment] = {}
    ended_at: dict[int, Decimal] = {}
    changes = sorted((ladder.min_size, index) for index, ladder in enumerate(ladders))
    all_started = changes[-1][0] if changes else ZERO
    base, slope = ZERO, per_set
    best_profit = best = ZERO
    while changes:
        size = changes[0][0]
        while changes and changes[0][0] == size:
            index = heapq.heappop(changes)[1]
            if old := current.pop(index, None):
                base, slope = base - old.base, slope - per_leg + old.unit
            if new := next(walks[index], None):
                base, slope = base + new.base, slope + per_leg - new.unit
                current[index] = new
                heapq.heappush(changes, (new.until + LOT, index))
            else:
                ended_at[index] = size
        if not current or (need_all and ended_at):
            break
        if need_all and size < all_started:
            continue
        candidate = changes[0][0] - LOT if slope > 0 else size
        if (profit := slope * candidate - base) > best_profit:
            best_profit, best = profit, candidate
        if slope <= 0 and size >= all_started:  # from here on, levels only get dearer and ladders only end
            break
    return best, [
        ladder for index, ladder in enumerate(ladders) if ladder.min_size <= best < ended_at.get(index, best + LOT)
    ]
