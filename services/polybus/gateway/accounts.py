"""The HTTP routes of one account: its report, its profit from the history, and the history as CSV."""

import asyncio
import io
import time
from collections.abc import Awaitable, Callable
from decimal import Decimal
from typing import Any, Literal

from aiohttp import web
from msgspec import Struct

from polybus.gateway.api import PREFIX, NoQuery, parse, query, spelled_reply
from polybus.history.columns import COLUMNS, page_cells
from polybus.history.profit import Totals
from polybus.history.remote import pages, read_profit
from polybus.recording.csv_sink import CsvSink
from polybus.wire.accounts import GET_ACCOUNTS, AccountName, Accounts, AccountsRequest
from polybus.wire.bots import GET_BOTS, Bots
from polybus.wire.errors import RequestError
from polybus.wire.history import GET_HISTORY, HistoryPage, HistoryRequest
from polybus.wire.live import GET_WALLET, Wallet

SHOWN_FILLS = 50
SHOWN_MARKETS = 100
PROFIT_SECS = 10.0
"""An account's profit is reused for this long, because working it out reads the whole history."""
PROFIT_REUSE_FACTOR = 20
"""Or for this many times as long as it took, so that a long history keeps the trader busy for 5% of the time."""
WRITE_SECS = 30.0

Ask = Callable[[str, object, Any], Awaitable[Any]]


class _Name(Struct):
    account: AccountName


class _CsvQuery(Struct):
    table: Literal["fills", "payouts", "conversions", "orders", "adjustments"] = "fills"


class ProfitReply(Struct):
    to_us: int
    total: Totals
    points: list[tuple[int, Decimal]]
    markets: list[tuple[str, Totals]]
    """By slug, the largest gains and losses first."""
    market_count: int


class AccountsApi:
    """Its handlers raise `RequestError`."""

    def __init__(self, ask: Ask) -> None:
        self._ask = ask
        self._profits: dict[str, tuple[float, ProfitReply]] = {}  # each with the time until which it is reused
        self._reading = asyncio.Lock()

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get(f"{PREFIX}/accounts/{{account}}", self._report),
            web.get(f"{PREFIX}/accounts/{{account}}/profit", self._profit),
            web.get(f"{PREFIX}/accounts/{{account}}/history.csv", self._csv),
            web.get(f"{PREFIX}/bots", self._bots),
            web.get(f"{PREFIX}/wallet", self._wallet),
        ]

    async def _report(self, request: web.Request) -> web.Response:
        query(request, NoQuery)
        asked = AccountsRequest(account=_account(request), fills=SHOWN_FILLS)
        return spelled_reply(await self._ask(GET_ACCOUNTS, asked, Accounts))

    async def _bots(self, request: web.Request) -> web.Response:
        query(request, NoQuery)
        return spelled_reply(await self._ask(GET_BOTS, None, Bots))

    async def _wallet(self, request: web.Request) -> web.Response:
        query(request, NoQuery)
        return spelled_reply(await self._ask(GET_WALLET, None, Wallet))

    async def _profit(self, request: web.Request) -> web.Response:
        query(request, NoQuery)
        name = _account(request)
        async with self._reading:
            started = time.monotonic()
            self._profits = {key: kept for key, kept in self._profits.items() if started < kept[0]}
            if name not in self._profits:
                found, now = await self._read_profit(name), time.monotonic()
                self._profits[name] = now + max(PROFIT_SECS, PROFIT_REUSE_FACTOR * (now - started)), found
            return spelled_reply(self._profits[name][1])

    async def _read_profit(self, name: str) -> ProfitReply:
        to_us = time.time_ns() // 1000
        profit = await read_profit(self._page, name, to_us)
        markets = sorted(profit.by_market.items(), key=lambda item: -abs(item[1].profit))
        return ProfitReply(to_us, profit.total, profit.points, markets[:SHOWN_MARKETS], len(markets))

    async def _csv(self, request: web.Request) -> web.StreamResponse:
        name, table = _account(request), query(request, _CsvQuery).table
        headers = {"Content-Disposition": f'attachment; filename="{name}-{table}.csv"', "Cache-Control": "no-store"}
        response, text = web.StreamResponse(headers=headers), io.StringIO()
        response.content_type, response.charset = "text/csv", "utf-8"
        sink = CsvSink(text, COLUMNS[table])
        try:
            async for rows in pages(self._page, HistoryRequest(table=table, account=name)):
                await response.prepare(request)  # after the first page, so that a refusal has its own status
                if request.method == "HEAD":
                    break
                sink.write(page_cells(table, rows))
                async with asyncio.timeout(WRITE_SECS):
                    await response.write(text.getvalue().encode())
                text.seek(0)
                text.truncate()
        except (RequestError, TimeoutError, ConnectionError):
            if not response.prepared:
                raise
            if request.transport:  # so that nobody takes a part of the rows for all of them
                request.transport.abort()
        return response

    async def _page(self, request: HistoryRequest) -> HistoryPage:
        page: HistoryPage = await self._ask(GET_HISTORY, request, HistoryPage)
        return page


def _account(request: web.Request) -> str:
    return parse({"account": request.match_info["account"]}, _Name).account
