"""Finds what a user's name stands for, and answers the requests to get, follow and unfollow it."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from msgspec.structs import asdict

from polybus.discovery.candidates import CandidateList
from polybus.discovery.crawler import Crawler
from polybus.discovery.inventory import Inventory
from polybus.discovery.search import Search
from polybus.exchange.catalogue import Authority, Catalogue, CatalogueError, Listing, Name
from polybus.registry.records import Follow
from polybus.wire.catalogue import (
    EventReply,
    Following,
    FollowRequest,
    Found,
    Kind,
    MarketReply,
    MarketRequest,
    SeriesReply,
    Unfollowed,
    UnfollowRequest,
)
from polybus.wire.errors import BAD_REQUEST, NOT_READY, OVER_LIMIT, UNKNOWN_MARKET, RequestError
from polybus.wire.ids import canonical_id
from polybus.wire.subjects import group_name

MAX_LOOK_UPS = 32
"""At once. They share the catalogue's rate limit with the scans."""


class Resolved(NamedTuple):
    kind: Kind
    name: str
    listing: Listing | None = None
    """For a market. One that closed before we knew it is in no index."""


class Resolver:
    """Looks in the inventory first, and then asks the catalogue, which may raise `CatalogueError`."""

    def __init__(self, catalogue: Catalogue, inventory: Inventory, crawler: Crawler, search: Search) -> None:
        self._catalogue, self._inventory, self._crawler, self._search = catalogue, inventory, crawler, search
        self._slots = asyncio.Semaphore(MAX_LOOK_UPS)

    def known(self, text: str, kind: Kind) -> list[Resolved]:
        """Every meaning that needs no request, the likeliest first."""
        return [found for name in self._catalogue.meanings(text, kind) if (found := self._local(name, kind))]

    async def resolve(self, text: str, kind: Kind, *, suggest: bool = True) -> Resolved:
        """Near matches for an unknown name cost a pass over the catalogue; `suggest` says whether to offer them."""
        names = self._catalogue.meanings(text, kind)
        for name in names:
            if found := self._local(name, kind):
                if name.kind != "event" and self._is_whole(found):
                    return found
                break
        if self._slots.locked():
            raise RequestError(OVER_LIMIT, "too many names are being looked up; try again shortly")
        try:
            async with self._slots:
                for name in names:
                    if found := await self._remote(name, kind):
                        return found
        except CatalogueError:
            if not (known := self.known(text, kind)):
                raise
            return known[0]
        is_spelled = bool(names) and names[0].kind not in ("id", "token")
        near = await self._search.near_matches(names[0].value, kind) if suggest and is_spelled else []
        what = "market, event or series" if kind == "market" else kind
        hint = f"; did you mean {', '.join(map(repr, near))}?" if near else ""
        raise RequestError(UNKNOWN_MARKET, f"no {what} is called {text[:200]!r}{hint}")

    def windows(self, series: str) -> tuple[Listing | None, Listing | None]:
        """The one that is open, and the one after it."""
        index, now_ms = self._inventory.index, 1000 * time.time()
        ahead = [each for each in index.open_in(index.series, series) if (each.record.end_ms or 0) > now_ms]
        ahead.sort(key=lambda window: window.record.start_ms or 0)
        current = next((each for each in ahead if (each.record.start_ms or 0) <= now_ms), None)
        return current, next((each for each in ahead if (each.record.start_ms or 0) > now_ms), None)

    def _is_whole(self, found: Resolved) -> bool:
        if found.listing is None:
            return all(self.windows(found.name))
        if found.listing.authority == Authority.ROW:  # such a result may have been corrected since
            return False
        return not found.listing.ended or found.listing.record.final  # it can close before its result is final

    def _local(self, name: Name, asked: Kind) -> Resolved | None:
        index = self._inventory.index
        if name.kind == "series":
            return Resolved("series", name.value) if name.value in index.series else None
        if name.kind != "event":
            listing = index.find(name)
            return Resolved("market", listing.record.market, listing) if listing else None
        if not (members := index.events.get(name.value)):
            return None
        # A page with one market is that market. A window's subjects are its series', not its event's.
        only = index.listings[members[0]] if len(members) == 1 else None
        if only and (only.record.series or (asked == "market" and not only.record.basket)):
            return Resolved("market", members[0], only)
        return Resolved("event", name.value)

    async def _remote(self, name: Name, asked: Kind) -> Resolved | None:
        if name.kind == "series":
            await self._crawler.read_windows(name.value, 0, most=2)
        elif name.kind == "event":  # always: a scan may have met only some of its markets
            if await self._crawler.read_events([name.value]):
                return self._local(name, asked) or Resolved("event", name.value)
        elif listing := await self._catalogue.find(name):
            self._inventory.learn([listing], time.time())
            market = listing.record.market
            return Resolved("market", market, self._inventory.index.listings.get(market, listing))
        return self._local(name, asked)


