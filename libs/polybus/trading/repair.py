"""Sees each basket to its end: cancels what its legs leave, and completes or unwinds one that is unbalanced."""

from collections.abc import Iterable
from decimal import Decimal
from typing import Final, Literal, NamedTuple

from polybus.book import spell
from polybus.book.money import LOT, ZERO, buy, exact, round_down, round_up, total
from polybus.runtime.config.trading import TraderSettings
from polybus.strategy.engine import NEVER
from polybus.trading.baskets import record_of
from polybus.trading.entries import BasketFinished
from polybus.trading.journal import Journal
from polybus.trading.liquidity import Liquidity
from polybus.trading.manager import TIMED_OUT, OrderManager, TradingContext
from polybus.trading.paper import NO_LIQUIDITY
from polybus.trading.positions import EventPosition, Lot, commitment_of
from polybus.trading.rules import MIN_MARKETABLE_BUY
from polybus.trading.state import STRATEGY_ACCOUNTS, OpenBasket
from polybus.wire.accounts import Fill, PlaceOrder, Side
from polybus.wire.arb import Leg
from polybus.wire.books import LIVE
from polybus.wire.errors import RequestError
from polybus.wire.orders import Executed, LegFill

REPAIR_WITHIN_US: Final = 10_000_000
RETRY_US: Final = 500_000


class _Step(NamedTuple):
    leg: Leg
    side: Side
    size: Decimal
    price: Decimal
    cost: Decimal
    """With the fee. That of a sale is negative."""


def _held(basket: OpenBasket) -> dict[str, Decimal]:
    held = dict.fromkeys((leg.token for leg in basket.decision.legs), ZERO)
    for fill in basket.fills:
        held[fill.token] += commitment_of(fill).shares
    return held


def _payout(basket: OpenBasket, held: dict[str, Decimal]) -> Decimal:
    decision = basket.decision
    lots = {leg.token: Lot("", leg.market, "", leg.outcome, held[leg.token]) for leg in decision.legs}
    contenders = [leg.market for leg in decision.legs] if decision.exhaustive else None
    return EventPosition(decision.basket is not None, lots, contenders).least_payout()


def _worst_profit(basket: OpenBasket, steps: Iterable[_Step] = ()) -> Decimal:
    held, spent = _held(basket), total(commitment_of(fill).cost for fill in basket.fills)
    for step in steps:
        held[step.leg.token] += step.size if step.side == "BUY" else -step.size
        spent += step.cost
    return _payout(basket, held) - spent


