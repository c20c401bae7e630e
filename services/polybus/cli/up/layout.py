"""Decides which processes `up` runs, on which ports and with which settings."""

import json
import os
import shutil
import socket
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from urllib.parse import urlsplit

from polybus.cli.terminal import CommandError
from polybus.cli.up import logins
from polybus.notify.receivers import make_receivers
from polybus.runtime.config import Loaded, Settings
from polybus.runtime.config.layers import DEMO_VARIABLE, FILE_VARIABLE, variable
from polybus.runtime.config.running import DEMO_FOLDER, DEMO_STATE_FOLDER, RUNNING_FILE
from polybus.runtime.processes import landlock
from polybus.runtime.processes.children import Program
from polybus.runtime.service.cgroup import usable_cores

LOOPBACK = "127.0.0.1"
DEMO_DEFAULTS: Mapping[str, object] = {
    "connection_pool.num_shards": 2,
    "sim.series": ["btc-updown-5m", "eth-updown-30s"],  # the second rolls over while one watches
    "sim.plant_every_secs": 10,
    "recorder.max_total_gb": 0.5,
    # Planted baskets never resolve, and would reach the usual limits in five minutes.
    "trader.max_event_cost": 10_000_000,
    "trader.max_total_cost": 10_000_000,
}


@dataclass
class Layout:
    folder: Path
    """Holds the logs, and the files of our own servers."""
    demo: bool
    chosen: dict[str, str] = field(default_factory=dict)
    """Settings that differ from the user's, as environment variables."""
    tiers: list[list[Program]] = field(default_factory=list)
    """Started in this order, and stopped in the reverse."""
    files: dict[str, str] = field(default_factory=lambda: {"nats.conf": logins.NATS_CONFIG, "redis.conf": ""})
    """What to write in `folder`, by name."""
    notes: list[str] = field(default_factory=list)

    def choose(self, key: str, value: object) -> None:
        self.chosen[variable(key)] = json.dumps(value) if isinstance(value, list | tuple) else str(value)

    def runs(self, name: str) -> bool:
        return any(program.name == name for tier in self.tiers for program in tier)

    def change(self, service: str, change: Callable[[Program], Program]) -> None:
        """Of every process of that service."""
        self.tiers = [
            [change(each) if each.name.partition("-")[0] == service else each for each in tier] for tier in self.tiers
        ]

    def choose_for(self, service: str, values: Mapping[str, str]) -> None:
        """Settings for that service alone, by key."""
        variables = {variable(key): value for key, value in values.items()}
        self.change(service, lambda program: replace(program, environment={**program.environment, **variables}))


def lay_out(loaded: Loaded, *, demo: bool, workers: int | None, consumers: Sequence[str]) -> Layout:
    settings = loaded.settings
    if not settings.notify.urls:
        consumers = [name for name in consumers if name != "notify"]
    elif "notify" in consumers:
        make_receivers(settings.notify.urls)  # refuses a bad URL before anything is started
    data_dir = settings.data_dir.absolute()
    layout = Layout(data_dir / DEMO_FOLDER if demo else data_dir, demo)
    if loaded.file:
        layout.chosen[FILE_VARIABLE] = str(loaded.file.absolute())
    servers = [] if loaded.is_set("nats_url") else [_nats(layout, settings)]
    servers += [] if loaded.is_set("redis_url") else [_redis(layout, settings)]
    if demo:
        _choose_demo(layout, loaded)
    if "gateway" in consumers and not (loaded.is_set("gateway.port") and settings.gateway.port):
        layout.choose("gateway.port", _port(layout, "The web page", settings.gateway.port))
    count = workers or settings.resources.worker_threads or _workers_for_cpus(settings)
    names = [
        ["sim"] if demo else [],
        ["discovery", "governor"],
        ["ingestor"],
        [f"worker-{number + 1}" for number in range(count)],
        [name for name in consumers if name != "bots"],
        ["bots"] if "bots" in consumers else [],  # stopped first, so that the bots can still cancel their orders
    ]
    layout.tiers = [tier for tier in (servers, *_services(names, settings)) if tier]
    has_own_login = settings.nats.user or settings.nats.token or settings.nats.credentials_file
    if layout.runs("nats") and (settings.live.enabled or not has_own_login):  # roles would refuse the user's login
        layout.files["nats.conf"] = logins.nats_config()
        for service, role in logins.ROLE_OF_SERVICE.items():
            layout.choose_for(service, {"nats.user": role})
    secrets = [] if demo else [settings.prices.credentials_file]
    if settings.live.enabled:
        _add_logins(layout)
        secrets += [settings.live.key_file, settings.live.relayer_key_file]
        secrets += [data_dir / RUNNING_FILE, *(layout.folder / name for name in layout.files)]
    _hide_from_users_code(layout, settings, [str(path) for path in secrets if path])
    _hide_from_bots(layout, settings)
    return layout


