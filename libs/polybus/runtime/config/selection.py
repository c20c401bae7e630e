"""Settings that decide which markets are subscribed, and how that adapts to load."""

from typing import Self

from pydantic import Field, model_validator

from polybus.runtime.config.section import Names, Section


class FollowSettings(Section):
    markets: Names = Field((), description="Slugs, ids or URLs of markets that are always subscribed")
    events: Names = Field((), description="Events whose markets are always subscribed")
    series: Names = Field((), description="Rolling series, such as `btc-updown-5m`")


class ResourceSettings(Section):
    auto_detect: bool = Field(True, description="Take memory and CPU budgets from cgroup limits, else from the host")
    memory_usage_target: float = Field(0.80, gt=0, le=1, description="Markets are shed above this share of memory")
    cpu_usage_target: float = Field(0.70, gt=0, le=1, description="Markets are shed above this share of CPU")
    max_memory_mb: int | None = Field(None, ge=1, description="The memory budget of each host or container")
    worker_threads: int | None = Field(
        None, ge=1, le=64, description="Workers that `polybus up` starts; by default from the CPU budget"
    )


class LatencySettings(Section):
    target_p50_ms: float = Field(10, gt=0, description="No expansion while the median is above this")
    target_p95_ms: float = Field(50, gt=0, description="The figure that the two thresholds multiply")
    target_p99_ms: float = Field(100, gt=0, description="No expansion while p99 is above this")
    max_p99_ms: float = Field(200, gt=0, description="Markets are shed while p99 is above this")


class ScalingSettings(Section):
    check_interval_secs: float = Field(10, ge=1, description="Between decisions")
    expand_threshold: float = Field(0.70, gt=0, description="Expand while p95 is under this share of its target")
    contract_threshold: float = Field(1.20, gt=0, description="Contract while p95 is over this multiple of its target")
    expand_step: int = Field(50, ge=1, description="Tokens added by one expansion")
    contract_step: int = Field(100, ge=1, description="Tokens shed by one contraction")
    cooldown_secs: float = Field(60, ge=0, description="The least time between two changes")
    min_tokens: int = Field(20, ge=1, description="The best-ranked tokens that are never shed, besides followed ones")
    max_lag_growth_ms: float = Field(250, gt=0, description="A venue lag that keeps growing by this much is a backlog")

    @model_validator(mode="after")
    def _leaves_room_to_hold(self) -> Self:
        if self.expand_threshold >= self.contract_threshold:
            raise ValueError("expand_threshold must be less than contract_threshold")
        return self


class PlanningSettings(Section):
    hysteresis: float = Field(0.10, ge=0, description="A market displaces one whose score it beats by this share")
    hot_events_per_sec: float = Field(200, gt=0, description="A market or series this busy gets a shard of its own")
    shard_events_per_sec: float = Field(500, gt=0, description="A shard this busy is split")
    rescue_after_secs: float = Field(20, gt=0, description="The best markets leave a shard that is down this long")


class GovernorSettings(Section):
    enabled: bool = Field(True, description="`false` plans subscriptions, but never sheds them under load")
    latency: LatencySettings = LatencySettings()
    scaling: ScalingSettings = ScalingSettings()
    planning: PlanningSettings = PlanningSettings()


class DiscoverySettings(Section):
    top_interval_secs: float = Field(60, gt=0, description="Between refreshes of the most traded markets")
    top_markets: int = Field(2000, ge=1, description="How many of them are refreshed")
    full_interval_secs: float = Field(1800, gt=0, description="Between scans of the whole catalogue")
    requests_per_sec: float = Field(22, gt=0, description="For markets, and twice that for events; Gamma allows 30, 50")
    series_lead_secs: float = Field(90, gt=0, description="A followed series' window is subscribed this long ahead")
    keep_closed_secs: float = Field(3600, gt=0, description="How long a market that has ended stays in the registry")


class MarketFilter(Section):
    max_markets: int = Field(500, ge=1, description="The most markets subscribed, followed ones included")
    max_subscriptions: int = Field(2000, ge=2, description="The most tokens subscribed; a market has two")
    min_volume_24h: float = Field(1000.0, ge=0, description="The least traded in the last day, in dollars")
    min_liquidity: float = Field(500.0, ge=0, description="The least liquidity, in dollars")
    max_spread_pct: float = Field(0.10, ge=0, le=1, description="The widest spread, as a share of the 1.00 payout")
    include_binary: bool = Field(True, description="Take markets that stand alone")
    include_multi_outcome: bool = Field(True, description="Take neg-risk events, each one whole")
    max_outcomes: int = Field(20, ge=2, description="The most open markets in such an event")


class ScoreWeights(Section):
    liquidity: float = Field(0.30, ge=0, description="The weight of deep books")
    spread: float = Field(0.20, ge=0, description="The weight of narrow spreads")
    opportunity: float = Field(0.25, ge=0, description="The weight of arbitrage seen lately")
    outcome_count: float = Field(0.15, ge=0, description="The weight of many outcomes")
    activity: float = Field(0.10, ge=0, description="The weight of traffic, or of volume until traffic is known")

    @model_validator(mode="after")
    def _weighs_something(self) -> Self:
        if not any(weight for _, weight in self):
            raise ValueError("at least one weight must be above 0")
        return self


class OutcomeBonus(Section):
    binary: float = Field(1.0, gt=0, description="Multiplies the score of a market that stands alone")
    three_to_five: float = Field(1.5, gt=0, description="The same in a neg-risk event of 3 to 5 markets")
    six_plus: float = Field(2.0, gt=0, description="The same in a larger one")


class ScoringSettings(Section):
    weights: ScoreWeights = ScoreWeights()
    outcome_bonus: OutcomeBonus = OutcomeBonus()
