"""The ledger in Redis."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
from redis.asyncio import Redis

from polybus.registry.connection import Contended, contention
from polybus.runtime.config import ConfigError
from polybus.trading.ledger import VERSION, Ledger, State
from polybus.wire.orders import OrderMessage

LEDGER = "polybus:trader:ledger"
"""A hash of `version`, `revision`, `writer`, `term` and `state`."""
HISTORY = "polybus:trader:history"
"""A sorted set of `[number, message]`, scored by number, so that writing one twice is harmless."""
HALT = "polybus:trader:halt"
"""The reason for a halt that no trader has heard of yet."""

LEASE = "polybus:trader:lease"
"""Exists while the leader of the stored term is at work."""
LEASE_MS = 5000

_decode_entry = msgspec.json.Decoder(tuple[int, OrderMessage]).decode


class Head(NamedTuple):
    """What is stored, apart from the ledger itself. `revision` is 0 if there is none."""

    revision: int = 0
    writer: str = ""
    halt: str | None = None
    term: int = 0
    """That of the leader that wrote it."""


class Store:
    """Every method may raise `redis.RedisError`, and `ConfigError` for a ledger that must not be touched."""

    def __init__(self, redis: Redis, keep: int) -> None:
        self._redis, self._keep = redis, keep

    async def head(self) -> Head:
        return await _head(self._redis)

    async def renew_lease(self) -> None:
        await self._redis.set(LEASE, 1, px=LEASE_MS)

    async def is_leased(self) -> bool:
        return bool(await self._redis.exists(LEASE))

    async def request_halt(self, reason: str) -> None:
        await self._redis.set(HALT, reason)

    async def load(self) -> tuple[Head, Ledger]:
        """An empty ledger if none is stored."""
        async with self._redis.pipeline() as pipe:
            pipe.hmget(LEDGER, ["version", "revision", "writer", "term", "state"])
            pipe.get(HALT)
            pipe.zrange(HISTORY, -self._keep, -1)
            (*fields, state), halt, entries = await pipe.execute()
        head = _read_head(fields, halt)
        if not head.revision:
            return head, Ledger(self._keep)
        try:
            history = [_decode_entry(entry)[1] for entry in entries]
            stored = msgspec.json.decode(state or b"", type=State)
            stored.respell()
            return head, Ledger(self._keep, stored, history)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise _unreadable(str(error)) from None

    async def save(self, ledger: Ledger, over: Head, head: Head, first_entry: int) -> bool:
        """Write the ledger as it is now, and its history from `first_entry` on, unless the store has left `over`."""
        state, entries = msgspec.json.encode(ledger.state), ledger.state.entries
        oldest = entries - len(ledger.history)
        fresh = {
            msgspec.json.encode((number, ledger.history[number - oldest])): number
            for number in range(max(first_entry, oldest), entries)
        }
        async with self._redis.pipeline() as pipe:
            await pipe.watch(LEDGER, HALT)
            if await _head(pipe) != over:
                return False
            pipe.multi()  # type: ignore[no-untyped-call]
            fields = {
                "version": VERSION,
                "revision": head.revision,
                "writer": head.writer,
                "term": head.term,
                "state": state,
            }
            pipe.hset(LEDGER, mapping=fields)  # type: ignore[arg-type]
            pipe.delete(HALT)
            pipe.set(LEASE, 1, px=LEASE_MS)
            pipe.zremrangebyscore(HISTORY, first_entry, "+inf")
            pipe.zremrangebyscore(HISTORY, "-inf", oldest - 1)
            if fresh:
                pipe.zadd(HISTORY, fresh)
            try:
                with contention():
                    await pipe.execute()
            except Contended:
                return False
        return True


async def _head(redis: Redis) -> Head:
    return _read_head(await redis.hmget(LEDGER, ["version", "revision", "writer", "term"]), await redis.get(HALT))


def _read_head(fields: Sequence[Any], halt: Any) -> Head:
    version, revision, writer, term = fields
    reason = None if halt is None else halt.decode(errors="replace")
    if not any(fields):
        return Head(halt=reason)
    if version != str(VERSION).encode():
        raise _unreadable(f"its version is {version!r}, and this polybus reads {VERSION}")
    if not (revision and revision.isdigit() and writer):
        raise _unreadable("it has no revision or no writer")
    return Head(int(revision), writer.decode(errors="replace"), reason, int(term or 0))


def _unreadable(cause: str) -> ConfigError:
    return ConfigError(f"redis_url: cannot read the ledger at {LEDGER}, which is left as it is: {cause}")
