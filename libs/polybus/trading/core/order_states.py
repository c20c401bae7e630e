"""The states of an order, and which can follow which."""

from collections.abc import Mapping
from typing import Final

from polybus.wire.accounts import Order, OrderState

NEXT_STATES: Final[Mapping[OrderState, tuple[OrderState, ...]]] = {
    "sent": ("open", "partly_filled", "unknown", "filled", "cancelled", "expired", "rejected"),
    "open": ("partly_filled", "unknown", "filled", "cancelled", "expired"),
    "partly_filled": ("unknown", "filled", "cancelled", "expired"),
    "unknown": ("open", "partly_filled", "filled", "cancelled", "expired", "rejected"),
    "filled": (),
    # An order that has ended changes only when a fill is reported late.
    "cancelled": ("filled",),
    "expired": ("filled",),
    "rejected": ("filled", "cancelled"),
}


def state_after_report(order: Order, reported: OrderState) -> OrderState:
    """The order's state once its executor has reported another. A report that the table forbids changes nothing."""
    was_placed = order.filled > 0 or order.state in ("open", "partly_filled")
    if reported == "open" and order.filled:
        reported = "partly_filled"
    elif reported == "rejected" and was_placed:
        reported = "cancelled"
    return reported if reported in NEXT_STATES[order.state] else order.state


def state_after_fill(order: Order) -> OrderState:
    """`order` already includes the fill. Only the executor knows when an order with an `amount` is complete."""
    if order.amount is None and order.filled >= order.size:
        return "filled"
    if order.state in ("sent", "open"):
        return "partly_filled"
    return "cancelled" if order.state == "rejected" else order.state
