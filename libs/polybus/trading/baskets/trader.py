"""Decides whether an opportunity is traded and at what size, and places its legs."""

from bisect import bisect_left
from collections.abc import Iterable, Mapping, Set
from decimal import Decimal
from typing import Any, Final

from msgspec.structs import replace

from polybus.book import spell
from polybus.book.money import LOT, MICRO, ZERO, Offer, buy, exact, fee_per_share, round_down, round_up, total
from polybus.exchange.executor import Refusal
from polybus.runtime.config.trading import TraderSettings
from polybus.trading.baskets.ledger import (
    STRATEGY_ACCOUNTS,
    BasketDecided,
    BasketLedger,
    BasketPaid,
    BasketRefused,
    BatchPlaced,
    OpportunityGone,
)
from polybus.trading.core.context import TradingContext
from polybus.trading.core.engine import Engine
from polybus.trading.core.limits import DAILY_LOSS, Intent
from polybus.trading.core.payoff import Commitment
from polybus.trading.core.rules import MIN_MARKETABLE_BUY
from polybus.trading.journal import Journal
from polybus.trading.paper.liquidity import Liquidity
from polybus.wire.accounts import Mode, OpenAccount, OrderTerms, Payout, PlaceBatch
from polybus.wire.arb import GONE, Leg, Opportunity
from polybus.wire.errors import RequestError
from polybus.wire.market import Basket, Market, Outcome
from polybus.wire.orders import Approved, Rejected, Sent, Settled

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


def settled_message(payout: Payout, record: Market) -> Settled:
    return Settled(
        source=record.source,
        group=record.group,
        market=payout.market,
        slug=payout.slug,
        winner=record.winner,
        cost=spell(payout.cost),
        payout=spell(payout.payout),
        profit=spell(payout.payout - payout.cost),
        sent_us=payout.at_us,
        mode=payout.mode,
        correction=payout.correction,
    )


