"""The executor's protocol, and the executor that fills on paper."""

from collections.abc import Callable
from decimal import Decimal
from typing import Final, Protocol

from msgspec.structs import replace

from polybus.book import BookView, spell
from polybus.strategy.money import buy
from polybus.trading.liquidity import Liquidity
from polybus.wire.arb import Leg
from polybus.wire.books import LIVE
from polybus.wire.orders import Approved, Fill

NO_LIQUIDITY: Final = "no_liquidity"
NOT_LIVE: Final = "not_live"
TIMED_OUT: Final = "timed_out"
GRACE_US: Final = 2_000_000
"""How late a fill may be, for want of a book or because the trader was away."""

Books = Callable[[str], BookView | None]
"""A market's books, or None while they are on their way."""


class Executor(Protocol):
    """The desk keeps each approved order, across restarts too, and offers it from `due_us` on until it is done."""

    def due_us(self, order: Approved) -> int: ...

    def execute(self, order: Approved, books: Books, now_us: int) -> list[Fill] | None:
        """One fill for each leg, or None to be asked again."""


class PaperExecutor:
    """Fills each leg whole or not at all, against what its book shows `delay_ms` after the approval."""

    def __init__(self, delay_ms: int, liquidity: Liquidity) -> None:
        self._delay_us, self._liquidity = delay_ms * 1000, liquidity

    def due_us(self, order: Approved) -> int:
        return order.sent_us + self._delay_us

    def execute(self, order: Approved, books: Books, now_us: int) -> list[Fill] | None:
        if now_us > self.due_us(order) + GRACE_US:
            return [replace(_unfilled(leg), reason=TIMED_OUT) for leg in order.legs]
        states = [state for leg in order.legs if (state := books(leg.market)) is not None]
        if len(states) < len(order.legs):
            return None
        return [self._fill(leg, state) for leg, state in zip(order.legs, states, strict=True)]

    def _fill(self, leg: Leg, state: BookView) -> Fill:
        fill = replace(_unfilled(leg), epoch=state.epoch, seq=state.seq)
        if state.status != LIVE or leg.token not in state.books:
            return replace(fill, reason=NOT_LIVE)
        self._liquidity.observe(leg.market, state)
        within = [level for level in state.books[leg.token].ask_levels() if "0" < level[0] <= leg.limit_price]
        bought = buy(self._liquidity.left(leg.market, leg.token, within), Decimal(leg.size), leg.fee_schedule)
        if bought is None:
            return replace(fill, reason=NO_LIQUIDITY)
        self._liquidity.take(leg.market, leg.token, bought.levels)
        return replace(fill, size=leg.size, levels=bought.levels, cost=spell(bought.cost), fee=spell(bought.fee))


def _unfilled(leg: Leg) -> Fill:
    return Fill(market=leg.market, slug=leg.slug, token=leg.token, outcome=leg.outcome)
