"""Tables for people."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.table import Table
from rich.text import Text

from polybus.cli.terminal import plain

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
