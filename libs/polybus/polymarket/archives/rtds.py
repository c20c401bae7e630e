"""Reads the reference prices in frames of RTDS, the venue's earlier price socket."""

from decimal import Decimal, InvalidOperation, localcontext

import msgspec
from msgspec import Raw, Struct

from polybus.book.numbers import spell
from polybus.exchange.prices import PriceKey, Ticks
from polybus.wire.prices import BINANCE, CHAINLINK, SPOT, TWAP, is_amount
from polybus.wire.subjects import is_part

TOPICS = {
    "crypto_prices": (BINANCE, SPOT, 0),
    "crypto_prices_chainlink": (CHAINLINK, SPOT, 0),
    "crypto_prices_twap_thirty": (CHAINLINK, TWAP, 30),
    "crypto_prices_twap_sixty": (CHAINLINK, TWAP, 60),
}
SCALE_DIGITS = 18
TOLERANCE = Decimal("1e-4")


class _Point(Struct):
    timestamp: int = 0
    value: Raw = Raw(b"null")
    full_accuracy_value: Raw = Raw(b"null")


class _Payload(_Point):
    symbol: str = ""
    data: list[_Point] | None = None


class _Frame(Struct):
    topic: str
    payload: _Payload


_decode = msgspec.json.Decoder(_Frame, strict=False).decode


def read_prices(frame: bytes) -> Ticks | None:
    try:
        message = _decode(frame)
    except (ValueError, RecursionError):
        return None
    if message.topic not in TOPICS:
        return None
    provider, kind, window_secs = TOPICS[message.topic]
    payload, name = message.payload, message.payload.symbol.lower()
    if provider == BINANCE and "/" in name:  # Chainlink's spelling, so it is not known which price this is
        return None
    symbol = name.removesuffix("t") if name.endswith("usdt") else name.replace("/", "")
    given = [payload] if payload.data is None else payload.data
    points = [(point.timestamp, value) for point in given if (value := _value(point, is_scaled=kind == TWAP))]
    return Ticks(PriceKey(symbol, kind, window_secs), provider, points) if points and is_part(symbol) else None


def _value(point: _Point, *, is_scaled: bool) -> str | None:
    """A TWAP's exact value is an integer scaled by 10^18. For other topics, the rounded value shows whether it is."""
    rounded, exact = _number(point.value), _number(point.full_accuracy_value)
    value = rounded
    if exact:
        with localcontext(prec=60):
            unscaled = exact.scaleb(-SCALE_DIGITS)
        if rounded:
            value = next((each for each in (unscaled, exact) if abs(each - rounded) <= TOLERANCE * rounded), rounded)
        else:
            value = unscaled if is_scaled else exact
    return text if value and is_amount(text := spell(value)) else None


def _number(raw: Raw) -> Decimal | None:
    try:
        number = Decimal(bytes(raw)[:80].strip(b'"').decode("ascii", "replace"))
    except InvalidOperation:
        return None
    return number if number.is_finite() and number > 0 and abs(number.adjusted()) < 40 else None
