"""Answers the requests that a bot makes of a cluster, as of the replay's present."""

import asyncio
import threading
from collections.abc import Sequence
from urllib.parse import parse_qs

from msgspec.structs import asdict, replace

from polybus.recording import Recording, RecordingError
from polybus.recording.playback import Playback, RecordedMarket
from polybus.replay.publisher import ReplayPublisher
from polybus.runtime.bus.connection import Bus
from polybus.runtime.bus.requests import parse_request, serve
from polybus.wire import catalogue, replay, subjects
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
from polybus.wire.orders import GET_LEDGER, LedgerRequest

MAX_PAGE = 200
"""Rows that are sure to fit the default `max_payload` of NATS."""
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


SEARCH_SECS = 1.0


class ReplayRequests:
    """A bot may name a market that enters the recording later, so an unknown name starts a search ahead."""

    def __init__(self, recording: Recording, playback: Playback, publisher: ReplayPublisher) -> None:
        self._recording, self._playback, self._publisher = recording, playback, publisher
        self._ahead: dict[str, Market] = {}
        self._search: threading.Thread | None = None
        self._closed = False

    def serve(self, bus: Bus) -> None:
        serve(bus, f"{subjects.GET_BOOK}.*", self._book)
        serve(bus, f"{subjects.GET_TOP}.*", self._top)
        serve(bus, f"{subjects.GET_SERIES}.*", self._series)
        serve(bus, subjects.GET_MARKET, self._market)
        serve(bus, subjects.GET_MARKETS, self._markets)
        serve(bus, subjects.GET_STATUS, self._status)
        serve(bus, subjects.FOLLOW, self._follow)
        serve(bus, subjects.UNFOLLOW, self._unfollow)
        serve(bus, GET_LEDGER, self._ledger)

    def close(self) -> None:
        self._closed = True

    async def _book(self, subject: str, payload: bytes) -> object:
        return self._with_book(subject).as_snapshot()

    async def _top(self, subject: str, payload: bytes) -> object:
        return self._with_book(subject).as_top()

    async def _series(self, subject: str, payload: bytes) -> object:
        return await self._find(MarketRequest(series=subject.rpartition(".")[2]))

    async def _market(self, subject: str, payload: bytes) -> object:
        return await self._find(parse_request(payload, MarketRequest))

    async def _markets(self, subject: str, payload: bytes) -> object:
        return search(parse_request(payload, SearchRequest), list(self._present().values()))

    async def _follow(self, subject: str, payload: bytes) -> object:
        request = parse_request(payload, FollowRequest)
        return following(request, await self._find(request))

    async def _unfollow(self, subject: str, payload: bytes) -> object:
        request = parse_request(payload, UnfollowRequest)
        kind: catalogue.Kind = "series" if request.series else "event" if request.event else "market"
        return Unfollowed(kind, wanted(request), request.owner, removed=False, other_owners=[])

    async def _status(self, subject: str, payload: bytes) -> object:
        if self._publisher.health is None:
            raise RequestError(NOT_READY, "this is a replay, and it has no health at this point of the recording")
        governor = GovernorStatus(enabled=False, budget_tokens=0, limit_tokens=0)
        return ClusterStatus(health=self._publisher.health, members=[], shards=[], governor=governor, plan_version=0)

    async def _ledger(self, subject: str, payload: bytes) -> object:
        return self._publisher.backtest.report(parse_request(payload, LedgerRequest))

    def _with_book(self, subject: str) -> RecordedMarket:
        asked, markets = canonical_id(subject.rpartition(".")[2]), self._playback.markets
        market = markets.get(asked) or markets.get(short_id(asked) or asked)
        if market is None:
            raise RequestError(NOT_SUBSCRIBED, "the market is not in the recording at this point")
        if not market.books:
            raise RequestError(NOT_READY, "the recording has no book of the market at this point")
        return market

    def _present(self) -> dict[str, Market]:
        return {name: market.record for name, market in self._playback.markets.items() if market.record.outcomes}

    async def _find(self, request: MarketRequest) -> Found:
        # A client asks for the record of every market that it hears of, so a look-up by id must be cheap.
        known = self._playback.markets.get(request.market or "")
        if known and known.record.outcomes and (found := find(request, [known.record], 0)):
            return found
        for _ in range(int(SEARCH_SECS / 0.05)):
            finished = self._search is not None and not self._search.is_alive()
            records = list((self._ahead | self._present()).values())
            if found := find(request, records, self._playback.at_us // 1000):
                return found
            if finished:
                raise RequestError(UNKNOWN_MARKET, f"the replay has nothing named {wanted(request)!a}")
            if self._search is None:
                # A daemon, so that a long search does not delay the exit.
                self._search = threading.Thread(target=self._read_ahead, args=[self._playback.at_us], daemon=True)
                self._search.start()
            await asyncio.sleep(0.05)
        raise RequestError(NOT_READY, "the replay is still searching the recording for that name")

    def _read_ahead(self, from_us: int) -> None:
        """Each record is the market's first, so it does not reveal the result."""
        try:
            for record in self._recording.records(from_us):
                if self._closed:
                    return
                if self._playback.is_chosen(record):
                    self._ahead[record.market] = replace(record, source=replay.SOURCE)
        except RecordingError:
            return  # the replay reports it when it gets there
