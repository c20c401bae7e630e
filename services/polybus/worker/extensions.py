"""All that reacts to a worker's books: strategies and users' handlers. No call here raises."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import msgspec

from polybus.book import MarketView
from polybus.runtime.config import ConfigError, Settings
from polybus.runtime.log import Log
from polybus.runtime.ports import Clock
from polybus.runtime.service.metrics import Metrics
from polybus.strategy import Engine, Proposal, StrategyKind, load_strategies
from polybus.strategy.strategies import BUILT_IN, load_class
from polybus.wire import subjects
from polybus.wire.arb import Opportunity
from polybus.wire.books import BookMessage, Snapshot, Status, TradeMessage, Update
from polybus.wire.subjects import PREFIX, is_part
from polybus.worker.guard import Guard

HOOKS = ("on_snapshot", "on_price_change", "on_trade", "on_status", "on_removed")
MAX_PAYLOAD = 1_000_000

Publish = Callable[[str, bytes], None]
Hook = tuple[Guard, Callable[..., object]]


def load_handlers(guards: list[Guard], publish: Publish) -> dict[str, list[Hook]]:
    """Make one handler for each guard, which is named `module:Class`. Returns their methods by name."""
    hooks: dict[str, list[Hook]] = {name: [] for name in HOOKS}
    for guard in guards:
        _, handler = load_class("handlers.classes", guard.name)
        start = getattr(handler, "on_start", None)
        if any(inspect.iscoroutinefunction(getattr(handler, name, None)) for name in (*HOOKS, "on_start")):
            raise ConfigError(f"handlers.classes: the methods of {guard.name} must not be async")
        if start:
            try:
                start(_own_subjects_only(publish))
            except Exception as error:
                raise ConfigError(f"handlers.classes: {guard.name}.on_start raised {error!r}") from error
        methods = {name: getattr(handler, name) for name in HOOKS if hasattr(handler, name)}
        if not methods:
            raise ConfigError(f"handlers.classes: {guard.name} has none of {', '.join(HOOKS)}")
        for name, method in methods.items():
            hooks[name].append((guard, method))
    return hooks


def _own_subjects_only(publish: Publish) -> Publish:
    """A malformed message would cost the worker its connection, and one on our subjects would pass for ours."""

    def checked(subject: str, payload: bytes) -> None:
        if len(subject) > 1000 or not all(map(is_part, subject.split("."))):
            raise ValueError(f"{subject[:100]!r} is not a subject: use letters, digits, _ and -, joined by dots")
        if f"{subject}.".startswith((f"{PREFIX}.", "polybus.")):
            raise ValueError(f"{subject!r} belongs to polybus: publish under a prefix of your own")
        if not isinstance(payload, bytes) or len(payload) > MAX_PAYLOAD:
            raise ValueError(f"the payload must be bytes, and at most {MAX_PAYLOAD} of them")
        publish(subject, payload)

    return checked


class _GuardedStrategy:
    """Finds nothing when the user's strategy fails."""

    def __init__(self, kind: StrategyKind, guard: Guard) -> None:
        self._guard, self._strategy = guard, guard.call(kind.make)

    def screen(self, view: MarketView, usable: bool) -> bool:
        return bool(self._guard.call(self._screen, view, usable))

    def find(self, views: Mapping[str, MarketView]) -> Proposal | None:
        return self._guard.call(self._find, dict(views))

    def _screen(self, view: MarketView, usable: bool) -> bool:
        return self._strategy is not None and bool(self._strategy.screen(view, usable))

    def _find(self, views: Mapping[str, MarketView]) -> Proposal | None:
        found: Any = self._strategy and self._strategy.find(views)
        if found is None or isinstance(found, Proposal):
            return found
        raise TypeError(f"find must return a Proposal or None, not {type(found).__name__}")


def guarded(kind: StrategyKind, guard: Guard) -> StrategyKind:
    return kind._replace(make=lambda: _GuardedStrategy(kind, guard))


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

    def trade(self, trade: TradeMessage) -> None:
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
            "bad_books": sum(self._engine.counts.bad_books.values()),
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
        counts, guards = self._engine.counts, self._guards
        for name in self._names:
            counts.walks[name] = counts.bad_books[name] = 0
            counts.messages.update({(name, news): 0 for news in ("opened", "changed", "repeated", "closed")})
        metrics.gauge("arb_open", "Open opportunities", self._open_counts, "strategy")
        metrics.counter("arb_messages", "Opportunity messages", lambda: counts.messages, "strategy", "type")
        metrics.counter("arb_walks", "Walks of the depth after a screen passed", lambda: counts.walks, "strategy")
        metrics.counter(
            "arb_bad_books", "Signals from crossed or unverified books", lambda: counts.bad_books, "strategy"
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
