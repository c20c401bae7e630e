"""Applying changed settings to a running cluster, and reading the limits that are in force."""

from typing import Any, Final

from msgspec import Struct

from polybus.wire.subjects import PREFIX

APPLY_LIMITS: Final = f"{PREFIX}.ctl.apply.trader"
APPLY_BOTS: Final = f"{PREFIX}.ctl.apply.bots"
GET_LIMITS: Final = f"{PREFIX}.get.limits"
BAD_SETTINGS: Final = "bad_settings"


class ApplyRequest(Struct, forbid_unknown_fields=True, kw_only=True):
    """Has the service read its own file again. It carries no settings."""

    dry_run: bool = False
    """Only say what would change."""


class SettingChange(Struct, kw_only=True):
    key: str
    before: str | None = None
    """Null if it was not set. Of a bot's parameter, which may be a secret, neither value is given."""
    after: str | None = None


class Applied(Struct, kw_only=True, tag="applied"):
    changes: list[SettingChange]
    needs_restart: list[str]
    """The keys that have changed in the file, and cannot be applied."""
    overridden: list[str] = []
    """The keys in the file that could be applied, but that a variable overrides."""


class LimitsInForce(Struct, kw_only=True, tag="limits"):
    values: dict[str, Any]
    """The acting trader's limits and budgets, by their keys in the configuration."""
