"""Orders, positions, profit and loss, and all else that must survive a restart."""

from collections import deque
from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import Final, Literal

from msgspec import Struct

from polybus.book import spell
from polybus.strategy.money import ZERO, total
from polybus.trading.holding import Holding, Lot, Settlement
from polybus.trading.liquidity import Taken
from polybus.wire.arb import Opportunity
from polybus.wire.ids import canonical_id
from polybus.wire.market import Market
from polybus.wire.orders import Approved, Executed, Fill, OrderMessage, Rejected, Settled

VERSION: Final = 1
COUNTS: Final = ("approved", "rejected", "filled", "partial", "killed", "settled")
MAX_REMEMBERED: Final = 2000
MAX_SETTLEMENTS: Final = 500
DAY_US: Final = 86_400_000_000


class State(Struct, kw_only=True):
    """The stored form. It is written whole, so that a fill and its consequences are never apart."""

    halt_reason: str | None = None
    sources: list[str] = []
    counts: dict[str, int] = {}
    entries: int = 0
    """Messages ever put in the history."""
    realised: Decimal = ZERO
    fees: Decimal = ZERO
    day: int = 0
    day_start: Decimal = ZERO
    """The worst-case profit with which that day began."""
    day_deepest_loss: Decimal = ZERO
    holdings: dict[str, Holding] = {}
    pending: dict[str, Approved] = {}
    taken: Taken = {}
    decided: dict[str, int] = {}
    """When each recent opportunity was decided, by id."""
    unfinished: dict[str, int] = {}
    """When each decided opportunity that was not seen to vanish was last heard of, by key."""
    settlements: dict[str, Settlement] = {}
    """The latest, by market."""

    def respell(self) -> None:
        """Give stored positions the canonical ids of their markets."""
        self.taken = {canonical_id(market): taken for market, taken in self.taken.items()}
        self.holdings = {
            event if holding.exclusive else canonical_id(event): holding for event, holding in self.holdings.items()
        }
        for holding in self.holdings.values():
            holding.contenders = holding.contenders and list(map(canonical_id, holding.contenders))
            for lot in holding.lots.values():
                lot.market = canonical_id(lot.market)


def event_of(order: Approved | Opportunity) -> str:
    return order.basket or order.legs[0].market


