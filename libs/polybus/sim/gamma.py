"""Gamma, the catalogue's HTTP API, and its rows."""

import copy
import heapq
import itertools
import json
import time
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from polybus.sim import http
from polybus.sim.book import CENT, MIN_ORDER_SIZE, ONE, PRICE_TEXT, TrueBook
from polybus.sim.catalogue import FIRST_TAIL_NUMBER, SimCatalogue, SimEvent, SimMarket, token_id
from polybus.sim.faults import Faults
from polybus.sim.gamma_query import LIFETIME_VOLUME_DAYS, Entry, Query, cursor
from polybus.sim.http import Reply, RequestCounter
from polybus.sim.matching import MatchingEngine, resting_book
from polybus.sim.prices import TWAP_SECS
from polybus.sim.timeline import Timeline

MAX_OFFSET = 2000
REWARD_ASSET = "0xc011a7e12a19f7b1f670d46f03b03f3342e82dfb"
DESCRIPTION = "A simulated market. Its question, prices and trades are made up."

Row = dict[str, Any]


class SimGamma:
    """Answers a path and a query string."""

    def __init__(
        self,
        timeline: Timeline,
        catalogue: SimCatalogue,
        engine: MatchingEngine,
        faults: Faults,
        requests: RequestCounter,
    ) -> None:
        self._timeline = timeline
        self._catalogue = catalogue
        self._engine = engine
        self._faults = faults
        self._requests = requests
        self._sorted: dict[tuple[str, str, bool], list[Entry]] = {}
        self._revision = -1

    def get(self, path: str, query: str = "") -> Reply:
        table, _, rest = path.strip("/").partition("/")
        if table not in ("markets", "events"):
            return http.error(404, "not found")
        self._requests.count(table)
        if failing := self._faults.trigger("gamma_error"):
            return http.failure(failing.fault.status)
        if rest not in ("", "keyset"):
            return self._single(table, rest)
        try:
            parsed = Query.parse(query)
        except ValueError as problem:
            return http.error(422, str(problem))
        if self._faults.trigger("ignore_filters"):
            parsed = parsed.unfiltered()
        return self._keyset(table, parsed) if rest else self._by_offset(table, parsed)

    def freeze_rows(self, markets: Iterable[SimMarket]) -> dict[str, str]:
        """What a cache would hold of these markets now."""
        return {
            market.id: msgspec.json.encode(self._market_row(market, with_event=True)).decode() for market in markets
        }

    def _single(self, table: str, rest: str) -> Reply:
        name = rest.removeprefix("slug/")
        entry = self._find(table, name)
        if entry is None or name != (str(entry.number) if name == rest else entry.slug) or not self._is_known(entry):
            return http.error(404, "not found")
        return http.ok(self._row(entry))

    def _keyset(self, table: str, query: Query) -> Reply:
        if query.offset:
            return http.error(422, "offset is not allowed on keyset endpoints")
        entries = list(itertools.islice(self._entries(table, query), query.limit + 1))
        page = entries[: query.limit]
        body: Row = {table: self._rows(page)}
        if page and self._faults.trigger("repeat_cursor"):
            body["next_cursor"] = cursor(query.after or query.key(page[-1]))
        elif len(entries) > query.limit:
            body["next_cursor"] = cursor(query.key(page[-1]))
        return http.ok(body)

    def _by_offset(self, table: str, query: Query) -> Reply:
        if query.offset > MAX_OFFSET:
            return http.error(422, "offset too large, use the keyset endpoint")
        page = itertools.islice(self._entries(table, query), query.offset, query.offset + query.limit)
        return http.ok(self._rows(list(page)))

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
        if entry.closed and isinstance(entry, SimMarket) and self._cached(entry):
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
        return self._catalogue.events.get(name) or (market.event if market else None)

    def _is_known(self, entry: Entry) -> bool:
        if isinstance(entry, SimEvent):
            return entry.markets[0].listed_ms <= self._timeline.now
        hidden = entry.event.series and self._faults.trigger("series_only_in_events")
        return entry.listed_ms <= self._timeline.now and not hidden

    def _rows(self, page: list[Entry]) -> list[Row]:
        listed = [self._row(entry) for entry in page]
        if page and isinstance(page[0], SimMarket) and self._faults.trigger("odd_rows"):
            listed[1:1] = odd_rows(listed[0], self._catalogue.seed)
        if page and isinstance(page[0], SimEvent) and self._faults.trigger("thin_events"):
            for row in listed:
                row["markets"] = row["markets"][1:] or row["markets"]
        return listed

    def _row(self, entry: Entry) -> Row:
        if isinstance(entry, SimMarket):
            return self._market_row(entry, with_event=True)
        return event_row(entry) | {"markets": [self._market_row(each) for each in entry.markets + entry.placeholders]}

    def _market_row(self, market: SimMarket, *, with_event: bool = False) -> Row:
        if cached := self._cached(market):
            row = msgspec.json.decode(cached, type=Row)
            return {name: value for name, value in row.items() if with_event or name != "events"}
        in_tail = market.number in self._catalogue.tail.numbers
        book = resting_book(market) if in_tail else self._engine.books.get(market.id)
        row = market_row(market, book, self._catalogue.seed)
        return row | {"events": [event_row(market.event)]} if with_event else row

    def _cached(self, market: SimMarket) -> str | None:
        stale = self._faults.trigger("stale_rows", market=market.id)
        return stale.kept.get(market.id) if stale else None


