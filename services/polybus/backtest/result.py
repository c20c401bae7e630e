"""What a backtest found, and the tally that it is made from."""

from collections import Counter
from decimal import Decimal
from typing import Final

from msgspec import Struct

from polybus.book.money import ZERO, exact, plain, total
from polybus.recording.playback import Playback
from polybus.trading import Backtest
from polybus.trading.baskets.ledger import STRATEGY_ACCOUNTS
from polybus.trading.core.context import midpoint
from polybus.trading.report import account_report
from polybus.wire.accounts import AccountReport, AccountUpdate, Conversion, Estimates, Fill, Payout
from polybus.wire.books import CLOSED, LIVE

MAX_SAMPLES: Final = 2000
FIRST_SAMPLE_US: Final = 1_000_000


class Sample(Struct, kw_only=True):
    at_us: int
    profit: Decimal
    inventory: Decimal
    """Shares of markets' first outcomes, less those of their second."""
    prices: dict[str, Decimal]
    """The midpoint of the first outcome, in each live market with an order or a position, by slug."""


class BacktestResult(Struct, kw_only=True):
    from_us: int
    to_us: int
    events: int
    """Messages about books."""
    latency_ms: int
    params: dict[str, str]
    profit: Decimal
    """After fees. Positions that have not settled count at their last live midpoint, or else at their cost."""
    realised: Decimal
    worst_case: Decimal
    fees: Decimal
    estimates: Estimates
    """Maker rebates and liquidity rewards, which are not in `profit`."""
    volume: Decimal
    max_drawdown: Decimal
    """The greatest fall of `profit` from one sample to a later one."""
    orders: dict[str, int]
    """By the state in which they ended."""
    refused: dict[str, int]
    """By cause."""
    market_ms: int
    """The time for which the bot had a book, summed over markets."""
    gap_ms: int
    """The part of that in which the book was not live, so that nothing could fill."""
    accounts: list[AccountReport]
    fills: list[Fill]
    payouts: list[Payout]
    conversions: list[Conversion]
    """The merges and splits that have ended."""
    first_outcomes: dict[str, str]
    """The name of each traded market's first outcome, by slug."""
    samples: list[Sample]

    def summary(self) -> dict[str, str]:
        def counts(counted: dict[str, int]) -> str:
            return ", ".join(f"{count} {name}" for name, count in counted.items()) or "none"

        makers = sum(fill.maker for fill in self.fills)
        return {
            "Profit, $": f"{self.profit:,.2f}",
            "Realised, $": f"{self.realised:,.2f}",
            "If open positions lose, $": f"{self.worst_case:,.2f}",
            "Largest drawdown, $": f"{self.max_drawdown:,.2f}",
            "Fees, $": f"{self.fees:,.2f}",
            "Estimated rebates, $": f"{self.estimates.rebates:,.2f}",
            "Estimated rewards, $": f"{self.estimates.rewards:,.2f}",
            "Volume, $": f"{self.volume:,.2f}",
            "Fills": f"{makers} as maker, {len(self.fills) - makers} as taker",
            "Orders": counts(self.orders),
            "Refused": counts(self.refused),
            "Latency": f"{self.latency_ms} ms",
            "Time in gaps": f"{self.gap_ms / 1000:,.1f} s, {self.gap_ms / (self.market_ms or 1):.2%} of the time",
            "Book events": f"{self.events:,}",
        }


