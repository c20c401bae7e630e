"""How a command finds the cluster."""

import asyncio
from collections.abc import Awaitable, Callable
from importlib.util import find_spec
from pathlib import Path
from typing import TypeVar

from polybus.cli.terminal import CommandError
from polybus.client import Client, Unavailable, connect
from polybus.runtime.config import Settings
from polybus.runtime.config.running import CHOSEN_BY_UP, load_running

__all__ = ["CHOSEN_BY_UP", "load_running", "open_client", "with_client"]

T = TypeVar("T")


def open_client(settings: Settings, timeout: float = 6) -> Client:
    """The default `timeout` outlasts a failover."""
    if settings.nats.credentials_file and not find_spec("nkeys"):
        raise CommandError("nats.credentials_file needs the nkeys extra: pip install 'polybus[nkeys]'")
    try:
        options = settings.nats_options("polybus-cli")
    except OSError as error:
        raise CommandError(f"nats.tls_ca_file, tls_cert_file or tls_key_file cannot be used: {error}") from None
    return connect(heartbeat_secs=settings.heartbeat_secs, timeout=timeout, **options)


def with_client(config: Path | None, work: Callable[[Client], Awaitable[T]], timeout: float = 6) -> T:
    """Connect, run `work` to its end, and turn a cluster that is not there into a plain message."""

    async def run() -> T:
        async with open_client(load_running(config).settings, timeout) as client:
            return await work(client)

    try:
        return asyncio.run(run())
    except Unavailable as error:
        raise CommandError(f"{error}. Is the cluster running? `polybus up` starts one.") from None
    except PermissionError as error:
        raise CommandError(str(error)) from None
