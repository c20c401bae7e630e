"""`watch`: a market's ladder and trades, drawn on a terminal or printed as JSON lines."""

import asyncio
import sys
import time
from collections import deque
from collections.abc import AsyncIterator, Iterable
from itertools import zip_longest
from typing import Annotated

import msgspec
import typer
from rich.columns import Columns
from rich.console import Group, RenderableType
from rich.live import Live
from rich.text import Text

from polybus.cli.connection import with_client
from polybus.cli.tables import (
    cell,
    check_counts,
    checks_in_force,
    console,
    level_cell,
    source_label,
    status_cell,
    table,
)
from polybus.cli.terminal import ConfigFile, plain, print_json
from polybus.client import Client, Feed, Gap, MarketBook, OutcomeBook, Trade
from polybus.wire import subjects
from polybus.wire.books import CLOSED
from polybus.wire.health import Checks, Health

FRAME_SECS = 0.1
TRADES_SHOWN = 6
HEALTH_SECS = 5.0
"""After this long without a health message, the checks in force are unknown."""


async def print_lines(feed: Feed, depth: int, count: int | None) -> None:
    """Each `book` line stands alone, so a slow reader loses nothing by skipping some."""
    printed = 0

    async def copy(stream: AsyncIterator[MarketBook | Trade | Gap]) -> None:
        nonlocal printed
        async for item in stream:
            if printed != count and feed.is_current(item):
                print_json(_as_line(item, depth))
                printed += 1
            if printed == count:
                await feed.close()

    await asyncio.gather(copy(feed.books()), copy(feed.trades()))


def _as_line(item: MarketBook | Trade | Gap, depth: int) -> dict[str, object]:
    if not isinstance(item, MarketBook):
        return {"type": "trade" if isinstance(item, Trade) else "gap", **msgspec.to_builtins(item)}
    fields = ("source", "market", "slug", "status", "epoch", "seq", "event_ms", "verified_ms", "seconds_left")
    books = [{"token": each.token, "outcome": each.name, **each.depth(depth)._asdict()} for each in item.outcomes]
    return {"type": "book", **{name: getattr(item, name) for name in fields}, "books": books}


async def show_ladder(client: Client, feed: Feed, depth: int) -> None:
    trades: deque[Trade | Gap] = deque(maxlen=TRADES_SHOWN)
    checks, heard_at = Checks(), 0.0

    async def hear_health() -> None:
        nonlocal checks, heard_at
        async for health in client.listen(subjects.HEALTH, Health):
            if isinstance(health, Health):
                checks, heard_at = health.checks, time.monotonic()

    async def collect() -> None:
        async for trade in feed.trades():
            if feed.is_current(trade):
                trades.appendleft(trade)

    feed.spawn(hear_health())
    collecting = asyncio.create_task(collect())
    with Live(console=console(), auto_refresh=False) as live:
        while not collecting.done():
            books = draw(feed, trades, depth)
            footer = draw_checks(checks if time.monotonic() - heard_at < HEALTH_SECS else Checks())
            live.update(Group(books, "", footer), refresh=True)
            await asyncio.sleep(FRAME_SECS)
    collecting.result()


def draw(feed: Feed, recent: Iterable[Trade | Gap], depth: int) -> RenderableType:
    """A ladder for a market or a series' open window; a line for each market of an event."""
    books, trades = list(filter(feed.is_current, feed.held().values())), filter(feed.is_current, recent)
    books = [book for book in books if book.status != CLOSED] or books[-1:]
    if not books:
        return Text("Waiting for the first book...")
    label = [Text(text, "bold yellow")] if (text := source_label(books[0].source)) else []
    if len(books) == 1:
        ladders = Columns([_ladder(outcome, depth) for outcome in books[0].outcomes], padding=(0, 4))
        return Group(*label, *_heading(books[0]), "", ladders, "", _trades(trades))
    rows = (
        [book.slug, book[0].name, level_cell(book[0].best_bid), level_cell(book[0].best_ask), status_cell(book.status)]
        for book in books
    )
    return Group(*label, table(["market", "outcome", ">bid", ">ask", "status"], rows), "", _trades(trades))


def draw_checks(checks: Checks) -> Text:
    counts = f"\n{check_counts(checks)}" if checks != Checks() else ""
    return Text(checks_in_force(checks) + counts, "dim" if checks.verifying else "yellow")


def _heading(book: MarketBook) -> list[Text]:
    if book.verified_ms is None:
        verified = "not verified"
    else:
        verified = "verified" if book.verified_ms >= book.event_ms else f"verified up to {_time(book.verified_ms)}"
    left = f"  {book.seconds_left:.0f} s left" if book.record and book.record.series and book.seconds_left else ""
    return [
        Text.assemble((plain(book.record.question if book.record else book.market), "bold"), left),
        Text.assemble(status_cell(book.status), f"  {plain(book.slug)}  changed {book.age:.0f} s ago, {verified}"),
    ]


def _ladder(outcome: OutcomeBook, depth: int) -> RenderableType:
    colours = ("green", "red") if outcome.status == "live" else ("dim strike", "dim strike")
    rows = (
        [
            *((bid.size, Text(str(bid.price), colours[0])) if bid else ("", "")),
            *((Text(str(ask.price), colours[1]), ask.size) if ask else ("", "")),
        ]
        for bid, ask, _ in zip_longest(*outcome.depth(depth), range(depth))
    )
    middle = "" if outcome.midpoint is None else f"  mid {outcome.midpoint}"
    return table([">size", ">bid", "ask", ">size"], rows, outcome.name + middle)


def _trades(trades: Iterable[Trade | Gap]) -> RenderableType:
    rows = [
        [_time(each.event_ms), each.side, each.outcome, each.price, each.size]
        if isinstance(each, Trade)
        else [Text("gap", "bold red"), each.reason, "", "", ""]
        for each in trades
    ]
    return table(["trade", "side", "outcome", ">price", ">size"], rows) if rows else cell("No trades yet.")


def _time(ms: int) -> str:
    return time.strftime("%X", time.localtime(ms // 1000))


def watch(
    market: Annotated[str, typer.Argument(help="A slug, URL, condition id, token, event or series.")],
    config: ConfigFile = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON lines, as happens in a pipe.")] = False,
    depth: Annotated[int, typer.Option(min=1, max=10_000, help="Levels a side.")] = 8,
    count: Annotated[int | None, typer.Option(min=1, help="Stop after this many JSON lines.")] = None,
) -> None:
    async def work(client: Client) -> None:
        feed = await client.follow(market)
        if as_json or count or not sys.stdout.isatty():
            await print_lines(feed, depth, count)
        else:
            await show_ladder(client, feed, depth)

    with_client(config, work)
