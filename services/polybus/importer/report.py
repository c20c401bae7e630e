"""What an import found, and how good its recording is."""

from collections import Counter

from msgspec import Struct, field


class Skipped(Struct):
    count: int
    first: str
    """The file and the line of the first."""


class ImportReport(Struct):
    from_us: int = 0
    to_us: int = 0
    files: int = 0
    """Of the recording."""
    frames: int = 0
    """Read from the input, copies included."""
    markets: int = 0
    without_record: int = 0
    """Markets that are named by their ids, and have no fee."""
    with_result: int = 0
    book_events: int = 0
    trades: int = 0
    prices: int = 0
    live_us: int = 0
    covered_us: int = 0
    """The time for which the input has each market, summed over the markets."""
    gaps: Counter[str] = field(default_factory=Counter)
    """By cause."""
    skipped: dict[str, Skipped] = {}
    """Lines, by cause."""
    warnings: list[str] = []

    @property
    def live_share(self) -> float:
        return self.live_us / self.covered_us if self.covered_us else 0.0

    def skip(self, cause: str, place: str) -> None:
        self.skipped.setdefault(cause, Skipped(0, place)).count += 1
