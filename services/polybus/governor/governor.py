"""The governor without I/O: candidates, reports and the time go in; the plan, health and decisions come out."""

import math
from collections import Counter, deque
from collections.abc import Callable, Mapping

from polybus.governor.health import Assessment, HealthMonitor
from polybus.governor.load import HostResources, Load, LoadMeter, Members, working_legs
from polybus.governor.planner import Planner
from polybus.governor.policy import CONTRACT, EXPAND, HOLD, REASONS, SPLIT, Cooldown, Recommendation, recommend
from polybus.governor.shards import TrafficHistory
from polybus.registry.records import Assignment, Budget, Candidate, CatalogueSummary
from polybus.runtime.cluster.assignment import partition_of
from polybus.runtime.config import Settings
from polybus.runtime.messages.reports import Report, TrafficMeter
from polybus.wire.health import Decision
from polybus.wire.market import Market

DECISIONS_KEPT = 20
BUDGET_LIFE_SECS = 3600
"""A contraction older than this is not inherited: after a long stop, the cluster starts at its limits."""


class Governor:
    """`now` is Unix time in seconds. Call `assess` every second and `check` every check interval."""

    def __init__(self, settings: Settings, host: HostResources) -> None:
        scaling = settings.governor.scaling
        self.members, self.planner, self.traffic = Members(), Planner(settings), TrafficHistory()
        self.summary, self.load = CatalogueSummary(), Load()
        self.decisions: deque[Decision] = deque(maxlen=DECISIONS_KEPT)
        self.decided = Counter({(action, reason): 0 for action, reasons in REASONS.items() for reason in reasons})
        self.revision = 0
        """Rises whenever the plan may have changed."""
        self._settings, self._venue = settings, ""
        self._meter, self._rates = LoadMeter(settings, host), TrafficMeter()
        self._monitor = HealthMonitor(self.members, self.planner, settings.connection_pool.connections_per_shard)
        self._cooldown = Cooldown(scaling.cooldown_secs, scaling.check_interval_secs)
        self._complete = True
        self._shed_for: str | None = None
        self._down_since: dict[int, float] = {}

    @property
    def budget(self) -> Budget:
        return self.planner.budget(self._venue, int(1000 * max(0, self._cooldown.changed_at)))

    def restore(self, rows: Mapping[str, Assignment], budget: Budget, now: float) -> None:
        """Carry on from the plan in the registry."""
        self._venue, selection = budget.venue, self.planner.selection
        self.planner.restore(rows)
        inherit = self._settings.governor.enabled and 0 <= now - budget.changed_ms / 1000 < BUDGET_LIFE_SECS
        selection.budget, selection.shed = (budget.tokens, set(budget.shed)) if inherit else (None, set())
        self._cooldown.changed_at = budget.changed_ms / 1000 if inherit else -math.inf

    def offer(self, candidates: Mapping[str, Candidate], summary: CatalogueSummary, now: float) -> None:
        if summary.venue != self._venue:
            self.restore({}, Budget(summary.venue), now)
        self.summary = summary
        self.planner.offer(candidates, now)
        self.revision += 1

    def add_report(self, report: Report, now: float) -> None:
        self.members.add_report(report, now)
        self._meter.add_report(report)
        self._rates.hear(report)

    def assess(self, now: float) -> Assessment:
        self.members.forget_old(now)
        reported = self.members.shards()
        down = (
            each for each in self.planner.shards.shards if each not in reported or not working_legs(reported[each][1])
        )
        self._down_since = {number: self._down_since.get(number, now) for number in down}
        assessment = self._monitor.assess(self.summary, now)
        self._complete &= assessment.complete
        return assessment

    def measure(self) -> None:
        """Close a check interval. A standby does only this."""
        held = self.planner.held
        self.load, self._complete = self._meter.measure(self.planner.shards.shards, self._complete), True
        if (rates := self._rates.take()) is not None:
            self.traffic.add(rates, lambda market: held[market].record if market in held else None)

    def check(self, now: float) -> Decision | None:
        self.measure()
        decision = self._decide(now) if self._settings.governor.enabled else None
        if self._rescue(now) or (not self.planner.shards.down and self.planner.shards.rebalance(self.traffic, now)):
            self.planner.apply_moves()
            self.revision += 1
        return decision

    def _decide(self, now: float) -> Decision:
        selection = self.planner.selection
        before = selection.choice.tokens if selection.budget is None else selection.budget
        advice = self._act(self._feasible(recommend(self.load, self._settings, self._shed_for), now), now)
        if advice.action != HOLD:
            self._cooldown.record(advice.action, before, now)
            self.revision += 1
        decision = Decision(
            sent_us=int(now * 1e6),
            action=advice.action,
            reason=advice.reason,
            detail=advice.detail,
            budget_tokens=selection.budget_tokens,
        )
        last = self.decisions[-1] if self.decisions else None
        if last and last.action == advice.action == HOLD and last.reason == advice.reason:
            self.decisions.pop()
        self.decisions.append(decision)
        self.decided[advice.action, advice.reason] += 1
        return decision

    def _feasible(self, advice: Recommendation, now: float) -> Recommendation:
        selection = self.planner.selection
        if advice.action == HOLD:
            return advice
        if advice.action == EXPAND and selection.budget is None:
            return Recommendation(HOLD, "at_limit", f"load keeps nothing out; {advice.detail}")
        expanded = selection.budget_tokens + self._settings.governor.scaling.expand_step
        if wait := self._cooldown.wait_secs(advice.action, expanded, now):
            return Recommendation(HOLD, "cooldown", f"may {advice.action} in {math.ceil(wait)} s; {advice.detail}")
        if advice.action == SPLIT and not any(map(self.planner.shards.can_split, advice.shards)):
            return Recommendation(
                CONTRACT, advice.reason, f"{advice.detail}, which cannot be split", shards=advice.shards
            )
        return advice

    def _act(self, advice: Recommendation, now: float) -> Recommendation:
        planner, scaling = self.planner, self._settings.governor.scaling
        if advice.action == SPLIT:
            for number in sorted(advice.shards):
                planner.shards.split(number, self.traffic.latest, now)
            planner.apply_moves()
        elif advice.action == EXPAND:
            planner.selection.expand(scaling.expand_step)
            planner.apply_choice()
        elif advice.action == CONTRACT:
            if not planner.selection.contract(scaling.contract_step, self._concerns(advice)):
                return Recommendation(
                    HOLD, "nothing_to_shed", f"only followed and top markets are left; {advice.detail}"
                )
            self._shed_for = advice.reason
            planner.apply_choice()
        return advice

    def _concerns(self, advice: Recommendation) -> Callable[[Market], bool]:
        """Whether a market is on one of the members or shards that are overloaded."""
        partitions, shards, shard_of = set[int](), set(advice.shards), self.planner.shards.shard_of
        for member in advice.members & self.members.reports.keys():
            report = self.members.reports[member]
            partitions.update(report.worker.partitions if report.worker else ())
            shards.update(shard.shard for shard in (report.ingestor.shards if report.ingestor else ()))
        if not advice.members and not advice.shards:
            return lambda record: True
        return lambda record: shard_of[record.market] in shards or partition_of(record) in partitions

    def _rescue(self, now: float) -> bool:
        """When the venue lets only some sockets through, those should carry the top tier."""
        shards, wait_secs = self.planner.shards, self._settings.governor.planning.rescue_after_secs
        dead = [number for number, since in self._down_since.items() if now - since >= wait_secs]
        shards.down = set(self._down_since) if dead and len(self._down_since) < len(shards.shards) else set()
        if not shards.down:
            return False
        return shards.rescue(dead, self.planner.top_tier())
