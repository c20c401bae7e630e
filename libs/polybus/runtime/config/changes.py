"""Which settings `polybus apply` changes in a running service, and which need a restart."""

from collections.abc import Iterable
from typing import Any, Final

from pydantic import ValidationError

from polybus.runtime.config.layers import NAMED_TABLES, ConfigError, flatten
from polybus.runtime.config.settings import Settings
from polybus.wire.accounts import Limits

_MONEY: Final = Limits.__struct_fields__
_TRADER: Final = (*_MONEY, "min_profit", "max_repair_loss", "max_silence_ms", "max_venue_lag_ms", "paper_cash")
APPLICABLE: Final[dict[str, dict[str, Any]]] = {
    "trader": {"trader": set(_TRADER), "live": set(_MONEY), "accounts": True},
    "bots": {"bots": True},
}
"""For each service, the tables that it can change while it runs, with their keys or True for all."""

Values = dict[str, Any]
"""Some tables of the settings, as JSON has them."""


def applicable_values(settings: Settings, service: str) -> Values:
    return settings.model_dump(mode="json", include=APPLICABLE[service])


def is_applicable(key: str, services: Iterable[str] = APPLICABLE) -> bool:
    table, _, name = key.partition(".")
    keys = (APPLICABLE[service].get(table, ()) for service in services)
    return any(each is True or name in each for each in keys)


def with_values(running: Settings, values: Values) -> Settings:
    """Raises `ConfigError` if they do not fit the rest, as when a trader that is live would be left without a limit."""
    tables: dict[str, object] = {}
    for name, given in values.items():
        try:
            if name in NAMED_TABLES:
                tables[name] = {key: NAMED_TABLES[name].model_validate(each) for key, each in given.items()}
            else:
                section = getattr(running, name)
                tables[name] = type(section).model_validate(section.model_dump() | given)
        except ValidationError as error:
            cause = error.errors()[0]["msg"].removeprefix("Value error, ")
            raise ConfigError(f"[{name}] does not fit the settings that stay until a restart: {cause}") from None
    return running.model_copy(update=tables)


def by_key(values: Values) -> dict[str, Any]:
    """By dotted key, without what is not set."""
    return {".".join(key): value for key, value, _ in flatten(values, "") if value is not None and value != {}}


def changed_keys(before: Settings, after: Settings) -> list[str]:
    old, new = by_key(before.model_dump()), by_key(after.model_dump())
    return sorted(key for key in old.keys() | new.keys() if old.get(key) != new.get(key))
