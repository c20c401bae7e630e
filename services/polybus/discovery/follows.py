"""Who follows what, and which markets that covers now."""

import math
from collections import Counter
from collections.abc import Container, Iterable

from polybus.discovery.index import Index
from polybus.exchange.catalogue import Listing
from polybus.registry.capacity import Capacity
from polybus.registry.records import Follow
from polybus.wire.catalogue import MAX_FOLLOWS, Kind
from polybus.wire.errors import OVER_LIMIT, RequestError
from polybus.wire.market import Market

MAX_BATCHES = 16
LINGER_MS = 15 * 60_000
"""An ended window waits this long for its closure. Windows that never close must not pile up."""

Target = tuple[Kind, str]


class Follows:
    """A market is followed while any owner follows it, its event or its series."""

    def __init__(self, index: Index, capacity: Capacity, lead_secs: float, subscribed: Container[str]) -> None:
        self.rows: dict[str, Follow] = {}
        self.owners: dict[Target, dict[str, Follow]] = {}
        self.markets: Counter[str] = Counter()
        """Each followed market, with the number of targets that cover it."""
        self.revision = 0
        """Rises whenever `rows` changes."""
        self._index, self._capacity, self._subscribed = index, capacity, subscribed
        self._lead_ms = 1000 * lead_secs
        self._covered: dict[Target, tuple[str, ...]] = {}
        self._marked: set[Target] = set()
        self._refused: dict[str, set[Target]] = {}  # by batch, the latest last

    def add(self, follow: Follow) -> None:
        target = follow.kind, follow.name
        self.rows[follow.key] = self.owners.setdefault(target, {})[follow.owner] = follow
        self._marked.add(target)
        self.revision += 1

    def remove(self, follow: Follow) -> None:
        target = follow.kind, follow.name
        if self.rows.pop(follow.key, None) is None:
            return
        del self.owners[target][follow.owner]
        if not self.owners[target]:
            del self.owners[target]
        self._marked.add(target)
        self.revision += 1

    def remove_target(self, target: Target) -> None:
        for follow in list(self.owners.get(target, {}).values()):
            self.remove(follow)

    def names(self, kind: Kind) -> list[str]:
        return [name for each, name in self.owners if each == kind]

    def owners_of(self, record: Market) -> list[str]:
        targets = (target for target in _targets(record) if record.market in self._covered.get(target, ()))
        return sorted({owner for target in targets for owner in self.owners.get(target, ())})

    def mark(self, record: Market) -> None:
        """The market has come, gone or changed."""
        if self.owners:
            self._marked.update(target for target in _targets(record) if target in self.owners)

    def check_room(self, follow: Follow, now_ms: float, batch: str | None = None) -> None:
        """Raises `over_limit` unless the hard limits hold this and all other follows, at their peak.

        The message also counts what was refused earlier in the same `batch`, so the last one has the batch's total.
        """
        if follow.key not in self.rows and len(self.rows) >= MAX_FOLLOWS:
            raise RequestError(OVER_LIMIT, f"there are {MAX_FOLLOWS} follows already")
        target = follow.kind, follow.name
        if target in self.owners:
            return
        widths = self._peak({target}, now_ms)
        if not self._capacity.exceeded(len(widths), sum(widths), set(widths)):
            return
        if batch:
            refused = self._refused[batch] = self._refused.pop(batch, set())
            if len(refused) < MAX_FOLLOWS:
                refused.add(target)
            if len(self._refused) > MAX_BATCHES:
                del self._refused[next(iter(self._refused))]
            widths = self._peak(refused | {target}, now_ms)
        needed = self._capacity.needed(len(widths), sum(widths), set(widths))
        raises = " and ".join(f"{key} to {value}" for key, value in needed.items())
        total = f"{len(widths)} markets and {sum(widths)} tokens"
        raise RequestError(OVER_LIMIT, f"follows would need {total} in all; raise {raises}, then restart the cluster")

    def covers(self, target: Target, now_ms: float) -> list[Listing]:
        kind, name = target
        if kind == "market":
            listing = self._index.listings.get(name)
            return [listing] if listing and not listing.ended else []
        if kind == "event":
            members = self._index.open_in(self._index.events, name)
            return [each for each in members if not each.obstacle or each.record.market in self._subscribed]
        windows = [each for each in self._index.open_in(self._index.series, name) if self._is_due(each.record, now_ms)]
        return sorted(windows, key=lambda window: window.record.start_ms or 0)

    def unmet(self) -> list[str]:
        """Series without a window, and markets that the catalogue does not know."""
        return sorted(
            name
            for (kind, name) in self.owners
            if not self._covered.get((kind, name))
            and (kind == "series" or name not in (self._index.events if kind == "event" else self._index.listings))
        )

    def advance(self, now_ms: float) -> None:
        self._marked.update(target for target in self.owners if target[0] == "series")
        for follow in [each for each in self.rows.values() if (each.expires_ms or math.inf) <= now_ms]:
            self.remove(follow)

    def recompute(self, now_ms: float) -> set[str]:
        """Returns the markets that became followed or ceased to be."""
        changed: set[str] = set()
        for target in self._marked:
            old = self._covered.pop(target, ())
            new = tuple(each.record.market for each in self.covers(target, now_ms)) if target in self.owners else ()
            if new:
                self._covered[target] = new
            if new != old:
                changed ^= self._recount(old, new)
        self._marked.clear()
        return changed

    def _recount(self, old: Iterable[str], new: Iterable[str]) -> set[str]:
        changed = {market for market in new if market not in self.markets}
        self.markets.update(new)
        self.markets.subtract(old)
        for market in old:
            if not self.markets[market]:
                del self.markets[market]
                changed.add(market)
        return changed

    def _peak(self, more: set[Target], now_ms: float) -> list[int]:
        """The number of tokens of each market that would be followed at once, with `more` followed too."""
        taken = {market: self._index.listings[market] for market in self.markets if market in self._index.listings}
        taken |= {listing.record.market: listing for target in more for listing in self.covers(target, now_ms)}
        widths = [len(listing.record.outcomes) for listing in taken.values()]
        for series in {target for target in (*self.owners, *more) if target[0] == "series"}:
            widths += self._still_to_come(series, now_ms)
        return widths

    def _is_due(self, window: Market, now_ms: float) -> bool:
        if window.start_ms is None or window.end_ms is None or window.start_ms - self._lead_ms > now_ms:
            return False
        lingers = window.market in self._subscribed and now_ms < window.end_ms + LINGER_MS
        return now_ms < window.end_ms or lingers

    def _still_to_come(self, series: Target, now_ms: float) -> list[int]:
        """At a rollover a series holds the windows within the lead, the open one, and one that awaits closure."""
        windows = self._index.open_in(self._index.series, series[1])
        if not windows:
            return []
        record = windows[0].record
        length = max(1, (record.end_ms or 0) - (record.start_ms or 0))
        peak = min(math.ceil(self._lead_ms / length) + 2, len(windows) + 1)
        return [len(record.outcomes)] * (peak - len(self.covers(series, now_ms)))


def _targets(record: Market) -> Iterable[Target]:
    events: list[Target] = [("event", event) for event in (record.event, record.parent_event) if event]
    return ("market", record.market), *events, ("series", record.series or "")
