"""A worker, given a bus and a clock. The service supplies real ones; simulations, their own."""

import msgspec

from polybus.exchange.protocol import Exchange
from polybus.runtime.cluster.assignment import assign
from polybus.runtime.cluster.handover import Member
from polybus.runtime.cluster.membership import TICK_SECS
from polybus.runtime.config import Settings
from polybus.runtime.messages import feed
from polybus.runtime.messages.feed import PARTITIONS
from polybus.runtime.messages.plan import Plan
from polybus.runtime.ports import Clock, Port
from polybus.worker.audit import Auditor
from polybus.worker.context import Observer, WorkerContext
from polybus.worker.market import MarketState
from polybus.worker.partition_handover import AssignedPartitions
from polybus.worker.status import Cause
from polybus.worker.timers import Heartbeats

BURST_SECS = 0.3
"""A burst can be split between frames and batches. After this long, the rest of it is not coming."""


class Worker:
    """Call `tick` every `TICK_SECS`."""

    def __init__(
        self, me: str, settings: Settings, exchange: Exchange, port: Port, clock: Clock, observer: Observer
    ) -> None:
        codec = exchange.codec()
        self.context = WorkerContext(codec, port.publish, clock.wall_us, self._new_epoch, observer, clock.now())
        self._heartbeats = Heartbeats(settings.heartbeat_secs)
        self.partitions = AssignedPartitions(self.context, self._heartbeats, settings.worker.max_lag_secs)
        self.markets, self.reader, self.clock = self.partitions.markets, self.partitions.reader, clock
        self.member = Member("worker", me, port, clock, self.partitions, self._share, self._wake)
        interval_secs, tokens = settings.connection_pool.audit_interval_secs, exchange.limits.tokens_per_audit
        self.auditor = Auditor(self.context, self.markets, clock.now, interval_secs, tokens)
        self._audit_secs = settings.worker.verify_cpu_share * TICK_SECS
        self._members: frozenset[str] = frozenset()
        self._interest, self._interest_at = 0, float("-inf")
        port.subscribe(f"{feed.SUBJECT}.{me}", self._read)

    def set_plan(self, plan: Plan) -> None:
        self._wake()
        self.member.tick()  # gives up the partitions, if our lease has ended
        self.partitions.set_plan(plan)

    def tick(self) -> None:
        context, now = self.context, self._wake()
        if not self.member.tick():
            self.partitions.note_absence()
            return
        if self._interest != self.reader.interest or now - self._interest_at >= feed.IDLE_SECS:
            self._interest, self._interest_at = self.reader.interest, now
            context.publish(feed.INTEREST, feed.encode(feed.Interest(self.member.me, self._interest)))
        self.partitions.tick()
        checked = self.auditor.run(self._audit_secs)
        if now - self.reader.busy_at > 2 * TICK_SECS:  # a backlog may hold the rest of a burst, and books add to it
            checked += self._end_bursts(now)
            if markets := context.resyncs.due(now, self.partitions.plan.followed):
                context.counts.resyncs += len(markets)
                context.publish(feed.RESYNC, msgspec.json.encode(markets))
        if checked:
            context.observer.changed(checked, context.wall_us())
        self._heartbeats.send(now)
        context.observer.tick()

    def audits_due(self) -> list[str]:
        """The tokens whose REST books `auditor` is to be given."""
        self._wake()
        share = len(self.member.handover.held) / PARTITIONS
        return self.auditor.due(self.partitions.plan.followed, self.reader.sequenced, share)

    def stop(self) -> None:
        """Flag whatever nobody took over."""
        if self.member.has_lease(self._wake()):
            for market in self.markets.values():
                market.go_stale(Cause.WORKER_STOPPED)
        self.member.handover.forget_all()
        self.member.membership.sign_off()

    def _read(self, subject: str, payload: bytes, reply: str) -> None:
        self.context.now = now = self.clock.now()
        if self.member.has_lease(now):
            batch = feed.decode(payload)
            self.reader.receive(batch)
            if batch.records:
                self.context.counts.batch.add(int((self.clock.now() - now) * 1e6))

    def _end_bursts(self, now: float) -> list[MarketState]:
        overdue = (self.markets[key] for key, since in self.context.in_burst.items() if now - since >= BURST_SECS)
        ended = [market for market in overdue if not market.machine.next_ingestor]
        for market in ended:
            market.end_burst()
        return ended

    def _wake(self) -> float:
        self.context.now = now = self.clock.now()
        return now

    def _share(self, members: frozenset[str]) -> set[str]:
        if self._members - members - {self.member.me}:
            self.partitions.note_failure()
        self._members = members
        return {str(number) for number, owner in assign(range(PARTITIONS), members).items() if owner == self.member.me}

    def _new_epoch(self, after: int) -> int:
        return self.member.membership.roster.new_epoch(self.clock.wall_us(), after)
