"""Decides whether an opportunity is traded and at what size, and places its legs."""

from bisect import bisect_left
from collections.abc import Iterable, Set
from decimal import Decimal
from typing import Any, Final

from msgspec.structs import replace

from polybus.book import spell
from polybus.book.money import LOT, MICRO, ZERO, Offer, buy, exact, fee_per_share, round_down, round_up, total
from polybus.runtime.config.trading import TraderSettings
from polybus.trading import entries
from polybus.trading.journal import Journal
from polybus.trading.liquidity import Liquidity
from polybus.trading.manager import OrderManager, TradingContext
from polybus.trading.positions import Commitment
from polybus.trading.risk import RiskRefusal
from polybus.trading.rules import MIN_MARKETABLE_BUY
from polybus.trading.state import STRATEGY_ACCOUNTS
from polybus.wire.accounts import Mode, PlaceOrder
from polybus.wire.arb import GONE, Leg, Opportunity
from polybus.wire.errors import RequestError
from polybus.wire.market import Basket, Market, Outcome
from polybus.wire.orders import Approved, Rejected, Sent

SAME_OPPORTUNITY_US: Final = 60_000_000
"""One that comes back within this time, after a stale leg or on another worker, is the one already decided."""


def record_of(leg: Leg, of: Opportunity | Approved | Sent) -> Market:
    """As much of the market's record as an order needs, so that a basket does not wait for the catalogue."""
    return Market(
        market=leg.market,
        group=of.group,
        slug=leg.slug,
        question=leg.slug,
        outcomes=(Outcome(leg.outcome, leg.token),),
        tick_size=leg.tick_size,
        min_order_size=leg.min_order_size,
        neg_risk=of.basket is not None,
        basket=Basket(of.basket) if of.basket else None,
        fee=leg.fee_schedule,
        taker_delay_ms=leg.taker_delay_ms,
        source=of.source,
    )


def _commitment(leg: Leg) -> Commitment:
    size, price = Decimal(leg.size), Decimal(leg.limit_price)
    cost = round_up(size * (price + fee_per_share(leg.fee_schedule, price)), MICRO)
    return Commitment(leg.market, leg.outcome, size, cost)


class Sizing:
    """An opportunity's legs at any size up to `largest`."""

    def __init__(self, opportunity: Opportunity, offers: list[list[Offer]]) -> None:
        self._legs, self._offers = opportunity.legs, offers
        depth = min(total(size for _, size in each) for each in offers)
        self.largest = round_down(min(depth, Decimal(opportunity.size)), LOT)

    def legs(self, size: Decimal) -> list[Leg]:
        legs = []
        for leg, offers in zip(self._legs, self._offers, strict=True):
            if (bought := buy(offers, size, leg.fee_schedule)) is None:
                raise ValueError(f"{size} shares are more than the {self.largest} on offer")
            legs.append(replace(leg, **bought.leg_fields(Decimal(leg.tick_size))))
        return legs

    def smallest(self, size: Decimal) -> Decimal:
        """The least that the venue takes in every leg, at the limit prices of that size."""
        legs = self.legs(size) if size else self._legs
        by_amount = (round_up(MIN_MARKETABLE_BUY / Decimal(leg.limit_price), LOT) for leg in legs)
        return max(*by_amount, *(Decimal(leg.min_order_size) for leg in legs))


