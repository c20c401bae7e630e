"""What the venue says of our orders and trades, and what the tracker asks of it."""

from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Literal, NamedTuple

import msgspec
from msgspec import Struct

Restriction = Literal["restarting", "post_only", "cancel_only", "disabled", "rate_limited", "unauthorised", "region"]


class VenueOrder(Struct, tag_field="event_type", tag="order"):
    id: str
    size_matched: Decimal
    status: str | None = None
    type: str = ""
    """On the user channel: `PLACEMENT`, `UPDATE` or `CANCELLATION`."""


class MakerOrder(Struct):
    order_id: str
    asset_id: str
    price: Decimal
    matched_amount: Decimal


class UserTrade(Struct, tag_field="event_type", tag="trade"):
    id: str
    taker_order_id: str
    status: str
    price: Decimal
    size: Decimal
    maker_orders: list[MakerOrder] | None = None


class Accepted(NamedTuple):
    venue_id: str
    status: str
    """`live`, `matched` or `delayed`."""
    shares: Decimal


class Failed(NamedTuple):
    """A request that did not succeed. Unless it is `certain`, the venue may have carried it out."""

    reason: str
    certain: bool = False
    restriction: Restriction | None = None
    retry_after: float | None = None


class AccountSnapshot(NamedTuple):
    """Read in this order, so that `trades` explains whatever the others show."""

    orders: Sequence[VenueOrder]
    cash: Decimal
    shares: Mapping[str, Decimal]
    trades: Sequence[UserTrade]


class Cancel(NamedTuple):
    ids: list[str]


class Read(NamedTuple):
    started: float
    trades_after: int
    tokens: list[str]


class Heartbeat(NamedTuple):
    pass


_Event = VenueOrder | UserTrade
_decoder = msgspec.json.Decoder(_Event | list[_Event])


def decode_events(text: str | bytes) -> list[_Event]:
    """A message of the user channel. Raises `msgspec.DecodeError`."""
    events = _decoder.decode(text)
    return events if isinstance(events, list) else [events]
