"""What is subscribed, and on which shard."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from polybus.wire.market import Market


@dataclass(frozen=True)
class Plan:
    """The governor's decision, as ingestors and workers see it. An unchanged record stays the same object."""

    version: int = 0
    markets: Mapping[str, Market] = field(default_factory=dict)
    shard_of: Mapping[str, int] = field(default_factory=dict)
    """Has the keys of `markets`."""
    followed: frozenset[str] = frozenset()
    closed: frozenset[str] = frozenset()
    """Markets that lately left the plan because they ended."""
