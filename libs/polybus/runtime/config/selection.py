"""Settings that decide which markets are subscribed, and how that adapts to load."""

from pydantic import Field

from polybus.runtime.config.section import Names, Section


class FollowSettings(Section):
    markets: Names = Field((), description="Slugs, ids or URLs of markets that are always subscribed")
    events: Names = Field((), description="Events whose markets are always subscribed")
    series: Names = Field((), description="Rolling series, such as `btc-updown-5m`")


class ResourceSettings(Section):
    auto_detect: bool = True
    memory_usage_target: float = 0.80
    cpu_usage_target: float = 0.70
    max_memory_mb: int | None = None
    worker_threads: int | None = None


class GovernorSettings(Section):
    enabled: bool = True


class DiscoverySettings(Section):
    pass


class MarketFilter(Section):
    max_markets: int = 500
    max_subscriptions: int = 2000


class ScoringSettings(Section):
    pass
