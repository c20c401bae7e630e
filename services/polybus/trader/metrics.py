"""The trader's metrics and log lines."""

from collections import Counter
from collections.abc import Callable, Mapping
from decimal import Decimal
from functools import partial

from polybus.runtime.log import Log
from polybus.runtime.service.runner import Service
from polybus.trader.journal_writer import JournalWriter
from polybus.trading.engine import TradingEngine
from polybus.trading.ledger import Announcement
from polybus.trading.manager import NOT_LIVE, TIMED_OUT
from polybus.trading.paper import NO_LIQUIDITY
from polybus.trading.report import totals
from polybus.trading.risk import RiskLimits
from polybus.wire.accounts import AccountUpdate, Mode
from polybus.wire.orders import Approved, Executed, Rejected, Sent

log = Log(__name__)


class TraderMetrics:
    """Counters are of this process. Gauges are of the ledger, and zero or absent on a standby: they can be summed."""

    def __init__(self) -> None:
        self._decisions = Counter({("approved", "within_limits"): 0})
        self._executions = Counter(dict.fromkeys(("filled", "partial", "killed"), 0))
        self._legs = Counter(dict.fromkeys(("filled", NO_LIQUIDITY, NOT_LIVE, TIMED_OUT), 0))
        self._orders = Counter({("paper", "filled"): 0})
        self._settlements = 0

    def note(self, message: Announcement) -> None:
        if isinstance(message, AccountUpdate):
            if (order := message.order) and not order.is_open:
                self._orders[order.mode, order.state] += 1
            if (fill := message.fill) and fill.mode == "live":
                log.info("fill", account=fill.account, slug=fill.slug, side=fill.side, size=fill.size, price=fill.price)
        elif isinstance(message, Approved | Sent):
            self._decisions["approved", message.reason] += 1
            log.info("approved", id=message.id, mode=message.mode, size=message.size, profit=message.profit)
        elif isinstance(message, Rejected):
            self._decisions["rejected", message.reason] += 1
            log.warning("rejected", id=message.id, group=message.group, reason=message.reason, detail=message.detail)
        elif isinstance(message, Executed):
            self._executions[message.result] += 1
            self._legs.update(fill.reason or "filled" for fill in message.fills)
            short = {fill.slug: fill.reason for fill in message.fills if fill.reason}
            write = log.warning if short else log.info
            write(
                "executed", id=message.id, mode=message.mode, profit=message.profit, short=short, repair=message.repair
            )
        else:
            self._settlements += 1
            log.info("settled", slug=message.slug, profit=message.profit)

    def export(self, service: Service, writer: JournalWriter, books: Callable[[], int]) -> None:
        metrics = service.metrics

        def gauge(name: str, about: str, read: Callable[[TradingEngine], float]) -> None:
            metrics.gauge(f"trader_{name}", about, lambda: read(engine) if (engine := writer.engine) else 0)

        def dollars(name: str, about: str, label: str, read: Callable[[RiskLimits], Mapping[str, Decimal]]) -> None:
            def amounts(mode: Mode) -> dict[str, float]:
                risk = writer.engine.manager.risk.get(mode) if writer.engine else None
                return {key: float(amount) for key, amount in read(risk).items()} if risk else {}

            metrics.gauge(f"trader_{name}", f"{about} on paper", partial(amounts, "paper"), label)
            metrics.gauge(f"trader_live_{name}", f"{about} of live trading", partial(amounts, "live"), label)

        gauge("active", "Whether this is the trader that acts", lambda engine: True)
        gauge("halted", "Whether the kill switch is on", lambda engine: engine.switch().halted)
        gauge("breaker_tripped", "Whether today's loss stops trading", lambda engine: engine.switch().breaker_tripped)
        gauge("positions", "Markets with positions or open orders", lambda engine: len(engine.ledger.markets))
        gauge("open_orders", "Orders that may yet fill", lambda engine: len(engine.ledger.state.open))
        gauge("unknown_orders", "Those whose fate is not known", lambda engine: len(engine.ledger.unknown_orders))
        gauge("books", "Books being followed", lambda engine: books())
        metrics.gauge("trader_ledger_stored", "Whether Redis takes the journal", lambda: writer.can_store)
        dollars("dollars", "Ledger totals", "kind", lambda r: totals(writer.journal.ledger, r, service.clock.wall_us()))
        dollars("limit_dollars", "Risk limits", "limit", _limits)
        metrics.counter("trader_decisions", "Risk decisions on baskets", lambda: self._decisions, "decision", "reason")
        metrics.counter("trader_executions", "Baskets finished", lambda: self._executions, "result")
        metrics.counter("trader_legs", "Legs of those baskets", lambda: self._legs, "result")
        metrics.counter("trader_orders", "Orders that have ended", lambda: self._orders, "mode", "state")
        metrics.counter("trader_settlements", "Markets of baskets settled", lambda: self._settlements)


def _limits(risk: RiskLimits) -> dict[str, Decimal]:
    limits = risk.limits
    costs = {"trade": limits.max_trade_cost, "event": limits.max_event_cost, "total": limits.max_total_cost}
    return costs | {"daily_loss": limits.max_daily_loss}
