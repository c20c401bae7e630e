import json

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from polybus.cli.checks.prices import examine_prices
from polybus.exchange.prices import PriceKey, Ticks
from polybus.polymarket.exchange import Polymarket
from polybus.polymarket.polybolt import PolyBolt, read_credentials
from polybus.runtime.config import ConfigError
from polybus.runtime.log import redact
from polybus.sim import SimSettings
from polybus.sim.prices import PriceSocket
from polybus.sim.server import serve
from tests.sim.subscriber import make_venue
from tests.support.settings import make_settings

CLOB = {"api_key": "throwaway-key", "secret": "throwaway-secret=", "passphrase": "throwaway-passphrase"}
BOTH = CLOB | {"chainlink_api_key": "throwaway-chainlink"}


def save(folder, content, encoding="utf-8"):
    path = folder / "credentials.json"
    path.write_text(content if isinstance(content, str) else json.dumps(content), encoding)
    path.chmod(0o600)
    return path


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_credentials_as_people_save_them(tmp_path, encoding):
    clean = read_credentials(save(tmp_path, CLOB))
    for names in ("apiKey", "secret", "passphrase"), ("key", "API_SECRET", "api_passphrase"):
        given = {name: f" {value}\n" for name, value in zip(names, CLOB.values(), strict=True)}
        assert read_credentials(save(tmp_path, given | {"chainlink_api_key": ""}, encoding)) == clean
    assert redact(" ".join(CLOB.values())) == "*** *** ***"


@pytest.mark.parametrize(
    ("content", "mode", "problem"),
    [
        (CLOB, 0o644, "chmod 600"),
        ("secret=hunter2", 0o600, "must hold JSON"),
        ({"key": "hunter2"}, 0o600, "lacks secret"),
    ],
)
def test_a_bad_file_is_named_and_never_quoted(tmp_path, content, mode, problem):
    (path := save(tmp_path, content)).chmod(mode)
    with pytest.raises(ConfigError, match=problem) as caught:
        read_credentials(path)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("key", "value"), [("prices.url", "ws://prices.invalid/ws"), ("prices.credentials_file", '{"secret":"hunter2"}')]
)
def test_settings_that_would_leak_are_refused(key, value):
    with pytest.raises(ConfigError, match=key) as caught:
        make_settings({key: value})
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("change", "value"),
    [
        ({}, "65000.123456789012345678"),
        ({"full_accuracy_value": "65000.500"}, "65000.5"),
        ({"full_accuracy_value": "65000"}, "65000"),
        *(({"full_accuracy_value": bad}, None) for bad in ("NaN", "-1", "0.0", "1e9", "", "1" * 23, 65000.1)),
        ({"source": None}, None),
    ],
)
def test_only_an_exact_value_of_a_known_provider_is_a_tick(change, value):
    payload = {"symbol": "btcusd", "source": "pyth", "timestamp": 7, "value": 65000.1}
    payload |= {"full_accuracy_value": "65000.123456789012345678"} | change
    codec = PolyBolt(make_settings(), simulated=True).codec()
    events = codec.read(json.dumps({"v": 1, "channel": "price.crypto", "seq": 1, "payload": payload}))
    assert events == ([Ticks(PriceKey("btcusd", "spot"), "pyth", [(7, value)])] if value else [])
    assert codec.read(b"\xff") == codec.read("[]") == []


@pytest.mark.parametrize(
    ("credentials", "fault", "expected"),
    [
        (None, None, [("warn", "CLOB API credentials")]),
        ("", None, [("fail", "must hold JSON")]),
        (CLOB, None, [("ok", "from pyth"), ("warn", "request-chainlink-api-key")]),
        (BOTH, None, [("ok", "from chainlink")] * 2),
        (BOTH, "price_login", [("fail", "refuses the credentials")] * 2),
        (BOTH, "price_fallback", [("ok", "from binance"), ("warn", "from binance")]),
    ],
)
async def test_doctor_says_what_is_missing(tmp_path, credentials, fault, expected):
    async with serve(SimSettings(markets=0, rate=0)) as sim:
        values = {"prices.url": sim.ws_url.replace("market", "prices")}
        values |= {} if credentials is None else {"prices.credentials_file": save(tmp_path, credentials)}
        if fault:
            sim.venue.inject(fault)
        results = await examine_prices(Polymarket(), make_settings(values), simulated=False)
    for result, (verdict, text) in zip(results, expected, strict=True):
        assert result.result == verdict and text in result.detail


@pytest.mark.parametrize(
    ("credentials", "chosen", "providers"),
    [
        (CLOB, {}, ["pyth", "binance", "binance"]),
        (BOTH, {"prices.spot_provider": "pyth"}, ["pyth", "binance", "binance"]),
        (BOTH, {}, ["chainlink"] * 3),
    ],
)
def test_coins_that_pyth_lacks_get_binances_spot_price(tmp_path, credentials, chosen, providers):
    coins, events = ("btc", "hype", "zec"), []
    venue = make_venue(markets=0, rate=0, series=tuple(f"{coin}-updown-5m" for coin in coins))
    settings = make_settings({"prices.credentials_file": save(tmp_path, credentials), **chosen})
    codec = PolyBolt(settings, simulated=True).codec()
    socket = PriceSocket(lambda frame: events.extend(codec.read(json.dumps(frame))))
    for text in codec.login(), *(codec.subscribe(PriceKey(f"{coin}usd", "spot")) for coin in coins):
        venue.prices.receive(socket, text)
    assert [event.provider for event in events if isinstance(event, Ticks)] == providers


async def test_the_credentials_do_not_follow_a_redirect(tmp_path):
    async with serve(SimSettings(markets=0, rate=0)) as sim:

        async def redirect(request):
            raise web.HTTPFound(sim.ws_url.replace("market", "prices"))

        (app := web.Application()).router.add_get("/", redirect)
        async with TestServer(app) as server:
            values = {"prices.url": f"ws://127.0.0.1:{server.port}/", "prices.credentials_file": save(tmp_path, BOTH)}
            results = await examine_prices(Polymarket(), make_settings(values), simulated=False)
    assert [(result.result, "302" in result.detail) for result in results] == [("fail", True)] * 2
