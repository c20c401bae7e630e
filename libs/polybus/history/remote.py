"""Reads an account's history from a running trader."""

from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable

from msgspec.structs import replace

from polybus.history.profit import Profit
from polybus.wire.history import HistoryPage, HistoryRequest, Row, Table

AskForPage = Callable[[HistoryRequest], Awaitable[HistoryPage]]

_BESIDES_FILLS: tuple[Table, ...] = ("conversions", "payouts", "adjustments")


async def pages(ask: AskForPage, request: HistoryRequest) -> AsyncIterator[list[Row]]:
    while True:
        page = await ask(request)
        yield page.rows
        if page.next_cursor is None:
            return
        request = replace(request, cursor=page.next_cursor)


async def read_profit(ask: AskForPage, account: str, to_us: int) -> Profit:
    """Of all rows before `to_us`. Only one page of fills is in memory at a time."""
    request, profit = HistoryRequest(account=account, to_us=to_us), Profit()
    others: list[Row] = []
    for table in _BESIDES_FILLS:
        async for rows in pages(ask, replace(request, table=table)):
            others += rows
    waiting = deque(sorted(others, key=lambda row: row.at_us))
    async for fills in pages(ask, request):
        for fill in fills:
            while waiting and waiting[0].at_us < fill.at_us:
                profit.add(waiting.popleft())
            profit.add(fill)
    for row in waiting:
        profit.add(row)
    return profit
