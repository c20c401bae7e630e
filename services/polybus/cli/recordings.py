"""`polybus replay` and `polybus export`."""

import asyncio
import logging
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Literal

import typer
import uvloop
from rich.console import Console
from rich.live import Live
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from polybus.cli.connection import load_running
from polybus.cli.terminal import AsJson, CommandError, ConfigFile, plain, print_json
from polybus.recording import Recording, RecordingError
from polybus.recording.export import export as write_tables
from polybus.recording.format import SUFFIX, format_time
from polybus.recording.tables import GRIDS, TABLES, Grid
from polybus.replay.player import Player, ReplayError, ReplayPace
from polybus.runtime.config import Settings
from polybus.runtime.config.running import DEMO_FOLDER
from polybus.runtime.service.cgroup import usable_cores
from polybus.wire.orders import LedgerRequest
from polybus.wire.replay import SOURCE

_TIME = "2026-07-04T21:30:00Z, or an offset from the recording's start such as +90s"

Paths = Annotated[
    list[Path] | None,
    typer.Argument(metavar="[PATH]...", help="Files or directories. Default: recorder.directory, else the demo's."),
]
Start = Annotated[str | None, typer.Option("--from", metavar="TIME", help=f"Begin here: {_TIME}.")]
End = Annotated[str | None, typer.Option("--to", metavar="TIME", help="Stop here.")]
Only = Annotated[
    list[str] | None, typer.Option("--only", metavar="NAME", help="A market's slug or id, or a group. Repeatable.")
]
SkipDamaged = Annotated[bool, typer.Option("--skip-damaged", help="Show a damaged file as a gap, and go on.")]


def replay(
    paths: Paths = None,
    speed: Annotated[
        str | None, typer.Option(metavar="N", help="Times real time, or max. Default: 1, or max with --lossless.")
    ] = None,
    start: Start = None,
    end: End = None,
    only: Only = None,
    lossless: Annotated[bool, typer.Option("--lossless", help="Go no faster than the consumers.")] = False,
    consumers: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Start when N are ready. Default: 0, or 1 with --lossless.")
    ] = None,
    skip_damaged: SkipDamaged = False,
    as_json: AsJson = False,
    config: ConfigFile = None,
) -> None:
    if lossless and consumers == 0:
        raise CommandError("--lossless needs at least one consumer")
    pacing = ReplayPace(_speed(speed or ("max" if lossless else "1")), lossless, consumers or int(lossless))
    settings = load_running(config).settings
    with reading(settings, paths, only, skip_damaged) as recording:
        cursor = recording.seek(start, end, only or (), SOURCE)
        began_us = cursor.playback.at_us
        player = Player(settings, recording, cursor, pacing)
        with progress(recording, lambda: _doing(player, format_time(cursor.playback.at_us))):
            _run(player)
    publisher, ended_us = player.publisher, cursor.playback.at_us
    span = f"{format_time(began_us)} to {format_time(ended_us)}"
    ledger = publisher.backtest.report(LedgerRequest(orders=0))
    if as_json:
        counts = {"messages": player.messages, "gaps": publisher.gaps}
        print_json({"from_us": began_us, "to_us": ended_us, **counts, "ledger": ledger})
        return
    print(f"Replayed {span}: {player.messages:,} messages, {publisher.gaps} gaps")
    orders = ", ".join(f"{count} {name}" for name, count in ledger.counts.items() if count) or "no orders"
    print(f"Paper trading: {orders}; realised ${ledger.realised}, worst case ${ledger.worst_case}")


