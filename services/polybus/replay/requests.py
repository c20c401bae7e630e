"""Answers the requests that a bot makes of a cluster, as of the time that it has reached."""

import asyncio
import re
import threading
import time
from collections.abc import Sequence
from typing import NamedTuple
from urllib.parse import parse_qs

from msgspec.structs import asdict

from polybus.book import Book, BookState
from polybus.recording import Recording, RecordingError
from polybus.recording.playback import Playback
from polybus.replay.history import Moment, ReplayHistory
from polybus.replay.publisher import ReplayPublisher, current_health
from polybus.runtime.bus.connection import Bus
from polybus.runtime.bus.requests import parse_request, serve
from polybus.trading.report import ledger_report
from polybus.wire import catalogue, orders, replay, subjects
from polybus.wire.catalogue import (
    EventReply,
    Factors,
    Following,
    FollowRequest,
    Found,
    MarketPage,
    MarketReply,
    MarketRequest,
    MarketRow,
    SearchRequest,
    SeriesReply,
    Unfollowed,
    UnfollowRequest,
)
from polybus.wire.errors import BAD_REQUEST, NOT_READY, NOT_SUBSCRIBED, UNKNOWN_MARKET, RequestError
from polybus.wire.health import ClusterStatus, GovernorStatus
from polybus.wire.ids import canonical_id, short_id
from polybus.wire.market import Market
from polybus.wire.orders import LedgerReport, LedgerRequest

MAX_PAGE = 200
"""Rows that are sure to fit the default `max_payload` of NATS."""
SEARCH_SECS = 1.0
REQUESTS_PER_SEC = 100_000
_AS_OF = re.compile(rf"{re.escape(replay.AS_OF)}\.([0-9]{{1,16}})\.([0-9]{{1,16}})\.(.+)")
_LISTED: tuple[str, ...] = (
    "market",
    "group",
    "slug",
    "question",
    "event",
    "parent_event",
    "outcomes",
    "series",
    "start_ms",
    "end_ms",
    "clears_at_ms",
    "resolution_source",
)
_LISTED += ("tick_size", "min_order_size", "neg_risk", "fee", "taker_delay_ms", "underlying", "twap_secs")
"""All that is told of a market that has not entered the recording yet."""
_NO_SCORE = Factors(0, 0, 0, 0, 0)


def wanted(request: MarketRequest) -> str:
    """The name in a request. A URL ends in a slug, unless its query selects a market."""
    names = [name for name in (request.market, request.event, request.series) if name]
    if len(names) != 1:
        raise RequestError(BAD_REQUEST, "set exactly one of market, event and series")
    path, _, query = names[0].strip().lower().partition("#")[0].partition("?")
    selected = parse_qs(query).get("marketslug") if request.market else None
    return selected[-1] if selected else canonical_id(path.rstrip("/").rpartition("/")[2])


def find(request: MarketRequest, records: Sequence[Market], now_ms: int) -> Found | None:
    name = wanted(request)
    if request.market:
        for record in records:
            if name in (canonical_id(record.market).lower(), record.slug.lower(), *record.tokens):
                return MarketReply(**asdict(record))
    members = [each for each in records if name in ((each.event or "").lower(), (each.parent_event or "").lower())]
    if not request.series and members:
        return EventReply(name, members[0].group, [record for record in members if _is_open(record)])
    if not request.event and (windows := [record for record in records if record.series == name]):
        ahead = sorted((r for r in windows if (r.end_ms or 0) > now_ms), key=lambda record: record.start_ms or 0)
        current = ahead.pop(0) if ahead and (ahead[0].start_ms or 0) <= now_ms else None
        return SeriesReply(name, windows[0].group, current, ahead[0] if ahead else None)
    return None


def following(request: FollowRequest, found: Found) -> Following:
    """A follow changes nothing, and so never expires."""
    if isinstance(found, SeriesReply):
        windows = [window for window in (found.current, found.next) if window]
        return Following("series", found.series, found.group, request.owner, None, windows)
    if isinstance(found, MarketReply):
        record = Market(**asdict(found))
    elif len(found.markets) == 1 and found.markets[0].series:  # its group is the whole series
        record = found.markets[0]
    else:
        return Following("event", found.event, found.group, request.owner, None, found.markets)
    return Following("market", record.market, record.group, request.owner, None, [record])


def search(request: SearchRequest, records: Sequence[Market]) -> MarketPage:
    """Scores and follows are not recorded."""
    words = list(map(canonical_id, request.query.lower().split()))
    rows = [
        MarketRow(record=record, score=0, factors=_NO_SCORE)
        for record in records
        if request.state in (None, record.state) and not request.followed and _matches(record, words)
    ]
    end = request.offset + min(request.limit, MAX_PAGE)
    return MarketPage(rows[request.offset : end], len(rows), end if end < len(rows) else None)


def _matches(record: Market, words: list[str]) -> bool:
    text = " ".join((canonical_id(record.market), record.slug, record.question, record.event or "", *record.tokens))
    return all(word in text.lower() for word in words)


def _is_open(record: Market) -> bool:
    return record.state not in (catalogue.CLOSED, catalogue.RESOLVED)


class _AsOf(NamedTuple):
    history: ReplayHistory
    moment: Moment


