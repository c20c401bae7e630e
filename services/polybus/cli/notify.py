"""`polybus notify`."""

import asyncio
from typing import Annotated, Literal

import typer

from polybus.cli.main import run_service_command
from polybus.cli.terminal import CommandError, ConfigFile
from polybus.notify.receivers import Receiver, make_receivers
from polybus.runtime.config import load_settings

TRIAL = "This is a trial. Notifications from polybus will arrive here."


def notify(
    action: Annotated[
        Literal["test", "serve"],
        typer.Argument(case_sensitive=False, help="`test` sends the trial. `serve` runs the notify service."),
    ],
    config: ConfigFile = None,
) -> None:
    if action == "serve":
        run_service_command("notify", config)
    receivers = make_receivers(load_settings(config).notify.urls)
    if not receivers:
        raise CommandError("notify.urls is empty. Add an Apprise URL to [notify] in the settings")
    results = asyncio.run(_send_trials(receivers))
    for receiver, is_delivered in zip(receivers, results, strict=True):
        outcome = "delivered" if is_delivered else "FAILED. Check the URL, and that this machine can reach it"
        typer.echo(f"{receiver.name}: {outcome}")
    raise typer.Exit(0 if all(results) else 1)


async def _send_trials(receivers: list[Receiver]) -> list[bool]:
    return await asyncio.gather(*(receiver.send("polybus", TRIAL) for receiver in receivers))
