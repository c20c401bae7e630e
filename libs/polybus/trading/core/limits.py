"""The limits on money. Each holds whichever way every open order and every unconfirmed fill ends.

They nest: an account has its budget and may have limits of its own, the mode's limits cap the sum of all accounts, and
the wallet caps what is available.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal
from typing import Final, NamedTuple

from polybus.book import spell
from polybus.book.money import ZERO, total
from polybus.exchange.executor import Refusal
from polybus.trading.core.context import EngineSettings
from polybus.trading.core.daily_loss import EventLoss
from polybus.trading.core.ledger import Ledger
from polybus.trading.core.payoff import Commitment
from polybus.trading.core.rules import commitment
from polybus.trading.core.state import OrderRecord
from polybus.wire.accounts import Limits
from polybus.wire.market import Market

NOT_ENOUGH_CASH: Final = "not_enough_cash"
DAILY_LOSS: Final = "daily_loss"
ROOM_CODES: Final = (NOT_ENOUGH_CASH, "event_limit", "total_limit", DAILY_LOSS)
"""The refusals that the end of another order's reservation can lift."""


class Intent(NamedTuple):
    """An order that is to be checked."""

    record: Market
    trade: Commitment


class _Scope(NamedTuple):
    """One account, or all of a mode, with the limits that apply to it."""

    accounts: Sequence[str]
    limits: Limits
    owner: str
    loss: Callable[[], Decimal]
    deepest_loss: Decimal


