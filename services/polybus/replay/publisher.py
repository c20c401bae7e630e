"""Publishes a playback's messages, with the strategies' and the paper trader's. There is no I/O here."""

from collections.abc import Callable, Mapping

from polybus.recording.format import Line
from polybus.recording.playback import Gap, Message, Playback, RecordedMarket
from polybus.replay.history import Moment, ReplayHistory
from polybus.runtime.config.trading import AccountSettings, StrategySettings, TraderSettings
from polybus.trading import Backtest
from polybus.wire import replay, subjects
from polybus.wire.books import LIVE, Snapshot, Status, Top, TradeMessage, Update
from polybus.wire.catalogue import CLOSED, RESOLVED
from polybus.wire.health import OFFLINE, Health
from polybus.wire.market import Lifecycle, Market
from polybus.wire.prices import PriceGap, PriceUpdate

HEALTH_LASTS_US = 3_000_000
_STATES = (Update, Snapshot, Status, Market)


def current_health(last: tuple[Health, int] | None, at_us: int) -> Health | None:
    """None where the cluster was silent."""
    return last[0] if last and at_us - last[1] <= HEALTH_LASTS_US else None


class ReplayPublisher:
    """What it publishes depends on the recording and the settings alone."""

    def __init__(
        self,
        strategies: StrategySettings,
        trader: TraderSettings,
        playback: Playback,
        publish: Callable[[str, object], None],
        history: ReplayHistory | None = None,
        accounts: Mapping[str, AccountSettings] | None = None,
    ) -> None:
        self.gaps = self._lines = 0
        self.backtest = Backtest(strategies, trader, publish, publish, accounts)
        self.history = history
        self.last_health: tuple[Health, int] | None = None
        self._playback, self._publish = playback, publish
        self._priced: dict[str, tuple[RecordedMarket]] = {}
        self._subjects: dict[str, str] = {}  # of each market's books
        if history:
            self.backtest.on_stored = lambda entry: history.add_entry(entry, self.moment)
        self.backtest.advance(playback.at_us)

    @property
    def moment(self) -> Moment:
        """That of the message being published, or else of the last."""
        return self.backtest.now_us(), self._lines

    def open(self) -> None:
        self._lines += 1
        self._publish_all(self._playback.opening())

    def advance(self, at_us: int) -> None:
        """As in the cluster, nothing is executed while health is silent."""
        if self.last_health and at_us > (silent_us := self.last_health[1] + HEALTH_LASTS_US):
            self.backtest.advance(silent_us)
            self.backtest.level = OFFLINE
        self.backtest.advance(at_us)

    def play(self, line: Line) -> None:
        if line.venue:
            return
        if self.last_health and line.at_us > self.last_health[1] + HEALTH_LASTS_US:
            self.advance(line.at_us)
        self.backtest.advance(line.at_us)
        messages = self._playback.apply(line)
        self._lines += 1
        self._publish_all(messages)
        if line.gone or line.header:
            for market in [market for market in self._subjects if market not in self._playback.markets]:
                self._remove(market, line.at_us)

    def subject_if_priced(self, market: str) -> str | None:
        """That of a market's books, if the paper trader is following them."""
        return self._subjects[market] if market in self._priced else None

    def close(self, reason: str) -> None:
        self.advance(self._playback.at_us)
        self._lines += 1
        self._publish_all(self._playback.unrepaired())
        self._publish_all(self._playback.withdraw(reason))

    def _publish_all(self, messages: list[Message]) -> None:
        markets, at_us, backtest = self._playback.markets, self._playback.at_us, self.backtest
        changed = {}
        for message in messages:
            if isinstance(message, _STATES):
                market = markets[message.market]
                self._publish_state(message)
                if _can_be_priced(market):
                    changed[message.market] = market
                elif self._priced.pop(message.market, None):
                    backtest.removed(market, at_us)
            elif isinstance(message, Top):
                self._publish(subjects.top(markets[message.market].record.group, message.market), message)
            elif isinstance(message, TradeMessage):
                self._publish(subjects.trade(markets[message.market].record.group, message.market), message)
                backtest.traded(message)
            elif isinstance(message, PriceUpdate | PriceGap):
                self._publish(subjects.price(message.symbol), message)
            elif isinstance(message, Health):
                self._publish_health(message, at_us)
            elif isinstance(message, Lifecycle):
                self._announce(message)
            elif isinstance(message, Gap) and message.record:
                self.gaps += 1
                self._announce(_as_lifecycle(message, message.record, at_us))
        if changed:
            self._priced |= {name: (market,) for name, market in changed.items()}
            backtest.changed(changed.values(), at_us)

    def _publish_state(self, message: Update | Snapshot | Status | Market) -> None:
        if isinstance(message, Market):
            self._subjects[message.market] = subjects.book(message.group, message.market)
            if self.history:
                self.history.add_record(message, self.moment)
        else:
            self._publish(self._subjects[message.market], message)
            if self.history:
                self.history.add_book(message, self.moment)

    def _publish_health(self, health: Health, at_us: int) -> None:
        backtest, self.last_health = self.backtest, (health, at_us)
        backtest.level, backtest.venue_lag_ms = health.level, health.venue_lag_ms
        backtest.venue_silence_ms = health.venue_silence_ms
        self._publish(subjects.HEALTH, health)
        if self.history:
            self.history.add_health(health, self.moment)

    def _announce(self, message: Lifecycle) -> None:
        self._publish(subjects.lifecycle(message.record.group, message.record.market), message)
        if message.type in (CLOSED, RESOLVED) or message.record.final:
            self.backtest.resolved(message.record, self._playback.at_us)

    def _remove(self, market: str, at_us: int) -> None:
        del self._subjects[market]
        for view in self._priced.pop(market, ()):
            self.backtest.removed(view, at_us)
        if self.history:
            self.history.add_record(market, self.moment)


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
