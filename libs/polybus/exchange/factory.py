"""Chooses the exchange by name."""

from functools import cache
from pkgutil import resolve_name

from polybus.exchange.protocol import Exchange

_BUILT_IN = {"polymarket": "polybus.polymarket.exchange:Polymarket"}


@cache
def load_exchange(name: str) -> Exchange:
    """`name` is a built-in exchange, or `module:Class` for one of your own."""
    if name not in _BUILT_IN and ":" not in name:
        raise ValueError(f"unknown exchange {name!r}: use {', '.join(_BUILT_IN)} or module:Class")
    try:
        exchange: Exchange = resolve_name(_BUILT_IN.get(name, name))()
    except (ImportError, AttributeError) as error:
        raise ValueError(f"cannot load {name!r}: {error}") from error
    return exchange
