"""Which shard carries each market. A market moves only for a reason, and as few as will serve it."""

import math
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import count

from polybus.registry.capacity import Capacity
from polybus.runtime.config.selection import PlanningSettings
from polybus.wire.market import Market

SUSTAINED_CHECKS = 3


def stream_of(record: Market) -> str:
    """A series counts as one: its traffic passes from each window to the next, which must be ready for it."""
    return record.series or record.market


class TrafficHistory:
    """Events a second over the last few checks. A burst within one of them moves nothing."""

    def __init__(self) -> None:
        self._history: deque[dict[str, float]] = deque(maxlen=SUSTAINED_CHECKS)

    def add(self, rates: Mapping[str, float], record_of: Callable[[str], Market | None]) -> None:
        streams: dict[str, float] = {}
        for market, rate in rates.items():
            if record := record_of(market):
                streams[stream_of(record)] = streams.get(stream_of(record), 0) + rate
        self._history.append(streams)

    @property
    def latest(self) -> Mapping[str, float]:
        return self._history[-1] if self._history else {}

    def sustained(self) -> dict[str, float]:
        """The lowest rate of each stream that had traffic throughout."""
        if len(self._history) < SUSTAINED_CHECKS:
            return {}
        lowest = dict(self._history[0])
        for rates in list(self._history)[1:]:
            lowest = {stream: min(rate, rates[stream]) for stream, rate in lowest.items() if stream in rates}
        return lowest

    def peak(self, stream: str) -> float:
        return max((rates.get(stream, 0) for rates in self._history), default=0)


AIM = 0.8
"""How full shards are planned, in tokens and in traffic. The rest is room for follows and for rescues."""
COOLED = 0.5
KEEP_SPLIT_SECS = 600
"""The halves of a split shard are not merged again for this long."""


@dataclass
class PlannedShard:
    markets: dict[str, Market] = field(default_factory=dict)
    tokens: int = 0
    rate: float = 0
    """Events a second, sustained over the last checks."""
    split_at: float = -math.inf

    def streams(self) -> dict[str, list[Market]]:
        streams: dict[str, list[Market]] = {}
        for record in self.markets.values():
            streams.setdefault(stream_of(record), []).append(record)
        return streams


