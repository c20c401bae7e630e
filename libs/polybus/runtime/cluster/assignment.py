"""Which partition a market is in, and which member owns a partition or shard."""

from collections import Counter
from collections.abc import Collection
from hashlib import blake2b

from polybus.runtime.messages.feed import PARTITIONS
from polybus.wire.market import Market


def _stable_hash(text: str) -> int:
    return int.from_bytes(blake2b(text.encode(), digest_size=8).digest())


def partition_of_key(key: str) -> int:
    return _stable_hash(key) % PARTITIONS


def partition_of(market: Market) -> int:
    """All members of a neg-risk event share a partition, so one worker sees the whole basket."""
    return partition_of_key(market.basket.id if market.basket else market.market)


def assign(keys: Collection[int], members: Collection[str]) -> dict[int, str]:
    """Rendezvous hashing with bounded loads.

    No member has two keys more than another, and a join or a leave among N moves little more than 1/N of them.
    """
    if not members:
        return {}
    least, larger = divmod(len(keys), len(members))
    owners: dict[int, str] = {}
    loads: Counter[str] = Counter()
    for _, key, member in sorted((-_stable_hash(f"{member}/{key}"), key, member) for key in keys for member in members):
        if key not in owners and loads[member] < least + bool(larger):
            owners[key] = member
            loads[member] += 1
            larger -= loads[member] > least
    return owners
