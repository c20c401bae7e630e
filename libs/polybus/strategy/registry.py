"""Finds strategies by the names in the configuration."""

from collections.abc import Iterable
from pkgutil import resolve_name
from typing import Any

from polybus.runtime.config import ConfigError
from polybus.strategy.builtin import NoBasket, Pair, YesBasket
from polybus.strategy.protocol import StrategyKind
from polybus.wire.subjects import is_part

BUILT_IN: dict[str, type[Any]] = {kind.name: kind for kind in (NoBasket, YesBasket, Pair)}


def load_class(setting: str, path: str) -> tuple[type[Any], Any]:
    """Import a user's `module:Class` and make one, so that a mistake stops the start."""
    if ":" not in path:
        raise ConfigError(f"{setting}: {path!r} is not of the form module:Class")
    try:
        found = resolve_name(path)
        return found, found()
    except (Exception, SystemExit) as error:
        raise ConfigError(f"{setting}: cannot load {path!r}: {type(error).__name__}: {error}") from error


def load_strategies(names: Iterable[str]) -> list[StrategyKind]:
    """Raises `ConfigError`."""
    kinds: dict[str, StrategyKind] = {}
    for name in names:
        found = BUILT_IN.get(name) or _load_own(name)
        if found.name in kinds:
            raise ConfigError(f"strategies.enabled: two strategies are named {found.name!r}")
        kinds[found.name] = StrategyKind(found.name, found.scope, found, getattr(found, "needs_hash", False))
    return list(kinds.values())


def _load_own(path: str) -> type[Any]:
    if ":" not in path:
        raise ConfigError(f"strategies.enabled: unknown strategy {path!r}: use {', '.join(BUILT_IN)} or module:Class")
    found, _ = load_class("strategies.enabled", path)
    name = getattr(found, "name", None)
    if not isinstance(name, str) or not is_part(name) or name in BUILT_IN:
        raise ConfigError(f"strategies.enabled: {path} needs a `name` of its own, of letters, digits, _ and -")
    if getattr(found, "scope", None) not in ("event", "market"):
        raise ConfigError(f'strategies.enabled: {path} needs a `scope` of "event" or "market"')
    if not all(callable(getattr(found, method, None)) for method in ("screen", "find")):
        raise ConfigError(f"strategies.enabled: {path} needs the methods `screen` and `find`")
    return found
