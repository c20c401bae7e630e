"""What `up` shows: how to subscribe, a few live books, and the cluster's health."""

import asyncio
import contextlib
import logging
import os
import shutil
import sys
import time
from collections.abc import AsyncIterator
from decimal import Decimal

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.text import Text

from polybus.cli.connection import open_client
from polybus.cli.tables import health_line, source_label, status_cell, table
from polybus.cli.terminal import plain
from polybus.cli.up.layout import Layout
from polybus.client import Client, Gap, Unavailable
from polybus.client.requests import FAILURES
from polybus.client.views import is_open
from polybus.runtime.config import Settings
from polybus.runtime.log import redact
from polybus.wire import subjects
from polybus.wire.arb import Opportunity
from polybus.wire.books import LIVE, STALE, Top
from polybus.wire.catalogue import MarketPage, SearchRequest
from polybus.wire.health import OFFLINE, ClusterStatus
from polybus.wire.market import Market

ROWS = 6
REFRESH_SECS = 0.5
CHOOSE_SECS = 3.0
PIPED_SECS = 60.0


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """The cluster goes on without its output."""
        self.quiet = True
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


_console = _Console(width=None if sys.stdout.isatty() else 160)


def notify(text: str, style: str = "") -> None:
    with contextlib.suppress(OSError):  # the terminal may be gone
        _console.print(Text(plain(text), style), soft_wrap=True)


async def show(settings: Settings, layout: Layout) -> None:
    await Screen(settings, layout).run()


