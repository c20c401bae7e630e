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


def same_market(one: Market, other: Market | None) -> bool:
    """A record may change in anything but what decides where its books are kept and published."""

    def placement(record: Market) -> object:
        return record.group, record.tokens, record.basket and record.basket.id

    return other is not None and placement(one) == placement(other)
