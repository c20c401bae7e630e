"""A backtest's result as one HTML file, with no script and nothing to fetch."""

from collections.abc import Iterable, Sequence
from decimal import Decimal
from html import escape
from itertools import accumulate

from polybus.backtest import charts
from polybus.backtest.result import BacktestResult, MarketResult, short_name
from polybus.recording.format import format_time
from polybus.wire.accounts import Fill

MAX_CHARTS = 12
MAX_ROWS = 1000
MAX_FILLS = 500
"""In one chart."""

_STYLE = """
:root { color-scheme: light dark }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 1000px; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.4rem; margin: 0 } h2 { font-size: 1.15rem; margin: 2rem 0 .3rem } h3 { font-size: .95rem; margin: 0 }
h1, h3, p, dd { overflow-wrap: anywhere }
dl { display: grid; grid-template-columns: repeat(auto-fill, minmax(160px, 1fr)); gap: .7rem 1rem }
dt, .note { opacity: .7 } dd { margin: 0; font-weight: 600 }
.warning { border-left: 4px solid #d9480f; background: #d9480f1a; padding: .5rem .8rem; margin: .5rem 0 }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(100%, 400px), 1fr)); gap: 1.2rem 2rem }
figure { margin: 0 } svg { width: 100%; height: auto } svg text { font-family: inherit !important }
.scroll { overflow-x: auto } table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .25rem .6rem; border-bottom: 1px solid #8884; text-align: right; white-space: nowrap }
th:first-child, td:first-child { text-align: left; padding-left: 0; white-space: normal; min-width: 9rem }
td:first-child { overflow-wrap: anywhere }
"""


def render(result: BacktestResult, name: str) -> str:
    params = ", ".join(f"{key}={value}" for key, value in result.params.items())
    about = f"{format_time(result.from_us)} to {format_time(result.to_us)}, on paper. Times are UTC. {params}"
    figures = (f"<div><dt>{escape(key)}</dt><dd>{escape(value)}</dd></div>" for key, value in result.summary().items())
    parts = [
        f"<h1>Backtest of {escape(name)}</h1>{_note(about)}",
        *(f'<p class="warning">{escape(warning)}</p>' for warning in result.warnings()),
        f"<dl>{''.join(figures)}</dl>",
        _profit(result),
    ]
    if result.markets:
        parts += _markouts(result), _markets_table(result), _market_charts(result)
    head = '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    head += f"<title>{escape(name)}</title><style>{_STYLE}</style>"
    return f'<!doctype html><html lang="en">{head}{"".join(parts)}</html>\n'


def _profit(result: BacktestResult) -> str:
    samples, parts = result.samples, result.parts
    peaks = accumulate((max(sample.profit, Decimal(0)) for sample in samples), max)
    drawdown = [(sample.at_us, sample.profit - peak) for sample, peak in zip(samples, peaks, strict=True)]
    amounts = {
        "Spread earned": parts.spread,
        "Price moves": parts.price_moves,
        "Fees": parts.fees,
        "Settlement": parts.settlement,
        "Profit": result.profit,
    }
    figures = [
        _figure("Profit, $", charts.over_time([(sample.at_us, sample.profit) for sample in samples])),
        _figure("Where it came from, $", charts.bars(amounts)),
        _figure("Drawdown, $", charts.over_time(drawdown, charts.LOSS)),
        _figure(
            "Capital in positions and orders, $", charts.over_time([(each.at_us, each.capital) for each in samples])
        ),
    ]
    explanation = (
        "The spread is what the fills gained against the midpoint. Price moves are what the shares gained from then to"
        " the last live midpoint, and settlement what payouts brought beyond that. Besides the profit, rebates are"
        f" estimated at ${result.estimates.rebates:,.2f} and liquidity rewards at ${result.estimates.rewards:,.2f}."
    )
    return f'<h2>Profit</h2>{_note(explanation)}<div class="charts">{"".join(figures)}</div>'


def _markouts(result: BacktestResult) -> str:
    rows = [
        ("Maker" if each.maker else "Taker", f"{each.secs} s", f"{each.fills:,}", f"{100 * each.per_share:+.2f}")
        for each in result.markouts
    ]
    explanation = (
        "How the midpoint had moved after the fills, in cents a share. A negative move is against the bot: for a maker,"
        " it means that those who traded with it knew more."
    )
    return f"<h2>Markouts</h2>{_note(explanation)}{_table(['Fills as', 'After', 'Fills', 'Cents'], rows)}"


def _markets_table(result: BacktestResult) -> str:
    def row(market: MarketResult) -> list[str]:
        parts = market.parts
        amounts = parts.spread, parts.price_moves, parts.fees, parts.settlement, market.volume
        winner = market.winner or ("not settled" if market.is_open else "")
        return [
            short_name(market.slug),
            f"{market.profit:,.2f}",
            winner,
            *(f"{each:,.2f}" for each in amounts),
            f"{market.fills:,}",
        ]

    headings = ["Market", "Profit, $", "Winner", "Spread", "Price moves", "Fees", "Settlement", "Volume", "Fills"]
    shown, which = _best_and_worst(result.markets, MAX_ROWS)
    return f"<h2>By market</h2>{_note(which)}{_table(headings, map(row, shown))}"


def _market_charts(result: BacktestResult) -> str:
    shown, which = _best_and_worst([market for market in result.markets if market.fills], MAX_CHARTS)
    fills: dict[str, list[Fill]] = {market.market: [] for market in shown}
    for fill in result.fills:
        if fill.market in fills:
            fills[fill.market].append(fill)
    figures = "".join(_fills_on_price(result, market, fills[market.market]) for market in shown)
    legend = f"▲ bought the first outcome or sold the second; ▼ did the opposite. {which}"
    return f'<h2>Fills on the price</h2>{_note(legend)}<div class="charts">{figures}</div>'


def _best_and_worst(markets: list[MarketResult], most: int) -> tuple[list[MarketResult], str]:
    ranked = sorted(markets, key=lambda market: -market.profit)
    if len(ranked) <= most:
        return ranked, "The most profitable come first."
    half = most // 2
    return [*ranked[:half], *ranked[-half:]], f"Of {len(ranked):,} markets, these are the best {half} and the worst."


def _fills_on_price(result: BacktestResult, market: MarketResult, fills: list[Fill]) -> str:
    first, drawn = result.first_outcomes[market.slug], fills[:: len(fills) // MAX_FILLS + 1]
    marks: dict[bool, list[charts.Point]] = {True: [], False: []}
    for fill in drawn:
        price = fill.price if fill.outcome == first else 1 - fill.price
        marks[(fill.side == "BUY") == (fill.outcome == first)].append((fill.at_us, price))
    prices = [(sample.at_us, sample.prices.get(market.slug)) for sample in result.samples]
    title = (
        f"{short_name(market.slug)}: ${market.profit:,.2f}. "
        f"The price of {first}, and {len(drawn):,} of {len(fills):,} fills"
    )
    return _figure(title, charts.fills_on_price(prices, marks[True], marks[False]))


def _figure(title: str, svg: str) -> str:
    return f'<figure role="img" aria-label="{escape(title)}"><h3>{escape(title)}</h3>{svg}</figure>'


def _note(text: str) -> str:
    return f'<p class="note">{escape(text)}</p>'


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def cells(tag: str, texts: Sequence[str]) -> str:
        return f"<tr>{''.join(f'<{tag}>{escape(text)}</{tag}>' for text in texts)}</tr>"

    return (
        f'<div class="scroll"><table>{cells("th", headings)}{"".join(cells("td", row) for row in rows)}</table></div>'
    )
