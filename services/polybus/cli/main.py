"""Puts the commands together. Each imports what it needs when it runs, so that all start quickly."""

import io
import sys
from typing import Annotated

import typer

from polybus.cli import checks, cluster, markets, recordings, services, settings, trading, up, watch
from polybus.cli.options import CommandError
from polybus.cli.terminal import plain

app = typer.Typer(
    help="Verified Polymarket order books on NATS.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        typer.echo(f"polybus {version('polybus')}")
        raise typer.Exit


@app.callback()
def options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


up.register(app)
cluster.register(app)
markets.register(app)
watch.register(app)
checks.register(app)
settings.register(app)
services.register(app)
trading.register(app)
recordings.register(app)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the venue's text need not fit the locale
    try:
        app()
    except Exception as error:
        from polybus.runtime.config import ConfigError
        from polybus.wire.errors import RequestError

        if not isinstance(error, CommandError | ConfigError | RequestError):
            raise
        sys.exit("\n".join(map(plain, f"polybus: {error}".split("\n"))))