def _hide_from_bots(layout: Layout, settings: Settings) -> None:
    """The files with our passwords, also those that an earlier run has left. The bots service knows of the keys."""
    data_dir = settings.data_dir.absolute()
    folders = data_dir, data_dir / DEMO_FOLDER
    with_logins = [
        folder
        for folder in folders
        if (folder / logins.LOGINS_FILE).exists() or (folder == layout.folder and settings.live.enabled)
    ]
    ours = [folder / name for folder in with_logins for name in (logins.LOGINS_FILE, "nats.conf", "redis.conf")]
    if settings.live.enabled:
        ours.append(data_dir / RUNNING_FILE)
    if ours:
        layout.choose_for("bots", {"hidden_from_bots": json.dumps([*settings.hidden_from_bots, *map(str, ours)])})


def _hide_from_users_code(layout: Layout, settings: Settings, secrets: list[str]) -> None:
    """Every process runs as the same user, so the files' modes do not keep a handler or strategy from reading them."""
    classes = [*settings.handlers.classes, *(name for name in settings.strategies.enabled if ":" in name)]
    if not (classes and secrets):
        return
    if not landlock.is_available():
        raise CommandError(
            f"{classes[0]} would run in the workers, and could read {secrets[0]}."
            " `up` prevents that with Landlock, which needs Linux 5.19 or later. Use compose on this machine."
        )
    prefix = landlock.command_prefix(secrets)
    layout.change("worker", lambda worker: replace(worker, argv=prefix + worker.argv))


def _add_logins(layout: Layout) -> None:
    """Nobody gets in without a password, and each service gets only that of its role."""
    if not (layout.runs("nats") and layout.runs("redis")):
        raise CommandError(
            "live.enabled: `up` gives each role its login only on servers of its own."
            " Unset nats_url and redis_url, or start the services one by one."
        )
    passwords = logins.passwords(layout.folder)
    layout.files = {
        logins.LOGINS_FILE: json.dumps(passwords, indent=2),
        "nats.conf": logins.nats_config(passwords),
        "redis.conf": logins.redis_config(passwords),
    }
    redis = layout.chosen[variable("redis_url")].removeprefix("redis://")
    layout.choose("redis_url", f"redis://:{passwords['redis']}@{redis}")
    layout.choose("nats.user", "polybus")
    layout.choose("nats.password", passwords["polybus"])
    for service, role in logins.ROLE_OF_SERVICE.items():
        layout.choose_for(service, {"nats.password": passwords[role]})
    layout.choose_for("worker", {"redis_url": f"redis://worker:{passwords['redis_worker']}@{redis}"})
    layout.choose_for("bots", {"nats.bot_password": passwords["trader"]})
    for service in "gateway", "recorder":  # they do not use Redis
        layout.choose_for(service, {"redis_url": f"redis://{redis}"})
    layout.notes.append(f"NATS needs a login; the passwords are in {layout.folder / logins.LOGINS_FILE}.")


def _workers_for_cpus(settings: Settings) -> int:
    """One core of the budget is left to the ingestor. More than eight workers would outrun it."""
    return max(1, min(8, int(usable_cores() * settings.resources.cpu_usage_target) - 1))


