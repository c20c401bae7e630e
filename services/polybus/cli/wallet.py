"""`polybus wallet`, `redeem`, `settle` and `reconcile`: the commands that only live trading has."""

from typing import Annotated

import typer
from rich.console import Console

from polybus.cli.connection import with_client
from polybus.cli.halt import show_blocks
from polybus.cli.tables import table
from polybus.cli.terminal import AsJson, ConfigFile, plain, print_json
from polybus.client import Client
from polybus.wire.accounts import Conversion, Order
from polybus.wire.live import (
    GET_WALLET,
    RECONCILE,
    REDEEM,
    SETTLE,
    ReconcileRequest,
    Reconciliation,
    Redemptions,
    SettleOrder,
    Wallet,
)

RECONCILE_SECS = 30
REDEEM_SECS = 70


def wallet(config: ConfigFile = None, as_json: AsJson = False) -> None:
    found = with_client(config, lambda client: client.request(GET_WALLET, None, Wallet))
    if as_json:
        print_json(found)
        return
    where = "the SIMULATED venue" if found.simulated else "the venue, with real money"
    typer.echo(f"LIVE on {where}: wallet {plain(found.address)} at {plain(found.venue)}")
    typer.echo("Its cash has not been read yet." if found.cash is None else f"Cash: ${found.cash:f}")
    if found.cash is not None and found.free is not None:
        typer.echo(f"Free for new orders: ${found.free:f}")
    if found.due:
        typer.echo(f"Due from winnings that are not redeemed yet: ${found.due:f}")
    if found.conversion_refusal:
        typer.echo(f"Nothing can be merged, split or redeemed: {plain(found.conversion_refusal)}")
    if found.conversions:
        _print_conversions(found.conversions, "Under way")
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


def redeem(config: ConfigFile = None, as_json: AsJson = False) -> None:
    async def ask(client: Client) -> Redemptions:
        await client.request(GET_WALLET, None, Wallet)  # this one waits out a start or a failover
        return await client.request(REDEEM, None, Redemptions, timeout=REDEEM_SECS, once=True)

    found = with_client(config, ask)
    if as_json:
        print_json(found)
    elif found.conversions:
        _print_conversions(found.conversions, "Redemptions")
    elif not found.due:
        typer.echo("No account has winnings to redeem.")
    if found.due:
        typer.echo(
            f"${found.due:f} is still due. The trader goes on trying; `polybus wallet` shows how it stands.", err=True
        )
        raise typer.Exit(1)


def _print_conversions(conversions: list[Conversion], title: str) -> None:
    rows = [
        (each.account, each.kind, each.slug, f"{each.cash:f}", each.state, each.detail or "") for each in conversions
    ]
    Console().print("", table(["account", "kind", "market", ">$", "state", "cause"], rows, title))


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
        typer.echo(f"{order.id} is {order.state}, with {order.filled:f} shares filled. A later fill is still booked.")


def reconcile(
    accept: Annotated[bool, typer.Option("--accept", help="Book the wallet's figures, and end their halt.")] = False,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    async def ask(client: Client) -> Reconciliation:
        await client.request(GET_WALLET, None, Wallet)  # this one waits out a start or a failover
        request = ReconcileRequest(accept=accept)
        return await client.request(RECONCILE, request, Reconciliation, timeout=RECONCILE_SECS, once=True)

    found = with_client(config, ask)
    if as_json:
        print_json(found)
        return
    if found.differences:
        rows = [
            (
                each.slug or "cash",
                each.outcome or "$",
                f"{each.ledger:f}",
                f"{each.wallet:f}",
                f"{each.wallet - each.ledger:+f}",
            )
            for each in found.differences
        ]
        Console().print(table(["market", "outcome", ">ledger", ">wallet", ">difference"], rows))
        done = "The wallet's figures are booked: see `polybus fills --adjustments`."
        typer.echo(done if found.accepted else "`polybus reconcile --accept` books the wallet's figures.")
    else:
        typer.echo("The ledger and the wallet agree.")
    show_blocks(found.blocks)
