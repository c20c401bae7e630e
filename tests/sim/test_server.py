"""The venue over real sockets, and its control routes."""

import json
from urllib.parse import quote

import aiohttp
import pytest
from websockets import ConnectionClosed, InvalidStatus, connect
from yarl import URL

from polybus.sim import SimSettings
from polybus.sim.server import serve
from tests.support.waiting import until


@pytest.fixture
async def sim():
    async with serve(SimSettings(markets=10, depth=3, series=(), history=True, list_delay_secs=0)) as simulator:
        yield simulator


@pytest.fixture
async def http(sim):
    async with aiohttp.ClientSession(sim.url) as session:
        yield session


@pytest.fixture
def market(sim):
    return next(iter(sim.venue.markets.values()))


async def subscribed(sim, market):
    socket = await connect(sim.ws_url, proxy=None, max_queue=None)
    await socket.send(json.dumps({"type": "market", "assets_ids": market.tokens}))
    while not (await socket.recv()).startswith("["):
        pass
    return socket


async def look(http, name, **query):
    async with http.get(f"/sim/{name}", params=query, raise_for_status=True) as response:
        return await response.json()


async def act(http, name, **arguments):
    async with http.post(f"/sim/{name}", json=arguments, raise_for_status=True) as response:
        return await response.json()


async def test_the_stream_rest_and_the_truth_agree(sim, http, market):
    async with await subscribed(sim, market) as socket:
        await act(http, "pause")
        await act(http, "set_levels", market=market.slug, bids={"0.01": "123456"})
        while '"size":"123456"' not in (text := await socket.recv()):
            pass
        (listed,) = await look(http, "sockets")
        assert listed["tokens"] == sorted(market.tokens)
    entry = next(each for each in json.loads(text)["price_changes"] if each["asset_id"] == market.tokens[0])
    book = await (await http.get("/clob/book", params={"token_id": market.tokens[0]})).json()
    assert await (await http.post("/clob/books", json=[{"token_id": market.tokens[0]}])).json() == [book]
    state = (await look(http, "books", market=market.id))[market.id]
    assert (entry["best_bid"], str(state["ms"])) == (book["bids"][-1]["price"], book["timestamp"])
    assert state["books"][market.tokens[0]]["bids"] == [[each["price"], each["size"]] for each in book["bids"][::-1]]
    assert (await look(http, "history", market=market.id))[market.id][-1] == state
    await until(lambda: not sim.venue.connections)


@pytest.mark.parametrize(
    ("action", "arguments", "code"),
    [("inject", {"kind": "cut"}, 1006), ("inject", {"kind": "slow_consumer"}, 1013), ("resolve", {}, 1000)],
)
async def test_close_codes_reach_the_client(sim, http, market, action, arguments, code):
    async with await subscribed(sim, market) as socket:
        await act(http, action, market=market.id, **arguments)
        with pytest.raises(ConnectionClosed):
            while True:
                await socket.recv()
        assert socket.close_code == code
    assert (await look(http, "stats"))["closes"][0][2] == code


async def test_a_refused_dial_fails_at_the_handshake(sim, http):
    await act(http, "inject", kind="refuse", status=429)
    with pytest.raises(InvalidStatus, match="429"):
        await connect(sim.ws_url, proxy=None)


async def test_gamma_can_reset_and_blocks_the_default_user_agent(http):
    fault = await act(http, "inject", kind="gamma_error", status=0)
    with pytest.raises(aiohttp.ClientConnectionError):
        await http.get("/gamma/markets/keyset")
    await act(http, "heal", fault=fault["id"])
    assert len((await (await http.get("/gamma/markets/keyset?limit=3")).json())["markets"]) == 3
    assert (await http.get("/gamma/markets/keyset", headers={"User-Agent": "Python-urllib/3.11"})).status == 403


async def test_a_hostile_slug_can_be_looked_up(sim, http):
    market = sim.venue.market((await act(http, "inject", kind="hostile_market"))["market"])
    row = await (await http.get(URL(f"/gamma/markets/slug/{quote(market.slug, safe='')}", encoded=True))).json()
    assert row["conditionId"] == market.id
    assert all(part in row[field] for part in ("=", "<script>", "\x1b", "*") for field in ("slug", "question"))


async def test_actions_show_in_the_views(sim, http):
    await act(http, "set_rate", rate=0)
    opened = await act(http, "open_market", slug="new")
    assert await look(http, "markets", market="new") == [opened]
    plant = await act(http, "plant", kind="yes_basket")
    assert await look(http, "planted") == [plant]
    await act(http, "trade", market="new")
    await until(lambda: any(trade.market == opened["market"] for trade in sim.venue.trades))
    (trade,) = await look(http, "trades", market="new")
    assert trade["token"] in opened["tokens"]


@pytest.mark.parametrize(
    ("path", "body", "status", "named"),
    [
        ("/sim/advance", "{}", 404, "advance"),
        ("/sim/pause", "{", 400, "truncated"),
        ("/sim/pause", '{"x":' + "[" * 100_000, 400, "x"),
        ("/sim/set_rate", '{"rate":-1}', 400, "rate"),
        ("/sim/resolve", '{"market":"nowhere"}', 400, "nowhere"),
        ("/sim/set_levels", '{"market":"500000","bids":{"1.5":"1"}}', 400, "1.5"),
        ("/sim/open_market", '{"end_ms":99999999999999999}', 400, "end_ms"),
        ("/clob/books", '["1"]', 400, "payload"),
    ],
    ids=range(8),
)
async def test_bad_requests_name_the_cause(http, path, body, status, named):
    response = await http.post(path, data=body)
    assert response.status == status
    assert named in (await response.json())["error"]


@pytest.mark.parametrize(("header", "status"), [("Origin", 403), ("Host", 421)])
async def test_another_site_cannot_steer_the_venue(header, status):
    async with serve(SimSettings(markets=1, series=())) as simulator:
        headers = {header: "evil.example"}
        async with aiohttp.request("POST", f"{simulator.url}/sim/pause", headers=headers) as response:
            assert (response.status, simulator.venue.paused) == (status, False)
