"""Whether to expand, hold, split or contract."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Final

from polybus.governor.load import Load, Quantiles
from polybus.runtime.config import Settings
from polybus.runtime.pacing import Backoff

EXPAND: Final = "expand"
HOLD: Final = "hold"
SPLIT: Final = "split"
CONTRACT: Final = "contract"

_OVERLOADS = ("p95", "p99", "memory", "cpu", "lagging")
_BACKLOGS = ("slow_consumer", "growing_lag")
REASONS: Final = {
    EXPAND: ("headroom",),
    HOLD: ("at_limit", "near_target", "missing_data", "cooldown", "nothing_to_shed"),
    SPLIT: _BACKLOGS,
    CONTRACT: _OVERLOADS + _BACKLOGS,
}

RECOVERED_SHARE = 0.8
"""A resource that forced a contraction must fall to this share of its target, or expanding would only undo that."""
MAX_WAIT_PERIODS = 32
SOON = 3
"""A contraction within this many cooldowns of an expansion shows that the expansion went too far."""


@dataclass(frozen=True)
class Recommendation:
    action: str
    reason: str
    detail: str
    members: frozenset[str] = frozenset()
    shards: frozenset[int] = frozenset()
    """With `members`, where the trouble is. If both are empty, it is everywhere."""


def recommend(load: Load, settings: Settings, shed_for: str | None = None) -> Recommendation:
    """What one measurement calls for. `shed_for` is the reason for the last contraction."""
    return _overload(load, settings) or _backlog(load) or _headroom(load, settings, shed_for)


def _resources(load: Load, settings: Settings) -> list[tuple[str, dict[str, float], float]]:
    targets = settings.resources
    return [("memory", load.memory, targets.memory_usage_target), ("cpu", load.cpu, targets.cpu_usage_target)]


def _overload(load: Load, settings: Settings) -> Recommendation | None:
    targets = settings.governor.latency
    most_p95 = targets.target_p95_ms * settings.governor.scaling.contract_threshold
    for name, most in (("p99", targets.max_p99_ms), ("p95", most_p95)):
        if load.latency and (found := getattr(load.latency, name)) > most:
            slow = _over({member: getattr(each, name) for member, each in load.worker_latency.items()}, most)
            return Recommendation(CONTRACT, name, f"{name} is {found:,.1f} ms, over {most:g} ms", slow)
    for name, usage, target in _resources(load, settings):
        if members := _over(usage, target):
            return Recommendation(CONTRACT, name, f"{name} is at {max(usage.values()):.0%}, over {target:.0%}", members)
    if load.lagging:
        return Recommendation(CONTRACT, "lagging", "a worker cannot keep up with its feed", load.lagging)
    return None


def _backlog(load: Load) -> Recommendation | None:
    if shards := load.slow_consumer:
        return Recommendation(SPLIT, "slow_consumer", f"the venue closed {_named(shards)} with 1013", shards=shards)
    if shards := load.growing_lag:
        # More sockets do not widen a link or speed up a reader that most of them suffer from.
        action = CONTRACT if len(shards) > max(1, load.shards / 2) else SPLIT
        return Recommendation(action, "growing_lag", f"the venue lag keeps growing on {_named(shards)}", shards=shards)
    return None


def _headroom(load: Load, settings: Settings, shed_for: str | None) -> Recommendation:
    if load.latency is None or not load.complete:
        return Recommendation(
            HOLD, "missing_data", "some reports, sockets or books were missing, or nothing was published"
        )
    for name, usage, target in _resources(load, settings):
        if name == shed_for and _over(usage, RECOVERED_SHARE * target):
            return Recommendation(HOLD, "near_target", f"{name} is at {max(usage.values()):.0%}, close to {target:.0%}")
    targets = settings.governor.latency
    least_p95 = targets.target_p95_ms * settings.governor.scaling.expand_threshold
    found = load.latency
    figures = ", ".join(f"{name} {value:,.1f} ms" for name, value in zip(Quantiles._fields, found, strict=True))
    if found.p95 < least_p95 and found.p50 <= targets.target_p50_ms and found.p99 <= targets.target_p99_ms:
        return Recommendation(EXPAND, "headroom", figures)
    return Recommendation(HOLD, "near_target", figures)


def _over(figures: Mapping[str, float], most: float) -> frozenset[str]:
    return frozenset(member for member, figure in figures.items() if figure > most)


def _named(shards: frozenset[int]) -> str:
    return f"shard {', '.join(map(str, sorted(shards)))}"


class Cooldown:
    """Each expansion that has to be undone doubles the wait for the next, which damps oscillation."""

    def __init__(self, cooldown_secs: float, check_secs: float) -> None:
        self.changed_at = -math.inf
        self._secs, self._period = cooldown_secs, max(cooldown_secs, check_secs)
        self._last_action = HOLD
        self._backoff, self._undone = Backoff(2 * self._period, MAX_WAIT_PERIODS * self._period), 0
        self._too_high: int | None = None
        """The budget that was last found to be too much."""

    def wait_secs(self, action: str, budget: int, now: float) -> float:
        """`budget` is what the action would lead to."""
        is_retry = action == EXPAND and self._too_high is not None and budget >= self._too_high
        return max(0.0, self.changed_at + (self._backoff.wait(self._undone) if is_retry else self._secs) - now)

    def record(self, action: str, budget: int, now: float) -> None:
        """`budget` is the one before the action."""
        if action == CONTRACT and self._last_action == EXPAND and now - self.changed_at <= SOON * self._period:
            self._undone, self._too_high = self._undone + 1, budget
        elif action == EXPAND and self._too_high is not None and budget >= self._too_high:
            self._undone, self._too_high = 0, None
        self.changed_at, self._last_action = now, action
