"""Tables for people."""

import sys
from collections.abc import Iterable, Iterator, Sequence

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from polybus.cli.terminal import plain
from polybus.wire.health import DEGRADED, HEALTHY, LEVEL_NAMES, OFFLINE, TRUSTED, UNKNOWN, WORKING, Checks, Health

STATUS_STYLES = {"live": "green", "suspect": "bold yellow", "closed": "dim"}


def cell(value: object) -> Text:
    """Never read as markup. None is a dash."""
    return value if isinstance(value, Text) else Text("-" if value is None else plain(value))


def status_cell(status: str) -> Text:
    return Text(plain(status), STATUS_STYLES.get(status, "bold red"))


def table(columns: Sequence[str], rows: Iterable[Sequence[object]], title: str | None = None) -> Table:
    """A column whose name begins with `>` is aligned to the right."""
    made = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, title_justify="left")
    made.title = None if title is None else Text(plain(title), "bold")
    for name in columns:
        made.add_column(cell(name.removeprefix(">")), justify="right" if name[:1] == ">" else "left", overflow="fold")
    for row in rows:
        made.add_row(*map(cell, row))
    return made


def long_table(columns: Sequence[str], batches: Iterable[Sequence[Sequence[object]]]) -> Iterator[str]:
    """The text of a `table` that is too long to hold or for Rich to lay out, a batch of rows at a time.

    The header is repeated whenever a batch makes a column wider.
    """
    header = [name.removeprefix(">") for name in columns]
    to_right = [name.startswith(">") for name in columns]
    widths = [0] * len(columns)
    for batch in filter(None, batches):
        rows = [["-" if value is None else plain(value) for value in row] for row in batch]
        needed = [max(map(_width, column)) for column in zip(header, *rows, strict=True)]
        if any(need > width for need, width in zip(needed, widths, strict=True)):
            widths = list(map(max, needed, widths))
            rows.insert(0, header)
        yield "\n".join("  ".join(map(_pad, row, widths, to_right)).rstrip() for row in rows)


def _width(text: str) -> int:
    return len(text) if text.isascii() else cell_len(text)


def _pad(text: str, width: int, to_right: bool) -> str:
    padding = " " * (width - _width(text))
    return padding + text if to_right else text + padding


def level_cell(level: tuple[object, object] | None) -> str | None:
    return f"{level[0]} x {level[1]}" if level else None


def source_label(source: str) -> str | None:
    """A warning for data that is not the venue's present state."""
    return {"venue": None, "sim": "SIMULATED data"}.get(source, f"{source.upper()} data")


def checks_in_force(checks: Checks) -> str:
    if checks.sequence == checks.audit == UNKNOWN:
        return "checks in force: unknown"
    optional = {"sequence numbers": (checks.sequence, TRUSTED), "REST audit": (checks.audit, WORKING)}
    on = [name for name, (state, wanted) in optional.items() if state == wanted]
    off = [f"; {name}: {state.replace('_', ' ')}" for name, (state, wanted) in optional.items() if state != wanted]
    return plain(f"checks in force: {', '.join([*on, 'best prices', 'later books'])}{''.join(off)}")


def check_counts(checks: Checks) -> str:
    audits = ", ".join(f"{count} {result.replace('_', ' ')}" for result, count in checks.audits.items() if count)
    return plain(
        f"sequence holes: {checks.holes}, repaired by the twin socket: {checks.twin_repairs};"
        f" books found wrong: {sum(checks.mismatches.values())}; audits: {audits or 'none yet'}"
    )


def health_line(health: Health) -> Text:
    name = LEVEL_NAMES[health.level] if 0 <= health.level < len(LEVEL_NAMES) else f"level {health.level}"
    style = {HEALTHY: "bold green", DEGRADED: "bold yellow"}.get(health.level, "bold red")
    if health.level == OFFLINE and health.coverage.live:  # the level and the count come from different reports
        return Text(name, style)
    return Text.assemble((name, style), f": {health.coverage.live} of {health.coverage.subscribed} markets live")


def console() -> Console:
    """In a pipe there is no width to keep to, and a folded id could not be copied."""
    return Console(width=None if sys.stdout.isatty() else 240)
