"""Keeps the journal in memory and the stored one in step, and lets only the latest leader write."""

from typing import Final, Protocol

from redis import RedisError

from polybus.runtime.log import Log
from polybus.runtime.ports import Clock
from polybus.trader.store import Copy, JournalHead, Marker, Store
from polybus.trading.engine import TradingEngine
from polybus.trading.entries import HaltChanged
from polybus.trading.journal import Journal
from polybus.trading.ledger import Announcement, Ledger
from polybus.wire.orders import Approved

LOST: Final = "the stored journal was lost, wholly or in part; check `polybus ledger`, then `polybus resume`"
SNAPSHOT_ENTRIES: Final = 10_000
SLOW_SECS: Final = 1.0

log = Log(__name__)


class Election(Protocol):
    @property
    def term(self) -> int | None: ...
    def supersede(self, term: int) -> None: ...


class JournalOwner(Protocol):
    def start_engine(self, journal: Journal) -> TradingEngine: ...
    def announce(self, message: Announcement) -> None: ...
    def wake(self) -> None:
        """There is something to store."""


class JournalWriter:
    """A leader first stores a snapshot under its term. Each write names the revision before it, so that ends the last.

    A standby keeps a copy, in case Redis and the leader are lost together. Call `sync` from one task.
    """

    def __init__(
        self, store: Store, marker: Marker, me: str, clock: Clock, election: Election, owner: JournalOwner
    ) -> None:
        self._store, self._marker, self._me, self._clock = store, marker, me, clock
        self._election, self._owner = election, owner
        self.journal = Journal(Ledger(1), self._announce)
        self._copy: Copy | None = None  # what is known to be stored
        self._newest = marker.read()
        self._engine: TradingEngine | None = None
        self._term: int | None = None  # the last under which we stored
        self._in_step = False  # the last write succeeded
        self._halt_taken: bytes | None = None
        self._failed, self._busy_since = True, float("inf")

    @property
    def engine(self) -> TradingEngine | None:
        """None unless we are the trader that acts."""
        if self._election.term != self._term:
            self._engine = None
        return self._engine

    @property
    def can_store(self) -> bool:
        return not self._failed and self._clock.now() < self._busy_since + SLOW_SECS

    async def sync(self) -> None:
        self._busy_since = self._clock.now()
        try:
            await self._sync()
        except (RedisError, OSError) as error:
            self._failed = True
            log.sparingly("waiting for Redis", cause=str(error))
        else:
            self._failed = False
            log.reset("waiting for Redis")
        self._busy_since = float("inf")

    async def _sync(self) -> None:
        is_news = self._read_marker()  # before Redis, whose head can then be older only if it has gone back
        in_step, self._in_step = self._in_step and self.engine is not None and not is_news, False
        over = self._copy.head if in_step and self._copy else await self._look()
        if over is None or (term := self._election.term) is None or self._copy is None:
            return None
        journal, entries, halt_taken = self.journal, self.journal.unstored, self._halt_taken
        length, whole = journal.length, not in_step or self._copy.entries >= SNAPSHOT_ENTRIES
        # Revisions are times, so that a journal begun after a loss is later than every copy of the old one.
        revision = max(over.revision + 1, self._newest.revision + 1, self._clock.wall_us())
        head = JournalHead(term, revision, self._me, revision if whole else over.snapshot) if whole or entries else over
        written = await self._store.write(over, head, journal.ledger.state if whole else entries, halt_taken)
        if written is None:
            return self._owner.wake()
        self._copy, self._in_step = Copy(head, journal.ledger, 0 if whole else self._copy.entries + len(entries)), True
        if self._read_marker() and self._newest[:2] != head[:2]:
            if self._newest[:2] > head[:2]:  # a later leader has stored: after this write, or before Redis went back
                self._in_step = False
                return self._owner.wake()
            if self._newest[:2] > over[:2]:
                self._halt_as_lost()
        self._saw(head)
        self._halt_taken = written.halt
        if written.halt is not None:
            journal.append(HaltChanged(written.halt.decode(errors="replace")))
        journal.mark_stored(length)
        if self.engine is None and self._election.term == term:
            self._term, self._engine = term, self._owner.start_engine(journal)
        return None

    async def _look(self) -> JournalHead | None:
        """Take on what another has stored. Returns the head to write over, if we may."""
        head = await self._store.head()
        if self._copy is None or (head.writer != self._me and head > self._copy.head):
            self._adopt(await self._store.load(self._copy))
            head = self._copy.head if self._copy else head
        if (term := self._election.term) is None:
            return None
        if max(head.term, self._newest.term) > term:
            # Either a leader has begun since we did, as across a split NATS, or the last one's clock was ahead.
            if term == self._term and await self._store.is_leased():
                return None
            self._election.supersede(max(head.term, self._newest.term))
        if head[:2] < self._newest[:2]:
            self._halt_as_lost()
        return head

    def _halt_as_lost(self) -> None:
        if self.journal.ledger.state.halt_reason != LOST:
            log.error("halting", cause=LOST)
            self.journal.append(HaltChanged(LOST))

    def _adopt(self, copy: Copy) -> None:
        if self._copy and copy.head < self._copy.head:  # Redis went back while we read
            return
        if dropped := self.journal.length - self.journal.stored:
            log.warning("another trader has taken over; dropping what was never stored", entries=dropped)
        self._copy, self._engine, self._halt_taken = copy, None, None
        self.journal = Journal(copy.ledger, self._announce, self._owner.wake)
        self._saw(copy.head)

    def _read_marker(self) -> bool:
        """Whether another trader with the same `data_dir` has seen a later head than we have."""
        if is_news := (marked := self._marker.read())[:2] > self._newest[:2]:
            self._newest = marked
        return is_news

    def _saw(self, head: JournalHead) -> None:
        if head[:2] > self._newest[:2]:
            self._newest = head
            if head[:2] > self._marker.read()[:2]:
                self._marker.write(head)

    def _announce(self, message: Announcement) -> None:
        """Users' own executors act on an approval, so it passes the checks of an order that is being sent."""
        if isinstance(message, Approved):
            engine = self.engine
            if (
                engine is None
                or engine.ledger.state.halt_reason is not None
                or self._clock.wall_us() >= message.expires_us
            ):
                log.warning("withholding an approval that a halt, its expiry or another leader overtook", id=message.id)
                return
        self._owner.announce(message)
