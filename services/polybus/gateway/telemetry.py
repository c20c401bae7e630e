"""What the gateway counts."""

from collections import Counter
from dataclasses import dataclass, field

REFUSALS = ("host", "origin", "body", "browsers", "connections", "message")


@dataclass
class Counts:
    responses: Counter[int] = field(default_factory=Counter)
    refused: Counter[str] = field(default_factory=lambda: Counter(dict.fromkeys(REFUSALS, 0)))
    sent_bytes: int = 0
    slow_browsers: int = 0
