"""The real services, as processes or inside the test's own loop."""

import asyncio
import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from polybus.runtime.service.runner import Service
from tests.support.servers import free_port, nats_server, redis_server
from tests.support.settings import environment, make_settings, venue_urls
from tests.support.waiting import until

ROOT = Path(__file__).parents[2]
FEED = ("sim", "discovery", "governor", "worker", "ingestor")


class Cluster:
    """NATS, Redis and whichever services are started, all pointed at a simulator on `sim_url`."""

    def __init__(self, folder, values=None):
        self.folder = Path(folder)
        self.nats, self.redis = nats_server(), redis_server()
        port = free_port()
        self.sim_url = f"http://127.0.0.1:{port}"
        self.values = {
            "profile": "production",
            "governor.enabled": False,
            "nats_url": self.nats.url,
            "redis_url": self.redis.url,
            "sim.port": port,
            **venue_urls(f"127.0.0.1:{port}"),
            **(values or {}),
        }
        self.running = {}
        self._logs = {}

    def __enter__(self):
        self.nats.start()
        self.redis.start()
        return self

    def __exit__(self, kind, *exc):
        for process in self._logs:
            process.kill()
            process.wait()
        self.nats.kill()
        self.redis.kill()
        if kind:
            for path in self._logs.values():
                print(f"--- {path.name}", *path.read_text().splitlines()[-30:], sep="\n")

    @property
    def settings(self):
        return make_settings(self.values)

    def environ(self, values=None):
        outside = {name: value for name, value in os.environ.items() if not name.startswith("POLYBUS_")}
        outside.pop("PYTHONDONTWRITEBYTECODE", None)  # or every one of our many processes compiles its imports anew
        return outside | {"PYTHONPATH": str(ROOT)} | environment(self.values | (values or {}))

    def start(self, *names, values=None, module="polybus.cli"):
        """Start one process for each name, and return the last."""
        for name in names:
            path = self.folder / f"{name}-{len(self._logs)}.log"
            with path.open("wb") as log:
                argv = [sys.executable, "-m", module, name, *(["serve"] if name in ("bots", "notify") else [])]
                process = subprocess.Popen(argv, env=self.environ(values), stdout=log, stderr=log, cwd=self.folder)
            self._logs[process] = path
            self.running.setdefault(name, []).append(process)
        return process

    def logs(self, process):
        lines = self._logs[process].read_text().split("\n")[:-1]
        return [json.loads(line) for line in lines if line.startswith("{")]

    def http_url(self, process):
        """None until the service has started."""
        return next((line["http"] for line in self.logs(process) if line["message"] == "started"), None)

    async def get(self, process, route):
        """The status and the text of one of a service's own routes, once it has started."""
        url = await until(lambda: self.http_url(process))
        async with aiohttp.request("GET", url + route) as response:
            return response.status, await response.text()

    async def stats(self, process):
        return json.loads((await self.get(process, "/stats"))[1])["stats"]

    async def samples(self, process, name):
        """Those of the metric `polybus_NAME`."""
        families = text_string_to_metric_families((await self.get(process, "/metrics"))[1])
        return next((family.samples for family in families if family.name == f"polybus_{name}"), [])

    async def command(self, *args):
        """Run `polybus ...` to its end, and return the `CompletedProcess`."""
        argv = [sys.executable, "-m", "polybus.cli", *args]
        options = {"env": self.environ(), "capture_output": True, "text": True, "cwd": self.folder, "timeout": 90}
        return await asyncio.to_thread(subprocess.run, argv, **options)


@contextlib.asynccontextmanager
async def running(name, settings, body, *, bus=True):
    """Run a service's `run` in this event loop."""
    service = Service(name, settings)
    task = asyncio.create_task(service.run(body, bus=bus))
    try:
        yield service
    finally:
        service.stopping.set()
        assert await task == 0
