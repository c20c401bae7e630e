"""A client of a `LiveCluster`, with its traders and with their wallet as the simulator has it."""

import asyncio
import contextlib
import json
import signal
from collections import defaultdict
from decimal import Decimal

import pytest

from polybus.client import RequestError
from polybus.wire.accounts import Order
from polybus.wire.live import GET_WALLET, Wallet
from polybus.wire.orders import GET_LEDGER, LedgerReport, LedgerRequest
from tests.support.waiting import until

STILL_VENUE = {
    "strategies.enabled": [],
    "sim.markets": 16,
    "sim.neg_risk_events": 0,
    "sim.rate": 20,
    "sim.series": [],
}
"""Settings under which only the test trades."""

_used_markets = set()


class Rig:
    def __init__(self, cluster, client, address):
        self.cluster, self.client, self.address = cluster, client, address
        self.seen = defaultdict(list)
        self._readers = []

    async def book(self, bid="0.49", ask="0.5"):
        """Of a market that no other test uses, without a taker delay, which stands still at these prices."""
        for market in await self.cluster.sim("markets"):
            key = self.cluster.folder, market["slug"]
            if key not in _used_markets and not (await self.client.find(market["slug"])).taker_delay_ms:
                break
        else:
            raise AssertionError("every market is used; raise sim.markets")
        _used_markets.add(key)
        await self.cluster.sim("set_rate", rate=0, market=market["market"])
        levels = {"bids": {bid: "5000"}, "asks": {ask: "5000"}}
        await self.cluster.sim("set_levels", market=market["market"], replace=True, **levels)
        return await (await self.client.follow(market["slug"])).book(market["slug"], timeout=60)

    async def outcome(self, bid="0.49", ask="0.5"):
        """The first one of such a book."""
        book = await self.book(bid, ask)
        return book[book.record.tokens[0]]

    async def account(self, name="bot", **options):
        """Its events are read into `seen`, until `close`."""
        account = await self.client.account(name, cancel_after_secs=None, **options)
        feed = await self.client.follow((await self.cluster.sim("markets"))[0]["slug"])
        self._readers.append(asyncio.create_task(self._read(feed.events(account))))
        return account

    async def _read(self, events):
        async for event in events:
            if isinstance(event, Order):
                self.seen[event.id].append(event)

    def close(self):
        for reader in self._readers:
            reader.cancel()

    def latest(self, order):
        return self.seen[order.id][-1] if self.seen[order.id] else order

    async def state_after_sending(self, order):
        return await until(lambda: next((each.state for each in self.seen[order.id] if each.state != "sent"), None), 30)

    async def reaches(self, order, *states):
        await until(lambda: self.latest(order).state in states, 30, f"{order.id} to be {' or '.join(states)}")
        return self.latest(order)

    async def ended(self, order):
        return await self.reaches(order, "filled", "cancelled", "rejected", "expired")

    async def halt_reason(self):
        return (await self.client.request(GET_LEDGER, LedgerRequest(mode="live"), LedgerReport)).halt_reason

    async def alert(self, text):
        """Waits for a reason in the cluster's health that has this text."""

        async def found():
            return next((each for each in (await self.client.status()).health.reasons if text in each), None)

        return await until(found, 30, f"an alert with {text!r}")

    async def succeeds(self, *command):
        """Returns what `polybus ...` prints."""
        done = await self.cluster.command(*command)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    async def reconcile(self):
        return json.loads(await self.succeeds("reconcile", "--json"))

    # The venue

    async def wallet(self):
        wallets = await self.cluster.sim("wallets")
        return next(wallet for address, wallet in wallets.items() if address.lower() == self.address.lower())

    async def settled_wallet(self, trades=None):
        """Once each of its trades is confirmed or has failed, and there are this many."""

        async def settled():
            wallet = await self.wallet()
            statuses = [trade["status"] for trade in wallet["trades"]]
            return trades in (None, len(statuses)) and "MATCHED" not in statuses and wallet

        return await until(settled, 30, f"{trades or 'only'} settled trades")

    async def cash(self):
        return Decimal((await self.settled_wallet())["cash"])

    async def shares(self, outcome):
        return Decimal((await self.settled_wallet())["shares"].get(outcome.token, 0))

    async def venue_statuses(self, outcome):
        """Of every order for it that the venue has taken, oldest first."""
        return [order["status"] for order in (await self.wallet())["orders"] if order["asset_id"] == outcome.token]

    async def transfer(self, amount, token=None):
        await self.cluster.sim("transfer", wallet=self.address, amount=str(amount), token=token)

    async def inject(self, kind, **fields):
        return await self.cluster.sim("inject", kind=kind, **fields)

    async def hits(self, fault):
        """How often a fault that is still active has taken effect."""
        return next(each["hits"] for each in (await self.cluster.sim("stats"))["faults"] if each["id"] == fault["id"])

    # The traders

    @property
    def traders(self):
        return [process for process in self.cluster.running["trader"] if process.poll() is None]

    async def acts(self, trader):
        return (await self.cluster.stats(trader)).get("active")

    async def leader_and_standby(self):
        async def found():
            roles = {await self.acts(trader): trader for trader in self.traders}
            return roles.keys() == {True, False} and (roles[True], roles[False])

        return await until(found)

    @contextlib.asynccontextmanager
    async def take_over(self):
        """The leader is paused from before the body until the standby can trade."""
        leader, standby = await self.leader_and_standby()
        with paused(leader):
            yield
            await until(lambda: self.acts(standby))
            await self.cluster.ready(self.client)


@contextlib.asynccontextmanager
async def open_rig(cluster):
    """For tests that share their traders. It ends the test's faults."""
    async with cluster.bot() as client:
        await cluster.ready(client)
        rig = Rig(cluster, client, (await client.request(GET_WALLET, None, Wallet)).address)
        try:
            yield rig
        finally:
            rig.close()
            await cluster.sim("heal")


@contextlib.contextmanager
def paused(process):
    process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        process.send_signal(signal.SIGCONT)


def about(amount):
    """The venue may leave up to a hundredth of a share unfilled."""
    return pytest.approx(Decimal(amount), abs=Decimal("0.011"))


async def refusal(placing):
    """The code with which an order is refused, or None if it is taken."""
    try:
        await placing
    except RequestError as error:
        return error.code
    return None


async def once_taken(place, *passing_codes):
    """Calls `place` for as long as it is refused with one of these codes, and returns the order."""

    async def taken():
        try:
            return await place()
        except RequestError as error:
            if error.code not in passing_codes:
                raise
            return None

    return await until(taken, 30, f"an end of {passing_codes}")


async def holds(account, outcome, shares):
    await until(lambda: account.position(outcome) == Decimal(shares), 30, f"a position of {shares}")


async def sell_once_confirmed(account, outcome, **order):
    """Shares may not be for sale until their purchase is confirmed."""
    return await once_taken(lambda: account.sell(outcome, **order), "not_enough_shares")
