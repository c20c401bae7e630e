"""A backtest's result as one HTML file, with no script and nothing to fetch. Floats here are only coordinates."""

from collections.abc import Iterable, Sequence
from decimal import Decimal
from html import escape
from itertools import groupby

from polybus.backtest.result import BacktestResult
from polybus.recording.format import format_time, to_datetime
from polybus.trading.core.engine import DAY_US
from polybus.wire.accounts import Fill

WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 900, 220, 64, 30, 12, 24
MAX_MARKETS = 24
MAX_FILLS = 2000
"""In one chart."""

Point = tuple[int, Decimal]

_STYLE = """
:root { color-scheme: light dark; --line: #2f6fde; --buy: #12915a; --sell: #d9480f }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 940px; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.4rem; margin: 0 } h2 { font-size: 1rem; margin: 1.6rem 0 .2rem; overflow-wrap: anywhere }
dl { display: grid; grid-template-columns: repeat(auto-fill, minmax(200px, 1fr)); gap: .7rem 1rem }
dt, p { opacity: .7 } dd { margin: 0; font-weight: 600 }
svg { width: 100% } text { font-size: 12px; fill: currentColor; opacity: .7 }
line { stroke: currentColor; opacity: .12 } polyline { fill: none; stroke: var(--line); stroke-width: 1.5 }
.buy { fill: var(--buy) } .sell { fill: var(--sell) }
"""


class Chart:
    def __init__(self, points: Sequence[Point]) -> None:
        """The axes are made to hold these."""
        times, values = zip(*points, strict=True)
        self._from_us, self._span_us = min(times), max(max(times) - min(times), 1)
        self._low, self._span = float(min(values)), float(max(values) - min(values)) or 1.0
        self._parts: list[str] = []
        for share in (0, 0.25, 0.5, 0.75, 1):
            at_us = self._from_us + round(share * self._span_us)
            x, y = self._place((at_us, self._low + share * self._span))
            time = to_datetime(at_us).strftime("%H:%M:%S" if self._span_us < DAY_US else "%m-%d %Hh")
            self._parts += [
                f'<line x1="{LEFT}" x2="{WIDTH - RIGHT}" y1="{y}" y2="{y}"/>',
                f'<text x="{LEFT - 8}" y="{y + 4:.1f}" text-anchor="end">{self._low + share * self._span:,.2f}</text>',
                f'<text x="{x}" y="{HEIGHT - 4}" text-anchor="middle">{time}</text>',
            ]

    def line(self, points: Iterable[Point]) -> None:
        self._parts.append(f'<polyline points="{" ".join("{},{}".format(*self._place(each)) for each in points)}"/>')

    def triangle(self, point: Point, *, up: bool, title: str) -> None:
        (x, y), shape = self._place(point), "l-4 8h8z" if up else "l-4-8h8z"
        self._parts.append(
            f'<path class="{"buy" if up else "sell"}" d="M{x} {y}{shape}"><title>{escape(title)}</title></path>'
        )

    def html(self, title: str) -> str:
        opening = f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{escape(title)}">'
        return f"<h2>{escape(title)}</h2>{opening}{''.join(self._parts)}</svg>"

    def _place(self, point: tuple[int, Decimal | float]) -> tuple[float, float]:
        x = LEFT + (WIDTH - LEFT - RIGHT) * (point[0] - self._from_us) / self._span_us
        y = HEIGHT - BOTTOM - (HEIGHT - TOP - BOTTOM) * (float(point[1]) - self._low) / self._span
        return round(x, 1), round(y, 1)


def render(result: BacktestResult, name: str) -> str:
    params = ", ".join(f"{key}={value}" for key, value in result.params.items())
    about = f"{format_time(result.from_us)} to {format_time(result.to_us)}, on paper. Times are UTC. {params}"
    figures = (f"<div><dt>{escape(key)}</dt><dd>{escape(value)}</dd></div>" for key, value in result.summary().items())
    parts = [f"<h1>Backtest of {escape(name)}</h1><p>{escape(about)}</p><dl>{''.join(figures)}</dl>"]
    for title, field in ("Profit, $", "profit"), ("Inventory: shares of first outcomes, less second", "inventory"):
        points = [(sample.at_us, getattr(sample, field)) for sample in result.samples]
        chart = Chart([*points, (result.from_us, Decimal(0))])
        chart.line(points)
        parts.append(chart.html(title))
    by_market: dict[str, list[Fill]] = {}
    for fill in result.fills:
        by_market.setdefault(fill.slug, []).append(fill)
    busiest = sorted(by_market, key=lambda slug: -len(by_market[slug]))[:MAX_MARKETS]
    if by_market:
        shown = f" Of {len(by_market)} markets, these had the most fills." * (len(by_market) > MAX_MARKETS)
        parts.append(f"<p>▲ bought the first outcome or sold the second; ▼ did the opposite.{shown}</p>")
    parts += [_fills_on_price(result, slug, fills) for slug, fills in by_market.items() if slug in busiest]
    head = '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    head += f"<title>{escape(name)}</title><style>{_STYLE}</style>"
    return f'<!doctype html><html lang="en">{head}{"".join(parts)}</html>\n'


def _fills_on_price(result: BacktestResult, slug: str, fills: list[Fill]) -> str:
    first, drawn = result.first_outcomes[slug], fills[:: -(-len(fills) // MAX_FILLS)]
    marks = [(fill.at_us, fill.price if fill.outcome == first else 1 - fill.price) for fill in drawn]
    runs = groupby(result.samples, key=lambda sample: slug in sample.prices)
    lines = [[(sample.at_us, sample.prices[slug]) for sample in run] for has_price, run in runs if has_price]
    chart = Chart([*marks, *(point for line in lines for point in line)])
    for line in lines:
        chart.line(line)
    for fill, point in zip(drawn, marks, strict=True):
        title = f"{format_time(fill.at_us)} {fill.side} {fill.size} {fill.outcome} at {fill.price}"
        chart.triangle(point, up=(fill.side == "BUY") == (fill.outcome == first), title=title)
    return chart.html(f"{slug}: the price of {first}, and {len(drawn)} of {len(fills)} fills")
