"""Which partition a market is in, and which member owns a partition or shard."""

from collections.abc import Iterable
from hashlib import blake2b

from polybus.wire.market import Market

PARTITIONS = 64


def _stable_hash(text: str) -> int:
    return int.from_bytes(blake2b(text.encode(), digest_size=8).digest())


def partition_of_key(key: str) -> int:
    return _stable_hash(key) % PARTITIONS


def partition_of(market: Market) -> int:
    """All members of a neg-risk event share a partition, so one worker sees the whole basket."""
    return partition_of_key(market.basket.id if market.basket else market.market)


def owner_of(key: int, members: Iterable[str]) -> str | None:
    """Rendezvous hashing: when one of N members comes or goes, about 1/N of the keys move."""
    return max(members, key=lambda member: _stable_hash(f"{member}/{key}"), default=None)
