"""One mode's accounts and orders: takes requests, and books what the executor reports."""

from collections.abc import Callable, Iterable, Sequence
from decimal import Decimal
from itertools import takewhile
from typing import Final, Literal

import msgspec
from msgspec.structs import replace

from polybus.book import spell
from polybus.book.money import MICRO, ZERO, exact, plain, round_down
from polybus.exchange.executor import (
    Balances,
    ExecutionReport,
    Executor,
    FillReport,
    InheritedOrder,
    OutsidePurchase,
    Placement,
    Refusal,
    Released,
    Reporter,
    Signed,
    StateChanged,
    WatchEnded,
)
from polybus.exchange.transactions import SplitsRead, TransactionChanged
from polybus.trading.core import entries
from polybus.trading.core.blocks import HALTED, SendingChecks, halts
from polybus.trading.core.context import EngineSettings, TradingContext
from polybus.trading.core.converter import Converter
from polybus.trading.core.fill_states import PENDING, steps_to
from polybus.trading.core.ledger import MAX_REMEMBERED, Ledger
from polybus.trading.core.limits import DAILY_LOSS, NOT_ENOUGH_CASH, Intent, LimitChecks
from polybus.trading.core.redemption import RedemptionPolicy
from polybus.trading.core.retired_ids import digest
from polybus.trading.core.reward_sampler import RewardSampler
from polybus.trading.core.rules import MAX_QUANTITY, commitment, in_range, make_order
from polybus.trading.core.sending import SEND_WITHIN_US, TIMED_OUT, Sender
from polybus.trading.core.sessions import Sessions
from polybus.trading.core.state import OrderRecord, remember
from polybus.trading.core.wallet import WalletCheck
from polybus.trading.journal import Journal
from polybus.wire.accounts import (
    MAX_OPEN_ORDERS,
    AccountUpdate,
    CancelOrders,
    Conversion,
    Convert,
    OpenAccount,
    Order,
    OrderTerms,
    Payout,
    PlaceBatch,
)
from polybus.wire.catalogue import CLOSED, RESOLVED
from polybus.wire.errors import BAD_REQUEST, RequestError
from polybus.wire.market import Market

DAY_US: Final = 86_400_000_000
BOT_SILENT: Final = "bot_silent"


