"""`config`: the effective settings, and where each came from."""

import asyncio
import json
import re
from typing import Annotated, Any

import typer

from polybus.cli.connection import load_running, open_client
from polybus.cli.terminal import AsJson, CommandError, ConfigFile, plain, print_json
from polybus.client import RequestError
from polybus.runtime.config import Loaded
from polybus.runtime.config.changes import applicable_values, by_key
from polybus.runtime.config.layers import flatten
from polybus.runtime.log import redact
from polybus.wire.settings import GET_LIMITS, LimitsInForce

ASK_SECS = 2.0
_SECRET_PARAMETER = re.compile(r"(?<=[?&])([^=&]+)=[^&]*")


def config(
    part: Annotated[str, typer.Argument(help="Only keys that contain this.", show_default=False)] = "",
    file: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    loaded = load_running(file)
    values = {}
    for path, value, _ in flatten(loaded.settings.model_dump(mode="json"), ""):
        if part.lower() in (key := ".".join(path)) and value != {}:
            values[key] = _without_secrets(value) if key.endswith("_url") else value
    origins = {key: loaded.origins.get(key, "default") for key in values}
    for key, (in_force, configured) in _unapplied_limits(loaded).items():
        if part.lower() in key:
            waiting = "not set" if configured is None else configured
            values[key], origins[key] = in_force, f"in force; after `polybus apply`: {waiting}"
    if not values:
        raise CommandError(f"no setting has {part} in its key")
    if as_json:
        print_json({key: {"value": value, "origin": origins[key]} for key, value in values.items()})
        return
    for key, value in values.items():
        line = f"# {key} is not set" if value is None else f"{key} = {json.dumps(value, ensure_ascii=False)}"
        print(plain(line if value is None and origins[key] == "default" else f"{line:<72}  # {origins[key]}"))


def _unapplied_limits(loaded: Loaded) -> dict[str, tuple[Any, Any]]:
    """The value in force and the configured one, wherever a running trader's limits differ from the settings."""
    if "nats_url" not in loaded.origins:  # neither set, nor chosen by a running `up`
        return {}

    async def ask() -> LimitsInForce:
        async with asyncio.timeout(ASK_SECS), open_client(loaded.settings) as client:
            return await client.request(GET_LIMITS, None, LimitsInForce, once=True)

    try:
        in_force = asyncio.run(ask()).values
    except (OSError, RequestError, CommandError):
        return {}
    configured = by_key(applicable_values(loaded.settings, "trader"))
    pairs = {key: (in_force.get(key), configured.get(key)) for key in in_force | configured}
    return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}


def _without_secrets(url: Any) -> Any:
    if isinstance(url, list):
        return [_without_secrets(each) for each in url]
    return _SECRET_PARAMETER.sub(r"\1=***", redact(url))
