"""How a command finds the cluster."""

import asyncio
import fcntl
import json
import os
from collections.abc import Awaitable, Callable
from importlib.util import find_spec
from pathlib import Path
from typing import TypeVar

from polybus.cli.terminal import CommandError
from polybus.client import Client, Unavailable, connect
from polybus.runtime.config import Loaded, Settings, load

T = TypeVar("T")

RUNNING_FILE = "up.json"
"""In `data_dir`, locked by `polybus up` while it runs: the settings that it chose, as environment variables."""
CHOSEN_BY_UP = "polybus up"
"""The origin of those settings."""
DEMO_FOLDER = "demo"
"""In `data_dir`: everything that the demo writes."""


def latest_link() -> Path:
    """Points to the `RUNNING_FILE` of the latest `polybus up` that has no `data_dir` set."""
    return Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "polybus", RUNNING_FILE)


def load_running(config: Path | None) -> Loaded:
    """The configuration, with the addresses of a running `polybus up` if the user has set no `nats_url`."""
    loaded = load(config)
    chosen = _chosen_by_up(loaded.settings.data_dir / RUNNING_FILE)
    if not chosen and not loaded.is_set("data_dir"):
        chosen = _chosen_by_up(latest_link())
    if not chosen or loaded.is_set("nats_url"):
        return loaded
    running = load(config, os.environ | chosen)
    running.origins.update({key: CHOSEN_BY_UP for key, origin in running.origins.items() if origin in chosen})
    return running


def _chosen_by_up(path: Path) -> dict[str, str]:
    try:
        with path.open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return dict(json.load(file))
    except (OSError, ValueError):
        pass
    return {}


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
