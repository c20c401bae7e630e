"""Gamma, Polymarket's catalogue. It ignores filters that it does not know, so every answer is checked here."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping, Sequence
from itertools import product
from typing import TypeVar
from urllib.parse import quote

import aiohttp
import msgspec
from msgspec import Raw, Struct
from yarl import URL

from polybus.exchange.catalogue import CatalogueError, EventListing, Listing, Name
from polybus.polymarket import names
from polybus.polymarket.gamma_rows import UNREADABLE, read_child, read_event, read_market
from polybus.runtime.config import Settings
from polybus.runtime.log import Log, redact
from polybus.runtime.pacing import Backoff, TokenBucket
from polybus.wire.ids import short_id

PAGE_ROWS = 100  # a larger limit is clamped to this
MAX_PAGES = 50_000
MAX_CHILDREN = 1000
MAX_BODY_BYTES = 64 * 2**20
PAGE_BACKOFF = Backoff(0.5, 8)
PAGE_RETRIES = 5
MAX_PAUSE_SECS = 60
FEW = 4
"""Up to this many are asked for one by one: listings are cached for five minutes, and miss some rows."""

T = TypeVar("T")
Query = list[tuple[str, str]]
_EVERY_VERSION: Query = [("version", "v1"), ("version", "v2"), ("limit", str(PAGE_ROWS))]

log = Log(__name__)


class _Invalid(CatalogueError):
    """Gamma found fault with a value in the request."""


class _Page(Struct):
    markets: list[Raw]
    next_cursor: str | None = None


class Gamma:
    """Implements `Catalogue`."""

    meanings = staticmethod(names.meanings)
    window_slugs = staticmethod(names.window_slugs)

    def __init__(self, settings: Settings, http: aiohttp.ClientSession) -> None:
        self.counts = Counter(ok=0, error=0, skipped=0)
        self._http = http
        self._url = settings.exchange_config.connections.gamma_url
        self._rate = settings.discovery.requests_per_sec
        # Gamma limits the two routes apart. In one queue, the many requests for events would hold up a scan.
        self._limiters = {
            route: (asyncio.Lock(), TokenBucket(rate, max(1, rate)))
            for route, rate in (("markets", self._rate), ("events", 2 * self._rate))
        }
        self._paused_until = 0.0

    async def scan(self, *, most_traded: bool) -> AsyncGenerator[list[Listing], None]:
        # A whole scan takes minutes, so it keeps to the default order, in which rows do not move meanwhile.
        query = [("closed", "false"), *([("order", "volume24hr"), ("ascending", "false")] if most_traded else [])]
        rows, cursor = await self._page(query)
        used: set[int] = set()
        while True:
            yield self._read(rows, read_market)
            if not cursor:
                return
            if hash(cursor) in used or len(used) >= MAX_PAGES:
                raise CatalogueError("Gamma's pages do not end: its cursor repeats")
            used.add(hash(cursor))
            rows, cursor = await self._later_page([*query, ("after_cursor", cursor)])

    async def refresh(self, markets: Mapping[str, str | None]) -> list[Listing]:
        if len(markets) <= FEW:
            found = await self._by_slugs(markets)
            return found + await self._listed("id", _missing(markets, found))
        found = await self._listed("id", markets)
        return found + await self._by_slugs({market: markets[market] for market in _missing(markets, found)[:FEW]})

    async def find(self, name: Name) -> Listing | None:
        if name.kind != "slug":
            found = await self._listed(name.kind, [name.value])
            return found[0] if found else None
        listing = await self._one("markets", name.value, read_market)
        if listing is None and names.window_of(name.value):  # some windows are known only as events
            event = await self._one("events", name.value, read_event)
            listing = event.listings[0] if event and event.listings else None
        return listing

    async def events(self, slugs: Sequence[str]) -> list[EventListing]:
        # One by one, because a listing's row can leave out some of an event's markets.
        found = await asyncio.gather(*(self._one("events", slug, read_event) for slug in slugs))
        return [event for event in found if event]

    async def children(self, event: EventListing) -> list[EventListing]:
        listed: dict[str, EventListing] = {}
        query = [("parent_event_id", event.id or ""), ("include_children", "true"), *_EVERY_VERSION]
        for offset in range(0, MAX_CHILDREN, PAGE_ROWS):
            body = await self._get("/events", [*query, ("offset", str(offset))], optional=True)
            rows, before = self._decode(body or b"[]", list[Raw]), len(listed)
            listed |= {child.slug: child for parent, child in self._read(rows, read_child) if parent == event.id}
            if len(rows) < PAGE_ROWS or len(listed) == before:
                break
        listed.pop(event.slug, None)
        return list((listed | {child.slug: child for child in await self.events(list(listed))}).values())

    async def _by_slugs(self, markets: Mapping[str, str | None]) -> list[Listing]:
        found = []
        for slug in filter(None, markets.values()):
            with contextlib.suppress(CatalogueError):  # a slug that a firewall blocks must not stop every check
                found.append(await self.find(Name("slug", slug)))
        return [listing for listing in found if listing and listing.record.market in markets]

    async def _listed(self, kind: str, values: Iterable[str]) -> list[Listing]:
        """By `id` or `token`. A listing shows open markets or closed ones, never both."""
        found, wanted = [], set(values)
        failures: dict[bool, CatalogueError] = {}
        for closed, v2 in product(("false", "true"), (False, True)):
            if v2 in failures or not (filters := _filters(kind, wanted, v2=v2)):
                continue
            try:
                rows, _ = await self._page([("closed", closed), *filters])
            except _Invalid as error:  # the other spelling may be taken
                failures[v2] = error
                continue
            for listing in self._read(rows, read_market):
                if matched := wanted.intersection((listing.record.market, *listing.record.tokens)):
                    wanted -= matched
                    found.append(listing)
        if wanted and False in failures and (True in failures or (kind == "id" and not all(map(short_id, wanted)))):
            raise failures[False]
        return found

    async def _one(self, kind: str, slug: str, read: Callable[[bytes], T]) -> T | None:
        if not slug.strip("."):  # it would name another route
            return None
        body = await self._get(f"/{kind}/slug/{quote(slug, safe='')}", [], optional=True)
        if body is None:
            return None
        self._decode(body, dict[str, Raw])  # an error page must not pass for an odd row
        found = self._read([body], read)
        return found[0] if found else None

    async def _later_page(self, query: Query) -> tuple[list[Raw], str | None]:
        """Retries, because a scan that fails starts again from its first page."""
        for wait in map(PAGE_BACKOFF.wait, range(1, PAGE_RETRIES + 1)):
            try:
                return await self._page(query)
            except CatalogueError as error:
                log.sparingly("asking again for a page of the catalogue", cause=str(error), after_secs=wait)
                await asyncio.sleep(wait)
        return await self._page(query)

    async def _page(self, query: Query) -> tuple[list[Raw], str | None]:
        page = self._decode(await self._get("/markets/keyset", [*query, *_EVERY_VERSION]) or b"", _Page)
        return page.markets, page.next_cursor

    async def _get(self, path: str, query: Query, *, optional: bool = False) -> bytes | None:
        await self._wait_for_turn(path.split("/")[1])
        url = URL(f"{URL(self._url)}".rstrip("/") + path, encoded=True)
        try:
            async with self._http.get(url, params=query) as response:
                if response.status == 429:
                    self._pause(response.headers.get("Retry-After", ""))
                absent = optional and response.status in (400, 404, 414, 422)  # all but 404 for a slug it cannot have
                if response.status != 200 and not absent:
                    raise self._failure(f"it answers HTTP {response.status}", invalid=response.status in (400, 422))
                body = await self._body(response)
        except (aiohttp.ClientError, TimeoutError) as error:
            raise self._failure(str(error) or "it does not answer in time") from error
        self.counts["ok"] += 1
        return None if absent else body

    async def _body(self, response: aiohttp.ClientResponse) -> bytes:
        chunks, size = [], 0
        async for chunk in response.content.iter_any():
            chunks.append(chunk)
            if (size := size + len(chunk)) > MAX_BODY_BYTES:
                raise self._failure(f"its answer is larger than {MAX_BODY_BYTES >> 20} MiB")
        return b"".join(chunks)

    async def _wait_for_turn(self, route: str) -> None:
        turn, allowance = self._limiters[route]
        async with turn:  # in order of arrival, so that a scan cannot starve a look-up
            while True:
                if (now := time.monotonic()) >= self._paused_until and allowance.take(now):
                    return
                await asyncio.sleep(max(self._paused_until - now, 0.25 / self._rate))

    def _pause(self, retry_after: str) -> None:
        secs = float(retry_after) if retry_after.isdecimal() else 1
        self._paused_until = time.monotonic() + min(secs, MAX_PAUSE_SECS)

    def _decode(self, body: bytes, shape: type[T]) -> T:
        try:
            return msgspec.json.decode(body, type=shape)
        except UNREADABLE as error:
            raise self._failure(f"its answer is not the expected JSON ({error})") from None

    def _read(self, rows: Iterable[Raw | bytes], read: Callable[[bytes], T]) -> list[T]:
        found = []
        for row in rows:
            try:
                found.append(read(bytes(row)))
            except UNREADABLE as error:
                self.counts["skipped"] += 1
                log.debug("skipping a row of the catalogue", cause=str(error))
        return found

    def _failure(self, cause: str, *, invalid: bool = False) -> CatalogueError:
        self.counts["error"] += 1
        return (_Invalid if invalid else CatalogueError)(redact(f"cannot reach Gamma at {self._url}: {cause[:200]}"))


def _filters(kind: str, wanted: set[str], *, v2: bool) -> Query:
    """`v2` tokens have a filter of their own, and it is not known which spelling of a `v2` id Gamma takes."""
    if kind == "token":
        return [("position_ids" if v2 else "clob_token_ids", token) for token in sorted(wanted)]
    return [("condition_ids", each) for market in sorted(wanted) if (each := short_id(market) if v2 else market)]


def _missing(markets: Iterable[str], found: Iterable[Listing]) -> list[str]:
    known = {listing.record.market for listing in found}
    return [market for market in markets if market not in known]
