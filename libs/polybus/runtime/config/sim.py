"""The `[sim]` section: what the simulated venue lists and how busy it is."""

import re
from decimal import Decimal
from typing import Literal, Self

from pydantic import Field, field_validator, model_validator

from polybus.runtime.config.section import Names, Section

NumberingRule = Literal["token", "market", "entry", "burst", "socket", "sparse", "constant", "none"]


class SimSettings(Section):
    """Settings of the simulated venue. The same settings and start time give the same traffic."""

    host: str = Field(default="127.0.0.1", description="Address to listen on")
    port: int = Field(default=8900, ge=0, le=65535, description="Port of the channel, REST, Gamma and control routes")
    seed: int = Field(default=1, description="Seed of all ids, names and traffic")
    markets: int = Field(default=40, ge=0, le=100_000, description="Markets with traffic, besides series windows")
    rate: float = Field(default=200, ge=0, le=1_000_000, description="Events a second over all markets")
    depth: int = Field(default=12, ge=1, le=500, description="Most levels on a side")
    catalogue: int = Field(default=0, ge=0, le=5_000_000, description="Further markets that are listed but never trade")
    neg_risk_events: int | None = Field(
        default=None, ge=0, description="Neg-risk events; by default one per ten markets"
    )
    event_size: int = Field(default=4, ge=2, le=100, description="Markets in each neg-risk event")
    v2_every: int = Field(default=10, ge=0, description="One in this many single markets is `v2`; 0 for none")
    series: Names = Field(default=("btc-updown-5m",), description="Rolling series")
    series_period_secs: int | None = Field(
        default=None, ge=1, description="Length of a window; by default what its name says"
    )
    series_ahead: int = Field(default=3, ge=1, le=500, description="Windows listed before they open")
    churn_secs: float = Field(
        default=0, ge=0, description="Resolve one market and open another this often; 0 for never"
    )
    list_delay_secs: float = Field(default=1, ge=0, description="From `new_market` until Gamma knows the market")
    close_delay_secs: float = Field(default=60, ge=0, description="From `market_resolved` until Gamma says `closed`")
    plant_every_secs: float = Field(default=0, ge=0, description="Plant an arbitrage this often; 0 for never")
    plant_secs: float = Field(default=4, gt=0, description="How long a planted arbitrage lasts")
    faults_per_min: float = Field(default=0, ge=0, description="Random passing faults a minute")
    quirks: bool = Field(
        default=True, description="Repeats, late books and unannounced levels; blanks, dust and delays in trading"
    )
    numbering: NumberingRule = Field(default="token", description="What `seq` counts; see the simulator's page")
    seq_as_text: bool = Field(default=False, description="Send `seq` as a string")
    hashes: bool = Field(default=False, description="Fill `hash` with an opaque digest that a burst shares")
    opening_tick_size: bool = Field(default=True, description="Opening books have `tick_size` and `last_trade_price`")
    transaction_hashes: bool = Field(default=True, description="Trades have `transaction_hash`")
    rest_timestamp: Literal["change", "reply"] = Field(
        default="change", description="Whether a REST book has the time of its last change or of the reply"
    )
    wallet_cash: Decimal = Field(default=Decimal(10_000), ge=0, description="What each new key's wallet holds, in $")
    settlement_ms: float = Field(default=200, ge=0, description="From a user's match until it is confirmed")
    mining_ms: float = Field(default=300, ge=0, description="From the relayer's accepting a transaction to its mining")
    activity_lag_ms: float = Field(default=500, ge=0, description="From mining until the Data API's activity has it")
    auto_redeem_secs: float = Field(
        default=0, ge=0, description="An operator redeems every wallet's winnings this often; 0 for never"
    )
    history: bool = Field(default=False, description="Keep every true state of every market")

    @property
    def event_count(self) -> int:
        """How many neg-risk events there are."""
        if self.neg_risk_events is None:
            return self.markets // max(10, self.event_size)
        return self.neg_risk_events

    @field_validator("series")
    @classmethod
    def _series_named_well(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        for name in names:
            if not re.fullmatch(r"[a-z]+-updown-[1-9][0-9]{0,3}[smh]", name):
                raise ValueError(f"{name!r} is not a name like btc-updown-5m")
        return names

    @model_validator(mode="after")
    def _events_fit(self) -> Self:
        if self.event_count * self.event_size > self.markets:
            raise ValueError("neg_risk_events times event_size is more than markets")
        return self
