"""A window's price to beat: the TWAP's tick at its start, and later the catalogue's own figure."""

from collections import Counter, defaultdict
from decimal import Decimal

from msgspec.structs import replace

from polybus.runtime.log import Log
from polybus.wire.market import Market
from polybus.wire.prices import CHAINLINK, FROM_CATALOGUE, FROM_TICK, TWAP, PriceUpdate, is_amount

MAX_TICKS = 10_000
"""Some minutes of every coin, for a window that the catalogue shows only after it has opened."""
TOLERANCE = Decimal("1e-12")
"""The catalogue's figure has been through a float."""

Boundary = tuple[str | None, int | None, int | None]

log = Log(__name__)


def _boundary(record: Market) -> Boundary:
    return record.underlying, record.twap_secs, record.start_ms


def is_unchecked(record: Market) -> bool:
    return bool(record.twap_secs) and record.price_to_beat_source != FROM_CATALOGUE


class PricesToBeat:
    """Only the tick stamped with the very start counts. Its neighbours are different numbers."""

    def __init__(self) -> None:
        self.checks = Counter(same=0, different=0)
        self._ticks: dict[Boundary, str] = {}
        self._waiting: dict[Boundary, set[str]] = defaultdict(set)

    def watch(self, record: Market) -> None:
        if record.twap_secs and record.price_to_beat is None:
            self._waiting[_boundary(record)].add(record.market)

    def forget(self, record: Market) -> None:
        if record.twap_secs and (waiting := self._waiting.get(_boundary(record))) is not None:
            waiting.discard(record.market)
            if not waiting:
                del self._waiting[_boundary(record)]

    def tick(self, price: PriceUpdate) -> set[str]:
        """Returns the markets that it opens."""
        if price.kind != TWAP or price.provider != FROM_TICK or not (price.value and is_amount(price.value)):
            return set()
        boundary = price.symbol, price.window_secs, price.event_ms
        self._ticks[boundary] = price.value
        if len(self._ticks) > MAX_TICKS:
            del self._ticks[next(iter(self._ticks))]
        return self._waiting.pop(boundary, set())

    def complete(self, record: Market, before: Market | None) -> Market:
        """The record with the best that is known: its own figure, else that of `before`, else the tick."""
        record = _with_resolution_rule(record, before)
        if record.price_to_beat is not None:
            if before and before.price_to_beat and before.price_to_beat_source != record.price_to_beat_source:
                self._check(record, Decimal(before.price_to_beat), Decimal(record.price_to_beat))
            return record
        if before and before.price_to_beat and _boundary(before) == _boundary(record):
            return with_price_of(record, before)
        if record.twap_secs and (value := self._ticks.get(_boundary(record))):
            return replace(record, price_to_beat=value, price_to_beat_source=FROM_TICK)
        return record

    def _check(self, record: Market, ours: Decimal, theirs: Decimal) -> None:
        is_same = abs(ours - theirs) <= TOLERANCE * theirs
        self.checks["same" if is_same else "different"] += 1
        if not is_same:
            log.warning("the venue's price to beat is not the tick's", market=record.slug, tick=ours, venue=theirs)


def _with_resolution_rule(record: Market, before: Market | None) -> Market:
    """Not every route says how a market resolves. A window whose source is another provider has no Chainlink TWAP."""
    if before and before.resolution_source and not record.resolution_source:
        record = replace(record, resolution_source=before.resolution_source)
    if before and before.twap_secs and not record.twap_secs:
        record = replace(record, underlying=before.underlying, twap_secs=before.twap_secs)
    if record.twap_secs and record.price_provider != CHAINLINK:
        record = replace(record, twap_secs=None)
    return record


def with_price_of(record: Market, other: Market) -> Market:
    return replace(record, price_to_beat=other.price_to_beat, price_to_beat_source=other.price_to_beat_source)