def market_row(market: SimMarket, book: TrueBook | None, seed: int) -> Row:
    """A market without its `events`. As at the venue, what would be zero or empty is often absent."""
    rate = market.tag.fee_rate
    row: Row = {
        "id": str(market.number),
        "question": market.question,
        "conditionId": market.gamma_id,
        "slug": market.slug,
        "description": DESCRIPTION,
        "simulated": True,
        "startDate": _iso(market.listed_ms),
        "endDate": _iso(market.end_ms),
        "outcomes": json.dumps(market.outcomes),
        "active": not market.placeholder,
        "closed": market.closed,
        "archived": False,
        "acceptingOrders": not market.closed or market.number % 2 == 0,
        "enableOrderBook": True,
        "orderPriceMinTickSize": (book.tick if book else CENT) / ONE,
        "orderMinSize": MIN_ORDER_SIZE,
        "liquidity": str(market.liquidity),
        "liquidityNum": market.liquidity,
        "negRisk": market.neg_risk,
        "negRiskOther": False,
        "feesEnabled": rate is not None,
        **_token_fields(market, seed),
        **_price_fields(market, book),
        **_reward_fields(market),
    }
    if market.volume_24h:
        volume = market.volume_24h * LIFETIME_VOLUME_DAYS
        row |= {"volume24hr": market.volume_24h, "volume": str(volume), "volumeNum": volume}
    if rate is not None:
        row |= {
            "takerBaseFee": 1000,
            "feeSchedule": {"exponent": 1, "rate": rate, "takerOnly": True, "rebateRate": 0.2},
        }
    if market.neg_risk:
        row |= {"negRiskMarketID": market.event.neg_risk_id, "groupItemTitle": market.title}
    if market.event.series:
        coin = market.event.series.partition("-")[0]
        row["cryptoMarketConfig"] = {"asset": coin, "twapEnabled": True, "twapLookbackSeconds": TWAP_SECS}
        row["resolutionSource"] = f"the simulator's {TWAP_SECS} s TWAP of {coin}usd"
    if market.event.start_ms is not None:
        row["eventStartTime"] = _iso(market.event.start_ms)
    if market.event.game_start_ms is not None:
        start = time.gmtime(market.event.game_start_ms // 1000)
        row |= {"clearBookOnStart": True, "gameStartTime": time.strftime("%Y-%m-%d %H:%M:%S+00", start)}
    return row


def event_row(event: SimEvent) -> Row:
    """An event without its `markets`."""
    row: Row = {
        "id": str(event.number),
        "ticker": event.slug,
        "slug": event.slug,
        "title": event.title,
        "description": DESCRIPTION,
        "simulated": True,
        "endDate": _iso(event.end_ms),
        "active": True,
        "closed": event.closed,
        "archived": False,
        "liquidity": event.liquidity,
        "negRisk": event.neg_risk_id is not None,
        "enableNegRisk": event.neg_risk_id is not None,
        "negRiskAugmented": event.augmented,
        "tags": [{"id": str(event.tag.id), "label": event.tag.label, "slug": event.tag.label.lower()}],
    }
    if event.volume_24h:
        row |= {"volume24hr": event.volume_24h, "volume": event.volume_24h * LIFETIME_VOLUME_DAYS}
    if event.neg_risk_id:
        row["negRiskMarketID"] = event.neg_risk_id
    if event.closed and event.price_to_beat and event.final_price:
        row["eventMetadata"] = {"priceToBeat": float(event.price_to_beat), "finalPrice": float(event.final_price)}
    if event.series and event.start_ms is not None:
        slug = event.series.replace("updown", "up-or-down")
        row |= {"seriesSlug": slug, "series": [{"ticker": slug, "slug": slug}], "startTime": _iso(event.start_ms)}
    return row


def odd_rows(row: Row, seed: int) -> list[Row]:
    """Rows that are no tradable market, made from one that is."""
    oddities: list[Row] = [
        *({"clobTokenIds": json.dumps([token_id(seed, 0, index) for index in range(size)])} for size in (0, 3, 5)),
        {"clobTokenIds": "[not json"},
        {"clobTokenIds": None, "outcomes": 7, "endDate": "soon", "volume24hr": "plenty"},
    ]
    return [
        row | {"id": str(index), "conditionId": f"0x{index:064x}", "slug": f"odd-row-{index}", "version": "v1"} | oddity
        for index, oddity in enumerate(oddities, 1)
    ]


def _token_fields(market: SimMarket, seed: int) -> Row:
    """The real tokens in the field that the version names. Some rows have bookless ones in the other."""
    if market.version == "v1" and market.number % 3:
        return {"clobTokenIds": json.dumps(market.tokens)} | ({"version": "v1"} if market.number % 3 == 1 else {})
    bookless = [token_id(seed, market.number, index) for index in (2, 3)]
    clob, positions = (market.tokens, bookless) if market.version == "v1" else (bookless, market.tokens)
    return {"version": market.version, "clobTokenIds": json.dumps(clob), "positionIds": positions}


def _reward_fields(market: SimMarket) -> Row:
    """Markets that never trade have no rewards."""
    if market.placeholder or market.number >= FIRST_TAIL_NUMBER:
        return {}
    size, spread_cents, pool = (50, 4.5, 1000) if market.event.series else (20, 3.5, 100)
    programme = {"id": str(market.number), "conditionId": market.gamma_id, "rewardsAmount": 0, "rewardsDailyRate": pool}
    programme |= {"assetAddress": REWARD_ASSET, "startDate": "2020-01-01", "endDate": "2500-12-31"}
    return {"rewardsMinSize": size, "rewardsMaxSpread": spread_cents, "clobRewards": [programme]}


def _price_fields(market: SimMarket, book: TrueBook | None) -> Row:
    if market.closed and market.winner is not None:
        prices = ["0", "1"] if market.winner else ["1", "0"]
        status = "resolutionStatus" if market.version == "v2" else "umaResolutionStatus"
        return {"outcomePrices": json.dumps(prices), status: "resolved", "spread": 1}
    if book is None:
        return {"spread": 1}
    bid, ask = book.top()
    middle = (bid + ask) // 2
    prices = [PRICE_TEXT[middle], PRICE_TEXT[ONE - middle]]
    return {
        "outcomePrices": json.dumps(prices),
        "bestBid": bid / ONE,
        "bestAsk": ask / ONE,
        "spread": (ask - bid) / ONE,
    }


def _iso(ms: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(ms // 1000))
