"""What `polybus up` leaves in `data_dir`, and the settings of one that is running."""

import fcntl
import json
import os
from pathlib import Path
from typing import NamedTuple

from polybus.runtime.config.layers import Loaded, load, variable

RUNNING_FILE = "up.json"
"""In `data_dir`, locked by `polybus up` while it runs: the settings that it chose, as environment variables."""
CHOSEN_BY_UP = "polybus up"
"""The origin of those settings."""
DEMO_FOLDER = "demo"
"""In `data_dir`: everything that the demo writes."""
DEMO_STATE_FOLDER = "state"
"""In `DEMO_FOLDER`: the `data_dir` of the demo's services."""
REDIS_FILES = "appendonly*"
"""A folder from Redis 7 on, and a file before."""


class _RunningUp(NamedTuple):
    folder: Path
    chosen: dict[str, str]


def latest_link() -> Path:
    """Points to the `RUNNING_FILE` of the latest `polybus up` that has no `data_dir` set."""
    return Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "polybus", RUNNING_FILE)


def load_running(config: Path | None) -> Loaded:
    """The configuration, with the addresses of a running `polybus up` if the user has set no `nats_url`."""
    loaded = load(config)
    up = _find_up(loaded)
    if up is None:
        return loaded
    running = load(config, os.environ | up.chosen)
    running.origins.update({key: CHOSEN_BY_UP for key, origin in running.origins.items() if origin in up.chosen})
    return running


def running_data_dir(config: Path | None) -> Path:
    """The `data_dir` of the services that `load_running` finds, which may have been started in another directory."""
    loaded = load(config)
    up = _find_up(loaded)
    if up is None:
        return loaded.settings.data_dir
    return Path(up.chosen.get(variable("data_dir"), up.folder))


def _find_up(loaded: Loaded) -> _RunningUp | None:
    if loaded.is_set("nats_url"):
        return None
    paths = [loaded.settings.data_dir / RUNNING_FILE]
    if not loaded.is_set("data_dir"):
        paths.append(latest_link())
    for path in paths:
        if chosen := _chosen_by_up(path):
            return _RunningUp(path.resolve().parent, chosen)
    return None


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
