"""`polybus sweep`."""

import sys
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from polybus.backtest import SweepRun, sweep
from polybus.backtest.sweeps import RunFigures
from polybus.cli.bots import BotFile, FeeRate, Latency, Params, errors_of, parse_params
from polybus.cli.connection import load_running
from polybus.cli.recordings import End, Only, Paths, SkipDamaged, Start, reading
from polybus.cli.tables import table
from polybus.cli.terminal import AsJson, CommandError, ConfigFile, plain, print_json
from polybus.recording.csv_sink import CsvSink
from polybus.recording.tables import Cells, Columns, columns

Grid = Annotated[
    list[str],
    typer.Option(metavar="NAME=A,B,C", help="Values to try, of a parameter of the bot or of latency_ms. Repeatable."),
]
TestFrom = Annotated[
    str | None, typer.Option(metavar="TIME", help="Rank on the time before this, and show each result after it too.")
]


def run_sweep(
    bot: BotFile,
    grid: Grid,
    paths: Paths = None,
    params: Params = None,
    test_from: TestFrom = None,
    start: Start = None,
    end: End = None,
    only: Only = None,
    latency_ms: Latency = None,
    fee_rate: FeeRate = None,
    jobs: Annotated[int | None, typer.Option(min=1, help="Runs at once. Default: one for each core.")] = None,
    csv: Annotated[Path | None, typer.Option(metavar="FILE.csv", help="Also write the table to this file.")] = None,
    skip_damaged: SkipDamaged = False,
    as_json: AsJson = False,
    config: ConfigFile = None,
) -> None:
    if csv and (csv.is_dir() or not csv.parent.is_dir()):
        raise CommandError(f"--csv must name a file in a directory that exists, not {csv}")
    settings, console = load_running(config).settings, Console(stderr=True)
    parts = TextColumn("Sweeping"), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    # It has no thread, since the runs are forked.
    bar = Progress(*parts, console=console, auto_refresh=False, transient=True, disable=not console.is_terminal)
    with reading(settings, paths, None, skip_damaged) as recording, errors_of(bot), bar:
        task = bar.add_task("")
        runs = sweep(
            bot,
            recording,
            grid=_parse_grid(grid),
            test_from=test_from,
            jobs=jobs,
            on_progress=lambda done, total: bar.update(task, completed=done, total=total, refresh=True),
            params=parse_params(params),
            start=start,
            end=end,
            only=only or (),
            latency_ms=latency_ms,
            fee_rate=fee_rate,
            settings=settings,
        )
    if as_json:
        print_json(runs)
    else:
        _print_table(runs)
    if any(run.result.simulated for run in runs):
        print("The data is SIMULATED, so this says nothing of profit on the venue.", file=sys.stderr)
    if csv:
        _write_csv(runs, csv)
    if all(run.result.error for run in runs):
        raise CommandError("every run has failed")


def _parse_grid(options: list[str]) -> dict[str, list[str]]:
    if wrong := [each for each in options if "=" not in each]:
        raise CommandError(f"--grid takes NAME=A,B,C, not {wrong[0]!a}")
    if len(listed := parse_params(options)) < len(options):
        raise CommandError("each --grid needs a name of its own: give all of a name's values in one")
    return {name: list(dict.fromkeys(filter(None, map(str.strip, text.split(","))))) for name, text in listed.items()}


def _remark(run: SweepRun) -> str:
    in_test = f"in the test, {run.test.remark}" if run.test and run.test.remark else ""
    return "; ".join(filter(None, (run.result.remark, in_test)))


def _print_table(runs: list[SweepRun]) -> None:
    def figures(run: RunFigures) -> list[str]:
        return ["", "", ""] if run.error else [f"{run.profit:,.2f}", f"{run.max_drawdown:,.2f}", f"{run.fills:,}"]

    headings = [">rank", *(f">{plain(name)}" for name in runs[0].params), ">profit", ">drawdown", ">fills"]
    headings += [">test profit", ">test fills"] if runs[0].test else []
    remarks = {remark: number for number, remark in enumerate(dict.fromkeys(filter(None, map(_remark, runs))), 1)}
    rows = []
    for run in runs:
        profit_and_fills = figures(run.test)[::2] if run.test else []
        mark = f"({remarks[remark]})" if (remark := _remark(run)) else ""
        rows.append([str(run.rank or "-"), *run.params.values(), *figures(run.result), *profit_and_fills, mark])
    Console().print(table([*headings, "note"], rows))
    for remark, number in remarks.items():
        typer.echo(plain(f"({number}) {remark}"))


def _write_csv(runs: list[SweepRun], path: Path) -> None:
    def figures(run: RunFigures) -> Cells:
        amounts = run.profit, run.max_drawdown, run.volume
        return [*(None if amount is None else f"{amount:f}" for amount in amounts), run.fills]

    def figure_columns(prefix: str) -> Columns:
        amounts = columns("decimal", f"{prefix}profit {prefix}max_drawdown {prefix}volume")
        return amounts | columns("integer", f"{prefix}fills")

    wanted = columns("integer", "rank") | columns("text", " ".join(f"param_{name}" for name in runs[0].params))
    wanted |= figure_columns("") | (figure_columns("test_") if runs[0].test else {}) | columns("text", "remark")
    try:
        with path.open("w", encoding="utf-8", newline="") as file:
            sink = CsvSink(file, wanted)
            for run in runs:
                in_test = figures(run.test) if run.test else []
                sink.write([run.rank, *run.params.values(), *figures(run.result), *in_test, _remark(run)])
    except OSError as error:
        raise CommandError(f"cannot write {plain(path)}: {error.strerror}") from None
