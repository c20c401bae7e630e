"""The governor service: connects the governor to Redis and the bus."""

import asyncio
import os
import time

import msgspec
import psutil

from polybus.governor import status
from polybus.governor.governor import Governor
from polybus.governor.load import HostResources
from polybus.governor.planner import Announcer
from polybus.governor.policy import HOLD
from polybus.registry import Registry, connect_redis
from polybus.registry.leadership import Leadership, pause_secs
from polybus.registry.plan import share_plan
from polybus.runtime.bus.requests import serve
from polybus.runtime.cluster.membership import TIMEOUT_SECS
from polybus.runtime.log import Log
from polybus.runtime.messages import reports
from polybus.runtime.service.runner import Service, Step
from polybus.wire import subjects
from polybus.wire.health import HEALTHY, LEVEL_NAMES, ClusterStatus

STEP_SECS = 0.5
UPKEEP_SECS = 1.0

log = Log(__name__)
_decode_report = msgspec.json.Decoder(reports.Report).decode


async def run(service: Service) -> None:
    async with connect_redis(service.settings) as redis:
        await GovernorService(service, Registry(redis)).run()


class GovernorService:
    """Health and checks never wait for Redis; only the writing of the plan does."""

    def __init__(self, service: Service, registry: Registry) -> None:
        self._service, self._registry = service, registry
        self._governor = Governor(service.settings, HostResources(os.cpu_count() or 1, psutil.virtual_memory().total))
        self._leadership = Leadership(service, registry, [registry.plan], self._take_over)
        self._announcer = Announcer()
        self._assessment = self._governor.assess(time.time())
        self._written = self._level = -1
        self._outdated = self._urgent = False
        self._next_offer = self._next_upkeep = 0.0
        self._writing = asyncio.Lock()

    async def run(self) -> None:
        service = self._service
        service.bus.subscribe(f"{reports.SUBJECT}.*", self._on_report)
        share_plan(service.bus, self._registry.plan)
        serve(service.requests, subjects.GET_STATUS, self._answer_status)
        status.export(service, self._leadership, self._governor, lambda: self._assessment)
        service.stats = lambda: {"active": self._leadership.is_active, "status": self._status()}
        steps: list[tuple[float, Step]] = [
            (reports.INTERVAL_SECS, self._publish_health),
            (service.settings.governor.scaling.check_interval_secs, self._check),
            (STEP_SECS, self._open_windows),
            (STEP_SECS, self._plan),
        ]
        await self._leadership.run(steps, self._watch_candidates(), self._hold_follows())

    def _take_over(self, inherited: bool) -> None:
        if inherited:
            plan, now = self._registry.plan, time.time()
            self._governor.restore(plan.rows, plan.header, now)
            self._announcer.restore(plan.rows, 1000 * (now - TIMEOUT_SECS))
        self._offer()
        self._assessment = self._governor.assess(time.time())
        self._leadership.spawn(self._plan())

    async def _watch_candidates(self) -> None:
        candidates, planner = self._registry.candidates, self._governor.planner
        async for changed in candidates.watch(restore=True):
            self._outdated |= bool(changed) or candidates.header.venue != self._governor.summary.venue
            self._urgent |= not changed.isdisjoint(planner.followed) or any(
                candidates.rows[market].followed for market in changed if market in candidates.rows
            )
            self._governor.summary = candidates.header
            await self._plan()

    async def _hold_follows(self) -> None:
        """Nothing else could bring them back if Redis and discovery lost them together."""
        async for _ in self._registry.follows.watch(restore=True):
            pass

    async def _plan(self) -> None:
        governor, registry = self._governor, self._registry
        async with self._writing:
            if not self._leadership.is_active:
                return
            if self._outdated and (self._urgent or time.monotonic() >= self._next_offer):
                self._offer()
            if (revision := governor.revision) != self._written and registry.candidates.version:
                rows = governor.planner.rows()
                if await registry.plan.write(rows, governor.budget):
                    self._written, self._assessment = revision, governor.assess(time.time())
                    for announcement in self._announcer.written(rows, governor.planner.dropped):
                        self._leadership.announce(*announcement)
            elif time.monotonic() >= self._next_upkeep:  # notices an emptied Redis, and refills it
                self._next_upkeep = time.monotonic() + UPKEEP_SECS
                await (registry.plan.write() if registry.plan.version else registry.plan.read())

    def _offer(self) -> None:
        candidates = self._registry.candidates
        if candidates.version:
            self._governor.offer(candidates.rows, candidates.header, time.time())
            self._outdated = self._urgent = False
            self._next_offer = time.monotonic() + pause_secs(len(candidates.rows))

    async def _open_windows(self) -> None:
        """Stays awake for an opening that comes before the next step."""
        while self._leadership.is_active:
            for announcement in self._announcer.opened(1000 * time.time()):
                self._leadership.announce(*announcement)
            if (wait := self._announcer.next_opening_ms / 1000 - time.time()) > STEP_SECS:
                return
            await asyncio.sleep(max(wait, 0.001))

    def _check(self) -> None:
        # Changing a plan that nobody can read would not reduce the load.
        if not self._leadership.is_active or not self._registry.reachable:
            self._governor.measure()
        elif decision := self._governor.check(time.time()):
            write = log.info if decision.action == HOLD else log.warning
            write(
                "decided", **{name: getattr(decision, name) for name in ("action", "reason", "detail", "budget_tokens")}
            )

    def _publish_health(self) -> None:
        self._assessment = self._governor.assess(time.time())
        health = self._assessment.health
        if self._leadership.is_active or (self._leadership.is_leader and not self._registry.reachable):
            self._service.bus.publish(subjects.HEALTH, msgspec.json.encode(health))
            if health.level != self._level:
                self._level = health.level
                write = log.info if health.level == HEALTHY else log.warning
                write("the health level has changed", to=LEVEL_NAMES[health.level], reasons=health.reasons)

    def _on_report(self, subject: str, payload: bytes, reply: str) -> None:
        self._governor.add_report(_decode_report(payload), time.time())

    async def _answer_status(self, subject: str, payload: bytes) -> ClusterStatus | None:
        return self._status() if self._leadership.is_leader else None

    def _status(self) -> ClusterStatus:
        enabled = self._service.settings.governor.enabled
        return status.cluster_status(self._governor, self._assessment.health, enabled, self._registry.plan.version)
