"""The order manager with its accounts, executors and baskets: all that the trader and a backtest have in common."""

from collections.abc import Callable, Set
from dataclasses import dataclass
from decimal import Decimal
from typing import Final

from polybus.book.money import exact
from polybus.exchange.executor import ExecutionReport, Executor, Reporter
from polybus.runtime.config.trading import TraderSettings
from polybus.strategy.engine import NEVER
from polybus.trading.baskets import BasketTrader
from polybus.trading.entries import AccountOpened
from polybus.trading.journal import Journal
from polybus.trading.ledger import Announcement
from polybus.trading.liquidity import Liquidity
from polybus.trading.manager import OrderManager, Route, TradingContext
from polybus.trading.paper import PaperExecutor
from polybus.trading.repair import BasketRepair
from polybus.trading.risk import MoneyLimits
from polybus.trading.rules import MAX_QUANTITY, plain
from polybus.trading.state import STRATEGY_ACCOUNTS
from polybus.wire import subjects
from polybus.wire.accounts import (
    AccountUpdate,
    Cancelling,
    CancelOrders,
    Mode,
    OpenAccount,
    Order,
    PlaceOrder,
    account_subject,
)
from polybus.wire.errors import BAD_REQUEST, OVER_LIMIT, RequestError
from polybus.wire.market import Market
from polybus.wire.orders import Switch

MAX_ACCOUNTS: Final = 100
UNKNOWN_ACCOUNT: Final = "unknown_account"


@dataclass(frozen=True)
class LiveTrading:
    """What trades at the real venue. All else trades on paper."""

    executor: Callable[[Reporter], Executor]
    limits: MoneyLimits
    accounts: Set[str]
    strategies: Set[str]


def subject_of(message: Announcement) -> str:
    return account_subject(message.account) if isinstance(message, AccountUpdate) else subjects.order(message.group)


class TradingEngine:
    """One for each term of a leader. Call `advance` at `due_us`, and after anything that may have appended an entry."""

    def __init__(
        self, journal: Journal, settings: TraderSettings, context: TradingContext, live: LiveTrading | None = None
    ) -> None:
        self.journal, self.ledger = journal, journal.ledger
        self._settings, self._context, self._live = settings, context, live
        self.paper = PaperExecutor(settings.fill_delay_ms, context, Liquidity(journal), self._report)
        routes: dict[Mode, Route] = {"paper": Route(self.paper, settings)}
        if live:
            routes["live"] = Route(live.executor(self._report), live.limits)
        self.manager = OrderManager(journal, settings, context, routes)
        self.baskets = BasketTrader(journal, settings, context, self.manager, live.strategies if live else set())
        self._repair = BasketRepair(journal, settings, context, self.manager)
        self._silent_at_us: dict[str, int] = {}
        for name in self.ledger.state.accounts:
            self._heard_from(name)
        self.manager.take_over()

    @property
    def due_us(self) -> int:
        return min(self.paper.due_us, self.manager.due_us, self._repair.due_us, *self._silent_at_us.values(), NEVER)

    def advance(self) -> None:
        now_us = self._context.now_us()
        for name in [name for name, at_us in self._silent_at_us.items() if at_us <= now_us]:
            del self._silent_at_us[name]
            self.manager.cancel(self.ledger.open_orders(name), "bot_silent")
        self.manager.advance()
        self.paper.advance()
        self._repair.advance()

    @exact
    def switch(self) -> Switch:
        state, now_us = self.ledger.state, self._context.now_us()
        tripped = any(risk.breaker_tripped(now_us) for risk in self.manager.risk.values())
        cancelling = sum(kept.cancel_reason is not None for kept in state.open.values())
        return Switch(state.halt_reason is not None, state.halt_reason, tripped, cancelling=cancelling)

    @exact
    def open_account(self, request: OpenAccount) -> None:
        name, accounts, live = request.account, self.ledger.state.accounts, self._live
        mode: Mode = "live" if live and name in live.accounts else "paper"
        if name in STRATEGY_ACCOUNTS.values():
            raise RequestError(BAD_REQUEST, f"the account {name} belongs to the built-in strategies")
        if (known := accounts.get(name)) is None and len(accounts) >= MAX_ACCOUNTS:
            raise RequestError(OVER_LIMIT, f"there may be {MAX_ACCOUNTS} accounts")
        if known and known.mode != mode:
            raise RequestError("wrong_mode", f"{name} is a {known.mode} account, and is now set to trade {mode}")
        cash = self._settings.paper_cash if request.cash is None else request.cash
        if not cash.is_finite() or not 0 <= cash <= MAX_QUANTITY:
            raise RequestError(BAD_REQUEST, f"cash must be from 0 to {MAX_QUANTITY}")
        if not known or known.cancel_after_secs != request.cancel_after_secs:
            cash = live.limits.max_total_cost if live and mode == "live" else cash.quantize(Decimal("0.000001"))
            self.journal.append(AccountOpened(name, mode, plain(cash), request.cancel_after_secs))
        self._heard_from(name)

    def repeat_of(self, request: PlaceOrder) -> Order | None:
        """The order that this request has already placed. Ask before looking up what `place` needs."""
        self._require(request.account)
        return self.manager.repeat_of(request)

    def place(self, request: PlaceOrder, record: Market) -> Order:
        return self.repeat_of(request) or self.manager.place([(request, record)])[0]

    def cancel(self, request: CancelOrders) -> Cancelling:
        self._require(request.account, to_cancel=True)
        name = f"{request.account}/{request.client_id}"
        if request.client_id and not self.ledger.find(name) and not self.ledger.is_retired(name):
            raise RequestError("no_such_order", f"{request.account} has no order {request.client_id}")
        chosen = (
            kept
            for kept in self.ledger.open_orders(request.account)
            if request.client_id in (None, kept.order.client_id) and request.market in (None, kept.order.market)
        )
        return Cancelling([order.client_id for order in self.manager.cancel(chosen, "requested")])

    def _require(self, name: str, *, to_cancel: bool = False) -> None:
        account = self.ledger.state.accounts.get(name)
        if account is None or name in STRATEGY_ACCOUNTS.values():
            raise RequestError(UNKNOWN_ACCOUNT, f"no bot has opened the account {name}")
        if not to_cancel and (account.mode == "live") != bool(self._live and name in self._live.accounts):
            raise RequestError("wrong_mode", f"{name} is a {account.mode} account, and is no longer set to be one")
        self._heard_from(name)

    def _heard_from(self, name: str) -> None:
        self._silent_at_us.pop(name, None)
        if (secs := self.ledger.state.accounts[name].cancel_after_secs) is not None:
            self._silent_at_us[name] = self._context.now_us() + int(secs * 1e6)

    def _report(self, report: ExecutionReport) -> None:
        self.manager.report(report)