class BasketRepair:
    """Of buying the missing shares and selling the excess, it takes whichever leaves the better worst case."""

    def __init__(self, journal: Journal, settings: TraderSettings, context: TradingContext, manager: OrderManager):
        self._journal, self._ledger, self._settings, self._context = journal, journal.ledger, settings, context
        self._manager, self._liquidity = manager, Liquidity(journal)
        self._retry_us: dict[str, int] = {}
        self._book_at: dict[str, tuple[int, int]] = {}

    @property
    def due_us(self) -> int:
        return min(self._retry_us.values(), default=NEVER)

    @exact
    def advance(self) -> None:
        state, now_us = self._ledger.state, self._context.now_us()
        for name, basket in list(state.baskets.items()):
            working = [state.open[order] for order in basket.orders if order in state.open]
            self._manager.cancel((kept for kept in working if kept.order.state != "sent"), NO_LIQUIDITY)
            for leg, order in zip(basket.decision.legs, basket.orders, strict=False):
                if order not in self._book_at and (kept := self._ledger.find(order)) and kept.order.state != "sent":
                    book = self._context.book(leg.market)
                    self._book_at.update({order: (book.epoch, book.seq)} if book else {})
            if working or now_us < self._retry_us.get(name, 0):
                continue
            self._retry_us.pop(name, None)
            in_time = now_us < basket.decision.sent_us + REPAIR_WITHIN_US and state.halt_reason is None
            if not self._needs_repair(basket) or not in_time:
                self._journal.append(BasketFinished(self._result(basket)))
            elif not self._repair(basket):
                self._retry_us[name] = now_us + RETRY_US

    def _needs_repair(self, basket: OpenBasket) -> bool:
        held = _held(basket).values()
        return max(held) - min(held) >= LOT

    def _repair(self, basket: OpenBasket) -> bool:
        decision, held = basket.decision, _held(basket)
        most, least = max(held.values()), min(held.values())
        completing = [self._step(basket, leg, "BUY", most - held[leg.token]) for leg in decision.legs]
        unwinding = [self._step(basket, leg, "SELL", held[leg.token] - least) for leg in decision.legs]
        plans = [[step for step in plan if step] for plan in (completing, unwinding)]
        for plan in sorted(plans, key=lambda plan: -_worst_profit(basket, plan)):
            profit = _worst_profit(basket, plan)
            if profit > _worst_profit(basket) and profit >= -self._settings.max_repair_loss:
                try:
                    requests = [
                        (self._request(basket, step, n), record_of(step.leg, decision)) for n, step in enumerate(plan)
                    ]
                    self._manager.place(requests, decision.id)
                except RequestError:
                    continue
                return True
        return False

    def _step(self, basket: OpenBasket, leg: Leg, side: Side, size: Decimal) -> _Step | None:
        """None if the venue would not take the order, or the book would not fill it."""
        book, size = self._context.book(leg.market), round_down(size, LOT)
        if (
            size < max(Decimal(leg.min_order_size), LOT)
            or not book
            or book.status != LIVE
            or leg.token not in book.books
        ):
            return None
        levels, token = book.books[leg.token], leg.token
        if side == "BUY":
            asks = [(Decimal(price), Decimal(shares)) for price, shares in levels.ask_levels()]
        else:  # a sale is a purchase of the other outcome
            asks = [(1 - Decimal(price), Decimal(shares)) for price, shares in levels.bid_levels()]
            token = next((each for each in book.books if each != token), token)
        left = self._liquidity.left(leg.market, token, asks) if basket.decision.mode == "paper" else asks
        if (bought := buy(left, size, leg.fee_schedule)) is None:
            return None
        limit, cost = round_up(bought.taken[-1][0], Decimal(leg.tick_size)), bought.cost + bought.fee
        if side == "SELL":
            return _Step(leg, side, size, 1 - limit, cost - size)
        return _Step(leg, side, size, limit, cost) if size * limit >= MIN_MARKETABLE_BUY else None

    def _request(self, basket: OpenBasket, step: _Step, number: int) -> PlaceOrder:
        return PlaceOrder(
            account=STRATEGY_ACCOUNTS[basket.decision.mode],
            client_id=f"{basket.decision.id}.{len(basket.orders) + number}",
            market=step.leg.market,
            token=step.leg.token,
            side=step.side,
            price=step.price,
            size=step.size,
            source=basket.decision.source,
        )

    def _result(self, basket: OpenBasket) -> Executed:
        decision, held = basket.decision, _held(basket)
        legs = [self._leg_fill(basket, leg, f"{decision.id}.{number}") for number, leg in enumerate(decision.legs)]
        by_token = {leg.token: leg for leg in decision.legs}
        later = {each.client_id: each for each in basket.fills if _order_id(each) in basket.orders[len(legs) :]}
        repairs = [self._leg_fill(basket, by_token[fill.token], name) for name, fill in later.items()]
        result: Literal["filled", "partial", "killed"] = "partial" if basket.fills else "killed"
        repair: Literal["completed", "unwound", "failed"] | None = None
        if self._needs_repair(basket):
            repair = "failed"
        elif repairs:
            repair = "completed" if repairs[-1].side == "BUY" else "unwound"
        fees = total(fill.fee for fill in basket.fills)
        return Executed(
            source=decision.source,
            id=decision.id,
            strategy=decision.strategy,
            group=decision.group,
            mode=decision.mode,
            sent_us=self._context.now_us(),
            result=result if any(leg.reason for leg in legs) else "filled",
            fills=legs,
            repair=repair,
            repairs=repairs,
            cost=spell(total(commitment_of(fill).cost for fill in basket.fills) - fees),
            fees=spell(fees),
            payout=spell(_payout(basket, held)),
            profit=spell(_worst_profit(basket)),
        )

    def _leg_fill(self, basket: OpenBasket, leg: Leg, client_id: str) -> LegFill:
        name = f"{STRATEGY_ACCOUNTS[basket.decision.mode]}/{client_id}"
        fills, kept = [fill for fill in basket.fills if fill.client_id == client_id], self._ledger.find(name)
        reason = (kept.order.reason if kept else basket.refusal) or TIMED_OUT
        size = total(fill.size for fill in fills)
        epoch, seq = self._book_at.pop(name, (None, None))
        return LegFill(
            market=leg.market,
            slug=leg.slug,
            token=leg.token,
            outcome=leg.outcome,
            side=fills[0].side if fills else "BUY",
            size=spell(size),
            levels=[(spell(fill.price), spell(fill.size)) for fill in fills],
            cost=spell(total(fill.price * fill.size for fill in fills)),
            fee=spell(total(fill.fee for fill in fills)),
            reason=None if size >= (kept.order.size if kept else Decimal(leg.size)) else reason,
            epoch=epoch,
            seq=seq,
        )


def _order_id(fill: Fill) -> str:
    return f"{fill.account}/{fill.client_id}"
