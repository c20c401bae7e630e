"""Prices and sizes as canonical decimal strings.

A canonical string has no sign, exponent or needless zeros. Prices lie between 0 and 1, where such strings sort as
their values do, so a book needs no arithmetic and no conversion between the venue's text and ours.
"""

import re
from decimal import Decimal

_DECIMAL = re.compile(r"(?=\.?[0-9])0*([0-9]{0,18})(?:\.([0-9]{0,6}?)0*)?")
_MAX_LENGTH = 40
_MAX_REMEMBERED = 20_000


class BadNumber(ValueError):
    """Text that is not a valid price or size."""


def _canonical(text: str, what: str) -> str:
    match = _DECIMAL.fullmatch(text) if len(text) <= _MAX_LENGTH else None
    if match is None:
        raise BadNumber(f"{what} {text[:_MAX_LENGTH]!r} is not an unsigned number of at most six decimals")
    whole, fraction = match.groups()
    return f"{whole or 0}.{fraction}" if fraction else whole or "0"


class _Sizes(dict[str, str]):
    """Text to canonical text. Most numbers recur, so a look-up replaces the check and books share the strings."""

    def __missing__(self, text: str) -> str:
        if len(self) >= _MAX_REMEMBERED:
            self.clear()
        value = self._check(text)
        self[text] = value = text if value == text else value
        return value

    def _check(self, text: str) -> str:
        return _canonical(text, "size")


class _Prices(_Sizes):
    def _check(self, text: str) -> str:
        value = _canonical(text, "price")
        if value > "1":
            raise BadNumber(f"price {text!r} is above 1")
        return value


PRICES = _Prices()
SIZES = _Sizes()
exact_price = PRICES.__getitem__
exact_size = SIZES.__getitem__


def spell(value: Decimal) -> str:
    """A computed amount as it is written on the wire."""
    text = format(value, "f")
    return (text.rstrip("0").rstrip(".") if "." in text else text) if value else "0"
