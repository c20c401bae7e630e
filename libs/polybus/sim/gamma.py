"""Gamma, the catalogue's HTTP API."""

import copy
import heapq
import itertools
from bisect import bisect_right
from collections.abc import Iterable, Iterator

import msgspec

from polybus.sim import reply, rows
from polybus.sim.catalogue import Catalogue
from polybus.sim.faults import Faults
from polybus.sim.floor import Floor, resting_book
from polybus.sim.listing import Event, Market
from polybus.sim.meter import Meter
from polybus.sim.query import Entry, Query, cursor
from polybus.sim.reply import Reply
from polybus.sim.rows import Row
from polybus.sim.timeline import Timeline

MAX_OFFSET = 2000


class Gamma:
    """Answers a path and a query string."""

    def __init__(self, timeline: Timeline, catalogue: Catalogue, floor: Floor, faults: Faults, meter: Meter) -> None:
        self._timeline = timeline
        self._catalogue = catalogue
        self._floor = floor
        self._faults = faults
        self._meter = meter
        self._sorted: dict[tuple[str, str, bool], list[Entry]] = {}
        self._revision = -1

    def get(self, path: str, query: str = "") -> Reply:
        table, _, rest = path.strip("/").partition("/")
        if table not in ("markets", "events"):
            return reply.error(404, "not found")
        self._meter.count(table)
        if failing := self._faults.strike("gamma_error"):
            return reply.failure(failing.fault.status)
        if rest not in ("", "keyset"):
            return self._single(table, rest)
        try:
            parsed = Query.parse(query)
        except ValueError as problem:
            return reply.error(422, str(problem))
        if self._faults.strike("ignore_filters"):
            parsed = parsed.unfiltered()
        return self._keyset(table, parsed) if rest else self._by_offset(table, parsed)

    def freeze_rows(self, markets: Iterable[Market]) -> dict[str, str]:
        """What a cache would hold of these markets now."""
        return {
            market.id: msgspec.json.encode(self._market_row(market, with_event=True)).decode() for market in markets
        }

    def _single(self, table: str, rest: str) -> Reply:
        name = rest.removeprefix("slug/")
        entry = self._find(table, name)
        if entry is None or name != (str(entry.number) if name == rest else entry.slug) or not self._is_known(entry):
            return reply.error(404, "not found")
        return reply.ok(self._row(entry))

    def _keyset(self, table: str, query: Query) -> Reply:
        if query.offset:
            return reply.error(422, "offset is not allowed on keyset endpoints")
        entries = list(itertools.islice(self._entries(table, query), query.limit + 1))
        page = entries[: query.limit]
        body: Row = {table: self._rows(page)}
        if page and self._faults.strike("repeat_cursor"):
            body["next_cursor"] = cursor(query.after or query.key(page[-1]))
        elif len(entries) > query.limit:
            body["next_cursor"] = cursor(query.key(page[-1]))
        return reply.ok(body)

    def _by_offset(self, table: str, query: Query) -> Reply:
        if query.offset > MAX_OFFSET:
            return reply.error(422, "offset too large, use the keyset endpoint")
        page = itertools.islice(self._entries(table, query), query.offset, query.offset + query.limit)
        return reply.ok(self._rows(list(page)))

    def _entries(self, table: str, query: Query) -> Iterator[Entry]:
        tail: Iterable[Entry] = ()
        if query.names:
            found = (self._find(table, name) for name in next(iter(query.names.values())))
            listed = sorted({entry.number: entry for entry in found if entry}.values(), key=query.key)
        else:
            listed = self._in_order(table, query)
            markets = map(self._catalogue.tail.market, query.tail_numbers(self._catalogue.tail))
            tail = markets if table == "markets" else (market.event for market in markets)
        start = 0 if query.after is None else bisect_right(listed, query.after, key=query.key)
        admitted = (entry for entry in listed[start:] if self._shows(entry, query))
        return iter(heapq.merge(admitted, tail, key=query.key))

    def _shows(self, entry: Entry, query: Query) -> bool:
        if not self._is_known(entry):
            return False
        if entry.closed and isinstance(entry, Market) and self._cached(entry):
            entry = copy.copy(entry)
            entry.closed = False
        return query.admits(entry)

    def _in_order(self, table: str, query: Query) -> list[Entry]:
        if self._revision != self._catalogue.revision:
            self._revision = self._catalogue.revision
            self._sorted.clear()
        order = table, query.order, query.ascending
        if order not in self._sorted:
            events = self._catalogue.events.values()
            markets = (market for event in events for market in event.markets + event.placeholders)
            entries: Iterable[Entry] = events if table == "events" else markets
            self._sorted[order] = sorted(entries, key=query.key)
        return self._sorted[order]

    def _find(self, table: str, name: str) -> Entry | None:
        market = self._catalogue.find(name)
        if table == "markets":
            return market
        return self._catalogue.find_event(name) or (market.event if market else None)

    def _is_known(self, entry: Entry) -> bool:
        if isinstance(entry, Event):
            return entry.markets[0].listed_ms <= self._timeline.now
        hidden = entry.event.series and self._faults.strike("series_only_in_events")
        return entry.listed_ms <= self._timeline.now and not hidden

    def _rows(self, page: list[Entry]) -> list[Row]:
        listed = [self._row(entry) for entry in page]
        if page and isinstance(page[0], Market) and self._faults.strike("odd_rows"):
            listed[1:1] = rows.odd_rows(listed[0], self._catalogue.seed)
        if page and isinstance(page[0], Event) and self._faults.strike("thin_events"):
            for row in listed:
                row["markets"] = row["markets"][1:] or row["markets"]
        return listed

    def _row(self, entry: Entry) -> Row:
        if isinstance(entry, Market):
            return self._market_row(entry, with_event=True)
        return rows.event_row(entry) | {
            "markets": [self._market_row(each) for each in entry.markets + entry.placeholders]
        }

    def _market_row(self, market: Market, *, with_event: bool = False) -> Row:
        if cached := self._cached(market):
            row = msgspec.json.decode(cached, type=Row)
            return {name: value for name, value in row.items() if with_event or name != "events"}
        in_tail = market.number in self._catalogue.tail.numbers
        book = resting_book(market) if in_tail else self._floor.books.get(market.id)
        row = rows.market_row(market, book, self._catalogue.seed)
        return row | {"events": [rows.event_row(market.event)]} if with_event else row

    def _cached(self, market: Market) -> str | None:
        stale = self._faults.strike("stale_rows", market=market.id)
        return stale.kept.get(market.id) if stale else None
