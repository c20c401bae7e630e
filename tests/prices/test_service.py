"""The real services on the simulator."""

import json

import aiohttp
import nats

from polybus.prices.service import run
from polybus.recording import Recording
from polybus.registry import Registry, connect_redis
from polybus.registry.records import Assignment
from tests.prices.test_polybolt import BOTH, CLOB, save
from tests.support.cluster import FEED, Cluster, running
from tests.support.markets import make_market
from tests.support.waiting import until

SERIES = "btc-updown-4s"


async def test_prices_follow_the_series_and_outlast_a_stall_and_a_kill(tmp_path):
    values = {"sim.markets": 0, "sim.rate": 20, "sim.series": [SERIES], "follow.series": [SERIES]}
    values |= {"prices.credentials_file": save(tmp_path, BOTH), "prices.max_silent_secs": 2, "log.level": "debug"}
    heard = []

    async def hear(message):
        heard.append(json.loads(message.data))

    async def comes(**fields):
        since = len(heard)
        return (await until(lambda: [each for each in heard[since:] if fields.items() <= each.items()], 60, fields))[0]

    with Cluster(tmp_path, values) as cluster:
        bus = await nats.connect(cluster.nats.url)
        await bus.subscribe("pm.v1.price.*", cb=hear)
        await bus.subscribe("pm.v1.market.>", cb=hear)
        cluster.start(*FEED, "recorder")
        first = cluster.start("prices")
        live = await comes(kind="twap", status="live", provider="chainlink", source="sim", symbol="btcusd")

        fault = {"kind": "price_stall", "count": 1}
        async with aiohttp.request("POST", f"{cluster.sim_url}/sim/inject", json=fault, raise_for_status=True):
            await comes(kind="twap", status="stale")
        second = cluster.start("prices")
        await comes(kind="twap", status="live", epoch=live["epoch"])
        twaps = [each for each in heard if each.get("kind") == "twap"]
        assert [each["from_ms"] for each in twaps if each["type"] == "price_gap"] == [0]

        first.kill()
        await until(
            lambda: any(each.get("status") == "live" and each["epoch"] > live["epoch"] + 10**6 for each in heard), 60
        )
        news = await until(lambda: [each["record"] for each in heard if each["type"] == "price_to_beat"], 60)
        ticks = {
            each["event_ms"]: each["value"] for each in heard if each["type"] == "price" and each["kind"] == "twap"
        }
        opened = [record for record in news if record["price_to_beat_source"] == "chainlink"]
        assert opened and all(record["price_to_beat"] == ticks[record["start_ms"]] for record in opened)
        await until(lambda: any(each.get("record", {}).get("price_to_beat_source") == "gamma" for each in heard), 60)
        shown = (await cluster.get(second, "/stats"))[1] + json.dumps(heard)
        await bus.close()
        cluster.running["recorder"][0].terminate()
        cluster.running["recorder"][0].wait()

    assert "throwaway" not in shown + "".join(path.read_text() for path in tmp_path.glob("*.log"))
    recording = Recording(tmp_path / "recordings")
    assert set(recording.prices(SERIES).drop_nulls("value")["kind"]) == {"spot", "twap"}
    assert recording.markets(SERIES)["price_to_beat"].count() >= 2


async def test_without_usable_credentials_each_price_is_stale_with_the_reason(tmp_path):
    window = make_market(source="venue", underlying="btcusd", twap_secs=60)

    def says(service, *reasons):
        prices = service.stats().get("prices", [])
        found = [
            price.status == "stale" and reason in price.reason for price, reason in zip(prices, reasons, strict=False)
        ]
        return found == [True, True]

    with Cluster(tmp_path) as cluster:
        async with connect_redis(cluster.settings) as redis:
            plan = Registry(redis).plan
            await plan.read()
            await until(lambda: plan.write({window.market: Assignment(window, 0)}))
        async with running("prices", cluster.settings, run) as service:
            await until(lambda: says(service, "is not set", "is not set"))
            assert b'polybus_prices{status="stale"} 0' in service.metrics.render()

        (path := save(tmp_path, CLOB)).chmod(0o644)
        cluster.values["prices.credentials_file"] = path
        async with running("prices", cluster.settings, run) as service:
            await until(lambda: says(service, "chmod 600", "chmod 600"))
            assert b'polybus_prices{status="stale"} 2' in service.metrics.render()
            path.chmod(0o600)
            await until(lambda: says(service, "cannot open the price socket", "request-chainlink-api-key"))
