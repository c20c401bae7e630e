"""Messages on `pm.v1.price.<symbol>`: the prices that up-or-down markets resolve by."""

import re
from typing import Final

from msgspec import Struct

SPOT: Final = "spot"
TWAP: Final = "twap"
"""An average over the last `window_secs`. Windows open and resolve by it, and not on the spot price."""

CHAINLINK: Final = "chainlink"
BINANCE: Final = "binance"
PYTH: Final = "pyth"
OTHER_PROVIDER: Final = "other"

FROM_TICK: Final = CHAINLINK
FROM_CATALOGUE: Final = "gamma"
"""The two values of a record's `price_to_beat_source`."""

HEARTBEAT_SECS: Final = 1.0
SILENT_SECS: Final = 5.0
"""A subscriber that hears nothing of a price for this long must take it for `stale`."""

is_amount = re.compile(r"[0-9]{1,18}(\.[0-9]{1,18})?").fullmatch


def provider_named_in(text: str) -> str | None:
    """The provider that a URL or a sentence names, such as `https://data.chain.link/streams/btc-usd`."""
    named = re.search(r"\b(chain\.?link|binance|pyth)\b", text.lower())
    return named[1].replace(".", "") if named else None


class _OfPrice(Struct, kw_only=True, gc=False):
    source: str
    symbol: str
    kind: str
    """`spot` or `twap`."""
    window_secs: int = 0
    provider: str
    """Whose price it is, as the venue says. Empty before the first tick."""
    sent_us: int

    @property
    def key(self) -> tuple[str, str, int]:
        """The same for all messages of one sequence."""
        return self.symbol, self.kind, self.window_secs


class PriceUpdate(_OfPrice, kw_only=True, tag="price"):
    """It stands alone. `seq` rises by one with each tick; a heartbeat or a change of status repeats it."""

    epoch: int
    seq: int
    status: str
    """`live` or `stale`."""
    value: str | None
    """The latest known. Null before the first tick."""
    event_ms: int
    """The provider's time of that value."""
    recv_us: int
    reason: str | None = None

    def gap_since(self, from_ms: int, reason: str) -> "PriceGap":
        """The gap that this tick ends."""
        return PriceGap(
            source=self.source,
            symbol=self.symbol,
            kind=self.kind,
            window_secs=self.window_secs,
            provider=self.provider,
            sent_us=self.sent_us,
            from_ms=from_ms,
            to_ms=self.event_ms,
            reason=reason,
        )


class PriceGap(_OfPrice, kw_only=True, tag="price_gap"):
    """Ticks between these two provider's times are missing. It comes just before the tick that ends it."""

    from_ms: int
    """0 if it is not known."""
    to_ms: int
    reason: str


PriceMessage = PriceUpdate | PriceGap
