"""Logging in to the venue, and the checks that come before any order."""

import asyncio
import contextlib
import importlib
import time
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING

import aiohttp
import msgspec

from polybus.exchange.executor import Reporter
from polybus.exchange.trading import Finding, LiveExecutor
from polybus.polymarket.gamma import Gamma
from polybus.polymarket.trading.clob import Clob
from polybus.polymarket.trading.hosts import Hosts, read_region, venue_hosts
from polybus.polymarket.trading.key import read_key, read_relayer_key
from polybus.polymarket.trading.reading import VenueReader
from polybus.polymarket.trading.relayer import NEW_KEY, Relayer
from polybus.runtime.config import ConfigError, Settings
from polybus.runtime.log import Log, redact
from polybus.runtime.service.http_client import http_session

if TYPE_CHECKING:  # the SDK is optional, and takes seconds to import
    from polybus.polymarket.trading.sdk import Sdk

MAX_SKEW_SECS = 5
NEEDED_TO_START = ("hosts", "key", "relayer key", "sdk", "region", "credentials", "wallet")
"""A trader starts despite any other finding, since it may have orders to cancel and fills to confirm."""

log = Log(__name__)


def _log_oddity(what: str, sample: str) -> None:
    log.warning("the venue sent something unexpected; later cases are only counted", what=what, sample=sample)


