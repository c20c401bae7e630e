"""Decides whether an opportunity is traded, and at what size."""

from decimal import Decimal
from typing import Final, NamedTuple

from polybus.book import spell
from polybus.runtime.config.trading import TraderSettings
from polybus.strategy.money import total
from polybus.trading.ledger import Ledger, event_of
from polybus.trading.liquidity import Liquidity
from polybus.trading.sizing import Sizing, max_cost
from polybus.wire.arb import Opportunity
from polybus.wire.health import SURVIVAL
from polybus.wire.orders import Approved, Rejected

SAME_OPPORTUNITY_US: Final = 60_000_000
"""One that comes back within this time, after a stale leg or on another worker, is the one already decided."""


class Conditions(NamedTuple):
    level: int | None
    """The cluster's degradation level, or None if it is not known."""
    can_store: bool = True


class Reason(NamedTuple):
    code: str
    detail: str


class RiskManager:
    """An opportunity that is too large for a limit is cut down to it, and rejected only if too little is left."""

    def __init__(self, settings: TraderSettings, ledger: Ledger) -> None:
        self._settings, self._ledger = settings, ledger

    def decide(self, opportunity: Opportunity, conditions: Conditions, now_us: int) -> Approved | Rejected:
        verdict = self._objection(opportunity, conditions, now_us) or self._size(opportunity, now_us)
        if isinstance(verdict, Approved):
            return verdict
        return Rejected(
            source=opportunity.source,
            id=opportunity.id,
            strategy=opportunity.strategy,
            group=opportunity.group,
            sent_us=now_us,
            reason=verdict.code,
            detail=verdict.detail,
        )

    def _objection(self, opportunity: Opportunity, conditions: Conditions, now_us: int) -> Reason | None:
        state, daily_limit = self._ledger.state, self._settings.max_daily_loss
        if state.halt_reason is not None:
            return Reason("halted", state.halt_reason)
        if not conditions.can_store:
            return Reason("ledger_unavailable", "the ledger cannot be stored")
        if conditions.level is None:
            return Reason("health_unknown", "nothing has been heard on pm.v1.health")
        if conditions.level >= SURVIVAL:
            return Reason("degraded", f"the cluster is at degradation level {conditions.level}")
        if now_us >= opportunity.expires_us:
            return Reason("expired", f"it expired {(now_us - opportunity.expires_us) // 1000} ms ago")
        if self._ledger.breaker_tripped(daily_limit, now_us):
            return Reason("daily_loss", f"today's loss reached the limit of {spell(daily_limit)}")
        heard_us = state.unfinished.get(opportunity.key)
        if heard_us is not None and now_us < heard_us + SAME_OPPORTUNITY_US:
            return Reason("duplicate", "it continues an opportunity that was already decided")
        return None

    def _tightest_limit(self, event: str) -> tuple[Decimal, str]:
        settings, ledger = self._settings, self._ledger
        return min(
            (settings.max_trade_cost, "trade_limit"),
            (settings.max_event_cost - ledger.committed(event), "event_limit"),
            (settings.max_total_cost - ledger.committed(), "total_limit"),
        )

    def _size(self, opportunity: Opportunity, now_us: int) -> Approved | Reason:
        state = self._ledger.state
        sizing = Sizing(opportunity, Liquidity(state.taken), state.pending.values())
        room, limit = self._tightest_limit(event_of(opportunity))
        size, reason = sizing.largest, Reason("within_limits", "at full size")
        if size < Decimal(opportunity.size):
            reason = Reason("liquidity_taken", f"earlier orders leave {spell(size)} of {opportunity.size} shares")
        if size and max_cost(sizing.legs(size)) > room:
            size = sizing.affordable(room)
            reason = Reason(limit, f"{spell(max(room, Decimal(0)))} buys {spell(size)} of {opportunity.size} shares")
        if size < sizing.smallest:
            return Reason(reason.code, f"{reason.detail}; the minimum order is {spell(sizing.smallest)}")
        legs = sizing.legs(size)
        cost, fees = total(leg.cost for leg in legs), total(leg.fee for leg in legs)
        payout = Decimal(opportunity.payout) * size / Decimal(opportunity.size)
        profit, least = payout - cost - fees, self._settings.min_profit
        if profit < least:
            return Reason("min_profit", f"{spell(size)} shares make {spell(profit)}, less than {spell(least)}")
        return Approved(
            source=opportunity.source,
            id=opportunity.id,
            strategy=opportunity.strategy,
            group=opportunity.group,
            sent_us=now_us,
            reason=reason.code,
            detail=reason.detail,
            basket=opportunity.basket,
            exhaustive=opportunity.exhaustive,
            legs=legs,
            size=spell(size),
            cost=spell(cost),
            fees=spell(fees),
            max_cost=spell(max_cost(legs)),
            payout=spell(payout),
            profit=spell(profit),
            expires_us=opportunity.expires_us,
        )
