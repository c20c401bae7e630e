"""The trading floor: the true books, and how each change to one is told to the world."""

import random
from collections import deque

from polybus.runtime.config.sim import SimSettings
from polybus.sim import frames
from polybus.sim.book import ASK, BID, CENT, ONE, PRICE_TEXT, Book, Change, beyond, mirror
from polybus.sim.catalogue import Catalogue
from polybus.sim.channel import Channel
from polybus.sim.faults import Faults
from polybus.sim.frames import SIDE_TEXT, Frame
from polybus.sim.listing import Market, digest
from polybus.sim.timeline import Timeline
from polybus.sim.truth import TRADES_KEPT, History, Trade

ANNOUNCE_DELAY_MS = 30
"""How long a trade's price or a new tick is in the hash before its own event is sent."""


class Floor:
    """Holds the books. Change one, then `commit` it: all of its changes become one burst."""

    def __init__(self, settings: SimSettings, timeline: Timeline, catalogue: Catalogue, faults: Faults) -> None:
        self.books: dict[str, Book] = {}
        self.channel = Channel(timeline, catalogue, faults, self.opening_book, settings.quirks)
        self.history = History() if settings.history else None
        self.trades: deque[Trade] = deque(maxlen=TRADES_KEPT)
        self.events = 0
        """Book events and trades so far, whether or not a socket was listening."""
        self._timeline = timeline
        self._catalogue = catalogue
        self._faults = faults
        self._quirks = settings.quirks
        self._random = random.Random(f"floor {settings.seed}")

    def add(self, book: Book) -> None:
        book.unsent.clear()
        book.told_top = book.top()
        self.books[book.market.id] = book
        if self.history:
            self.history.record(book)

    def remove(self, market: Market) -> None:
        self.books.pop(market.id, None)
        if self.history:
            self.history.end(market.id)

    def book(self, market: Market) -> Book | None:
        """A market's book, if it has one. Those of the catalogue's tail are made on first use."""
        if market.id not in self.books and market.number in self._catalogue.tail.numbers:
            self.add(resting_book(market))
        return self.books.get(market.id)

    def salt(self, market: Market) -> str:
        return "changed" if self._faults.strike("new_hash", market=market.id) else ""

    def opening_book(self, market: Market, outcome: int) -> str | None:
        book = self.book(market)
        return frames.snapshot(book, outcome, self.salt(market), opening=True).text if book else None

    def commit(self, book: Book) -> None:
        """Stamp the book's unsent changes with the time, and send them."""
        changes, book.unsent = book.unsent, []
        if not changes:
            return
        book.changed_ms = self._timeline.ms
        market = book.market
        if self._faults.strike("old_shape", market=market.id):
            salt = self.salt(market)
            self._send_by_token(book, [frames.old_price_change(book, outcome, changes, salt) for outcome in (0, 1)])
        elif announced := [change for change in changes if not self._goes_unsaid(book, change)]:
            self._send_burst(book, announced)
        else:
            self._send_by_token(book, self._snapshots(book))
        self._tell_top(book)

    def commit_as_books(self, book: Book) -> None:
        """Send the whole book in place of its unsent changes."""
        book.unsent.clear()
        book.changed_ms = self._timeline.ms
        self._send_by_token(book, self._snapshots(book))
        self._tell_top(book)

    def commit_trade(self, book: Book, side: int, price: int, size: str) -> None:
        """Commit the changes of a trade against `side`. Its price is in the hash at once and announced later."""
        market, outcome = book.market, self._random.getrandbits(1)
        price = mirror(price, outcome)
        book.last_trade = f"{price / ONE:.3f}"
        self.commit(book)
        self.events += 1
        trade = Trade(
            market=market.id,
            token=market.tokens[outcome],
            price=PRICE_TEXT[price],
            size=size,
            side=SIDE_TEXT[1 - (side ^ outcome)],
            ms=self._timeline.ms + ANNOUNCE_DELAY_MS,
            tx=f"0x{digest(market.id, self._timeline.ms, self.events)}",
        )
        self._timeline.after(ANNOUNCE_DELAY_MS, lambda: self._announce(trade))
        self._follow_with_books(book)

    def change_tick(self, book: Book, tick: int) -> None:
        market, old = book.market, book.tick
        book.tick = tick

        def announce() -> None:
            ms = self._timeline.ms
            self.channel.publish(market.id, [frames.tick_size_change(market, t, old, tick, ms) for t in market.tokens])

        self._timeline.after(ANNOUNCE_DELAY_MS, announce)

    def _goes_unsaid(self, book: Book, change: Change) -> bool:
        """A consumed level gets no delta when the burst's best prices give it away."""
        return self._quirks and change.taken and beyond(change.side, change.price, book.best(change.side))

    def _send_burst(self, book: Book, changes: list[Change]) -> None:
        market = book.market
        self.events += len(changes)
        order = self._random.getrandbits(len(changes))
        if self.history:
            self.history.record_burst(book, changes)
        if market.id in self.channel.listeners:
            distinct = len({(change.side, change.price) for change in changes}) == len(changes)
            burst = frames.price_changes(book, changes, self.salt(market), order)
            self.channel.publish(market.id, burst, repeatable=distinct)

    def _send_by_token(self, book: Book, events: list[Frame]) -> None:
        self.events += 2
        if self.history:
            self.history.record_by_token(book)
        self.channel.publish(book.market.id, events)

    def _tell_top(self, book: Book) -> None:
        told, book.told_top = book.told_top, book.top()
        if told != book.told_top and book.market.id in self.channel.listeners:
            self.channel.publish(book.market.id, [frames.best_bid_ask(book, outcome) for outcome in (0, 1)])

    def _snapshots(self, book: Book) -> list[Frame]:
        if book.market.id not in self.channel.listeners:
            return []
        salt = self.salt(book.market)
        return [frames.snapshot(book, outcome, salt) for outcome in (0, 1)]

    def _follow_with_books(self, book: Book) -> None:
        """Most trades are followed by unprompted books, and a few of those are overtaken by later deltas."""
        chance, taken_ms = self._random.random(), book.changed_ms
        if chance < 0.7:
            self.events += 2
            self.channel.publish(book.market.id, self._snapshots(book))
        elif chance < 0.8 and self._quirks:
            late = self._snapshots(book)

            def send_if_overtaken() -> None:
                if book.changed_ms > taken_ms:
                    self.channel.publish(book.market.id, late)

            self._timeline.after(ANNOUNCE_DELAY_MS, send_if_overtaken)

    def _announce(self, trade: Trade) -> None:
        if trade.market in self.books:
            self.trades.append(trade)
            self.channel.publish(trade.market, [frames.last_trade_price(trade)])


def resting_book(market: Market) -> Book:
    """The unchanging book of a market in the catalogue's tail. Without volume, it has no orders."""
    book = Book(market, CENT, market.listed_ms)
    if market.volume_24h:
        bid = (5 + market.number * 37 % 80) * CENT
        book.place(BID, bid, "100")
        book.place(ASK, bid + 4 * CENT, "100")
    return book
