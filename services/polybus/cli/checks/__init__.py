"""`doctor` and `smoke`."""

from pathlib import Path
from typing import Annotated

import typer

from polybus.cli.terminal import AsJson, ConfigFile


def run_doctor(
    config: ConfigFile = None,
    as_json: AsJson = False,
    secs: Annotated[float, typer.Option(min=0.2, max=600, help="How long to listen to the venue.")] = 5,
    save: Annotated[Path | None, typer.Option(metavar="FILE", help="Keep the raw frames of both sockets.")] = None,
    trading: Annotated[bool, typer.Option("--trading", help="Check what real orders need instead.")] = False,
) -> None:
    import asyncio

    from polybus.cli.checks.doctor import examine
    from polybus.cli.checks.results import report
    from polybus.cli.checks.trading import examine_trading

    report(asyncio.run(examine_trading(config) if trading else examine(config, secs, save)), as_json)


def run_smoke(
    config: ConfigFile = None,
    as_json: AsJson = False,
    secs: Annotated[float, typer.Option(min=1, max=86400, help="How long to watch.")] = 300,
) -> None:
    from polybus.cli.checks.results import report
    from polybus.cli.checks.smoke import run

    report(run(config, secs), as_json)