def _services(tiers: list[list[str]], settings: Settings) -> list[list[Program]]:
    """With `http.port` set, the services take that port and those after it."""
    order = [name for tier in tiers for name in tier]
    first_port = settings.http.port
    # Loading Python is most of a start. The consumers do theirs while the feed's members wait to hear of each other.
    ready_line = "started" if settings.log.level in ("debug", "info") else ""

    def service(name: str) -> Program:
        port = {variable("http.port"): str(first_port + order.index(name))} if first_port else {}
        kind = name.partition("-")[0]
        command = [kind, "serve"] if kind in ("bots", "notify") else [kind]
        return Program(
            name, [sys.executable, "-m", "polybus.cli", *command], port, ready_line if kind == "worker" else ""
        )

    return [[service(name) for name in tier] for tier in tiers]


def _nats(layout: Layout, settings: Settings) -> Program:
    port = _port(layout, "NATS", urlsplit(settings.nats_url[0]).port or 0)
    layout.choose("nats_url", f"nats://{LOOPBACK}:{port}")
    options = ["-a", LOOPBACK, "-p", str(port), "-c", str(layout.folder / "nats.conf")]
    return Program("nats", [find_program("nats-server", "nats_url"), *options], ready_line="Server is ready")


def _redis(layout: Layout, settings: Settings) -> Program:
    port = _port(layout, "Redis", urlsplit(settings.redis_url).port or 0)
    layout.choose("redis_url", f"redis://{LOOPBACK}:{port}")
    argv = [*redis_command(layout.folder), "--bind", LOOPBACK, "--port", str(port)]
    argv += ["--include", str(layout.folder / "redis.conf")]
    return Program("redis", argv, ready_line="Ready to accept connections")


def _choose_demo(layout: Layout, loaded: Loaded) -> None:
    settings = loaded.settings
    layout.chosen[DEMO_VARIABLE] = json.dumps(DEMO_DEFAULTS)
    port = _port(layout, "The simulator", settings.sim.port)
    layout.choose("sim.host", LOOPBACK)
    layout.choose("sim.port", port)
    layout.choose("exchange_config.connections.ws_url", f"ws://{LOOPBACK}:{port}/ws/market")
    layout.choose("exchange_config.connections.api_url", f"http://{LOOPBACK}:{port}/clob")
    layout.choose("exchange_config.connections.gamma_url", f"http://{LOOPBACK}:{port}/gamma")
    # The user's own follows, groups and directories belong to the real venue.
    layout.choose("follow.markets", [])
    layout.choose("follow.events", [])
    layout.choose("follow.series", settings.sim.series if loaded.is_set("sim.series") else DEMO_DEFAULTS["sim.series"])
    layout.choose("prices.credentials_file", "")
    layout.choose("recorder.groups", [])
    layout.choose("recorder.directory", layout.folder / "recordings")
    layout.choose("data_dir", layout.folder / DEMO_STATE_FOLDER)
    layout.chosen["no_proxy"] = layout.chosen["NO_PROXY"] = LOOPBACK


def _port(layout: Layout, what: str, preferred: int) -> int:
    """The usual port if it is free, else any."""
    try:
        probe = socket.create_server((LOOPBACK, preferred))
    except OSError:
        probe = socket.create_server((LOOPBACK, 0))
        layout.notes.append(f"{what} is on port {probe.getsockname()[1]}, because {preferred} is taken.")
    with probe:
        return int(probe.getsockname()[1])


def redis_command(folder: Path | str) -> list[str]:
    return [find_program("redis-server", "redis_url"), "--dir", str(folder), "--save", "", "--appendonly", "yes"]


def find_program(program: str, key: str) -> str:
    # Debian puts nats-server in /usr/sbin, which is not on a user's path.
    if found := shutil.which(program, path=os.pathsep.join([*os.get_exec_path(), "/usr/sbin"])):
        return found
    raise CommandError(
        f"{program} is not installed. Run `sudo apt-get install nats-server redis-server`"
        f" or `brew install nats-server redis`, or set {key} to a server of your own."
    )
