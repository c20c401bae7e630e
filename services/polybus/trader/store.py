"""The journal in Redis, and the file that tells a lost journal from a first start."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from redis.asyncio import Redis

from polybus.runtime.config import ConfigError
from polybus.runtime.log import Log
from polybus.trading.journal import NamedEntry
from polybus.trading.ledgers import VERSION, Ledgers, LedgersSnapshot, StoredEntry
from polybus.trading.migration import from_version_1, from_version_2

LEDGER = "polybus:trader:ledger"
"""A hash of `version`, the fields of `JournalHead`, and `state`: the snapshot."""
JOURNAL = "polybus:trader:journal"
"""A list of the entries since the snapshot, each with the name of its journal."""
HALT = "polybus:trader:halt"
"""The reason for a halt that no trader has heard of yet."""
ACCOUNT_HALTS = "polybus:trader:account-halts"
"""A hash of the same for single accounts."""
LEASE = "polybus:trader:lease"
"""Exists while the leader of the stored term is at work."""
HISTORY_V1 = "polybus:trader:history"
LEASE_MS = 5000

_FIELDS = ["version", "term", "revision", "writer", "snapshot"]
_WRITE = """
local ledger, journal, halt, account_halts, lease, history = unpack(KEYS)
local over, version, term, revision, writer, snapshot, state, lease_ms, taken_count = unpack(ARGV, 1, 9)
if (redis.call('HGET', ledger, 'revision') or '0') ~= over then return false end
if state ~= '' then
  redis.call('HSET', ledger, 'version', version, 'term', term, 'writer', writer, 'snapshot', snapshot, 'state', state)
  redis.call('DEL', journal, history)
end
local first_entry = 10 + 2 * tonumber(taken_count)
for index = first_entry, #ARGV do redis.call('RPUSH', journal, ARGV[index]) end
if revision ~= over then redis.call('HSET', ledger, 'revision', revision) end
redis.call('SET', lease, 1, 'PX', lease_ms)
for index = 10, first_entry - 1, 2 do
  local account, reason = ARGV[index], ARGV[index + 1]
  if account == '' and redis.call('GET', halt) == reason then redis.call('DEL', halt) end
  if redis.call('HGET', account_halts, account) == reason then redis.call('HDEL', account_halts, account) end
end
local waiting, reason = redis.call('HGETALL', account_halts), redis.call('GET', halt)
if reason then table.insert(waiting, '') table.insert(waiting, reason) end
return waiting
"""

_encode = msgspec.json.Encoder().encode
_decode_entry = msgspec.json.Decoder(StoredEntry).decode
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
    ledgers: Ledgers
    entries: int
    """How many since the snapshot it includes."""


Halts = Mapping[bytes, bytes]
"""The reasons of halts that wait in Redis, by account. The empty name is all accounts."""


def spell_halts(halts: Halts) -> list[tuple[str, str | None]]:
    """Each as its reason and its account."""
    return [(reason.decode(errors="replace"), name.decode(errors="replace") or None) for name, reason in halts.items()]


class Store:
    """Every method may raise `redis.RedisError`, and `ConfigError` for a journal that must not be touched."""

    def __init__(self, redis: Redis, keep: int) -> None:
        self._redis, self._keep, self._script = redis, keep, redis.register_script(_WRITE)

    async def head(self) -> JournalHead:
        return _read_head(await self._redis.hmget(LEDGER, _FIELDS))

    async def is_leased(self) -> bool:
        return bool(await self._redis.exists(LEASE))

    async def request_halt(self, reason: str, account: str | None = None) -> None:
        await (self._redis.set(HALT, reason) if account is None else self._redis.hset(ACCOUNT_HALTS, account, reason))

    async def requested_halts(self) -> Halts:
        async with self._redis.pipeline() as pipe:
            pipe.get(HALT)
            pipe.hgetall(ACCOUNT_HALTS)
            of_all, of_accounts = await pipe.execute()
        return dict(of_accounts) | ({} if of_all is None else {b"": of_all})

    async def load(self, known: Copy | None = None) -> Copy:
        """Empty ledgers if none are stored. A `known` copy of the same snapshot is brought up to date in place."""
        async with self._redis.pipeline() as pipe:
            pipe.hmget(LEDGER, _FIELDS if known else [*_FIELDS, "state"])
            pipe.lrange(JOURNAL, known.entries if known else 0, -1)
            pipe.zrange(HISTORY_V1, -self._keep, -1)
            fields, entries, history = await pipe.execute()
        head, is_current = _read_head(fields[: len(_FIELDS)]), fields[0] == str(VERSION).encode()
        if known and not (is_current and 0 < known.head.snapshot == head.snapshot):
            return await self.load()
        if not head.revision:
            return Copy(head, Ledgers(self._keep), 0)
        state = fields[-1] or b""
        try:
            if fields[0] == b"1":
                return Copy(head, from_version_1(state, history, self._keep), 0)
            if fields[0] == b"2":
                return Copy(head, from_version_2(state, entries, self._keep), len(entries))
            ledgers = known.ledgers if known else Ledgers(self._keep, msgspec.json.decode(state, type=LedgersSnapshot))
            for entry in entries:
                ledgers.apply(_decode_entry(entry))
        except (ValueError, KeyError) as error:
            raise _unreadable(str(error)) from None
        return Copy(head, ledgers, len(entries) + (known.entries if known else 0))

    async def write(
        self, over: JournalHead, head: JournalHead, content: LedgersSnapshot | Sequence[NamedEntry], taken: Halts
    ) -> Halts | None:
        """Store a snapshot or append entries, in one step. If the store has left `over`, do nothing and give None.

        It removes the halts that were `taken` into the content, and returns those that wait.
        """
        state, entries = (
            (_encode(content), []) if isinstance(content, LedgersSnapshot) else (b"", map(_encode, content))
        )
        halts = [part for halt in taken.items() for part in halt]
        arguments = [over.revision, VERSION, *head, state, LEASE_MS, len(taken), *halts, *entries]
        keys = [LEDGER, JOURNAL, HALT, ACCOUNT_HALTS, LEASE, HISTORY_V1]
        reply = await self._script(keys, arguments)  # type: ignore[arg-type]
        return None if reply is None else dict(zip(reply[::2], reply[1::2], strict=True))


def _read_head(fields: Sequence[Any]) -> JournalHead:
    version, term, revision, writer, snapshot = fields
    if not any(fields):
        return JournalHead()
    if version not in (b"1", b"2", str(VERSION).encode()):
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
