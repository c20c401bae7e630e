"""The books, trades and records of the markets in which the trader has something to do."""

import asyncio
from collections.abc import Callable, Set

import msgspec

from polybus.client import MarketBook
from polybus.client.book_subscriptions import BookSubscriptions
from polybus.client.requests import FAILURES, ask_once
from polybus.runtime.bus.connection import Bus, Subscription
from polybus.runtime.ports import Clock
from polybus.wire import subjects
from polybus.wire.books import TradeMessage
from polybus.wire.catalogue import Found, MarketReply, MarketRequest
from polybus.wire.errors import NOT_READY, UNKNOWN_MARKET, RequestError
from polybus.wire.ids import canonical_id
from polybus.wire.market import Lifecycle, Market
from polybus.wire.replay import SOURCE as REPLAY

KEEP_SECS = 60.0
"""How long a market is followed after the last order in it was asked for."""
WAIT_SECS = 2.0

_decode_trade = msgspec.json.Decoder(TradeMessage).decode


class TradedMarkets:
    """`books.tracker.run` must be running."""

    def __init__(
        self,
        bus: Bus,
        clock: Clock,
        heartbeat_secs: float,
        on_change: Callable[[MarketBook], None],
        on_trade: Callable[[TradeMessage], None],
        on_record: Callable[[Market], None],
        on_end: Callable[[Market], None],
    ) -> None:
        self._bus, self._clock, self._on_trade, self._on_end = bus, clock, on_trade, on_end
        self._on_record = on_record
        self.books = BookSubscriptions(bus, heartbeat_secs, on_change)
        self._records: dict[str, Market] = {}
        self._asked_until: dict[str, float] = {}
        self._trades: dict[str, Subscription] = {}
        bus.subscribe(subjects.lifecycle(), self._on_lifecycle, lambda reason: self._records.clear())

    def follow(self, markets: Set[str]) -> None:
        """These, and those that were lately given to `join`."""
        now = self._clock.now()
        self._asked_until = {market: until for market, until in self._asked_until.items() if now < until}
        self.books.set_markets(markets | self._asked_until.keys())
        followed = self.books.markets
        for market in self._trades.keys() - followed:
            self._bus.unsubscribe(self._trades.pop(market))
            self._records.pop(market, None)
        for market in followed - self._trades.keys():
            self._trades[market] = self._bus.subscribe(subjects.trade(market=market), self._receive_trade)

    def known(self, name: str) -> Market | None:
        """The record of a market that is followed, by its id."""
        return self._records.get(canonical_id(name))

    async def join(self, name: str) -> Market:
        """The market's record, once its book has come or has failed to. Raises `RequestError`."""
        record = self.known(name) or await self.look_up(name)
        market, deadline = record.market, self._clock.now() + WAIT_SECS
        self._records[market], self._asked_until[market] = record, self._clock.now() + KEEP_SECS
        if market not in self._trades:
            self.follow(self.books.markets | {market})
        tracker = self.books.tracker
        while tracker.answered(market) is None and self._clock.now() < deadline:  # noqa: ASYNC110 (it is brief)
            await asyncio.sleep(0.002)
        return self._records.get(market, record)

    async def look_up(self, name: str, timeout: float = WAIT_SECS) -> Market:
        try:
            found = await ask_once(self._bus, subjects.GET_MARKET, MarketRequest(market=name), Found, timeout)
        except RequestError:
            raise
        except FAILURES as error:
            raise RequestError(NOT_READY, f"the catalogue does not answer: {error}") from None
        if not isinstance(found, MarketReply) or found.source == REPLAY:
            raise RequestError(UNKNOWN_MARKET, f"{name!a} is not one market of this cluster")
        return Market(**msgspec.structs.asdict(found))

    def _receive_trade(self, subject: str, payload: bytes, reply: str) -> None:
        if (trade := _decode_trade(payload)).source != REPLAY:
            self._on_trade(trade)

    def _on_lifecycle(self, subject: str, payload: bytes, reply: str) -> None:
        ended = b'"resolved"' in payload or b'"closed"' in payload
        if ended or subject.rpartition(".")[2] in self._records:
            message = msgspec.json.decode(payload, type=Lifecycle)
            if message.source == REPLAY or message.type == "gap":
                return
            if message.market in self._records:
                self._records[message.market] = message.record
                self._on_record(message.record)
            if ended:
                self._on_end(message.record)