CONFIG_OWNER = "config"


def _asked(request: MarketRequest) -> tuple[str, Kind]:
    names: dict[Kind, str | None] = {"market": request.market, "event": request.event, "series": request.series}
    given = [(text.strip(), kind) for kind, text in names.items() if text and text.strip()]
    if len(given) != 1:
        raise RequestError(BAD_REQUEST, 'name exactly one of "market", "event" and "series"')
    return given[0]


def _check_owner(owner: str) -> None:
    if owner == CONFIG_OWNER:
        raise RequestError(BAD_REQUEST, f"the owner {CONFIG_OWNER!r} is kept for [follow] in the configuration")


class MarketRequests:
    """`save` writes the follows to Redis at once, and says whether it could."""

    def __init__(
        self,
        inventory: Inventory,
        candidate_list: CandidateList,
        resolver: Resolver,
        save: Callable[[], Awaitable[bool]],
    ) -> None:
        self._inventory, self._candidate_list, self._resolver, self._save = inventory, candidate_list, resolver, save

    async def market(self, request: MarketRequest) -> Found:
        found = await self._resolver.resolve(*_asked(request))
        self._inventory.recompute(time.time())
        record, index = self._candidate_list.record, self._inventory.index
        if found.listing:
            return MarketReply(**asdict(record(found.listing)))
        if found.kind == "event":
            markets = [record(each) for each in index.open_in(index.events, found.name)]
            return EventReply(found.name, group_name(found.name), markets)
        current, following = (record(each) if each else None for each in self._resolver.windows(found.name))
        return SeriesReply(found.name, group_name(found.name), current, following)

    async def follow(self, request: FollowRequest) -> Following:
        _check_owner(request.owner)
        text, kind = _asked(request)
        found, follows = await self._resolver.resolve(text, kind), self._inventory.follows
        follow = self.admit(found, text, request.owner, request.ttl_secs, request.batch)
        before = follows.rows.get(follow.key)
        follows.add(follow)
        if not await self._save():
            follows.remove(follow)
            if before:
                follows.add(before)
            raise RequestError(NOT_READY, "cannot reach Redis, so the follow was not taken")
        covered = follows.covers((found.kind, found.name), 1000 * time.time())
        markets = [self._candidate_list.record(listing) for listing in covered]
        group = group_name(found.name)
        if markets and all(record.group != group for record in markets):
            group = markets[0].group
        return Following(found.kind, found.name, group, follow.owner, follow.expires_ms, markets)

    async def unfollow(self, request: UnfollowRequest) -> Unfollowed:
        _check_owner(request.owner)
        text, kind = _asked(request)
        follows = self._inventory.follows
        if not (mine := self._own_follow(text, kind, request.owner)):
            found = await self._resolver.resolve(text, kind)
            owners = follows.owners.get((found.kind, found.name), {})
            if not (mine := owners.get(request.owner)):
                return Unfollowed(found.kind, found.name, request.owner, False, sorted(owners))
        follows.remove(mine)
        if not await self._save():
            follows.add(mine)
            raise RequestError(NOT_READY, "cannot reach Redis, so the follow still stands")
        others = sorted(follows.owners.get((mine.kind, mine.name), ()))
        return Unfollowed(mine.kind, mine.name, request.owner, True, others)

    def admit(
        self, found: Resolved, asked: str, owner: str, ttl_secs: float | None = None, batch: str | None = None
    ) -> Follow:
        """The follow to add, unless it must be refused."""
        inventory, now = self._inventory, time.time()
        inventory.recompute(now)
        if found.kind != "series" and not inventory.follows.covers((found.kind, found.name), 1000 * now):
            raise RequestError(BAD_REQUEST, f"{asked[:200]!r} has ended, or has no market that can be traded")
        expires_ms = None if ttl_secs is None else int(1000 * (now + ttl_secs))
        follow = Follow(found.kind, found.name, owner, asked, inventory.source or "", expires_ms)
        inventory.follows.check_room(follow, 1000 * now, batch and f"{owner} {batch}")
        return follow

    def _own_follow(self, text: str, kind: Kind, owner: str) -> Follow | None:
        """Needs no catalogue, so that a follow can be ended even after its market has vanished."""
        follows = self._inventory.follows
        for found in self._resolver.known(text, kind):
            if follow := follows.owners.get((found.kind, found.name), {}).get(owner):
                return follow
        owned = (each for each in follows.rows.values() if each.owner == owner and kind in ("market", each.kind))
        return next((each for each in owned if text == each.asked or canonical_id(text) == each.name), None)
