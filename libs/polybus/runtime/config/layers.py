"""Reads settings from the profile, then the exchange's defaults, then the file, then the environment."""

import json
import os
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from functools import reduce
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from polybus.runtime.config.adapters import BUILT_IN_EXCHANGES, load_adapter
from polybus.runtime.config.bots import BotSettings
from polybus.runtime.config.section import Section, as_choice
from polybus.runtime.config.settings import PROFILES, Settings
from polybus.runtime.config.trading import AccountSettings

PREFIX = "POLYBUS_"
FILE_VARIABLE = "POLYBUS_CONFIG"
DEMO_VARIABLE = "POLYBUS_DEMO_DEFAULTS"
"""Set by `polybus up --demo`: dotted keys and their values, as JSON. The file overrides them, also after an edit."""
DEFAULT_FILE = Path("polybus.toml")
MAX_FILE_BYTES = 2**20
NAMED_TABLES: dict[str, type[Section]] = {"accounts": AccountSettings, "bots": BotSettings}
"""Those whose names the user chooses, as in `[accounts.maker]`."""

Key = tuple[str, ...]
Entry = tuple[Key, object, str]  # a key, its value, and where that came from


class ConfigError(Exception):
    """A mistake in the configuration, described for the person who made it."""


@dataclass(frozen=True)
class Loaded:
    settings: Settings
    origins: dict[str, str]
    """Where each dotted key was set; one left at its default is absent."""
    file: Path | None
    overridden: tuple[str, ...] = ()
    """The keys in the file that a variable overrides."""

    def is_set(self, key: str) -> bool:
        """Whether the user's file or environment gives this key."""
        return self.origins.get(key) in (variable(key), str(self.file))


def variable(key: str) -> str:
    """The environment variable of a dotted key."""
    return PREFIX + key.upper().replace(".", "__")


def load_settings(path: Path | None = None, environ: Mapping[str, str] | None = None) -> Settings:
    return load(path, environ).settings


def load(path: Path | None = None, environ: Mapping[str, str] | None = None) -> Loaded:
    """Without a `path`, the file is `$POLYBUS_CONFIG`, else `polybus.toml` if there is one."""
    environ = os.environ if environ is None else environ
    if path is None and environ.get(FILE_VARIABLE):
        path = Path(environ[FILE_VARIABLE])
    elif path is None and DEFAULT_FILE.is_file():
        path = DEFAULT_FILE
    in_file = _from_file(path) if path else []
    given = [*in_file, *_from_environment(environ)]
    chosen = {key: str(value).strip() for key, value, _ in given}
    profile = as_choice(chosen.get(("profile",), "local"), PROFILES)
    exchange = as_choice(chosen.get(("exchange",), "polymarket"), BUILT_IN_EXCHANGES)
    try:
        defaults = load_adapter(exchange).defaults
    except ValueError as error:
        raise ConfigError(f"exchange: {error}") from None
    entries = [
        *flatten(PROFILES.get(profile, {}), f"profile {profile}"),
        *flatten(defaults, f"exchange {exchange}"),
        *_demo_defaults(environ),
        *given,
    ]
    origins = {".".join(key): origin for key, _, origin in entries}
    try:
        settings = Settings.model_validate(_nest(entries))
    except ValidationError as error:
        raise ConfigError("\n".join(_describe(problem, origins) for problem in error.errors())) from None
    _refuse_booleans_as_numbers(settings, given, origins)
    file_keys = (".".join(key) for key, _, _ in in_file)
    overridden = tuple(key for key in file_keys if origins[key] != str(path))
    return Loaded(_with_bots_in(path.parent if path else Path(), settings), origins, path, overridden)


def _with_bots_in(folder: Path, settings: Settings) -> Settings:
    """Makes the bots' files absolute."""
    bots = {
        name: bot.model_copy(update={"file": folder.absolute() / os.path.expanduser(str(bot.file).strip())})
        for name, bot in settings.bots.items()
    }
    return settings.model_copy(update={"bots": bots})


