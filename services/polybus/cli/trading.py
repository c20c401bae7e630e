"""`polybus halt`, `resume`, `ledger`, `wallet` and `settle`."""

import asyncio
import sys
import time
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, TypeVar

import typer
from redis import RedisError
from rich.console import Console

from polybus.cli.connection import CHOSEN_BY_UP, load_running, open_client, with_client
from polybus.cli.tables import table
from polybus.cli.terminal import AsJson, CommandError, ConfigFile, plain, print_json
from polybus.cli.up.saved import saved_folder, saved_redis
from polybus.client import Client, Unavailable
from polybus.registry import connect_redis
from polybus.runtime.config import Loaded, Settings
from polybus.trader.store import Store
from polybus.trading.report import ledger_report
from polybus.trading.risk import RiskLimits
from polybus.wire.accounts import Mode, Order
from polybus.wire.live import GET_WALLET, SETTLE, SettleOrder, Wallet
from polybus.wire.orders import (
    GET_LEDGER,
    MAX_PAGE,
    MAX_REASON,
    Approved,
    Executed,
    HaltRequest,
    LedgerReport,
    LedgerRequest,
    OrderMessage,
    Rejected,
    Sent,
    Switch,
)
from polybus.wire.subjects import HALT, RESUME

T = TypeVar("T")

ASK_SECS = 1.5
BREAKER = "The daily loss breaker stops trading until midnight UTC."
ENDED = "A market that has ended settles once its result is final."
TOTALS = {
    "realised": "Settled profit",
    "open_cost": "Cost of open positions",
    "open_payout": "The least they pay",
    "worst_case": "Profit in the worst case",
    "exposure": "Unhedged exposure",
    "at_risk": "At risk in open orders",
    "daily_loss": "Loss today",
    "fees": "Fees paid",
}


