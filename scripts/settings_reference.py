"""Writes docs/reference/configuration.md from the settings' own descriptions. Run it with `make docs`."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from polybus.runtime.config import Settings, load_settings
from polybus.runtime.config.layers import NAMED_TABLES
from polybus.runtime.config.section import Section

TARGET = Path(__file__).parents[1] / "docs/reference/configuration.md"
MARK = "<!-- The rest of this page is written by `make docs`. -->\n"
BOUNDS = {"gt": ">", "ge": "≥", "lt": "<", "le": "≤"}


def _defaults(profile: str) -> dict[str, Any]:
    environment = {"POLYBUS_CONFIG": "/dev/null", "POLYBUS_PROFILE": profile}
    return load_settings(environ=environment).model_dump(mode="json") | {
        "profile": Settings.model_fields["profile"].default
    }


def _is_table(field: FieldInfo) -> bool:
    return isinstance(field.annotation, type) and issubclass(field.annotation, Section)


def _named_tables(field: FieldInfo) -> type[Section] | None:
    """The type of tables whose names the user chooses, as in `[accounts.maker]`."""
    tables = get_args(field.annotation)[1] if get_origin(field.annotation) is dict else None
    return tables if tables in NAMED_TABLES.values() else None


def _shown(value: object) -> str:
    return (
        "not set"
        if value is None
        else f"`{json.dumps(int(value) if isinstance(value, float) and value.is_integer() else value)}`"
    )


def _allowed(field: FieldInfo) -> str:
    if get_origin(field.annotation) is Literal:
        return ", ".join(f"`{choice}`" for choice in get_args(field.annotation))
    limits = ((sign, getattr(rule, name, None)) for name, sign in BOUNDS.items() for rule in field.metadata)
    return ", ".join(f"{sign}{limit}" for sign, limit in limits if limit is not None)


def _tables(section: type[Section], path: str, production: dict[str, Any], local: dict[str, Any]) -> Iterator[str]:
    rows = []
    for name, field in section.model_fields.items():
        if not _is_table(field) and not _named_tables(field):
            if not field.description:
                raise ValueError(f"{path}.{name} has no description")
            default = _shown(production[name])
            default += f" (`local`: {_shown(local[name])})" if local[name] != production[name] else ""
            allowed = f" ({limits})" if (limits := _allowed(field)) else ""
            rows.append(f"| `{name}` | {default} | {field.description}{allowed} |\n")
    if rows:
        title = f"`[{path}]`" if path else "Top level"
        yield f"\n## {title}\n\n| Key | Default | Meaning |\n|---|---|---|\n{''.join(rows)}"
    for name, field in section.model_fields.items():
        if _is_table(field):
            yield from _tables(field.annotation, f"{path}.{name}".lstrip("."), production[name], local[name])
        elif named := _named_tables(field):
            defaults = dict.fromkeys(named.model_fields) | named.model_construct().model_dump(mode="json")
            yield from _tables(named, f"{name}.NAME", defaults, defaults)


def render() -> str:
    introduction = TARGET.read_text(encoding="utf-8").partition(MARK)[0]
    return introduction + MARK + "".join(_tables(Settings, "", _defaults("production"), _defaults("local")))


if __name__ == "__main__":
    TARGET.write_text(render(), encoding="utf-8")
