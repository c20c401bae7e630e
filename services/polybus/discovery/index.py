"""Every known market, and the ways to find one."""

from collections.abc import Iterator

from polybus.exchange.catalogue import Listing, Name
from polybus.wire.market import Market

Groups = dict[str, tuple[str, ...]]


class Index:
    """It holds a quarter of a million markets, so it adds nothing to a listing but references."""

    def __init__(self) -> None:
        self.listings: dict[str, Listing] = {}
        self.events: Groups = {}
        self.series: Groups = {}
        self.baskets: Groups = {}
        self._slugs: dict[str, str] = {}
        self._tokens: dict[str, str] = {}

    def put(self, listing: Listing) -> None:
        record, old = listing.record, self.listings.get(listing.record.market)
        self.listings[record.market] = listing
        if old is not None and old.record is record:
            return
        if old is not None:
            self._unlink(old.record)
        self._slugs[record.slug] = record.market
        for token in record.tokens:
            self._tokens[token] = record.market
        for groups, key in self._groups(record):
            groups[key] = (*groups.get(key, ()), record.market)

    def remove(self, market: str) -> None:
        self._unlink(self.listings.pop(market).record)

    def find(self, name: Name) -> Listing | None:
        """By `id`, `token` or `slug`."""
        if name.kind == "id":
            return self.listings.get(name.value)
        names = {"token": self._tokens, "slug": self._slugs}.get(name.kind, {})
        return self.listings.get(names.get(name.value, ""))

    def open_in(self, groups: Groups, key: str) -> list[Listing]:
        return [listing for market in groups.get(key, ()) if not (listing := self.listings[market]).ended]

    def _unlink(self, record: Market) -> None:
        for names, name in ((self._slugs, record.slug), *((self._tokens, token) for token in record.tokens)):
            if names.get(name) == record.market:
                del names[name]
        for groups, key in self._groups(record):
            groups[key] = tuple(market for market in groups[key] if market != record.market)
            if not groups[key]:
                del groups[key]

    def _groups(self, record: Market) -> Iterator[tuple[Groups, str]]:
        if record.event:
            yield self.events, record.event
        if record.parent_event:
            yield self.events, record.parent_event
        if record.series:
            yield self.series, record.series
        if record.basket:
            yield self.baskets, record.basket.id
