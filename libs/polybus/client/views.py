"""Books and trades as users see them: every number is a `Decimal`."""

import asyncio
import copy
import time
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from functools import lru_cache
from typing import NamedTuple, Self

from polybus.book import Book
from polybus.book.rewards import reward_terms
from polybus.client.replica import Replica
from polybus.runtime.ports import SystemClock
from polybus.wire import books as wire
from polybus.wire.accounts import Conversion, Fill, Order, Payout
from polybus.wire.books import CLOSED, LIVE, STALE
from polybus.wire.market import Lifecycle, Market
from polybus.wire.prices import PriceGap

_EMPTY = Book()


class Level(NamedTuple):
    """A price, and the number of shares that rest at it."""

    price: Decimal
    size: Decimal


class Depth(NamedTuple):
    """The levels of both sides of a book, each with the best price first."""

    bids: list[Level]
    asks: list[Level]


def is_open(window: Market, now_us: int) -> bool:
    now_ms = now_us // 1000
    has_ended = window.end_ms is not None and now_ms >= window.end_ms
    return now_ms >= (window.start_ms or 0) and not has_ended


@lru_cache(maxsize=4096)
def _level(level: wire.Level) -> Level:
    return Level(Decimal(level[0]), Decimal(level[1]))


class OutcomeBook:
    """The book of one outcome, such as `book["Yes"]`. A price that needs an empty side is None."""

    def __init__(self, market: "MarketBook", token: str) -> None:
        self.market, self.token = market, token

    @property
    def name(self) -> str:
        """Such as `Yes` or `Up`; the token while the market's record is not known."""
        outcomes = self.market.record.outcomes if self.market.record else ()
        return next((outcome.name for outcome in outcomes if outcome.token == self.token), self.token)

    @property
    def status(self) -> str:
        """The status of its market's book."""
        return self.market.status

    @property
    def best_bid(self) -> Level | None:
        """The highest bid, or None if nobody bids."""
        return _level(level) if (level := self._book.bid) else None

    @property
    def best_ask(self) -> Level | None:
        """The lowest ask, or None if nobody asks."""
        return _level(level) if (level := self._book.ask) else None

    @property
    def spread(self) -> Decimal | None:
        """The best ask less the best bid."""
        bid, ask = self.best_bid, self.best_ask
        return ask.price - bid.price if bid and ask else None

    @property
    def midpoint(self) -> Decimal | None:
        """The mean of the best bid and the best ask."""
        bid, ask = self.best_bid, self.best_ask
        return (ask.price + bid.price) / 2 if bid and ask else None

    def depth(self, levels: int | None = None) -> Depth:
        """The best `levels` of each side, or all of them. Raises `ValueError` if `levels` is negative."""
        if levels is not None and levels < 0:
            raise ValueError(f"levels must not be negative, and is {levels}")
        bids = [_level(level) for level in self._book.bid_levels()[:levels]]
        asks = [_level(level) for level in self._book.ask_levels()[:levels]]
        return Depth(bids, asks)

    def total_size(self, levels: int | None = None) -> tuple[Decimal, Decimal]:
        """The shares bid and the shares asked, in the best `levels` of each side or in all."""
        bids, asks = (sum((level.size for level in side), Decimal(0)) for side in self.depth(levels))
        return bids, asks

    def would_score(self, price: Decimal | str, size: Decimal | int | str) -> bool:
        """Whether a resting order of this price and size would score for the market's liquidity rewards now.

        While the midpoint is below 0.10 or above 0.90, the venue also wants an order on the other side.
        """
        terms, midpoint = reward_terms(self.market.record), self.midpoint
        if terms is None or midpoint is None:
            return False
        return terms.order_score(midpoint, Decimal(str(price)), Decimal(str(size))) > 0

    @property
    def _book(self) -> Book:
        return self.market._replica.books.get(self.token) or _EMPTY

    def __repr__(self) -> str:
        bid, ask = (f"{level.price} x {level.size}" if level else "-" for level in (self.best_bid, self.best_ask))
        return f"<{self.name!r} {bid} / {ask}>"


