"""How busy each market has lately been."""

from collections import deque
from collections.abc import Callable, Mapping

from polybus.wire.market import Market

SUSTAINED_CHECKS = 3


def stream_of(record: Market) -> str:
    """A series counts as one: its traffic passes from each window to the next, which must be ready for it."""
    return record.series or record.market


class Traffic:
    """Events a second over the last few checks. A burst within one of them moves nothing."""

    def __init__(self) -> None:
        self._history: deque[dict[str, float]] = deque(maxlen=SUSTAINED_CHECKS)

    def add(self, rates: Mapping[str, float], record_of: Callable[[str], Market | None]) -> None:
        streams: dict[str, float] = {}
        for market, rate in rates.items():
            if record := record_of(market):
                streams[stream_of(record)] = streams.get(stream_of(record), 0) + rate
        self._history.append(streams)

    @property
    def latest(self) -> Mapping[str, float]:
        return self._history[-1] if self._history else {}

    def sustained(self) -> dict[str, float]:
        """The lowest rate of each stream that had traffic throughout."""
        if len(self._history) < SUSTAINED_CHECKS:
            return {}
        lowest = dict(self._history[0])
        for rates in list(self._history)[1:]:
            lowest = {stream: min(rate, rates[stream]) for stream, rate in lowest.items() if stream in rates}
        return lowest

    def peak(self, stream: str) -> float:
        return max((rates.get(stream, 0) for rates in self._history), default=0)
