"""Answers to the requests that discovery serves."""

import time
from collections.abc import Awaitable, Callable

from msgspec.structs import asdict

from polybus.discovery.inventory import Inventory
from polybus.discovery.resolver import Resolved, Resolver
from polybus.discovery.shortlist import Shortlist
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
from polybus.wire.errors import BAD_REQUEST, NOT_READY, RequestError
from polybus.wire.ids import canonical_id
from polybus.wire.subjects import group_name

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


class Answers:
    """`save` writes the follows to Redis at once, and says whether it could."""

    def __init__(
        self, inventory: Inventory, shortlist: Shortlist, resolver: Resolver, save: Callable[[], Awaitable[bool]]
    ) -> None:
        self._inventory, self._shortlist, self._resolver, self._save = inventory, shortlist, resolver, save

    async def market(self, request: MarketRequest) -> Found:
        found = await self._resolver.resolve(*_asked(request))
        self._inventory.settle(time.time())
        record, index = self._shortlist.record, self._inventory.index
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
        markets = [self._shortlist.record(listing) for listing in covered]
        group = group_name(found.name)
        if markets and all(record.group != group for record in markets):
            group = markets[0].group
        return Following(found.kind, found.name, group, follow.owner, follow.expires_ms, markets)

    async def unfollow(self, request: UnfollowRequest) -> Unfollowed:
        _check_owner(request.owner)
        text, kind = _asked(request)
        follows = self._inventory.follows
        if not (mine := self._mine(text, kind, request.owner)):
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
        inventory.settle(now)
        if found.kind != "series" and not inventory.follows.covers((found.kind, found.name), 1000 * now):
            raise RequestError(BAD_REQUEST, f"{asked[:200]!r} has ended, or has no market that can be traded")
        expires_ms = None if ttl_secs is None else int(1000 * (now + ttl_secs))
        follow = Follow(found.kind, found.name, owner, asked, inventory.source or "", expires_ms)
        inventory.follows.check_room(follow, 1000 * now, batch and f"{owner} {batch}")
        return follow

    def _mine(self, text: str, kind: Kind, owner: str) -> Follow | None:
        """Needs no catalogue, so that a follow can be ended even after its market has vanished."""
        follows = self._inventory.follows
        for found in self._resolver.known(text, kind):
            if follow := follows.owners.get((found.kind, found.name), {}).get(owner):
                return follow
        owned = (each for each in follows.rows.values() if each.owner == owner and kind in ("market", each.kind))
        return next((each for each in owned if text == each.asked or canonical_id(text) == each.name), None)
