"""The trader's metrics and log lines."""

from collections import Counter
from collections.abc import Callable, Mapping, Sized
from decimal import Decimal
from functools import partial

from msgspec.structs import asdict

from polybus.book.money import total
from polybus.runtime.log import Log
from polybus.runtime.service.runner import Service
from polybus.trader.journal_writer import JournalWriter
from polybus.trading.baskets.ledger import STRATEGY_ACCOUNTS
from polybus.trading.core.blocks import NOT_LIVE
from polybus.trading.core.engine import Engine
from polybus.trading.core.ledger import Ledger
from polybus.trading.core.sending import TIMED_OUT
from polybus.trading.ledgers import Announcement
from polybus.trading.limit_use import limit_use
from polybus.trading.paper.executor import NO_LIQUIDITY
from polybus.trading.refusals import MAX_CAUSES
from polybus.trading.report import switch, totals
from polybus.trading.system import TradingSystem
from polybus.wire.accounts import AccountUpdate, Conversion, Mode, RefusedRequest
from polybus.wire.orders import Approved, Executed, Rejected, Sent, Switch

REFUSAL_LOG_US = 60_000_000
MAX_LOGGED_CAUSES = 100 * MAX_CAUSES

log = Log(__name__)


class RefusalLogger:
    """Logs each cause of each account at most once a minute."""

    def __init__(self) -> None:
        self._quiet_until_us: dict[tuple[str, str, str], int] = {}

    def write(self, refused: RefusedRequest, count: int) -> None:
        key = refused.account, refused.kind, refused.code
        if refused.at_us < self._quiet_until_us.get(key, 0):
            return
        if len(self._quiet_until_us) >= MAX_LOGGED_CAUSES:
            self._quiet_until_us.clear()
        self._quiet_until_us[key] = refused.at_us + REFUSAL_LOG_US
        about = {"account": refused.account, "request": refused.request, "code": refused.code}
        log.warning(f"a request was {refused.kind}", **about, detail=refused.detail, times=count)


class TraderMetrics:
    """Counters are of this process. Gauges are of the ledger, and zero or absent on a standby: they can be summed."""

    def __init__(self) -> None:
        self._decisions = Counter({("approved", "within_limits"): 0})
        self._executions = Counter(dict.fromkeys(("filled", "partial", "killed"), 0))
        self._legs = Counter(dict.fromkeys(("filled", NO_LIQUIDITY, NOT_LIVE, TIMED_OUT), 0))
        self._orders = Counter({("paper", "filled"): 0})
        self._conversions = Counter({("paper", "merge", "confirmed"): 0})
        self._payouts = self.shortfalls = 0

    def note(self, message: Announcement) -> None:
        if isinstance(message, AccountUpdate):
            if (order := message.order) and not order.is_open:
                self._orders[order.mode, order.state] += 1
            if (fill := message.fill) and fill.mode == "live":
                log.info("fill", account=fill.account, slug=fill.slug, side=fill.side, size=fill.size, price=fill.price)
            if conversion := message.conversion:
                self._note_conversion(conversion)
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
            self._payouts += 1
            log.info("paid out", slug=message.slug, profit=message.profit)

    def _note_conversion(self, conversion: Conversion) -> None:
        if not conversion.is_open:
            self._conversions[conversion.mode, conversion.kind, conversion.state] += 1
        if conversion.mode == "live" and conversion.state != "sent":
            write = log.info if conversion.state == "confirmed" else log.warning
            about = {"id": conversion.id, "slug": conversion.slug, "cash": conversion.cash, "detail": conversion.detail}
            write(f"{conversion.kind} {conversion.state}", **about)

    def export(self, service: Service, writer: JournalWriter, books: Callable[[], int]) -> None:
        metrics = service.metrics

        def gauge(name: str, about: str, read: Callable[[TradingSystem], float]) -> None:
            metrics.gauge(f"trader_{name}", about, lambda: read(system) if (system := writer.system) else 0)

        def count(name: str, about: str, read: Callable[[Ledger], Sized]) -> None:
            gauge(name, about, lambda system: sum(len(read(ledger)) for ledger in system.ledgers.of.values()))

        def dollars(name: str, about: str, label: str, read: Callable[[Engine], Mapping[str, Decimal]]) -> None:
            def amounts(mode: Mode) -> dict[str, float]:
                system = writer.system
                if system is None or (mode == "live" and not system.settings.live.enabled):
                    return {}
                return {key: float(amount) for key, amount in read(system.engines[mode]).items()}

            metrics.gauge(f"trader_{name}", f"{about} on paper", partial(amounts, "paper"), label)
            metrics.gauge(f"trader_live_{name}", f"{about} of live trading", partial(amounts, "live"), label)

        gauge("active", "Whether this is the trader that acts", lambda system: True)
        gauge("halted", "Whether the kill switch is on", lambda system: _switch(system).halted)
        gauge("breaker_tripped", "Whether today's loss stops trading", lambda system: _switch(system).breaker_tripped)
        gauge("books", "Books being followed", lambda system: books())
        count("positions", "Markets with positions or open orders", lambda ledger: ledger.markets)
        count("open_orders", "Orders that may yet fill", lambda ledger: ledger.state.open)
        count("unknown_orders", "Those whose fate is not known", lambda ledger: ledger.unknown)
        count("unarchived_rows", "Rows that wait to be written to the history", lambda ledger: ledger.state.unarchived)
        metrics.gauge("trader_ledger_stored", "Whether Redis takes the journal", lambda: writer.can_store)
        dollars("dollars", "Ledger totals", "kind", lambda engine: totals(engine.ledger))
        dollars("limit_dollars", "Risk limits", "limit", _limits)
        about = "Times that cash or shares were missing from the wallet"
        metrics.counter("trader_discrepancies", about, lambda: self.shortfalls)
        metrics.counter("trader_decisions", "Risk decisions on baskets", lambda: self._decisions, "decision", "reason")
        metrics.counter("trader_executions", "Baskets finished", lambda: self._executions, "result")
        metrics.counter("trader_legs", "Legs of those baskets", lambda: self._legs, "result")
        metrics.counter("trader_orders", "Orders that have ended", lambda: self._orders, "mode", "state")
        about = "Merges, splits and redemptions that have ended"
        metrics.counter("trader_conversions", about, lambda: self._conversions, "mode", "kind", "state")
        metrics.counter("trader_settlements", "Markets of baskets paid out", lambda: self._payouts)
        _export_accounts(service, writer)