def _demo_defaults(environ: Mapping[str, str]) -> list[Entry]:
    try:
        defaults = dict(json.loads(environ.get(DEMO_VARIABLE) or "{}"))
    except (ValueError, TypeError):
        raise ConfigError(f"{DEMO_VARIABLE} is for `polybus up --demo` to set") from None
    return [(tuple(key.split(".")), value, "the demo") for key, value in defaults.items()]


def _refuse_booleans_as_numbers(settings: Settings, given: list[Entry], origins: dict[str, str]) -> None:
    """Validation is lax, because the environment has only strings, and would read `max_age_days = true` as 1."""
    for key, value, origin in given:
        dotted = ".".join(key)
        if key[0] == "bots":  # a parameter may have any type
            continue
        if isinstance(value, bool) and origins[dotted] == origin and not isinstance(reduce(_part, key, settings), bool):
            raise ConfigError(f"{dotted} (in {origin}): must be a number")


def _part(table: Any, name: str) -> Any:
    return table[name.strip()] if isinstance(table, dict) else getattr(table, name)


def known_keys(section: type[Section] = Settings, prefix: str = "") -> Iterator[str]:
    """Every table and setting, dotted."""
    for name, field in section.model_fields.items():
        yield prefix + name
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            yield from known_keys(field.annotation, f"{prefix}{name}.")


def _from_file(path: Path) -> list[Entry]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise ConfigError(f"{path} is larger than the limit of {MAX_FILE_BYTES} bytes")
        return list(flatten(tomllib.loads(content.decode("utf-8-sig")), str(path)))
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} is not UTF-8 (byte {error.start}): save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid TOML: {error}") from None


def _from_environment(environ: Mapping[str, str]) -> Iterator[Entry]:
    """An empty variable counts as unset, which is how compose passes on one that the user did not set."""
    for name, value in environ.items():
        if name.startswith(PREFIX) and name not in (FILE_VARIABLE, DEMO_VARIABLE) and value:
            yield tuple(name.removeprefix(PREFIX).lower().split("__")), value, name


def flatten(table: Mapping[str, Any], origin: str, prefix: Key = ()) -> Iterator[Entry]:
    for name, value in table.items():
        if isinstance(value, Mapping):
            if not value:
                yield (*prefix, name), {}, origin
            yield from flatten(value, origin, (*prefix, name))
        else:
            yield (*prefix, name), value, origin


def _nest(entries: list[Entry]) -> dict[str, Any]:
    root: dict[str, Any] = {}
    for key, value, origin in entries:
        table = root
        for name in key[:-1]:
            table = table.setdefault(name, {})
            if not isinstance(table, dict):
                raise ConfigError(f"{'.'.join(key)} (in {origin}): {name} is set both as a value and as a table")
        if isinstance(value, str) and key[-1].endswith(("_dir", "_file", "directory")):
            value = os.path.expanduser(value)
        if value != {} or key[-1] not in table:
            table[key[-1]] = value
    return root


def _describe(problem: ErrorDetails, origins: dict[str, str]) -> str:
    """Names the key and never repeats the value, which may be a secret."""
    key = ".".join(part for part in problem["loc"] if isinstance(part, str))
    message = problem["msg"].removeprefix("Value error, ")
    origin = origins.get(key)
    if problem["type"] == "extra_forbidden":
        known = list(known_keys())
        if (table := str(problem["loc"][0])) in NAMED_TABLES and len(problem["loc"]) > 2:
            known = list(known_keys(NAMED_TABLES[table], f"{table}.{problem['loc'][1]}."))
        misplaced = [each for each in known if each.rpartition(".")[2] == key.rpartition(".")[2].lower()]
        near = misplaced or get_close_matches(key.lower(), known, 1)
        message = "unknown key" + (f"; did you mean {' or '.join(near)}?" if near else "")
        origin = next((place for each, place in origins.items() if f"{each}.".startswith(f"{key}.")), None)
    elif problem["type"] == "model_type" and problem["loc"][0] in NAMED_TABLES:
        message = f"must be in a table with a name, as in [{problem['loc'][0]}.maker]"
    where = f" (in {origin})" if origin else ""
    return f"{key if key.isprintable() else ascii(key)}{where}: {message}" if key else message
