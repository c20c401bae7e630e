"""Settings for tests. Unless a test says otherwise, every address is a closed port on loopback."""

import json
import tempfile

from polybus.runtime.config import load_settings

NOWHERE = "127.0.0.1:9"
_CACHE = tempfile.TemporaryDirectory(prefix="polybus-prepared-")


def venue_urls(address):
    """The settings that point at a simulator on `host:port`."""
    return {
        "exchange_config.connections.ws_url": f"ws://{address}/ws/market",
        "exchange_config.connections.api_url": f"http://{address}/clob",
        "exchange_config.connections.gamma_url": f"http://{address}/gamma",
    }


def environment(values=None):
    """Dotted keys and their values, as environment variables."""
    base = {"nats_url": f"nats://{NOWHERE}", "redis_url": f"redis://{NOWHERE}", **venue_urls(NOWHERE)}
    base["prices.url"] = f"ws://{NOWHERE}"
    base["backtest.cache_dir"] = _CACHE.name
    variables = {"POLYBUS_CONFIG": "/dev/null"}
    for key, value in (base | (values or {})).items():
        name = "POLYBUS_" + key.upper().replace(".", "__")
        variables[name] = json.dumps(value) if isinstance(value, bool | list | tuple) else str(value)
    return variables


def make_settings(values=None):
    return load_settings(environ=environment(values))
