"""Every known market, the ways to find one, and the members of each neg-risk event."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice

from polybus.exchange.catalogue import EventListing, Listing, Name
from polybus.wire.market import Basket, Market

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


REREAD_SECS = 1800


@dataclass(frozen=True, slots=True)
class _Members:
    """As the event's own row gave them. Market listings cannot prove that none is missing."""

    contenders: tuple[str, ...] = ()
    unnamed: int = 0
    """Others that may yet win."""
    exhaustive: bool = False
    read_at: float = 0


class Baskets:
    """The members of each neg-risk event. Strategies stake money on `Basket.complete`, so it must be proved."""

    def __init__(self, index: Index) -> None:
        self._index = index
        self._members: dict[str, _Members] = {}
        self._facts: dict[str, Basket] = {}
        self._wanted: dict[str, str | None] = {}

    def is_read(self, basket: str) -> bool:
        return basket in self._members

    def facts(self, basket: str) -> Basket:
        if basket not in self._members:
            return Basket(basket)
        if basket not in self._facts:
            self._facts[basket] = self._compute(basket)
        return self._facts[basket]

    def want(self, listing: Listing) -> None:
        """Have the list of this market's basket read, or read again."""
        if basket := listing.record.basket:
            self._wanted[basket.id] = listing.record.event or self._wanted.get(basket.id)

    def reread(self, listing: Listing) -> None:
        """The market has come or ended, so a list that was read before is out of date."""
        if listing.record.basket and self.is_read(listing.record.basket.id):
            self.want(listing)

    def want_if_old(self, listing: Listing, now: float) -> None:
        members = self._members.get(listing.record.basket.id) if listing.record.basket else None
        if members is None or now - members.read_at > REREAD_SECS:
            self.want(listing)

    def wanted(self, most: int) -> dict[str, str | None]:
        """Baskets and their events' slugs, in the order of asking, which at a cold start is by volume."""
        return dict(islice(self._wanted.items(), most))

    def requeue(self, baskets: Iterable[str]) -> None:
        for basket in baskets:
            self._wanted[basket] = self._wanted.pop(basket)

    def read(self, basket: str, event: EventListing | None, now: float) -> None:
        """`event` is None if the catalogue has no such row."""
        self._wanted.pop(basket, None)
        self._facts.pop(basket, None)
        if basket not in self._index.baskets:
            return
        listings = event.listings if event else []
        ours = [each for each in listings if each.record.basket and each.record.basket.id == basket]
        if event is None or not ours:
            self._members[basket] = _Members(read_at=now)
            return
        contenders = tuple(dict.fromkeys(each.record.market for each in ours if not each.lost))
        undecided = not any(each.ended and not each.lost for each in ours)
        whole = len(ours) == len(listings) and not event.unreadable
        self._members[basket] = _Members(contenders, event.unreadable, event.exhaustive and whole and undecided, now)

    def restore(self, basket: Basket, members: Iterable[Listing]) -> None:
        """Use what the previous leader stored, until the list has been read again."""
        contenders = tuple(each.record.market for each in members if not each.lost) if basket.size else ()
        unnamed = max(0, basket.size - len(contenders))
        self._members[basket.id] = _Members(contenders, unnamed, basket.complete)
        self._facts.pop(basket.id, None)

    def retire(self, ended: Listing) -> None:
        """Keep the consequence of a member's end, since its listing is about to be forgotten."""
        if (basket := ended.record.basket) and (members := self._members.get(basket.id)):
            others = tuple(market for market in members.contenders if market != ended.record.market)
            changed = replace(members, contenders=others) if ended.lost else replace(members, exhaustive=False)
            self._members[basket.id] = changed

    def changed(self, basket: str) -> None:
        """A member has come, gone or ended."""
        self._facts.pop(basket, None)
        if basket not in self._index.baskets:
            self._members.pop(basket, None)
            self._wanted.pop(basket, None)

    def _compute(self, basket: str) -> Basket:
        members = self._members[basket]
        if not members.contenders:
            return Basket(basket)
        known = [self._index.listings[market] for market in self._index.baskets.get(basket, ())]
        lost = {each.record.market for each in known if each.lost}
        unexpected = {each.record.market for each in known}.difference(members.contenders, lost)
        size = len(set(members.contenders) - lost) + len(unexpected) + members.unnamed
        undecided = not any(each.ended and not each.lost for each in known)
        return Basket(basket, size, members.exhaustive and undecided and not unexpected)
