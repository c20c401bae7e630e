"""`polybus halt` and `polybus resume`."""

import asyncio
from collections.abc import Sequence
from typing import Annotated

import typer
from msgspec.structs import replace
from redis import RedisError

from polybus.cli.connection import load_running, with_client
from polybus.cli.stored import (
    StoreUnreachable,
    ask_or_use_redis,
    names_redis,
    open_store,
    read_ledgers,
    saved_by_up,
    trading_settings,
)
from polybus.cli.terminal import AsJson, CommandError, ConfigFile, OneAccount, plain, print_json
from polybus.runtime.config import Loaded
from polybus.trader.store import Store
from polybus.trading.core.blocks import HALTED
from polybus.trading.report import switch
from polybus.wire.accounts import Block, Order
from polybus.wire.orders import MAX_REASON, HaltRequest, ResumeRequest, Switch
from polybus.wire.subjects import HALT, RESUME

TRADER_SECS = 3.0
"""A trader that still reaches Redis finds a halt there within a second, and then cancels."""
HOW_TO_CANCEL = (
    "To be sure of them, cancel them under Portfolio at polymarket.com. A trader that starts, or regains NATS, cancels"
    " them too. So does the venue, about 10 s after the last trader has stopped."
)


def halt(
    reason: Annotated[str, typer.Argument(help="Shown with each refusal.")] = "halted by request",
    account: OneAccount = None,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    if len(reason) > MAX_REASON:
        raise CommandError(f"the reason is longer than {MAX_REASON} characters")
    request = HaltRequest(plain(reason)[:MAX_REASON], account)
    try:
        found = asyncio.run(
            ask_or_use_redis(
                config,
                lambda client: client.request(HALT, request, Switch),
                lambda store, loaded: _halt_in_redis(store, loaded, request),
            )
        )
    except StoreUnreachable as error:
        raise CommandError(asyncio.run(_not_halted(load_running(config), str(error)))) from None
    show_switch(found, as_json)
    for order in () if as_json else found.may_arrive:
        typer.echo(f"  {_describe(order, 'NOT confirmed by the venue, which has not seen it and could still get it')}")
    if found.may_arrive or any(order.is_open for order in found.live_orders):
        typer.echo(f"Live orders may still rest at the venue, and can fill. {HOW_TO_CANCEL}", err=as_json)
        raise typer.Exit(1)


def resume(account: OneAccount = None, config: ConfigFile = None, as_json: AsJson = False) -> None:
    show_switch(with_client(config, lambda client: client.request(RESUME, ResumeRequest(account), Switch)), as_json)


def show_switch(found: Switch, as_json: bool) -> None:
    if as_json:
        print_json(found)
        return
    halts = [block for block in found.blocks if block.code == HALTED]
    subject = "Trading" if found.account is None else f"The account {found.account}"
    if found.account is None and found.halted and not any(each.mode == "paper" and not each.account for each in halts):
        subject = "Live trading"
    typer.echo(f"{subject} is halted: {plain(found.reason)}" if found.halted else f"{subject} is not halted.")
    if found.cancelling:
        typer.echo(f"{found.cancelling} open orders are being cancelled.")
    for order in found.live_orders:
        typer.echo(f"  {_describe(order)}")
    if not found.stored:
        typer.echo("Redis has not stored that yet, so a trader that starts now would not know of it.")
    show_blocks([block for block in found.blocks if found.reason not in (block.cause, str(block))])


def show_blocks(blocks: Sequence[Block]) -> None:
    for block in blocks:
        where = f"of {block.account}" if block.account else "in one market" if block.market else "of all accounts"
        typer.echo(plain(f"{block.mode.capitalize()} orders {where} are refused: {block}"))


def _describe(order: Order, fate: str | None = None) -> str:
    if fate is None:
        fate = f"NOT confirmed by the venue, and still {order.state}" if order.is_open else order.state
    terms = f"{order.side} {order.outcome} at {order.price:f} in {order.slug}, hash {order.venue_id or 'none yet'}"
    return plain(f"LIVE {order.id}: {fate}, {order.filled:f} of {order.size:f} shares filled ({terms})")


async def _halt_in_redis(store: Store, loaded: Loaded, request: HaltRequest) -> Switch:
    await _require_our_redis(store, loaded)
    settings, account = trading_settings(loaded.settings), request.account
    if account is not None:
        switch(await read_ledgers(store), settings, account)  # an account that does not exist is an error
    await store.request_halt(request.reason, account)
    ledgers = await read_ledgers(store)
    live = [kept.order for kept in ledgers.of["live"].state.open.values() if account in (None, kept.order.account)]
    deadline = asyncio.get_running_loop().time() + TRADER_SECS
    while any(order.is_open for order in live) and asyncio.get_running_loop().time() < deadline:
        await asyncio.sleep(0.2)
        ledgers = await read_ledgers(store)
        live = [kept.order if (kept := ledgers.of["live"].find(order.id)) else order for order in live]
    return replace(switch(ledgers, settings, account), cancelling=0, live_orders=live)


async def _require_our_redis(store: Store, loaded: Loaded) -> None:
    """Whatever Redis is on the default port may be another program's, where no trader would ever find the halt."""
    if not names_redis(loaded) and (saved_by_up(loaded) or not (await store.head()).revision):
        raise StoreUnreachable("no trader answers and `polybus up` is not running, so nothing was stored.")


async def _not_halted(loaded: Loaded, why: str) -> str:
    """With the live orders that a stopped `up` has left in its files."""
    lines = [f"not halted: {why}"]
    if saved := saved_by_up(loaded):
        try:
            async with open_store(loaded.settings, saved) as store:
                orders = [kept.order for kept in (await read_ledgers(store)).of["live"].state.open.values()]
        except (RedisError, OSError, CommandError) as error:
            lines.append(f"The files in {saved} cannot be read either: {error}")
        else:
            remedy = [f"These live orders may still rest at the venue. {HOW_TO_CANCEL}"] if orders else []
            return "\n".join([*lines, *map(_describe, orders), *remedy])
    if loaded.settings.live.enabled:
        lines.append(f"Live orders may rest at the venue, and cannot be listed. {HOW_TO_CANCEL}")
    return "\n".join(lines)
