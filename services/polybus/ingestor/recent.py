"""Recognises the second copy of a trade or a lifecycle event."""

from collections import deque
from dataclasses import dataclass, field

from polybus.runtime.config.feed import DedupSettings


@dataclass(slots=True)
class Recent:
    """One market's remembered identities, with their venue times."""

    ids: dict[str, int] = field(default_factory=dict)
    floor_ms: int = -1
    """The latest venue time of those that were forgotten."""
    floor_at: float = float("-inf")
    """When the last of those had come."""

    def may_have_forgotten(self, ms: int, sent_after: float) -> bool:
        """Whether a trade must be taken for a copy. The venue's clock can go back, so its time alone is no proof."""
        return ms <= self.floor_ms and sent_after <= self.floor_at


class RecentCache:
    """Bounds all markets' `Recent` together, by age and by number."""

    def __init__(self, settings: DedupSettings) -> None:
        self._settings = settings
        self._order: deque[tuple[float, Recent, str]] = deque()

    def __len__(self) -> int:
        return len(self._order)

    def is_new(self, recent: Recent, identity: str, now: float, ms: int = -1) -> bool:
        """Remember an event. Forgetting it will raise the floor to `ms`."""
        if identity in recent.ids:
            return False
        recent.ids[identity] = ms
        self._order.append((now, recent, identity))
        self.expire(now)
        return True

    def restore(self, recent: Recent, now: float) -> None:
        """Take on what another ingestor remembered."""
        recent.floor_at = now
        self._order.extend((now, recent, identity) for identity in recent.ids)

    def expire(self, now: float) -> None:
        order, settings = self._order, self._settings
        while order and (len(order) > settings.max_cache_entries or now - order[0][0] > settings.cache_ttl_secs):
            at, recent, identity = order.popleft()
            if (ms := recent.ids.pop(identity)) >= 0:
                recent.floor_ms, recent.floor_at = max(recent.floor_ms, ms), max(recent.floor_at, at)
