"""The orders that a bot asks for."""

from decimal import Decimal, InvalidOperation
from typing import ClassVar, TypedDict

from msgspec import Struct

from polybus.client.views import OutcomeBook
from polybus.wire.accounts import OrderTerms, Side, TimeInForce

Number = Decimal | int | str | float
"""A float counts as the digits that it prints as."""


class OrderOptions(TypedDict, total=False):
    time_in_force: TimeInForce
    post_only: bool
    expires_ms: int
    client_id: str


def as_decimal(name: str, value: Number) -> Decimal:
    try:
        return Decimal(str(value))
    except InvalidOperation:
        raise ValueError(f"{name} must be a number, not {value!r}") from None


class NewOrder(Struct, frozen=True):
    """A `Bid` or an `Ask`."""

    side: ClassVar[Side]

    outcome: OutcomeBook
    price: Number
    size: Number | None = None
    amount: Number | None = None
    time_in_force: TimeInForce = "GTC"
    post_only: bool = False
    expires_ms: int | None = None
    client_id: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.outcome, OutcomeBook):
            raise TypeError(f'an order needs an outcome, such as book["Yes"], and not {self.outcome!r:.80}')

    def terms(self, client_id: str) -> OrderTerms:
        book = self.outcome.market
        return OrderTerms(
            client_id=client_id,
            market=book.market,
            token=self.outcome.token,
            side=self.side,
            price=as_decimal("price", self.price),
            size=None if self.size is None else as_decimal("size", self.size),
            amount=None if self.amount is None else as_decimal("amount", self.amount),
            time_in_force=self.time_in_force,
            post_only=self.post_only,
            expires_ms=self.expires_ms,
            source=book.source or None,
        )


class Bid(NewOrder, frozen=True):
    """An order to buy, such as `Bid(book["Yes"], "0.45", 20)`. The options are those of `Account.buy`."""

    side = "BUY"


class Ask(NewOrder, frozen=True):
    """An order to sell shares that are held, such as `Ask(book["Yes"], "0.55", 20)`."""

    side = "SELL"
