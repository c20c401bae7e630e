"""An opportunity's legs at a smaller size than was announced."""

from bisect import bisect_right
from collections.abc import Iterable
from decimal import Decimal

from msgspec.structs import replace

from polybus.strategy.money import LOT, MICRO, buy, fee_per_share, round_down, round_up, total
from polybus.trading.liquidity import Liquidity
from polybus.wire.arb import Leg, Opportunity
from polybus.wire.orders import Approved


def max_cost(legs: Iterable[Leg]) -> Decimal:
    """With fees, if every share is bought at its limit price."""
    priced = ((Decimal(leg.size), Decimal(leg.limit_price), leg.fee_schedule) for leg in legs)
    return total(size * price + round_up(size * fee_per_share(fee, price), MICRO) for size, price, fee in priced)


class Sizing:
    """Works from the levels in the message, less what paper fills have taken and pending orders will."""

    def __init__(self, opportunity: Opportunity, liquidity: Liquidity, pending: Iterable[Approved]) -> None:
        self._legs = opportunity.legs
        ordered = [leg for order in pending for leg in order.legs]
        self._offers = []
        for leg in self._legs:
            shown = [*leg.levels[:-1], (leg.levels[-1][0], leg.displayed)]
            claimed = [level for other in ordered if other.token == leg.token for level in other.levels]
            self._offers.append(list(liquidity.left(leg.market, leg.token, shown, claimed)))
        depth = min(total(size for _, size in offers) for offers in self._offers)
        self.largest = round_down(min(depth, Decimal(opportunity.size)), LOT)
        self.smallest = max(LOT, *(Decimal(leg.min_order_size) for leg in self._legs))

    def affordable(self, budget: Decimal) -> Decimal:
        """The largest size that cannot cost more than `budget`."""
        lots = range(1, int(self.largest / LOT) + 1)
        return LOT * bisect_right(lots, budget, key=lambda count: max_cost(self.legs(count * LOT)))

    def legs(self, size: Decimal) -> list[Leg]:
        legs = []
        for leg, offers in zip(self._legs, self._offers, strict=True):
            if (bought := buy(offers, size, leg.fee_schedule)) is None:
                raise ValueError(f"{size} shares are more than the {self.largest} on offer")
            legs.append(replace(leg, **bought.leg_fields(Decimal(leg.tick_size))))
        return legs
