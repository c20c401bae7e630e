"""The hard limits on a plan. Discovery refuses follows by them, and the governor plans within them."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from itertools import count
from typing import Self

from polybus.registry.records import MAX_CONNECTIONS, MAX_MARKETS, MAX_SUBSCRIPTIONS
from polybus.runtime.config import Settings

SPARE_CONNECTIONS = 2
SPARE_SHARE = 0.1


def _usable(connections: int) -> int:
    return connections - max(SPARE_CONNECTIONS, int(SPARE_SHARE * connections))


@dataclass(frozen=True)
class Capacity:
    """`shards` leaves connections free for replacements, which overlap with the legs that they replace."""

    markets: int
    subscriptions: int
    shards: int
    shard_tokens: int
    legs: int

    @classmethod
    def of(cls, settings: Settings) -> Self:
        config, pool = settings.exchange_config, settings.connection_pool
        return cls(
            markets=config.market_filter.max_markets,
            subscriptions=config.market_filter.max_subscriptions,
            shards=max(pool.num_shards, _usable(config.connections.max_connections) // pool.connections_per_shard),
            shard_tokens=config.connections.subscriptions_per_connection,
            legs=pool.connections_per_shard,
        )

    def socket_tokens(self, widths: Collection[int]) -> int:
        """Tokens that are sure to fit on the shards. `widths` are the distinct numbers of tokens in a market."""
        widest = max(widths, default=1)
        waste = self.shard_tokens % widest if len(widths) <= 1 else widest - 1
        return self.shards * max(0, self.shard_tokens - waste)

    def exceeded(self, markets: int, tokens: int, widths: Collection[int]) -> str | None:
        """The setting that forbids so many, if any."""
        if markets > self.markets:
            return MAX_MARKETS
        if tokens > self.subscriptions:
            return MAX_SUBSCRIPTIONS
        return MAX_CONNECTIONS if tokens > self.socket_tokens(widths) else None

    def needed(self, markets: int, tokens: int, widths: Collection[int]) -> dict[str, int]:
        """Every setting that forbids so many, by its full key, with the least value that allows them."""
        needed = {}
        if markets > self.markets:
            needed[f"exchange_config.market_filter.{MAX_MARKETS}"] = markets
        if tokens > self.subscriptions:
            needed[f"exchange_config.market_filter.{MAX_SUBSCRIPTIONS}"] = tokens
        if tokens > self.socket_tokens(widths):
            if per_shard := replace(self, shards=1).socket_tokens(widths):
                legs = math.ceil(tokens / per_shard) * self.legs
                connections = next(each for each in count(legs) if _usable(each) >= legs)
                needed[f"exchange_config.connections.{MAX_CONNECTIONS}"] = connections
            else:
                needed["exchange_config.connections.subscriptions_per_connection"] = tokens + max(widths)
        return needed
