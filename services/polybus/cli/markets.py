"""`markets`, `follow` and `unfollow`."""

from __future__ import annotations

from datetime import UTC, datetime
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from polybus.cli.connection import with_client
from polybus.cli.options import AsJson, CommandError, ConfigFile
from polybus.cli.terminal import plain, print_json

if TYPE_CHECKING:
    from polybus.client import Client
    from polybus.wire.catalogue import MarketPage, MarketRow, SearchRequest

OWNER = "cli"
ANSWER_SECS = 10
"""Enough for a failover, and then a look-up in the venue's catalogue."""
COLUMNS = (">rank", "state", "market", ">score", ">liq", ">spr", ">opp", ">out", ">act", "why")
LEGEND = "Factors: liquidity, spread, opportunity, outcome count, activity."

Name = Annotated[str, typer.Argument(help="A slug, condition id, token, polymarket.com URL, event or series.")]
AsEvent = Annotated[bool, typer.Option("--event", help="Take NAME as an event, even if a market has that slug.")]
AsSeries = Annotated[bool, typer.Option("--series", help="Take NAME as a series.")]
Owner = Annotated[str, typer.Option(help="Each owner's follow is kept apart from the others'.")]


class State(StrEnum):
    SUBSCRIBED = "subscribed"
    PENDING = "pending"
    LISTED = "listed"
    CLOSED = "closed"
    RESOLVED = "resolved"


def register(app: typer.Typer) -> None:
    for command in (markets, follow, unfollow):
        app.command()(command)


def markets(
    query: Annotated[list[str] | None, typer.Argument(help="Words to look for, or an id or URL.")] = None,
    state: Annotated[State | None, typer.Option(help="Only markets in this state.")] = None,
    followed: Annotated[bool, typer.Option("--followed", help="Only followed markets.")] = False,
    limit: Annotated[int, typer.Option(min=1, help="The most to show.")] = 30,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Search the catalogue, and show why each market is or is not subscribed."""
    from polybus.wire.catalogue import SearchRequest

    request = SearchRequest(query=" ".join(query or ()), state=state.value if state else None, followed=followed)
    _check_text(request.query)
    page = with_client(config, lambda client: _first(client, request, limit), ANSWER_SECS)
    if as_json:
        print_json(page)
    else:
        _show(page)


def follow(
    name: Name,
    event: AsEvent = False,
    series: AsSeries = False,
    owner: Owner = OWNER,
    ttl: Annotated[float | None, typer.Option(metavar="SECS", help="End the follow after this long.")] = None,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Keep a market, event or series subscribed, whatever the filters and the load."""
    from polybus.wire import subjects
    from polybus.wire.catalogue import MAX_TTL_SECS, Following, FollowRequest

    if ttl is not None and not 0 < ttl <= MAX_TTL_SECS:
        raise CommandError(f"--ttl must be above 0 and at most {MAX_TTL_SECS}")
    request = FollowRequest(**_named(name, event, series, owner), ttl_secs=ttl)
    reply = with_client(config, lambda client: client.request(subjects.FOLLOW, request, Following), ANSWER_SECS)
    if as_json:
        print_json(reply)
        return
    until = reply.expires_ms and f" until {datetime.fromtimestamp(reply.expires_ms // 1000, UTC):%Y-%m-%d %H:%M:%S} UTC"
    shown = reply.markets[0].slug if reply.kind == "market" and reply.markets else reply.name
    typer.echo(plain(f"Following the {reply.kind} {shown}{until or ''}."))
    for record in reply.markets:
        typer.echo(plain(f"  {record.market}  {record.question}{' (SIMULATED)' * (record.source == 'sim')}"))
    typer.echo(plain(f"Its prices are on {subjects.top(reply.group, reply.name if reply.kind == 'market' else '*')}"))


def unfollow(
    name: Name,
    event: AsEvent = False,
    series: AsSeries = False,
    owner: Owner = OWNER,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """End a follow. The market stays subscribed if it ranks high enough, or someone else follows it."""
    from polybus.wire import subjects
    from polybus.wire.catalogue import Unfollowed, UnfollowRequest

    request = UnfollowRequest(**_named(name, event, series, owner))
    reply = with_client(config, lambda client: client.request(subjects.UNFOLLOW, request, Unfollowed), ANSWER_SECS)
    if as_json:
        print_json(reply)
        return
    what = f"the {reply.kind} {name}"
    typer.echo(plain(f"No longer following {what}." if reply.removed else f"{owner!r} was not following {what}."))
    if reply.other_owners:
        typer.echo(plain(f"It is still followed by {', '.join(reply.other_owners)}."))


def _named(name: str, event: bool, series: bool, owner: str) -> dict[str, str]:
    if event and series:
        raise CommandError("give --event or --series, not both")
    if not name.strip() or not owner:
        raise CommandError("neither NAME nor --owner may be empty")
    _check_text(name + owner)
    return {"event" if event else "series" if series else "market": name, "owner": owner}


def _check_text(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise CommandError("an argument is not valid UTF-8") from None


async def _first(client: Client, request: SearchRequest, limit: int) -> MarketPage:
    from polybus.wire.catalogue import MAX_PAGE, MarketPage
    from polybus.wire.subjects import GET_MARKETS

    rows: list[MarketRow] = []
    while True:
        request.limit = min(limit - len(rows), MAX_PAGE)
        page = await client.request(GET_MARKETS, request, MarketPage)
        rows += page.markets
        if page.next_offset is None or len(rows) >= limit:
            return MarketPage(rows, page.total, page.next_offset, page.scanning)
        request.offset = page.next_offset


def _show(page: MarketPage) -> None:
    from polybus.cli.tables import console, source_label, table

    if page.markets:
        console().print(table(COLUMNS, map(_cells, page.markets), source_label(page.markets[0].record.source)))
        more = "" if page.next_offset is None else "; --limit shows more"
        typer.echo(f"{len(page.markets)} of {page.total} markets{more}. {LEGEND}")
    else:
        typer.echo("No market matches.")
    if page.scanning:
        typer.echo("The first scan of the catalogue is not complete, so some markets are missing.")


def _cells(row: MarketRow) -> tuple[object, ...]:
    from msgspec.structs import astuple

    record = row.record
    why = f"{record.reason} (by {', '.join(row.followed_by)})" if row.followed_by else record.reason
    return (
        row.rank,
        record.state,
        record.slug,
        f"{row.score:.3f}",
        *(f"{each:.2f}" for each in astuple(row.factors)),
        why,
    )
