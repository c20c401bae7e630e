"""Keeps the journal in memory and the stored one in step, and lets only the latest leader write."""

from typing import Final, Protocol

from redis import RedisError

from polybus.runtime.log import Log
from polybus.runtime.ports import Clock
from polybus.trader.store import Copy, Halts, JournalHead, Marker, Store, spell_halts
from polybus.trading.baskets.ledger import STRATEGY_ACCOUNTS
from polybus.trading.ledgers import Announcement, Journals, Ledgers
from polybus.trading.system import TradingSystem
from polybus.wire.orders import Approved

LOST: Final = "the stored journal was lost, wholly or in part, so check `polybus ledger` first"
SNAPSHOT_ENTRIES: Final = 10_000
SLOW_SECS: Final = 1.0

log = Log(__name__)


class Election(Protocol):
    @property
    def term(self) -> int | None: ...
    def supersede(self, term: int) -> None: ...


class JournalOwner(Protocol):
    def start_system(self, journals: Journals) -> TradingSystem: ...
    def announce(self, message: Announcement) -> None: ...
    def wake(self) -> None:
        """There is something to store."""


class JournalWriter:
    """Writes are compare-and-set, so a new leader's first snapshot makes the old leader's next write fail.

    A standby keeps a copy, in case Redis and the leader are lost together. Call `sync` from one task.
    """

    def __init__(
        self, store: Store, marker: Marker, me: str, clock: Clock, election: Election, owner: JournalOwner
    ) -> None:
        self._store, self._marker, self._me, self._clock = store, marker, me, clock
        self._election, self._owner = election, owner
        self.journals = Journals(Ledgers(1), self._announce)
        self._copy: Copy | None = None  # what is known to be stored
        self._newest = marker.read()
        self._system: TradingSystem | None = None
        self._term: int | None = None  # the last under which we stored
        self._in_step = False  # the last write succeeded
        self._halts_taken: Halts = {}
        self._failed, self._busy_since = True, float("inf")

    @property
    def system(self) -> TradingSystem | None:
        """None unless we are the trader that acts."""
        if self._election.term != self._term:
            self._system = None
        return self._system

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
        in_step, self._in_step = self._in_step and self.system is not None and not is_news, False
        over = self._copy.head if in_step and self._copy else await self._look()
        if over is None or (term := self._election.term) is None or self._copy is None:
            return None
        journals, entries = self.journals, self.journals.queue.unstored
        length, whole = journals.queue.length, not in_step or self._copy.entries >= SNAPSHOT_ENTRIES
        # Revisions are times, so that a journal begun after a loss is later than every copy of the old one.
        revision = max(over.revision + 1, self._newest.revision + 1, self._clock.wall_us())
        head = JournalHead(term, revision, self._me, revision if whole else over.snapshot) if whole or entries else over
        halts = await self._store.write(over, head, journals.ledgers.snapshot if whole else entries, self._halts_taken)
        if halts is None:
            return self._owner.wake()
        self._copy, self._in_step = (
            Copy(head, journals.ledgers, 0 if whole else self._copy.entries + len(entries)),
            True,
        )
        if self._read_marker() and self._newest[:2] != head[:2]:
            if self._newest[:2] > head[:2]:  # a later leader has stored: after this write, or before Redis went back
                self._in_step = False
                return self._owner.wake()
            if self._newest[:2] > over[:2]:
                self._halt_as_lost()
        self._saw(head)
        self._halts_taken = halts
        for reason, account in spell_halts(halts):
            self._halt(reason, account)
        journals.queue.mark_stored(length)
        if self.system is None and self._election.term == term:
            self._term, self._system = term, self._owner.start_system(journals)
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
        if self.journals.ledgers.of["live"].state.halt_reason != LOST:
            log.error("halting", cause=LOST)
            self._halt(LOST, None)

    def _halt(self, reason: str, account: str | None) -> None:
        self.journals.halt(reason, account)
        if system := self.system:
            system.cancel_if_halted()

    def _adopt(self, copy: Copy) -> None:
        if self._copy and copy.head < self._copy.head:  # Redis went back while we read
            return
        if dropped := self.journals.queue.length - self.journals.queue.stored:
            log.warning("another trader has taken over; dropping what was never stored", entries=dropped)
        self._copy, self._system, self._halts_taken = copy, None, {}
        self.journals = Journals(copy.ledgers, self._announce, self._owner.wake)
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
            system = self.system
            if (
                system is None
                or system.engines["paper"].checks.halt_refusal(STRATEGY_ACCOUNTS["paper"])
                or self._clock.wall_us() >= message.expires_us
            ):
                log.warning("withholding an approval that a halt, its expiry or another leader overtook", id=message.id)
                return
        self._owner.announce(message)
