"""Writes docs/reference/python.md from the docstrings of the public packages. Run it with `make docs`."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import griffe

from scripts.settings_reference import MARK

ROOT = Path(__file__).parents[1]
TARGET = ROOT / "docs/reference/python.md"
PACKAGES = ("client", "recording", "backtest")
MAX_SIGNATURE_WIDTH = 100

FOR_POLYBUS_ITSELF = {
    "Account": {"streams"},
    "Ask": {"terms"},
    "Bid": {"terms"},
    "Client": {"on_account"},
    "Feed": {"has_token", "joined", "on_close", "spawn", "streams"},
    "MarketBook": {"await_record", "catch_up", "described", "replica", "stop_awaiting_record"},
    "MarketChange": {"of"},
    "Recording": {"cache", "checkpoints", "parts", "progress", "seek", "seek_prepared", "warn"},
    "Replica": {"apply", "apply_update", "snapshot", "status_message", "top_message"},
    "RequestError": {"failure"},
    "RunFigures": {"of"},
}
"""Members that other modules of polybus call, and that a user's program has no need of."""


@cache
def _polybus() -> Any:
    return griffe.load("polybus", search_paths=[ROOT / "libs", ROOT / "services"], allow_inspection=False)


def exported(package: str) -> list[Any]:
    """The functions and classes in a package's `__all__`, with the functions first."""
    module = _polybus()[package]
    found = [module[name].final_target for name in module.exports]
    return sorted((each for each in found if not each.is_attribute), key=lambda each: each.is_class)


def public_members(owner: Any) -> list[Any]:
    left_out = FOR_POLYBUS_ITSELF.get(owner.name, set())
    return [each for name, each in owner.all_members.items() if not name.startswith("_") and name not in left_out]


def _parameters(function: Any) -> Iterator[str]:
    has_star = False
    for parameter in function.parameters:
        if parameter.name in ("self", "cls"):
            continue
        kind = parameter.kind.name
        if kind == "keyword_only" and not has_star:
            yield "*"
        has_star |= kind in ("keyword_only", "var_positional")
        stars = {"var_positional": "*", "var_keyword": "**"}.get(kind, "")
        default = "" if stars or parameter.default is None else f" = {parameter.default}"
        yield f"{stars}{parameter.name}: {parameter.annotation}{default}"


def _signature(name: str, function: Any) -> str:
    parameters = list(_parameters(function))
    opening = f"async {name}(" if "async" in function.labels else f"{name}("
    closing = ")" if function.name == "__init__" else f") -> {function.returns}"
    text = opening + ", ".join(parameters) + closing
    if len(text) > MAX_SIGNATURE_WIDTH:
        text = opening + "".join(f"\n    {parameter}," for parameter in parameters) + "\n" + closing
    return f"```python\n{text}\n```\n\n"


def _description(member: Any) -> str:
    return f"{member.docstring.value}\n\n" if member.docstring else ""


def _attribute(member: Any) -> str:
    annotation = f" (`{member.annotation}`)" if member.annotation else ""
    about = " ".join(_description(member).split())
    return f"- `{member.name}`{annotation}{': ' if about else ''}{about}\n"


def _section(item: Any) -> str:
    text = f"### `{item.name}`\n\n"
    if item.is_function:
        return text + _signature(item.name, item) + _description(item)
    if item.name in ("Recording", "Replica"):  # users get the other classes from a call, or make them by their fields
        text += _signature(item.name, item["__init__"])
    text += _description(item)
    members = public_members(item)
    if attributes := [each for each in members if each.is_attribute]:
        text += "".join(map(_attribute, attributes)) + "\n"
    for method in members:
        if method.is_function:
            text += f"#### `{item.name}.{method.name}`\n\n" + _signature(method.name, method) + _description(method)
    return text


def render() -> str:
    text = TARGET.read_text(encoding="utf-8").partition(MARK)[0] + MARK + "\n"
    for package in PACKAGES:
        text += f"## `polybus.{package}`\n\n" + "".join(map(_section, exported(package)))
    return text.rstrip() + "\n"


if __name__ == "__main__":
    TARGET.write_text(render(), encoding="utf-8")
