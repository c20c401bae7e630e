"""The follows that `[follow]` asks for."""

import time
from collections.abc import Iterator
from itertools import chain

from polybus.discovery.inventory import Inventory
from polybus.discovery.requests import CONFIG_OWNER, MarketRequests, Resolver
from polybus.exchange.catalogue import CatalogueError
from polybus.registry.records import Follow
from polybus.runtime.config.selection import FollowSettings
from polybus.runtime.log import Log
from polybus.wire.catalogue import Kind
from polybus.wire.errors import BAD_REQUEST, OVER_LIMIT, UNKNOWN_MARKET, RequestError

RETRY_SECS = 30

log = Log(__name__)


class ConfiguredFollows:
    """A name that is refused stops nothing: it shows in health, and is tried again, since it may be listed later."""

    def __init__(
        self, settings: FollowSettings, inventory: Inventory, resolver: Resolver, requests: MarketRequests
    ) -> None:
        lists: dict[Kind, tuple[str, ...]] = {
            "series": settings.series,
            "market": settings.markets,
            "event": settings.events,
        }
        self.refused: dict[str, str] = {}
        """Names and the reasons."""
        self._names = {(text, kind): None for kind, texts in lists.items() for text in texts if text}
        self._explained: dict[str, str] = {}
        """Refusals whose near matches came from the whole catalogue, and need not be sought again."""
        self._without_room: dict[tuple[str, Kind], None] = {}
        self._shortage: str | None = None
        """The one message for all of those."""
        self._untried = dict(self._names)
        self._retry_at: dict[tuple[str, Kind], float] = {}
        self._inventory, self._resolver, self._requests = inventory, resolver, requests

    @property
    def untried(self) -> list[str]:
        return [text for text, _ in self._untried]

    def alerts(self) -> list[str]:
        no_room = {text for text, _ in self._without_room}
        others = [f"cannot follow {text[:200]!r}: {why}" for text, why in self.refused.items() if text not in no_room]
        return [self._shortage, *others] if self._shortage else others

    def still_asks_for(self, follow: Follow) -> bool:
        """Whether a stored follow outlives a restart."""
        return follow.owner != CONFIG_OWNER or any(follow.asked == text for text, _ in self._names)

    async def look_up(self) -> None:
        """Raises `CatalogueError`, and begins with the other names the next time."""
        due = [*self._untried, *(name for name, at in self._retry_at.items() if at <= time.monotonic())]
        # The last refusal has the total, so one name without room is tried again after the others.
        for name in chain(due, self._last_without_room() if due else ()):
            try:
                refusal = await self._follow(*name)
            except CatalogueError:
                if name in self._untried:
                    self._untried[name] = self._untried.pop(name)
                else:
                    self._retry_at[name] = time.monotonic() + RETRY_SECS
                raise
            self._untried.pop(name, None)
            if refusal:
                self.refused[name[0]], self._retry_at[name] = refusal, time.monotonic() + RETRY_SECS
            else:
                self.refused.pop(name[0], None)
                self._retry_at.pop(name, None)
        if due:
            self._note_shortage()

    def _last_without_room(self) -> Iterator[tuple[str, Kind]]:
        yield from list(self._without_room)[-1:]

    def _note_shortage(self) -> None:
        shortage = None
        for text, _ in self._last_without_room():
            shortage = f"cannot follow {len(self._without_room)} of the names in [follow]: {self.refused[text]}"
            if shortage != self._shortage:
                log.warning("cannot follow every name in the configuration", cause=shortage)
        self._shortage = shortage

    async def _follow(self, text: str, kind: Kind) -> str | None:
        suggest, scanned = text not in self._explained, self._inventory.scanned
        try:
            found = await self._resolver.resolve(text, kind, suggest=suggest)
            self._inventory.follows.add(self._requests.admit(found, text, CONFIG_OWNER, batch="file"))
        except RequestError as error:
            self._without_room.pop((text, kind), None)
            if error.code == OVER_LIMIT:
                self._without_room[text, kind] = None
                return str(error)
            if error.code == UNKNOWN_MARKET and scanned:
                why = self._explained.setdefault(text, str(error))
            else:
                why = str(error)
            if self.refused.get(text) != why:
                log.warning("cannot follow a name in the configuration", name=text, cause=why)
            return None if error.code == BAD_REQUEST else why  # to have ended is no fault
        self._without_room.pop((text, kind), None)
        return None
