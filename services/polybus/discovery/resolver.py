"""Finds what a user's name for a market, event or series stands for."""

import time
from typing import NamedTuple

from polybus.discovery.crawler import Crawler
from polybus.discovery.inventory import Inventory
from polybus.discovery.search import Search
from polybus.exchange.catalogue import Authority, Catalogue, CatalogueError, Listing, Name
from polybus.wire.catalogue import Kind
from polybus.wire.errors import OVER_LIMIT, UNKNOWN_MARKET, RequestError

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
        self._look_ups = 0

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
        if self._look_ups >= MAX_LOOK_UPS:
            raise RequestError(OVER_LIMIT, "too many names are being looked up; try again shortly")
        self._look_ups += 1
        try:
            for name in names:
                if found := await self._remote(name, kind):
                    return found
        except CatalogueError:
            if not (known := self.known(text, kind)):
                raise
            return known[0]
        finally:
            self._look_ups -= 1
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
