"""The `[live]` section: real orders. Nothing that limits money has a default."""

import re
from pathlib import Path
from typing import Annotated, Self

from pydantic import AfterValidator, Field, field_validator, model_validator

from polybus.runtime.config.section import Names, Section
from polybus.runtime.config.trading import Amount, StrategyNames, check_account_names
from polybus.wire.accounts import Limits


class LiveSettings(Section):
    enabled: bool = Field(False, description="Send the orders of `accounts` and `strategies` to the venue")
    accounts: Annotated[Names, AfterValidator(check_account_names)] = Field(
        (), description="Bots' accounts that trade live; all others stay on paper"
    )
    strategies: StrategyNames = Field((), description="Strategies that trade live, by name; all others stay on paper")
    key_file: Path | None = Field(None, description="A file with the signing key in hex, which only its owner can read")
    relayer_key_file: Path | None = Field(
        None,
        description="A file with the relayer API key, which only its owner can read. Merge, split and redeem need it",
    )
    wallet: str | None = Field(None, description="The wallet's address; by default the key's Deposit Wallet")
    api_key_nonce: int = Field(
        7401, ge=0, description="Selects the wallet's API key. The venue cancels all its orders if the trader dies"
    )
    max_trade_cost: Amount | None = Field(
        None, gt=0, description="Required. The most that one live order may cost, in $"
    )
    max_event_cost: Amount | None = Field(None, gt=0, description="Required. The most that is live in one event")
    max_total_cost: Amount | None = Field(None, gt=0, description="Required. The most in all live positions and orders")
    max_daily_loss: Amount | None = Field(
        None, gt=0, description="Required. The most that a day's live trades may put at risk or lose"
    )
    reconcile_secs: float = Field(15, ge=0.5, le=300, description="Between reads of orders, trades and balances")
    balance_lag_secs: float = Field(
        30, ge=1, le=600, description="How long a confirmed fill may take to show in a balance"
    )
    unknown_wait_secs: float = Field(
        5, ge=1, le=120, description="The least wait for an unknown order to show; a longer taker delay extends it"
    )
    late_order_secs: float = Field(
        120, ge=1, le=3600, description="How long an order that got no reply keeps its reservation, in case it arrives"
    )
    redeem_wait_secs: float = Field(
        900, ge=0, le=86_400, description="How long winnings wait for others to be redeemed with, unless cash is short"
    )

    @field_validator("key_file", "relayer_key_file", mode="before")
    @classmethod
    def _not_the_key(cls, value: object) -> object:
        if re.fullmatch(r"\s*(0[xX])?[0-9a-fA-F-]{32,64}\s*", str(value)):
            raise ValueError("must name a file, and this looks like the key itself")
        return value

    @field_validator("wallet")
    @classmethod
    def _an_address(cls, value: str | None) -> str | None:
        if value is not None and not re.fullmatch(r"0x[0-9a-fA-F]{40}", value):
            raise ValueError("must be an address: 0x and 40 hex digits")
        return value

    @model_validator(mode="after")
    def _complete(self) -> Self:
        missing = [name for name in Limits.__struct_fields__ if getattr(self, name) is None]
        missing += [] if self.accounts or self.strategies else ["accounts or strategies"]
        if self.enabled and missing:
            raise ValueError(f"enabled needs {', '.join(missing)}")
        return self
