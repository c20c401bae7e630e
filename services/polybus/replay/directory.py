"""Stands in for the catalogue: finds a recording's markets by name. There is no I/O here."""

from collections.abc import Sequence
from urllib.parse import parse_qs

from msgspec.structs import asdict

from polybus.wire import catalogue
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
)
from polybus.wire.errors import BAD_REQUEST, RequestError
from polybus.wire.ids import canonical_id
from polybus.wire.market import Market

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
