"""Which venue the settings name: Polymarket, or a simulator. Orders are never sent to a mixture."""

from typing import NamedTuple
from urllib.parse import urlsplit

import aiohttp
import msgspec

from polybus.polymarket.urls import REAL_URLS
from polybus.runtime.config import ConfigError, Settings


class Hosts(NamedTuple):
    api_url: str
    user_channel: str
    geoblock: str
    gamma_url: str
    relayer_url: str
    rpc_url: str
    data_url: str
    simulator: str | None
    """Its origin, which then stands in for every host of the SDK."""

    @property
    def source(self) -> str:
        """That of the only books that may be traded on."""
        return "sim" if self.simulator else "venue"


class Region(msgspec.Struct):
    blocked: bool
    country: str | None = None


async def read_region(http: aiohttp.ClientSession, hosts: Hosts) -> Region:
    """Raises `aiohttp.ClientError`, `TimeoutError` or `msgspec.DecodeError`."""
    async with http.get(hosts.geoblock, raise_for_status=True) as response:
        return msgspec.json.decode(await response.read(), type=Region)


def venue_hosts(settings: Settings) -> Hosts:
    """The relayer, the RPC and the Data API have no settings, so they are always those of the same venue."""
    urls = {name: getattr(settings.exchange_config.connections, name) for name in REAL_URLS}
    user_channel = urls["ws_url"].removesuffix("/market") + "/user"
    if urls == REAL_URLS:
        return Hosts(
            api_url=urls["api_url"],
            user_channel=user_channel,
            geoblock="https://polymarket.com/api/geoblock",
            gamma_url=urls["gamma_url"],
            relayer_url="https://relayer-v2.polymarket.com",
            rpc_url="https://polygon.drpc.org",
            data_url="https://data-api.polymarket.com",
            simulator=None,
        )
    origin = urls["api_url"].removesuffix("/clob")
    simulated = {"ws_url": f"ws{origin[4:]}/ws/market", "api_url": f"{origin}/clob", "gamma_url": f"{origin}/gamma"}
    if urls != simulated or ".polymarket." in f".{urlsplit(origin).hostname}":
        raise ConfigError(
            "exchange_config.connections: for live orders, ws_url, api_url and gamma_url must all be Polymarket's,"
            " or all one simulator's"
        )
    return Hosts(
        api_url=urls["api_url"],
        user_channel=user_channel,
        geoblock=f"{origin}/api/geoblock",
        gamma_url=urls["gamma_url"],
        relayer_url=f"{origin}/relayer",
        rpc_url=f"{origin}/rpc",
        data_url=f"{origin}/data-api",
        simulator=origin,
    )
