"""HTTP requests to the venue."""

from importlib.metadata import version
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp

USER_AGENT = f"polybus/{version('polybus')}"  # the venue refuses some libraries' own


def socket_proxy(url: str) -> str | None:
    """The environment's proxy for a WebSocket. The two libraries read it differently, and one ignores `no_proxy`."""
    parts, proxies = urlsplit(url), getproxies()
    if proxy_bypass(parts.netloc.rpartition("@")[2]) or proxy_bypass(parts.hostname or ""):
        return None
    return proxies.get(parts.scheme) or proxies.get(parts.scheme.replace("ws", "http"))


def http_session() -> aiohttp.ClientSession:
    """Honours `HTTPS_PROXY` and its kin."""
    return aiohttp.ClientSession(
        headers={"User-Agent": USER_AGENT}, timeout=aiohttp.ClientTimeout(total=20, connect=5), trust_env=True
    )
