"""The `[prices]` section: reference prices."""

from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field

from polybus.runtime.config.section import Section, check_url


def _check_private(url: str) -> str:
    parts = urlsplit(check_url("wss", "ws")(url))
    if parts.scheme == "ws" and parts.hostname not in ("127.0.0.1", "::1", "localhost"):
        raise ValueError("must begin with wss://, because credentials are sent to it")
    return url


def _check_path(value: object) -> object:
    if "{" in str(value):
        raise ValueError("must name a file, and this looks like its content")
    return value or None


class PriceSettings(Section):
    credentials_file: Annotated[Path | None, BeforeValidator(_check_path)] = Field(
        None, description="A JSON file that only its owner can read. Without one there are no prices"
    )
    url: Annotated[str, AfterValidator(_check_private)] | None = Field(
        None, description="The price socket; by default the venue's. A simulated venue's own is always used"
    )
    spot_provider: Literal["chainlink", "pyth", "binance"] | None = Field(
        None,
        description="By default `chainlink` with a Chainlink key, else `pyth`, or `binance` for a coin that Pyth lacks."
        " Binance's are USDT prices",
    )
    max_silent_secs: float = Field(5, ge=1.5, le=60, description="A price is `stale` when its last tick is this old")
