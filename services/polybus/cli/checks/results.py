"""The result of one check, and how a list of them is printed."""

from typing import Literal

import typer
from msgspec import Struct

from polybus.cli.terminal import plain, print_json
from polybus.runtime.log import redact

_COLOURS = {"ok": "green", "warn": "yellow", "fail": "red", "skip": None}


class CheckResult(Struct):
    check: str
    result: Literal["ok", "warn", "fail", "skip"]
    detail: str
    fix: str | None = None

    def __post_init__(self) -> None:
        self.detail = redact(self.detail)


def expect(check: str, holds: bool, detail: str, fix: str, otherwise: Literal["warn", "fail"] = "fail") -> CheckResult:
    return CheckResult(check, "ok", detail) if holds else CheckResult(check, otherwise, detail, fix)


def report(results: list[CheckResult], as_json: bool) -> None:
    """Print them, and exit with 1 if any failed."""
    passed = all(each.result != "fail" for each in results)
    if as_json:
        print_json({"ok": passed, "checks": results})
    else:
        for each in results:
            result = typer.style(f"{each.result:<5}", fg=_COLOURS[each.result], bold=True)
            typer.echo(f"{result} {each.check:<15} {plain(each.detail)}")
            if each.fix:
                typer.echo(f"{'':<21} -> {each.fix}")
    raise typer.Exit(int(not passed))
