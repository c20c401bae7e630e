"""What an adapter adds to `Exchange` if it can send real orders."""

from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager
from typing import NamedTuple, Protocol, runtime_checkable

from polybus.exchange.executor import Executor, Reporter
from polybus.exchange.protocol import Exchange
from polybus.runtime.config import Settings
from polybus.wire.accounts import Order
from polybus.wire.live import Wallet


class Finding(NamedTuple):
    """One check of a wallet. It has failed if it names a `fix`, unless it is only a warning."""

    name: str
    detail: str
    fix: str | None = None
    is_warning: bool = False


class LiveExecutor(Executor, Protocol):
    """Serves one leader's term."""

    @property
    def oddities(self) -> Mapping[str, int]:
        """How often the venue has sent each kind of thing that was not expected."""

    async def run(self) -> None:
        """Follow the venue until cancelled."""

    def stop(self) -> None:
        """From now on it sends and reports nothing."""

    def end_unknown(self, order: Order) -> None:
        """End an unknown order on an operator's word. A fill that still comes is reported."""

    def wallet(self) -> Wallet: ...


class TradingSession(Protocol):
    def executor(self, report: Reporter) -> LiveExecutor: ...


@runtime_checkable
class TradingExchange(Exchange, Protocol):
    def trading_session(self, settings: Settings) -> AbstractAsyncContextManager[TradingSession]:
        """Logs in. Raises `ConfigError` if the key, the wallet or the region does not allow trading."""

    async def check_trading(self, settings: Settings) -> list[Finding]:
        """Places nothing."""
