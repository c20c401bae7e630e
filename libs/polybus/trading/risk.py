"""The checks that every order passes, whoever places it: the state of the feed, and the limits on money."""

from collections.abc import Sequence
from decimal import Decimal
from typing import Final, NamedTuple, Protocol

from polybus.book import spell
from polybus.book.money import ZERO, total
from polybus.runtime.config.trading import TraderSettings
from polybus.trading.ledger import Ledger
from polybus.trading.positions import Commitment, EventPosition
from polybus.trading.state import Day
from polybus.wire.accounts import Mode
from polybus.wire.health import SURVIVAL

DAY_US: Final = 86_400_000_000
OTHER_CLOCK_MS: Final = 3_600_000
"""No socket is kept that far behind. Such a lag means old traffic that is played again, which paper can trade on."""


class RiskRefusal(NamedTuple):
    code: str
    detail: str


class Conditions(NamedTuple):
    level: int | None
    """The cluster's degradation level, or None if it is not known."""
    can_store: bool = True
    venue_lag_ms: float | None = None
    venue_silence_ms: float | None = None


class MoneyLimits(Protocol):
    @property
    def max_trade_cost(self) -> Decimal: ...
    @property
    def max_event_cost(self) -> Decimal: ...
    @property
    def max_total_cost(self) -> Decimal: ...
    @property
    def max_daily_loss(self) -> Decimal: ...


def feed_refusal(conditions: Conditions, settings: TraderSettings, mode: Mode, age_ms: int) -> RiskRefusal | None:
    """`age_ms` is the time since the venue stamped the book's last change. A recent one is current on any shard."""
    if conditions.level is None:
        return RiskRefusal("health_unknown", "nothing has been heard on pm.v1.health")
    if conditions.level >= SURVIVAL:
        return RiskRefusal("degraded", f"the cluster is at degradation level {conditions.level}")
    if min(age_ms, silence_ms := conditions.venue_silence_ms or 0) > settings.max_silence_ms:
        return RiskRefusal("venue_silent", f"a shard has had nothing from the venue for {silence_ms:.0f} ms")
    lag_ms = conditions.venue_lag_ms or 0
    if min(age_ms, lag_ms) > settings.max_venue_lag_ms and (mode == "live" or lag_ms < OTHER_CLOCK_MS):
        return RiskRefusal("venue_lag", f"the venue's messages arrive {lag_ms:.0f} ms after their timestamps")
    return None


class RiskLimits:
    """One set of limits over all accounts of one mode. Open orders count at their worst, so none can be passed."""

    def __init__(self, ledger: Ledger, mode: Mode, limits: MoneyLimits) -> None:
        self.limits, self._ledger, self.mode = limits, ledger, mode

    def today(self, now_us: int) -> Day:
        """A clock that is set back does not begin a day. Orders left open overnight fit the new day's limit."""
        day = self._ledger.state.days[self.mode]
        if now_us // DAY_US <= day.number:
            return day
        excess = max(ZERO, self._ledger.total_exposure(self.mode).at_risk - self.limits.max_daily_loss)
        return Day(now_us // DAY_US, self._ledger.worst_case(self.mode) - excess)

    def daily_loss(self, now_us: int) -> Decimal:
        return max(ZERO, self.today(now_us).start - self._ledger.worst_case(self.mode))

    def breaker_tripped(self, now_us: int) -> bool:
        """It stays tripped for the day, even if a settlement makes the loss good."""
        return self.today(now_us).deepest_loss >= self.limits.max_daily_loss

    def refusal(self, account: str, event: str, new: Sequence[Commitment], now_us: int) -> RiskRefusal | None:
        """Orders that cannot lower the worst case, such as a sale or a hedge, pass the limit on the daily loss."""
        ledger, limits = self._ledger, self.limits
        cost = total(max(each.cost, ZERO) for each in new)
        in_event, in_all = ledger.total_exposure(self.mode, event), ledger.total_exposure(self.mode)
        room, code = min(
            (limits.max_trade_cost, "trade_limit"),
            (limits.max_event_cost - in_event.cost - in_event.reserved, "event_limit"),
            (limits.max_total_cost - in_all.cost - in_all.reserved, "total_limit"),
        )
        if cost > max(room, ZERO):
            return RiskRefusal(code, f"it can cost {spell(cost)}, and the limit leaves {spell(max(room, ZERO))}")
        position = ledger.state.accounts[account].events.get(event) or EventPosition(event != new[0].market)
        held = ledger.exposure(account, event)
        risk = held.payout - held.at_risk - position.least_payout([*ledger.commitments(account, event), *new])
        if risk > 0 and self.breaker_tripped(now_us):
            return RiskRefusal("daily_loss", f"today's loss reached the limit of {spell(limits.max_daily_loss)}")
        room = limits.max_daily_loss - (self.today(now_us).start - ledger.worst_case(self.mode)) - in_all.at_risk
        if risk > max(room, ZERO):
            return RiskRefusal(
                "daily_loss", f"it can lose {spell(risk)}, and the limit leaves {spell(max(room, ZERO))}"
            )
        return None
