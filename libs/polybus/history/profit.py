"""One account's realised profit by time, day and market, worked out from its history. There is no I/O here.

A sale or a merge realises its cash less the average cost of its shares, and a payout its cash less all cost that is
left in the market. So a closed market's profit is exactly the cash that it brought in, after fees.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Final

from msgspec import Struct

from polybus.book.money import MICRO, ZERO, exact, round_down
from polybus.wire.accounts import Conversion
from polybus.wire.history import AdjustmentRow, ConversionRow, FillRow, PayoutRow, Row

DAY_US: Final = 86_400_000_000
MAX_POINTS: Final = 500


class Totals(Struct):
    profit: Decimal = ZERO
    volume: Decimal = ZERO
    """The money that fills moved, before fees."""
    fees: Decimal = ZERO
    fills: int = 0


@dataclass
class _Shares:
    size: Decimal = ZERO
    cost: Decimal = ZERO

    def add(self, size: Decimal, cost: Decimal) -> None:
        self.size += size
        self.cost += cost

    def take(self, size: Decimal) -> Decimal:
        """Returns what they cost."""
        cost = self.cost if size >= self.size else round_down(self.cost * size / self.size, MICRO)
        self.add(-min(size, self.size), -cost)
        return cost


@dataclass
class _Position:
    """In one market. A split does not name its tokens, so each of the two outcomes gets its token at its first use."""

    outcomes: tuple[_Shares, _Shares] = field(default_factory=lambda: (_Shares(), _Shares()))
    first_token: str | None = None

    def of(self, token: str) -> _Shares:
        self.first_token = self.first_token or token
        return self.outcomes[0] if token == self.first_token else self.outcomes[1]


class Profit:
    """Give it the rows of all tables in the order of their times."""

    def __init__(self) -> None:
        self._reset()

    def _reset(self) -> None:
        self.total = Totals()
        self.by_market: defaultdict[str, Totals] = defaultdict(Totals)
        """By slug."""
        self.by_day: defaultdict[int, Totals] = defaultdict(Totals)
        """By the number of days since 1970."""
        self.points: list[tuple[int, Decimal]] = []
        """Times, and the profit until then: the first, and the last in each step of time."""
        self._step_us = 1_000_000
        self._positions: defaultdict[str, _Position] = defaultdict(_Position)

    @exact
    def add(self, row: Row) -> None:
        if isinstance(row, FillRow) and row.status in ("matched", "confirmed"):
            self._book(row.slug, row.at_us, Totals(self._trade(row), row.notional, row.fee, 1))
        elif isinstance(row, PayoutRow):
            self._book(row.slug, row.at_us, Totals(row.payout - self._pay(row)))
        elif isinstance(row, ConversionRow) and row.conversion.state == "confirmed":
            self._book(row.conversion.slug, row.at_us, Totals(self._convert(row.conversion)))
        elif isinstance(row, AdjustmentRow) and row.kind == "deleted":  # what follows is of a new account
            self._reset()
        elif isinstance(row, AdjustmentRow) and row.market and row.token:
            self._positions[row.market].of(row.token).add(row.size, row.cost)
            if row.slug:
                self._book(row.slug, row.at_us, Totals(row.cash + row.cost))

    def _trade(self, fill: FillRow) -> Decimal:
        shares = self._positions[fill.market].of(fill.token)
        if fill.side == "SELL":
            return fill.notional - fill.fee - shares.take(fill.size)
        shares.add(fill.size, fill.notional + fill.fee)
        return ZERO

    def _pay(self, payout: PayoutRow) -> Decimal:
        """Returns the cost of the shares that were paid."""
        position = self._positions.pop(payout.market, None)
        return sum((shares.cost for shares in position.outcomes), ZERO) if position else ZERO

    def _convert(self, conversion: Conversion) -> Decimal:
        if conversion.kind == "redeem":  # its payout has counted it
            return ZERO
        position = self._positions[conversion.market]
        if conversion.kind == "split":
            for shares in position.outcomes:
                shares.add(conversion.size, -conversion.cash / 2)
            return ZERO
        merged = [position.of(conversion.token)] if conversion.token else list(position.outcomes)
        return conversion.cash - sum((shares.take(conversion.size) for shares in merged), ZERO)

    def _book(self, slug: str, at_us: int, change: Totals) -> None:
        for totals in self.total, self.by_market[slug], self.by_day[at_us // DAY_US]:
            totals.profit += change.profit
            totals.volume += change.volume
            totals.fees += change.fees
            totals.fills += change.fills
        if not self.points:
            self.points.append((at_us, ZERO))
        if change.profit:
            self.points.append((at_us, self.total.profit))
        while len(self.points) > MAX_POINTS:
            first, *later = self.points
            self.points = [first, *{point[0] // self._step_us: point for point in later}.values()]
            if len(self.points) > MAX_POINTS // 2:
                self._step_us *= 2
