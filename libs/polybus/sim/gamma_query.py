"""A Gamma listing's query: its filters, its order and its cursor."""

import base64
import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from urllib.parse import parse_qs

import msgspec

from polybus.sim.catalogue import TAGS, SimEvent, SimMarket, Tail

MAX_LIMIT = 100
DEFAULT_LIMIT = 20
LIFETIME_VOLUME_DAYS = 30
ORDERS = {
    "volume24hr": "volume_24h",
    "volume": "volume_24h",
    "volumeNum": "volume_24h",
    "liquidity": "liquidity",
    "liquidityNum": "liquidity",
    "endDate": "end_ms",
}
FALLING = ("volume_24h", "liquidity")
"""The figures that fall as a tail market's number rises."""

NAME_FILTERS = ("id", "slug", "condition_ids", "clob_token_ids", "position_ids", "parent_event_id")

Key = tuple[float, int]
Entry = SimMarket | SimEvent


@dataclass(slots=True)
class Query:
    """What a listing asks for. Parameters that the venue ignores are not here."""

    limit: int = DEFAULT_LIMIT
    offset: int = 0
    order: str = "number"
    ascending: bool = True
    after: Key | None = None
    closed: bool = False
    versions: Sequence[str] = ("v1",)
    tag: int | None = None
    ranges: dict[str, tuple[float, float]] = field(default_factory=dict)
    names: dict[str, list[str]] = field(default_factory=dict)

    @classmethod
    def parse(cls, text: str) -> "Query":
        """Read a query string. Raises ValueError for a malformed value."""
        lists = parse_qs(text)
        values = {name: given[-1] for name, given in lists.items()}
        return cls(
            limit=max(1, min(MAX_LIMIT, int(values.get("limit", DEFAULT_LIMIT)))),
            offset=max(0, int(values.get("offset", 0))),
            order=ORDERS.get(values.get("order", ""), "number"),
            ascending=values.get("ascending", "true").lower() == "true",
            after=_parse_cursor(values["after_cursor"]) if "after_cursor" in values else None,
            closed=values.get("closed", "false").lower() == "true",
            versions=lists.get("version", ("v1",)),
            tag=int(values["tag_id"]) if "tag_id" in values else None,
            ranges={
                "liquidity": (float(values.get("liquidity_num_min", 0)), math.inf),
                "volume_24h": (float(values.get("volume_num_min", 0)) / LIFETIME_VOLUME_DAYS, math.inf),
                "end_ms": (
                    _date_ms(values.get("end_date_min"), -math.inf),
                    _date_ms(values.get("end_date_max"), math.inf),
                ),
            },
            names={name: lists[name] for name in NAME_FILTERS if name in lists},
        )

    def unfiltered(self) -> "Query":
        return Query(self.limit, self.offset, self.order, self.ascending, self.after, versions=self.versions)

    def key(self, entry: Entry) -> Key:
        """An entry's place in the listing: a smaller key comes first."""
        return self._key(float(getattr(entry, self.order)), entry.number)

    def admits(self, entry: Entry) -> bool:
        return (
            entry.closed == self.closed
            and entry.version in self.versions
            and self.tag in (None, entry.tag.id)
            and all(low <= getattr(entry, name) <= high for name, (low, high) in self.ranges.items())
            and all(not _names(entry, name).isdisjoint(given) for name, given in self.names.items())
        )

    def tail_numbers(self, tail: Tail) -> range:
        """The tail's markets that the query admits after its cursor, in order, found without making any."""
        numbers = tail.numbers
        if self.closed or "v1" not in self.versions:
            return range(0)
        if self.tag is not None:
            firsts = [
                index for index, number in enumerate(numbers[: len(TAGS)]) if TAGS[number % len(TAGS)].id == self.tag
            ]
            numbers = numbers[firsts[0] :: len(TAGS)] if firsts else range(0)
        for name, (low, high) in self.ranges.items():
            numbers = _within(tail, numbers, name, low, high)
        if self.ascending == (self.order in FALLING):
            numbers = numbers[::-1]
        if self.after is None:
            return numbers
        return numbers[bisect_right(numbers, self.after, key=lambda n: self._key(tail.figure(self.order, n), n)) :]

    def _key(self, value: float, number: int) -> Key:
        # Ties are broken in the direction that keeps the tail in one run.
        tie = -number if self.order in FALLING else number
        return (value, tie) if self.ascending else (-value, -tie)


def cursor(key: Key) -> str:
    return base64.urlsafe_b64encode(msgspec.json.encode(key)).decode()


def _parse_cursor(text: str) -> Key:
    try:
        return msgspec.json.decode(base64.urlsafe_b64decode(text), type=Key)
    except ValueError:
        raise ValueError("invalid cursor") from None


def _date_ms(text: str | None, default: float) -> float:
    if text is None:
        return default
    moment = datetime.fromisoformat(text)
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() * 1000


def _within(tail: Tail, numbers: range, name: str, low: float, high: float) -> range:
    sign = -1 if name in FALLING else 1
    first, last = sorted((sign * low, sign * high)) if low <= high else (1, 0)

    def rising(number: int) -> float:
        return sign * tail.figure(name, number)

    return numbers[bisect_left(numbers, first, key=rising) : bisect_right(numbers, last, key=rising)]


def _names(entry: Entry, parameter: str) -> set[str]:
    if parameter in ("id", "slug"):
        return {str(entry.number) if parameter == "id" else entry.slug}
    if parameter == "parent_event_id":  # no simulated event has a parent
        return set()
    markets = entry.markets if isinstance(entry, SimEvent) else [entry]
    if parameter == "condition_ids":
        return {market.gamma_id for market in markets}
    version = "v2" if parameter == "position_ids" else "v1"
    return {token for market in markets if market.version == version for token in market.tokens}
