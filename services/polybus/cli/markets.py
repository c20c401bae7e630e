"""`markets`, `follow` and `unfollow`."""

import asyncio
import codecs
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from textwrap import wrap
from typing import Annotated, Literal

import typer
from msgspec.structs import astuple

from polybus.cli.connection import with_client
from polybus.cli.tables import console, source_label, table
from polybus.cli.terminal import AsJson, CommandError, ConfigFile, plain, print_json
from polybus.client import Client, RequestError, Unavailable
from polybus.client.following import FollowBatch
from polybus.wire import subjects
from polybus.wire.books import LIVE, Quote, Top
from polybus.wire.catalogue import (
    MAX_FOLLOWS,
    MAX_PAGE,
    MAX_TTL_SECS,
    Following,
    FollowRequest,
    MarketPage,
    MarketRow,
    SearchRequest,
    Unfollowed,
    UnfollowRequest,
)
from polybus.wire.subjects import GET_MARKETS, GET_TOP

OWNER = "cli"
ANSWER_SECS = 10
"""Enough for a failover, and then a look-up in the venue's catalogue."""
COLUMNS = (">rank", "state", "market", ">score", ">liq", ">spr", ">opp", ">out", ">act", "why")
LEGEND = "Factors: liquidity, spread, opportunity, outcome count, activity."
WIDTH = 100
PRICE_COLUMNS = "{:<10}  {:>6}  {:>6}  {:>6}  {:<10}  "
PRICE_LEGEND = "Prices: first outcome, if live. Volume: dollars in 24 h."
MAX_LIST_BYTES = 4 * 2**20

Name = Annotated[str, typer.Argument(help="A slug, condition id, token, polymarket.com URL, event or series.")]
AsEvent = Annotated[bool, typer.Option("--event", help="Take NAME as an event, even if a market has that slug.")]
AsSeries = Annotated[bool, typer.Option("--series", help="Take NAME as a series.")]
StateFilter = Literal["listed", "pending", "subscribed", "closed", "resolved"]
Owner = Annotated[str, typer.Option(help="Each owner's follow is kept apart from the others'.")]


def markets(
    query: Annotated[list[str] | None, typer.Argument(help="Words to look for, or an id or URL.")] = None,
    state: Annotated[
        StateFilter | None,
        typer.Option(case_sensitive=False, help="Only listed, pending, subscribed, closed or resolved ones."),
    ] = None,
    followed: Annotated[bool, typer.Option("--followed", help="Only followed markets.")] = False,
    limit: Annotated[int, typer.Option(min=1, help="The most to show.")] = 30,
    factors: Annotated[bool, typer.Option("--factors", help="Show ranks, scores and their factors instead.")] = False,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    request = SearchRequest(query=" ".join(query or ()), state=state, followed=followed)
    _check_text(request.query)

    async def ask(client: Client) -> tuple[MarketPage, dict[str, Quote]]:
        page = await _first(client, request, limit)
        return page, {} if as_json or factors else await _live_quotes(client, page.markets)

    page, quotes = with_client(config, ask, ANSWER_SECS)
    if as_json:
        print_json(page)
    else:
        _show(page, quotes, factors=factors, reasons=bool(query or state or followed))


def follow(
    names: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[NAME]...", help="Slugs, condition ids, tokens, polymarket.com URLs, events or series."
        ),
    ] = None,
    files: Annotated[
        list[Path] | None, typer.Option("--file", metavar="FILE", help="One name a line; - is standard input.")
    ] = None,
    event: AsEvent = False,
    series: AsSeries = False,
    owner: Owner = OWNER,
    ttl: Annotated[float | None, typer.Option(metavar="SECS", help="End the follow after this long.")] = None,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    if ttl is not None and not 0 < ttl <= MAX_TTL_SECS:
        raise CommandError(f"--ttl must be above 0 and at most {MAX_TTL_SECS}")
    given = [*(name.strip() for name in names or ()), *(name for path in files or () for name in read_names(path))]
    requests = [FollowRequest(**_named(name, event, series, owner), ttl_secs=ttl) for name in dict.fromkeys(given)]
    if not 0 < len(requests) <= MAX_FOLLOWS:
        raise CommandError(f"give from 1 to {MAX_FOLLOWS} names, as arguments or in --file; there are {len(requests)}")
    batch, problems = FollowBatch(), []

    async def send(client: Client) -> None:
        await batch.send(requests, lambda request: client.request(subjects.FOLLOW, request, Following), skip=True)

    try:
        with_client(config, send, ANSWER_SECS)
    except (RequestError, CommandError) as error:
        problems.append(str(error))
    for _, reply in batch.followed:
        (print_json if as_json else _show_follow)(reply)
    if problems := [*map(str, batch.missing.values()), *problems]:
        count = [f"followed {len(batch.followed)} of {len(requests)} names"] if len(requests) > 1 else []
        raise CommandError("\n".join([*count, *map(plain, problems)]))


