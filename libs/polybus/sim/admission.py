"""Whether the venue accepts an order or a cancel. Each check raises `OrderRefused`, in the venue's own words."""

from collections import Counter
from collections.abc import Iterable
from decimal import Decimal

from polybus.sim.balances import MILLION, Balances
from polybus.sim.book import MIN_ORDER_SIZE, ONE, PRICE_TEXT, TrueBook, size_text
from polybus.sim.faults import Faults
from polybus.sim.timeline import Timeline
from polybus.sim.wallets import ZERO, OrderRefused, SimWallet, UserOrder

MIN_MARKETABLE_PURCHASE = 1
GTD_AHEAD_SECS = 170
"""The SDK asks for 180, and the order takes a while to arrive."""
NOT_ENOUGH = "not enough balance / allowance"


class Admission:
    def __init__(self, timeline: Timeline, faults: Faults, balances: Balances, provocations: Counter[str]) -> None:
        self._timeline, self._faults, self._balances, self._provocations = timeline, faults, balances, provocations

    def check_cancel(self, wallet: SimWallet, count: int) -> None:
        self._check_mode(None)
        if not wallet.cancel_limit.take(self._timeline.now / 1000, count):
            self._provocations["cancel_rate"] += 1
            raise _rate_limited()

    def check_access(self, order: UserOrder) -> None:
        """The region, the venue's mode and the rate limit."""
        if self._faults.trigger("geoblock"):
            raise OrderRefused(403, "Trading restricted in your region")
        self._check_mode(order)
        if not order.wallet.order_limit.take(self._timeline.now / 1000):
            self._provocations["order_rate"] += 1
            raise _rate_limited()

    def check_terms(self, order: UserOrder, book: TrueBook, *, crosses: bool) -> None:
        invalid = f"order {order.id} is invalid."
        if order.price % book.tick or not 0 < order.price < ONE:
            price, tick = size_text(Decimal(order.price) / ONE), PRICE_TEXT[book.tick]
            raise OrderRefused(400, f"{invalid} Price ({price}) breaks minimum tick size rule: {tick}")
        if order.can_rest and order.size < MIN_ORDER_SIZE:
            size = size_text(order.size)
            raise OrderRefused(400, f"{invalid} Size ({size}) lower than the minimum: {MIN_ORDER_SIZE}")
        too_soon = order.expiration < self._timeline.now / 1000 + GTD_AHEAD_SECS
        if too_soon if order.kind == "GTD" else order.expiration:
            raise OrderRefused(400, "invalid expiration")
        if order.post_only and crosses:
            raise OrderRefused(400, "invalid post-only order: order crosses book")
        marketable = crosses or not order.can_rest
        if marketable and order.side == "BUY" and _cost(order) < MIN_MARKETABLE_PURCHASE:
            cost = size_text(_cost(order))
            raise OrderRefused(400, f"invalid amount for a marketable BUY order (${cost}), min size: $1")

    def check_funds(self, order: UserOrder, open_orders: Iterable[UserOrder]) -> None:
        if spender := self._balances.unapproved_spender(order):
            raise OrderRefused(400, f"{NOT_ENOUGH}: the allowance is not enough -> spender: {spender}, allowance: 0")
        available, needed = self._available(order, open_orders), _needs(order)
        if needed > available:
            figures = f"balance: {int(max(available, ZERO) * MILLION)}, order amount: {int(needed * MILLION)}"
            raise OrderRefused(400, f"{NOT_ENOUGH}: the balance is not enough -> {figures}")

    def _check_mode(self, order: UserOrder | None) -> None:
        """None stands for a cancel."""
        active = self._faults.trigger("restriction")
        mode = active and (active.fault.variant or "restarting")
        if mode == "restarting":
            raise OrderRefused(425, "the matching engine is restarting")
        if mode == "disabled":
            raise OrderRefused(503, "Trading is currently disabled. Check polymarket.com for updates")
        if mode == "trading_is_disabled":
            raise OrderRefused(503, "trading is disabled")
        if mode == "rate_limited":
            raise _rate_limited()
        if order and mode == "cancel_only":
            message = "Trading is currently cancel-only. New orders are not accepted, but cancels are allowed."
            raise OrderRefused(503, message)
        if order and mode == "post_only" and not order.post_only:
            message = "post-only mode: only post-only orders and cancels are allowed"
            raise OrderRefused(503, message, code="post_only_mode", retry_after_seconds=2)

    def _available(self, order: UserOrder, open_orders: Iterable[UserOrder]) -> Decimal:
        """Cash for a buy and shares for a sale, less what open orders and unconfirmed trades will take."""
        wallet, buying = order.wallet, order.side == "BUY"

        def competes(other: UserOrder) -> bool:
            return other.wallet is wallet and other.side == order.side and (buying or other.token == order.token)

        held = wallet.cash if buying else self._balances.sellable(wallet, order.token)
        owed = sum(-(trade.cash if buying else trade.shares) for trade in wallet.unconfirmed if competes(trade.order))
        reserved = sum(_needs(other) for other in open_orders if competes(other))
        return held - owed - reserved


def _rate_limited() -> OrderRefused:
    return OrderRefused(429, "Too Many Requests", retry_after_seconds=1)


def _cost(order: UserOrder) -> Decimal:
    """The most that the rest of a purchase costs, before fees."""
    if order.amount is not None:
        return order.amount
    return (order.size - order.matched) * order.price / ONE


def _needs(order: UserOrder) -> Decimal:
    """Shares for a sale, and cash for a purchase. An order that rests pays no more fees."""
    if order.side == "SELL":
        return order.size - order.matched
    return _cost(order) + (order.expected_fee if order.status == "DELAYED" else ZERO)
