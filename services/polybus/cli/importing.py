"""`polybus import`."""

import logging
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn, TimeRemainingColumn

from polybus.cli.tables import console, table
from polybus.cli.terminal import AsJson, CommandError, ConfigFile, plain, print_json
from polybus.exchange.archive import ArchiveError
from polybus.importer.layouts import Keys
from polybus.importer.report import ImportReport
from polybus.importer.run import ImportOptions, import_files
from polybus.recording.format import format_time
from polybus.runtime.config import load_settings


def run_import(
    paths: Annotated[
        list[Path], typer.Argument(metavar="FILE...", help="Captures in gzip, zstd or plain text, or pmxt v2 Parquet.")
    ],
    out: Annotated[Path, typer.Option("--out", "-o", metavar="DIR", help="Where the recording goes.")],
    frame: Annotated[
        str | None, typer.Option("--frame", metavar="KEY", help="The field with the frame, in a layout of your own.")
    ] = None,
    time: Annotated[
        str | None, typer.Option("--time", metavar="KEY", help="The field with its time of receipt.")
    ] = None,
    only: Annotated[
        list[str] | None,
        typer.Option("--only", metavar="NAME", help="A market's id or slug, an event or a series. Repeatable."),
    ] = None,
    markets: Annotated[
        list[Path] | None,
        typer.Option("--markets", metavar="FILE", help="Saved Gamma rows, used before Gamma is asked. Repeatable."),
    ] = None,
    offline: Annotated[
        bool, typer.Option("--offline", help="Never ask Gamma. A market without a row has no name, fee or result.")
    ] = False,
    as_json: AsJson = False,
    config: ConfigFile = None,
) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # so that no partial file stays
        signal.signal(number, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # as it is under `nohup`
        signal.signal(signal.SIGHUP, signal.default_int_handler)
    logging.getLogger("polybus").setLevel(logging.ERROR)  # the report counts what the feed's code would warn of
    settings = load_settings(config)
    options = ImportOptions(Keys(frame, time), only or (), markets or (), offline)
    screen = Console(stderr=True)
    columns = TextColumn("{task.description}"), BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
    with Progress(*columns, console=screen, transient=True, disable=not screen.is_terminal) as bar:
        tasks: dict[str, TaskID] = {}

        def show(step: str, share: float) -> None:
            if step not in tasks:
                for task in bar.task_ids:
                    bar.update(task, completed=1)
                tasks[step] = bar.add_task(step, total=1)
            bar.update(tasks[step], completed=share)

        try:
            report = import_files(paths, out, settings, options, show)
        except ArchiveError as error:
            raise CommandError(plain(error)) from None
        except KeyboardInterrupt:
            raise CommandError("the import was interrupted, and has written nothing") from None
    for warning in report.warnings:
        print(f"polybus: {plain(warning)}", file=sys.stderr)
    if as_json:
        print_json(report)
    else:
        print(f"Imported {format_time(report.from_us)} to {format_time(report.to_us)} into {plain(out)}")
        console().print(table(["Quality", ">", ""], _rows(report)))


def _rows(report: ImportReport) -> list[tuple[str, str, str]]:
    unnamed = f"{report.without_record:,} without a record, so without a fee; " if report.without_record else ""
    return [
        ("markets", f"{report.markets:,}", f"{unnamed}{report.with_result:,} with a result"),
        ("frames read", f"{report.frames:,}", ""),
        ("book events", f"{report.book_events:,}", ""),
        ("trades", f"{report.trades:,}", ""),
        ("reference prices", f"{report.prices:,}", ""),
        ("time live", f"{int(10_000 * report.live_share) / 100:.2f}%", ""),
        ("gaps", f"{report.gaps.total():,}", ""),
        *(("", f"{count:,}", cause) for cause, count in report.gaps.most_common()),
        ("lines skipped", f"{sum(each.count for each in report.skipped.values()):,}", ""),
        *(("", f"{each.count:,}", f"{cause}, first at {each.first}") for cause, each in report.skipped.items()),
    ]
