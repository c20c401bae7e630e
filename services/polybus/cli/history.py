"""`polybus fills`."""

import asyncio
import io
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from pathlib import Path
from typing import Annotated, TextIO

import typer
from redis import RedisError

from polybus.cli.connection import load_running, open_client
from polybus.cli.stored import names_redis, open_store, saved_by_up
from polybus.cli.tables import long_table
from polybus.cli.terminal import CommandError, ConfigFile, plain, print_json
from polybus.client import Client, Unavailable
from polybus.history.columns import COLUMNS, page_cells, row_cells
from polybus.history.reading import all_pages, find_file, is_of_demo, make_request, read_file
from polybus.history.store import FILE_NAME, History, HistoryError
from polybus.recording.csv_sink import CsvSink
from polybus.recording.format import format_time
from polybus.runtime.config.running import running_data_dir
from polybus.wire.errors import NOT_READY, RequestError
from polybus.wire.history import GET_HISTORY, HistoryPage, HistoryRequest, Row, Table

Pages = Iterator[list[Row]]

FIRST_PAGE_SECS = 1.5
"""Later pages get the client's usual time, which outlasts a failover."""
SHOWN: dict[Table, str] = {
    "fills": "account mode slug outcome side >size >price >notional >fee liquidity status",
    "payouts": "account mode slug winner >size >cost >payout correction",
    "conversions": "account mode kind slug >size >cash >cost state reason outside",
    "orders": "account client_id slug outcome side >size >price >filled state reason",
    "adjustments": "account mode kind >cash slug outcome >size >cost",
}
"""The columns of the table for people, after the time."""
_TIME = "a date such as 2026-07-04, which means 00:00 UTC, or a time such as 2026-07-04T21:30:00Z"


def fills(
    file: Annotated[
        Path | None, typer.Argument(metavar="[FILE]", help="With --csv: write this file, not the standard output.")
    ] = None,
    account: Annotated[str | None, typer.Option(metavar="NAME", help="Only this account's.")] = None,
    start: Annotated[str | None, typer.Option("--from", metavar="TIME", help=f"Begin here: {_TIME}.")] = None,
    end: Annotated[str | None, typer.Option("--to", metavar="TIME", help="Stop before this time.")] = None,
    payouts: Annotated[bool, typer.Option("--payouts", help="List payouts instead.")] = False,
    conversions: Annotated[
        bool, typer.Option("--conversions", help="List merges, splits and redemptions instead.")
    ] = False,
    orders: Annotated[bool, typer.Option("--orders", help="List how live orders ended instead.")] = False,
    adjustments: Annotated[
        bool, typer.Option("--adjustments", help="List other changes of cash or shares instead.")
    ] = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Write CSV, with the venue's ids.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, one row a line.")] = False,
    config: ConfigFile = None,
) -> None:
    table = _choose_table(
        {"payouts": payouts, "conversions": conversions, "orders": orders, "adjustments": adjustments}
    )
    if as_csv and as_json:
        raise CommandError("give only one of --csv and --json")
    if file is not None and not as_csv:
        raise CommandError(f"{plain(file)}: a file needs --csv, and an account needs --account")
    try:
        with _open_pages(config, make_request(table, account, start, end)) as pages:
            if as_csv:
                _write_csv(table, pages, None if file == Path("-") else file)
            elif as_json:
                for row in chain.from_iterable(pages):
                    print_json(row)
            else:
                _print_table(table, pages)
    except HistoryError as error:
        raise CommandError(plain(error)) from None


def _choose_table(flags: dict[Table, bool]) -> Table:
    chosen = [table for table, is_given in flags.items() if is_given]
    if len(chosen) > 1:
        raise CommandError("give only one of --payouts, --conversions, --orders and --adjustments")
    return chosen[0] if chosen else "fills"


