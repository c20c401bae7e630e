"""An exchange's adapter, and how to load one."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, cast

from polybus.runtime.config.adapters import load_adapter

if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence

    from aiohttp import ClientSession

    from polybus.exchange.catalogue import Catalogue, Scorer
    from polybus.exchange.stream import Codec
    from polybus.runtime.config import Settings


@dataclass(frozen=True)
class Limits:
    tokens_per_socket: int
    tokens_per_audit: int
    max_frame_bytes: int
    ping_secs: float
    pong_timeout_secs: float


class Exchange(Protocol):
    """Prices must lie between 0 and 1, as they do in a prediction market."""

    @property
    def limits(self) -> Limits: ...
    @property
    def defaults(self) -> Mapping[str, Any]:
        """Settings, shaped like the configuration file, that lie between the profile's and the user's."""

    def codec(self) -> Codec: ...
    def catalogue(self, settings: Settings, http: ClientSession) -> Catalogue: ...
    def scorer(self, settings: Settings) -> Scorer: ...
    async def books(self, settings: Settings, http: ClientSession, tokens: Sequence[str]) -> dict[str, bytes]:
        """Each token's book from outside the stream, as `Codec.book` reads it. Bookless ones are left out."""


def load_exchange(name: str) -> Exchange:
    return cast("Exchange", load_adapter(name))