class Engine:
    """It serves one leader's term. A method that raises `RequestError` has changed nothing.

    Call `advance` at `due_us`, and whenever entries have been stored, a report has come, or a book has arrived.
    """

    @exact
    def __init__(
        self,
        journal: Journal[Ledger],
        settings: EngineSettings,
        context: TradingContext,
        executor: Callable[[Reporter], Executor],
    ) -> None:
        self.journal, self.ledger, self.settings, self._context = journal, journal.ledger, settings, context
        self.on_payout: Callable[[Payout, Market], None] = lambda payout, record: None
        self.wallet_refused_us: int | None = None
        """When an order was last refused because the wallet lacked the cash."""
        self._results: dict[str, Market] = {}  # of resolved markets in which the shares can still change
        self._to_cancel: dict[str, str] = {}  # accounts whose orders must all go, with the reason
        self._limit_may_be_passed = True
        self.executor = executor(self.report)
        self.checks = SendingChecks(self.ledger, settings, context, self.executor)
        self.sender = Sender(journal, context, self.checks, self.executor)
        self.wallet = WalletCheck(journal, context, self.executor, settings.balance_lag_secs)
        self.limits = LimitChecks(self.ledger, settings, self.wallet.free)
        redemption = RedemptionPolicy(self.ledger, self.limits.available, settings.redeem_wait_secs)
        self.converter = Converter(journal, context, self.checks, self.limits, self.executor.transactions, redemption)
        self.converter.on_end = self._converted
        self.wallet.recognition.on_transaction = self.converter.report
        self._rewards = RewardSampler(journal, context, orders_show_in_book=self.executor.shows_in_book)
        self.sessions = Sessions(self.ledger, context.now_us())
        self._take_over()

    @property
    def is_cancelling_all(self) -> bool:
        """Whether a halt has orders left whose cancel is not sent yet."""
        return bool(self._to_cancel)

    @property
    def due_us(self) -> int:
        if self._to_cancel:
            return 0
        midnight_us = (self.ledger.state.day + 1) * DAY_US
        return min(self.sender.due_us, self.converter.due_us, self.sessions.due_us, self._rewards.due_us, midnight_us)

    @exact
    def advance(self) -> None:
        """It cancels the orders of at most one account and one session, so that no call takes long."""
        self.begin_day()
        if self._to_cancel:
            account = next(iter(self._to_cancel))
            self.sender.cancel(self.ledger.open_orders(account).values(), self._to_cancel.pop(account))
        elif silent := self.sessions.take_silent(self._context.now_us()):
            self.sender.cancel(silent, BOT_SILENT)
        if self._limit_may_be_passed:
            self._limit_may_be_passed = False
            self.sender.cancel(self.limits.orders_past_the_loss_limit(), DAILY_LOSS)
        self.sender.advance()
        self.converter.advance()
        self.wallet.advance()
        self._rewards.advance()

    def begin_day(self) -> None:
        """If midnight has passed. A clock that is set back does not begin one."""
        if (day := self._context.now_us() // DAY_US) > self.ledger.state.day:
            self.journal.append(entries.DayBegun(day))
            self._limit_may_be_passed = True

    @exact
    def apply_settings(self, settings: EngineSettings) -> None:
        """New limits and budgets. Orders past a lowered loss limit are cancelled at the next `advance`."""
        self.settings = self.checks.settings = self.limits.settings = settings
        for name, account in self.ledger.state.accounts.items():
            self._set_budget(name, account.asked_budget, account.budget)
        self._limit_may_be_passed = True

    # Accounts

    @exact
    def open_account(self, request: OpenAccount) -> str | None:
        """Returns what became of the request's `cash`, if that changed the budget or could not."""
        name, now_us, cash = request.account, self._context.now_us(), request.cash
        if cash is not None and not (cash.is_finite() and 0 <= cash <= MAX_QUANTITY):
            raise RequestError(BAD_REQUEST, f"cash must be from 0 to {MAX_QUANTITY}")
        asked = None if cash is None else plain(round_down(cash, MICRO))
        if is_new := name not in self.ledger.state.accounts:
            self.journal.append(entries.AccountOpened(name, now_us))
        account = self.ledger.state.accounts[name]
        before = self.settings.default_budget if is_new else account.budget
        if request.heartbeat and not is_new:
            asked = None
        self._set_budget(name, account.asked_budget if asked is None else asked, before)
        if request.session is None and account.cancel_after_secs != request.cancel_after_secs:
            self.journal.append(entries.SilenceSet(name, request.cancel_after_secs))
        self.sessions.heard(name, request.session, now_us)
        if request.stalled:
            self.sender.cancel(self.sessions.orders_of(name, request.session), BOT_SILENT)
        if asked is not None and asked > account.budget:
            return f"the budget is {spell(account.budget)}, as configured, and not {spell(asked)}"
        if account.budget != before and not is_new:
            return f"the budget has changed from {spell(before)} to {spell(account.budget)}, and the cash by as much"
        return None

    def delete_account(self, name: str) -> None:
        exposure = self.ledger.exposures.of_account(name)
        if self.ledger.open_orders(name) or exposure.owed or exposure.unconfirmed_cash:
            raise RequestError("has_orders", f"{name} has open orders. `polybus halt --account {name}` cancels them")
        if self.ledger.conversions.open(name):
            raise RequestError("has_orders", f"{name} has a merge or a split under way")
        self._to_cancel.pop(name, None)
        self.journal.append(entries.AccountDeleted(name, self._context.now_us()))

    def resume(self, account: str | None = None) -> None:
        """Without an account, the halts of single accounts end too. One for a shortfall in the wallet does not."""
        state = self.ledger.state
        if account is None and state.halt_reason is not None:
            self.journal.append(entries.HaltChanged(None))
        names = list(state.accounts) if account is None else [account]
        for name in names:
            if state.accounts[name].halt_reason is not None:
                self.journal.append(entries.HaltChanged(None, name))

    def cancel_if_halted(self) -> None:
        """The cancels begin at the next `advance`."""
        state = self.ledger.state
        halted = (name for name in state.accounts if self.ledger.open_orders(name) and any(halts(state, name)))
        self._to_cancel |= dict.fromkeys(halted, HALTED)

    # Orders

    @exact
    def repeat_of(self, batch: PlaceBatch) -> list[Order] | None:
        """The orders that this request has already placed. Ask before looking up the records that `place` needs."""
        self.sessions.heard(batch.account, batch.session, self._context.now_us())
        if len({terms.client_id for terms in batch.orders}) < len(batch.orders):
            raise RequestError(BAD_REQUEST, "each order of a batch needs a client_id of its own")
        repeats, used = [], []
        for terms in batch.orders:
            kept = self.ledger.find(name := f"{batch.account}/{terms.client_id}")
            if kept and kept.digest == _digest_of(batch.account, terms):
                repeats.append(kept.order)
            if kept or self.ledger.is_retired(name):
                used.append(terms.client_id)
        if used and len(repeats) < len(batch.orders):
            raise RequestError("duplicate_id", f"the client_id {used[0]} has been used for an earlier order")
        return repeats or None

    @exact
    def place(
        self,
        batch: PlaceBatch,
        records: Sequence[Market],
        *,
        contenders: list[str] | None = None,
        needs_books: bool = True,
    ) -> list[Order]:
        """Place all orders or none. `records` has the market of each.

        `contenders` are markets of their event, of which one is certain to resolve to Yes. Without `needs_books`, the
        books are checked only when the orders are sent, for a caller that has not followed them until now.
        """
        if repeats := self.repeat_of(batch):
            return repeats
        self.begin_day()
        now_us = self._context.now_us()
        placements = [
            Placement(self._make_order(batch.account, terms, record), record)
            for terms, record in zip(batch.orders, records, strict=True)
        ]
        send_by_us = now_us + SEND_WITHIN_US
        if batch.send_by_us:
            send_by_us = min(send_by_us, batch.send_by_us)
        if now_us > send_by_us:
            raise RequestError(TIMED_OUT, f"send_by_us passed {(now_us - send_by_us) // 1000} ms ago")
        if refusal := self.checks.refusal(placements, needs_books=needs_books) or self._room_refusal(placements):
            raise refusal.error()
        for (order, record, _), terms in zip(placements, batch.orders, strict=True):
            request_digest = _digest_of(batch.account, terms)
            self.journal.append(entries.OrderPlaced(order, record, request_digest, batch.session, contenders))
        self.sessions.heard(batch.account, batch.session, now_us)
        self.sender.add(placements, send_by_us)
        return [each.order for each in placements]

    @exact
    def cancel(self, request: CancelOrders) -> list[Order]:
        """Returns the orders that were open. A `market` is given by its condition id."""
        account = request.account
        self.sessions.heard(account, request.session, self._context.now_us())
        chosen: Iterable[OrderRecord] = self.ledger.open_orders(account).values()
        named = [request.client_id, *(request.client_ids or ())]
        if client_ids := dict.fromkeys(client_id for client_id in named if client_id):
            chosen = [kept for client_id in client_ids if (kept := self._order_to_cancel(account, client_id))]
        if request.only_session:
            own = {kept.order.id for kept in self.sessions.orders_of(account, request.session)}
            chosen = (kept for kept in chosen if kept.order.id in own)
        if request.market is not None:
            chosen = (kept for kept in chosen if kept.order.market == request.market)
        return self.sender.cancel(chosen, "requested")

    def about_to_be_released(self) -> list[OrderRecord]:
        """The orders that have just been cancelled, and stay reserved until the executor is sure of their fills."""
        since_us = self._context.now_us() - SEND_WITHIN_US
        latest = takewhile(lambda kept: kept.order.updated_us > since_us, reversed(self.ledger.state.watched.values()))
        return [kept for kept in latest if kept.is_reserved and kept.order.state != "rejected"]

    # Merges and splits

    @exact
    def convert(self, kind: Literal["merge", "split"], request: Convert, record: Market) -> Conversion:
        self.begin_day()
        return self.converter.convert(kind, request, self._results.get(record.market, record))

    # Markets

    @exact
    def resolve(self, record: Market) -> None:
        """Pay a market's shares if its result is final, or correct their payout if that has changed."""
        state, is_final = self.ledger.state, record.final_payouts() is not None
        if ended := is_final or record.state in (CLOSED, RESOLVED):
            in_market = (kept for kept in state.open.values() if kept.order.market == record.market)
            self.sender.cancel(in_market, "market_closed")
        if is_final:
            self.converter.market_resolved(record.market)
            self._pay(record)
        lots = (lot for name in state.accounts for lot in self.ledger.lots_in(name, record.market).values())
        if any(lot.ended != ended for lot in lots):
            self.journal.append(entries.MarketEnded(record.market, ended))

    def awaits_confirmation(self, market: str) -> bool:
        """Whether the market has resolved while a fill or a conversion in it was pending."""
        return market in self._results

    # The executor's reports

    @exact
    def report(self, report: ExecutionReport) -> None:
        """It never has the executor send anything, which may therefore report in the middle of a call."""
        watched = self.ledger.state.watched
        match report:
            case StateChanged() if kept := self.ledger.find(report.order):
                self.sender.change_state(kept, report)
            case FillReport() if kept := self.ledger.find(report.order):
                self._book(kept, report)
            case Signed():
                self.sender.signed(report)
            case Released() if names := [name for name in report.orders if name in watched]:
                self.journal.append(entries.OrdersReleased(names), urgent=False)
            case WatchEnded() if names := [name for name in report.orders if _is_final(watched.get(name))]:
                self.journal.append(entries.OrdersClosed(names), urgent=False)
            case TransactionChanged():
                self.begin_day()
                self.converter.report(report)
            case SplitsRead():
                self.wallet.recognition.listed_splits = report.splits
            case Balances():
                self.begin_day()
                self.wallet.compare(report)
                self._limit_may_be_passed = True
                self.cancel_if_halted()
            case OutsidePurchase():
                self.wallet.note_outside_purchase(report.most_cost)

    def _take_over(self) -> None:
        state = self.ledger.state
        self.begin_day()
        for name, account in state.accounts.items():
            self._set_budget(name, account.asked_budget, account.budget)
        self.executor.adopt(
            [
                InheritedOrder(kept.order, kept.record, kept.fee, list(kept.fills.values()), kept.is_reserved)
                for kept in (*state.open.values(), *state.watched.values())
            ]
        )
        self.converter.take_over()
        self.cancel_if_halted()

    def _order_to_cancel(self, account: str, client_id: str) -> OrderRecord | None:
        """None for one that ended long ago."""
        kept = self.ledger.find(name := f"{account}/{client_id}")
        if kept is None and not self.ledger.is_retired(name):
            raise RequestError("no_such_order", f"{account} has no order {client_id}")
        return kept

    def _converted(self, conversion: Conversion) -> None:
        """It has ended."""
        self._limit_may_be_passed = True
        self.wallet.expect(conversion.cash if conversion.state == "confirmed" else ZERO)
        if record := self._results.get(conversion.market):
            self._pay(record)

    def _set_budget(self, name: str, asked: Decimal | None, otherwise: Decimal) -> None:
        """The lower of the bot's figure and the configured one."""
        account = self.ledger.state.accounts[name]
        given = [each for each in (asked, self.settings.budgets.get(name)) if each is not None]
        budget = min(given, default=otherwise)
        if (budget, asked) != (account.budget, account.asked_budget):
            self.journal.append(entries.BudgetSet(name, plain(budget), asked, self._context.now_us()))

    def _make_order(self, account: str, terms: OrderTerms, record: Market) -> Order:
        book = self._context.book(record.market)
        source = terms.source or (book.source if book else "")
        return make_order(terms, record, account, self.ledger.state.mode, source, self._context.now_us())

    def _room_refusal(self, placements: Sequence[Placement]) -> Refusal | None:
        account = placements[0].order.account
        if len(self.ledger.open_orders(account)) + len(placements) > MAX_OPEN_ORDERS:
            return Refusal("too_many_orders", f"an account may have {MAX_OPEN_ORDERS} open orders")
        intents = [Intent(record, commitment(order, record.fee)) for order, record, _ in placements]
        refusal = self.limits.refusal(account, intents)
        is_short = refusal is not None and refusal.code == NOT_ENOUGH_CASH
        if is_short:
            self.converter.redemption.note_refusal()
        if is_short and self.limits.available(account) < self.ledger.exposures.available(account):
            self.wallet_refused_us = self._context.now_us()
            self.wallet.read_again()  # there may have been a deposit
        return refusal

    def _book(self, kept: OrderRecord, report: FillReport) -> None:
        known = kept.fills.get(report.id)
        for status in steps_to(report.status, known.status if known else None):
            self.begin_day()
            self.journal.append(entries.FillChanged(replace(report, status=status), self._context.now_us()))
            self._limit_may_be_passed = True
            if record := self._results.get(kept.order.market):
                self._pay(record)

    def _pay(self, record: Market) -> None:
        wallet = self.ledger.state.wallet
        lacks_shares = wallet is not None and not wallet.shortfalls.keys().isdisjoint(record.tokens)
        converting = (each for each in self.ledger.conversions.open() if each.kind != "redeem")
        is_converting = any(each.market == record.market for each in converting)
        if self._has_unpaid(record) and not lacks_shares and not is_converting:
            self.begin_day()
            for update in self.journal.append(entries.MarketPaid(record, self._context.now_us())):
                if isinstance(update, AccountUpdate) and update.payout:
                    self.on_payout(update.payout, record)
            self._limit_may_be_passed = True
        self._results.pop(record.market, None)
        has_pending = any(fill.market == record.market for fill in self.ledger.pending_fills())
        if is_converting or has_pending or record.market in self.ledger.markets_that_may_fill():
            remember(self._results, record.market, record, MAX_REMEMBERED)

    def _has_unpaid(self, record: Market) -> bool:
        """Whether this final result would pay shares, or correct a payout."""
        payouts = record.final_payouts() or {}
        for name, account in self.ledger.state.accounts.items():
            paid_market, position = account.paid_markets.get(record.market), self.ledger.position(name, record)
            if paid_market and paid_market.worth(payouts) != paid_market.paid:
                return True
            if any(position.certain(token).size for token in self.ledger.lots_in(name, record.market)):
                return True
        return False


def _is_final(kept: OrderRecord | None) -> bool:
    return kept is not None and not any(fill.status in PENDING for fill in kept.fills.values())


def _digest_of(account: str, terms: OrderTerms) -> str:
    """A retry may spell a number in another way."""
    numbers = {name: getattr(terms, name) for name in ("price", "size", "amount")}
    spelled = {name: number.normalize() for name, number in numbers.items() if number and in_range(number)}
    request = {"account": account, **msgspec.to_builtins(replace(terms, **spelled))}
    return digest(msgspec.json.encode(request)).hex()
