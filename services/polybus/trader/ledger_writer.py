"""Keeps the desk and the stored ledger in step, so that nothing is announced before it is stored, or counted twice."""

import asyncio
from collections.abc import Callable
from typing import Protocol

from redis import RedisError

from polybus.runtime.config import Settings
from polybus.runtime.log import Log
from polybus.runtime.ports import Clock
from polybus.trader.marker import Marker
from polybus.trader.store import Head, Store
from polybus.trading import Desk, Ledger
from polybus.wire.orders import Approved, OrderMessage, Rejected

LOST = "the stored ledger was lost, wholly or in part; check `polybus ledger`, then `polybus resume`"

log = Log(__name__)


class Election(Protocol):
    @property
    def term(self) -> int | None: ...
    def supersede(self, term: int) -> None: ...


class LedgerWriter:
    """The leader first stores the ledger under its own name, and term, and an older term stores nothing after that.

    A standby keeps a copy, in case Redis and the leader are lost together.
    """

    def __init__(
        self,
        settings: Settings,
        store: Store,
        me: str,
        clock: Clock,
        leadership: Election,
        announce: Callable[[OrderMessage], None],
    ) -> None:
        self._settings, self._store, self._me, self._clock = settings.trader, store, me, clock
        self._leadership, self._announce = leadership, announce
        self._stored_term: int | None = None  # ours, once the ledger has been stored under it
        self.wake = asyncio.Event()
        """Set when there is something to store."""
        self.can_store = False
        self.marker = Marker(settings.data_dir)
        self._newest_seen = self.marker.read()
        self._lock = asyncio.Lock()
        self._outbox: list[OrderMessage] = []
        self._adopt(Head(), Ledger(self._settings.history))

    @property
    def active(self) -> bool:
        """Whether the desk may be used."""
        if self._leadership.term != self._stored_term:
            self._claimed = False
        return self._claimed

    def has_stored(self, desk: Desk, changes: int) -> bool:
        return desk is self.desk and self._stored_changes >= changes

    async def sync(self) -> None:
        async with self._lock:
            self.wake.clear()
            try:
                await self._sync()
            except (RedisError, OSError) as error:
                self.can_store = False
                log.sparingly("waiting for Redis", cause=str(error))
                self._release([message for message in self._outbox if isinstance(message, Rejected)])
            else:
                self.can_store = True
                log.reset("waiting for Redis")

    async def _sync(self) -> None:
        head = await self._store.head()
        if head.revision > self._head.revision and head.writer != self._me:
            self._adopt(*await self._store.load())
            self._saw(self._head.revision)
            head = self._head
        if (term := self._leadership.term) is None:
            return
        if head.term > term:
            # Either a leader has begun since we did, as across a split NATS, or the last one's clock was ahead.
            if term == self._stored_term and await self._store.is_leased():
                return
            self._leadership.supersede(head.term)
        elif self.active:
            await self._store.renew_lease()
        behind = head.revision < self._newest_seen
        if behind and self._head.writer != self._me:  # only our own last write is sure to be the last of all
            log.error("halting", cause=LOST)
            self.desk.halt(LOST)
        elif behind:
            log.warning("Redis has lost the ledger; putting it back")
        if head.halt is not None:
            self.desk.halt(head.halt)
        if behind or not self.active or self._stored_changes < self.desk.changes:
            await self._save(head, 0 if behind else self._stored_entries)

    async def _save(self, over: Head, first_entry: int) -> None:
        # Revisions are times, so that a ledger begun after a loss is newer than every copy of the old one.
        if (term := self._leadership.term) is None:
            return
        head = Head(max(over.revision + 1, self._newest_seen + 1, self._clock.wall_us()), self._me, term=term)
        changes, entries, messages = self.desk.changes, self.desk.ledger.state.entries, list(self._outbox)
        if not await self._store.save(self.desk.ledger, over, head, first_entry):
            self.wake.set()
            return
        self._head, self._stored_changes, self._stored_entries, self._claimed = head, changes, entries, True
        self._stored_term = term
        self._release(messages)
        self._saw(head.revision)

    def _adopt(self, head: Head, ledger: Ledger) -> None:
        if self._outbox:
            log.warning("another trader has taken over; dropping what was never stored", messages=len(self._outbox))
        self.desk = Desk(self._settings, ledger, self._emit)
        self._head, self._outbox, self._claimed = head, [], False
        self._stored_changes, self._stored_entries = 0, ledger.state.entries

    def _saw(self, revision: int) -> None:
        if revision > self._newest_seen:
            self._newest_seen = revision
            self.marker.write(revision)

    def _emit(self, message: OrderMessage) -> None:
        # Without Redis nothing is approved, and rejections move no money, so the outbox stays small.
        if isinstance(message, Rejected) and not self.can_store:
            self._announce(message)
        else:
            self._outbox.append(message)
            self.wake.set()

    def _release(self, messages: list[OrderMessage]) -> None:
        released = set(map(id, messages))
        self._outbox = [message for message in self._outbox if id(message) not in released]
        for message in messages:
            if isinstance(message, Approved) and self.desk.ledger.state.halt_reason is not None:
                log.warning("withholding an approval that a halt overtook", id=message.id)
            else:
                self._announce(message)
