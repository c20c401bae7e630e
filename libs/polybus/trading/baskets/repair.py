"""Sees each basket to its end: cancels what its legs leave, and completes or unwinds one that is unbalanced."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Final, Literal, NamedTuple

from polybus.book import spell
from polybus.book.money import LOT, ZERO, buy, exact, round_down, round_up, total
from polybus.runtime.config.trading import TraderSettings
from polybus.runtime.pacing import NEVER, Backoff
from polybus.trading.baskets.ledger import STRATEGY_ACCOUNTS, BasketFinished, BasketLedger, BatchPlaced, OpenBasket
from polybus.trading.baskets.trader import record_of
from polybus.trading.core.context import TradingContext
from polybus.trading.core.engine import Engine
from polybus.trading.core.fill_states import BOOKED
from polybus.trading.core.positions import EventPosition, Lot, commitment_of
from polybus.trading.core.rules import MIN_MARKETABLE_BUY
from polybus.trading.core.sending import TIMED_OUT
from polybus.trading.core.state import OrderRecord
from polybus.trading.journal import Journal
from polybus.trading.paper.executor import NO_LIQUIDITY
from polybus.trading.paper.liquidity import Liquidity
from polybus.wire.accounts import Mode, OrderTerms, PlaceBatch, Side
from polybus.wire.arb import Leg
from polybus.wire.books import LIVE
from polybus.wire.errors import RequestError
from polybus.wire.history import FillRow
from polybus.wire.orders import Executed, LegFill

REPAIR_WITHIN_US: Final = 10_000_000
LOOK_AGAIN_US: Final = 500_000
MAX_ATTEMPTS: Final = 4
BETWEEN_ATTEMPTS: Final = Backoff(0.5, 4)


class _Step(NamedTuple):
    leg: Leg
    side: Side
    size: Decimal
    price: Decimal
    cost: Decimal
    """With the fee. That of a sale is negative."""


@dataclass
class _Progress:
    """A basket with its orders, which the engine goes on changing."""

    basket: OpenBasket
    orders: dict[str, OrderRecord] = field(default_factory=dict)
    books: dict[str, tuple[int, int]] = field(default_factory=dict)
    """The epoch and seq of the book that each leg met."""
    retry_us: int | None = None

    @property
    def fills(self) -> list[FillRow]:
        return [fill for kept in self.orders.values() for fill in _booked(kept)]

    @property
    def held(self) -> dict[str, Decimal]:
        held = dict.fromkeys((leg.token for leg in self.basket.decision.legs), ZERO)
        for fill in self.fills:
            held[fill.token] += commitment_of(fill).shares
        return held

    @property
    def is_unbalanced(self) -> bool:
        held = self.held.values()
        return max(held) - min(held) >= LOT

    def payout(self, held: Mapping[str, Decimal]) -> Decimal:
        decision = self.basket.decision
        lots = {leg.token: Lot("", leg.market, "", leg.outcome, held[leg.token]) for leg in decision.legs}
        contenders = [leg.market for leg in decision.legs] if decision.exhaustive else None
        return EventPosition(decision.basket is not None, lots, contenders).least_payout()

    def worst_profit(self, steps: Iterable[_Step] = ()) -> Decimal:
        held, spent = self.held, total(commitment_of(fill).cost for fill in self.fills)
        for step in steps:
            held[step.leg.token] += step.size if step.side == "BUY" else -step.size
            spent += step.cost
        return self.payout(held) - spent


class BasketRepair:
    """Of buying the missing shares and selling the excess, it takes whichever leaves the better worst case."""

    def __init__(
        self,
        journal: Journal[BasketLedger],
        settings: TraderSettings,
        context: TradingContext,
        engines: Mapping[Mode, Engine],
        liquidity: Liquidity,
    ) -> None:
        self._journal, self.settings, self._context = journal, settings, context
        self._engines, self._liquidity = engines, liquidity
        self._progress: dict[str, _Progress] = {}

    @property
    def due_us(self) -> int:
        return min((each.retry_us or NEVER for each in self._progress.values()), default=NEVER)

    @exact
    def advance(self) -> None:
        for name, basket in list(self._journal.ledger.state.baskets.items()):
            progress = self._progress.setdefault(name, _Progress(basket))
            if not self._follow_orders(progress) and self._is_finished(progress):
                self._journal.append(BasketFinished(self._result(self._progress.pop(name))))

    def _follow_orders(self, progress: _Progress) -> bool:
        """Cancel those that have come to rest. Returns whether more fills of any are to be expected."""
        basket, engine = progress.basket, self._engines[progress.basket.decision.mode]
        for name in basket.orders:
            if name not in progress.orders and (kept := engine.ledger.find(name)):
                progress.orders[name] = kept
        arrived = [kept for kept in progress.orders.values() if kept.order.state != "sent"]
        engine.sender.cancel(arrived, NO_LIQUIDITY)
        for order in (kept.order for kept in arrived):
            is_leg = order.id in basket.orders[: len(basket.decision.legs)]
            if is_leg and order.id not in progress.books and (book := self._context.book(order.market)):
                progress.books[order.id] = book.epoch, book.seq
        return any(kept.is_reserved and kept.order.state != "rejected" for kept in progress.orders.values())

    def _is_finished(self, progress: _Progress) -> bool:
        """If it is not, its repair has been placed or scheduled."""
        basket, now_us = progress.basket, self._context.now_us()
        engine, account = self._engines[basket.decision.mode], STRATEGY_ACCOUNTS[basket.decision.mode]
        may_repair = (
            basket.repairs < MAX_ATTEMPTS
            and now_us < basket.decision.sent_us + REPAIR_WITHIN_US
            and len(progress.orders) == len(basket.orders)  # else it is not known what it holds
            and engine.checks.halt_refusal(account) is None
        )
        if not (may_repair and progress.is_unbalanced):
            return True
        if progress.retry_us is None:
            progress.retry_us = now_us + int(BETWEEN_ATTEMPTS.wait(basket.repairs) * 1e6)
        if now_us >= progress.retry_us:
            progress.retry_us = None if self._repair(progress) else now_us + LOOK_AGAIN_US
        return False

    def _repair(self, progress: _Progress) -> bool:
        basket, held = progress.basket, progress.held
        decision, most, least = basket.decision, max(held.values()), min(held.values())
        completing = [self._step(basket, leg, "BUY", most - held[leg.token]) for leg in decision.legs]
        unwinding = [self._step(basket, leg, "SELL", held[leg.token] - least) for leg in decision.legs]
        plans = [[step for step in plan if step] for plan in (completing, unwinding)]
        for plan in sorted(plans, key=progress.worst_profit, reverse=True):
            profit = progress.worst_profit(plan)
            if profit > progress.worst_profit() and profit >= -self.settings.max_repair_loss:
                terms = [_terms(basket, step, number) for number, step in enumerate(plan, len(basket.orders))]
                batch = PlaceBatch(account=STRATEGY_ACCOUNTS[decision.mode], orders=terms)
                records = [record_of(step.leg, decision) for step in plan]
                try:
                    orders = self._engines[decision.mode].place(batch, records, needs_books=False)
                except RequestError:
                    continue
                self._journal.append(BatchPlaced(decision.id, [order.id for order in orders]))
                return True
        return False

    def _step(self, basket: OpenBasket, leg: Leg, side: Side, size: Decimal) -> _Step | None:
        """None if the venue would not take the order, or the book would not fill it."""
        book, size = self._context.book(leg.market), round_down(size, LOT)
        if not size or not book or book.status != LIVE or leg.token not in book.books:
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

    def _result(self, progress: _Progress) -> Executed:
        basket, fills = progress.basket, progress.fills
        decision, by_token = basket.decision, {leg.token: leg for leg in basket.decision.legs}
        prefix = f"{STRATEGY_ACCOUNTS[decision.mode]}/{decision.id}"
        legs = [_leg_fill(progress, leg, f"{prefix}.{number}") for number, leg in enumerate(decision.legs)]
        later = (progress.orders.get(name) for name in basket.orders[len(legs) :])
        repairs = [
            _leg_fill(progress, by_token[kept.order.token], kept.order.id) for kept in later if kept and _booked(kept)
        ]
        result: Literal["filled", "partial", "killed"] = "partial" if fills else "killed"
        repair: Literal["completed", "unwound", "failed"] | None = None
        if progress.is_unbalanced:
            repair = "failed"
        elif repairs:
            repair = "completed" if repairs[-1].side == "BUY" else "unwound"
        fees = total(fill.fee for fill in fills)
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
            cost=spell(total(commitment_of(fill).cost for fill in fills) - fees),
            fees=spell(fees),
            payout=spell(progress.payout(progress.held)),
            profit=spell(progress.worst_profit()),
        )


def _booked(kept: OrderRecord) -> list[FillRow]:
    return [fill for fill in kept.fills.values() if fill.status in BOOKED]


def _terms(basket: OpenBasket, step: _Step, number: int) -> OrderTerms:
    """The venue's minimum size binds only an order that can rest."""
    return OrderTerms(
        client_id=f"{basket.decision.id}.{number}",
        market=step.leg.market,
        token=step.leg.token,
        side=step.side,
        price=step.price,
        size=step.size,
        time_in_force="GTC" if step.size >= Decimal(step.leg.min_order_size) else "FAK",
        source=basket.decision.source,
    )


def _leg_fill(progress: _Progress, leg: Leg, name: str) -> LegFill:
    kept = progress.orders.get(name)
    fills = _booked(kept) if kept else []
    reason = (kept.order.reason if kept else progress.basket.refusal) or TIMED_OUT
    size = total(fill.size for fill in fills)
    epoch, seq = progress.books.get(name, (None, None))
    return LegFill(
        market=leg.market,
        slug=leg.slug,
        token=leg.token,
        outcome=leg.outcome,
        side=fills[0].side if fills else "BUY",
        size=spell(size),
        levels=[(spell(fill.price), spell(fill.size)) for fill in fills],
        cost=spell(total(fill.notional for fill in fills)),
        fee=spell(total(fill.fee for fill in fills)),
        reason=None if size >= (kept.order.size if kept else Decimal(leg.size)) else reason,
        epoch=epoch,
        seq=seq,
    )
