"""Settings of the sockets, the merge and the books."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from polybus.runtime.config.section import HttpUrl, Section, check_url
from polybus.runtime.log import redact


class ConnectionSettings(Section):
    ws_url: Annotated[str, AfterValidator(check_url("wss", "ws"))] = Field(description="The market channel")
    api_url: HttpUrl = Field(description="REST books, for the audit")
    gamma_url: HttpUrl = Field(description="The catalogue")
    connection_ttl_secs: float = Field(86400, gt=0, description="No socket is kept longer than this")
    preemptive_reconnect_secs: float = Field(30, ge=0, description="A socket is replaced this long before its TTL")
    max_connections: int = Field(40, ge=2, description="Sockets in the whole cluster, replacements included")
    subscriptions_per_connection: int = Field(500, ge=2, description="Tokens on one socket; the plan aims at 80%")

    @property
    def venue(self) -> str:
        """Equal only for members that talk to the same venue."""
        return redact(" ".join((self.ws_url, self.api_url, self.gamma_url)))

    @model_validator(mode="after")
    def _replaced_after_opening(self) -> Self:
        if self.preemptive_reconnect_secs >= self.connection_ttl_secs:
            raise ValueError("preemptive_reconnect_secs must be less than connection_ttl_secs")
        return self


class DedupSettings(Section):
    enabled: bool = Field(True, description="`false` forwards repeated deltas; it needs one connection a shard")
    strategy: Literal["hash"] = Field("hash", description="Copies are recognised by a hash of their whole content")
    fallback: Literal["timestamp"] = Field("timestamp", description="Copies too old for the cache are dropped by time")
    cache_ttl_secs: float = Field(60, gt=0, description="How long trades and lifecycle events are remembered")
    max_cache_entries: int = Field(100_000, ge=1, description="The most that are remembered")


class PoolSettings(Section):
    num_shards: int = Field(3, ge=1, description="The fewest shards; more are planned as tokens or traffic need")
    connections_per_shard: int = Field(2, ge=1, le=8, description="Redundant sockets (legs) of each shard")
    stagger_offset_secs: float = Field(60, ge=0, description="Between a shard's replacements for age")
    health_check_interval_secs: float = Field(5, gt=0, description="Between decisions to replace an ailing leg")
    max_silent_secs: float = Field(4, gt=0, description="A leg without market data for this long is probed")
    max_lag_secs: float = Field(3, gt=0, description="A leg this far behind its twin or its `PING` is replaced")
    backoff_initial_secs: float = Field(1, gt=0, description="The wait after a quick failure; it doubles each time")
    backoff_max_secs: float = Field(30, gt=0, description="The longest such wait")
    breaker_failures: int = Field(5, ge=1, description="Quick failures in a row that open a shard's breaker")
    breaker_open_secs: float = Field(60, gt=0, description="How long the breaker stays open")
    dials_per_sec: float = Field(20, gt=0, description="The pace of one ingestor's dials")
    audit_interval_secs: float = Field(
        15, gt=0, description="Between REST audits of a book; at most 2 without trusted sequence numbers"
    )
    library: Literal["picows", "websockets"] = Field("picows", description="The WebSocket client")


class WorkerSettings(Section):
    max_lag_secs: float = Field(1, gt=0, description="A worker this far behind its feed marks its books `stale`")
    verify_cpu_share: float = Field(
        0.15, gt=0, le=1, description="The share of a core that comparing books with REST may use"
    )