class Session:
    sdk: "Sdk"
    clob: Clob
    relayer: Relayer
    hosts: Hosts

    def __init__(self, settings: Settings, http: aiohttp.ClientSession) -> None:
        self.settings, self.http = settings, http

    def executor(self, report: Reporter) -> LiveExecutor:
        from polybus.polymarket.trading.executor import PolymarketExecutor, VenueAccess

        return PolymarketExecutor(
            VenueAccess(self.hosts, self.sdk, self.clob, self.relayer, self.http), self.settings.live, report
        )

    async def log_in(self, stack: contextlib.AsyncExitStack) -> AsyncIterator[Finding]:
        """Stops at the first failure that the later checks depend on."""
        live = self.settings.live
        try:
            self.hosts = venue_hosts(self.settings)
        except ConfigError as error:
            yield Finding("hosts", str(error), "Remove these settings to use Polymarket's hosts.")
            return
        yield Finding(
            "hosts", f"orders go to {'the simulator' if self.hosts.simulator else 'Polymarket'}, {self.hosts.api_url}"
        )
        try:
            key = read_key(live.key_file)
        except ConfigError as error:
            yield Finding(
                "key", str(error), "Save the wallet owner's private key in a file of mode 600, as live.key_file."
            )
            return
        yield Finding("key", f"{live.key_file} holds a key, and only its owner can read it")
        relayer_key = None
        if live.relayer_key_file:
            try:
                relayer_key = read_relayer_key(live.relayer_key_file)
            except ConfigError as error:
                yield Finding("relayer key", str(error), NEW_KEY)
                return
            yield Finding("relayer key", f"{live.relayer_key_file} holds a key, and only its owner can read it")
        try:
            await asyncio.to_thread(importlib.import_module, "polybus.polymarket.trading.sdk")
        except ImportError as error:
            yield Finding("sdk", str(error), "Install the `live` extra: pip install -c constraints.txt -e '.[live]'")
            return
        from polybus.polymarket.trading.sdk import Sdk, asset_type

        yield (region := await self._region())
        if region.fix:
            return
        yield await self._clock()
        try:
            self.sdk = sdk = await Sdk.log_in(key, live, self.hosts)
            stack.push_async_callback(sdk.close)
            self.clob = Clob(self.hosts.api_url, sdk.login, asset_type, VenueReader(_log_oddity))
            stack.push_async_callback(self.clob.close)
            self.relayer = Relayer(sdk, self.hosts, relayer_key, self.http, self.clob.reader)
            stack.push_async_callback(self.relayer.close)
            yield Finding("credentials", f"the venue gave {sdk.signer} an API key, with nonce {live.api_key_nonce}")
            yield await self._wallet()
        except Exception as error:
            fix = "Check the network and the clock, and that this key has signed in at polymarket.com."
            yield Finding("credentials", f"the venue did not accept us: {redact(str(error))[:200]}", fix)

    async def _region(self) -> Finding:
        try:
            region = await read_region(self.http, self.hosts)
        except (aiohttp.ClientError, TimeoutError, msgspec.DecodeError) as error:
            fix = "Trading stays off until the venue answers. Check the network."
            return Finding("region", f"cannot ask {self.hosts.geoblock}: {error}", fix)
        if region.blocked:
            fix = "Trading stays off here. Market data and paper trading still work."
            return Finding("region", f"the venue restricts trading from your region ({region.country})", fix)
        return Finding("region", f"the venue allows trading from your region ({region.country})")

    async def _clock(self) -> Finding:
        before = time.time()
        try:
            async with self.http.get(f"{self.hosts.api_url}/time", raise_for_status=True) as response:
                theirs = msgspec.json.decode(await response.read(), type=float, strict=False)
        except (aiohttp.ClientError, TimeoutError, msgspec.DecodeError) as error:
            return Finding("clock", f"cannot read the venue's time: {error}", "Check the network.")
        skew = max(before - theirs - 1, theirs - time.time(), 0)
        if skew > MAX_SKEW_SECS:
            fix = "Turn on time synchronisation: timedatectl set-ntp true"
            return Finding("clock", f"our clock is {skew:.0f} s from the venue's", fix)
        return Finding("clock", f"our clock is within {MAX_SKEW_SECS} s of the venue's")

    async def _wallet(self) -> Finding:
        sdk = self.sdk
        address = "Set live.wallet to the address in your profile at polymarket.com, and use the key that owns it."
        if not sdk.owns_wallet:
            return Finding(
                "wallet", f"{sdk.wallet} does not belong to this key, whose address is {sdk.signer}", address
            )
        if not await sdk.is_deployed():
            fix = f"Make a first deposit at polymarket.com, which deploys it. If you have: {address}"
            return Finding("wallet", f"{sdk.wallet} has not been deployed", fix)
        kind = sdk.wallet_type.lower().replace("_", " ")
        return Finding("wallet", f"{sdk.wallet} is the key's {kind}")

    async def funds(self) -> list[Finding]:
        from polybus.polymarket.trading.funds import check_funds, check_records

        try:
            async with contextlib.aclosing(Gamma(self.settings, self.http).scan(most_traded=True)) as pages:
                markets = [listing.record for listing in await anext(pages) if not listing.obstacle]
            funds = await check_funds(self.sdk, self.clob, markets, self.settings.live.max_total_cost)
            return [*funds, await check_records(self.clob)]
        except Exception as error:
            cause = redact(str(error))[:200]
            return [Finding("balance", f"cannot read the balance and approvals: {cause}", "Check the network.")]

    async def transactions(self) -> list[Finding]:
        from polybus.polymarket.trading.relayer_checks import check_relayer

        return await check_relayer(self.relayer, self.sdk.contracts, self.settings.live.max_trade_cost)


@contextlib.asynccontextmanager
async def _logged_in(settings: Settings) -> AsyncIterator[tuple[Session, list[Finding]]]:
    async with http_session() as http, contextlib.AsyncExitStack() as stack:
        session = Session(settings, http)
        yield session, [finding async for finding in session.log_in(stack)]


async def check(settings: Settings) -> list[Finding]:
    async with _logged_in(settings) as (session, findings):
        if findings[-1].fix:
            return findings
        return findings + await session.funds() + await session.transactions()


@contextlib.asynccontextmanager
async def open_session(settings: Settings) -> AsyncIterator[Session]:
    async with _logged_in(settings) as (session, findings):
        for finding in findings:
            if finding.fix and finding.name in NEEDED_TO_START:
                raise ConfigError(f"{finding.detail}. {finding.fix}")
        yield session