class Shards:
    """Only shards with markets exist. They never outnumber, or hold more tokens than, the `capacity`."""

    def __init__(self, capacity: Capacity, fewest: int, settings: PlanningSettings) -> None:
        self.shards: dict[int, PlannedShard] = {}
        self.shard_of: dict[str, int] = {}
        self.down: Collection[int] = ()
        """Shards without a working leg, which get new markets only as a last resort."""
        self._capacity, self._fewest, self._settings = capacity, fewest, settings
        self._aim = max(2, int(AIM * capacity.shard_tokens))
        self._hot: set[str] = set()
        self._own: dict[str, int] = {}
        """The shard that each hot stream has to itself."""

    def restore(self, assigned: Iterable[tuple[Market, int]]) -> None:
        self.shards, self.shard_of, self._own = {}, {}, {}
        for record, number in assigned:
            self._put(record, number)

    def assign(self, wanted: Mapping[str, Market]) -> None:
        """Hold exactly these, which must be within the capacity and come in order of priority."""
        for market, number in list(self.shard_of.items()):
            if market not in wanted:
                self._take(market)
            elif self.shards[number].markets[market] is not wanted[market]:
                self._take(market)
                self._put(wanted[market], number)
        self._evict_excess()
        arriving = [record for market, record in wanted.items() if market not in self.shard_of]
        self._open_for(arriving)
        shard_of_stream = {stream_of(wanted[market]): number for market, number in self.shard_of.items()}
        for record in arriving:
            shard_of_stream[stream_of(record)] = number = self._shard_for(
                record, shard_of_stream.get(stream_of(record))
            )
            self._put(record, number)
        self._prune()
        self._spread(wanted)

    def rebalance(self, traffic: TrafficHistory, now: float) -> bool:
        """Give hot streams shards of their own, and split busy shards. Returns whether anything moved."""
        rates, settings = traffic.sustained(), self._settings
        cooled = {stream for stream in self._hot if traffic.peak(stream) < COOLED * settings.hot_events_per_sec}
        self._hot = (self._hot - cooled) | {each for each, rate in rates.items() if rate >= settings.hot_events_per_sec}
        self._own = {stream: number for stream, number in self._own.items() if stream in self._hot}
        self._update_rates(rates)
        moved = self._isolate(rates)
        for number, shard in list(self.shards.items()):
            if shard.rate > settings.shard_events_per_sec:
                moved |= self.split(number, rates, now)
        self._update_rates(rates)
        return moved or self._merge(now)

    def can_split(self, number: int) -> bool:
        return (
            len(self.shards) < self._capacity.shards
            and number in self.shards
            and len(self.shards[number].streams()) > 1
        )

    def split(self, number: int, rates: Mapping[str, float], now: float) -> bool:
        """Move about half of the traffic to a new shard, in the fewest markets: the busiest."""
        if not self.can_split(number):
            return False
        shard, target = self.shards[number], self._unused()
        streams = shard.streams()
        weights = {stream: rates.get(stream, 0.0) for stream in streams}
        if not any(weights.values()):
            weights = dict.fromkeys(streams, 1.0)
        half, moved = sum(weights.values()) / 2, 0.0
        for stream in sorted(streams, key=weights.__getitem__, reverse=True)[:-1]:
            if weights[stream] and (not moved or moved + weights[stream] / 2 < half):
                self._move(streams[stream], target)
                moved += weights[stream]
        shard.split_at = self.shards[target].split_at = now
        return True

    def rescue(self, dead: Collection[int], best: Iterable[Market]) -> bool:
        """Move markets from dead shards to working ones. One stays on each, so that its sockets keep being tried."""
        moved, working = False, [number for number in self.shards if number not in self.down]
        for record in best:
            number = self.shard_of[record.market]
            if number in dead and len(self.shards[number].markets) > 1:
                target = self._emptiest(working, record, self._capacity.shard_tokens)
                if target is not None:
                    self._move([record], target)
                    moved = True
        return moved

    def _isolate(self, rates: Mapping[str, float]) -> bool:
        moved = False
        sharing = self._hot - self._own.keys()
        places = {each: n for n, shard in self.shards.items() for each in shard.streams()} if sharing else {}
        for stream in sorted(sharing & places.keys(), key=lambda each: (-rates.get(each, 0), each)):
            streams = self.shards[places[stream]].streams()
            if len(streams) == 1:
                self._own[stream] = places[stream]
            elif len(self.shards) < self._capacity.shards:
                self._own[stream] = self._unused()
                self._move(streams[stream], self._own[stream])
                moved = True
        return moved

    def _merge(self, now: float) -> bool:
        """With no connection left for the next hot market, merge the two smallest shards not lately split."""
        if len(self.shards) < self._capacity.shards or len(self.shards) <= self._fewest:
            return False
        mergeable = [each for each in self._shared() if now - self.shards[each].split_at >= KEEP_SPLIT_SECS]
        if len(mergeable) < 2:
            return False
        smallest, target = sorted(mergeable, key=lambda each: self.shards[each].tokens)[:2]
        one, other = self.shards[smallest], self.shards[target]
        if (
            one.tokens + other.tokens > self._aim
            or one.rate + other.rate > COOLED * self._settings.shard_events_per_sec
        ):
            return False
        self._move(list(one.markets.values()), target)
        self._prune()
        return True

    def _evict_excess(self) -> None:
        """Only after the limits were lowered."""
        by_size = sorted(self.shards, key=lambda each: -self.shards[each].tokens)
        for position, number in enumerate(by_size):
            shard, most = self.shards[number], self._capacity.shard_tokens if position < self._capacity.shards else 0
            while shard.tokens > most:
                self._take(next(reversed(shard.markets)))
        self._prune()

    def _open_for(self, arriving: list[Market]) -> None:
        """All at once, so that the best markets, which come first and are the busiest, are spread over all of them."""
        tokens = sum(len(record.outcomes) for record in arriving) + sum(self.shards[n].tokens for n in self._shared())
        lacking = max(self._fewest - len(self.shards), math.ceil(tokens / self._aim) - len(self._shared()))
        for _ in range(min(lacking, self._capacity.shards - len(self.shards))):
            self.shards[self._unused()] = PlannedShard()

    def _shard_for(self, record: Market, sibling: int | None) -> int:
        most = self._capacity.shard_tokens
        if sibling is not None and sibling not in self.down and self._emptiest([sibling], record, most) is not None:
            return sibling
        shared, busy = self._shared(), AIM * self._settings.shard_events_per_sec
        number = self._emptiest((each for each in shared if self.shards[each].rate < busy), record, self._aim)
        if number is None and self.down:  # a new shard would most likely be down too
            number = self._emptiest(shared, record, most)
        if number is None and len(self.shards) < self._capacity.shards:
            return self._unused()
        for choices in (shared, self.shards):
            number = self._emptiest(choices, record, most) if number is None else number
        assert number is not None, "the capacity promises room"
        return number

    def _spread(self, wanted: Mapping[str, Market]) -> None:
        """Keep up the least number of shards, with the market that matters least."""
        for market in reversed(list(wanted)) if len(self.shards) < self._fewest else ():
            if len(self.shards) < self._fewest and len(self.shards[self.shard_of[market]].markets) > 1:
                self._move([wanted[market]], self._unused())

    def _shared(self) -> list[int]:
        """Working shards that no hot stream has to itself."""
        own = set(self._own.values())
        return [number for number in self.shards if number not in own and number not in self.down]

    def _emptiest(self, numbers: Iterable[int], record: Market, most: int) -> int | None:
        tokens, number = min(((self.shards[each].tokens, each) for each in numbers), default=(most, None))
        return number if tokens + len(record.outcomes) <= most else None

    def _update_rates(self, rates: Mapping[str, float]) -> None:
        for shard in self.shards.values():
            shard.rate = sum(rates.get(stream, 0) for stream in set(map(stream_of, shard.markets.values())))

    def _unused(self) -> int:
        return next(number for number in count() if number not in self.shards)

    def _prune(self) -> None:
        self.shards = {number: shard for number, shard in self.shards.items() if shard.markets}
        self._own = {stream: number for stream, number in self._own.items() if number in self.shards}

    def _move(self, records: Iterable[Market], number: int) -> None:
        for record in records:
            self._take(record.market)
            self._put(record, number)

    def _put(self, record: Market, number: int) -> None:
        shard = self.shards.get(number) or self.shards.setdefault(number, PlannedShard())
        shard.markets[record.market], self.shard_of[record.market] = record, number
        shard.tokens += len(record.outcomes)

    def _take(self, market: str) -> None:
        shard = self.shards[self.shard_of.pop(market)]
        shard.tokens -= len(shard.markets.pop(market).outcomes)
