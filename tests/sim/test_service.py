"""`polybus sim` on the service frame."""

import socket

import aiohttp

from polybus.runtime.service.runner import Service
from polybus.sim.service import run
from tests.support.cluster import running
from tests.support.servers import free_port
from tests.support.settings import make_settings
from tests.support.waiting import until


async def test_it_serves_the_configured_venue_and_reports_on_it():
    port = free_port()
    settings = make_settings({"sim.port": port, "sim.markets": 7, "sim.series": []})
    async with running("sim", settings, run, bus=False) as service, aiohttp.ClientSession() as http:
        await until(lambda: service.stats().get("events"))
        assert len(await (await http.get(f"http://127.0.0.1:{port}/sim/markets")).json()) == 7
        assert (await http.get(f"{service.http_url}/readyz")).status == 200
        assert "polybus_sim_markets 7.0" in await (await http.get(f"{service.http_url}/metrics")).text()


async def test_a_taken_port_stops_it_and_names_the_setting(caplog):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        service = Service("sim", make_settings({"sim.port": taken.getsockname()[1]}))
        assert await service.run(run, bus=False) == 1
    assert "sim.port" in str([vars(record) for record in caplog.records])
