"""A cluster of real processes that trades live on the simulator, and a comparison of its journal with the venue."""

import os
from collections import Counter
from decimal import Decimal

import aiohttp

from polybus.cli.up import logins
from polybus.client import Unavailable, connect
from polybus.wire.accounts import GET_ACCOUNTS, Accounts, AccountsRequest
from polybus.wire.errors import RequestError
from polybus.wire.live import GET_WALLET, Wallet
from tests.live.rig import GUARD, live_values
from tests.support.cluster import FEED, Cluster
from tests.support.servers import nats_server, redis_server
from tests.support.waiting import until


class LiveCluster(Cluster):
    """Its servers are configured as by `polybus up`."""

    def __init__(self, folder, values=None):
        super().__init__(folder, live_values(folder) | (values or {}))
        self.passwords = passwords = logins.passwords(folder)
        (folder / "nats.conf").write_text(logins.nats_config(passwords))
        (folder / "redis.conf").write_text(logins.redis_config(passwords))
        self.nats = nats_server("-c", folder / "nats.conf")
        self.redis = redis_server("--dir", folder, "--appendonly", "yes", "--include", folder / "redis.conf")
        self.values |= {"nats_url": self.nats.url, **self._login("polybus", "", "redis")}

    def _login(self, role, redis_user, redis_role):
        redis_url = self.redis.url.replace("//", f"//{redis_user}:{self.passwords[redis_role]}@")
        return {"nats.user": role, "nats.password": self.passwords[role], "redis_url": redis_url}

    def environ(self, values=None):
        variables = super().environ(values)
        return variables | {"PYTHONPATH": os.pathsep.join([str(GUARD), variables["PYTHONPATH"]])}

    def start_all(self):
        self.start(*(name for name in FEED if name != "worker"), "trader")
        self.start("worker", values=self._login("worker", "worker", "redis_worker"))

    def bot(self):
        return connect(self.nats.url, user="trader", password=self.passwords["trader"], timeout=60)

    async def sim(self, name, **arguments):
        """Calls an action with these arguments, or without any reads a view."""
        method = "GET" if name in ("wallets", "markets", "stats") else "POST"
        async with aiohttp.request(method, f"{self.sim_url}/sim/{name}", json=arguments or None) as response:
            assert response.status == 200, await response.text()
            return await response.json()

    async def at_venue(self):
        [wallet] = (await self.sim("wallets")).values()
        return wallet

    async def ready(self, client):
        async def can_trade():
            try:
                return (await client.request(GET_WALLET, None, Wallet, timeout=0.5)).refusal is None
            except (Unavailable, RequestError):
                return False

        await until(can_trade)

    async def live_accounts(self, client):
        found = await client.request(GET_ACCOUNTS, AccountsRequest(fills=200), Accounts)
        return {each.account: each for each in found.accounts if each.mode == "live"}

    async def assert_journal_equals_venue(self, client):
        """Once no order is open and no trade unsettled."""

        async def settled():
            accounts, wallet = await self.live_accounts(client), await self.at_venue()
            busy = [each for each in wallet["trades"] if each["status"] == "MATCHED"]
            busy += [each for each in wallet["orders"] if each["status"] in ("LIVE", "DELAYED")]
            return not busy and not any(each.orders for each in accounts.values())

        async def difference():
            accounts, wallet, shares = await self.live_accounts(client), await self.at_venue(), Counter()
            positions = [held for each in accounts.values() for held in each.positions]
            for held in positions:
                shares[held.token] += held.size
            cash = sum(each.realised for each in accounts.values()) - sum(held.cost for held in positions)
            theirs = {token: Decimal(size) for token, size in wallet["shares"].items()}
            return (cash, dict(shares)), (Decimal(wallet["cash"]) - self.settings.sim.wallet_cash, theirs)

        async def equal():
            ours, theirs = await difference()
            return ours == theirs

        await until(settled)
        try:
            await until(equal, 10)  # the last report may still be on its way
        except AssertionError:
            raise AssertionError(f"the journal and the venue have {await difference()}") from None
        assert {order["posts"] for order in (await self.at_venue())["orders"]} == {1}
