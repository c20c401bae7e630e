"""The registry's three tables, and look-ups across them."""

import time
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple
from urllib.parse import quote

import msgspec
from redis.asyncio import Redis

from polybus.registry.records import (
    Assignment,
    Budget,
    Candidate,
    CatalogueSummary,
    Follow,
    normalize_assignment,
    normalize_candidate,
    normalize_follow,
)
from polybus.registry.table import Table
from polybus.wire.catalogue import CLOSED, PENDING, SUBSCRIBED
from polybus.wire.ids import canonical_id, short_id
from polybus.wire.market import Market

REFILL_SECS = 1.5
"""A new process waits this long for others to restore the tables, before it takes Redis to be empty."""

# A script, so that the index and both tables are read at one instant.
_LOOK_UP = """
local found = {}
for _, entry in ipairs(redis.call('ZRANGEBYLEX', KEYS[1], ARGV[1], ARGV[2])) do
    local id = string.match(entry, '[^ ]+$')
    found[#found + 1] = {redis.call('HGET', KEYS[2], id), redis.call('HGET', KEYS[3], id)}
end
return found
"""

_decode_candidate = msgspec.json.Decoder(Candidate).decode
_decode_assignment = msgspec.json.Decoder(Assignment).decode


class Registered(NamedTuple):
    record: Market
    shard: int | None
    """None unless it is subscribed."""


def _term(kind: str, value: str | int) -> str:
    return f"{kind}={value:016d}" if isinstance(value, int) else f"{kind}={quote(value)}"


def _candidate_terms(candidate: Candidate) -> Iterator[str]:
    record = candidate.listing.record
    yield from (_term("token", token) for token in record.tokens)
    yield from (_term("event", event) for event in (record.event, record.parent_event) if event)
    if record.end_ms is not None:
        yield _term("end", record.end_ms)
    if candidate.listing.ended or candidate.followed or candidate.score is not None:
        yield _term("status", CLOSED if candidate.listing.ended else PENDING)


def _assignment_terms(assignment: Assignment) -> Iterator[str]:
    if assignment.shard is not None:
        yield _term("shard", assignment.shard)


def _registered(candidate: bytes | None, assignment: bytes | None) -> Registered | None:
    """A market stays subscribed until the plan says otherwise."""
    planned = normalize_assignment(_decode_assignment(assignment))[1] if assignment else None
    if planned and (planned.shard is not None or not candidate):
        return Registered(planned.record, planned.shard)
    return Registered(normalize_candidate(_decode_candidate(candidate))[1].listing.record, None) if candidate else None


class Registry:
    """Discovery writes `candidates` and `follows`, and the governor writes `plan`. Look-ups may raise `RedisError`."""

    def __init__(self, redis: Redis) -> None:
        self.candidates = Table(
            redis, "candidates", Candidate, CatalogueSummary(), _candidate_terms, normalize_candidate
        )
        self.follows = Table(redis, "follows", Follow, None, normalize=normalize_follow)
        self.plan = Table(redis, "plan", Assignment, Budget(), _assignment_terms, normalize_assignment)
        self._redis: Any = redis
        self._look_up = redis.register_script(_LOOK_UP)

    @property
    def reachable(self) -> bool:
        return all(table.reachable_since is not None for table in (self.candidates, self.follows, self.plan))

    @property
    def is_complete(self) -> bool:
        """Whether the copies of all three tables can be taken for all that the cluster knows."""
        cutoff = time.monotonic() - REFILL_SECS
        return all(
            table.version or (table.reachable_since is not None and table.reachable_since < cutoff)
            for table in (self.candidates, self.follows, self.plan)
        )

    async def market(self, condition_id: str) -> Market | None:
        market = canonical_id(condition_id)
        keys = [market, short_id(market) or market]  # as stored, until the table is next written
        async with self._redis.pipeline() as pipe:
            pipe.hmget(self.candidates.rows_key, keys).hmget(self.plan.rows_key, keys)
            found = _registered(*(long or short for long, short in await pipe.execute()))
        return found.record if found else None

    async def by_token(self, token: str) -> Registered | None:
        found = await self._between(self.candidates.index_key, _term("token", token))
        return found[0] if found else None

    async def by_event(self, event: str) -> list[Registered]:
        return await self._between(self.candidates.index_key, _term("event", event))

    async def by_shard(self, shard: int) -> list[Registered]:
        return await self._between(self.plan.index_key, _term("shard", shard))

    async def by_status(self, status: Literal["pending", "subscribed", "closed"]) -> list[Registered]:
        if status == SUBSCRIBED:
            return await self._between(self.plan.index_key, _term("shard", 0), _term("shard", 10**15))
        found = await self._between(self.candidates.index_key, _term("status", status))
        return [each for each in found if each.shard is None]

    async def ending(self, from_ms: int, to_ms: int) -> list[Registered]:
        """Markets whose end date lies within these bounds, the earliest first."""
        return await self._between(self.candidates.index_key, _term("end", from_ms), _term("end", to_ms))

    async def _between(self, index: str, first: str, last: str | None = None) -> list[Registered]:
        keys = [index, self.candidates.rows_key, self.plan.rows_key]
        pairs = await self._look_up(keys, [f"[{first} ", f"({last or first}!"])  # "!" follows the space
        return [found for pair in pairs if (found := _registered(*pair))]
