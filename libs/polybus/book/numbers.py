"""Prices and sizes as canonical decimal strings.

A canonical string has no sign, exponent or needless zeros. Prices lie between 0 and 1, where such strings sort as
their values do, so a book needs no arithmetic and no conversion between the venue's text and ours.
"""

import re
from decimal import Decimal
from functools import lru_cache

USUAL_PRICES = ("0", *(f"0.{n:03}".rstrip("0") for n in range(1, 1000)), "1")
"""Every price of up to three decimals. Finer ticks are rare, and take a slower path."""

_MAX_LENGTH = 40
_DECIMAL = re.compile(r"(?=\.?[0-9])0*([0-9]{0,18})(?:\.([0-9]{0,6}?)0*)?")

# A hot path asks `is_canonical` first, and calls the functions below only for unusual text.
_CANONICAL = r"(?:[1-9][0-9]{0,17}+|0)(?:\.[0-9]{1,6}+(?<!0))?+"
is_canonical = re.compile(_CANONICAL).fullmatch
_all_sizes = re.compile(f"(?:(?!0,){_CANONICAL},)*+").fullmatch
_USUAL = frozenset(USUAL_PRICES)


class BadNumber(ValueError):
    """Text that is not a valid price or size."""


def exact_side(levels: dict[str, str]) -> dict[str, str]:
    """Price to size, without sizes of zero. Nearly every side is canonical already, which is checked all at once."""
    sizes = ",".join([*levels.values(), ""])
    if _USUAL.issuperset(levels) and sizes.count(",") == len(levels) and _all_sizes(sizes):
        return levels
    exact = {exact_price(price): exact_size(size) for price, size in levels.items()}
    return {price: size for price, size in exact.items() if size != "0"}


def exact_size(text: str) -> str:
    return text if is_canonical(text) else _canonical(text, "size")


def exact_price(text: str) -> str:
    price = text if text in _USUAL else _canonical(text, "price")
    if price > "1":
        raise BadNumber(f"price {text!r} is above 1")
    return price


def _canonical(text: str, what: str) -> str:
    match = _DECIMAL.fullmatch(text) if len(text) <= _MAX_LENGTH else None
    if match is None:
        raise BadNumber(f"{what} {text[:_MAX_LENGTH]!r} is not an unsigned number of at most six decimals")
    whole, fraction = match.groups()
    return f"{whole or 0}.{fraction}" if fraction else whole or "0"


@lru_cache(maxsize=2**14)
def mirror_price(price: str) -> str:
    """The price of the other outcome."""
    return spell(1 - Decimal(exact_price(price)))


def spell(value: Decimal) -> str:
    """A computed amount as it is written on the wire."""
    text = format(value, "f")
    return (text.rstrip("0").rstrip(".") if "." in text else text) if value else "0"