@contextmanager
def _open_pages(config: Path | None, request: HistoryRequest) -> Iterator[Pages]:
    """From the trader, else from the file. The first page is read at once, so that a refusal precedes any output."""
    client = open_client(load_running(config).settings)
    with asyncio.Runner() as runner, ExitStack() as cleanup:
        try:
            runner.run(client.__aenter__())
            cleanup.callback(lambda: runner.run(client.close()))
            first = runner.run(client.request(GET_HISTORY, request, HistoryPage, timeout=FIRST_PAGE_SECS))
        except PermissionError as error:
            raise CommandError(str(error)) from None
        except (Unavailable, RequestError) as error:
            if isinstance(error, RequestError) and error.code != NOT_READY:
                raise
            cleanup.close()
            pages = _pages_without_trader(config, request, why=str(error))
        else:
            pages = all_pages(first, request, lambda later: runner.run(_ask_for_later_page(client, later)))
        yield chain([next(pages)], pages)


async def _ask_for_later_page(client: Client, request: HistoryRequest) -> HistoryPage:
    try:
        return await client.request(GET_HISTORY, request, HistoryPage)
    except (Unavailable, RequestError, PermissionError) as error:
        raise CommandError(f"the trader stopped answering before the last row ({error}). Try again.") from None


def _pages_without_trader(config: Path | None, request: HistoryRequest, why: str) -> Pages:
    """All that can be read while no trader answers."""
    try:
        path = find_file(running_data_dir(config))
    except HistoryError as error:
        raise HistoryError(f"no trader answered ({why}), and {error}") from None
    what = "the demo's history, of SIMULATED data," if is_of_demo(path) else "the history"
    typer.echo(plain(f"No trader answered ({why}), so this is {what} in {path}."), err=True)
    _complete_file(path, config)
    return read_file(path, request)


def _complete_file(path: Path, config: Path | None) -> None:
    """Write the rows that a trader left in Redis when it was killed, as its successor would."""
    loaded = load_running(config)
    saved = saved_by_up(loaded)
    if not (saved or names_redis(loaded)):
        return

    if names_redis(loaded) and path.parent.resolve() != running_data_dir(config).resolve():
        return  # the demo's file, beside settings that name another cluster

    async def unarchived() -> list[Row]:
        async with open_store(loaded.settings, saved) as store:
            ledgers = (await store.load()).ledgers
        return [row for ledger in ledgers.of.values() for row in ledger.state.unarchived]

    try:
        History(path).write(asyncio.run(unarchived()))
    except (RedisError, OSError, HistoryError) as error:
        typer.echo(plain(f"The last moments before a trader was killed may be missing: {error}"), err=True)


def _print_table(table: Table, pages: Pages) -> None:
    headings = SHOWN[table].split()
    names = [heading.removeprefix(">") for heading in headings]
    batches = ([[format_time(row.at_us), *row_cells(row, names)] for row in rows] for rows in pages)
    is_empty = True
    for text in long_table(["time", *headings], batches):
        print(text, flush=True)
        is_empty = False
    if is_empty:
        print(f"No {table}.")


def _write_csv(table: Table, pages: Pages, path: Path | None) -> None:
    output = _utf8_stdout() if path is None else _whole_file(path)
    try:
        with output as file:
            sink = CsvSink(file, COLUMNS[table])
            for rows in pages:
                sink.write(page_cells(table, rows))
            file.flush()
    except BrokenPipeError:
        raise  # as after `| head`; Typer ends quietly
    except OSError as error:
        raise CommandError(f"cannot write {plain(path or 'the CSV')}: {error.strerror or error}") from None
    if path is not None:
        typer.echo(f"Wrote {sink.rows:,} rows to {plain(path)}.", err=True)


@contextmanager
def _utf8_stdout() -> Iterator[TextIO]:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    yield sys.stdout


@contextmanager
def _whole_file(path: Path) -> Iterator[TextIO]:
    """The file gets its name only once it is complete, so that nobody takes a part of the rows for all of them."""
    if path.exists() and not path.is_file():  # a pipe or a device must not be replaced
        with path.open("w", encoding="utf-8", newline="") as file:
            yield file
        return
    target = Path(os.path.realpath(path))
    if target.name.startswith(FILE_NAME):
        raise CommandError(f"{plain(path)} is named like the history itself: choose another name for the CSV")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that no partial file stays
    draft = target.with_name(f".{target.name}.partial")
    try:
        with draft.open("w", encoding="utf-8", newline="") as file:
            yield file
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