class Ledger:
    """Losses are judged by the worst case. Settled profit would not do: a sound No basket loses one leg whole."""

    def __init__(self, keep: int, state: State | None = None, history: Iterable[OrderMessage] = ()) -> None:
        self.state = state or State()
        self.history = deque(history, maxlen=keep)
        """The last of `state.entries` messages."""

    @property
    def lots(self) -> list[tuple[str, Lot]]:
        """Each with its token."""
        return [held for holding in self.state.holdings.values() for held in holding.lots.items()]

    @property
    def markets(self) -> set[str]:
        return {lot.market for _, lot in self.lots}

    @property
    def worst_case(self) -> Decimal:
        return self.state.realised + total(held.least_payout - held.cost for held in self.state.holdings.values())

    def committed(self, event: str | None = None) -> Decimal:
        """The cost of positions, and the most that pending orders can cost, in one event or in all."""
        held = (holding.cost for name, holding in self.state.holdings.items() if event in (None, name))
        ordered = (order.max_cost for order in self.state.pending.values() if event in (None, event_of(order)))
        return total(held) + total(ordered)

    def daily_loss(self, now_us: int) -> Decimal:
        return max(ZERO, self.state.day_start - self.worst_case) if self._is_today(now_us) else ZERO

    def breaker_tripped(self, limit: Decimal, now_us: int) -> bool:
        """It stays tripped for the day, even if a settlement makes the loss good."""
        return self._is_today(now_us) and self.state.day_deepest_loss >= limit

    def heard_of(self, key: str, now_us: int) -> None:
        self.state.unfinished.pop(key, None)
        _remember(self.state.unfinished, key, now_us)

    def decide(self, decision: Approved | Rejected) -> None:
        _remember(self.state.decided, decision.id, decision.sent_us)
        if isinstance(decision, Approved):
            self.state.pending[decision.id] = decision
            self.state.sources = sorted({*self.state.sources, decision.source})
        self._enter("approved" if isinstance(decision, Approved) else "rejected", decision)

    def execute(self, order: Approved, fills: list[Fill], now_us: int) -> Executed:
        state = self.state
        self._begin_day(now_us)
        del state.pending[order.id]
        alone = Holding(order.basket is not None)
        alone.add(order, fills)
        if alone.lots:
            state.holdings.setdefault(event_of(order), Holding(alone.exclusive)).add(order, fills)
        fees = total(fill.fee for fill in fills)
        state.fees += fees
        state.day_deepest_loss = max(state.day_deepest_loss, self.daily_loss(now_us))
        result: Literal["filled", "partial", "killed"]
        result = "filled" if len(alone.lots) == len(fills) else "partial" if alone.lots else "killed"
        executed = Executed(
            source=order.source,
            id=order.id,
            strategy=order.strategy,
            group=order.group,
            sent_us=now_us,
            result=result,
            fills=fills,
            cost=spell(alone.cost - fees),
            fees=spell(fees),
            payout=spell(alone.least_payout),
            profit=spell(alone.least_payout - alone.cost),
        )
        self._enter(result, executed)
        return executed

    def settle(self, record: Market, payouts: Mapping[str, str], now_us: int) -> Settled | None:
        """None if nothing is held in that market, as when a resolution is heard of twice."""
        state = self.state
        held = (
            (event, holding, lot)
            for event, holding in state.holdings.items()
            for lot in holding.lots.values()
            if lot.market == record.market
        )
        if (found := next(held, None)) is None:
            return None
        event, holding, lot = found
        self._begin_day(now_us)
        lots = holding.settle(record, payouts)
        state.taken.pop(record.market, None)
        if not holding.lots:
            del state.holdings[event]
        settlement = state.settlements.setdefault(record.market, Settlement(event, lot.group, lot.slug, {}))
        for token, each in lots.items():
            settlement.shares[token] = settlement.shares.get(token, ZERO) + each.size
        if len(state.settlements) > MAX_SETTLEMENTS:
            del state.settlements[next(iter(state.settlements))]
        cost, payout = total(each.cost for each in lots.values()), settlement.worth(payouts) - settlement.paid
        return self._realise(record, settlement, cost, payout, now_us, correction=False)

    def correct(self, record: Market, payouts: Mapping[str, str], now_us: int) -> Settled | None:
        """Enter the difference, if that market's shares were paid another amount than they are now worth."""
        settlement = self.state.settlements.get(record.market)
        if settlement is None or not (difference := settlement.worth(payouts) - settlement.paid):
            return None
        self._begin_day(now_us)
        if holding := self.state.holdings.get(settlement.event):
            holding.contenders = None
        return self._realise(record, settlement, ZERO, difference, now_us, correction=True)

    def note_ended(self, market: str, ended: bool) -> bool:
        """Say whether a market has ended without a final result. Returns whether that is news to a position."""
        news = [lot for _, lot in self.lots if lot.market == market and lot.ended != ended]
        for lot in news:
            lot.ended = ended
        return bool(news)

    def _realise(
        self, record: Market, settlement: Settlement, cost: Decimal, payout: Decimal, now_us: int, *, correction: bool
    ) -> Settled:
        settlement.paid += payout
        self.state.realised += payout - cost
        self.state.day_deepest_loss = max(self.state.day_deepest_loss, self.daily_loss(now_us))
        settled = Settled(
            source=record.source,
            group=settlement.group,
            market=record.market,
            slug=settlement.slug,
            winner=record.winner,
            cost=spell(cost),
            payout=spell(payout),
            profit=spell(payout - cost),
            sent_us=now_us,
            correction=correction,
        )
        self._enter("settled", settled)
        return settled

    def _is_today(self, now_us: int) -> bool:
        return now_us // DAY_US <= self.state.day  # a clock set back must not reset the breaker

    def _begin_day(self, now_us: int) -> None:
        if not self._is_today(now_us):
            self.state.day, self.state.day_start, self.state.day_deepest_loss = now_us // DAY_US, self.worst_case, ZERO

    def _enter(self, count: str, message: OrderMessage) -> None:
        self.state.counts[count] = self.state.counts.get(count, 0) + 1
        self.state.entries += 1
        self.history.append(message)


def _remember(memory: dict[str, int], name: str, now_us: int) -> None:
    memory[name] = now_us
    if len(memory) > MAX_REMEMBERED:
        del memory[next(iter(memory))]
