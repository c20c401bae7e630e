"""Turns the lines of a recording back into what a subscriber saw. There is no I/O here, and no clock."""

from collections.abc import Iterable
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from polybus.book import Book, BookState
from polybus.recording.format import ENDINGS, Line, Loss, VenueEvent
from polybus.wire.books import (
    CLOSED,
    LIVE,
    STALE,
    SUSPECT,
    BookMessage,
    Quote,
    Snapshot,
    Status,
    Top,
    TradeMessage,
    Update,
)
from polybus.wire.health import Health
from polybus.wire.ids import canonical_id
from polybus.wire.market import Fee, Lifecycle, Market
from polybus.wire.prices import PriceGap, PriceUpdate


class RecordedMarket(BookState[Book]):
    """One market at a point in a recording. It is a `MarketView`, and gives its state as any book message."""

    def __init__(self, record: Market) -> None:
        super().__init__(record.source, record.market)
        self.record, self.sent_us = record, 0
        self.stated_ms: int | None = None
        """The `verified_ms` of its last message."""
        self._last_top: object = None
        self._names: dict[str, str] = {}
        self._named_by: Market | None = None

    @property
    def tick_size(self) -> str:
        return self.record.tick_size

    def verifies(self) -> bool:
        """As in the recorded run. Where a recording does not say, a live book counts as verified."""
        return self.status == LIVE and (self.stated_ms is None or self.stated_ms >= self.event_ms)

    def apply(self, message: BookMessage) -> None:
        super().apply(message)
        self.stated_ms, self.sent_us = message.verified_ms, message.sent_us

    def advance(self, update: Update) -> bool | None:
        """Like `apply_update`, but returns None, with nothing changed, if the update does not come next."""
        books = self.books
        if update.seq != self.seq + 1 or update.epoch != self.epoch or not books:
            return None
        for levels in update.books:
            if levels.token not in books:
                return None
        self.stated_ms, self.sent_us = update.verified_ms, update.sent_us
        return self.apply_update(update)

    def as_snapshot(self) -> Snapshot:
        return self.snapshot(self.sent_us)

    def as_status(self) -> Status:
        return self.status_message(self.sent_us)

    def as_top(self) -> Top:
        return self.top_message(self.record, self.tick_size)

    def new_top(self) -> Top | None:
        """The top, if it differs from the last one that this returned."""
        record = self.record
        if record is not self._named_by:
            self._named_by, self._names = record, {outcome.token: outcome.name for outcome in record.outcomes}
        quotes = [Quote(token, self._names.get(token, ""), book.bid, book.ask) for token, book in self.books.items()]
        top = self.epoch, self.status, record.tick_size, quotes
        if top == self._last_top or not self.epoch:
            return None
        self._last_top = top
        if not quotes:
            return self.as_top()
        return Top(
            self.source, self.market, record.slug, record.start_ms, record.end_ms, self.epoch, self.seq, self.status,
            self.event_ms, self.recv_us, record.tick_size, quotes,
        )  # fmt: skip


def names_of(record: Market) -> tuple[str | None, ...]:
    """All that selects a market: its own names, and those of its event, series and group. Ids are canonical."""
    shared = record.group, record.event, record.parent_event, record.series
    return canonical_id(record.market), record.slug, *shared, *record.tokens


MARGIN_MS = 1000
"""A trade's timestamp differs a little from that of its book change, so our gaps are widened by this much."""


class Gap(Struct, kw_only=True):
    """Changes or trades may be missing. `_us` is the recorder's clock and `_ms` the venue's; null is not known."""

    origin: str
    """`feed`: subscribers missed it too. `recorder`: only the recording did. `venue_events`: only those are missing."""
    record: Market | None
    """Null is the whole recording."""
    reason: str | None
    from_us: int | None = None
    to_us: int | None = None
    from_ms: int | None = None
    to_ms: int | None = None


