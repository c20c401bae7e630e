"""What a backtest found."""

from collections.abc import Sequence
from decimal import Decimal
from typing import TYPE_CHECKING, Final

from msgspec import Struct
from msgspec.structs import asdict

from polybus.recording.tables import Columns, columns
from polybus.wire.accounts import AccountPosition, AccountReport, Conversion, Estimates, Fill, Payout

if TYPE_CHECKING:
    from polars import DataFrame

LIMIT_CODES: Final = ("daily_loss", "trade_limit", "event_limit", "total_limit", "not_enough_cash", "too_many_orders")
_FILL_COLUMNS: Final = (
    columns("time", "time")
    | columns("text", "account slug market outcome side")
    | columns("decimal", "size price notional fee")
    | columns("flag", "maker")
    | columns("text", "client_id")
)
_MARKET_COLUMNS: Final = (
    columns("text", "slug market winner")
    | columns("integer", "fills")
    | columns("decimal", "volume profit spread price_moves fees settlement")
    | columns("flag", "is_open")
)


class Sample(Struct, kw_only=True):
    """The state of the bot's accounts at one time, for the report's charts."""

    at_us: int
    profit: Decimal
    inventory: Decimal
    """Shares of markets' first outcomes, less those of their second."""
    prices: dict[str, Decimal]
    """The midpoint of the first outcome, in each live market with an order or a position, by slug."""
    capital: Decimal = Decimal(0)
    """What the positions cost, and what the open orders can cost."""


class ProfitParts(Struct, frozen=True, kw_only=True):
    """Where a profit came from. The parts add up to it exactly."""

    spread: Decimal = Decimal(0)
    """What the fills gained against the midpoint of their moment. A taker's is negative."""
    price_moves: Decimal = Decimal(0)
    """What the shares gained as the midpoint moved, from each fill to the last live midpoint."""
    fees: Decimal = Decimal(0)
    """Negative."""
    settlement: Decimal = Decimal(0)
    """What payouts brought beyond that last midpoint."""

    @property
    def profit(self) -> Decimal:
        """The sum of the parts."""
        return self.spread + self.price_moves + self.fees + self.settlement


class MarketResult(Struct, frozen=True, kw_only=True):
    """The result in one market."""

    slug: str
    market: str
    winner: str | None
    """The outcome that pays 1. None until the result is final, and after a split result."""
    fills: int
    volume: Decimal
    profit: Decimal
    parts: ProfitParts
    is_open: bool
    """Shares were still held at the end."""


class Markout(Struct, frozen=True, kw_only=True):
    """How the midpoint had moved some time after the fills. A move in the bot's favour is positive."""

    secs: int
    maker: bool
    fills: int
    """Those whose book was live both at the fill and at that time."""
    per_share: Decimal
    """The mean move in dollars, weighted by size."""