class ReplayRequests:
    """A bot may name a market that enters the recording later, so an unknown name starts a search ahead."""

    def __init__(self, recording: Recording, playback: Playback, publisher: ReplayPublisher) -> None:
        self._recording, self._playback, self._publisher = recording, playback, publisher
        self._history, self._from_us = publisher.history, playback.at_us
        self._ahead: list[Market] = []
        self._searching: threading.Thread | None = None
        self._closed = False
        self.asked_at = float("-inf")
        """When a consumer last asked as of its own time."""

    def serve(self, bus: Bus) -> None:
        for subject in (f"{subjects.PREFIX}.get.>", subjects.FOLLOW, subjects.UNFOLLOW):
            serve(bus, subject, self.answer, REQUESTS_PER_SEC)
        serve(bus, f"{subjects.PREFIX}.trading.*", self.answer)

    def close(self) -> None:
        self._closed = True

    def record(self, name: str) -> Market:
        return self._named(name, self._records(None))

    async def answer(self, subject: str, payload: bytes) -> object:
        past = None
        if as_of := _AS_OF.fullmatch(subject):
            moment, subject = (int(as_of[1]), int(as_of[2])), f"{subjects.PREFIX}.{as_of[3]}"
            self.asked_at = time.monotonic()
            if self._history and moment < self._publisher.moment:
                past = _AsOf(self._history, max(moment, (self._from_us, 1)))  # the state at the start is line 1
        kind, _, name = subject.rpartition(".")
        if kind in (subjects.GET_BOOK, subjects.GET_TOP):
            record, book = self._book(name, past)
            return book.snapshot() if kind == subjects.GET_BOOK else book.top_message(record, record.tick_size)
        if kind == subjects.GET_SERIES:
            return await self._find(MarketRequest(series=name), past)
        match subject:
            case subjects.GET_MARKET:
                return await self._find(parse_request(payload, MarketRequest), past)
            case subjects.GET_MARKETS:
                return search(parse_request(payload, SearchRequest), list(self._records(past).values()))
            case subjects.FOLLOW:
                follow = parse_request(payload, FollowRequest)
                return following(follow, await self._find(follow, past))
            case subjects.UNFOLLOW:
                request = parse_request(payload, UnfollowRequest)
                of: catalogue.Kind = "series" if request.series else "event" if request.event else "market"
                return Unfollowed(of, wanted(request), request.owner, removed=False, other_owners=[])
            case subjects.GET_STATUS:
                return self._status(past)
            case orders.GET_LEDGER:
                return self._ledger(parse_request(payload, LedgerRequest), past)
        raise RequestError(
            BAD_REQUEST, "a recording cannot answer that; for accounts and orders, use `polybus backtest`"
        )

    def _status(self, past: _AsOf | None) -> ClusterStatus:
        last = past.history.health(past.moment) if past else self._publisher.last_health
        if (health := current_health(last, self._time(past))) is None:
            raise RequestError(NOT_READY, "this is a replay, and it has no health at this point of the recording")
        governor = GovernorStatus(enabled=False, budget_tokens=0, limit_tokens=0)
        return ClusterStatus(health=health, members=[], shards=[], governor=governor, plan_version=0)

    def _ledger(self, request: LedgerRequest, past: _AsOf | None) -> LedgerReport:
        system = self._publisher.backtest.system
        ledgers = past.history.ledgers(past.moment) if past else system.ledgers
        return ledger_report(ledgers, system.settings, request)

    def _book(self, name: str, past: _AsOf | None) -> tuple[Market, BookState[Book]]:
        record = self._named(name, self._records(past))
        book = past.history.book(record.market, past.moment) if past else self._playback.markets[record.market]
        if not book or not book.books:
            raise RequestError(NOT_READY, "the recording has no book of the market at this point")
        return record, book

    def _time(self, past: _AsOf | None) -> int:
        return (past or self._publisher).moment[0]

    def _records(self, past: _AsOf | None) -> dict[str, Market]:
        if past:
            return past.history.records(past.moment)
        return {name: market.record for name, market in self._playback.markets.items()}

    def _named(self, name: str, records: dict[str, Market]) -> Market:
        asked = canonical_id(name)
        if (record := records.get(asked) or records.get(short_id(asked) or asked)) is None:
            raise RequestError(NOT_SUBSCRIBED, "the market is not in the recording at this point")
        return record

    async def _find(self, request: MarketRequest, past: _AsOf | None) -> Found:
        records, now_ms = self._records(past), self._time(past) // 1000
        # A client asks for the record of every market that it hears of, so a look-up by id must be cheap.
        known = [records[request.market]] if request.market in records else records.values()
        if found := find(request, [record for record in known if record.outcomes], now_ms):
            return found
        for _ in range(int(SEARCH_SECS / 0.05)):
            finished = not self._search().is_alive()
            if found := next(filter(None, (find(request, [record], now_ms) for record in self._ahead)), None):
                return found
            if finished:
                raise RequestError(UNKNOWN_MARKET, f"the replay has nothing named {wanted(request)!a}")
            await asyncio.sleep(0.05)
        raise RequestError(NOT_READY, "the replay is still searching the recording for that name")

    def _search(self) -> threading.Thread:
        """A daemon, so that a long search does not delay the exit. A backtest's time stands still for it."""
        if self._searching is None:
            self._searching = threading.Thread(target=self._read_ahead, daemon=True)
            self._searching.start()
        if self._history is None:
            self._searching.join()
        return self._searching

    def _read_ahead(self) -> None:
        try:
            for record in self._recording.records(self._from_us):
                if self._closed:
                    return
                if self._playback.is_chosen(record):
                    self._ahead.append(
                        Market(source=replay.SOURCE, **{name: getattr(record, name) for name in _LISTED})
                    )
        except RecordingError:
            return  # the replay reports it when it gets there
