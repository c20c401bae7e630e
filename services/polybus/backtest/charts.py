"""The charts of a backtest's report, as SVG. Floats here are only coordinates, and no outside text is drawn."""

import io
import math
from collections.abc import Mapping, Sequence
from decimal import Decimal

import matplotlib
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter, date2num
from matplotlib.figure import Figure

from polybus.recording.format import to_datetime

Point = tuple[int, Decimal | None]
"""A time and a value. None leaves a hole in a line."""

LINE, GAIN, LOSS, INK = "#2f6fde", "#12915a", "#d9480f", "#7b818a"
INCHES = (4.6, 2.5)
"""So narrow that the text is readable at a phone's width."""
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "polybus",  # the same report has the same bytes
    "font.size": 10,
    "axes.edgecolor": INK,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": INK,
    "grid.alpha": 0.2,
    "text.color": INK,
    "xtick.color": INK,
    "ytick.color": INK,
}
styled = matplotlib.rc_context(_STYLE)  # type: ignore[arg-type]


@styled
def over_time(points: Sequence[Point], colour: str = LINE) -> str:
    """A line that is filled to zero."""
    figure, axes = _time_axes()
    times, values = _coordinates(points)
    axes.plot(times, values, color=colour, linewidth=1.3)
    axes.fill_between(times, values, color=colour, alpha=0.12, linewidth=0)
    axes.axhline(0, color=INK, linewidth=0.9)
    return _svg(figure)


@styled
def fills_on_price(prices: Sequence[Point], purchases: Sequence[Point], sales: Sequence[Point]) -> str:
    figure, axes = _time_axes()
    axes.plot(*_coordinates(prices), color=LINE, linewidth=1.1)
    for name, points, marker, colour in (("buy", purchases, "^", GAIN), ("sell", sales, "v", LOSS)):
        axes.plot(*_coordinates(points), marker, color=colour, markersize=5, markeredgewidth=0, gid=name)
    return _svg(figure)


@styled
def bars(amounts: Mapping[str, Decimal]) -> str:
    figure = Figure(INCHES, layout="constrained")
    axes, values = figure.subplots(), [float(amount) for amount in amounts.values()]
    drawn = axes.barh(list(amounts), values, color=[GAIN if value >= 0 else LOSS for value in values], height=0.6)
    axes.bar_label(drawn, [f"{amount:,.2f}" for amount in amounts.values()], padding=3)
    axes.axvline(0, color=INK, linewidth=0.9)
    axes.invert_yaxis()
    axes.use_sticky_edges = False
    axes.margins(x=0.3)
    axes.locator_params(axis="x", nbins=5)
    axes.grid(axis="y", visible=False)
    return _svg(figure)


def _time_axes() -> tuple[Figure, Axes]:
    figure = Figure(INCHES, layout="constrained")
    axes, locator = figure.subplots(), AutoDateLocator(minticks=3, maxticks=6)  # type: ignore[no-untyped-call]
    axes.xaxis.set_major_locator(locator)
    axes.xaxis.set_major_formatter(ConciseDateFormatter(locator))  # type: ignore[no-untyped-call]
    axes.locator_params(axis="y", nbins=5, steps=[1, 2, 5, 10])
    return figure, axes


def _coordinates(points: Sequence[Point]) -> tuple[list[float], list[float]]:
    times = date2num([to_datetime(at_us) for at_us, _ in points])  # type: ignore[no-untyped-call]
    return list(times), [math.nan if value is None else float(value) for _, value in points]


def _svg(figure: Figure) -> str:
    text = io.StringIO()
    figure.savefig(text, format="svg", transparent=True, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return text.getvalue()[text.getvalue().index("<svg") :]
