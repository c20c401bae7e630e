"""Says where a backtest's profit came from, market by market. There is no I/O here, and no clock."""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Final, NamedTuple

from polybus.backtest.result import MarketResult, Markout, ProfitParts
from polybus.book.money import MICRO, ZERO, exact, plain, round_down, total
from polybus.runtime.pacing import NEVER
from polybus.wire.accounts import AccountPosition, Conversion, Fill, Payout

MARKOUT_SECS: Final = (1, 5, 30)

Midpoints = Callable[[str, str], Decimal | None]
"""That of a market's token now, if its book is live."""


@dataclass
class _Market:
    slug: str
    winner: str | None = None
    fills: int = 0
    volume: Decimal = ZERO
    cash: Decimal = ZERO
    spread: Decimal = ZERO
    fees: Decimal = ZERO
    settlement: Decimal = ZERO


class ProfitAttribution:
    """A market's profit is its cash and the worth of its shares. What the other parts leave is the price moves."""

    def __init__(self) -> None:
        self._markets: dict[str, _Market] = {}

    def note_fill(self, fill: Fill, midpoint: Decimal | None) -> None:
        """Without a midpoint, the fill is taken to be at it."""
        market, sign = self._market(fill), 1 if fill.side == "BUY" else -1
        market.fills += 1
        market.volume += fill.notional
        market.cash -= sign * fill.notional + fill.fee
        market.fees -= fill.fee
        if midpoint is not None:
            market.spread += sign * (fill.size * midpoint - fill.notional)

    def note_conversion(self, conversion: Conversion) -> None:
        self._market(conversion).cash += conversion.cash

    def note_payout(self, payout: Payout, last_worth: Decimal) -> None:
        """`last_worth` is that of the shares at their last live midpoints."""
        market = self._market(payout)
        market.cash += payout.payout
        market.settlement += payout.payout - last_worth

    def note_winner(self, market: str, winner: str | None) -> None:
        if market in self._markets:
            self._markets[market].winner = winner

    @exact
    def results(self, held: Iterable[AccountPosition]) -> list[MarketResult]:
        worth: dict[str, Decimal] = {}
        for each in held:
            worth[each.market] = worth.get(each.market, ZERO) + worth_of(each.size, each.cost, each.mark)
        results = []
        for name, market in self._markets.items():
            profit = market.cash + worth.get(name, ZERO)
            parts = ProfitParts(
                spread=plain(market.spread),
                price_moves=plain(profit - market.spread - market.fees - market.settlement),
                fees=plain(market.fees),
                settlement=plain(market.settlement),
            )
            results.append(
                MarketResult(
                    slug=market.slug,
                    market=name,
                    winner=market.winner,
                    fills=market.fills,
                    volume=plain(market.volume),
                    profit=plain(profit),
                    parts=parts,
                    is_open=name in worth,
                )
            )
        return results

    def _market(self, about: Fill | Payout | Conversion) -> _Market:
        return self._markets.setdefault(about.market, _Market(about.slug))


def worth_of(size: Decimal, cost: Decimal, mark: Decimal | None) -> Decimal:
    return cost if mark is None else size * mark


@exact
def sum_of(parts: list[ProfitParts]) -> ProfitParts:
    names = ProfitParts.__struct_fields__
    return ProfitParts(**{name: plain(total(getattr(each, name) for each in parts)) for name in names})


class _Waiting(NamedTuple):
    due_us: int
    fill: Fill
    midpoint: Decimal


@dataclass
class _Moves:
    fills: int = 0
    shares: Decimal = ZERO
    dollars: Decimal = ZERO


@dataclass
class Markouts:
    """Call `advance` at `due_us`."""

    midpoints: Midpoints
    due_us: int = NEVER
    _waiting: dict[int, deque[_Waiting]] = field(default_factory=lambda: {secs: deque() for secs in MARKOUT_SECS})
    _moves: dict[tuple[bool, int], _Moves] = field(default_factory=dict)

    def note_fill(self, fill: Fill, midpoint: Decimal) -> None:
        for secs, waiting in self._waiting.items():
            waiting.append(_Waiting(fill.at_us + secs * 1_000_000, fill, midpoint))
            self.due_us = min(self.due_us, waiting[0].due_us)

    @exact
    def advance(self, now_us: int) -> None:
        for secs, waiting in self._waiting.items():
            while waiting and waiting[0].due_us <= now_us:
                _, fill, before = waiting.popleft()
                if (after := self.midpoints(fill.market, fill.token)) is not None:
                    moves = self._moves.setdefault((fill.maker, secs), _Moves())
                    moves.fills += 1
                    moves.shares += fill.size
                    moves.dollars += fill.size * (after - before if fill.side == "BUY" else before - after)
        self.due_us = min((waiting[0].due_us for waiting in self._waiting.values() if waiting), default=NEVER)

    @exact
    def results(self) -> list[Markout]:
        """Makers' first."""
        return [
            Markout(
                secs=secs,
                maker=maker,
                fills=moves.fills,
                per_share=plain(round_down(moves.dollars / moves.shares, MICRO)),
            )
            for maker in (True, False)
            for secs in MARKOUT_SECS
            if (moves := self._moves.get((maker, secs)))
        ]
