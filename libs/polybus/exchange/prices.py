"""What an adapter adds to `Exchange` if it has the prices that its markets resolve by."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, runtime_checkable

from polybus.exchange.protocol import Exchange
from polybus.runtime.config import Settings


class PriceKey(NamedTuple):
    symbol: str
    kind: str
    window_secs: int = 0


class LoggedIn(NamedTuple):
    """Subscriptions may now be sent."""


class Ticks(NamedTuple):
    """One new tick, or after a subscription the recent ones."""

    key: PriceKey
    provider: str
    points: Sequence[tuple[int, str]]
    """The provider's time in milliseconds, and a canonical decimal."""


class Refused(NamedTuple):
    key: PriceKey | None
    """None if it was the login."""
    reason: str


class Lost(NamedTuple):
    """Ticks of some price of this kind were dropped on the way."""

    kind: str


PriceEvent = LoggedIn | Ticks | Refused | Lost


class PriceCodec(Protocol):
    """Serves one socket."""

    def login(self) -> str:
        """It holds secrets."""

    def subscribe(self, key: PriceKey) -> str: ...
    def unsubscribe(self, key: PriceKey) -> str: ...
    def read(self, frame: str | bytes) -> list[PriceEvent]:
        """Never raises."""


class PriceSource(Protocol):
    @property
    def url(self) -> str: ...
    def codec(self) -> PriceCodec: ...
    def obstacle(self, key: PriceKey) -> str | None:
        """Why that price cannot be asked for, and what to do about it."""


class NoCredentials(Exception):
    """The user has given none. The text says where to get them."""


@runtime_checkable
class PriceExchange(Exchange, Protocol):
    def price_source(self, settings: Settings, *, simulated: bool) -> PriceSource:
        """Raises `NoCredentials`, or `ConfigError` for ones that cannot be used."""
