"""Publishes a playback's messages, with the strategies' and the paper trader's. There is no I/O here."""

from collections.abc import Callable

import msgspec

from polybus.recording.format import Line
from polybus.recording.playback import Gap, Message, Playback, RecordedMarket
from polybus.runtime.config import Settings
from polybus.runtime.ports import Clock
from polybus.trading import Backtest
from polybus.wire import replay, subjects
from polybus.wire.books import LIVE, Snapshot, Status, Top, Trade, Update
from polybus.wire.health import OFFLINE, Health
from polybus.wire.market import Lifecycle, Market

REPEAT_SECS = 0.25
HEALTH_SECS = 1.0
HEALTH_LASTS_US = 3_000_000

_encode = msgspec.json.Encoder().encode


class ReplayPublisher:
    """What it publishes depends on the recording alone, except for `repeat`, which only the wall clock drives."""

    def __init__(
        self, settings: Settings, playback: Playback, publish: Callable[[str, bytes], None], clock: Clock
    ) -> None:
        self.messages = self.gaps = 0
        self.backtest = Backtest(settings.strategies, settings.trader, self._emit)
        self._playback, self._publish, self._clock = playback, publish, clock
        self._repeat_secs = max(settings.heartbeat_secs / 2 - REPEAT_SECS, 0)
        self._views: dict[str, RecordedMarket] = {}
        self._sent_at: dict[str, float] = {}
        self._health: tuple[Health, int] | None = None

    @property
    def health(self) -> Health | None:
        """None where the cluster was silent."""
        if self._health and self._playback.at_us - self._health[1] <= HEALTH_LASTS_US:
            return self._health[0]
        return None

    def open(self) -> None:
        self._publish_all(self._playback.opening())

    def play(self, line: Line) -> None:
        if line.venue:
            return
        self.backtest.advance(line.at_us)
        messages = self._playback.apply(line)
        if self._health:  # as in the cluster, nothing is executed while health is silent
            self.backtest.level = self._health[0].level if self.health else OFFLINE
        self._publish_all(messages)
        if line.gone or line.header:
            for market in [market for market in self._views if market not in self._playback.markets]:
                self.backtest.removed(self._views.pop(market), line.at_us)

    def close(self, reason: str) -> None:
        self.backtest.advance(self._playback.at_us)
        self._publish_all(self._playback.unrepaired())
        self._publish_all(self._playback.withdraw(reason))

    def repeat(self) -> None:
        """Call it every `REPEAT_SECS`: subscribers measure silence by their own clocks, whatever the speed."""
        now, sent_at, self._sent_at = self._clock.now(), self._sent_at, {}

        def repeat_if_due(subject: str, message: Callable[[], object], secs: float) -> None:
            self._sent_at[subject] = sent_at.get(subject, now)
            if now - self._sent_at[subject] >= secs:
                self._sent_at[subject] = now
                self._publish(subject, _encode(message()))

        for name, market in self._playback.markets.items():
            if market.epoch:
                repeat_if_due(subjects.book(market.record.group, name), market.as_status, self._repeat_secs)
                repeat_if_due(subjects.top(market.record.group, name), market.as_top, self._repeat_secs)
        if self.health:
            repeat_if_due(subjects.HEALTH, lambda: self.health, HEALTH_SECS)

    def _publish_all(self, messages: list[Message]) -> None:
        markets, at_us = self._playback.markets, self._playback.at_us
        changed = {}
        for message in messages:
            if isinstance(message, Update | Snapshot | Status | Market):
                market = markets[message.market]
                if _can_be_priced(market):
                    changed[message.market] = market
                elif self._views.pop(message.market, None):
                    self.backtest.removed(market, at_us)
                if not isinstance(message, Market):
                    self._emit(subjects.book(market.record.group, message.market), message)
            elif isinstance(message, Top | Trade):
                subject = subjects.top if isinstance(message, Top) else subjects.trade
                self._emit(subject(markets[message.market].record.group, message.market), message)
            elif isinstance(message, Health):
                self._health, self.backtest.level = (message, at_us), message.level
                self._emit(subjects.HEALTH, message)
            elif isinstance(message, Lifecycle):
                self._announce(message)
            elif isinstance(message, Gap) and message.record:
                self.gaps += 1
                self._announce(_as_lifecycle(message, message.record, at_us))
        if changed:
            self._views |= changed
            self.backtest.changed(list(changed.values()), at_us)

    def _announce(self, message: Lifecycle) -> None:
        self._emit(subjects.lifecycle(message.record.group, message.record.market), message)
        if message.type == "resolved" or message.record.final:
            self.backtest.resolved(message.record, self._playback.at_us)

    def _emit(self, subject: str, message: object) -> None:
        self.messages += 1
        self._sent_at[subject] = self._clock.now()
        self._publish(subject, _encode(message))


def _can_be_priced(market: RecordedMarket) -> bool:
    """Strategies rely on what a worker guarantees and a file does not: a book for each outcome, or none yet."""
    tokens = market.record.tokens
    if not market.books:
        return bool(tokens) and market.status != LIVE
    return len(tokens) == len(market.books) > 1 and market.books.keys() == set(tokens)


def _as_lifecycle(gap: Gap, record: Market, at_us: int) -> Lifecycle:
    return Lifecycle(
        type="gap",
        source=replay.SOURCE,
        market=record.market,
        sent_us=gap.to_us or at_us,
        record=record,
        from_ms=gap.from_ms,
        to_ms=gap.to_ms,
        reason=gap.reason,
    )
