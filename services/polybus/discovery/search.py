"""Searches the inventory, a slice at a time, so that a large catalogue never delays a heartbeat."""

import asyncio
import contextlib
import heapq
import math
import re
import time
from collections.abc import AsyncGenerator, Iterable
from difflib import get_close_matches
from typing import NamedTuple

import msgspec

from polybus.discovery.candidates import CandidateList
from polybus.discovery.inventory import Inventory
from polybus.exchange.catalogue import Catalogue, Listing
from polybus.wire.catalogue import PENDING, SUBSCRIBED, Kind, MarketPage, MarketRow, SearchRequest
from polybus.wire.errors import OVER_LIMIT, RequestError

SLICE = 2000
MAX_WAITING = 16
MAX_WORDS = 20
KEEP_SECS = 60
"""How long the later pages of a search come from the same result as its first."""
KEPT_RESULTS = 4
NEAR_MATCHES = 3
NEAR_SECS = 0.6
"""A refusal must come before its requester gives up. The most traded markets were met first, and are tried first."""
_FRAGMENT = 4
_LIKELIEST = 200
_ENVELOPE_BYTES = 200


class _Result(NamedTuple):
    markets: list[str]
    started: float
    ended: float

    def serves(self, request: SearchRequest) -> bool:
        """A first page is as fresh as a new search could make it."""
        return time.monotonic() - self.ended < (KEEP_SECS if request.offset else self.ended - self.started)


class Search:
    """One search runs at a time, and few may wait."""

    def __init__(self, catalogue: Catalogue, inventory: Inventory, candidate_list: CandidateList) -> None:
        self._catalogue, self._inventory, self._candidate_list = catalogue, inventory, candidate_list
        self._turn = asyncio.Lock()
        self._slots = asyncio.Semaphore(MAX_WAITING)
        self._results: dict[tuple[object, ...], asyncio.Task[_Result]] = {}

    async def page(self, request: SearchRequest, max_bytes: int) -> MarketPage:
        found = await self._shared(request)
        rows, taken = self._rows(found[request.offset : request.offset + request.limit], max_bytes)
        end = request.offset + taken
        return MarketPage(rows, len(found), end if end < len(found) else None, not self._inventory.scanned)

    async def near_matches(self, text: str, kind: Kind) -> list[str]:
        """Names of that kind that are spelled much like `text`. A `market` may be an event or a series too."""
        text, index = text.lower()[:200], self._inventory.index
        fragments = {text[start : start + _FRAGMENT] for start in range(0, max(1, len(text) - _FRAGMENT + 1), 2)}
        shared = re.compile("|".join(map(re.escape, sorted(fragments)))).findall
        likeliest: list[tuple[int, int, str]] = []
        deadline = time.monotonic() + NEAR_SECS
        async with contextlib.aclosing(self._slices(() if kind == "series" else index.listings)) as slices:
            async for listings in slices:
                names = {each.record.event for each in listings if each.record.event}
                if kind == "market":
                    names.update(each.record.slug for each in listings)
                alike = (name for name in names if len(text) <= 2 * len(name) <= 6 * len(text))
                scored = ((len(shared(name)), -abs(len(name) - len(text)), name) for name in alike)
                likeliest = heapq.nlargest(_LIKELIEST, {*likeliest, *scored})
                if time.monotonic() > deadline:
                    break
        series = () if kind == "event" else index.series
        return get_close_matches(text, {*(name for *_, name in likeliest), *series}, NEAR_MATCHES, 0.5)

    async def _shared(self, request: SearchRequest) -> list[str]:
        """A search outlives a requester who gives up, so that asking again gets its result and adds no work."""
        key = request.query, request.state, request.followed
        task = self._results.pop(key, None)
        if task is None or (task.done() and (task.exception() or not task.result().serves(request))):
            task = asyncio.create_task(self._find(request))
        self._results[key] = task
        for old in [each for each, kept in self._results.items() if kept.done()][:-KEPT_RESULTS]:
            self._results.pop(old).exception()
        return (await asyncio.shield(task)).markets

    def _rows(self, markets: list[str], max_bytes: int) -> tuple[list[MarketRow], int]:
        self._inventory.recompute(time.time())
        rows, room = list[MarketRow](), max_bytes - _ENVELOPE_BYTES
        for taken, market in enumerate(markets):
            if listing := self._inventory.index.listings.get(market):
                row = self._candidate_list.row(listing)
                room -= len(msgspec.json.encode(row)) + 1
                if room < 0 and rows:
                    return rows, taken
                rows.append(row)
        return rows, len(markets)

    async def _find(self, request: SearchRequest) -> _Result:
        inventory, started = self._inventory, time.monotonic()
        named = self._named(request.query)
        words = [] if named else request.query.lower().split()[:MAX_WORDS]
        scope = inventory.subscribed if request.state == SUBSCRIBED else inventory.index.listings
        tiers: tuple[dict[str, float], ...] = ({}, {}, {})
        if self._slots.locked():
            raise RequestError(OVER_LIMIT, "too many searches are waiting; try again shortly")
        async with self._slots, self._turn:
            inventory.recompute(time.time())
            async for listings in self._slices(named or (inventory.follows.markets if request.followed else scope)):
                for listing in _mentioning(listings, words):
                    tier, order, state = self._place(listing)
                    market = listing.record.market
                    if request.state in (None, state) and (not request.followed or market in inventory.follows.markets):
                        tiers[tier][market] = order
        markets = [market for tier in tiers for market in sorted(tier, key=tier.__getitem__)]
        return _Result(markets, started, time.monotonic())

    def _named(self, query: str) -> list[str]:
        """An id, a token or a URL names markets outright. Anything else that is a slug also matches as a word."""
        index = self._inventory.index
        for name in self._catalogue.meanings(query, "market") if query.strip() else ():
            if name.kind in ("slug", "event", "series") and name.value.lower() == query.strip().lower():
                continue
            if listing := index.find(name):
                return [listing.record.market]
            if members := {"event": index.events, "series": index.series}.get(name.kind, {}).get(name.value):
                return list(members)
        return []

    def _place(self, listing: Listing) -> tuple[int, float, str]:
        """Its tier, its order within that, and its state."""
        inventory, record = self._inventory, listing.record
        unit, followed = inventory.ranking.unit(listing), record.market in inventory.follows.markets
        order = -math.inf if followed else unit.negated_score if unit else 0
        if record.market in inventory.subscribed and not listing.ended:
            return 0, order, SUBSCRIBED
        return (1, order, PENDING) if unit or followed else (2, -listing.volume_24h or 0, record.state)

    async def _slices(self, markets: Iterable[str]) -> AsyncGenerator[list[Listing], None]:
        listings, remaining = self._inventory.index.listings, list(markets)
        for start in range(0, len(remaining), SLICE):
            yield [listings[market] for market in remaining[start : start + SLICE] if market in listings]
            await asyncio.sleep(0)


def _mentioning(listings: list[Listing], words: list[str]) -> list[Listing]:
    for word in words:
        listings = [
            each
            for each in listings
            if word in f"{(record := each.record).slug} {record.question} {record.event or ''} {record.group}".lower()
        ]
    return listings