Message = (
    Snapshot
    | Update
    | Status
    | Top
    | TradeMessage
    | Lifecycle
    | Market
    | Health
    | Gap
    | VenueEvent
    | PriceUpdate
    | PriceGap
)
"""A `Market` is the record of a market that has entered the recording, or whose record has changed."""


class Unrepaired(NamedTuple):
    """Losses that a checkpoint does not restate once their markets and prices have left the recording."""

    gaps: dict[str | None, Gap]
    prices: dict[tuple[str, str, int], tuple[PriceUpdate, str]]
    """The last before the loss, and the reason."""


class Playback:
    """Give it each line in turn. With `only`, it gives only the markets that have one of those names.

    A `source` replaces that of every message and record. It also raises an epoch that is lower than the market's last,
    as after a cluster's restart with an earlier clock, because a subscriber would ignore it. With a `source`, an
    `assumed_fee` stands for any that a record lacks.
    """

    def __init__(self, only: Iterable[str] = (), source: str | None = None, assumed_fee: Fee | None = None) -> None:
        self.at_us = 0
        self.markets: dict[str, RecordedMarket] = {}
        """The chosen markets that are published at this point."""
        self.prices: dict[tuple[str, str, int], PriceUpdate] = {}
        """The latest of each reference price, chosen or not."""
        self.tops = True
        """Whether to give a `Top` after each change of one."""
        self.recorded_sources: set[str] = set()
        """Those of the records so far, before `source` replaces them."""
        self._assumed_fee = assumed_fee
        self._only, self._source = frozenset(map(canonical_id, only)), source
        self._all: dict[str, RecordedMarket] = {}
        self._underlyings: set[str | None] = set()  # of the markets that have been chosen
        self._lost_prices: dict[tuple[str, str, int], str] = {}  # why ticks may be missing
        self._open_gaps: dict[str | None, Gap] = {}
        self._in_this_file: set[str] = set()
        self._epochs: dict[str, tuple[int, int]] = {}  # by market: the last one recorded, and what stood for it
        self._out: list[Message] = []

    def apply(self, line: Line) -> list[Message]:
        """The messages that this line stands for."""
        self.at_us, book = line.at_us, line.book
        if book is not None:
            if self._source:
                book.source = self._source
                recorded, given = self._epochs.get(book.market, (0, 0))
                book.epoch = given if book.epoch == recorded else self._raise_epoch(book, given)
            gaps = self._open_gaps
            if type(book) is Update and not (gaps and (None in gaps or book.market in gaps)):  # nearly every line
                market = self._all.get(book.market)
                if market is not None and (at_top := market.advance(book)) is not None:
                    if self._only and book.market not in self.markets:
                        return []
                    return [book, top] if at_top and self.tops and (top := market.new_top()) else [book]
        elif self._source:
            if line.record:
                self.recorded_sources.add(line.record.source)
            _relabel(line, self._source, self._assumed_fee)
        self._out = []
        if book is not None:
            self._book(book)
        elif event := line.venue or line.trade:
            if event.market in self.markets or (line.venue and not self._only):
                self._out.append(event)
        elif line.price:
            self._price(line.price)
        elif line.health:
            self._out.append(line.health)
        elif line.record:
            self._record(line.record)
        elif line.lifecycle:
            self._lifecycle(line.lifecycle)
        elif line.loss:
            self._loss(line.loss)
        elif loss := line.venue_loss:
            gap = Gap(origin="venue_events", record=None, reason=loss.reason, from_us=loss.since_us, to_us=self.at_us)
            self._out.append(gap)
        elif line.gone:
            self._forget([line.gone])
        elif line.header:
            self._forget(self._all.keys() - self._in_this_file)  # they did not return after a restart
            self._in_this_file = set()
        return self._out

    def continuing(self, name: str, recorded_epoch: int) -> RecordedMarket | None:
        """A chosen market, if its next updates of that epoch need nothing but to be applied to its books."""
        market = self.markets.get(name)
        if market is None or self.tops or None in self._open_gaps or name in self._open_gaps:
            return None
        epochs = self._epochs.get(name) if self._source else (market.epoch, market.epoch)
        return market if epochs == (recorded_epoch, market.epoch) else None

    def opening(self) -> list[Message]:
        """The messages that a new subscriber needs at this point."""
        books = [message for market in self.markets.values() for message in self._current_state(market)]
        return [*books, *self.chosen_prices()]

    def chosen_prices(self) -> list[PriceUpdate]:
        return [price for price in self.prices.values() if self._wants(price.symbol)]

    def unrepaired(self) -> list[Message]:
        """The gaps that are still open."""
        return [gap for gap in self._open_gaps.values() if self.is_chosen(gap.record)]

    def state(self) -> object:
        """Two that have the same, and the same `losses`, give the same messages from here on."""
        books = {
            name: (market.record, replace(market.as_snapshot(), sent_us=0, verified_ms=None))
            for name, market in self._all.items()
        }
        return books, self._in_this_file, self.prices

    def losses(self) -> Unrepaired:
        return Unrepaired(
            dict(self._open_gaps), {key: (self.prices[key], why) for key, why in self._lost_prices.items()}
        )

    def inherit(self, losses: Unrepaired) -> None:
        self._open_gaps = dict(losses.gaps)
        for key, (price, reason) in losses.prices.items():
            self.prices[key], self._lost_prices[key] = price, reason

    def withdraw(self, reason: str) -> list[Message]:
        """Mark every book and price `stale`, because nothing will keep them current."""
        self._out = []
        self._lose_prices(reason)
        for market in self.markets.values():
            self._mark_stale(market, reason)
        return self._out

    def is_chosen(self, record: Market | None) -> bool:
        return not self._only or record is None or not self._only.isdisjoint(names_of(record))

    def _raise_epoch(self, message: BookMessage, given: int) -> int:
        given = max(message.epoch, given + 1)
        self._epochs[message.market] = message.epoch, given
        return given

    def _wants(self, symbol: str) -> bool:
        """A price is chosen by its symbol, or with a market that resolves by it."""
        return not self._only or symbol in self._only or symbol in self._underlyings

    def _price(self, message: PriceUpdate | PriceGap) -> None:
        out = self._out if self._wants(message.symbol) else []
        if isinstance(message, PriceUpdate):
            last = self.prices.get(message.key)
            if last == message:  # a new file restates it
                return
            self.prices[message.key] = message
            reason = self._lost_prices.pop(message.key, None) if message.status == LIVE else None
            if last and reason and (message.epoch != last.epoch or message.seq > last.seq + 1):
                out.append(message.gap_since(last.event_ms, reason))
        out.append(message)

    def _lose_prices(self, reason: str) -> None:
        for key, price in sorted(self.prices.items()):
            if price.status == LIVE:
                self._price(replace(price, status=STALE, reason=reason, sent_us=self.at_us))
            self._lost_prices[key] = reason

    def _record(self, record: Market) -> None:
        self._in_this_file.add(record.market)
        market = self._all.get(record.market)
        if market is None:
            market = self._all[record.market] = RecordedMarket(record)
        elif market.record == record or not record.outcomes:
            return
        market.record = record
        if record.market in self.markets:
            self._emit(market, record)
        elif self.is_chosen(record):
            self.markets[record.market] = market
            market.new_top()
            self._out += self._current_state(market)
        if record.market in self.markets and not self._wants(record.underlying or ""):
            self._underlyings.add(record.underlying)
            self._out += [price for price in self.prices.values() if price.symbol == record.underlying]

    def _lifecycle(self, message: Lifecycle) -> None:
        if message.type in ENDINGS:
            self._close_gap(message.market, None)
        if not self.is_chosen(message.record):
            return
        if message.type == "gap":
            times = {"to_us": message.sent_us, "from_ms": message.from_ms, "to_ms": message.to_ms}
            self._out.append(Gap(origin="feed", record=message.record, reason=message.reason, **times))
        else:
            self._out.append(message)

    def _book(self, message: BookMessage) -> None:
        market = self._all.get(message.market)
        if market is None:
            return
        if self._open_gaps:
            self._close_gap(None, None)
        if isinstance(message, Snapshot):
            self._snapshot(market, message)
        elif self._follows_on(market, message):
            market.apply(message)
            self._emit(market, message)
        else:  # the recorder writes no such thing, but a file may have been edited
            self._lose(market, Loss(message.market, self.at_us, "the recording skips a sequence number"))

    def _follows_on(self, market: RecordedMarket, message: Update | Status) -> bool:
        if isinstance(message, Status) and message.status not in (LIVE, SUSPECT):
            return True
        if message.market in self._open_gaps or message.epoch != market.epoch or not market.books:
            return False
        if isinstance(message, Status):
            return message.seq == market.seq
        return message.seq == market.seq + 1 and all(levels.token in market.books for levels in message.books)

    def _snapshot(self, market: RecordedMarket, snapshot: Snapshot) -> None:
        self._close_gap(snapshot.market, snapshot.event_ms + MARGIN_MS)
        is_known = bool(market.books) and (snapshot.epoch, snapshot.seq) == (market.epoch, market.seq)
        if not is_known or snapshot.books != market.as_snapshot().books:
            market.apply(snapshot)
            self._emit(market, snapshot)
        elif snapshot.status != market.status:  # a subscriber would skip a snapshot of the `seq` that it has
            market.apply(snapshot)
            self._emit(market, market.as_status())

    def _loss(self, loss: Loss) -> None:
        if loss.market is None:
            gap = Gap(origin="recorder", record=None, reason=loss.reason, from_us=loss.since_us)
            self._open_gaps.setdefault(None, gap)
            self._lose_prices(loss.reason)
            for name in sorted(self._all):
                self._lose(self._all[name], loss)
        elif loss.market in self._all:
            self._lose(self._all[loss.market], loss)

    def _lose(self, market: RecordedMarket, loss: Loss) -> None:
        if market.status == CLOSED or market.record.market in self._open_gaps:
            return
        from_ms = max(market.event_ms - MARGIN_MS, 0)
        gap = Gap(origin="recorder", record=market.record, reason=loss.reason, from_us=loss.since_us, from_ms=from_ms)
        self._open_gaps[market.record.market] = gap
        self._mark_stale(market, loss.reason)

    def _mark_stale(self, market: RecordedMarket, reason: str) -> None:
        if market.status not in (STALE, CLOSED):
            market.status, market.reason, market.sent_us = STALE, reason, self.at_us
            self._emit(market, market.as_status())

    def _close_gap(self, market: str | None, to_ms: int | None) -> None:
        gap = self._open_gaps.pop(market, None)
        if gap and self.is_chosen(gap.record):
            self._out.append(replace(gap, to_us=self.at_us, to_ms=to_ms))

    def _forget(self, markets: Iterable[str]) -> None:
        for market in markets:
            self._all.pop(market, None)
            self.markets.pop(market, None)
            self._in_this_file.discard(market)

    def _emit(self, market: RecordedMarket, message: Message) -> None:
        if market.record.market in self.markets:
            self._out.append(message)
            if self.tops and (top := market.new_top()):
                self._out.append(top)

    def _current_state(self, market: RecordedMarket) -> list[Message]:
        if not market.epoch:
            return [market.record]
        state: list[Message] = [market.record, market.as_snapshot() if market.books else market.as_status()]
        return [*state, market.as_top()] if self.tops else state


def _relabel(line: Line, source: str, assumed_fee: Fee | None) -> None:
    if message := line.trade or line.price or line.health or line.lifecycle:
        message.source = source
    if holder := line if line.record else line.lifecycle:
        assert holder.record
        holder.record = replace(holder.record, source=source, fee=holder.record.fee or assumed_fee)