def export(
    paths: Paths = None,
    out: Annotated[Path, typer.Option("--out", "-o", metavar="DIR", help="Where the tables go.")] = Path("export"),
    kind: Annotated[
        Literal["parquet", "csv"], typer.Option("--format", case_sensitive=False, help="parquet or csv.")
    ] = "parquet",
    tables: Annotated[
        list[str] | None,
        typer.Option(
            "--table", metavar="NAME", help=f"Repeatable. Default: {', '.join(TABLES)}. Also {' and '.join(GRIDS)}."
        ),
    ] = None,
    every: Annotated[str, typer.Option(metavar="STEP", help="Of candles and depth, such as 5s or 1m.")] = "1m",
    levels: Annotated[int, typer.Option(metavar="N", help="Of depth, on each side.")] = 5,
    start: Start = None,
    end: End = None,
    only: Only = None,
    force: Annotated[bool, typer.Option("--force", help="Overwrite tables that exist.")] = False,
    skip_damaged: SkipDamaged = False,
    as_json: AsJson = False,
    config: ConfigFile = None,
) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that no partial file stays
    with (
        reading(load_running(config).settings, paths, only, skip_damaged) as recording,
        progress(recording, lambda: "Exporting"),
    ):
        counts = write_tables(
            recording,
            out,
            kind,
            tables or TABLES,
            start=start,
            end=end,
            only=only or (),
            overwrite=force,
            grid=Grid(every, levels),
            cores=int(usable_cores()),
        )
    if as_json:
        print_json({path.stem: {"file": str(path), "rows": rows} for path, rows in counts.items()})
    else:
        print(*(f"{rows:>13,} rows  {plain(path)}" for path, rows in counts.items()), sep="\n")


def _speed(text: str) -> float | None:
    if text == "max":
        return None
    with suppress(ValueError):
        if 0 < (speed := float(text.removesuffix("x"))) < float("inf"):
            return speed
    raise CommandError(f"--speed must be a number above 0, or max, not {text!a}")


def _default_directory(settings: Settings, warn: Callable[[str], None]) -> Path:
    """Simulated data never stands in for real data that exists."""
    real, demo = settings.recorder.directory, settings.data_dir / DEMO_FOLDER / "recordings"
    if real.absolute() == demo.absolute() or not any(demo.glob(f"*{SUFFIX}")):
        return real
    if any(real.glob(f"*{SUFFIX}")):
        warn(f"reading {real}; to read the demo's recordings, name {demo}")
        return real
    warn(f"{real} has no recordings, so these are the demo's, of SIMULATED data, from {demo}")
    return demo


@contextmanager
def reading(
    settings: Settings, paths: list[Path] | None, only: list[str] | None, skip_damaged: bool
) -> Iterator[Recording]:
    def warn(text: str) -> None:
        print(f"polybus: {plain(text)}", file=sys.stderr)

    try:
        recording = Recording(*(paths or [_default_directory(settings, warn)]), skip_damaged=skip_damaged, warn=warn)
        recording.require(only or ())
        yield recording
    except RecordingError as error:
        raise CommandError(plain(error)) from None


@contextmanager
def progress(recording: Recording, doing: Callable[[], str]) -> Iterator[None]:
    """A bar on a terminal, and nothing elsewhere."""
    console = Console(stderr=True)
    bar = Progress(TextColumn("{task.description}"), BarColumn(), TaskProgressColumn(), TimeRemainingColumn())
    task = bar.add_task("", total=1)

    def draw() -> Progress:
        bar.update(task, description=doing(), completed=recording.progress())
        return bar

    if not console.is_terminal:
        yield
        return
    with Live(get_renderable=draw, console=console, transient=True, redirect_stdout=False):
        yield


def _doing(player: Player, time: str) -> str:
    return f"{time}, waiting for {player.waiting} consumer(s)" if player.waiting else time


def _run(player: Player) -> None:
    async def main() -> None:
        task = asyncio.create_task(player.run())
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        await task

    logging.getLogger("polybus.runtime.bus").setLevel(logging.CRITICAL)  # the player reports a lost connection itself
    try:
        uvloop.run(main())
    except ReplayError as error:
        raise CommandError(str(error)) from None
    except asyncio.CancelledError:
        raise CommandError("the replay was interrupted") from None