class MarketBook:
    """A market's books, one for each outcome. Index it by an outcome's name, token or position.

        if book.live:
            print(book["Yes"].best_bid, book[1].depth(5))

    It goes on changing between `await`s while its feed is open, and `copy` gives one that does not. An outcome that
    the market does not have raises `KeyError`.
    """

    def __init__(
        self,
        market: str,
        replica: Replica,
        connected: Callable[[], bool],
        record: Market | None,
        now_us: Callable[[], int] = SystemClock.wall_us,
        now: Callable[[], float] = time.monotonic,
    ) -> None:
        self.market = market
        """The condition id."""
        self.record = record
        """None only while the catalogue does not answer."""
        self._replica = replica
        self.catch_up: Callable[[], None] | None = None
        """In a backtest, the levels are always current, and this brings the rest of the replica up to them."""
        self._connected, self._now_us, self._now = connected, now_us, now
        self._fixed_status: str | None = None
        self._outcomes: tuple[Market | None, list[OutcomeBook]] = None, []  # with the record that they are of
        self._awaited: asyncio.Future[Market | None] | None = None

    @property
    def replica(self) -> Replica:
        if self.catch_up:
            self.catch_up()
        return self._replica

    @property
    def slug(self) -> str:
        """The market's name in the venue's URLs, or its condition id while the record is not known."""
        return self.record.slug if self.record else self.market

    @property
    def status(self) -> str:
        """`live`, `suspect`, `stale` or `closed`. A book that is not live keeps its last levels.

        It is judged as it is read, so it is right even in a program that has blocked its event loop.
        """
        if self._fixed_status:
            return self._fixed_status
        replica = self._replica
        in_touch = self._now() - replica.heard <= replica.heartbeat_secs and self._connected()
        return replica.status if in_touch or replica.status == CLOSED else STALE

    @property
    def live(self) -> bool:
        """Whether the book can be trusted now. Check it before acting on a price."""
        return self.status == LIVE

    @property
    def age(self) -> float:
        """Seconds since a change last reached us. A quiet market can be old and live."""
        return self._now() - self.replica.changed

    @property
    def seconds_left(self) -> float | None:
        """Until the market's end, on `Client.now_us`; 0 after it. None if it has no known end."""
        if self.record is None or self.record.end_ms is None:
            return None
        return max(0.0, (1000 * self.record.end_ms - self._now_us()) / 1e6)

    @property
    def tick_size(self) -> Decimal | None:
        """The step between prices. None while the record is not known."""
        return Decimal(self.record.tick_size) if self.record else None

    @property
    def min_order_size(self) -> Decimal | None:
        """The fewest shares that a resting order may have. None while the record is not known."""
        return Decimal(self.record.min_order_size) if self.record else None

    @property
    def price_to_beat(self) -> Decimal | None:
        """Of an up-or-down window. None until it opens, and while it is not known."""
        return Decimal(self.record.price_to_beat) if self.record and self.record.price_to_beat else None

    @property
    def source(self) -> str:
        """`venue`, `sim` or `replay`."""
        return self._replica.source

    @property
    def epoch(self) -> int:
        """It rises when the cluster starts the book afresh. Values of `seq` compare only within one epoch."""
        return self.replica.epoch

    @property
    def seq(self) -> int:
        """The number of this state within its `epoch`."""
        return self.replica.seq

    @property
    def event_ms(self) -> int:
        """The venue's time of the last change, in milliseconds since 1970."""
        return self.replica.event_ms

    @property
    def verified_ms(self) -> int | None:
        """The venue's time up to which a check has confirmed the book. None in a top, and while there is no book."""
        return self.replica.verified_ms

    @property
    def outcomes(self) -> list[OutcomeBook]:
        """The book of each outcome, in the venue's order."""
        if self.record is None:
            return [OutcomeBook(self, token) for token in self.replica.books]
        if self._outcomes[0] is not self.record:
            self._outcomes = self.record, [OutcomeBook(self, token) for token in self.record.tokens]
        return self._outcomes[1].copy()

    def __getitem__(self, key: str | int) -> OutcomeBook:
        outcomes = self.outcomes
        if isinstance(key, int):
            return outcomes[key]
        for outcome in outcomes:
            if key == outcome.token or key.casefold() == outcome.name.casefold():
                return outcome
        raise KeyError(f"{self.slug} has no outcome {key!r}, only {[outcome.name for outcome in outcomes]}")

    def copy(self) -> Self:
        """The books and the status as they are now."""
        frozen = copy.copy(self)
        frozen._outcomes, frozen.catch_up = (None, []), None
        frozen._fixed_status, frozen._replica = self.status, copy.copy(self.replica)
        frozen.replica.books = {
            token: Book(book.bids.items(), book.asks.items()) for token, book in self.replica.books.items()
        }
        return frozen

    def await_record(self, secs: float) -> None:
        """Its record is being fetched: make `described` wait for it, for `secs` at the most."""
        loop = asyncio.get_running_loop()
        self._awaited = loop.create_future()
        loop.call_later(secs, self.stop_awaiting_record)

    def stop_awaiting_record(self) -> None:
        if self._awaited:
            self._awaited.set_result(self.record)
            self._awaited = None

    async def described(self) -> None:
        """A copy made while the record was being fetched gets it here."""
        if awaited := self._awaited:
            record = await asyncio.shield(awaited)
            self.record = self.record or record

    def __repr__(self) -> str:
        return f"<{self.slug!r} {self.status} ({self.source}) {self.outcomes}>"


