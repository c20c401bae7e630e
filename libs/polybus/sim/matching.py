"""The matching engine: holds the true books, and publishes each change to them."""

import random
from collections import deque
from collections.abc import Callable
from decimal import Decimal

from polybus.runtime.config.sim import SimSettings
from polybus.sim import frames
from polybus.sim.book import (
    ASK,
    BID,
    CENT,
    ONE,
    PRICE_TEXT,
    TRADES_KEPT,
    History,
    LevelChange,
    TrueBook,
    TrueTrade,
    beyond,
    mirror,
)
from polybus.sim.catalogue import SimCatalogue, SimMarket, digest
from polybus.sim.channel import Channel
from polybus.sim.faults import Faults
from polybus.sim.frames import SIDE_TEXT, Frame
from polybus.sim.numbering import SequenceCounters
from polybus.sim.timeline import Timeline

ANNOUNCE_DELAY_MS = 30
"""How long a trade's price or a new tick is in REST before its own event is sent."""

LONG_BURST = 100
CHANGES_PER_EVENT = 500
"""How a burst of more than `LONG_BURST` changes is packed. In any other, each change is an event."""


class MatchingEngine:
    """Holds the books. Change one, then `commit` it: all of its changes become one burst."""

    def __init__(self, settings: SimSettings, timeline: Timeline, catalogue: SimCatalogue, faults: Faults) -> None:
        self.books: dict[str, TrueBook] = {}
        self.numbering = SequenceCounters(settings, faults)
        self.channel = Channel(timeline, catalogue, faults, self.numbering, self.opening_book, settings.quirks)
        self.history = History() if settings.history else None
        self.trades: deque[TrueTrade] = deque(maxlen=TRADES_KEPT)
        self.events = 0
        """Book events and trades so far, whether or not a socket was listening."""
        self.on_change: Callable[[TrueBook], None] = lambda book: None
        self.on_trade: Callable[[TrueBook, int, int, Decimal], None] = lambda book, side, price, size: None
        self.on_remove: Callable[[SimMarket], None] = lambda market: None
        self.on_clear: Callable[[SimMarket], None] = lambda market: None
        self._timeline = timeline
        self._catalogue = catalogue
        self._settings = settings
        self._random = random.Random(f"floor {settings.seed}")

    def add(self, book: TrueBook) -> None:
        book.unsent.clear()
        book.published_top = book.top()
        self._stamp(book, book.changed_ms)
        self.books[book.market.id] = book
        if self.history:
            self.history.record(book)

    def remove(self, market: SimMarket) -> None:
        self.books.pop(market.id, None)
        self.on_remove(market)
        self.numbering.forget_market(market)
        if self.history:
            self.history.end(market.id)

    def book(self, market: SimMarket) -> TrueBook | None:
        """A market's book, if it has one. Those of the catalogue's tail are made on first use."""
        if market.id not in self.books and market.number in self._catalogue.tail.numbers:
            self.add(resting_book(market))
        return self.books.get(market.id)

    def opening_book(self, market: SimMarket, outcome: int) -> Frame | None:
        book = self.book(market)
        return self._snapshot(book, outcome, with_tick=self._settings.opening_tick_size) if book else None

    def rest_book(self, book: TrueBook, outcome: int) -> str:
        at_reply = self._settings.rest_timestamp == "reply"
        return book.summary(outcome, self._timeline.timestamp if at_reply else book.changed_ms)

    def commit(self, book: TrueBook) -> None:
        """Stamp the book's unsent changes with the time, and send them."""
        changes, book.unsent = book.unsent, []
        if not changes:
            return
        self._stamp(book, self._timeline.timestamp)
        self._send_burst(book, [change for change in changes if not self._gets_no_delta(book, change)] or changes[:1])
        self._publish_top(book)
        self.on_change(book)

    def commit_unannounced(self, book: TrueBook, ms: int) -> None:
        """Stamp the book's unsent changes with `ms`, and send nothing."""
        book.unsent.clear()
        self._stamp(book, ms)
        if self.history:
            self.history.record(book)

    def commit_trade(self, book: TrueBook, side: int, price: int, size: str, fills: int = 1) -> None:
        """Commit the changes of a trade against `side`, and a moment later announce `fills` trades of `size`."""
        self.on_trade(book, side, price, Decimal(size) * fills)
        market, outcome = book.market, self._random.getrandbits(1)
        price = mirror(price, outcome)
        book.last_trade = f"{price / ONE:.3f}"
        self.commit(book)
        hashes = [f"0x{digest(market.id, self._timeline.ms, self.events + fill)}" for fill in range(fills)]
        self.events += fills

        def announce() -> None:
            if market.id in self.books:
                token, taker, ms = market.tokens[outcome], SIDE_TEXT[1 - (side ^ outcome)], self._timeline.timestamp
                trades = [TrueTrade(market.id, token, PRICE_TEXT[price], size, taker, ms, tx) for tx in hashes]
                self.trades += trades
                with_hash = self._settings.transaction_hashes
                self.channel.publish(market.id, [frames.last_trade_price(each, with_hash=with_hash) for each in trades])

        self._timeline.after(ANNOUNCE_DELAY_MS, announce)
        self._follow_with_books(book)

    def send_books(self, book: TrueBook) -> None:
        """Send both outcomes' books unprompted."""
        self.events += 2
        self.channel.publish(book.market.id, self._snapshots(book))

    def change_tick(self, book: TrueBook, tick: int) -> None:
        market, old = book.market, book.tick
        book.tick = tick

        def announce() -> None:
            ms = self._timeline.timestamp
            self.channel.publish(market.id, [frames.tick_size_change(market, t, old, tick, ms) for t in market.tokens])

        self._timeline.after(ANNOUNCE_DELAY_MS, announce)

    def _gets_no_delta(self, book: TrueBook, change: LevelChange) -> bool:
        """A consumed level gets no delta when the burst's best prices give it away."""
        return self._settings.quirks and change.taken and beyond(change.side, change.price, book.best(change.side))

    def _stamp(self, book: TrueBook, ms: int) -> None:
        book.changed_ms = ms
        if self._settings.hashes:
            first, second = (digest(token, ms, self.events, book.hashes)[:40] for token in book.market.tokens)
            book.hashes = first, second

    def _send_burst(self, book: TrueBook, changes: list[LevelChange]) -> None:
        market, ms = book.market, book.changed_ms
        size = CHANGES_PER_EVENT if len(changes) > LONG_BURST else 1
        burst = [changes[start : start + size] for start in range(0, len(changes), size)]
        self.events += len(burst)
        order = self._random.getrandbits(len(burst))
        if self.history:
            self.history.record_burst(book, burst)
        if market.id in self.channel.listeners:
            distinct = len({(change.side, change.price) for change in changes}) == len(changes)
            events = [self.numbering.stamp(market.id, each, ms) for each in frames.price_changes(book, burst, order)]
            self.channel.publish(market.id, events, repeatable=distinct)
        else:
            for each in burst:
                self.numbering.count(market.id, market.tokens * len(each), ms)

    def _publish_top(self, book: TrueBook) -> None:
        before, book.published_top = book.published_top, book.top()
        if before != book.published_top and book.market.id in self.channel.listeners:
            self.channel.publish(book.market.id, [frames.best_bid_ask(book, outcome) for outcome in (0, 1)])

    def _snapshot(self, book: TrueBook, outcome: int, *, with_tick: bool = False) -> Frame:
        frame = frames.snapshot(book, outcome, with_tick=with_tick)
        return self.numbering.stamp(book.market.id, frame, book.changed_ms)

    def _snapshots(self, book: TrueBook) -> list[Frame]:
        if book.market.id not in self.channel.listeners:
            return []
        return [self._snapshot(book, outcome) for outcome in (0, 1)]

    def _follow_with_books(self, book: TrueBook) -> None:
        """Most trades are followed by unprompted books, and a few of those are overtaken by later deltas."""
        chance, taken_ms = self._random.random(), book.changed_ms
        if chance < 0.7:
            self.send_books(book)
        elif chance < 0.8 and self._settings.quirks:
            late = self._snapshots(book)

            def send_if_overtaken() -> None:
                if book.changed_ms > taken_ms:
                    self.channel.publish(book.market.id, late)

            self._timeline.after(ANNOUNCE_DELAY_MS, send_if_overtaken)


def resting_book(market: SimMarket) -> TrueBook:
    """The unchanging book of a market in the catalogue's tail. Without volume, it has no orders."""
    book = TrueBook(market, CENT, market.listed_ms)
    if market.volume_24h:
        bid = (5 + market.number * 37 % 80) * CENT
        book.place(BID, bid, "100")
        book.place(ASK, bid + 4 * CENT, "100")
    return book
