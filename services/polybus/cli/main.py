"""The list of commands. Only the module of the one that runs is imported, so that each starts quickly."""

import io
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Annotated, Any, NoReturn

import typer
from typer.core import TyperGroup

from polybus.cli.terminal import CommandError, ConfigFile, plain

COMMANDS = {
    "up": ("up.run:up", "Run the whole cluster, with its own NATS and Redis unless their URLs are set."),
    "status": ("cluster:status", "Show health, coverage, members, shards and legs. Exits with 1 while offline."),
    "recycle": ("cluster:recycle", "Replace a shard's sockets. Each new one works before the old one is closed."),
    "markets": ("markets:markets", "Search the catalogue. With words or a filter, say why each is subscribed or not."),
    "follow": ("markets:follow", "Keep markets, events or series subscribed, whatever the filters and the load."),
    "unfollow": ("markets:unfollow", "End a follow. The market stays if it ranks high enough, or has other followers."),
    "watch": ("watch:watch", "Show a live ladder and trades. The market is followed for as long as this runs."),
    "doctor": ("checks.doctor:doctor", "Check the configuration, NATS, Redis, the venue and the clock, with remedies."),
    "smoke": ("checks.smoke:smoke", "Check the messages, errors, latency and verification of a running cluster."),
    "config": ("settings:config", "Print the effective settings, and where each came from. Secrets are hidden."),
    "apply": ("apply:apply", "Apply changed limits, budgets and bots to the running cluster, without a restart."),
    "halt": ("halt:halt", "Cancel every open order, and refuse new ones until `resume`, across restarts too."),
    "resume": ("halt:resume", "Undo `halt`, and say what still refuses orders. A trader must be running."),
    "ledger": ("ledger:ledger", "Show orders, positions, and profit and loss."),
    "fills": ("history:fills", "List every fill or payout, or write them as CSV. The trader need not be running."),
    "wallet": ("wallet:wallet", "Show the live wallet: its cash, unknown orders, and what is ready to redeem."),
    "settle": ("wallet:settle", "End a live order whose fate is unknown, once you have looked at the venue."),
    "reconcile": (
        "wallet:reconcile",
        "Show where the ledger and the live wallet differ, and accept the wallet's figures.",
    ),
    "redeem": ("wallet:redeem", "Redeem the live accounts' winnings now, without waiting for more."),
    "delete-account": ("ledger:delete_account", "Remove a paper account, with its cash and positions."),
    "bots": ("bot_control:bots", "Show the configured bots or the log of one, or stop, start or restart one."),
    "notify": ("notify:notify", "Send a trial message to each of `notify.urls`, or run the notify service."),
    "run": ("bots:run", "Run a bot against the cluster. It trades on paper unless its account is set to be live."),
    "backtest": ("bots:run_backtest", "Run a bot on recordings, with latency, queue position and fees."),
    "sweep": ("sweep:run_sweep", "Backtest every combination of some parameters, on all cores, and rank them."),
    "import": ("importing:run_import", "Turn captures and archives of the venue's feed into a checked recording."),
    "replay": ("recordings:replay", "Publish a recording on the feed's subjects, with strategies and paper trading."),
    "export": ("recordings:export", "Write a recording as Parquet or CSV tables, with exact decimals."),
}
"""Each one's function, as `module:name` in this package, and its help."""
PANELS = {
    "halt": "Trading",
    "ledger": "Trading",
    "wallet": "Trading",
    "history": "Trading",
    "bots": "Bots",
    "bot_control": "Bots",
    "sweep": "Bots",
    "importing": "Recordings",
    "notify": "Bots",
    "recordings": "Recordings",
}
SERVICES = {
    "discovery": "Keep the catalogue of markets.",
    "governor": "Decide what is subscribed, and on which shard.",
    "ingestor": "Hold the sockets and merge their copies.",
    "worker": "Keep, verify and publish books.",
    "prices": "Publish the prices that up-or-down markets resolve by.",
    "trader": "Check risk, and trade on paper or live.",
    "recorder": "Write the feed to disk.",
    "gateway": "Serve the web page and the HTTP API.",
    "sim": "Serve a simulated venue.",
}


def load_command(name: str) -> Any:
    """The command with its options. `app` lists only a placeholder for it."""
    function, about = COMMANDS[name]
    single = typer.Typer(add_completion=False)
    single.command(name, help=about)(resolve_name(f"polybus.cli.{function}"))
    return typer.main.get_command(single)


class _LazyGroup(TyperGroup):
    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        name, command, rest = super().resolve_command(ctx, args)
        return name, load_command(name) if name in COMMANDS else command, rest


def run_service_command(name: str, config: Path | None) -> NoReturn:
    from polybus.runtime.config import load
    from polybus.runtime.service.runner import run_service

    read = partial(load, config)
    settings, body = read().settings, resolve_name(f"polybus.{name}.service:run")
    raise typer.Exit(run_service(name, settings, body, bus=name != "sim", read_configuration=read))


def _service_command(name: str) -> Callable[..., None]:
    def command(config: ConfigFile = None) -> None:
        run_service_command(name, config)

    return command


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        typer.echo(f"polybus {version('polybus')}")
        raise typer.Exit


app = typer.Typer(cls=_LazyGroup, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for _name, (_function, _about) in COMMANDS.items():
    app.command(_name, help=_about, rich_help_panel=PANELS.get(_function.partition(":")[0]))(lambda: None)
for _name, _about in SERVICES.items():
    app.command(_name, help=_about, rich_help_panel="Services")(_service_command(_name))


@app.callback()
def options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Verified Polymarket order books on NATS."""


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