def _export_accounts(service: Service, writer: JournalWriter) -> None:
    def engines() -> dict[Mode, Engine]:
        if (system := writer.system) is None:
            return {}
        return {mode: each for mode, each in system.engines.items() if mode == "paper" or system.settings.live.enabled}

    def refusals() -> dict[tuple[str, str, str], int]:
        """One series exists from the start, so that a dashboard can tell none from no data."""
        counts = writer.system.refusals.counts() if writer.system else []
        return {(STRATEGY_ACCOUNTS["paper"], "rejected", NOT_LIVE): 0} | {
            (each.account, each.kind, each.code): each.count for each in counts
        }

    def profits() -> dict[tuple[str, str], float]:
        return {
            (mode, name): float(account.realised)
            for mode, engine in engines().items()
            for name, account in engine.ledger.state.accounts.items()
        }

    def used() -> dict[tuple[str, str, str], float]:
        return {
            (mode, account or "(all)", use.name): float(use.used / use.limit)
            for mode, engine in engines().items()
            for account in (None, *engine.ledger.state.accounts)
            for use in limit_use(engine, account)
            if use.limit
        }

    def funds() -> dict[tuple[str, str], float]:
        amounts: dict[tuple[str, str], float] = {}
        for mode, engine in engines().items():
            accounts = engine.ledger.state.accounts
            free = engine.wallet.free() if mode == "live" else total(map(engine.limits.available, accounts))
            if free is not None:
                amounts[mode, "free"] = float(free)
            amounts[mode, "due"] = float(total(account.due for account in accounts.values()))
        return amounts

    metrics = service.metrics
    metrics.counter("trader_refusals", "Requests refused or rejected", refusals, "account", "kind", "code")
    metrics.gauge("trader_profit_dollars", "Each account's realised profit", profits, "mode", "account")
    metrics.gauge("trader_limit_used_ratio", "The part of each limit that is used", used, "mode", "account", "limit")
    metrics.gauge("trader_funds_dollars", "Free cash (live: the wallet's), and winnings due", funds, "mode", "kind")


def _switch(system: TradingSystem) -> Switch:
    return switch(system.ledgers, system.settings)


def _limits(engine: Engine) -> dict[str, Decimal]:
    limits = asdict(engine.settings.limits)
    return {name.removeprefix("max_").removesuffix("_cost"): limit for name, limit in limits.items()}
