"""The venue's rules for orders: ticks, sizes, expiry and fees."""

from collections.abc import Iterable
from decimal import Decimal
from typing import Final

from polybus.book import spell
from polybus.book.money import LOT, MICRO, ONE, ZERO, fee_per_share, plain, round_down, round_up, total
from polybus.trading.core.payoff import Commitment
from polybus.wire.accounts import Mode, Order, OrderTerms
from polybus.wire.errors import BAD_REQUEST, RequestError
from polybus.wire.history import FillRow
from polybus.wire.market import Fee, Market

FEE_STEP: Final = Decimal("0.00001")
LOWEST_PRICE: Final = Decimal("0.0001")
MIN_MARKETABLE_BUY: Final = ONE
MAX_QUANTITY: Final = Decimal(10**9)
GTD_AHEAD_MS: Final = 180_000
GTD_EARLY_MS: Final = 60_000
IMMEDIATE: Final = ("FOK", "FAK")
_NO_FEE: Final = Fee("0", "1")


def taker_fee(fee: Fee, price: Decimal, shares: Decimal) -> Decimal:
    return plain(round_down(shares * fee_per_share(fee, price), FEE_STEP))


def shares_for(amount: Decimal, price: Decimal, tick: Decimal) -> Decimal:
    """What an amount of money buys, to two more decimals than the tick has."""
    last_digit_of_tick = ONE.scaleb(int(tick.normalize().as_tuple().exponent))
    return round_down(amount / price, min(LOT * last_digit_of_tick, LOT))


def make_order(request: OrderTerms, record: Market, account: str, mode: Mode, source: str, now_us: int) -> Order:
    """The order as the venue will take it. Raises `RequestError`, with the rule that it breaks as the code."""
    outcome = next((each.name for each in record.outcomes if each.token == request.token), None)
    if outcome is None:
        raise RequestError("unknown_token", f"{record.slug} has no outcome with that token")
    if record.fee is None and not request.post_only:
        raise RequestError("fee_unknown", f"the taker's fee in {record.slug} is not known; only post_only is taken")
    _check_time_in_force(request, now_us)
    price, tick = checked_number("price", request.price), Decimal(record.tick_size)
    if not tick <= price <= 1 - tick or price % tick:
        raise RequestError("bad_price", f"the price must be a multiple of {tick} from {tick} to {1 - tick}: {price}")
    size, amount = _quantity(request, price, tick)
    minimum = LOT if request.time_in_force in IMMEDIATE else max(Decimal(record.min_order_size), LOT)
    if amount is None and size < minimum:
        raise RequestError("min_size", f"{spell(size)} shares are fewer than the minimum of {spell(minimum)}")
    if amount is not None and amount < MIN_MARKETABLE_BUY:
        raise RequestError("min_amount", f"a purchase that takes must be for at least $1, not {spell(amount)}")
    return Order(
        account=account,
        client_id=request.client_id,
        mode=mode,
        source=source,
        market=record.market,
        slug=record.slug,
        token=request.token,
        outcome=outcome,
        side=request.side,
        time_in_force=request.time_in_force,
        price=plain(price),
        size=plain(size),
        amount=None if amount is None else plain(amount),
        post_only=request.post_only,
        expires_ms=request.expires_ms,
        created_us=now_us,
        updated_us=now_us,
    )


def commitment(order: Order, fee: Fee | None, fills: Iterable[FillRow] = ()) -> Commitment:
    """What is left of an order, at its limit price and with the highest fee that it can be charged.

    Fills that failed count as used, since the venue does not match that part of the order again.
    """
    fee = _NO_FEE if order.post_only or fee is None else fee
    if order.amount is None:
        left = max(order.size - total(fill.size for fill in fills), ZERO)
        shares = left if order.side == "BUY" else -left
        cost = shares * order.price + left * fee_per_share(fee, order.price)
    else:
        # At a lower price the amount buys more shares, and each is charged.
        left = max(order.amount - total(fill.notional for fill in fills), ZERO)
        dearest = min(_price_of_highest_fee(fee), order.price)
        shares = round_down(left / order.price, MICRO)
        cost = left + left * fee_per_share(fee, dearest) / dearest
    return Commitment(order.market, order.token, order.outcome, shares, round_up(cost, MICRO))


def _price_of_highest_fee(fee: Fee) -> Decimal:
    """The price at which the fee on each dollar spent is highest."""
    exponent = Decimal(fee.exponent)
    peak = (exponent - 1) / (2 * exponent - 1) if exponent > 1 else ZERO
    return max(round_up(peak, MICRO), LOWEST_PRICE)


def in_range(value: Decimal) -> bool:
    return value.is_finite() and MICRO <= value <= MAX_QUANTITY and len(value.as_tuple().digits) <= 60


def checked_number(name: str, value: Decimal) -> Decimal:
    if not in_range(value):
        raise RequestError(BAD_REQUEST, f"{name} must be a number from {MICRO} to {MAX_QUANTITY}")
    return value


def _quantity(request: OrderTerms, price: Decimal, tick: Decimal) -> tuple[Decimal, Decimal | None]:
    spends = request.side == "BUY" and request.time_in_force in IMMEDIATE
    if request.size is not None and request.amount is None:
        size = round_down(checked_number("size", request.size), LOT)
        if not spends:
            return size, None
        amount = round_down(size * price, LOT)
    elif request.amount is not None and request.size is None and spends:
        amount = round_down(checked_number("amount", request.amount), LOT)
    else:
        raise RequestError(BAD_REQUEST, "give a size; only a FOK or FAK purchase may give an amount instead")
    return shares_for(amount, price, tick), amount


def _check_time_in_force(request: OrderTerms, now_us: int) -> None:
    if request.post_only and request.time_in_force in IMMEDIATE:
        raise RequestError(BAD_REQUEST, "post_only needs GTC or GTD")
    if (request.time_in_force == "GTD") != (request.expires_ms is not None):
        raise RequestError(BAD_REQUEST, "GTD needs expires_ms, and nothing else takes it")
    if request.expires_ms is not None and request.expires_ms < now_us // 1000 + GTD_AHEAD_MS:
        raise RequestError("bad_expiry", f"expires_ms must be at least {GTD_AHEAD_MS // 1000} s ahead")
