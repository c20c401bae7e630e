"""HTTP requests to the venue."""

from importlib.metadata import version

import aiohttp

USER_AGENT = f"polybus/{version('polybus')}"  # the venue refuses some libraries' own


def http_session() -> aiohttp.ClientSession:
    """Honours `HTTPS_PROXY` and its kin."""
    return aiohttp.ClientSession(
        headers={"User-Agent": USER_AGENT}, timeout=aiohttp.ClientTimeout(total=20, connect=5), trust_env=True
    )