class LimitChecks:
    def __init__(self, ledger: Ledger, settings: EngineSettings, wallet_free: Callable[[], Decimal | None]) -> None:
        """`wallet_free` gives None where there is no wallet."""
        self._ledger, self._exposures, self.settings = ledger, ledger.exposures, settings
        self._wallet_free = wallet_free

    def available(self, account: str) -> Decimal:
        own, in_wallet = self._exposures.available(account), self._wallet_free()
        return own if in_wallet is None else min(own, in_wallet)

    def breaker_tripped(self, account: str | None = None) -> bool:
        """That of the mode, or the account's own. It stays tripped for the day, even if the loss is made good."""
        return _is_tripped(self._mode() if account is None else self._account(account))

    def refusal(self, account: str, intents: Sequence[Intent]) -> Refusal | None:
        """Why these orders cannot be placed together."""
        by_event: defaultdict[str, list[Intent]] = defaultdict(list)
        for intent in intents:
            by_event[self._ledger.event_of(account, intent.record)].append(intent)
        scopes = self._account(account), self._mode()
        if refusal := self._shares_refusal(account, by_event):
            return refusal
        past_limit = self._cost_refusal(scopes, intents, by_event)
        # A budget that is as large as the total limit runs out with it, and raising the budget alone would not help.
        if past_limit and past_limit.code == "total_limit" and self._total_room() <= self.available(account):
            return past_limit
        return (
            self._cash_refusal(account, _cost(intents)) or past_limit or self._loss_refusal(scopes, account, by_event)
        )

    def split_refusal(self, account: str, record: Market, amount: Decimal) -> Refusal | None:
        """A split costs like a purchase. It cannot add to the day's loss, since its pairs pay what they cost."""
        intent = Intent(record, Commitment(record.market, "", "", amount, amount))
        scopes, by_event = (self._account(account), self._mode()), {self._ledger.event_of(account, record): [intent]}
        return self._cash_refusal(account, amount) or self._cost_refusal(scopes, [intent], by_event)

    def free_shares(self, account: str, record: Market, token: str) -> Decimal:
        """The confirmed ones that no order is selling, and no merge is taking."""
        orders = self._exposures.orders(account, self._ledger.event_of(account, record))
        return max(ZERO, self._ledger.position(account, record).unmerged(token) - _selling(orders, token))

    def orders_past_the_loss_limit(self) -> list[OrderRecord]:
        """The open orders that must go, because a loss on earlier positions or a lower limit has taken their room."""
        mode = self._mode()
        scopes = [self._account(name) for name in self.settings.account_limits if name in mode.accounts]
        over = dict.fromkeys(name for scope in (mode, *scopes) if self._is_over(scope) for name in scope.accounts)
        return [kept for name in over for kept in self._orders_that_add_risk(name)]

    def _account(self, name: str) -> _Scope:
        deepest_loss = self._ledger.state.accounts[name].deepest_loss
        limits = self.settings.limits_of(name)
        return _Scope([name], limits, "the account's limit", lambda: self._exposures.loss(name), deepest_loss)

    def _mode(self) -> _Scope:
        state = self._ledger.state
        owner = f"the limit of all {state.mode} accounts"
        return _Scope(list(state.accounts), self.settings.limits, owner, self._exposures.total_loss, state.deepest_loss)

    def _total_room(self) -> Decimal:
        limit = self.settings.limits.max_total_cost
        return Decimal("Infinity") if limit is None else limit - self._exposures.of_all().committed

    def _shares_refusal(self, account: str, by_event: dict[str, list[Intent]]) -> Refusal | None:
        for intents in by_event.values():
            sales = [intent.trade for intent in intents if not intent.trade.is_purchase]
            for token in dict.fromkeys(sale.token for sale in sales):
                if _selling(sales, token) > (free := self.free_shares(account, intents[0].record, token)):
                    detail = f"the account has {spell(free)} shares that no order is selling and no merge is taking"
                    position = self._ledger.position(account, intents[0].record)
                    lot, certain = position.lots.get(token), position.certain(token).size
                    if lot and lot.size > certain:
                        detail += f", and {spell(lot.size - certain)} whose purchase is not confirmed yet"
                    return Refusal("not_enough_shares", detail)
        return None

    def _cash_refusal(self, account: str, cost: Decimal) -> Refusal | None:
        if cost > (own := self._exposures.available(account)):
            detail = f"it can cost {spell(cost)}, and {spell(own)} is available"
            if due := self._ledger.state.accounts[account].due:
                detail += f"; {spell(due)} more is due once winnings are redeemed"
            return Refusal(NOT_ENOUGH_CASH, detail)
        if (in_wallet := self._wallet_free()) is not None and cost > in_wallet:
            return Refusal(NOT_ENOUGH_CASH, f"it can cost {spell(cost)}, and the wallet has {spell(in_wallet)} free")
        return None

    def _cost_refusal(
        self, scopes: Sequence[_Scope], intents: Sequence[Intent], by_event: dict[str, list[Intent]]
    ) -> Refusal | None:
        """Of the limits that the orders pass, it names the one that they pass by most."""
        worst, worst_excess = None, ZERO
        for scope in scopes:
            for code, cost, room in self._rooms(scope, intents, by_event):
                left = max(room, ZERO)
                if cost - left > worst_excess:
                    worst = Refusal(code, f"it can cost {spell(cost)}, and {scope.owner} leaves {spell(left)}")
                    worst_excess = cost - left
        return worst

    def _rooms(
        self, scope: _Scope, intents: Sequence[Intent], by_event: dict[str, list[Intent]]
    ) -> Iterator[tuple[str, Decimal, Decimal]]:
        """For each limit on cost: its code, what the orders need of it, and what it leaves."""
        limits, exposures = scope.limits, self._exposures
        if limits.max_trade_cost is not None:
            yield "trade_limit", max(_cost([intent]) for intent in intents), limits.max_trade_cost
        if limits.max_event_cost is not None:
            for event, in_event in by_event.items():
                used = total(exposures.in_event(name, event).committed for name in scope.accounts)
                yield "event_limit", _cost(in_event), limits.max_event_cost - used
        if limits.max_total_cost is not None:
            used = total(exposures.of_account(name).committed for name in scope.accounts)
            yield "total_limit", _cost(intents), limits.max_total_cost - used

    def _loss_refusal(
        self, scopes: Sequence[_Scope], account: str, by_event: dict[str, list[Intent]]
    ) -> Refusal | None:
        risk = total(self._added_risk(account, event, intents) for event, intents in by_event.items())
        for scope in scopes:
            if not risk or (limit := scope.limits.max_daily_loss) is None:
                continue
            if _is_tripped(scope):
                return Refusal(DAILY_LOSS, f"today's loss reached {spell(limit)}, {scope.owner}, until midnight UTC")
            if risk > (room := max(ZERO, limit - self._loss_with_orders(scope))):
                return Refusal(DAILY_LOSS, f"it can lose {spell(risk)}, and {scope.owner} leaves {spell(room)}")
        return None

    def _added_risk(self, account: str, event: str, intents: Sequence[Intent]) -> Decimal:
        """Nothing for orders that close a position, even at a loss: the limit must not keep anyone in a trade."""
        event_loss = EventLoss(self._ledger.position(account, intents[0].record))
        others, trades = self._exposures.commitments(account, event), [intent.trade for intent in intents]
        before = self._exposures.in_event(account, event)
        risk = event_loss.today([*others, *trades]) - before.loss - before.at_risk
        return risk if risk > 0 and not event_loss.only_closes(trades, others) else ZERO

    def _loss_with_orders(self, scope: _Scope) -> Decimal:
        return scope.loss() + total(self._exposures.of_account(name).at_risk for name in scope.accounts)

    def _is_over(self, scope: _Scope) -> bool:
        limit = scope.limits.max_daily_loss
        return limit is not None and self._loss_with_orders(scope) > limit

    def _orders_that_add_risk(self, account: str) -> Iterator[OrderRecord]:
        """In each event, as many orders as only close its position are left alone, oldest first."""
        closing: defaultdict[str, list[Commitment]] = defaultdict(list)
        for kept in self._ledger.open_orders(account).values():
            if kept.order.cancel_requested or not self._exposures.in_event(account, kept.event).at_risk:
                continue
            event_loss = EventLoss(self._ledger.state.accounts[account].events[kept.event])
            trade = commitment(kept.order, kept.fee, kept.fills.values())
            if event_loss.only_closes([trade], closing[kept.event]):
                closing[kept.event].append(trade)
            else:
                yield kept


def _is_tripped(scope: _Scope) -> bool:
    limit = scope.limits.max_daily_loss
    return limit is not None and scope.deepest_loss >= limit


def _cost(intents: Sequence[Intent]) -> Decimal:
    return total(intent.trade.cost for intent in intents if intent.trade.is_purchase)


def _selling(trades: Sequence[Commitment], token: str) -> Decimal:
    return -total(trade.shares for trade in trades if trade.token == token and not trade.is_purchase)
