"""Puts the commands together. Each imports what it needs when it runs, so that all start quickly."""

import sys

import typer

from polybus.cli import recordings, services
from polybus.cli.options import CommandError

app = typer.Typer(
    help="Verified Polymarket order books on NATS.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
services.register(app)
recordings.register(app)


def main() -> None:
    try:
        app()
    except Exception as error:
        from polybus.runtime.config import ConfigError
        from polybus.wire.errors import RequestError

        if not isinstance(error, CommandError | ConfigError | RequestError):
            raise
        sys.exit(f"polybus: {error}")
