"""Finds an exchange's adapter by the name that the settings give."""

from collections.abc import Mapping
from functools import cache
from pkgutil import resolve_name
from typing import Any, Protocol

BUILT_IN_EXCHANGES = {"polymarket": "polybus.polymarket.exchange:Polymarket"}


class _Limits(Protocol):
    @property
    def tokens_per_socket(self) -> int: ...


class Adapter(Protocol):
    """The part of `polybus.exchange.protocol.Exchange` that settings depend on."""

    @property
    def limits(self) -> _Limits: ...
    @property
    def defaults(self) -> Mapping[str, Any]: ...


@cache
def load_adapter(name: str) -> Adapter:
    """`name` is a built-in exchange, or `module:Class` for one of your own."""
    if name not in BUILT_IN_EXCHANGES and ":" not in name:
        raise ValueError(f"unknown exchange {name!r}: use {', '.join(BUILT_IN_EXCHANGES)} or module:Class")
    try:
        adapter: Adapter = resolve_name(BUILT_IN_EXCHANGES.get(name, name))()
    except (ImportError, AttributeError) as error:
        raise ValueError(f"cannot load {name!r}: {error}") from error
    return adapter
