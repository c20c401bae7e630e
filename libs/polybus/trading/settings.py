"""The configuration, as each mode's engine takes it."""

from collections.abc import Mapping
from typing import Any, Final

from polybus.book.money import ZERO
from polybus.runtime.config.live import LiveSettings
from polybus.runtime.config.trading import AccountSettings, TraderSettings, limits_of
from polybus.trading.baskets.ledger import STRATEGY_ACCOUNTS
from polybus.trading.core.context import EngineSettings
from polybus.wire.accounts import Mode

OTHER_CLOCK_MS: Final = 3_600_000
"""No socket is kept that far behind. Such a lag means old traffic that is played again, which paper can trade on."""


class TradingSettings:
    def __init__(
        self,
        trader: TraderSettings,
        live: LiveSettings | None = None,
        accounts: Mapping[str, AccountSettings] | None = None,
    ) -> None:
        self.trader, self.live, self.accounts = trader, live or LiveSettings(), accounts or {}
        self.live_accounts = set(self.live.accounts if self.live.enabled else ())
        self.live_strategies = set(self.live.strategies if self.live.enabled else ())
        self.of: dict[Mode, EngineSettings] = {"paper": self._paper(), "live": self._live()}

    def _paper(self) -> EngineSettings:
        return self._engine("paper", self.trader, default_budget=self.trader.paper_cash, other_clock_ms=OTHER_CLOCK_MS)

    def _live(self) -> EngineSettings:
        live = self.live
        return self._engine(
            "live",
            live,
            default_budget=live.max_total_cost or ZERO,
            balance_lag_secs=live.balance_lag_secs,
            redeem_wait_secs=live.redeem_wait_secs,
        )

    def _engine(self, mode: Mode, section: TraderSettings | LiveSettings, **more: Any) -> EngineSettings:
        """The strategies have no bot to give them a budget, so theirs is all that the mode may spend."""
        budgets = {name: each.budget for name, each in self.accounts.items() if each.budget is not None}
        if section.max_total_cost is not None:
            budgets.setdefault(STRATEGY_ACCOUNTS[mode], section.max_total_cost)
        return EngineSettings(
            limits=limits_of(section),
            budgets=budgets,
            account_limits={name: limits_of(each) for name, each in self.accounts.items()},
            max_silence_ms=self.trader.max_silence_ms,
            max_venue_lag_ms=self.trader.max_venue_lag_ms,
            **more,
        )
