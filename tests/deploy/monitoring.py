"""Real Prometheus and Alertmanager on loopback, with the users' configuration but for the addresses."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import aiohttp
import yaml

from tests.deploy.files import DEPLOY, render_alertmanager
from tests.support.servers import Server, free_port, program


@contextlib.contextmanager
def webhook():
    """Yields its URL, and the list of the JSON bodies that it has received."""
    bodies = []

    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            bodies.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"ok")

        def log_message(self, *args):
            pass

    with HTTPServer(("127.0.0.1", 0), Receiver) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/hook?key=a&b=$c#d", bodies
        finally:
            server.shutdown()


def alertmanager(folder, url="", form=""):
    port = free_port()
    config = folder / f"alertmanager-{port}.yml"
    config.write_text(render_alertmanager(url, form).stdout)
    argv = [program("prometheus-alertmanager"), f"--config.file={config}", f"--storage.path={folder / str(port)}"]
    return Server("http", port, [*argv, "--cluster.listen-address=", f"--web.listen-address=127.0.0.1:{port}"])


def prometheus(folder, services, alertmanager_url):
    """`services` gives each one's URL, in place of Docker's DNS. Scrapes are five times as frequent as in use."""
    config = yaml.safe_load((DEPLOY / "prometheus/prometheus.yml").read_text())
    config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    config["rule_files"] = [str(DEPLOY / "prometheus" / name) for name in config["rule_files"]]
    ours, theirs = config["scrape_configs"]
    ours["static_configs"] = [
        _target(services[name.rstrip(".")]) | {"labels": {"__meta_dns_name": name}}
        for name in ours.pop("dns_sd_configs")[0]["names"]
    ]
    for job in theirs, *config["alerting"]["alertmanagers"]:
        job["static_configs"] = [_target(alertmanager_url)]
    (path := folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    port = free_port()
    argv = [program("prometheus"), f"--config.file={path}", f"--storage.tsdb.path={folder / 'tsdb'}"]
    return Server("http", port, [*argv, f"--web.listen-address=127.0.0.1:{port}"])


def _target(url):
    return {"targets": [url.removeprefix("http://")]}


async def query(url, expression):
    """The series of an instant query. There are none while Prometheus starts."""
    async with aiohttp.request("POST", f"{url}/api/v1/query", data={"query": expression}) as response:
        if response.status == 503:
            return []
        assert response.status == 200, f"{expression}: {await response.text()}"
        return (await response.json())["data"]["result"]


async def value(url, expression):
    series = await query(url, expression)
    return float(series[0]["value"][1]) if series else None
