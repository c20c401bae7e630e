"""A table in Redis, of which every user keeps a whole copy in memory.

Each write is one transaction over four keys, so a reader sees all of it or none, and no key outlives its rows:

| Key | Type | Holds |
|---|---|---|
| `head` | stream | One entry, whose id is the version and whose field is the table's header |
| `rows` | hash | Each row by its id |
| `index` | sorted set | `<term> <id>` for each term of each row, in lexical order |
| `log` | stream | The last changes, each naming the version that it follows |
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from itertools import islice
from typing import Any, Generic, TypeVar

import msgspec
from msgspec import Raw, Struct
from redis import RedisError
from redis.asyncio import Redis

from polybus.registry.connection import Contended, contention
from polybus.registry.records import FORMAT
from polybus.runtime.log import Log

LOG_ENTRIES = 32
BLOCK_MS = 3000
"""Well within the time-out of a reply. A change, or a Redis that restarts, ends the wait at once."""
RETRY_SECS = 0.25
OLDER_SECS = 5.0
"""A Redis restored from disk can be behind us. The table's writer gets this long to put that right."""
WAITING = "waiting for Redis"
_ARGUMENTS = 1000

T = TypeVar("T")
Row = TypeVar("Row")
Header = TypeVar("Header")

log = Log(__name__)
_encode = msgspec.json.Encoder().encode


class _Change(Struct):
    follows: int
    header: Raw
    rows: dict[str, Raw]
    removed: list[str]


