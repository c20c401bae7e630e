"""What the venue says of our orders and trades, and what the tracker asks of it. None is a value that it left out."""

from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Literal, NamedTuple

from polybus.wire.accounts import FillStatus

Restriction = Literal["restarting", "post_only", "cancel_only", "disabled", "rate_limited", "unauthorised", "region"]
OrderStatus = Literal["live", "delayed", "matched", "cancelled", "expired"]
"""The last three are final. `matched` includes an order that filled in part, and whose rest was killed."""


class VenueOrder(NamedTuple):
    id: str
    status: OrderStatus | None
    size_matched: Decimal | None = None
    text: str = ""
    """The status in the venue's own words."""


class MakerPart(NamedTuple):
    """One resting order's part in a trade."""

    order_id: str | None
    token: str | None
    price: Decimal | None
    size: Decimal | None
    side: str | None = None
    address: str | None = None


class UserTrade(NamedTuple):
    id: str
    taker_order_id: str | None
    status: FillStatus | None
    price: Decimal | None
    size: Decimal | None
    makers: Sequence[MakerPart] = ()
    side: str | None = None
    """The taker's."""
    is_taker: bool = False
    """Our wallet was the taker."""
    matched_at: float | None = None
    transaction: str | None = None


class Unreadable(NamedTuple):
    """A row or event of which only the order ids in its text are known."""

    order_ids: Sequence[str]


UserEvent = VenueOrder | UserTrade | Unreadable


class Accepted(NamedTuple):
    venue_id: str | None
    status: OrderStatus
    """Here `matched` says only that some of it has matched."""
    making: Decimal | None = None
    taking: Decimal | None = None


class Failed(NamedTuple):
    """A request that did not succeed. Unless it has a `code`, the venue may have carried it out."""

    text: str
    code: str | None = None
    """That of a refusal which the venue documents, as paper trading has it too."""
    restriction: Restriction | None = None
    retry_after: float | None = None


class Cancel(NamedTuple):
    ids: list[str]


class Read(NamedTuple):
    started: float
    trades_after: int
    expected: Sequence[str] | None
    """None leaves the open orders out. Any of these ids that the list lacks is looked up by itself."""
    tokens: Sequence[str] | None
    """None leaves the balances out."""


class AccountSnapshot(NamedTuple):
    """Read in this order, so that `trades` explains whatever the others show."""

    orders: Sequence[VenueOrder] = ()
    cash: Decimal | None = None
    shares: Mapping[str, Decimal] = {}
    trades: Sequence[UserTrade | Unreadable] = ()


class Heartbeat(NamedTuple):
    sent: float


class CheckRegion(NamedTuple):
    pass


VenueRequest = Cancel | Read | Heartbeat | CheckRegion
