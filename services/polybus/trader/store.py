"""The journal in Redis, and the file that tells a lost journal from a first start."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from redis.asyncio import Redis

from polybus.runtime.config import ConfigError
from polybus.runtime.log import Log
from polybus.trading.entries import Entry
from polybus.trading.ledger import Ledger
from polybus.trading.state import VERSION, LedgerState, from_version_1

LEDGER = "polybus:trader:ledger"
"""A hash of `version`, the fields of `JournalHead`, and `state`: the snapshot."""
JOURNAL = "polybus:trader:journal"
"""A list of the entries since the snapshot."""
HALT = "polybus:trader:halt"
"""The reason for a halt that no trader has heard of yet."""
LEASE = "polybus:trader:lease"
"""Exists while the leader of the stored term is at work."""
HISTORY_V1 = "polybus:trader:history"
LEASE_MS = 5000

_FIELDS = ["version", "term", "revision", "writer", "snapshot"]
_WRITE = """
local ledger, journal, halt, lease, history = unpack(KEYS)
local over, version, term, revision, writer, snapshot, state, taken, lease_ms = unpack(ARGV, 1, 9)
if (redis.call('HGET', ledger, 'revision') or '0') ~= over then return false end
if state ~= '' then
  redis.call('HSET', ledger, 'version', version, 'term', term, 'writer', writer, 'snapshot', snapshot, 'state', state)
  redis.call('DEL', journal, history)
end
for index = 10, #ARGV do redis.call('RPUSH', journal, ARGV[index]) end
if revision ~= over then redis.call('HSET', ledger, 'revision', revision) end
redis.call('SET', lease, 1, 'PX', lease_ms)
local reason = redis.call('GET', halt)
if reason and taken == '=' .. reason then redis.call('DEL', halt) return {} end
return {reason or nil}
"""

_encode = msgspec.json.Encoder().encode
_decode_entry = msgspec.json.Decoder(Entry).decode
log = Log(__name__)


class JournalHead(NamedTuple):
    """Of two heads the greater is the later. `revision` is 0 if there is no journal."""

    term: int = 0
    """That of the leader that wrote it."""
    revision: int = 0
    writer: str = ""
    snapshot: int = 0
    """The revision with which the snapshot was written."""


class Copy(NamedTuple):
    head: JournalHead
    ledger: Ledger
    entries: int
    """How many since the snapshot it includes."""


class Written(NamedTuple):
    halt: bytes | None
    """A halt that waits in Redis."""


class Store:
    """Every method may raise `redis.RedisError`, and `ConfigError` for a journal that must not be touched."""

    def __init__(self, redis: Redis, keep: int) -> None:
        self._redis, self._keep, self._script = redis, keep, redis.register_script(_WRITE)

    async def head(self) -> JournalHead:
        return _read_head(await self._redis.hmget(LEDGER, _FIELDS))

    async def is_leased(self) -> bool:
        return bool(await self._redis.exists(LEASE))

    async def request_halt(self, reason: str) -> None:
        await self._redis.set(HALT, reason)

    async def requested_halt(self) -> str | None:
        reason: Any = await self._redis.get(HALT)
        return None if reason is None else str(reason.decode(errors="replace"))

    async def load(self, known: Copy | None = None) -> Copy:
        """An empty ledger if none is stored. A `known` copy of the same snapshot is brought up to date in place."""
        async with self._redis.pipeline() as pipe:
            pipe.hmget(LEDGER, _FIELDS if known else [*_FIELDS, "state"])
            pipe.lrange(JOURNAL, known.entries if known else 0, -1)
            pipe.zrange(HISTORY_V1, -self._keep, -1)
            fields, entries, history = await pipe.execute()
        head = _read_head(fields[: len(_FIELDS)])
        if known and not 0 < known.head.snapshot == head.snapshot:
            return await self.load()
        if not head.revision:
            return Copy(head, Ledger(self._keep), 0)
        try:
            ledger = known.ledger if known else Ledger(self._keep, _read_state(fields[0], fields[-1] or b"", history))
            for entry in entries:
                ledger.apply(_decode_entry(entry))
        except (msgspec.DecodeError, UnicodeDecodeError, KeyError) as error:
            raise _unreadable(str(error)) from None
        return Copy(head, ledger, len(entries) + (known.entries if known else 0))

    async def write(
        self, over: JournalHead, head: JournalHead, content: LedgerState | Sequence[Entry], halt_taken: bytes | None
    ) -> Written | None:
        """Store a snapshot or append entries, in one step. If the store has left `over`, do nothing and give None."""
        state, entries = (_encode(content), []) if isinstance(content, LedgerState) else (b"", map(_encode, content))
        taken = b"" if halt_taken is None else b"=" + halt_taken
        arguments = [over.revision, VERSION, *head, state, taken, LEASE_MS, *entries]
        reply = await self._script([LEDGER, JOURNAL, HALT, LEASE, HISTORY_V1], arguments)  # type: ignore[arg-type]
        return None if reply is None else Written(reply[0] if reply else None)


def _read_state(version: bytes, state: bytes, history: list[bytes]) -> LedgerState:
    return from_version_1(state, history) if version == b"1" else msgspec.json.decode(state, type=LedgerState)


def _read_head(fields: Sequence[Any]) -> JournalHead:
    version, term, revision, writer, snapshot = fields
    if not any(fields):
        return JournalHead()
    if version not in (b"1", str(VERSION).encode()):
        raise _unreadable(f"its version is {version!r}, and this polybus reads up to {VERSION}")
    if not (writer and revision and all((number or b"0").isdigit() for number in (term, revision, snapshot))):
        raise _unreadable("it has no revision or no writer")
    return JournalHead(int(term or 0), int(revision), writer.decode(errors="replace"), int(snapshot or 0))


def _unreadable(cause: str) -> ConfigError:
    return ConfigError(f"redis_url: cannot read the ledger at {LEDGER}, which is left as it is: {cause}")


class Marker:
    """A file that outlives Redis's data. It holds the latest term and revision that this host has seen stored."""

    def __init__(self, data_dir: Path) -> None:
        self.path = data_dir / "trader-ledger-exists"
        self.problem: str | None = None

    def read(self) -> JournalHead:
        """A file that cannot be read still shows that there was a journal."""
        try:
            revision, _, term = self.path.read_bytes().partition(b" ")
            return JournalHead(int(term or 0), int(revision))
        except (FileNotFoundError, NotADirectoryError):
            return JournalHead()
        except (OSError, ValueError):
            return JournalHead(revision=1)

    def write(self, head: JournalHead) -> None:
        try:
            if not self.path.exists():
                self.path.parent.mkdir(parents=True, exist_ok=True)
            with open(self.path, "wb", 0, opener=_without_emptying) as file:
                file.write(b"%020d %020d\n" % (head.revision, head.term))
        except OSError as error:
            self.problem = "the trader cannot write to data_dir, so it would take a lost journal for a first start"
            log.sparingly(self.problem, cause=str(error))
        else:
            self.problem = None


def _without_emptying(path: str, flags: int) -> int:
    """A crash then leaves the old content or the new."""
    return os.open(path, flags & ~os.O_TRUNC, 0o666)
