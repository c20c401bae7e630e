"""Which of the venue's errors are certain refusals. Any other leaves it open whether the request was carried out."""

from typing import Final

from polybus.polymarket.trading.messages import Failed, Restriction

VENUE_UNAVAILABLE: Final = "venue_unavailable"
NO_LIQUIDITY: Final = "no_liquidity"
NOT_ENOUGH_BALANCE: Final = "not_enough_balance"
"""Of cash or of shares: the venue does not say which."""

_CODES: Final = {
    "couldn't be fully filled": NO_LIQUIDITY,
    "no orders found to match": NO_LIQUIDITY,
    "not enough balance": NOT_ENOUGH_BALANCE,
    "crosses book": "crosses_book",
    "breaks minimum tick size": "bad_price",
    "lower than the minimum": "min_size",
    "invalid amount for a marketable": "min_amount",
    "invalid expiration": "bad_expiry",
    "not yet ready": "not_live",
    "market is closed": "not_live",
    "post-only mode": VENUE_UNAVAILABLE,
    **dict.fromkeys(
        (
            "address banned",
            "closed only mode",
            "maker address not allowed",
            "invalid signature",
            "invalid amounts",
            "invalid nonce",
            "invalid post-only order",
            "owner of the api key",
        ),
        "venue_refused",
    ),
}
"""By a part of the error's text. The first that fits counts."""


def refusal_code(text: str) -> str | None:
    return next((code for part, code in _CODES.items() if part in text.lower()), None)


def failure(status: int, text: str, retry_after: float | None = None) -> Failed:
    """Of a reply with an error status. The venue gives 400 and 404 for internal errors too, so the text decides."""
    if restriction := _restriction(status, text.lower()):
        return Failed(text, VENUE_UNAVAILABLE, restriction, retry_after)
    return Failed(text, refusal_code(text) if status == 400 else None, None, retry_after)


def _restriction(status: int, text: str) -> Restriction | None:
    if status == 503 and "cancel-only" in text:
        return "cancel_only"
    if status == 503 and ("post-only" in text or "post_only" in text):
        return "post_only"
    if status == 503 and "trading" in text and "disabled" in text:
        return "disabled"
    if status == 403 and "region" in text:
        return "region"
    by_status: dict[int, Restriction] = {
        401: "unauthorised",
        403: "unauthorised",
        425: "restarting",
        429: "rate_limited",
    }
    return by_status.get(status)
