"""Ways to take one rule out of the limits, each with what the wallet's judge must then find."""

from decimal import Decimal

from polybus.trading.core import exposure
from polybus.trading.core.context import NO_LIMITS, EngineSettings
from polybus.trading.core.daily_loss import EventLoss
from polybus.trading.core.exposure import Exposures
from polybus.trading.core.limits import LimitChecks
from polybus.trading.core.positions import EventPosition


def without_cost_limit(code):
    def rooms(self, *args, every_room=LimitChecks._rooms):
        return (room for room in every_room(self, *args) if room[0] != code)

    return lambda patch: patch.setattr(LimitChecks, "_rooms", rooms)


def without_loss_limit(patch):
    patch.setattr(LimitChecks, "_loss_refusal", lambda *args: None)


def without_budgets(patch):
    patch.setattr(Exposures, "available", lambda self, account: Decimal(10**6))


def without_limits_of_accounts(patch):
    patch.setattr(EngineSettings, "limits_of", lambda self, account: NO_LIMITS)


def old_money_gives_room(patch):
    def note_sale(self, token, size, proceeds, note=EventPosition._note_sale):
        before = self.lots[token].carried.cost
        note(self, token, size, proceeds)
        self.cash_today += before - self.lots[token].carried.cost

    patch.setattr(EventPosition, "_note_sale", note_sale)


def unconfirmed_sales_give_room(patch):
    def today(self, commitments, loss=EventLoss.today):
        sales = (each.fill for each in self._position.matched() if each.fill.side == "SELL")
        return loss(self, commitments) - sum(fill.notional for fill in sales)

    patch.setattr(EventLoss, "today", today)


def failed_fills_are_forgotten(patch):
    def pending_trades(position):
        return [exposure.commitment_of(each.fill) for each in position.matched()]

    patch.setattr(exposure, "_pending_trades", pending_trades)


BROKEN_LIMITS = {
    "trade": (without_cost_limit("trade_limit"), "max_trade_cost"),
    "event": (without_cost_limit("event_limit"), "max_event_cost"),
    "total": (without_cost_limit("total_limit"), "max_total_cost"),
    "daily loss": (without_loss_limit, "max_daily_loss"),
    "budget": (without_budgets, "has passed its budget"),
    "an account's own": (without_limits_of_accounts, r"of (bot|maker) is passed"),
    "old money": (old_money_gives_room, "max_daily_loss"),
    "unconfirmed sales": (unconfirmed_sales_give_room, "max_daily_loss"),
    "failed fills": (failed_fills_are_forgotten, "passed"),
}
