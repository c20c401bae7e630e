"""The hard limits on a plan. Discovery refuses follows by them, and the governor plans within them."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

from polybus.registry.records import MAX_CONNECTIONS, MAX_MARKETS, MAX_SUBSCRIPTIONS
from polybus.runtime.config import Settings

SPARE_CONNECTIONS = 2
SPARE_SHARE = 0.1


@dataclass(frozen=True)
class Capacity:
    """`shards` leaves connections free for replacements, which overlap with the legs that they replace."""

    markets: int
    subscriptions: int
    shards: int
    shard_tokens: int

    @classmethod
    def of(cls, settings: Settings) -> Self:
        config, pool = settings.exchange_config, settings.connection_pool
        connections = config.connections.max_connections
        spare = max(SPARE_CONNECTIONS, int(SPARE_SHARE * connections))
        return cls(
            markets=config.market_filter.max_markets,
            subscriptions=config.market_filter.max_subscriptions,
            shards=max(pool.num_shards, (connections - spare) // pool.connections_per_shard),
            shard_tokens=config.connections.subscriptions_per_connection,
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
