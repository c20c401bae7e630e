"""A user's wallet, orders and trades, exactly as they are. `user_rows` has what the venue says of them."""

from collections import defaultdict
from dataclasses import dataclass, field
from decimal import ROUND_FLOOR, ROUND_HALF_EVEN, Decimal
from typing import Any, NamedTuple

from polybus.runtime.pacing import TokenBucket
from polybus.sim.book import ASK, BID, ONE, PRICE_TEXT, mirror, size_text
from polybus.sim.catalogue import SimMarket

Json = dict[str, Any]
ZERO = Decimal(0)
MICRO = Decimal("0.000001")
FEE_UNIT = Decimal("0.00001")


class OrderRefused(Exception):
    """An error reply."""

    def __init__(self, status: int, message: str, **more: object) -> None:
        super().__init__(message)
        self.status, self.body = status, {"error": message, **more}


@dataclass(eq=False)
class SimWallet:
    """`cash` and `shares` change when a trade is confirmed, or a transaction is mined."""

    address: str
    cash: Decimal
    shares: defaultdict[str, Decimal] = field(default_factory=lambda: defaultdict(Decimal))
    trades: list["WalletTrade"] = field(default_factory=list)
    unconfirmed: list["WalletTrade"] = field(default_factory=list)
    order_limit: TokenBucket = field(default_factory=lambda: TokenBucket(40, 60))
    cancel_limit: TokenBucket = field(default_factory=lambda: TokenBucket(80, 120))

    def held(self, token: str | None) -> Decimal:
        """A token's shares, or with None the cash."""
        return self.cash if token is None else self.shares.get(token, ZERO)


@dataclass(eq=False, kw_only=True)
class UserOrder:
    id: str
    key: str
    wallet: SimWallet
    market: SimMarket
    outcome: int
    side: str
    price: int
    size: Decimal
    amount: Decimal | None = None
    """What a FOK or FAK buy spends."""
    kind: str = "GTC"
    post_only: bool = False
    expiration: int = 0
    status: str = "DELAYED"
    matched: Decimal = ZERO
    trades: list["WalletTrade"] = field(default_factory=list, repr=False)
    received_ms: float = 0
    expected_fee: Decimal = ZERO
    """The taker's fee on what it would have matched when it arrived."""
    shortfall: Decimal = ZERO
    """The venue ends it as `MATCHED` with this many shares unfilled."""
    matched_error: Decimal = ZERO
    """What the venue adds to `matched` when it reports it."""

    @property
    def can_rest(self) -> bool:
        return self.kind in ("GTC", "GTD")

    @property
    def remaining(self) -> Decimal:
        """The shares that can still fill."""
        return self.size - self.shortfall - self.matched

    @property
    def token(self) -> str:
        return self.market.tokens[self.outcome]

    @property
    def book_side(self) -> int:
        """Where it would rest in the first outcome's book."""
        return (BID if self.side == "BUY" else ASK) ^ self.outcome

    @property
    def book_price(self) -> int:
        return mirror(self.price, self.outcome)

    def json(self) -> Json:
        return {
            "id": self.id,
            "owner": self.key,
            "maker_address": self.wallet.address,
            "market": self.market.id,
            "asset_id": self.token,
            "outcome": self.market.outcomes[self.outcome],
            "side": self.side,
            "price": PRICE_TEXT[self.price],
            "original_size": size_text(self.size),
            "size_matched": size_text(self.matched),
            "order_type": self.kind,
            "status": self.status,
            "created_at": int(self.received_ms / 1000),
            "expiration": str(self.expiration),
        }


class Match(NamedTuple):
    """Shares at a price of the order's own outcome."""

    price: int
    size: Decimal


@dataclass(eq=False)
class WalletTrade:
    order: UserOrder
    cash: Decimal
    shares: Decimal
    """This and `cash` are what the wallet gains."""
    json: Json
    maker_prices: list[str]
    """The price that the venue reports for each of `maker_orders`."""
    blank_while_pending: bool
    announced_ms: float = 0
    """When its first event is sent on the user channel."""


def money_of(size: Decimal, price: Decimal) -> Decimal:
    """What changes hands in one match, in whole millionths."""
    return (size * price).quantize(MICRO, ROUND_HALF_EVEN)


def fee_of(market: SimMarket, size: Decimal, price: Decimal) -> Decimal:
    """What the taker of one match pays."""
    rate = Decimal(str(market.tag.fee_rate or 0))
    return (size * rate * price * (1 - price)).quantize(FEE_UNIT, ROUND_FLOOR)


def total_size(matches: list[Match]) -> Decimal:
    return sum((each.size for each in matches), ZERO)


def total_money(matches: list[Match]) -> Decimal:
    return sum((money_of(each.size, Decimal(each.price) / ONE) for each in matches), ZERO)


def total_fee(market: SimMarket, matches: list[Match]) -> Decimal:
    return sum((fee_of(market, each.size, Decimal(each.price) / ONE) for each in matches), ZERO)