class BasketTrader:
    """An opportunity that is too large for a limit is cut down to it, and rejected only if too little is left."""

    def __init__(
        self,
        journal: Journal,
        settings: TraderSettings,
        context: TradingContext,
        manager: OrderManager,
        live_strategies: Set[str],
    ) -> None:
        self._journal, self._ledger, self._settings, self._context = journal, journal.ledger, settings, context
        self._manager, self._live_strategies, self._liquidity = manager, live_strategies, Liquidity(journal)

    @exact
    def consider(self, opportunity: Opportunity) -> None:
        """Takes every message of `pm.v1.arb`. An opportunity is decided when it is first heard of, and never again."""
        state = self._ledger.state
        if opportunity.type == "closed":
            if opportunity.reason == GONE and opportunity.key in state.unfinished:
                self._journal.append(entries.OpportunityGone(opportunity.key))
        elif opportunity.id in state.decided:
            self._ledger.heard_of(opportunity.key, self._context.now_us())
        else:
            self._decide(opportunity, "live" if opportunity.strategy in self._live_strategies else "paper")

    def _decide(self, opportunity: Opportunity, mode: Mode) -> None:
        account, now_us = STRATEGY_ACCOUNTS[mode], self._context.now_us()
        if account not in self._ledger.state.accounts:
            self._journal.append(entries.AccountOpened(account, mode, ZERO, None))
        about = {name: getattr(opportunity, name) for name in ("source", "id", "strategy", "group")}
        about |= {"sent_us": now_us, "mode": mode}
        verdict = self._objection(opportunity, mode, now_us) or self._size(opportunity, mode, now_us)
        if isinstance(verdict, RiskRefusal):
            rejected = Rejected(reason=verdict.code, detail=verdict.detail, **about)
            can_store = self._context.conditions().can_store
            self._journal.append(entries.BasketDecided(opportunity.key, rejected), announce_now=not can_store)
            return
        # Users' own executors send every `approved` message, so a basket that we send ourselves is never one.
        decision = (Sent if mode == "live" else Approved)(**about, **verdict)
        self._journal.append(entries.BasketDecided(opportunity.key, decision))
        requests = [(_request(decision, number), record_of(leg, decision)) for number, leg in enumerate(decision.legs)]
        try:
            self._manager.place(requests, decision.id)
        except RequestError as error:
            self._journal.append(entries.BasketRefused(decision.id, error.code))

    def _objection(self, opportunity: Opportunity, mode: Mode, now_us: int) -> RiskRefusal | None:
        if refusal := self._manager.refusal(mode):
            return refusal
        if now_us >= opportunity.expires_us:
            return RiskRefusal("expired", f"it expired {(now_us - opportunity.expires_us) // 1000} ms ago")
        if (risk := self._manager.risk[mode]).breaker_tripped(now_us):
            return RiskRefusal("daily_loss", f"today's loss reached the limit of {spell(risk.limits.max_daily_loss)}")
        heard_us = self._ledger.state.unfinished.get(opportunity.key)
        if heard_us is not None and now_us < heard_us + SAME_OPPORTUNITY_US:
            return RiskRefusal("duplicate", "it continues an opportunity that was already decided")
        return None

    def _offers(self, leg: Leg, mode: Mode) -> list[Offer]:
        """The leg's levels, less what paper fills have used and what legs under way will take."""
        state = self._ledger.state
        shown = {Decimal(price): Decimal(size) for price, size in [*leg.levels, (leg.levels[-1][0], leg.displayed)]}
        for basket in state.baskets.values():
            for other, order in zip(basket.decision.legs, basket.orders, strict=False):
                if other.token == leg.token and basket.decision.mode == mode and order in state.open:
                    for price, size in other.levels:
                        shown[Decimal(price)] = shown.get(Decimal(price), ZERO) - Decimal(size)
        offers: Iterable[Offer] = ((price, size) for price, size in shown.items() if size > 0)
        return list(self._liquidity.left(leg.market, leg.token, offers) if mode == "paper" else offers)

    def _size(self, opportunity: Opportunity, mode: Mode, now_us: int) -> dict[str, Any] | RiskRefusal:
        sizing = Sizing(opportunity, [self._offers(leg, mode) for leg in opportunity.legs])
        account, risk = STRATEGY_ACCOUNTS[mode], self._manager.risk[mode]
        event = self._ledger.event_of(account, record_of(opportunity.legs[0], opportunity))

        def refusal(lots: int) -> RiskRefusal | None:
            return risk.refusal(account, event, list(map(_commitment, sizing.legs(lots * LOT))), now_us)

        lots, reason = int(sizing.largest / LOT), RiskRefusal("within_limits", "at full size")
        if sizing.largest < Decimal(opportunity.size):
            reason = RiskRefusal("liquidity_taken", "earlier orders leave")
        if lots and refusal(lots):
            lots = bisect_left(range(1, lots + 1), True, key=lambda each: refusal(each) is not None)
            reason = RiskRefusal((refusal(lots + 1) or reason).code, "the limit leaves room for")
        size = lots * LOT
        if size < Decimal(opportunity.size):
            reason = RiskRefusal(reason.code, f"{reason.detail} {spell(size)} of {opportunity.size} shares")
        if size < (smallest := sizing.smallest(size)):
            code = "min_size" if reason.code == "within_limits" else reason.code
            return RiskRefusal(code, f"{reason.detail}; the minimum order is {spell(smallest)}")
        legs = sizing.legs(size)
        cost, fees = total(leg.cost for leg in legs), total(leg.fee for leg in legs)
        payout = Decimal(opportunity.payout) * size / Decimal(opportunity.size)
        profit, least = payout - cost - fees, self._settings.min_profit
        if profit < least:
            return RiskRefusal("min_profit", f"{spell(size)} shares make {spell(profit)}, less than {spell(least)}")
        max_cost = total(_commitment(leg).cost for leg in legs)
        amounts = {"size": size, "cost": cost, "fees": fees, "max_cost": max_cost, "payout": payout, "profit": profit}
        kept = {name: getattr(opportunity, name) for name in ("basket", "exhaustive", "expires_us")}
        spelled = {name: spell(amount) for name, amount in amounts.items()}
        return {"reason": reason.code, "detail": reason.detail, "legs": legs, **kept, **spelled}


def _request(decision: Approved | Sent, number: int) -> PlaceOrder:
    """A limit order, whose remainder is cancelled. A FOK purchase spends an amount, which would unbalance the legs."""
    leg = decision.legs[number]
    return PlaceOrder(
        account=STRATEGY_ACCOUNTS[decision.mode],
        client_id=f"{decision.id}.{number}",
        market=leg.market,
        token=leg.token,
        side="BUY",
        price=Decimal(leg.limit_price),
        size=Decimal(leg.size),
        source=decision.source,
        send_by_us=decision.expires_us,
    )
