"""An exchange, as the factory returns it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence

    from aiohttp import ClientSession

    from polybus.book import Book
    from polybus.exchange.catalogue import Catalogue, Scorer
    from polybus.exchange.stream import Codec
    from polybus.runtime.config import Settings
    from polybus.wire.market import Market


@dataclass(frozen=True)
class Limits:
    tokens_per_socket: int
    tokens_per_audit: int
    max_frame_bytes: int
    ping_secs: float
    pong_timeout_secs: float


class BookHash(Protocol):
    """Checks one market's books against the venue's hash, remembering whatever else goes into it."""

    def learn(self, tick_size: str | None, last_trade_price: str | None) -> None:
        """Take in values that the venue has stated."""

    def matches(self, token: str, book: Book, ms: int, expected: str, effort: int) -> bool:
        """`effort` 0 tries what is known, 1 also searches for what is often unannounced, 2 tries everything."""


class Exchange(Protocol):
    """Prices must lie between 0 and 1, as they do in a prediction market."""

    @property
    def limits(self) -> Limits: ...
    @property
    def defaults(self) -> Mapping[str, Any]:
        """Settings, shaped like the configuration file, that lie between the profile's and the user's."""

    def codec(self) -> Codec: ...
    def book_hash(self, market: Market) -> BookHash: ...
    def catalogue(self, settings: Settings, http: ClientSession) -> Catalogue: ...
    def scorer(self, settings: Settings) -> Scorer: ...
    async def book_times(self, settings: Settings, http: ClientSession, tokens: Sequence[str]) -> dict[str, int]:
        """The venue time of each token's last change, asked outside the stream. Bookless tokens are left out."""