def halt(
    reason: Annotated[str, typer.Argument(help="Shown with each rejection.")] = "halted by request",
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    if len(reason) > MAX_REASON:
        raise CommandError(f"the reason is longer than {MAX_REASON} characters")
    reason = plain(reason)[:MAX_REASON]

    async def halt_in_redis(store: Store, loaded: Loaded) -> Switch:
        await _require_our_redis(store, loaded)
        await store.request_halt(reason)
        stored = await _read(store, loaded.settings, 0)
        return Switch(True, reason, stored.breaker_tripped)

    switch = asyncio.run(
        _ask_or_use_redis(config, lambda client: client.request(HALT, HaltRequest(reason), Switch), halt_in_redis)
    )
    _show_switch(switch, as_json)
    if any(order.is_open for order in switch.live_orders):
        raise typer.Exit(1)


async def _require_our_redis(store: Store, loaded: Loaded) -> None:
    """Whatever Redis is on the default port may be another program's, where no trader would ever find the halt."""
    if not _names_redis(loaded) and (saved_folder(loaded.settings.data_dir) or not (await store.head()).revision):
        raise CommandError("not halted: no trader answers and `polybus up` is not running, so nothing was stored.")


def _names_redis(loaded: Loaded) -> bool:
    return loaded.is_set("redis_url") or loaded.origins.get("redis_url") == CHOSEN_BY_UP


def resume(config: ConfigFile = None, as_json: AsJson = False) -> None:
    _show_switch(with_client(config, lambda client: client.request(RESUME, None, Switch)), as_json)


def ledger(
    orders: Annotated[int, typer.Option(min=0, help="How many entries of the history to show.")] = 20,
    live: Annotated[bool, typer.Option("--live", help="Show the live accounts' totals and positions.")] = False,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    mode: Mode = "live" if live else "paper"
    reading = _ask_or_use_redis(
        config,
        lambda client: _all_pages(client, orders, mode),
        lambda store, loaded: _read(store, loaded.settings, orders, mode),
        only_reads=True,
    )
    found = asyncio.run(reading)
    if as_json:
        print_json(found)
    else:
        _show_ledger(found)


def wallet(config: ConfigFile = None, as_json: AsJson = False) -> None:
    found = with_client(config, lambda client: client.request(GET_WALLET, None, Wallet))
    if as_json:
        print_json(found)
        return
    where = "the SIMULATED venue" if found.simulated else "the venue, with real money"
    typer.echo(f"LIVE on {where}: wallet {plain(found.address)} at {plain(found.venue)}")
    typer.echo("Its cash has not been read yet." if found.cash is None else f"Cash: ${found.cash:f}")
    if found.refusal:
        typer.echo(f"No order can be sent: {plain(found.refusal)}")
    if found.unknown:
        rows = [(each.account, each.client_id, each.slug, each.venue_id, each.reason) for each in found.unknown]
        Console().print("", table(["account", "order", "market", "hash", "cause"], rows, "Unknown orders"))
    if found.redeemable:
        won = [(each.slug, each.outcome, f"{each.size:f}", f"{each.value:f}") for each in found.redeemable]
        Console().print("", table(["market", "outcome", ">shares", ">$"], won, "Ready to redeem at the venue"))
    else:
        typer.echo("Positions have not been read yet." if found.redeemable is None else "Nothing is ready to redeem.")


def settle(
    account: Annotated[str, typer.Argument(help="The order's account.")],
    client_id: Annotated[str, typer.Argument(help="The order's id in that account.")],
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    request = SettleOrder(account=account, client_id=client_id)
    order = with_client(config, lambda client: client.request(SETTLE, request, Order))
    if as_json:
        print_json(order)
    else:
        typer.echo(f"{order.id} is {order.state}, with {order.filled:f} shares filled. A later fill halts trading.")


async def _ask_or_use_redis(
    config: Path | None,
    ask: Callable[[Client], Awaitable[T]],
    use: Callable[[Store, Loaded], Awaitable[T]],
    *,
    only_reads: bool = False,
) -> T:
    """The kill switch and the ledger are wanted most when the trader or NATS is down."""
    loaded = load_running(config)
    settings = loaded.settings
    try:
        async with open_client(settings, ASK_SECS) as client:
            return await ask(client)
    except PermissionError as error:
        raise CommandError(str(error)) from None
    except Unavailable as error:
        why = str(error)
    saved = saved_folder(settings.data_dir) if only_reads and not _names_redis(loaded) else None
    try:
        async with saved_redis(settings, saved) if saved else connect_redis(settings) as redis:
            result = await use(Store(redis, settings.trader.history), loaded)
    except (RedisError, OSError) as error:
        raise CommandError(f"{why}, and Redis failed too: {error} Is the cluster running?") from None
    instead = f"this is what `polybus up` saved in {plain(saved)}" if saved else "Redis was used directly"
    typer.echo(f"No trader answered ({why}), so {instead}.", err=True)
    return result


async def _read(store: Store, settings: Settings, orders: int, mode: Mode = "paper") -> LedgerReport:
    stored = (await store.load()).ledger
    stored.state.halt_reason = await store.requested_halt() or stored.state.halt_reason
    if mode == "live" and not settings.live.enabled:
        raise CommandError("live trading is not turned on")
    limits = settings.live.limits if mode == "live" else settings.trader
    risk, request = RiskLimits(stored, mode, limits), LedgerRequest(min(orders, len(stored.state.history)))
    return ledger_report(stored, risk, request, time.time_ns() // 1000, sys.maxsize)


async def _all_pages(client: Client, orders: int, mode: Mode = "paper") -> LedgerReport:
    whole = await client.request(GET_LEDGER, LedgerRequest(min(orders, MAX_PAGE), mode=mode), LedgerReport)
    while (wanted := 0 if whole.next_before is None else orders - len(whole.orders)) or whole.next_positions_from:
        request = LedgerRequest(min(wanted, MAX_PAGE), whole.next_before or 0, len(whole.positions), mode)
        page = await client.request(GET_LEDGER, request, LedgerReport)
        whole.orders += page.orders
        whole.positions += page.positions
        whole.next_before, whole.next_positions_from = page.next_before, page.next_positions_from
    return whole


def _show_switch(switch: Switch, as_json: bool) -> None:
    if as_json:
        print_json(switch)
        return
    typer.echo(f"Trading is halted: {plain(switch.reason)}" if switch.halted else "Trading is not halted.")
    if switch.cancelling:
        typer.echo(f"{switch.cancelling} open orders are being cancelled.")
    for order in switch.live_orders:
        fate = f"NOT confirmed by the venue, and still {order.state}" if order.is_open else order.state
        typer.echo(f"  LIVE {order.id}: {fate}, {order.filled:f} of {order.size:f} shares filled")
    if not switch.stored:
        typer.echo("Redis has not stored that yet, so a trader that starts now would not know of it.")
    if switch.breaker_tripped:
        typer.echo(BREAKER)


def _show_ledger(found: LedgerReport) -> None:
    _show_switch(Switch(found.halted, found.halt_reason, found.breaker_tripped), as_json=False)
    typer.echo(", ".join(f"{count} {plain(name)}" for name, count in found.counts.items()))
    title = "LIVE results" if found.mode == "live" else "Paper results"
    title += f" on {' and '.join(found.sources)} prices" if found.sources else ""
    tables = [table([title, ">$"], [(label, getattr(found, name)) for name, label in TOTALS.items()])]
    if found.positions:
        rows = [
            (held.account, held.slug, held.outcome, held.size, held.cost, "ended, not final" if held.ended else "")
            for held in found.positions
        ]
        tables.append(table(["account", "market", "outcome", ">shares", ">cost", "note"], rows, "Positions"))
    if found.orders:
        tables.append(
            table(["UTC", "mode", "group", "what", ">profit", "note"], map(_order_row, found.orders), "History")
        )
    for each in tables:
        Console().print("", each)
    if found.has_live and found.mode == "paper":
        typer.echo("There are LIVE accounts too, which these totals leave out: add --live.")
    if any(held.ended for held in found.positions):
        typer.echo(ENDED)


def _order_row(message: OrderMessage) -> tuple[str | None, ...]:
    head = f"{datetime.fromtimestamp(message.sent_us // 10**6, UTC):%m-%d %H:%M:%S}", message.mode, message.group
    if isinstance(message, Rejected):
        return *head, "rejected", None, f"{message.reason}: {message.detail}"
    if isinstance(message, Approved | Sent):
        what = "sent" if isinstance(message, Sent) else "approved"
        return *head, what, message.profit, f"{message.strategy}, {len(message.legs)} legs of {message.size}"
    if isinstance(message, Executed):
        killed = ", ".join(f"{fill.slug}: {fill.reason}" for fill in message.fills if fill.reason)
        return *head, message.result, message.profit, killed + (f"; repair: {message.repair}" if message.repair else "")
    return *head, "corrected" if message.correction else "settled", message.profit, message.slug
