"""The routes of an account over HTTP, with requests that are signed here."""

import base64
import hmac
import time
from decimal import Decimal

import aiohttp
import pytest
from eth_account import Account
from polymarket._internal.environment import PRODUCTION_CONFIG

from polybus.sim import SimSettings, signatures
from polybus.sim.balances import SPENDERS
from polybus.sim.server import serve
from polybus.sim.wallets import UserOrder

AUTH_FIELDS = [("address", "address"), ("timestamp", "string"), ("nonce", "uint256"), ("message", "string")]


class Session:
    def __init__(self, venue, http):
        self.venue, self._http, self._account = venue, http, Account.create()

    async def log_in(self):
        address, now = self._account.address, str(int(time.time()))
        words = "This message attests that I control the given wallet"
        signed = self._account.sign_typed_data(
            {"name": "ClobAuthDomain", "version": "1", "chainId": 137},
            {"ClobAuth": [{"name": name, "type": kind} for name, kind in AUTH_FIELDS]},
            {"address": address, "timestamp": now, "nonce": 0, "message": words},
        )
        headers = {"POLY_ADDRESS": address, "POLY_TIMESTAMP": now, "POLY_NONCE": "0"}
        headers["POLY_SIGNATURE"] = signed.signature.to_0x_hex()
        async with self._http.post("/clob/auth/api-key", headers=headers, raise_for_status=True) as reply:
            self.key = await reply.json()
        self.wallet = self.venue.orders.wallet(signatures.deposit_wallet(address))

    async def get(self, path, **query):
        now = str(int(time.time()))
        mac = hmac.digest(base64.urlsafe_b64decode(self.key["secret"]), f"{now}GET{path}".encode(), "sha256")
        headers = {
            "POLY_ADDRESS": self._account.address,
            "POLY_API_KEY": self.key["apiKey"],
            "POLY_PASSPHRASE": self.key["passphrase"],
            "POLY_TIMESTAMP": now,
            "POLY_SIGNATURE": base64.urlsafe_b64encode(mac).decode(),
        }
        async with self._http.get(f"/clob{path}", params=query, headers=headers) as reply:
            return reply.status, await reply.json()


@pytest.fixture
async def session():
    async with serve(SimSettings(markets=1, rate=0, series=())) as sim, aiohttp.ClientSession(sim.url) as http:
        session = Session(sim.venue, http)
        await session.log_in()
        yield session


def test_the_spenders_are_the_sdks():
    assert list(SPENDERS) == [*signatures.EXCHANGES, PRODUCTION_CONFIG.neg_risk_adapter]


@pytest.mark.parametrize(
    ("token", "query", "before"),
    [(None, {"asset_type": "COLLATERAL"}, 10**10), ("7", {"asset_type": "CONDITIONAL", "token_id": "7"}, 0)],
)
async def test_a_transfer_shows_after_an_update(session, token, query, before):
    session.venue.transfer(session.wallet.address, "2.5", token)
    assert (await session.get("/balance-allowance", **query))[1]["balance"] == str(before)
    assert await session.get("/balance-allowance/update", signature_type=3, **query) == (200, None)
    assert (await session.get("/balance-allowance", **query))[1]["balance"] == str(before + 2_500_000)


async def test_an_order_by_its_id(session):
    [market], orders = session.venue.markets.values(), session.venue.orders
    about = {"key": session.key["apiKey"], "wallet": session.wallet, "market": market, "outcome": 0}
    orders.place(UserOrder(id="0x1", side="BUY", price=100, size=Decimal(5), **about), lambda reply: None)
    session.venue.inject("omit_order")
    assert (await session.get("/data/orders"))[1]["data"] == []
    assert (await session.get("/data/order/0x1"))[1]["status"] == "LIVE"
    orders.cancel(session.wallet, ["0x1"])
    answers = [await session.get("/data/order/0x1") for _ in range(10)]
    assert (200, None) in answers and (404, {"error": "order not found"}) in answers
