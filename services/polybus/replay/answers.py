"""Answers the requests that a bot makes of a cluster, as of the replay's present."""

import asyncio
import threading

from msgspec.structs import replace

from polybus.recording import Recording, RecordingError
from polybus.recording.market import RecordedMarket
from polybus.recording.playback import Playback
from polybus.replay import directory
from polybus.replay.stage import Stage
from polybus.runtime.bus.connection import Bus
from polybus.runtime.bus.requests import parse_request, serve
from polybus.wire import catalogue, replay, subjects
from polybus.wire.catalogue import FollowRequest, Found, MarketRequest, SearchRequest, Unfollowed, UnfollowRequest
from polybus.wire.errors import NOT_READY, NOT_SUBSCRIBED, UNKNOWN_MARKET, RequestError
from polybus.wire.health import ClusterStatus, GovernorStatus
from polybus.wire.ids import canonical_id, short_id
from polybus.wire.market import Market
from polybus.wire.orders import GET_LEDGER, LedgerRequest

SEARCH_SECS = 1.0


class Answers:
    """A bot may name a market that enters the recording later, so an unknown name starts a search ahead."""

    def __init__(self, recording: Recording, playback: Playback, stage: Stage) -> None:
        self._recording, self._playback, self._stage = recording, playback, stage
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
        return directory.search(parse_request(payload, SearchRequest), list(self._present().values()))

    async def _follow(self, subject: str, payload: bytes) -> object:
        request = parse_request(payload, FollowRequest)
        return directory.following(request, await self._find(request))

    async def _unfollow(self, subject: str, payload: bytes) -> object:
        request = parse_request(payload, UnfollowRequest)
        kind: catalogue.Kind = "series" if request.series else "event" if request.event else "market"
        return Unfollowed(kind, directory.wanted(request), request.owner, removed=False, other_owners=[])

    async def _status(self, subject: str, payload: bytes) -> object:
        if self._stage.health is None:
            raise RequestError(NOT_READY, "this is a replay, and it has no health at this point of the recording")
        governor = GovernorStatus(enabled=False, budget_tokens=0, limit_tokens=0)
        return ClusterStatus(health=self._stage.health, members=[], shards=[], governor=governor, plan_version=0)

    async def _ledger(self, subject: str, payload: bytes) -> object:
        return self._stage.backtest.report(parse_request(payload, LedgerRequest))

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
        if known and known.record.outcomes and (found := directory.find(request, [known.record], 0)):
            return found
        for _ in range(int(SEARCH_SECS / 0.05)):
            finished = self._search is not None and not self._search.is_alive()
            records = list((self._ahead | self._present()).values())
            if found := directory.find(request, records, self._playback.at_us // 1000):
                return found
            if finished:
                raise RequestError(UNKNOWN_MARKET, f"the replay has nothing named {directory.wanted(request)!a}")
            if self._search is None:
                # A daemon, so that a long search does not delay the exit.
                self._search = threading.Thread(target=self._read_ahead, args=[self._playback.at_us], daemon=True)
                self._search.start()
            await asyncio.sleep(0.05)
        raise RequestError(NOT_READY, "the replay is still searching the recording for that name")

    def _read_ahead(self, from_us: int) -> None:
        """Each record is the market's first, so it gives no outcome away."""
        try:
            for record in self._recording.records(from_us):
                if self._closed:
                    return
                if self._playback.is_chosen(record):
                    self._ahead[record.market] = replace(record, source=replay.SOURCE)
        except RecordingError:
            return  # the replay reports it when it gets there