@dataclass(frozen=True, slots=True)
class Trade:
    """A trade by anyone on the venue. Its `side` is the taker's."""

    source: str
    id: str
    market: str
    token: str
    outcome: str
    price: Decimal
    size: Decimal | None
    side: str
    event_ms: int
    recv_us: int
    tx: str | None = None


@dataclass(frozen=True, slots=True)
class Price:
    """A reference price. Its `kind` is `spot` or `twap`, and its `value` is None before the first tick."""

    source: str
    symbol: str
    kind: str
    window_secs: int
    provider: str
    value: Decimal | None
    status: str
    reason: str | None
    epoch: int
    seq: int
    event_ms: int

    @property
    def live(self) -> bool:
        """Whether the price is current. Check it before using `value`."""
        return self.status == LIVE


@dataclass(frozen=True, slots=True)
class Gap:
    """Messages may be missing at this point of a stream."""

    reason: str
    """`disconnected`, `overflow` (the stream was not read fast enough), `unreadable`, or the cluster's own reason."""
    market: str | None = None
    """None for any market of the stream."""
    from_ms: int | None = None
    to_ms: int | None = None


@dataclass(frozen=True, slots=True)
class MarketChange:
    """A lifecycle message, such as `subscribed`, `window_open`, `price_to_beat`, `tick_size` or `resolved`."""

    type: str
    market: str
    slug: str
    tick_size: Decimal
    payouts: dict[str, Decimal] | None
    """What a share pays, by outcome's name, once the result is final."""
    record: Market

    @property
    def price_to_beat(self) -> Decimal | None:
        """The price that an up-or-down window opened at, once it is known."""
        return Decimal(self.record.price_to_beat) if self.record.price_to_beat else None

    @classmethod
    def of(cls, message: Lifecycle) -> Self:
        record, final = message.record, message.record.final_payouts()
        payouts = {each.name: Decimal(final.get(each.token, 0)) for each in record.outcomes} if final else None
        return cls(message.type, record.market, record.slug, Decimal(record.tick_size or 0), payouts, record)


@dataclass(frozen=True, slots=True)
class Timer:
    """A tick of the timer of `Feed.events`. `at_us` is the multiple of `timer_secs` that it stands for."""

    at_us: int


FeedEvent = MarketBook | Trade | Price | PriceGap | MarketChange | Order | Fill | Payout | Conversion | Timer | Gap
