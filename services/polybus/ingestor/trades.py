"""Recognises the second copy of a trade or a lifecycle event."""

from collections import deque
from dataclasses import dataclass, field

from polybus.runtime.config.feed import DedupSettings


@dataclass(slots=True)
class Recent:
    """One market's remembered identities, with their venue times."""

    ids: dict[str, int] = field(default_factory=dict)
    floor_ms: int = -1
    """Whatever is this old would have been forgotten by now, so it is taken for a copy."""


class Memory:
    """Bounds all markets' `Recent` together, by age and by number."""

    def __init__(self, settings: DedupSettings) -> None:
        self._settings = settings
        self._order: deque[tuple[float, Recent, str]] = deque()

    def __len__(self) -> int:
        return len(self._order)

    def is_new(self, recent: Recent, identity: str, ms: int | None, now: float, *, ceiling_ms: int = -1) -> bool:
        """Remember an event. Forgetting it will raise the floor to `ms`, but never past a known good `ceiling_ms`."""
        if identity in recent.ids or (ms is not None and ms <= recent.floor_ms):
            return False
        recent.ids[identity] = -1 if ms is None else min(ms, ceiling_ms)
        self._order.append((now, recent, identity))
        self.expire(now)
        return True

    def restore(self, recent: Recent, now: float) -> None:
        """Take on what another ingestor remembered."""
        self._order.extend((now, recent, identity) for identity in recent.ids)

    def expire(self, now: float) -> None:
        order, settings = self._order, self._settings
        while order and (len(order) > settings.max_cache_entries or now - order[0][0] > settings.cache_ttl_secs):
            _, recent, identity = order.popleft()
            recent.floor_ms = max(recent.floor_ms, recent.ids.pop(identity))
