"""Samples the books once a minute, as the venue does, to estimate the accounts' liquidity rewards."""

from collections import defaultdict
from collections.abc import Iterable
from decimal import Decimal
from typing import Final

from polybus.book import Book
from polybus.book.money import MICRO, ONE, ZERO, Offer, round_down, total
from polybus.book.rewards import SAMPLES_A_DAY, reward_terms
from polybus.runtime.pacing import NEVER
from polybus.trading.core import entries
from polybus.trading.core.context import TradingContext
from polybus.trading.core.ledger import Ledger
from polybus.trading.journal import Journal
from polybus.wire.accounts import Order
from polybus.wire.books import LIVE
from polybus.wire.market import Market

MINUTE_US: Final = 60_000_000
Sides = tuple[list[Offer], list[Offer]]
"""Bids and asks of a market's first outcome."""


class RewardSampler:
    def __init__(self, journal: Journal[Ledger], context: TradingContext, *, orders_show_in_book: bool) -> None:
        self._journal, self._state, self._context = journal, journal.ledger.state, context
        self._orders_show_in_book = orders_show_in_book
        self._next_us = (context.now_us() // MINUTE_US + 1) * MINUTE_US

    @property
    def due_us(self) -> int:
        return self._next_us if self._state.open else NEVER

    def advance(self) -> None:
        if (now_us := self._context.now_us()) < self._next_us:
            return
        self._next_us = (now_us // MINUTE_US + 1) * MINUTE_US
        records: dict[str, Market] = {}
        resting = defaultdict[str, list[Order]](list)
        for kept in self._state.open.values():
            if kept.record and kept.order.state in ("open", "partly_filled"):
                records[kept.order.market] = kept.record
                resting[kept.order.market].append(kept.order)
        amounts = defaultdict[str, Decimal](Decimal)
        for market, orders in resting.items():
            book = self._context.book(market)
            if book and book.status == LIVE and (levels := book.books.get(records[market].tokens[0])):
                for account, amount in self._shares_of_pool(records[market], levels, orders).items():
                    amounts[account] += amount
        if amounts:
            self._journal.append(entries.RewardsEstimated(dict(amounts)), urgent=False)

    def _shares_of_pool(self, record: Market, book: Book, orders: list[Order]) -> dict[str, Decimal]:
        """The feed has levels and not makers, so the rest of the book counts as one maker."""
        if (terms := reward_terms(record)) is None or not (book.bids and book.asks):
            return {}
        midpoint = (Decimal(book.best_bid) + Decimal(book.best_ask)) / 2
        own = {
            account: _sides(record, (order for order in orders if order.account == account))
            for account in dict.fromkeys(order.account for order in orders)
        }
        shown_bids, shown_asks = _sides(record, orders if self._orders_show_in_book else ())
        others = terms.score(midpoint, _without(book.bids.items(), shown_bids), _without(book.asks.items(), shown_asks))
        scores = {account: terms.score(midpoint, *sides) for account, sides in own.items()}
        everyone = others + total(scores.values())
        pool = terms.daily_pool / SAMPLES_A_DAY
        return {account: round_down(pool * score / everyone, MICRO) for account, score in scores.items() if score}


def _sides(record: Market, orders: Iterable[Order]) -> Sides:
    """A bid for the second outcome is an ask for the first."""
    bids: list[Offer] = []
    asks: list[Offer] = []
    for order in orders:
        is_first = order.token == record.tokens[0]
        side = bids if is_first == (order.side == "BUY") else asks
        side.append((order.price if is_first else ONE - order.price, order.remaining))
    return bids, asks


def _without(levels: Iterable[tuple[str, str]], own: list[Offer]) -> list[Offer]:
    sizes = {Decimal(price): Decimal(size) for price, size in levels}
    for price, size in own:
        sizes[price] = max(ZERO, sizes.get(price, ZERO) - size)
    return list(sizes.items())