def _commitment(leg: Leg) -> Commitment:
    size, price = Decimal(leg.size), Decimal(leg.limit_price)
    cost = round_up(size * (price + fee_per_share(leg.fee_schedule, price)), MICRO)
    return Commitment(leg.market, leg.token, leg.outcome, size, cost)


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
        journal: Journal[BasketLedger],
        settings: TraderSettings,
        context: TradingContext,
        engines: Mapping[Mode, Engine],
        liquidity: Liquidity,
        live_strategies: Set[str],
    ) -> None:
        self._journal, self._ledger, self.settings, self._context = journal, journal.ledger, settings, context
        self._engines, self._liquidity, self._live_strategies = engines, liquidity, live_strategies

    @exact
    def consider(self, opportunity: Opportunity) -> None:
        """Takes every message of `pm.v1.arb`. An opportunity is decided when it is first heard of, and never again."""
        state = self._ledger.state
        if opportunity.type == "closed":
            if opportunity.reason == GONE and opportunity.key in state.unfinished:
                self._journal.append(OpportunityGone(opportunity.key))
        elif opportunity.id in state.decided:
            self._ledger.heard_of(opportunity.key, self._context.now_us())
        else:
            self._decide(opportunity, "live" if opportunity.strategy in self._live_strategies else "paper")

    def note_payout(self, payout: Payout, record: Market) -> None:
        """Takes those of every account, and announces its own on `pm.v1.order`."""
        if payout.account == STRATEGY_ACCOUNTS[payout.mode]:
            self._journal.append(BasketPaid(settled_message(payout, record)))

    def _decide(self, opportunity: Opportunity, mode: Mode) -> None:
        engine, account, now_us = self._engines[mode], STRATEGY_ACCOUNTS[mode], self._context.now_us()
        engine.begin_day()
        engine.open_account(OpenAccount(account=account, cancel_after_secs=None))
        about = {name: getattr(opportunity, name) for name in ("source", "id", "strategy", "group")}
        about |= {"sent_us": now_us, "mode": mode}
        verdict = self._objection(opportunity, mode, now_us) or self._size(opportunity, mode)
        if isinstance(verdict, Refusal):
            entry = BasketDecided(opportunity.key, Rejected(reason=verdict.code, detail=verdict.detail, **about))
            if self._context.conditions().can_store:
                self._journal.append(entry)
            else:
                self._journal.append_and_announce(entry)
            return
        # Users' own executors send every `approved` message, so a basket that we send ourselves is never one.
        decision_type = Sent if mode == "live" else Approved
        decision = decision_type(**about, **verdict)
        self._journal.append(BasketDecided(opportunity.key, decision))
        legs = [_terms(decision, number) for number in range(len(decision.legs))]
        try:
            orders = engine.place(
                PlaceBatch(account=account, orders=legs, send_by_us=decision.expires_us),
                [record_of(leg, decision) for leg in decision.legs],
                contenders=[leg.market for leg in decision.legs] if decision.exhaustive else None,
                needs_books=False,
            )
        except RequestError as error:
            self._journal.append(BasketRefused(decision.id, error.code))
        else:
            self._journal.append(BatchPlaced(decision.id, [order.id for order in orders]))

    def _objection(self, opportunity: Opportunity, mode: Mode, now_us: int) -> Refusal | None:
        engine, account = self._engines[mode], STRATEGY_ACCOUNTS[mode]
        if refusal := engine.checks.account_refusal(account) or engine.checks.size_refusal(len(opportunity.legs)):
            return refusal
        if now_us >= opportunity.expires_us:
            return Refusal("expired", f"it expired {(now_us - opportunity.expires_us) // 1000} ms ago")
        if engine.limits.breaker_tripped() or engine.limits.breaker_tripped(account):
            return Refusal(DAILY_LOSS, "today's loss has reached its limit")
        heard_us = self._ledger.state.unfinished.get(opportunity.key)
        if heard_us is not None and now_us < heard_us + SAME_OPPORTUNITY_US:
            return Refusal("duplicate", "it continues an opportunity that was already decided")
        return None

    def _offers(self, leg: Leg, mode: Mode) -> list[Offer]:
        """The leg's levels, less what paper fills have used and what legs under way will take."""
        state, open_orders = self._ledger.state, self._engines[mode].ledger.state.open
        shown = {Decimal(price): Decimal(size) for price, size in leg.levels}
        last_price = Decimal(leg.levels[-1][0])
        shown[last_price] = Decimal(leg.displayed)  # the leg may take only a part of its last level
        for basket in state.baskets.values():
            for other, order in zip(basket.decision.legs, basket.orders, strict=False):
                if other.token == leg.token and order in open_orders:
                    for price, size in other.levels:
                        shown[Decimal(price)] = shown.get(Decimal(price), ZERO) - Decimal(size)
        offers: Iterable[Offer] = ((price, size) for price, size in shown.items() if size > 0)
        return list(self._liquidity.left(leg.market, leg.token, offers) if mode == "paper" else offers)

    def _size(self, opportunity: Opportunity, mode: Mode) -> dict[str, Any] | Refusal:
        sizing = Sizing(opportunity, [self._offers(leg, mode) for leg in opportunity.legs])
        records = [record_of(leg, opportunity) for leg in opportunity.legs]

        def refusal(lots: int) -> Refusal | None:
            trades = map(_commitment, sizing.legs(lots * LOT))
            return self._limit_refusal(mode, list(map(Intent, records, trades)))

        lots, reason = int(sizing.largest / LOT), Refusal("within_limits", "at full size")
        if sizing.largest < Decimal(opportunity.size):
            reason = Refusal("liquidity_taken", "earlier orders leave")
        if lots and refusal(lots):
            # The number of sizes below the first that is refused is the largest size that passes.
            lots = bisect_left(range(1, lots + 1), True, key=lambda each: refusal(each) is not None)
            reason = Refusal((refusal(lots + 1) or reason).code, "the limit leaves room for")
        size = lots * LOT
        if size < Decimal(opportunity.size):
            reason = Refusal(reason.code, f"{reason.detail} {spell(size)} of {opportunity.size} shares")
        if size < (smallest := sizing.smallest(size)):
            code = "min_size" if reason.code == "within_limits" else reason.code
            return Refusal(code, f"{reason.detail}; the minimum order is {spell(smallest)}")
        legs = sizing.legs(size)
        cost, fees = total(leg.cost for leg in legs), total(leg.fee for leg in legs)
        payout = Decimal(opportunity.payout) * size / Decimal(opportunity.size)
        profit, least = payout - cost - fees, self.settings.min_profit
        if profit < least:
            return Refusal("min_profit", f"{spell(size)} shares make {spell(profit)}, less than {spell(least)}")
        max_cost = total(_commitment(leg).cost for leg in legs)
        amounts = {"size": size, "cost": cost, "fees": fees, "max_cost": max_cost, "payout": payout, "profit": profit}
        kept = {name: getattr(opportunity, name) for name in ("basket", "exhaustive", "expires_us")}
        spelled = {name: spell(amount) for name, amount in amounts.items()}
        return {"reason": reason.code, "detail": reason.detail, "legs": legs, **kept, **spelled}

    def _limit_refusal(self, mode: Mode, legs: list[Intent]) -> Refusal | None:
        """A whole basket counts as one trade against `max_trade_cost`."""
        engine, account = self._engines[mode], STRATEGY_ACCOUNTS[mode]
        cost = total(leg.trade.cost for leg in legs)
        for limits in engine.settings.limits, engine.settings.limits_of(account):
            if limits.max_trade_cost is not None and cost > limits.max_trade_cost:
                return Refusal("trade_limit", f"it can cost {spell(cost)}")
        return engine.limits.refusal(account, legs)


def _terms(decision: Approved | Sent, number: int) -> OrderTerms:
    """A limit order, whose remainder is cancelled. A FOK purchase spends an amount, which would unbalance the legs."""
    leg = decision.legs[number]
    return OrderTerms(
        client_id=f"{decision.id}.{number}",
        market=leg.market,
        token=leg.token,
        side="BUY",
        price=Decimal(leg.limit_price),
        size=Decimal(leg.size),
        source=decision.source,
    )
