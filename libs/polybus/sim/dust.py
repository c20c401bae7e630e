"""Rounding dust: the venue's sizes and prices that are slightly off. There is none without `quirks`."""

import random
from decimal import Decimal

from polybus.runtime.config.sim import SimSettings
from polybus.sim.book import ONE, size_text
from polybus.sim.catalogue import SimMarket
from polybus.sim.wallets import MICRO, Match, UserOrder, fee_of, money_of

SHORTFALL_CHANCE = 0.1
MATCHED_ERROR_CHANCE = 0.1
OFF_TICK_CHANCE = 0.3
MAX_SIZE_DUST = Decimal("0.01")
MAX_PRICE_DUST = Decimal("4e-9")
PRICE_DUST_UNIT = Decimal("1e-16")


class Dust:
    def __init__(self, settings: SimSettings) -> None:
        self._quirks = settings.quirks
        self._random = random.Random(f"dust {settings.seed}")

    def add_to(self, order: UserOrder) -> None:
        """Decide whether a new order will end short of its size, or have its `size_matched` misreported."""
        may_end_short = order.amount is None and order.kind != "FOK" and order.size > MAX_SIZE_DUST
        if may_end_short and self._happens(SHORTFALL_CHANCE):
            order.shortfall = self._shares()
        elif self._happens(MATCHED_ERROR_CHANCE):
            order.matched_error = self._random.choice((-1, 1)) * self._shares()

    def maker_price(self, market: SimMarket, match: Match, *, flipped: bool) -> str:
        """The price to report for a match, of the other outcome if `flipped`. It gives the true money and fee."""
        price = Decimal(match.price) / ONE
        if self._happens(OFF_TICK_CHANCE):
            most = int(min(MAX_PRICE_DUST, MICRO / 2 / match.size) / PRICE_DUST_UNIT)
            near = price + self._random.randint(-most, most) * PRICE_DUST_UNIT
            same_money = money_of(match.size, near) == money_of(match.size, price)
            same_fee = fee_of(market, match.size, near) == fee_of(market, match.size, price)
            if same_money and same_fee:
                price = near
        return size_text(1 - price if flipped else price)

    def _shares(self) -> Decimal:
        return self._random.randint(1, int(MAX_SIZE_DUST / MICRO)) * MICRO

    def _happens(self, chance: float) -> bool:
        return self._quirks and self._random.random() < chance
