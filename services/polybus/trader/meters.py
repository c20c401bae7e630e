"""The trader's metrics and log lines."""

from collections import Counter
from collections.abc import Callable
from decimal import Decimal

from polybus.runtime.log import Log
from polybus.runtime.service.runner import Service
from polybus.trader.ledger_writer import LedgerWriter
from polybus.trading.paper import NO_LIQUIDITY, NOT_LIVE, TIMED_OUT
from polybus.trading.report import totals
from polybus.wire.orders import Approved, Executed, OrderMessage, Rejected

log = Log(__name__)


class Meters:
    """Counters are of this process. Gauges are of the ledger, and zero on a standby, so that they can be summed."""

    def __init__(self) -> None:
        self._decisions = Counter({("approved", "within_limits"): 0})
        self._executions = Counter(dict.fromkeys(("filled", "partial", "killed"), 0))
        self._legs = Counter(dict.fromkeys(("filled", NO_LIQUIDITY, NOT_LIVE, TIMED_OUT), 0))
        self._settlements = 0

    def note(self, message: OrderMessage) -> None:
        if isinstance(message, Approved):
            self._decisions["approved", message.reason] += 1
            log.info("approved", id=message.id, group=message.group, size=message.size, profit=message.profit)
        elif isinstance(message, Rejected):
            self._decisions["rejected", message.reason] += 1
            log.warning("rejected", id=message.id, group=message.group, reason=message.reason, detail=message.detail)
        elif isinstance(message, Executed):
            self._executions[message.result] += 1
            self._legs.update(fill.reason or "filled" for fill in message.fills)
            killed = {fill.slug: fill.reason for fill in message.fills if fill.reason}
            write = log.warning if killed else log.info
            write("executed on paper", id=message.id, result=message.result, profit=message.profit, killed=killed)
        else:
            self._settlements += 1
            log.info("settled", slug=message.slug, profit=message.profit)

    def export(self, service: Service, writer: LedgerWriter, books: Callable[[], int]) -> None:
        metrics, settings, wall_us = service.metrics, service.settings.trader, service.clock.wall_us
        limits = {
            "trade": settings.max_trade_cost,
            "event": settings.max_event_cost,
            "total": settings.max_total_cost,
            "daily_loss": settings.max_daily_loss,
        }

        def gauge(name: str, about: str, read: Callable[[], float]) -> None:
            metrics.gauge(f"trader_{name}", about, lambda: writer.active and read())

        def dollars(amounts: dict[str, Decimal]) -> dict[str, float]:
            return {name: float(amount) if writer.active else 0 for name, amount in amounts.items()}

        gauge("active", "Whether this is the trader that acts", lambda: True)
        gauge("halted", "Whether the kill switch is on", lambda: writer.desk.switch(wall_us()).halted)
        gauge(
            "breaker_tripped",
            "Whether today's loss stops trading",
            lambda: writer.desk.switch(wall_us()).breaker_tripped,
        )
        gauge("positions", "Markets with open positions", lambda: len(writer.desk.ledger.markets))
        gauge("books", "Books being followed", books)
        metrics.gauge("trader_ledger_stored", "Whether Redis takes the ledger", lambda: writer.can_store)
        metrics.gauge("trader_dollars", "Ledger totals", lambda: dollars(totals(writer.desk.ledger, wall_us())), "kind")
        metrics.gauge("trader_limit_dollars", "Risk limits", lambda: dollars(limits), "limit")
        metrics.counter("trader_decisions", "Risk decisions", lambda: self._decisions, "decision", "reason")
        metrics.counter("trader_executions", "Orders executed on paper", lambda: self._executions, "result")
        metrics.counter("trader_legs", "Legs executed on paper", lambda: self._legs, "result")
        metrics.counter("trader_settlements", "Markets settled", lambda: self._settlements)