class Table(Generic[Row, Header]):
    """One process writes at a time. An empty or absent Redis never empties the copy."""

    def __init__(
        self,
        redis: Redis,
        name: str,
        row: type[Row],
        header: Header,
        terms: Callable[[Row], Iterable[str]] = lambda row: (),
        normalize: Callable[[Row], tuple[str, Row]] | None = None,
    ) -> None:
        """`normalize` gives the key and the row that stand for a stored one. The next write stores them."""
        self.rows: dict[str, Row] = {}
        self.header = header
        self.version = 0
        """0 until the table has been read or written; then about the time of the last write, in milliseconds."""
        self.reachable_since: float | None = None
        """On the monotonic clock; None while Redis does not answer."""
        self._head, self.rows_key, self.index_key, self._log = (
            f"polybus:{FORMAT}:{name}:{part}" for part in ("head", "rows", "index", "log")
        )
        self._redis: Any = redis  # the library's hints do not tell its two clients apart
        self._terms, self._normalize = terms, normalize
        self._normalized = False
        self._decode_row = msgspec.json.Decoder(row).decode
        self._decode_header = msgspec.json.Decoder(type(header)).decode
        self._stored = self._unreadable = 0
        self._behind_since: float | None = None
        self._lock = asyncio.Lock()

    async def watch(self, *, restore: bool = False) -> AsyncIterator[set[str]]:
        """Keep the copy current, yielding the ids that changed. With `restore`, refill a Redis that has lost it."""
        while True:
            if (changed := await self.read(restore=restore)) is not None:
                yield changed
            try:
                if self.reachable_since is not None:
                    await self._redis.xread({self._head: f"{self._stored}-0"}, block=BLOCK_MS)
                    continue
            except RedisError as error:
                self._lost(error)
            await asyncio.sleep(RETRY_SECS)

    async def read(self, *, restore: bool = False) -> set[str] | None:
        """Catch up with Redis, and return the ids that changed; None if there is no news."""
        async with self._lock:
            try:
                self._stored = stored = _version(await self._redis.xrevrange(self._head, count=1))
                if restore and self.version and not stored:
                    with contextlib.suppress(Contended), contention():  # another holder was quicker
                        await self._restore()
                changed = await self._catch_up(stored) if self._should_read(stored) else None
            except RedisError as error:
                self._lost(error)
                return None
            except (msgspec.DecodeError, KeyError) as error:
                log.error("ignoring a table that cannot be read", key=self.rows_key, cause=repr(error))
                self._unreadable, changed = self._stored, None
            self._reached()
            return changed

    async def write(self, rows: Mapping[str, Row] | None = None, header: Header | None = None) -> bool:
        """Make Redis hold exactly these, and say whether it does. What is left out stays as it is in the copy."""
        async with self._lock:
            try:
                with contention():
                    rows = self.rows if rows is None else dict(rows)
                    await self._write(rows, self.header if header is None else header)
            except Contended:  # someone was refilling it
                return False
            except RedisError as error:
                self._lost(error)
                return False
            self._reached()
            return True

    def dump(self) -> bytes:
        """The copy, for another process to `take`."""
        return _encode((self.version, self.header, self.rows))

    def take(self, dump: bytes) -> set[str] | None:
        """Adopt another process's copy if it is newer, and return the ids that changed."""
        version, header, rows = msgspec.json.decode(dump, type=tuple[int, Raw, dict[str, Raw]])
        return self._apply(dict.fromkeys(self.rows) | rows, header, version) if version > self.version else None

    def _should_read(self, stored: int) -> bool:
        if not 0 < stored < self.version:
            self._behind_since = None
            return stored not in (0, self.version, self._unreadable)
        self._behind_since = self._behind_since or time.monotonic()
        return time.monotonic() - self._behind_since > OLDER_SECS and stored != self._unreadable

    async def _catch_up(self, stored: int) -> set[str] | None:
        entries = await self._redis.xrange(self._log, f"{self.version}-1") if 0 < self.version < stored else []
        changes = [msgspec.json.decode(fields[b"change"], type=_Change) for _, fields in entries]
        if not changes or changes[0].follows != self.version:
            return await self._reload()
        latest: dict[str, Raw | None] = {}
        for change in changes:
            latest |= change.rows
            latest |= dict.fromkeys(change.removed)
        return self._apply(latest, changes[-1].header, _version(entries[-1:]))

    async def _reload(self) -> set[str] | None:
        async with self._redis.pipeline() as pipe:
            head, stored = await pipe.xrevrange(self._head, count=1).hgetall(self.rows_key).execute()
        if not head:
            return None
        latest = dict.fromkeys(self.rows) | {key.decode(): row for key, row in stored.items()}
        return self._apply(latest, head[0][1][b"header"], _version(head))

    def _apply(self, latest: Mapping[str, Raw | None], header: Raw, version: int) -> set[str]:
        decoded = {key: None if raw is None else self._decode_row(raw) for key, raw in latest.items()}
        for key, row in list(decoded.items()):
            if row is not None and self._normalize and (new := self._normalize(row))[1] != row:
                decoded[key], decoded[new[0]], self._normalized = None, decoded.get(new[0]) or new[1], True
        self.header, self.version, self._stored = self._decode_header(header), version, version
        changed = {key for key, row in decoded.items() if row != self.rows.get(key)}
        for key in changed:
            if (row := decoded[key]) is None:
                del self.rows[key]
            else:
                self.rows[key] = row
        return changed

    async def _write(self, rows: dict[str, Row], header: Header) -> None:
        old = self.rows
        changed = {} if rows is old else {key: row for key, row in rows.items() if row != old.get(key)}
        removed = [] if rows is old else [key for key in old if key not in rows]
        same = not changed and not removed and header == self.header and not self._normalized
        if same and self.version and self.version == _version(await self._redis.xrevrange(self._head, count=1)):
            return
        async with self._redis.pipeline() as pipe:
            await pipe.watch(self._head)
            stored = _version(await pipe.xrevrange(self._head, count=1))
            version = max(time.time_ns() // 10**6, stored + 1, self.version + 1)
            pipe.multi()
            if stored and stored == self.version and not self._normalized:
                encoded = self._put(pipe, changed, removed, old)
                change = _Change(stored, Raw(_encode(header)), {key: Raw(row) for key, row in encoded.items()}, removed)
                pipe.xadd(self._log, {"change": _encode(change)}, f"{version}-0", LOG_ENTRIES, approximate=False)
            else:
                self._put_whole(pipe, rows)
            await self._commit(pipe, header, version)
        self.rows, self.header, self.version, self._normalized = rows, header, version, False

    async def _restore(self) -> None:
        """Under the version that it had, so that its writer, who may know better, can tell."""
        async with self._redis.pipeline() as pipe:
            await pipe.watch(self._head)
            if not await pipe.exists(self._head):
                pipe.multi()
                self._put_whole(pipe, self.rows)
                await self._commit(pipe, self.header, self.version)
                log.info("put a table back into Redis", key=self.rows_key, rows=len(self.rows))

    def _put_whole(self, pipe: Any, rows: Mapping[str, Row]) -> None:
        pipe.unlink(self._head, self.rows_key, self.index_key, self._log)
        self._put(pipe, rows, [], {})

    def _put(self, pipe: Any, rows: Mapping[str, Row], removed: list[str], old: Mapping[str, Row]) -> dict[str, bytes]:
        encoded = {key: _encode(row) for key, row in rows.items()}
        before = {f"{term} {key}" for key in (*rows, *removed) if key in old for term in self._terms(old[key])}
        after = {f"{term} {key}" for key, row in rows.items() for term in self._terms(row)}
        for keys in _batches(removed):
            pipe.hdel(self.rows_key, *keys)
        for items in _batches(encoded.items()):
            pipe.hset(self.rows_key, mapping=dict(items))
        for entries in _batches(before - after):
            pipe.zrem(self.index_key, *entries)
        for entries in _batches(after - before):
            pipe.zadd(self.index_key, dict.fromkeys(entries, 0))
        return encoded

    async def _commit(self, pipe: Any, header: Header, version: int) -> None:
        pipe.xadd(self._head, {"header": _encode(header)}, f"{version}-0", 1, approximate=False)
        await pipe.execute()

    def _reached(self) -> None:
        if self.reachable_since is None:
            self.reachable_since = time.monotonic()
            log.reset(WAITING)

    def _lost(self, error: RedisError) -> None:
        self.reachable_since = None
        log.sparingly(WAITING, cause=str(error)[:200])


def _version(entries: list[tuple[bytes, object]]) -> int:
    return int(entries[0][0].partition(b"-")[0]) if entries else 0


def _batches(items: Iterable[T]) -> Iterator[list[T]]:
    remaining = iter(items)
    while batch := list(islice(remaining, _ARGUMENTS)):
        yield batch
