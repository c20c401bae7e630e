"""Gives the recorder's writer everything in order of time, now that it is known which books were wrong, and when."""

import heapq
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import count

import msgspec
from msgspec.structs import replace

from polybus.discovery.price_to_beat import PricesToBeat
from polybus.exchange.prices import PriceKey, Ticks
from polybus.importer.clock import VirtualClock
from polybus.importer.history import Message, StaleFrom, TickSize
from polybus.importer.publisher import MarketPublisher
from polybus.importer.records import ImportedMarket
from polybus.importer.report import ImportReport
from polybus.prices.streams import PriceStreams
from polybus.recorder.writer import Writer
from polybus.recording.format import ALIVE_US
from polybus.wire import subjects
from polybus.wire.books import LIVE, TradeMessage
from polybus.wire.prices import FROM_CATALOGUE, SILENT_SECS, PriceMessage, PriceUpdate

MAX_TAIL_US = 600_000_000
"""The recording goes on past the input for results that come within this time, so that its last windows resolve."""
FIRST, LAST = -1, 2**62
"""Before and after the messages of the same instant."""


class Timeline:
    """Call `play` with each of the history's messages, and then `finish`. There is no I/O here.

    `on_step` is called twice in each second of the recording in which it has markets or live prices.
    """

    def __init__(
        self,
        markets: Mapping[str, ImportedMarket],
        stale: Iterable[StaleFrom],
        span_us: tuple[int, int],
        writer: Writer,
        clock: VirtualClock,
        report: ImportReport,
        on_step: Callable[[], None],
    ) -> None:
        self._writer, self._clock, self._report, self._on_step = writer, clock, report, on_step
        self._publishers: dict[str, MarketPublisher] = {}
        self._agenda: list[tuple[int, int, int, Callable[[], None]]] = []
        self._numbers, self._played = count(), 0
        self._prices = PriceStreams(self._hear_price, clock, SILENT_SECS)
        self._prices_to_beat = PricesToBeat()
        self._step_us = span_us[0]
        endings_us = (market.ending[0] for market in markets.values() if market.ending)
        self.end_us = max([span_us[1], *(at_us for at_us in endings_us if at_us <= span_us[1] + MAX_TAIL_US)])
        for market in markets.values():
            self._plan(market.enters_us, FIRST, partial(self._enter, market))
        for each in stale:
            if each.is_fault or each.position.at_us < self.end_us:
                self._plan(*each.position, partial(self._go_stale, each))

    def add_prices(self, keys: Iterable[PriceKey], source: str, ticks: Iterator[tuple[int, Ticks]]) -> None:
        def plan_next(received: Ticks | None = None) -> None:
            if received:
                self._prices.receive(received)
            if following := next(ticks, None):
                self._plan(following[0], FIRST, partial(plan_next, following[1]))

        self._prices.want(keys, source)
        plan_next()

    def play(self, at_us: int, message: Message) -> None:
        if self._agenda and self._agenda[0][0] <= at_us:
            self._do_planned(at_us, self._played)
        if at_us >= self._step_us:
            self._step_until(at_us)
        self._clock.at_us = at_us
        self._played += 1
        publisher = self._publishers[message.market]
        if isinstance(message, TradeMessage):
            publisher.trade(message)
        elif isinstance(message, TickSize):
            publisher.state_tick_size(message.tick_size)
        else:
            publisher.book(message)

    def finish(self) -> None:
        self._do_planned(self.end_us, LAST)
        self._step_until(self.end_us)
        self._clock.at_us = max(self._clock.at_us, self.end_us)
        for publisher in self._publishers.values():
            publisher.finish()
        self._report.prices = self._prices.counts["ticks"]

    def _plan(self, at_us: int, messages: int, action: Callable[[], None]) -> None:
        heapq.heappush(self._agenda, (max(at_us, self._clock.at_us), messages, next(self._numbers), action))

    def _do_planned(self, until_us: int, messages: int) -> None:
        while self._agenda and self._agenda[0][:2] <= (until_us, messages):
            at_us, _, _, action = heapq.heappop(self._agenda)
            self._step_until(at_us)
            self._clock.at_us = at_us
            action()

    def _step_until(self, at_us: int) -> None:
        while self._step_us <= at_us:
            if not self._writer.tracks and all(price.status != LIVE for price in self._prices.prices.values()):
                self._step_us = at_us
            self._clock.at_us = self._step_us
            self._step_us += ALIVE_US
            self._prices.tick()
            self._on_step()

    def _enter(self, market: ImportedMarket) -> None:
        now_us, record = self._clock.at_us, self._prices_to_beat.complete(market.record, None)
        market.record = record
        self._publishers[record.market] = publisher = MarketPublisher(market, self._writer, self._clock, self._report)
        self._prices_to_beat.watch(record)
        self._plan(now_us, LAST, publisher.await_books)
        if record.series and record.start_ms and 1000 * record.start_ms > now_us:
            self._plan(1000 * record.start_ms, FIRST, partial(self._open_window, publisher))
        if market.price_to_beat:
            at_us, price = market.price_to_beat
            self._plan(at_us, FIRST, partial(self._state_price_to_beat, publisher, price))
        if market.ending:
            self._plan(market.ending[0], LAST, partial(publisher.close, market.ending[1]))
        self._plan(market.leaves_us, LAST, publisher.leave)

    def _go_stale(self, stale: StaleFrom) -> None:
        self._publishers[stale.market].go_stale(stale)

    def _open_window(self, publisher: MarketPublisher) -> None:
        if not publisher.has_left:
            publisher.announce("window_open", publisher.record)

    def _state_price_to_beat(self, publisher: MarketPublisher, price: str) -> None:
        self._prices_to_beat.forget(publisher.record)
        if not publisher.has_left:
            record = replace(publisher.record, price_to_beat=price, price_to_beat_source=FROM_CATALOGUE)
            publisher.announce("price_to_beat", record)

    def _hear_price(self, message: PriceMessage) -> None:
        self._writer.prices.on_price(subjects.price(message.symbol), msgspec.json.encode(message))
        for name in sorted(self._prices_to_beat.tick(message)) if isinstance(message, PriceUpdate) else ():
            if not (publisher := self._publishers[name]).has_left:
                publisher.announce("price_to_beat", self._prices_to_beat.complete(publisher.record, None))
