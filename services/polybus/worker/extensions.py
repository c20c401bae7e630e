"""All that reacts to a worker's books: strategies and users' handlers. No call here raises."""

from collections.abc import Iterable

import msgspec

from polybus.book import MarketView
from polybus.runtime.config import Settings
from polybus.runtime.log import Log
from polybus.runtime.ports import Clock
from polybus.runtime.service.metrics import Metrics
from polybus.strategy import Engine, load_strategies
from polybus.strategy.registry import BUILT_IN
from polybus.wire import subjects
from polybus.wire.arb import Opportunity
from polybus.wire.books import BookMessage, Snapshot, Status, Trade, Update
from polybus.worker.guard import Guard
from polybus.worker.handlers import Publish, guarded, load_handlers

ALERT_SECS = 60

log = Log(__name__)


class Extensions:
    """Raises `ConfigError` for a class that cannot be loaded."""

    def __init__(self, settings: Settings, publish: Publish, clock: Clock, metrics: Metrics) -> None:
        self._publish, self._clock, self._wall_us = publish, clock, clock.wall_us
        self._guards = [Guard(path, settings.handlers, clock) for path in dict.fromkeys(settings.handlers.classes)]
        self._hooks = hooks = load_handlers(self._guards, publish)
        self._book_hooks = {
            Snapshot: hooks["on_snapshot"],
            Update: hooks["on_price_change"],
            Status: hooks["on_status"],
        }
        self.wants_messages = any(self._book_hooks.values())
        self.wants_trades = bool(hooks["on_trade"])
        kinds = load_strategies(settings.strategies.enabled)
        for index, kind in enumerate(kinds):
            if kind.name not in BUILT_IN:
                self._guards.append(Guard(kind.name, settings.handlers, clock))
                kinds[index] = guarded(kind, self._guards[-1])
        self.runs_user_code = bool(self._guards)
        self._names = [kind.name for kind in kinds]
        self._engine = Engine(kinds, settings.strategies, self._announce)
        self._errors, self._failed_at = 0, float("-inf")
        self._export(metrics)

    def published(self, view: MarketView, message: BookMessage) -> None:
        for guard, method in self._book_hooks[type(message)]:
            guard.call(method, view, message)

    def changed(self, views: Iterable[MarketView], recv_us: int) -> None:
        if self._names:
            try:
                self._engine.changed(views, self._wall_us(), recv_us)
            except Exception:
                self._note_failure()

    def removed(self, view: MarketView) -> None:
        for guard, method in self._hooks["on_removed"]:
            guard.call(method, view)
        try:
            self._engine.removed(view, self._wall_us())
        except Exception:
            self._note_failure()

    def tick(self) -> None:
        try:
            self._engine.advance(self._wall_us())
        except Exception:
            self._note_failure()

    def trade(self, trade: Trade) -> None:
        for guard, method in self._hooks["on_trade"]:
            guard.call(method, trade)

    def disable(self, names: list[str]) -> None:
        for guard in self._guards:
            if guard.name in names and not guard.disabled:
                guard.disabled = True
                log.error("disabled user code that hung a worker", name=guard.name)

    def alerts(self) -> list[str]:
        alerts = [f"{guard.name} is disabled after repeated faults" for guard in self._guards if guard.disabled]
        if self._clock.now() < self._failed_at + ALERT_SECS:
            alerts.append("a strategy failed; the worker's log says why")
        return alerts

    def stats(self) -> dict[str, object]:
        return {
            "open_opportunities": self._open_counts(),
            "bad_books": sum(self._engine.tally.bad_books.values()),
            "user_code": {
                guard.name: {"calls": guard.calls, "faults": dict(guard.faults), "disabled": guard.disabled}
                for guard in self._guards
            },
        }

    def _announce(self, opportunity: Opportunity) -> None:
        self._publish(subjects.arb(opportunity.group), msgspec.json.encode(opportunity))

    def _note_failure(self) -> None:
        self._errors += 1
        self._failed_at = self._clock.now()
        if self._errors.bit_count() == 1:
            log.exception("a strategy failed", times=self._errors)

    def _open_counts(self) -> dict[str, int]:
        found = [opportunity.strategy for opportunity in self._engine.open]
        return {name: found.count(name) for name in self._names}

    def _export(self, metrics: Metrics) -> None:
        tally, guards = self._engine.tally, self._guards
        for name in self._names:
            tally.walks[name] = tally.bad_books[name] = 0
            tally.messages.update({(name, news): 0 for news in ("opened", "changed", "repeated", "closed")})
        metrics.gauge("arb_open", "Open opportunities", self._open_counts, "strategy")
        metrics.counter("arb_messages", "Opportunity messages", lambda: tally.messages, "strategy", "type")
        metrics.counter("arb_walks", "Walks of the depth after a screen passed", lambda: tally.walks, "strategy")
        metrics.counter(
            "arb_bad_books", "Signals from crossed or unverified books", lambda: tally.bad_books, "strategy"
        )
        metrics.counter("arb_errors", "Unexpected errors in the strategy engine", lambda: self._errors)
        metrics.counter("handler_calls", "Calls of users' code", lambda: {g.name: g.calls for g in guards}, "handler")
        metrics.counter("handler_seconds", "Time in users' code", lambda: {g.name: g.secs for g in guards}, "handler")
        metrics.gauge("handler_disabled", "Disabled user code", lambda: {g.name: g.disabled for g in guards}, "handler")
        metrics.counter(
            "handler_faults",
            "Errors and slow calls of users' code",
            lambda: {(guard.name, kind): count for guard in guards for kind, count in guard.faults.items()},
            "handler",
            "kind",
        )
