"""Follows a backtest as it runs, and makes its result."""

from collections import Counter
from decimal import Decimal
from typing import Final

from polybus.backtest.attribution import Markouts, ProfitAttribution, sum_of, worth_of
from polybus.backtest.availability import BookAvailability
from polybus.backtest.result import LIMIT_CODES, BacktestResult, Sample
from polybus.book.money import ZERO, exact, plain, total
from polybus.recording.playback import Playback
from polybus.trading import Backtest
from polybus.trading.baskets.ledger import STRATEGY_ACCOUNTS
from polybus.trading.core.context import midpoint
from polybus.trading.core.state import AccountState
from polybus.trading.report import account_report
from polybus.wire.accounts import AccountReport, AccountUpdate, Conversion, Estimates, Fill, Order, Payout
from polybus.wire.market import Market

MAX_SAMPLES: Final = 2000
FIRST_SAMPLE_US: Final = 1_000_000
_STRATEGIES: Final = frozenset(STRATEGY_ACCOUNTS.values())


class Tally:
    """Apart from the fills and the traded markets, its memory is bounded: as samples pile up, every other one goes.

    Call `advance` at `due_us`.
    """

    def __init__(self, backtest: Backtest, playback: Playback) -> None:
        self._backtest, self._playback, self._engine = backtest, playback, backtest.system.engines["paper"]
        self.events = 0
        self.availability = BookAvailability(playback.at_us)
        self.has_departures = False
        """Markets may have left the recording since the last sample."""
        self.due_us = self._sample_us = self._from_us = playback.at_us
        self._step_us = FIRST_SAMPLE_US
        self._attribution, self._markouts = ProfitAttribution(), Markouts(self._midpoint)
        self._samples: list[Sample] = []
        self._fills: list[Fill] = []
        self._payouts: list[Payout] = []
        self._conversions: list[Conversion] = []
        self._orders: Counter[str] = Counter()
        self._stopped_by_limits: Counter[str] = Counter()
        self._first_outcomes: dict[str, tuple[str, str]] = {}  # name and token, by slug
        self._marks: dict[str, Decimal] = {}  # of the held tokens, at the last sample
        self._peak = self._drawdown = self._max_capital = ZERO
        self._accounts: list[AccountReport] | None = None

    def advance(self) -> None:
        now_us = self._backtest.now_us()
        if self._markouts.due_us <= now_us:
            self._markouts.advance(now_us)
        if self._sample_us <= now_us:
            self._sample()
        self.due_us = min(self._sample_us, self._markouts.due_us)

    @exact
    def note(self, update: AccountUpdate) -> None:
        if update.account in _STRATEGIES or self._accounts is not None:
            return
        if (about := update.order or update.conversion) and about.slug not in self._first_outcomes:
            first = self._playback.markets[about.market].record.outcomes[0]
            self._first_outcomes[about.slug] = first.name, first.token
        if update.order and not update.order.is_open:
            self._note_end(update.order)
        if update.fill:
            self._note_fill(update.fill)
        if update.payout:
            self._note_payout(update.payout)
        if (conversion := update.conversion) and not conversion.is_open:
            self._conversions.append(conversion)
            if conversion.state == "confirmed":
                self._attribution.note_conversion(conversion)
        self._max_capital = max(self._max_capital, self._capital())

    def note_result(self, record: Market) -> None:
        winner = next((each.name for each in record.outcomes if each.token == record.winner), None)
        self._attribution.note_winner(record.market, winner)

    def finish(self) -> None:
        self._sample()
        self._accounts = [account_report(self._engine, name, self._mark) for name in self._bots_accounts()]
        self.availability.keep_only((), self._backtest.now_us())

    @exact
    def result(self, latency_ms: int, params: dict[str, str], refused: Counter[str]) -> BacktestResult:
        accounts, last = self._accounts or [], self._samples[-1]
        orders = self._orders + Counter(order.state for account in accounts for order in account.orders)
        markets = self._attribution.results(position for account in accounts for position in account.positions)
        stopped = self._stopped_by_limits + refused
        return BacktestResult(
            from_us=self._from_us,
            to_us=last.at_us,
            events=self.events,
            latency_ms=latency_ms,
            params=params,
            profit=last.profit,
            parts=sum_of([market.parts for market in markets]),
            realised=plain(total(account.realised for account in accounts)),
            worst_case=plain(total(account.worst_case for account in accounts)),
            fees=plain(total(account.fees for account in accounts)),
            estimates=Estimates(
                rebates=plain(total(account.estimates.rebates for account in accounts)),
                rewards=plain(total(account.estimates.rewards for account in accounts)),
            ),
            volume=plain(total(fill.price * fill.size for fill in self._fills)),
            max_drawdown=plain(self._drawdown),
            max_capital=plain(self._max_capital),
            orders=dict(sorted(orders.items())),
            orders_with_fills=len({(fill.account, fill.client_id) for fill in self._fills}),
            refused=dict(sorted(refused.items())),
            limited_by={code: stopped[code] for code in LIMIT_CODES if stopped[code]},
            market_ms=self.availability.market_ms,
            gap_ms=self.availability.gap_ms,
            simulated="sim" in self._playback.recorded_sources,
            accounts=accounts,
            fills=self._fills,
            payouts=self._payouts,
            conversions=self._conversions,
            markets=markets,
            markouts=self._markouts.results(),
            first_outcomes={slug: name for slug, (name, _) in self._first_outcomes.items()},
            samples=self._samples,
        )

    def _note_end(self, order: Order) -> None:
        self._orders[order.state] += 1
        if order.reason in LIMIT_CODES:
            self._stopped_by_limits[order.reason] += 1

    def _note_fill(self, fill: Fill) -> None:
        self._fills.append(fill)
        mark = self._midpoint(fill.market, fill.token)
        self._attribution.note_fill(fill, mark)
        if mark is not None:
            self._markouts.note_fill(fill, mark)
            self.due_us = min(self.due_us, self._markouts.due_us)

    def _note_payout(self, payout: Payout) -> None:
        """The ledger has dropped the shares by now, and its record of the payout has their sizes."""
        self._payouts.append(payout)
        shares = self._engine.ledger.state.accounts[payout.account].paid_markets[payout.market].shares
        marks = {token: self._mark(payout.market, token) for token in shares}
        if payout.correction or None in marks.values():
            last_worth = payout.cost
        else:
            last_worth = total(size * (marks[token] or ZERO) for token, size in shares.items())
        self._attribution.note_payout(payout, last_worth)

    def _sample(self) -> None:
        now_us = self._backtest.now_us()
        if self.has_departures:
            self.availability.keep_only(self._playback.markets, now_us)
            self.has_departures = False
        is_flat = not any(account.events or account.realised for account in self._bots_accounts().values())
        if is_flat:
            self._marks, sample = {}, Sample(at_us=now_us, profit=ZERO, inventory=ZERO, prices={})
        else:
            sample = self._measure(now_us)
        self._peak = max(self._peak, sample.profit)
        self._drawdown = max(self._drawdown, self._peak - sample.profit)
        self._samples.append(sample)
        if len(self._samples) > MAX_SAMPLES:
            self._samples, self._step_us = self._samples[::2], 2 * self._step_us
        self._sample_us += self._step_us

    @exact
    def _measure(self, now_us: int) -> Sample:
        accounts, ledger = self._bots_accounts(), self._engine.ledger
        slugs = {kept.order.slug: kept.order.market for name in accounts for kept in ledger.open_orders(name).values()}
        profit, inventory, marks = total(account.realised for account in accounts.values()), ZERO, {}
        for token, lot in (item for account in accounts.values() for item in account.lots.items()):
            slugs[lot.slug] = lot.market
            if (mark := self._mark(lot.market, token)) is not None:
                marks[token] = mark
            profit += worth_of(lot.size, lot.cost, mark) - lot.cost
            inventory += lot.size if token == self._first_outcomes[lot.slug][1] else -lot.size
        self._marks = marks
        prices = {slug: self._midpoint(market, self._first_outcomes[slug][1]) for slug, market in slugs.items()}
        live = {slug: price for slug, price in prices.items() if price is not None}
        return Sample(
            at_us=now_us, profit=plain(profit), inventory=plain(inventory), prices=live, capital=plain(self._capital())
        )

    def _bots_accounts(self) -> dict[str, AccountState]:
        return {name: each for name, each in self._engine.ledger.state.accounts.items() if name not in _STRATEGIES}

    def _capital(self) -> Decimal:
        return total(self._engine.ledger.exposures.of_account(name).committed for name in self._bots_accounts())

    def _midpoint(self, market: str, token: str) -> Decimal | None:
        return midpoint(self._backtest.view(market), token)

    def _mark(self, market: str, token: str) -> Decimal | None:
        mark = self._midpoint(market, token)
        return self._marks.get(token) if mark is None else mark
