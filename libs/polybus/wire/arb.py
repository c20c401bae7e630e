"""Messages on `pm.v1.arb`."""

from typing import Final, Literal

from msgspec import Struct

from polybus.wire.books import Level
from polybus.wire.market import Fee

GONE: Final = "gone"
NOT_LIVE: Final = "not_live"
REMOVED: Final = "removed"
UNVERIFIED: Final = "unverified"


class Leg(Struct, frozen=True, kw_only=True):
    """Buy `size` shares of `token` at `limit_price` or better."""

    market: str
    slug: str
    token: str
    outcome: str
    limit_price: str
    size: str
    levels: list[Level]
    """What is bought at each price, best first."""
    displayed: str
    """All that the book shows at the last of those prices."""
    cost: str
    fee: str
    fee_schedule: Fee
    tick_size: str
    min_order_size: str
    taker_delay_ms: int = 0
    epoch: int
    seq: int


class Opportunity(Struct, frozen=True, kw_only=True):
    """Each message stands alone. An open one is repeated as `changed`, with the same `revision`, before it expires."""

    type: Literal["opened", "changed", "closed"]
    source: str
    id: str
    """The same from `opened` to `closed`."""
    key: str
    """The strategy and its markets. When another worker takes them over, the `id` is new and the `key` is not."""
    revision: int
    strategy: str
    group: str
    basket: str | None
    """The neg-risk event, if the markets belong to one."""
    exhaustive: bool
    """One of the legs' markets is certain to resolve to Yes."""
    legs: list[Leg]
    size: str
    """Shares of each leg."""
    cost: str
    fees: str
    payout: str
    """The least that the legs pay together, however the markets resolve."""
    profit: str
    """`payout` less `cost` and `fees`."""
    edge: str
    """`profit` over `cost` plus `fees`, rounded down to six decimals."""
    event_ms: int
    recv_us: int
    opened_us: int
    sent_us: int
    expires_us: int
    """Without another message by then, treat it as closed."""
    reason: str | None = None
    """Why it closed: `gone`, `not_live`, `removed` (from its worker) or `unverified`."""
