"""`polybus run` and `polybus backtest`."""

import asyncio
import contextlib
import random
import signal
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from polybus.backtest import BacktestResult, BotError, LimitWarning, backtest
from polybus.cli.connection import load_running, open_client, with_client
from polybus.cli.recordings import End, Only, Paths, SkipDamaged, Start, progress, reading
from polybus.cli.tables import table
from polybus.cli.terminal import AsJson, CommandError, ConfigFile, plain, print_json
from polybus.client import Client
from polybus.client.bot import load_bot
from polybus.client.bot_errors import format_traceback, is_cluster_away, is_from_file, summarise
from polybus.recording.format import format_time

REQUEST_SECS = 10.0
RETRY_SECS = 1.0

BotFile = Annotated[Path, typer.Argument(metavar="BOT.py", help="A file with `async def main(client, ...)`.")]
Params = Annotated[
    list[str] | None, typer.Option("--param", "-p", metavar="NAME=VALUE", help="For the bot's `main`. Repeatable.")
]
Latency = Annotated[
    int | None, typer.Option(min=0, max=60_000, help="Of orders and cancels. Default: trader.fill_delay_ms.")
]
FeeRate = Annotated[
    str | None, typer.Option(metavar="RATE", help="The takers' fee rate, such as 0.07, where the recording has none.")
]


def run(bot: BotFile, params: Params = None, config: ConfigFile = None) -> None:
    with errors_of(bot):
        main = load_bot(bot, parse_params(params))

    async def run_main(client: Client) -> None:
        client.on_account = lambda account: typer.echo(
            f"The account {account.name} trades {_WHERE[account.mode]}.", err=True
        )
        await main(client)

    async def keep_running(first: Client) -> None:
        """An outage that the bot does not catch ends its `main`, which is then called again with a new client."""
        client, was_away = first, False
        while True:
            try:
                with errors_of(bot, raise_outages=True):
                    async with client:
                        was_away = False
                        return await run_main(client)
            except Exception as error:
                if not is_cluster_away(error):
                    raise
                if not was_away:
                    typer.echo(plain(f"{summarise(error, bot)}. Starting again once the cluster answers."), err=True)
                was_away = True
            await asyncio.sleep(RETRY_SECS)
            client = open_client(load_running(config).settings, REQUEST_SECS)  # a new `up` may have another port

    async def until_stopped(client: Client) -> None:
        task = asyncio.create_task(keep_running(client))
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        with contextlib.suppress(asyncio.CancelledError):
            await task

    with_client(config, until_stopped, timeout=REQUEST_SECS)


@contextlib.contextmanager
def errors_of(bot: Path, *, raise_outages: bool = False) -> Iterator[None]:
    """Turns the bot's exception into a message with its own frames. One of ours keeps its whole traceback."""
    try:
        yield
    except BotError as error:
        raise CommandError(str(error)) from None
    except Exception as error:
        if not is_from_file(error, bot) or (raise_outages and is_cluster_away(error)):
            raise
        raise CommandError(f"{bot} has failed.\n{format_traceback(error)}") from None


_WHERE = {"paper": "on paper", "live": "LIVE, with real orders"}


def run_backtest(
    bot: BotFile,
    paths: Paths = None,
    params: Params = None,
    start: Start = None,
    end: End = None,
    only: Only = None,
    latency_ms: Latency = None,
    fee_rate: FeeRate = None,
    strategies: Annotated[bool, typer.Option("--strategies", help="Run the configured strategies too.")] = False,
    report: Annotated[Path | None, typer.Option(metavar="FILE.html", help="Draw the result in one file.")] = None,
    skip_damaged: SkipDamaged = False,
    as_json: AsJson = False,
    config: ConfigFile = None,
) -> None:
    if report and (report.is_dir() or not report.parent.is_dir()):
        raise CommandError(f"--report must name a file in a directory that exists, not {report}")
    settings = load_running(config).settings
    random.seed(0)
    warnings.simplefilter("ignore", LimitWarning)  # the summary has it
    with (
        reading(settings, paths, None, skip_damaged) as recording,
        progress(recording, lambda: "Backtesting"),
        contextlib.redirect_stdout(sys.stderr if as_json else sys.stdout),
        errors_of(bot),
    ):
        result = backtest(
            bot,
            recording,
            params=parse_params(params),
            start=start,
            end=end,
            only=only or (),
            latency_ms=latency_ms,
            fee_rate=fee_rate,
            strategies=strategies,
            settings=settings,
        )
    if as_json:
        print_json(result)
    else:
        _summarise(result)
    for warning in result.warnings():
        typer.echo(plain(warning), err=as_json)
    if report:
        from polybus.backtest.report import render  # matplotlib takes half a second to import

        try:
            report.write_text(render(result, bot.name), encoding="utf-8")
        except OSError as error:
            raise CommandError(f"cannot write the report: {error}") from None


def parse_params(params: list[str] | None) -> dict[str, str]:
    if wrong := [each for each in params or () if "=" not in each]:
        raise CommandError(f"--param takes NAME=VALUE, not {wrong[0]!a}")
    pairs = (each.partition("=") for each in params or ())
    return {name.strip().replace("-", "_"): value.strip() for name, _, value in pairs}


def _summarise(result: BacktestResult) -> None:
    typer.echo(f"From {format_time(result.from_us)} to {format_time(result.to_us)}")
    Console().print(
        table(["Backtest", ">on paper"], [(name, plain(value)) for name, value in result.summary().items()])
    )
