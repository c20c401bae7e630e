"""A worker, given a bus and a clock. The service supplies real ones; simulations, their own."""

import msgspec

from polybus.exchange.protocol import Exchange
from polybus.runtime.cluster.assignment import PARTITIONS, assign
from polybus.runtime.cluster.handover import Member
from polybus.runtime.cluster.membership import TICK_SECS
from polybus.runtime.config import Settings
from polybus.runtime.messages import feed
from polybus.runtime.messages.plan import Plan
from polybus.runtime.ports import Clock, Handler, Port
from polybus.worker.audit import Auditor
from polybus.worker.chores import Heartbeats, resyncs_due
from polybus.worker.desk import Desk, Observer
from polybus.worker.holdings import Holdings
from polybus.worker.lag import Lag
from polybus.worker.market import MarketState
from polybus.worker.partition import Partition

BURST_SECS = 0.3
"""A burst can be split between frames and batches. After this long, the rest of it is not coming."""


class Worker:
    """Call `tick` every `TICK_SECS`."""

    def __init__(
        self, me: str, settings: Settings, exchange: Exchange, port: Port, clock: Clock, observer: Observer
    ) -> None:
        self.desk = Desk(exchange, port.publish, clock, observer, self._new_epoch)
        self._heartbeats = Heartbeats(settings.heartbeat_secs)
        self.holdings = Holdings(self.desk, port, self._heartbeats, self._reader)
        self.member = Member("worker", me, port, clock, self.holdings, self._share, self._wake)
        self.late_at = self._busy_at = float("-inf")
        """When a batch last came too late to be shown."""
        self.backlog_secs = 0.0
        """How long the latest batch waited for us."""
        self.auditor = Auditor(
            self.desk, settings.connection_pool.audit_interval_secs, exchange.limits.tokens_per_audit
        )
        self._lag = Lag()
        self._settings, self._clock = settings.worker, clock
        self._members: frozenset[str] = frozenset()

    def set_plan(self, plan: Plan) -> None:
        self._wake()
        self.member.tick()  # gives up the partitions, if we have lost the right to speak for them
        self.holdings.set_plan(plan)

    def tick(self) -> None:
        desk = self.desk
        now = self._wake()
        if not self.member.tick():
            self.holdings.note_absence()
            return
        self.holdings.tick()
        checked = self.auditor.run(self._settings.verify_cpu_share * TICK_SECS)
        if now - self._busy_at > 2 * TICK_SECS:  # a backlog may hold the rest of a burst, and books would add to it
            checked += self._end_bursts(now)
            if markets := resyncs_due(desk, self.holdings.plan.followed):
                desk.publish(feed.RESYNC, msgspec.json.encode(markets))
        if checked:
            desk.observer.changed(checked, desk.wall_us())
        self._heartbeats.send(now)
        self._lag.forget_old(now)
        desk.observer.tick()

    def audits_due(self) -> list[str]:
        """The tokens whose REST books `auditor` is to be given."""
        self._wake()
        holdings = self.holdings
        share = len(self.member.handover.held) / PARTITIONS
        return self.auditor.due(holdings.markets.values(), holdings.plan.followed, share)

    def stop(self) -> None:
        """Flag whatever nobody took over."""
        if self.member.has_lease(self._wake()):
            for market in self.holdings.markets.values():
                market.go_stale("the worker stopped")
        self.member.handover.forget_all()
        self.member.membership.sign_off()

    def _end_bursts(self, now: float) -> list[MarketState]:
        in_burst = self.desk.in_burst
        ended = [market for market, since in in_burst.items() if now - since >= BURST_SECS and not market.expected_by]
        for market in ended:
            market.end_burst()
        return ended

    def _wake(self) -> float:
        self.desk.now = now = self._clock.now()
        return now

    def _reader(self, partition: Partition) -> Handler:
        desk, clock, lag, max_lag = self.desk, self._clock.now, self._lag.of, self._settings.max_lag_secs

        def read(subject: str, payload: bytes, reply: str) -> None:
            desk.now = now = clock()
            if not self.member.has_lease(now):
                return
            batch = feed.decode(payload)
            self.backlog_secs = waited = lag(batch.source, batch.sent, now)
            if late := waited > max_lag:
                self.late_at = now
            if waited > max_lag / 4:
                self._busy_at = now
            partition.receive(batch, late)
            if batch.records:
                desk.counts.batch.add(int((clock() - now) * 1e6))

        return read

    def _share(self, members: frozenset[str]) -> set[str]:
        if self._members - members - {self.member.me}:
            self.holdings.note_failure()
        self._members = members
        return {str(number) for number, owner in assign(range(PARTITIONS), members).items() if owner == self.member.me}

    def _new_epoch(self, after: int) -> int:
        return self.member.membership.roster.new_epoch(self._clock.wall_us(), after)
