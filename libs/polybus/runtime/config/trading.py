"""Settings of strategies, user handlers and the trader."""

import re
from collections.abc import Iterable
from decimal import Decimal
from typing import Annotated, Self, TypeVar

from pydantic import AfterValidator, Field, model_validator

from polybus.runtime.config.section import Names, Section, as_choice
from polybus.wire.accounts import ACCOUNT_NAME, Limits

T = TypeVar("T", bound=Iterable[str])
Amount = Annotated[Decimal, Field(max_digits=18, decimal_places=6)]
BUILT_IN_STRATEGIES = ("no_basket", "yes_basket", "pair")
StrategyNames = Annotated[
    Names, AfterValidator(lambda names: tuple(as_choice(name, BUILT_IN_STRATEGIES) for name in names))
]


class StrategySettings(Section):
    enabled: StrategyNames = Field(
        BUILT_IN_STRATEGIES, description="Built-in strategies by name, and your own as `module:Class`"
    )
    min_profit: Amount = Field(Decimal("0.1"), gt=0, description="The least profit after fees that is announced, in $")
    min_edge: Amount = Field(Decimal(0), ge=0, description="The least profit as a share of cost and fees")
    confirm_ms: int = Field(20, ge=0, le=60_000, description="An opportunity must last this long before it opens")
    unverified_ms: int = Field(
        500,
        ge=0,
        le=60_000,
        description="An opportunity closes after this long on a crossed book, or an unverified one if `needs_hash`",
    )
    interval_ms: int = Field(
        100, ge=1, le=60_000, description="The least time between walks of a group's depth, for every 6 open legs"
    )
    ttl_ms: int = Field(
        3000, ge=300, le=600_000, description="An opportunity expires after this; it is repeated after a third of it"
    )


class HandlerSettings(Section):
    classes: Names = Field((), description="Your handlers, each as `module:Class`")
    slow_ms: float = Field(20, gt=0, description="A longer call of your handler or strategy is a fault")
    interrupt_ms: float = Field(500, ge=10, description="A call still running after this long is interrupted")
    max_time_share: float = Field(0.25, gt=0, le=1, description="Taking more of a second than this is a fault")
    max_faults: int = Field(10, ge=1, le=10_000, description="This many faults within a minute disable the class")

    @model_validator(mode="after")
    def _slow_before_interrupted(self) -> Self:
        if self.slow_ms > self.interrupt_ms:
            raise ValueError("slow_ms must not exceed interrupt_ms")
        return self


class AccountSettings(Section):
    budget: Amount | None = Field(None, ge=0, le=10**9, description="Its money, in $. Its bot's `cash` can be less")
    max_trade_cost: Amount | None = Field(None, gt=0, description="The most that one of its orders may cost with fees")
    max_event_cost: Amount | None = Field(None, gt=0, description="The most in its positions and orders in one event")
    max_total_cost: Amount | None = Field(None, gt=0, description="The most in all its positions and orders")
    max_daily_loss: Amount | None = Field(
        None, gt=0, description="The most that its trades of a day may put at risk or lose"
    )


def check_account_names(names: T) -> T:
    for name in names:
        if not re.fullmatch(ACCOUNT_NAME, name):
            raise ValueError(f"{name[:50]!a} is not an account's name, which has up to 40 of a-z, 0-9, _ and -")
    return names


def limits_of(section: Section) -> Limits:
    """The four limits on money that a section sets."""
    return Limits(**{name: getattr(section, name) for name in Limits.__struct_fields__})


class TraderSettings(Section):
    max_trade_cost: Amount = Field(Decimal(500), gt=0, description="The most that one order may cost with fees, in $")
    max_event_cost: Amount = Field(Decimal(2500), gt=0, description="The most in one event's positions and orders")
    max_total_cost: Amount = Field(Decimal(10_000), gt=0, description="The most in all positions and orders")
    min_profit: Amount = Field(Decimal("0.1"), ge=0, description="The least that an order must make at its final size")
    max_daily_loss: Amount = Field(
        Decimal(250), gt=0, description="The most that a day's paper trades may put at risk or lose"
    )
    max_repair_loss: Amount = Field(
        Decimal(25), ge=0, description="The most that a basket may lose by completing or unwinding its legs"
    )
    max_silence_ms: int = Field(5000, ge=1, description="No order is sent while a shard has been silent for longer")
    max_venue_lag_ms: int = Field(2000, ge=1, description="No order is sent while the venue's lag is greater")
    paper_cash: Amount = Field(Decimal(10_000), ge=0, le=10**9, description="The budget of a new paper account")
    fill_delay_ms: int = Field(250, ge=0, le=60_000, description="The latency of paper orders and cancels")
    conversion_delay_ms: int = Field(5000, ge=0, le=600_000, description="How long a paper merge or split takes")
    settle_check_secs: float = Field(30, gt=0, description="Between look-ups of held markets, for missed resolutions")
    history: int = Field(1000, ge=1, le=20_000, description="Order messages that the ledger keeps; totals cover all")
