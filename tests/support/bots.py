"""A bot for tests of the bots service, and ways to watch it."""

from polybus.client import RequestError, Unavailable
from polybus.wire.accounts import GET_ACCOUNTS, Accounts, AccountsRequest
from polybus.wire.bots import GET_BOTS, Bots
from tests.support.waiting import until

BIDDER = """
import os, pathlib, secrets
from decimal import Decimal
from polybus.client import RequestError

def can_read(path):
    try:
        pathlib.Path(path).read_bytes()
    except PermissionError:
        return False
    return True

async def main(client, size=Decimal(5), files=()):
    assert isinstance(size, Decimal)
    print("readable:", [path for path in (*files, f"/proc/{os.getppid()}/environ") if can_read(path)])
    print("variables:", [name for name in os.environ if "POLYBUS" in name or "PASSWORD" in name])
    account, feed = await client.account("bidder"), await client.subscribe()
    run = f"{os.getpid()}-{secrets.token_hex(4)}"
    async for book in feed.books():
        if book.live and not any(order.client_id.startswith(run) for order in account.open_orders()):
            try:
                await account.buy(book.outcomes[0], size=size, price="0.01", client_id=f"{run}-{secrets.token_hex(4)}")
            except RequestError as refusal:
                print(refusal.code, refusal)
"""
"""Keeps one low bid open. Its `client_id` begins with the process id and a name of the run."""


async def _ask(client, subject, body, shape):
    try:
        return await client.request(subject, body, shape, timeout=0.5)
    except (Unavailable, RequestError):
        return None


async def bot_when(client, name, state, condition=lambda bot: True):
    async def found():
        reply = await _ask(client, GET_BOTS, None, Bots)
        return reply and next((b for b in reply.bots if (b.name, b.state) == (name, state) and condition(b)), None)

    return await until(found, what=f"{name} to be {state}")


async def new_bid(client, known):
    """Waits for an order of a run that is not in `known`, and adds that run. Returns its process id and the order."""

    async def found():
        reply = await _ask(client, GET_ACCOUNTS, AccountsRequest(account="bidder", fills=0), Accounts)
        orders = reply.accounts[0].orders if reply else ()
        return next((order for order in orders if order.client_id.rpartition("-")[0] not in known), None)

    order = await until(found, what="a bid of a new run")
    known.add(order.client_id.rpartition("-")[0])
    return int(order.client_id.partition("-")[0]), order
