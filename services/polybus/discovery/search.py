"""Searches the inventory, a slice at a time, so that a large catalogue never delays a heartbeat."""

import asyncio
import contextlib
import heapq
import re
import time
from collections.abc import AsyncIterator, Iterable
from difflib import get_close_matches

import msgspec

from polybus.discovery.inventory import Inventory
from polybus.discovery.shortlist import Shortlist
from polybus.exchange.catalogue import Catalogue, Listing
from polybus.wire.catalogue import LISTED, PENDING, SUBSCRIBED, MarketPage, MarketRow, SearchRequest
from polybus.wire.errors import OVER_LIMIT, RequestError

SLICE = 2000
MAX_WAITING = 16
MAX_WORDS = 20
KEEP_SECS = 60
"""How long the later pages of a search come from the same result as its first."""
KEPT_RESULTS = 4
NEAR_MATCHES = 3
_FRAGMENT = 4
_LIKELIEST = 200
_ENVELOPE_BYTES = 200


class Search:
    """One search runs at a time, and few may wait."""

    def __init__(self, catalogue: Catalogue, inventory: Inventory, shortlist: Shortlist) -> None:
        self._catalogue, self._inventory, self._shortlist = catalogue, inventory, shortlist
        self._turn = asyncio.Lock()
        self._waiting = 0
        self._results: dict[tuple[object, ...], tuple[float, list[str]]] = {}

    async def page(self, request: SearchRequest, max_bytes: int) -> MarketPage:
        key = request.query, request.state, request.followed
        found_at, found = self._results.pop(key, (None, []))
        if found_at is None or not request.offset or time.monotonic() - found_at > KEEP_SECS:
            found_at, found = time.monotonic(), await self._find(request)
        self._results[key] = found_at, found
        if len(self._results) > KEPT_RESULTS:
            del self._results[next(iter(self._results))]
        rows, taken = self._rows(found[request.offset : request.offset + request.limit], max_bytes)
        end = request.offset + taken
        return MarketPage(rows, len(found), end if end < len(found) else None, not self._inventory.scanned)

    async def near_matches(self, text: str) -> list[str]:
        """Slugs, events and series that are spelled much like `text`."""
        text, index = text.lower()[:200], self._inventory.index
        fragments = {text[start : start + _FRAGMENT] for start in range(0, max(1, len(text) - _FRAGMENT + 1), 2)}
        shared = re.compile("|".join(map(re.escape, sorted(fragments)))).findall
        likeliest: list[tuple[int, int, str]] = []
        async with self._my_turn():
            async for listings in self._slices(index.listings):
                names = {name for each in listings for name in (each.record.slug, each.record.event) if name}
                scored = ((len(shared(name)), -abs(len(name) - len(text)), name) for name in names)
                likeliest = heapq.nlargest(_LIKELIEST, {*likeliest, *scored})
        return get_close_matches(text, {*(name for *_, name in likeliest), *index.series}, NEAR_MATCHES, 0.5)

    def _rows(self, markets: list[str], max_bytes: int) -> tuple[list[MarketRow], int]:
        self._inventory.settle(time.time())
        rows, room = list[MarketRow](), max_bytes - _ENVELOPE_BYTES
        for taken, market in enumerate(markets):
            if listing := self._inventory.index.listings.get(market):
                row = self._shortlist.row(listing)
                room -= len(msgspec.json.encode(row)) + 1
                if room < 0 and rows:
                    return rows, taken
                rows.append(row)
        return rows, len(markets)

    async def _find(self, request: SearchRequest) -> list[str]:
        inventory = self._inventory
        named = self._named(request.query)
        words = [] if named else request.query.lower().split()[:MAX_WORDS]
        scope = inventory.subscribed if request.state == SUBSCRIBED else inventory.index.listings
        tiers: tuple[dict[str, float], ...] = ({}, {}, {})
        async with self._my_turn():
            inventory.settle(time.time())
            async for listings in self._slices(named or (inventory.follows.markets if request.followed else scope)):
                for listing in listings:
                    if _mentions(listing, words) and self._fits(listing, request):
                        tier, order = self._place(listing)
                        tiers[tier][listing.record.market] = order
            return [market for tier in tiers for market in sorted(tier, key=tier.__getitem__)]

    def _named(self, query: str) -> list[str]:
        """An id, a token or a URL names markets outright. Anything else that is a slug also matches as a word."""
        index = self._inventory.index
        for name in self._catalogue.meanings(query, "market") if query.strip() else ():
            if name.kind in ("slug", "event", "series") and name.value.lower() == query.strip().lower():
                continue
            if listing := index.find(name):
                return [listing.record.market]
            if members := {"event": index.events, "series": index.series}.get(name.kind, {}).get(name.value):
                return members
        return []

    def _fits(self, listing: Listing, request: SearchRequest) -> bool:
        inventory, market = self._inventory, listing.record.market
        followed = market in inventory.follows.markets
        if request.followed and not followed:
            return False
        if request.state is None:
            return True
        if listing.ended:
            return request.state == listing.record.state
        if market in inventory.subscribed:
            return request.state == SUBSCRIBED
        return request.state == (PENDING if followed or inventory.ranking.unit(listing) else LISTED)

    def _place(self, listing: Listing) -> tuple[int, float]:
        inventory, market = self._inventory, listing.record.market
        unit, followed = inventory.ranking.unit(listing), market in inventory.follows.markets
        order = float("-inf") if followed else unit.negated_score if unit else 0
        if market in inventory.subscribed:
            return 0, order
        return (1, order) if unit or followed else (2, -listing.volume_24h)

    async def _slices(self, markets: Iterable[str]) -> AsyncIterator[list[Listing]]:
        listings, remaining = self._inventory.index.listings, list(markets)
        for start in range(0, len(remaining), SLICE):
            yield [listings[market] for market in remaining[start : start + SLICE] if market in listings]
            await asyncio.sleep(0)

    @contextlib.asynccontextmanager
    async def _my_turn(self) -> AsyncIterator[None]:
        if self._waiting >= MAX_WAITING:
            raise RequestError(OVER_LIMIT, "too many searches are waiting; try again shortly")
        self._waiting += 1
        try:
            async with self._turn:
                yield
        finally:
            self._waiting -= 1


def _mentions(listing: Listing, words: list[str]) -> bool:
    if not words:
        return True
    record = listing.record
    text = f"{record.slug} {record.question} {record.event or ''} {record.series or ''}".lower()
    return all(word in text for word in words)
