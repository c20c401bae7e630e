"""`config`: the effective settings, and where each came from."""

import json
import re
from typing import Annotated, Any

import typer

from polybus.cli.terminal import AsJson, CommandError, ConfigFile, plain, print_json
from polybus.runtime.config import load
from polybus.runtime.config.layers import flatten
from polybus.runtime.log import redact

_SECRET_PARAMETER = re.compile(r"(?<=[?&])([^=&]+)=[^&]*")


def config(
    part: Annotated[str, typer.Argument(help="Only keys that contain this.", show_default=False)] = "",
    file: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    loaded = load(file)
    values = {}
    for path, value, _ in flatten(loaded.settings.model_dump(mode="json"), ""):
        if part.lower() in (key := ".".join(path)) and value != {}:
            values[key] = _without_secrets(value) if key.endswith("_url") else value
    if not values:
        raise CommandError(f"no setting has {part} in its key")
    origins = {key: loaded.origins.get(key, "default") for key in values}
    if as_json:
        print_json({key: {"value": value, "origin": origins[key]} for key, value in values.items()})
        return
    for key, value in values.items():
        line = f"# {key} is not set" if value is None else f"{key} = {json.dumps(value, ensure_ascii=False)}"
        print(plain(line if value is None else f"{line:<72}  # {origins[key]}"))


def _without_secrets(url: Any) -> Any:
    if isinstance(url, list):
        return [_without_secrets(each) for each in url]
    return _SECRET_PARAMETER.sub(r"\1=***", redact(url))
