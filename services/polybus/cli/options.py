"""Options and error handling that every command shares."""

from pathlib import Path
from typing import Annotated

import typer

ConfigFile = Annotated[
    Path | None,
    typer.Option("--config", metavar="FILE", help="TOML settings. Default: $POLYBUS_CONFIG, else ./polybus.toml."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


class CommandError(Exception):
    """A failure that the user can mend. It is printed without a traceback, and the exit code is 1."""
