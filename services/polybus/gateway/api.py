"""The HTTP API. Each route is one request on the bus, and its body is that request's reply."""

import json
import re
from decimal import Decimal
from typing import Annotated, Any, TypeVar

import msgspec
from aiohttp import web
from msgspec import Meta, Struct
from msgspec.structs import replace

from polybus.book import spell
from polybus.client import RequestError, Unavailable
from polybus.client.requests import ask_once
from polybus.runtime.bus.connection import Bus
from polybus.wire import errors, subjects
from polybus.wire.accounts import UNKNOWN_ACCOUNT
from polybus.wire.books import Levels, Snapshot
from polybus.wire.catalogue import EventReply, Found, MarketPage, MarketRequest, SearchRequest, SeriesReply
from polybus.wire.errors import BAD_REQUEST, NOT_READY, UNKNOWN_MARKET
from polybus.wire.health import ClusterStatus
from polybus.wire.ids import canonical_id

PREFIX = "/api/v1"
STATUSES = {
    errors.BAD_REQUEST: 400,
    errors.UNKNOWN_MARKET: 404,
    UNKNOWN_ACCOUNT: 404,
    errors.NOT_SUBSCRIBED: 409,
    errors.OVER_LIMIT: 429,
    errors.NOT_READY: 503,
}

T = TypeVar("T", bound=Struct)

_CONDITION_ID = re.compile(r"0x[0-9a-f]{64}")


class NoQuery(Struct):
    pass


class BookQuery(Struct):
    depth: Annotated[int, Meta(ge=1, le=10**6)] | None = None


def reply(body: object, status: int = 200) -> web.Response:
    headers = {"Cache-Control": "no-store"}
    return web.Response(body=msgspec.json.encode(body), status=status, content_type="application/json", headers=headers)


def spelled_json(body: object) -> bytes:
    """The page reads decimals without an exponent or needless zeros."""
    parts = msgspec.to_builtins(body, builtin_types=[Decimal])
    return json.dumps(parts, default=spell, separators=(",", ":")).encode()


def spelled_reply(body: object) -> web.Response:
    return reply(msgspec.Raw(spelled_json(body)))


def parse(values: dict[str, str], shape: type[T]) -> T:
    if unknown := sorted(values.keys() - set(shape.__struct_fields__)):
        known = ", ".join(shape.__struct_fields__) or "none"
        raise RequestError(BAD_REQUEST, f"unknown parameter {unknown[0][:100]!a}; this route takes {known}")
    try:
        return msgspec.convert(values, shape, strict=False)
    except ValueError as error:
        raise RequestError(BAD_REQUEST, str(error).replace("$.", "")) from None


def query(request: web.Request, shape: type[T]) -> T:
    if len(values := dict(request.query)) != len(request.query):
        raise RequestError(BAD_REQUEST, "a parameter is given twice")
    return parse(values, shape)


class Api:
    """Its handlers raise `RequestError`."""

    def __init__(self, bus: Bus) -> None:
        self._bus = bus

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get(f"{PREFIX}/markets", self._markets),
            web.get(f"{PREFIX}/markets/{{name:.+}}", self._market),
            web.get(f"{PREFIX}/books/{{name:.+}}", self._book),
            web.get(f"{PREFIX}/status", self._status),
        ]

    async def _markets(self, request: web.Request) -> web.Response:
        return reply(await self.ask(subjects.GET_MARKETS, query(request, SearchRequest), MarketPage))

    async def _market(self, request: web.Request) -> web.Response:
        query(request, NoQuery)
        return reply(await self._find(request.match_info["name"]))

    async def _book(self, request: web.Request) -> web.Response:
        depth = query(request, BookQuery).depth
        market = await self._one_market(request.match_info["name"])
        snapshot: Snapshot = await self.ask(f"{subjects.GET_BOOK}.{market}", None, Snapshot)
        books = [Levels(book.token, book.bids[:depth], book.asks[:depth]) for book in snapshot.books]
        return reply(replace(snapshot, books=books))

    async def _status(self, request: web.Request) -> web.Response:
        query(request, NoQuery)
        return reply(await self.ask(subjects.GET_STATUS, None, ClusterStatus))

    async def _find(self, name: str) -> Found:
        found: Found = await self.ask(subjects.GET_MARKET, parse({"market": name}, MarketRequest), Found)
        return found

    async def _one_market(self, name: str) -> str:
        if _CONDITION_ID.fullmatch(market := canonical_id(name)):  # then a book can be had while the catalogue is away
            return market
        found = await self._find(name)
        if isinstance(found, SeriesReply):
            if found.current is None:
                raise RequestError(UNKNOWN_MARKET, f"the series {found.series} has no open window")
            return found.current.market
        if not isinstance(found, EventReply):
            return found.market
        if len(found.markets) != 1:
            raise RequestError(BAD_REQUEST, f"{found.event} is an event of {len(found.markets)} markets; name one")
        return found.markets[0].market

    async def ask(self, subject: str, body: object, shape: Any) -> Any:
        if not self._bus.current:
            raise RequestError(NOT_READY, "the gateway is not connected to NATS")
        try:
            return await ask_once(self._bus, subject, body, shape)
        except (Unavailable, PermissionError) as error:
            raise RequestError(NOT_READY, str(error)) from None
