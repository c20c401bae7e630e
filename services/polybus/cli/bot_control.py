"""`polybus bots`: the bots that the cluster runs."""

import re
from typing import Annotated, Literal

import typer
from rich.text import Text

from polybus.cli.connection import with_client
from polybus.cli.main import run_service_command
from polybus.cli.tables import console, table
from polybus.cli.terminal import AsJson, CommandError, ConfigFile, plain, print_json
from polybus.client import Client
from polybus.wire.bots import (
    BOT_LOG,
    BOT_NAME,
    CONTROL_BOT,
    GET_BOTS,
    MAX_LOG_LINES,
    BotLog,
    BotLogRequest,
    Bots,
    BotStatus,
    ControlBot,
)

TAKEOVER_SECS = 8.0
_STYLES = {"running": "green", "failed": "bold red", "restarting": "bold yellow"}

Action = Literal["list", "log", "stop", "start", "restart", "serve"]


def bots(
    action: Annotated[
        Action,
        typer.Argument(case_sensitive=False, help="list, log, stop, start or restart. `serve` runs the bots service."),
    ] = "list",
    name: Annotated[str | None, typer.Argument(help="The bot, as in its section of the settings.")] = None,
    lines: Annotated[int, typer.Option(min=1, max=MAX_LOG_LINES, help="How much of the log to show.")] = 50,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    if action == "list" or action == "serve":
        if name is not None:
            raise CommandError(f"`polybus bots {action}` takes no name")
        if action == "serve":
            run_service_command("bots", config)
        _show(with_client(config, _list, TAKEOVER_SECS), as_json=as_json)
    elif name is None or not re.fullmatch(BOT_NAME, name):
        raise CommandError(f"name a bot, as in `polybus bots {action} maker`. `polybus bots` lists them")
    elif action == "log":
        request = BotLogRequest(name=name, lines=lines)
        found = with_client(config, lambda client: client.request(BOT_LOG, request, BotLog), TAKEOVER_SECS)
        if as_json:
            print_json(found)
        else:
            typer.echo("\n".join(map(plain, found.lines)))
    else:
        command = ControlBot(name=name, action=action)

        async def control(client: Client) -> Bots:
            await _list(client)  # waits out a failover, so that the command is sent only once
            return await client.request(CONTROL_BOT, command, Bots, once=True)

        _show(with_client(config, control, TAKEOVER_SECS), as_json=as_json)


async def _list(client: Client) -> Bots:
    return await client.request(GET_BOTS, None, Bots)


def _show(found: Bots, *, as_json: bool) -> None:
    if as_json:
        print_json(found)
    elif not found.bots:
        typer.echo("There are no bots. Add a [bots.NAME] section to the settings, and run `polybus apply`.")
    else:
        rows = [_row(bot, found.sent_us) for bot in found.bots]
        console().print(table(["bot", "state", ">uptime", ">restarts", "accounts", "last error"], rows))


def _row(bot: BotStatus, now_us: int) -> tuple[object, ...]:
    uptime = None if bot.started_us is None else _duration(now_us - bot.started_us)
    error = f"{_duration(now_us - bot.error_us)} ago: {bot.error}" if bot.error and bot.error_us else bot.error
    state = Text(bot.state, _STYLES.get(bot.state, ""))
    return bot.name, state, uptime, bot.restarts, ", ".join(bot.accounts) or None, error


def _duration(micros: int) -> str:
    secs = max(0, micros) // 10**6
    for unit, length in ("d", 86_400), ("h", 3600), ("min", 60):
        if secs >= 2 * length:
            return f"{secs // length} {unit}"
    return f"{secs} s"