class BacktestResult(Struct, kw_only=True):
    """What a bot would have made on paper, and why. Money is in dollars, and times in microseconds since 1970."""

    from_us: int
    to_us: int
    events: int
    """Messages about books."""
    latency_ms: int
    params: dict[str, str]
    profit: Decimal
    """After fees. Positions that were not paid out count at their last live midpoint, or else at their cost."""
    parts: ProfitParts
    realised: Decimal
    worst_case: Decimal
    fees: Decimal
    estimates: Estimates
    """Maker rebates and liquidity rewards, which are not in `profit`."""
    volume: Decimal
    max_drawdown: Decimal
    """The greatest fall of `profit` from one sample to a later one."""
    max_capital: Decimal
    """The most that positions and open orders took at once."""
    orders: dict[str, int]
    """By the state in which they ended."""
    orders_with_fills: int
    refused: dict[str, int]
    """By cause."""
    limited_by: dict[str, int]
    """The orders that a limit or the budget refused or cancelled, by cause. With any, the limits shaped this result."""
    market_ms: int
    """The time for which the bot had a book, summed over markets."""
    gap_ms: int
    """The part of that in which the book was not live, so that nothing could fill."""
    simulated: bool
    """Some of the recording is of the simulator."""
    accounts: list[AccountReport]
    fills: list[Fill]
    payouts: list[Payout]
    conversions: list[Conversion]
    """The merges and splits that have ended."""
    markets: list[MarketResult]
    """Those that were traded, in the order of their first trade."""
    markouts: list[Markout]
    first_outcomes: dict[str, str]
    """The name of each traded market's first outcome, by slug."""
    samples: list[Sample]

    @property
    def unsettled(self) -> list[AccountPosition]:
        """The positions whose market has no final result in the recording."""
        return [position for account in self.accounts for position in account.positions]

    @property
    def limit_warning(self) -> str | None:
        """A sentence that names the limits which shaped this result, or None if none did."""
        if not self.limited_by:
            return None
        return f"Limits shaped this result, by stopping orders: {_counts(self.limited_by)}."

    def fills_frame(self) -> "DataFrame":
        """The fills as a Polars data frame. It needs `polybus[research]`."""
        return _frame(_FILL_COLUMNS, [asdict(fill) | {"time": fill.at_us} for fill in self.fills])

    def markets_frame(self) -> "DataFrame":
        """The traded markets as a Polars data frame, with the parts of their profit."""
        return _frame(_MARKET_COLUMNS, [asdict(market) | asdict(market.parts) for market in self.markets])

    def warnings(self) -> list[str]:
        """What a reader must know before believing the profit."""
        found = ["The data is SIMULATED, so this says nothing of profit on the venue."] if self.simulated else []
        if self.limit_warning:
            found.append(self.limit_warning)
        if unknown := self.refused.get("fee_unknown"):
            found.append(f"{unknown:,} orders were refused because the recording has no fee: give one with --fee-rate.")
        if slugs := list(dict.fromkeys(position.slug for position in self.unsettled)):
            named = ", ".join(map(short_name, slugs[:5])) + (f" and {len(slugs) - 5} more" if len(slugs) > 5 else "")
            found.append(f"Positions in {named} could not settle, and count at their last live midpoint.")
        return found

    def summary(self) -> dict[str, str]:
        """The main figures as text, by their headings, as `polybus backtest` prints them."""
        makers, orders = sum(fill.maker for fill in self.fills), sum(self.orders.values())
        return {
            "Profit, $": f"{self.profit:,.2f}",
            "Spread earned, $": f"{self.parts.spread:,.2f}",
            "Price moves, $": f"{self.parts.price_moves:,.2f}",
            "Settlement, $": f"{self.parts.settlement:,.2f}",
            "Fees, $": f"{self.fees:,.2f}",
            "Estimated rebates, $": f"{self.estimates.rebates:,.2f}",
            "Estimated rewards, $": f"{self.estimates.rewards:,.2f}",
            "Realised, $": f"{self.realised:,.2f}",
            "If open positions lose, $": f"{self.worst_case:,.2f}",
            "Largest drawdown, $": f"{self.max_drawdown:,.2f}",
            "Most capital used, $": f"{self.max_capital:,.2f}",
            "Volume, $": f"{self.volume:,.2f}",
            "Fills": f"{makers} as maker, {len(self.fills) - makers} as taker",
            "Orders": _counts(self.orders),
            "Orders with a fill": f"{self.orders_with_fills / (orders or 1):.1%}",
            "Refused": _counts(self.refused),
            "Latency": f"{self.latency_ms} ms",
            "Time in gaps": f"{self.gap_ms / 1000:,.1f} s, {self.gap_ms / (self.market_ms or 1):.2%} of the time",
            "Book events": f"{self.events:,}",
        }


def short_name(slug: str) -> str:
    """A market without a record is named by its id, which is too long to read."""
    return f"{slug[:12]}…" if slug.startswith("0x") and len(slug) > 60 else slug


def _counts(counted: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in counted.items()) or "none"


def _frame(wanted: Columns, rows: Sequence[dict[str, object]]) -> "DataFrame":
    import polars as pl

    from polybus.recording.arrow import TableBuilder

    builder = TableBuilder(wanted)
    cells = (row[name] for row in rows for name in wanted)
    builder.add([f"{cell:f}" if isinstance(cell, Decimal) else cell for cell in cells])  # type: ignore[misc]
    return pl.DataFrame(builder.build())
