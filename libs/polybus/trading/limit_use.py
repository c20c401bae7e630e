"""How much of each of the four limits is used."""

from collections import defaultdict
from decimal import Decimal

from polybus.book.money import ZERO, exact, plain, total
from polybus.trading.core.engine import Engine
from polybus.trading.core.rules import commitment
from polybus.wire.accounts import LimitName, LimitUse


@exact
def limit_use(engine: Engine, account: str | None = None) -> list[LimitUse]:
    """Of the account's own limits, or without one, of the mode's."""
    ledger, exposures = engine.ledger, engine.ledger.exposures
    names = list(ledger.state.accounts) if account is None else [account]
    by_event: defaultdict[str, Decimal] = defaultdict(Decimal)
    for name in names:
        for event in ledger.state.accounts[name].events:
            by_event[event] += exposures.in_event(name, event).committed
    orders = (kept for name in names for kept in ledger.open_orders(name).values() if kept.order.side == "BUY")
    loss = exposures.total_loss() if account is None else exposures.loss(account)
    used: dict[LimitName, Decimal] = {
        "max_trade_cost": max((commitment(kept.order, kept.fee).cost for kept in orders), default=ZERO),
        "max_event_cost": max(by_event.values(), default=ZERO),
        "max_total_cost": total(exposures.of_account(name).committed for name in names),
        "max_daily_loss": loss + total(exposures.of_account(name).at_risk for name in names),
    }
    limits = engine.settings.limits if account is None else engine.settings.limits_of(account)
    return [
        LimitUse(
            scope="mode" if account is None else "account", name=name, limit=getattr(limits, name), used=plain(amount)
        )
        for name, amount in used.items()
    ]
