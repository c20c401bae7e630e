"""The whole path: the services on the simulator, Prometheus, Alertmanager, and a webhook."""

import contextlib

import aiohttp

from tests.deploy.monitoring import alertmanager, prometheus, query, value, webhook
from tests.deploy.queries import all_faults, faults, selectors
from tests.support.cluster import FEED, Cluster
from tests.support.servers import free_port
from tests.support.waiting import until

SETTINGS = {
    "governor.enabled": True,
    "governor.scaling.check_interval_secs": 1,
    "follow.series": "btc-updown-4h",
    "sim.series": "btc-updown-4h",
    "sim.markets": 10,
    "sim.rate": 50,
    "sim.plant_every_secs": 2,
    "sim.plant_secs": 1,
    "bots.missing.file": "missing.py",
    "handlers.classes": "tests.deploy.handler:Quiet",
}


def test_every_metric_of_a_query_is_found():
    expression = 'sum by (a) (rate(one{b=~"c|d"}[5m])) > bool 2e9 or absent(two:x) unless group by (e) (typo)'
    assert selectors(expression) == {'one{b=~"c|d"}', "two:x", "typo"}


async def test_queries_find_their_metrics_and_an_outage_reaches_the_webhook(tmp_path):
    with (
        Cluster(tmp_path, SETTINGS | {"gateway.port": free_port()}) as cluster,
        webhook() as (hook, received),
        alertmanager(tmp_path, hook) as notifier,
    ):
        names = (*FEED, "prices", "trader", "bots", "notify", "recorder", "gateway")
        processes = {name: cluster.start(name) for name in names}
        await until(lambda: all(map(cluster.http_url, processes.values())))
        services = {name: cluster.http_url(process) for name, process in processes.items()}
        with prometheus(tmp_path, services, notifier.url) as server:
            await until(lambda: query(server.url, "polybus:verdict == 0"))
            async with aiohttp.request("GET", f"http://127.0.0.1:{cluster.values['gateway.port']}/api/v1/status"):
                await until(lambda: query(server.url, "polybus_gateway_responses_total"))
            await check_queries(server.url)
            await check_labels(server.url)

            processes["worker"].kill()
            await until(lambda: query(server.url, "polybus:verdict == 2"))
            [alert] = await until(lambda: delivered(received, "FollowedMarketNotLive"))
            assert alert["annotations"]["summary"].startswith("Followed markets not live for 10 s")

            processes["governor"].kill()
            await until(lambda: query(server.url, "polybus:verdict == 3"))


async def is_faultless(url):
    return not await all_faults(url)


async def check_queries(url):
    await until(lambda: query(url, "rate(polybus_trader_executions_total[20s]) > 0"))
    await until(lambda: query(url, "rate(polybus_governor_decisions_total[20s]) > 0"))
    await until(lambda: query(url, "polybus_arb_messages_total{type='opened'} > 0"))
    # A rate needs two scrapes of its series, and the services' series do not all appear at once.
    with contextlib.suppress(AssertionError):
        await until(lambda: is_faultless(url), 30)
    assert await all_faults(url) == {}

    # The check itself can fail.
    assert await faults(url, "polybus_ready or polybus_reddy") == ["nothing exports polybus_reddy"]
    assert await faults(url, "sum by (state) (polybus_worker_books)") == ["no series has the label state"]
    assert await faults(url, "sum(polybus_worker_books)", "{{status}}") == ["the result lacks a label that is shown"]
    assert "it returns nothing" in await faults(url, 'polybus_worker_books{status="alive"}')


async def check_labels(url):
    series = await query(url, '{job="polybus"}')
    values = {text for each in series for name, text in each["metric"].items() if name != "__name__"}
    assert not [text for text in values if text.startswith("0x") or "updown" in text or len(text) > 60]
    assert await value(url, 'max(count by (service) ({job="polybus"}))') < 250


def delivered(bodies, name):
    return [alert for body in bodies for alert in body["alerts"] if alert["labels"]["alertname"] == name]
