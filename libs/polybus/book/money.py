"""Exact amounts: fees, rounding, and the cost of buying through a book's asks."""

from collections.abc import Callable, Iterable
from decimal import ROUND_CEILING, ROUND_FLOOR, ROUND_HALF_EVEN, Context, Decimal, localcontext
from functools import lru_cache, wraps
from typing import Any, Final, NamedTuple, ParamSpec, TypeVar

from polybus.book import spell
from polybus.wire.books import Level
from polybus.wire.market import Fee

ZERO: Final = Decimal(0)
ONE: Final = Decimal(1)
LOT: Final = Decimal("0.01")
"""Order sizes are multiples of this."""
MICRO: Final = Decimal("0.000001")

_FEE_UNIT: Final = Decimal("1e-30")
# Sizes have at most 24 digits and a share's fee 30 decimals, so no sum or product is ever rounded.
_EXACT: Final = Context(prec=100)

P = ParamSpec("P")
T = TypeVar("T")
Offer = tuple[Decimal, Decimal]
"""A price and a size."""


def exact(function: Callable[P, T]) -> Callable[P, T]:
    """Compute without rounding, whatever the caller's decimal context."""

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        with localcontext(_EXACT):
            return function(*args, **kwargs)

    return call


def round_up(value: Decimal, step: Decimal) -> Decimal:
    return (value / step).to_integral_value(ROUND_CEILING) * step


def round_down(value: Decimal, step: Decimal) -> Decimal:
    return (value / step).to_integral_value(ROUND_FLOOR) * step


def to_millionths(amount: Decimal) -> Decimal:
    """The venue counts money in millionths of a dollar."""
    return plain(amount.quantize(MICRO, ROUND_HALF_EVEN))


def plain(amount: Decimal) -> Decimal:
    """Without needless zeros or an exponent, which JSON would keep."""
    return Decimal(spell(amount))


def total(amounts: Iterable[Decimal | str]) -> Decimal:
    return sum(map(Decimal, amounts), ZERO)


@lru_cache(maxsize=16_384)
@exact
def fee_per_share(fee: Fee, price: Decimal) -> Decimal:
    """Only a fractional or very large exponent has more decimals than are kept, and is then rounded up."""
    exponent = Decimal(fee.exponent)
    curve = (price * (1 - price)) ** exponent if exponent else ONE
    return round_up(Decimal(fee.rate) * curve, _FEE_UNIT).normalize()


class Purchase(NamedTuple):
    """Shares bought from the best ask up."""

    taken: list[Offer]
    displayed: Decimal
    """The whole size of the last level touched."""
    cost: Decimal
    fee: Decimal

    @property
    def levels(self) -> list[Level]:
        return [(spell(price), spell(size)) for price, size in self.taken]

    def leg_fields(self, tick: Decimal) -> dict[str, Any]:
        """The part of a `Leg` that depends on its size."""
        return {
            "limit_price": spell(round_up(self.taken[-1][0], tick)),
            "size": spell(total(size for _, size in self.taken)),
            "levels": self.levels,
            "displayed": spell(self.displayed),
            "cost": spell(self.cost),
            "fee": spell(self.fee),
        }


@exact
def buy(offers: Iterable[Offer], size: Decimal, fee: Fee) -> Purchase | None:
    """None if the offers hold less than `size`. The fee is summed exactly, then rounded up once to six decimals."""
    taken: list[Offer] = []
    cost = charge = ZERO
    for price, displayed in offers:
        shares = min(size, displayed)
        taken.append((price, shares))
        cost += shares * price
        charge += shares * fee_per_share(fee, price)
        size -= shares
        if not size:
            return Purchase(taken, displayed, cost, round_up(charge, MICRO))
    return None
