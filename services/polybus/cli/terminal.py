"""What every command shares: its options, its errors, and printing that keeps the venue's text inert."""

import json
import sys
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from polybus.runtime.text import plain as plain

ConfigFile = Annotated[
    Path | None,
    typer.Option("--config", metavar="FILE", help="TOML settings. Default: $POLYBUS_CONFIG, else ./polybus.toml."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
OneAccount = Annotated[str | None, typer.Option("--account", metavar="NAME", help="Only this account. Default: all.")]


class CommandError(Exception):
    """A failure that the user can correct. It is printed without a traceback, and the exit code is 1."""


def print_json(value: object) -> None:
    """One line. It is ASCII, because a terminal obeys some control characters that JSON lets through."""
    sys.stdout.write(json.dumps(msgspec.to_builtins(value), separators=(",", ":")) + "\n")
    sys.stdout.flush()