class Tally:
    """Apart from the fills, its memory is bounded: as samples pile up, every other one goes."""

    def __init__(self, backtest: Backtest, playback: Playback) -> None:
        self._backtest, self._playback, self._engine = backtest, playback, backtest.system.engines["paper"]
        self.events = 0
        self.statuses: dict[str, str] = {}
        self.due_us = self._from_us = self._noted_us = playback.at_us
        self._step_us = FIRST_SAMPLE_US
        self._times: Counter[str] = Counter()
        self._samples: list[Sample] = []
        self._fills: list[Fill] = []
        self._payouts: list[Payout] = []
        self._conversions: list[Conversion] = []
        self._orders: Counter[str] = Counter()
        self._first_outcomes: dict[str, tuple[str, str]] = {}  # name and token, by slug
        self._marks: dict[str, Decimal] = {}
        self._peak = self._drawdown = ZERO
        self._accounts: list[AccountReport] | None = None

    def note_status(self, market: str, status: str) -> None:
        self._count_time()
        self.statuses[market] = status

    def note(self, update: AccountUpdate) -> None:
        if update.account in STRATEGY_ACCOUNTS.values() or self._accounts is not None:
            return
        if update.order and not update.order.is_open:
            self._orders[update.order.state] += 1
        if update.conversion and not update.conversion.is_open:
            self._conversions.append(update.conversion)
        if (about := update.order or update.conversion) and about.slug not in self._first_outcomes:
            first = self._playback.markets[about.market].record.outcomes[0]
            self._first_outcomes[about.slug] = first.name, first.token
        self._fills += [update.fill] if update.fill else []
        self._payouts += [update.payout] if update.payout else []

    @exact
    def sample(self) -> list[AccountReport]:
        self._count_time()
        self.statuses = {name: each for name, each in self.statuses.items() if name in self._playback.markets}
        names = [name for name in self._engine.ledger.state.accounts if name not in STRATEGY_ACCOUNTS.values()]
        accounts = [account_report(self._engine, name, self._mark) for name in names]
        held = [position for account in accounts for position in account.positions]
        self._marks = {each.token: each.mark for each in held if each.mark is not None}
        unsettled = total(each.size * each.mark - each.cost for each in held if each.mark is not None)
        profit = plain(total(account.realised for account in accounts) + unsettled)
        self._peak = max(self._peak, profit)
        self._drawdown = max(self._drawdown, self._peak - profit)
        slugs = {order.slug: order.market for account in accounts for order in account.orders}
        slugs |= {each.slug: each.market for each in held}
        prices = {slug: midpoint(self._backtest.book(m), self._first_outcomes[slug][1]) for slug, m in slugs.items()}
        inventory = total(each.size * (1 if each.token == self._first_outcomes[each.slug][1] else -1) for each in held)
        live = {slug: price for slug, price in prices.items() if price is not None}
        self._samples.append(
            Sample(at_us=self._backtest.now_us(), profit=profit, inventory=plain(inventory), prices=live)
        )
        if len(self._samples) > MAX_SAMPLES:
            self._samples, self._step_us = self._samples[::2], 2 * self._step_us
        self.due_us += self._step_us
        return accounts

    def finish(self) -> None:
        self._accounts = self.sample()
        self.statuses = {}

    @exact
    def result(self, latency_ms: int, params: dict[str, str], refused: Counter[str]) -> BacktestResult:
        accounts, last = self._accounts or [], self._samples[-1]
        orders = self._orders + Counter(order.state for account in accounts for order in account.orders)
        return BacktestResult(
            from_us=self._from_us,
            to_us=last.at_us,
            events=self.events,
            latency_ms=latency_ms,
            params=params,
            profit=last.profit,
            realised=plain(total(account.realised for account in accounts)),
            worst_case=plain(total(account.worst_case for account in accounts)),
            fees=plain(total(account.fees for account in accounts)),
            estimates=Estimates(
                rebates=plain(total(account.estimates.rebates for account in accounts)),
                rewards=plain(total(account.estimates.rewards for account in accounts)),
            ),
            volume=plain(total(fill.price * fill.size for fill in self._fills)),
            max_drawdown=plain(self._drawdown),
            orders=dict(sorted(orders.items())),
            refused=dict(sorted(refused.items())),
            market_ms=(self._times.total() - self._times[CLOSED]) // 1000,
            gap_ms=(self._times.total() - self._times[CLOSED] - self._times[LIVE]) // 1000,
            accounts=accounts,
            fills=self._fills,
            payouts=self._payouts,
            conversions=self._conversions,
            first_outcomes={slug: name for slug, (name, _) in self._first_outcomes.items()},
            samples=self._samples,
        )

    def _mark(self, market: str, token: str) -> Decimal | None:
        mark = midpoint(self._backtest.book(market), token)
        return self._marks.get(token) if mark is None else mark

    def _count_time(self) -> None:
        now_us = self._backtest.now_us()
        if now_us > self._noted_us:
            for status, markets in Counter(self.statuses.values()).items():
                self._times[status] += markets * (now_us - self._noted_us)
            self._noted_us = now_us
