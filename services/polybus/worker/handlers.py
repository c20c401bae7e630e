"""Users' handlers and strategies, each behind a guard."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from polybus.book import MarketView
from polybus.runtime.config import ConfigError
from polybus.strategy import Proposal, StrategyKind
from polybus.strategy.registry import load_class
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