class Screen:
    """On a terminal the table changes in place. Otherwise it is printed once the books are live, then each minute."""

    def __init__(self, settings: Settings, layout: Layout) -> None:
        self._settings, self._layout = settings, layout
        self._shown: list[Market] = []
        self._tops: list[Top | None] = []
        self._status: ClusterStatus | None = None
        self._waiting = "Starting."
        self._arbitrage: Text | None = None
        self._started = self._unreachable = False

    async def run(self) -> None:
        logging.getLogger("polybus.client").setLevel(logging.ERROR)
        self._print_instructions()
        client = await self._connect()
        arbitrage = asyncio.create_task(self._watch_arbitrage(client))
        try:
            await (self._show_in_place(client) if _console.is_terminal else self._show_piped(client))
        finally:
            arbitrage.cancel()
            await client.close()

    def _print_instructions(self) -> None:
        settings, layout, command = self._settings, self._layout, _command()
        url, gateway = redact(settings.nats_url[0]), settings.gateway
        if layout.demo:
            notify("polybus on a SIMULATED venue: every market and price is made up.", "bold yellow")
        else:
            notify(f"polybus on {settings.exchange}, profile {settings.profile}.", "bold")
        if settings.live.enabled:
            names = ", ".join(settings.live.accounts + settings.live.strategies)
            money = "at the simulator" if layout.demo else "with the wallet's money"
            notify(f"LIVE orders, {money}: {names}. All else trades on paper.", "bold red")
        for note in layout.notes:
            notify(note, "yellow")
        if layout.runs("recorder"):
            notify(f"The {settings.recorder.retention}.", "dim")
        name = next(iter(settings.follow.series + settings.follow.markets), "SLUG")
        for line in (
            f"  Web page   http://{'127.0.0.1' if gateway.host == '0.0.0.0' else gateway.host}:{gateway.port}",
            f"  Terminal   {command} watch {name}",
            f"  Cluster    {command} status",
            f"  Subscribe  nats sub -s {url} '{subjects.PREFIX}.top.>'",
            f'  Python     client = await polybus.client.connect("{url}")',
            "             async for book in (await client.subscribe()).books(): print(book)",
            f"  Logs       {layout.folder / 'logs'}",
            "  Stop       Ctrl-C",
            "",
        ):
            notify(line)

    async def _connect(self) -> Client:
        warned = False
        while True:
            try:
                return await open_client(self._settings, timeout=0)
            except Unavailable as error:
                if not warned:
                    notify(f"Waiting for NATS: {error}", "yellow")
                warned = True
            await asyncio.sleep(REFRESH_SECS)

    async def _show_in_place(self, client: Client) -> None:
        with Live(self._render(), console=_console, auto_refresh=False, transient=True) as live:
            async for _ in self._refreshed(client):
                live.update(self._render(), refresh=True)

    async def _show_piped(self, client: Client) -> None:
        due, level = 0.0, None
        async for _ in self._refreshed(client):
            health = self._status.health if self._status else None
            live = sum(top is not None and top.status == LIVE for top in self._tops)
            if time.monotonic() >= due and (due or (self._started and 2 * live > len(self._tops))):
                _console.print(self._render())
                due = time.monotonic() + PIPED_SECS
            elif level != (health and health.level):
                _console.print(self._summary(), soft_wrap=True)
            level = health and health.level

    async def _refreshed(self, client: Client) -> AsyncIterator[None]:
        chosen_at = float("-inf")
        while True:
            rolled_over = any(record.series and not is_open(record, client.now_us) for record in self._shown)
            if time.monotonic() - chosen_at > CHOOSE_SECS or len(self._shown) < ROWS or rolled_over:
                await self._choose(client)
                chosen_at = time.monotonic()
            self._tops, _ = await asyncio.gather(
                asyncio.gather(*(_top(client, record) for record in self._shown)), self._ask_status(client)
            )
            yield
            await asyncio.sleep(REFRESH_SECS)

    async def _choose(self, client: Client) -> None:
        """Followed markets first, without the windows that have not opened."""
        with contextlib.suppress(*FAILURES):
            records: dict[str, Market] = {}
            for followed in (True, False):
                request = SearchRequest(state="subscribed", followed=followed, limit=4 * ROWS)
                page = await client.request(subjects.GET_MARKETS, request, MarketPage)
                records |= {row.record.market: row.record for row in page.markets}
            now_us = client.now_us
            self._shown = [each for each in records.values() if not each.series or is_open(each, now_us)][:ROWS]

    async def _ask_status(self, client: Client) -> None:
        try:
            self._status = await client.status()
        except FAILURES:
            if self._status:
                self._status, self._waiting = None, "Health unknown: the governor does not answer."
            return
        self._started |= self._status.health.coverage.live > 0 and self._status.health.level < OFFLINE
        cause = next((reason for reason in self._status.health.reasons if reason.startswith("cannot reach")), None)
        if cause and not self._unreachable and not self._layout.demo:
            notify(f"The venue cannot be reached ({cause}).", "bold red")
            notify(f"polybus keeps retrying. `{_command()} doctor` looks for the cause.")
            notify(f"To try it without the venue, run `make demo` or `{_command()} up --demo`.")
        self._unreachable = cause is not None

    async def _watch_arbitrage(self, client: Client) -> None:
        async for news in client.listen(subjects.arb(), Opportunity):
            if not isinstance(news, Gap) and news.type == "opened":
                words = f"{news.strategy} in {news.group}, ${Decimal(news.profit):.2f}"
                self._arbitrage = Text(plain(f"Last arbitrage, {time.strftime('%X')}: {words}"), "cyan")

    def _summary(self) -> Text:
        if self._status is None:
            return Text(self._waiting, "yellow")
        if not self._started and not self._unreachable:
            # Health is a moment behind the books in the table, and must not contradict them.
            behind = self._status.health.coverage.live or any(top and top.status == LIVE for top in self._tops)
            reasons = ["the first books are live"] if behind else self._status.health.reasons[:2]
            return Text(plain(f"Starting: {'; '.join(reasons)}"), "yellow")
        legs = sum(leg.state == "working" for shard in self._status.shards for leg in shard.legs)
        line = health_line(self._status.health).append(f", {legs} sockets on {len(self._status.shards)} shards")
        return Text("\n").join([line, *(Text(plain(reason), "yellow") for reason in self._status.health.reasons[:2])])

    def _render(self) -> RenderableType:
        rows = [_row(record, top) for record, top in zip(self._shown, self._tops, strict=False)]
        columns = ["market", "outcome", ">bid", ">ask", "status"]
        books = [table(columns, rows, source_label(self._shown[0].source))] if rows else []
        return Group(*books, self._summary(), *filter(None, [self._arbitrage]))


async def _top(client: Client, record: Market) -> Top | None:
    with contextlib.suppress(*FAILURES):
        return await client.request(f"{subjects.GET_TOP}.{record.market}", None, Top)
    return None


def _row(record: Market, top: Top | None) -> list[object]:
    slug = record.slug if len(record.slug) <= 42 else f"{record.slug[:41]}…"
    if top is None or not top.books:
        return [slug, None, None, None, status_cell(STALE)]
    quote = top.books[0]
    return [slug, quote.outcome, quote.bid and quote.bid[0], quote.ask and quote.ask[0], status_cell(top.status)]


def _command() -> str:
    """How to call polybus from another terminal, where a virtual environment may not be active."""
    script = os.path.join(os.path.dirname(sys.executable), "polybus")
    if shutil.which("polybus") == script or not os.path.exists(script):
        return "polybus"
    return min(script, os.path.join(".", os.path.relpath(script)), key=len)
