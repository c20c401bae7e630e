"""The result of one check, and how a list of them is printed."""

from typing import Literal

import typer
from msgspec import Struct

from polybus.cli.terminal import plain, print_json
from polybus.runtime.log import redact

_COLOURS = {"ok": "green", "warn": "yellow", "fail": "red", "skip": None}


class Verdict(Struct):
    check: str
    result: Literal["ok", "warn", "fail", "skip"]
    detail: str
    fix: str | None = None

    def __post_init__(self) -> None:
        self.detail = redact(self.detail)


def judge(check: str, holds: bool, detail: str, fix: str, otherwise: Literal["warn", "fail"] = "fail") -> Verdict:
    return Verdict(check, "ok", detail) if holds else Verdict(check, otherwise, detail, fix)


def report(verdicts: list[Verdict], as_json: bool) -> None:
    """Print them, and exit with 1 if any failed."""
    passed = all(verdict.result != "fail" for verdict in verdicts)
    if as_json:
        print_json({"ok": passed, "checks": verdicts})
    else:
        for verdict in verdicts:
            result = typer.style(f"{verdict.result:<5}", fg=_COLOURS[verdict.result], bold=True)
            typer.echo(f"{result} {verdict.check:<15} {plain(verdict.detail)}")
            if verdict.fix:
                typer.echo(f"{'':<21} -> {verdict.fix}")
    raise typer.Exit(int(not passed))
