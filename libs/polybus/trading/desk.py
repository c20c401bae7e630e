"""The path from an opportunity through the risk checks and the executor into the ledger."""

from collections.abc import Callable
from typing import Final

from polybus.book import BookView
from polybus.runtime.config.trading import TraderSettings
from polybus.strategy.engine import NEVER
from polybus.strategy.money import exact
from polybus.trading.ledger import Ledger
from polybus.trading.liquidity import Liquidity
from polybus.trading.paper import Books, Executor, PaperExecutor
from polybus.trading.risk import Conditions, RiskManager
from polybus.wire.arb import GONE, Opportunity
from polybus.wire.catalogue import CLOSED, RESOLVED
from polybus.wire.market import Market
from polybus.wire.orders import OrderMessage, Switch

WATCH_US: Final = 60_000_000
"""How long after its last opportunity a book is worth following, to see taken shares leave it."""


class Desk:
    """No I/O and no clock. Whoever stores the ledger does so when `changes` has risen, before passing on `emit`."""

    def __init__(
        self,
        settings: TraderSettings,
        ledger: Ledger,
        emit: Callable[[OrderMessage], None],
        executor: Executor | None = None,
    ) -> None:
        self.ledger, self.changes = ledger, 0
        self._settings, self._emit = settings, emit
        self._liquidity = Liquidity(ledger.state.taken)
        self._risk = RiskManager(settings, ledger)
        self._executor = executor or PaperExecutor(settings.fill_delay_ms, self._liquidity)
        self._watched_until: dict[str, int] = {}

    @property
    def due_us(self) -> int:
        return min(map(self._executor.due_us, self.ledger.state.pending.values()), default=NEVER)

    @exact
    def consider(self, opportunity: Opportunity, conditions: Conditions, now_us: int) -> None:
        """Takes every message of `pm.v1.arb`. An opportunity is decided when it is first heard of, and never again."""
        state = self.ledger.state
        if opportunity.type == "closed":
            if opportunity.reason == GONE and state.unfinished.pop(opportunity.key, None) is not None:
                self.changes += 1
            return
        if opportunity.id not in state.decided:
            decision = self._risk.decide(opportunity, conditions, now_us)
            self.ledger.decide(decision)
            self._record(decision)
        self.ledger.heard_of(opportunity.key, now_us)
        for leg in opportunity.legs:
            if leg.market in state.taken:
                self._watched_until[leg.market] = now_us + WATCH_US

    @exact
    def advance(self, books: Books, now_us: int) -> None:
        """Execute the orders that are due."""
        for order in list(self.ledger.state.pending.values()):
            if now_us >= self._executor.due_us(order) and (fills := self._executor.execute(order, books, now_us)):
                self._watched_until |= {fill.market: now_us + WATCH_US for fill in fills}
                self._record(self.ledger.execute(order, fills, now_us))

    def observe(self, market: str, state: BookView) -> None:
        """A book changed."""
        self.changes += self._liquidity.observe(market, state)

    def wanted(self, now_us: int) -> set[str]:
        """The markets whose books matter now."""
        state = self.ledger.state
        self._watched_until = {
            market: until for market, until in self._watched_until.items() if now_us < until and market in state.taken
        }
        return {leg.market for order in state.pending.values() for leg in order.legs} | self._watched_until.keys()

    @exact
    def resolve(self, record: Market, now_us: int) -> None:
        """Settle a market's positions if its result is final, or correct their settlement if that has changed."""
        if (payouts := record.final_payouts()) is None:
            self.changes += self.ledger.note_ended(record.market, record.state in (CLOSED, RESOLVED))
        elif settled := self.ledger.settle(record, payouts, now_us) or self.ledger.correct(record, payouts, now_us):
            self._record(settled)

    def halt(self, reason: str) -> None:
        self.ledger.state.halt_reason = reason
        self.changes += 1

    def resume(self) -> None:
        self.ledger.state.halt_reason = None
        self.changes += 1

    def switch(self, now_us: int) -> Switch:
        reason = self.ledger.state.halt_reason
        return Switch(reason is not None, reason, self.ledger.breaker_tripped(self._settings.max_daily_loss, now_us))

    def _record(self, message: OrderMessage) -> None:
        self.changes += 1
        self._emit(message)