def read_names(path: Path) -> list[str]:
    """One a line, in UTF-8 or, after its byte-order mark, UTF-16. A line that begins with `#` is a comment."""
    try:
        with sys.stdin.buffer if str(path) == "-" else path.open("rb") as file:
            data = file.read(MAX_LIST_BYTES + 1)
        if len(data) > MAX_LIST_BYTES:
            raise CommandError(f"{path} is larger than the limit of {MAX_LIST_BYTES} bytes")
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8")
    except OSError as error:
        raise CommandError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise CommandError(f"cannot read {path} at byte {error.start}: save it as UTF-8") from None
    if "\0" in text:
        raise CommandError(f"{path} is not text, or is UTF-16 without a byte-order mark: save it as UTF-8")
    # Joined files have byte-order marks on later lines. A spreadsheet adds quotes, and separators for empty cells.
    lines = (line.strip().strip("\ufeff\u200b\x1a\"',; \t\xa0") for line in text.splitlines())
    return [line for line in lines if line and not line.startswith("#")]


def _show_follow(reply: Following) -> None:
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
    rows: list[MarketRow] = []
    while True:
        request.limit = min(limit - len(rows), MAX_PAGE)
        page = await client.request(GET_MARKETS, request, MarketPage)
        rows += page.markets
        if page.next_offset is None or len(rows) >= limit:
            return MarketPage(rows, page.total, page.next_offset, page.scanning)
        request.offset = page.next_offset


async def _live_quotes(client: Client, rows: list[MarketRow]) -> dict[str, Quote]:
    """The first outcome's, by market."""
    quotes = {}

    async def ask(market: str) -> None:
        with suppress(RequestError, Unavailable):
            top = await client.request(f"{GET_TOP}.{market}", None, Top, timeout=0)
            if top.status == LIVE and top.books:
                quotes[market] = top.books[0]

    subscribed = [row.record.market for row in rows if row.record.state == "subscribed"]
    for start in range(0, len(subscribed), 100):  # the workers answer only so many a second
        await asyncio.sleep(0.2 if start else 0)
        await asyncio.gather(*map(ask, subscribed[start : start + 100]))
    return quotes


def _show(page: MarketPage, quotes: Mapping[str, Quote], *, factors: bool, reasons: bool) -> None:
    if page.markets:
        label = source_label(page.markets[0].record.source)
        if factors:
            console().print(table(COLUMNS, map(_cells, page.markets), label))
        else:
            typer.echo("\n".join([*filter(None, [label]), *_price_lines(page.markets, quotes, reasons)]))
        more = "" if page.next_offset is None else "; --limit shows more"
        typer.echo(f"{len(page.markets)} of {page.total} markets{more}.\n{LEGEND if factors else PRICE_LEGEND}")
    else:
        typer.echo("No market matches.")
    if page.scanning:
        typer.echo("The first scan of the catalogue is not complete, so some markets are missing.")


def _price_lines(rows: list[MarketRow], quotes: Mapping[str, Quote], reasons: bool) -> Iterator[str]:
    """A slug too long for its column gets a line of its own, where it can be copied whole."""
    yield PRICE_COLUMNS.format("state", "bid", "ask", "volume", "ends (UTC)") + "market"
    for row in rows:
        record, quote = row.record, quotes.get(row.record.market)
        prices = (level[0] if level else "-" for level in ((quote.bid, quote.ask) if quote else (None, None)))
        line = plain(PRICE_COLUMNS.format(record.state, *prices, _dollars(row.volume_24h), _end(record.end_ms)))
        if len(line + (slug := plain(record.slug))) <= WIDTH:
            yield line + slug
        else:
            yield line.rstrip()
            yield from (slug[start : start + WIDTH].rjust(WIDTH) for start in range(0, len(slug), WIDTH))
        if reasons:
            yield from wrap(plain(_why(row) or ""), WIDTH, initial_indent=" " * 12, subsequent_indent=" " * 12)


def _dollars(amount: float) -> str:
    unit, letter = next(((unit, x) for unit, x in ((1e9, "B"), (1e6, "M"), (1e3, "k")) if amount >= unit), (1, ""))
    return f"{amount / unit:.{1 if letter else 0}f}{letter}"


def _end(end_ms: int | None) -> str:
    """The time of day if it is today, else the date."""
    if end_ms is None or not 0 <= end_ms < 250 * 10**12:
        return "-"
    end = datetime.fromtimestamp(end_ms // 1000, UTC)
    return f"{end:%H:%M:%S}" if end.date() == datetime.now(UTC).date() else f"{end:%Y-%m-%d}"


def _why(row: MarketRow) -> str | None:
    return f"{row.record.reason} (by {', '.join(row.followed_by)})" if row.followed_by else row.record.reason


def _cells(row: MarketRow) -> tuple[object, ...]:
    record = row.record
    return (
        row.rank,
        record.state,
        record.slug,
        f"{row.score:.3f}",
        *(f"{each:.2f}" for each in astuple(row.factors)),
        _why(row),
    )
