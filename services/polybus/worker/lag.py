"""Measures how long batches wait on their way to a worker, without synchronised clocks."""

DRIFT = 1e-4
"""Seconds a second by which two machines' monotonic clocks may part."""
FORGET_SECS = 600.0


class Lag:
    """The quickest batch seen from a source gives the offset between our clocks; anything slower has waited."""

    def __init__(self) -> None:
        self._quickest: dict[str, tuple[float, float]] = {}

    def of(self, source: str, sent: float, now: float) -> float:
        offset, seen = self._quickest.get(source) or (now - sent, now)
        waited = now - sent - offset - DRIFT * (now - seen)
        if waited <= 0:
            self._quickest[source] = now - sent, now
            return 0.0
        return waited

    def forget_old(self, now: float) -> None:
        self._quickest = {source: entry for source, entry in self._quickest.items() if now - entry[1] < FORGET_SECS}
