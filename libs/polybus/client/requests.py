"""Typed requests to the cluster, and typed handlers of its messages."""

import asyncio
from collections.abc import AsyncIterator, Callable
from functools import cache
from typing import Any

import msgspec

from polybus.runtime.bus.connection import RETRY_SECS, Bus, Unavailable
from polybus.runtime.ports import Handler
from polybus.wire import subjects
from polybus.wire.catalogue import MAX_PAGE, MarketPage, MarketRow, SearchRequest
from polybus.wire.errors import NOT_READY, Failure, RequestError

FAILURES = (Unavailable, RequestError, PermissionError)
"""All that a request raises."""
TRY_SECS = 5.0  # a look-up may have to ask the venue


@cache
def _decoder(shape: Any) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(shape)


def typed_handler(shape: Any, handle: Callable[[Any], None], lose: Callable[[str], None] = lambda _: None) -> Handler:
    """Skips what does not fit `shape`, such as a type from a later version. If that took a `seq`, the gap shows."""
    decode = _decoder(shape).decode

    def receive(subject: str, payload: bytes, reply: str) -> None:
        try:
            message = decode(payload)
        except (ValueError, RecursionError):
            lose("unreadable")
        else:
            handle(message)

    return receive


def _read(subject: str, reply: bytes, shape: Any) -> Any:
    try:
        answer = _decoder(shape | Failure).decode(reply)
    except (ValueError, RecursionError) as error:
        raise Unavailable(f"cannot read the answer on {subject}: {error}") from None
    if isinstance(answer, Failure):
        raise RequestError(answer.code, answer.error)
    return answer


async def ask_once(bus: Bus, subject: str, body: object, shape: Any, timeout: float = TRY_SECS) -> Any:
    """`shape` is a tagged struct, or a union of them. Raises `RequestError` or `Unavailable`."""
    payload = b"" if body is None else msgspec.json.encode(body)
    return _read(subject, await bus.request(subject, payload, timeout), shape)


async def ask(bus: Bus, subject: str, body: object, shape: Any, timeout: float) -> Any:
    """Like `ask_once`, but waits out a start or a failover for up to `timeout`."""
    now = asyncio.get_running_loop().time
    deadline = now() + timeout
    patience = 1.0  # a request that only a standby heard is never answered, so the first try is short
    while True:
        try:
            return await ask_once(bus, subject, body, shape, min(patience, max(deadline - now(), 0.5)))
        except (Unavailable, RequestError) as error:
            if now() >= deadline or (isinstance(error, RequestError) and error.code != NOT_READY):
                raise
        patience = min(patience + 1, TRY_SECS)
        await asyncio.sleep(RETRY_SECS)


async def search(bus: Bus, request: SearchRequest, timeout: float) -> AsyncIterator[MarketRow]:
    """Every page of a search."""
    offset: int | None = request.offset
    while offset is not None:
        paged = msgspec.structs.replace(request, offset=offset, limit=MAX_PAGE)
        page: MarketPage = await ask(bus, subjects.GET_MARKETS, paged, MarketPage, timeout)
        for row in page.markets:
            yield row
        offset = page.next_offset
