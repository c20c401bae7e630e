"""Runs a service whose elected leader writes its tables, while the other instances stand by."""

import asyncio
from collections import Counter
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

import msgspec

from polybus.registry.registry import Registry
from polybus.registry.table import Table
from polybus.runtime.cancellation import cancel_and_wait
from polybus.runtime.cluster.membership import ACTIVE, TICK_SECS, Membership
from polybus.runtime.log import Log
from polybus.runtime.service.metrics import Reading
from polybus.runtime.service.runner import Service, Step
from polybus.wire import subjects
from polybus.wire.errors import NOT_READY, RequestError
from polybus.wire.market import Lifecycle, Market

IDLE_TICK_SECS = 0.25
"""Only an election needs the membership's own pace. Idle wake-ups are most of what these services cost."""
STANDBY_READ_SECS = 1.0
ROWS_PER_SEC = 5000
LIFECYCLE_TYPES = (
    "listed",
    "subscribed",
    "window_open",
    "price_to_beat",
    "tick_size",
    "clears_at",
    "dropped",
    "closed",
    "resolved",
)

log = Log(__name__)


def pause_secs(rows: int) -> float:
    """How long to let changes gather after a pass over so many rows, which bounds the CPU that such passes take."""
    return rows / ROWS_PER_SEC


class Leadership:
    """`take_over` is called on becoming active, and told whether another instance has written `tables` meanwhile."""

    def __init__(
        self, service: Service, registry: Registry, tables: Sequence[Table[Any, Any]], take_over: Callable[[bool], None]
    ) -> None:
        self._service, self._registry, self._tables, self._take_over = service, registry, tables, take_over
        self._membership = Membership(service.name, service.member, service.bus, service.clock)
        self._term: int | None = None
        self._inherited = False
        self._tasks: set[asyncio.Task[None]] = set()
        self._announced = Counter(dict.fromkeys(LIFECYCLE_TYPES, 0))
        service.not_ready = self.not_ready
        service.metrics.gauge("active", "Whether this instance is the active one", lambda: self.is_active)
        service.metrics.gauge("registry_stored", "Whether the last use of Redis succeeded", lambda: registry.reachable)
        service.metrics.counter("lifecycle_messages", "Messages on pm.v1.market", lambda: self._announced, "type")

    @property
    def is_leader(self) -> bool:
        return self._membership.is_leader and not self._service.stopping.is_set()

    @property
    def is_active(self) -> bool:
        """The leader, and up to date with the registry."""
        return self.is_leader and self._term == self._membership.term

    @property
    def has_other_leader(self) -> bool:
        """Another instance leads. While none does, as at a cold start, it is worth preparing."""
        return not self.is_leader and bool(self._membership.roster.peers(ACTIVE))

    def not_ready(self) -> str | None:
        return None if self._registry.reachable else "waiting for Redis"

    def should_answer(self) -> bool:
        """Raises `not_ready` in a leader that has never read the registry."""
        if self.is_leader and not self.is_active:
            raise RequestError(NOT_READY, f"{self._service.name} is waiting for Redis")
        return self.is_active

    def announce(self, kind: str, record: Market) -> None:
        message = Lifecycle(
            type=kind,
            source=record.source,
            market=record.market,
            sent_us=self._service.clock.wall_us(),
            record=record,
            reason=record.reason,
        )
        self._service.bus.publish(subjects.lifecycle(record.group, record.market), msgspec.json.encode(message))
        self._announced[kind] += 1

    def gauge(self, name: str, about: str, read: Callable[[], Reading], *labels: str) -> None:
        """A gauge of the whole cluster, which a standby leaves out."""
        self._service.metrics.gauge(name, about, lambda: read() if self.is_leader else {}, *labels)

    def spawn(self, job: Coroutine[Any, Any, None]) -> None:
        """Run a job that uses Redis, and so must have ended when `run` returns."""
        self._track(self._service.spawn(job))

    async def run(self, steps: Sequence[tuple[float, Step]], *jobs: Coroutine[Any, Any, None]) -> None:
        """Repeat `steps` at their intervals and run `jobs` until the service stops, then hand over at once."""
        for job in (*jobs, self._stand_by()):
            self.spawn(job)
        for secs, step in ((IDLE_TICK_SECS, self._membership.tick), *steps):
            self._track(self._service.every(secs, step))
        await self._service.stopping.wait()
        self._membership.sign_off()
        await cancel_and_wait(self._tasks)

    def _track(self, task: asyncio.Task[None]) -> None:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _stand_by(self) -> None:
        next_read = 0.0
        while True:
            if not self.is_active:
                self._membership.tick()
                self._term, now = None, self._service.clock.now()
                if now >= next_read or (self.is_leader and self._registry.reachable):
                    next_read = now + (STANDBY_READ_SECS if self._registry.reachable else IDLE_TICK_SECS)
                    await self._read_and_claim()
            await asyncio.sleep(
                STANDBY_READ_SECS if self.is_active else IDLE_TICK_SECS if self.has_other_leader else TICK_SECS
            )

    async def _read_and_claim(self) -> None:
        leading, term = self.is_leader, self._membership.term
        for table in self._tables:
            # A leader has nobody else to wait for, and writes its tables itself.
            self._inherited |= await table.read(restore=not leading) is not None
        if leading and self._registry.is_complete:
            log.info("this instance is now the active one")
            self._take_over(self._inherited)
            self._term, self._inherited = term, False
