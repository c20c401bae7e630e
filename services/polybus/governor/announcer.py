"""The lifecycle messages that follow from the plan: `subscribed`, `dropped` and `window_open`."""

import math
from collections.abc import Callable, Iterator, Mapping

from polybus.registry.records import Assignment
from polybus.wire.catalogue import SUBSCRIBED
from polybus.wire.market import Market

News = tuple[str, Market]


class Announcer:
    """It is told of a plan once Redis has it, since only then will anyone act on it."""

    def __init__(self) -> None:
        self._subscribed: dict[str, Market] = {}
        self._unopened: dict[str, Market] = {}
        self._opened_until_ms = 0.0

    @property
    def next_opening_ms(self) -> float:
        return min((record.start_ms or 0 for record in self._unopened.values()), default=math.inf)

    def restore(self, rows: Mapping[str, Assignment], opened_until_ms: float) -> None:
        """Our predecessor has announced these, and the windows that opened before the given time."""
        self._opened_until_ms = opened_until_ms
        self._note(rows)

    def written(self, rows: Mapping[str, Assignment], dropped: Callable[[Market], Market]) -> Iterator[News]:
        """Discovery announces those that ended."""
        before = self._subscribed
        self._note(rows)
        yield from (("dropped", dropped(record)) for market, record in before.items() if market not in rows)
        yield from ((SUBSCRIBED, record) for market, record in self._subscribed.items() if market not in before)

    def opened(self, now_ms: float) -> list[News]:
        due = [record for record in self._unopened.values() if (record.start_ms or 0) <= now_ms]
        self._opened_until_ms = now_ms
        return [("window_open", self._unopened.pop(record.market)) for record in due]

    def _note(self, rows: Mapping[str, Assignment]) -> None:
        self._subscribed = {market: row.record for market, row in rows.items() if row.shard is not None}
        self._unopened = {
            market: record
            for market, record in self._subscribed.items()
            if record.series and (record.start_ms or 0) > self._opened_until_ms
        }
