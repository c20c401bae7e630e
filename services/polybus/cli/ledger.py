"""`polybus ledger` and `polybus delete-account`."""

import asyncio
import sys
from datetime import UTC, datetime
from typing import Annotated

import typer
from msgspec.structs import replace
from rich.console import Console

from polybus.cli.connection import with_client
from polybus.cli.halt import show_switch
from polybus.cli.stored import ask_or_use_redis, read_ledgers, trading_settings
from polybus.cli.tables import table
from polybus.cli.terminal import AsJson, ConfigFile, OneAccount, plain, print_json
from polybus.client import Client
from polybus.runtime.config import Loaded
from polybus.trader.store import Store
from polybus.trading.report import ledger_report
from polybus.wire.accounts import (
    DELETE_ACCOUNT,
    GET_ACCOUNTS,
    AccountReport,
    Accounts,
    AccountsRequest,
    DeleteAccount,
    Limits,
)
from polybus.wire.orders import (
    GET_LEDGER,
    MAX_PAGE,
    Approved,
    Executed,
    LedgerReport,
    LedgerRequest,
    OrderMessage,
    Rejected,
    Sent,
    Switch,
)

ENDED = "A market that has ended is paid out once its result is final."
TOTALS = {
    "realised": "Realised profit",
    "open_cost": "Cost of open positions",
    "open_payout": "The least they pay",
    "worst_case": "Profit in the worst case",
    "exposure": "Unhedged exposure",
    "at_risk": "At risk in open orders",
    "daily_loss": "Loss today",
    "fees": "Fees paid",
}
LIMITS = {
    "max_daily_loss": "Limit on the daily loss",
    "max_total_cost": "Limit on all positions and orders",
    "max_event_cost": "Limit in one event",
    "max_trade_cost": "Limit on one order",
}


def ledger(
    orders: Annotated[int, typer.Option(min=0, help="How many of the strategies' latest decisions to show.")] = 20,
    live: Annotated[bool, typer.Option("--live", help="Show the live accounts' totals and positions.")] = False,
    account: OneAccount = None,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    request = LedgerRequest(orders, mode="live" if live else "paper", account=account)

    async def read(store: Store, loaded: Loaded) -> LedgerReport:
        stored = ledger_report(await read_ledgers(store), trading_settings(loaded.settings), request, sys.maxsize)
        return replace(stored, limits=Limits())  # only a trader knows which are in force

    found = asyncio.run(ask_or_use_redis(config, lambda client: _all_pages(client, request), read, only_reads=True))
    if as_json:
        print_json(found)
    else:
        _show_ledger(found)


def delete_account(
    name: Annotated[str, typer.Argument(help="A paper account without open orders.")],
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    async def ask(client: Client) -> AccountReport:
        await client.request(GET_ACCOUNTS, AccountsRequest(account=name, fills=0), Accounts)  # waits out a failover
        return await client.request(DELETE_ACCOUNT, DeleteAccount(account=name), AccountReport, once=True)

    last = with_client(config, ask)
    if as_json:
        print_json(last)
    else:
        had = f"${last.cash:f} and {len(last.positions)} positions"
        typer.echo(f"Deleted the paper account {name}, which had {had}. Its fills stay in the history.")


async def _all_pages(client: Client, request: LedgerRequest) -> LedgerReport:
    whole = await client.request(GET_LEDGER, replace(request, orders=min(request.orders, MAX_PAGE)), LedgerReport)
    while True:
        wanted = 0 if whole.next_before is None else min(request.orders - len(whole.orders), MAX_PAGE)
        if not (wanted or whole.next_positions_from):
            return whole
        later = replace(request, orders=wanted, before=whole.next_before or 0, positions_from=len(whole.positions))
        page = await client.request(GET_LEDGER, later, LedgerReport)
        whole.orders += page.orders
        whole.positions += page.positions
        whole.next_before, whole.next_positions_from = page.next_before, page.next_positions_from


def _show_ledger(found: LedgerReport) -> None:
    stops = Switch(found.halted, found.halt_reason, found.breaker_tripped, account=found.account, blocks=found.blocks)
    show_switch(stops, as_json=False)
    if found.account is None or any(found.counts.values()):
        typer.echo(", ".join(f"{count} {plain(name)}" for name, count in found.counts.items()))
    title = "LIVE results" if found.mode == "live" else "Paper results"
    title += f" of {found.account}" if found.account else ""
    title += f" on {' and '.join(found.sources)} prices" if found.sources else ""
    amounts = [(label, getattr(found, name)) for name, label in TOTALS.items()]
    amounts += [(label, f"{limit:f}") for name, label in LIMITS.items() if (limit := getattr(found.limits, name))]
    if found.due != "0":
        amounts.append(("Winnings not redeemed yet", found.due))
    earned = {"maker rebates": found.estimates.rebates, "liquidity rewards": found.estimates.rewards}
    amounts += [(f"Estimated {name}, not in the profit", f"{amount:f}") for name, amount in earned.items() if amount]
    tables = [table([title, ">$"], amounts)]
    if limited := [use for use in found.limit_use if use.limit is not None]:
        owners = {"account": found.account, "mode": f"all {found.mode} accounts"}
        uses = [(use.name, owners[use.scope], f"{use.used:f}", f"{use.limit:f}") for use in limited]
        tables.append(table(["limit", "of", ">used", ">allowed"], uses, "Limits used"))
    if found.refusals:
        counts = [(each.account, each.kind, each.code, str(each.count), _time(each.last_us)) for each in found.refusals]
        tables.append(table(["account", "what", "cause", ">times", "last, UTC"], counts, "Refusals and rejections"))
        latest = [
            (_time(each.at_us), each.account, each.request, f"{each.code}: {each.detail}" if each.detail else each.code)
            for each in found.latest_refusals
        ]
        tables.append(table(["UTC", "account", "request", "why"], latest, "The latest of them"))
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
    if found.has_live and found.mode == "paper" and found.account is None:
        typer.echo("There are LIVE accounts too, which these totals leave out: add --live.")
    if any(held.ended for held in found.positions):
        typer.echo(ENDED)


def _time(at_us: int) -> str:
    return f"{datetime.fromtimestamp(at_us // 10**6, UTC):%m-%d %H:%M:%S}"


def _order_row(message: OrderMessage) -> tuple[str | None, ...]:
    head = _time(message.sent_us), message.mode, message.group
    if isinstance(message, Rejected):
        return *head, "rejected", None, f"{message.reason}: {message.detail}"
    if isinstance(message, Approved | Sent):
        what = "sent" if isinstance(message, Sent) else "approved"
        return *head, what, message.profit, f"{message.strategy}, {len(message.legs)} legs of {message.size}"
    if isinstance(message, Executed):
        killed = ", ".join(f"{fill.slug}: {fill.reason}" for fill in message.fills if fill.reason)
        return *head, message.result, message.profit, killed + (f"; repair: {message.repair}" if message.repair else "")
    return *head, "corrected" if message.correction else "paid out", message.profit, message.slug
