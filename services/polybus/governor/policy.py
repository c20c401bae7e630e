"""Whether to expand, hold, split or contract."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Final

from polybus.governor.load import Load, Quantiles
from polybus.runtime.config import Settings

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

RELIEF = 0.8
"""A resource that forced a contraction must fall to this share of its target, or expanding would only undo that."""
MAX_PATIENCE = 32
SOON = 3
"""A contraction within this many cooldowns of an expansion shows that the expansion went too far."""


@dataclass(frozen=True)
class Advice:
    action: str
    reason: str
    detail: str
    members: frozenset[str] = frozenset()
    shards: frozenset[int] = frozenset()
    """With `members`, where the trouble is. If both are empty, it is everywhere."""


def recommend(load: Load, settings: Settings, shed_for: str | None = None) -> Advice:
    """What one measurement calls for. `shed_for` is the reason for the last contraction."""
    return _overload(load, settings) or _backlog(load) or _headroom(load, settings, shed_for)


def _resources(load: Load, settings: Settings) -> list[tuple[str, dict[str, float], float]]:
    targets = settings.resources
    return [("memory", load.memory, targets.memory_usage_target), ("cpu", load.cpu, targets.cpu_usage_target)]


def _overload(load: Load, settings: Settings) -> Advice | None:
    targets = settings.governor.latency
    most_p95 = targets.target_p95_ms * settings.governor.scaling.contract_threshold
    for name, most in (("p99", targets.max_p99_ms), ("p95", most_p95)):
        if load.latency and (found := getattr(load.latency, name)) > most:
            slow = _over({member: getattr(each, name) for member, each in load.worker_latency.items()}, most)
            return Advice(CONTRACT, name, f"{name} is {found:.3g} ms, over {most:g} ms", slow)
    for name, usage, target in _resources(load, settings):
        if members := _over(usage, target):
            return Advice(CONTRACT, name, f"{name} is at {max(usage.values()):.0%}, over {target:.0%}", members)
    if load.lagging:
        return Advice(CONTRACT, "lagging", "a worker cannot keep up with its feed", load.lagging)
    return None


def _backlog(load: Load) -> Advice | None:
    if shards := load.slow_consumer:
        return Advice(SPLIT, "slow_consumer", f"the venue closed {_named(shards)} with 1013", shards=shards)
    if shards := load.growing_lag:
        # More sockets do not widen a link or speed up a reader that most of them suffer from.
        action = CONTRACT if len(shards) > max(1, load.shards / 2) else SPLIT
        return Advice(action, "growing_lag", f"the venue lag keeps growing on {_named(shards)}", shards=shards)
    return None


def _headroom(load: Load, settings: Settings, shed_for: str | None) -> Advice:
    if load.latency is None or not load.complete:
        return Advice(HOLD, "missing_data", "some reports, sockets or books were missing, or nothing was published")
    for name, usage, target in _resources(load, settings):
        if name == shed_for and _over(usage, RELIEF * target):
            return Advice(HOLD, "near_target", f"{name} is at {max(usage.values()):.0%}, close to {target:.0%}")
    targets = settings.governor.latency
    least_p95 = targets.target_p95_ms * settings.governor.scaling.expand_threshold
    found = load.latency
    figures = ", ".join(f"{name} {value:.3g} ms" for name, value in zip(Quantiles._fields, found, strict=True))
    if found.p95 < least_p95 and found.p50 <= targets.target_p50_ms and found.p99 <= targets.target_p99_ms:
        return Advice(EXPAND, "headroom", figures)
    return Advice(HOLD, "near_target", figures)


def _over(figures: Mapping[str, float], most: float) -> frozenset[str]:
    return frozenset(member for member, figure in figures.items() if figure > most)


def _named(shards: frozenset[int]) -> str:
    return f"shard {', '.join(map(str, sorted(shards)))}"


class Pace:
    """The cooldown. Each expansion that has to be undone doubles the wait for the next, which damps a see-saw."""

    def __init__(self, cooldown_secs: float, check_secs: float) -> None:
        self.changed_at = -math.inf
        self._cooldown, self._period = cooldown_secs, max(cooldown_secs, check_secs)
        self._last_action = HOLD
        self._patience = 1
        self._cliff: int | None = None
        """The budget that was last found to be too much."""

    def wait_secs(self, action: str, budget: int, now: float) -> float:
        """`budget` is what the action would lead to."""
        risky = action == EXPAND and self._cliff is not None and budget >= self._cliff
        return max(0.0, self.changed_at + (self._patience * self._period if risky else self._cooldown) - now)

    def record(self, action: str, budget: int, now: float) -> None:
        """`budget` is the one before the action."""
        if action == CONTRACT and self._last_action == EXPAND and now - self.changed_at <= SOON * self._period:
            self._patience, self._cliff = min(2 * self._patience, MAX_PATIENCE), budget
        elif action == EXPAND and self._cliff is not None and budget >= self._cliff:
            self._patience, self._cliff = 1, None
        self.changed_at, self._last_action = now, action
