"""What an ingestor has done since it started."""

from collections import Counter
from dataclasses import dataclass, field

from polybus.runtime.service.metrics import Latency, zeros


@dataclass(slots=True)
class Counts:
    frames: int = 0
    bytes: int = 0
    events: int = 0
    duplicates: int = 0
    trades: int = 0
    unwanted: int = 0
    parse_errors: int = 0
    dials: Counter[str] = field(default_factory=lambda: zeros("opened", "failed"))
    closes: Counter[str] = field(default_factory=lambda: zeros("1000", "1006", "1008", "1013", "ours", "other"))
    recycles: Counter[str] = field(default_factory=lambda: zeros("started", "completed", "failed", "markets_moved"))
    resyncs: Counter[str] = field(default_factory=lambda: zeros("worker", "evidence"))
    twin_repairs: int = 0
    probes: int = 0
    latency: Latency = field(default_factory=Latency)

    def closed(self, code: int | None) -> None:
        """A code of None means that we closed the socket."""
        label = "ours" if code is None else str(code)
        self.closes[label if label in self.closes else "other"] += 1
