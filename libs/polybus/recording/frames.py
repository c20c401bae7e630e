"""A recording's tables as Polars data frames, and the two that lie on a grid of time: candles and depth."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from heapq import nlargest, nsmallest
from itertools import zip_longest

from polybus.book import Book, BookState
from polybus.recording.arrow import TableBuilder
from polybus.recording.format import RecordingError
from polybus.recording.playback import Gap, Message
from polybus.recording.tables import BATCH_ROWS, GRIDS, QUOTE, TABLES, Cell, Cells, Grid, Tabulator, columns
from polybus.wire.books import LIVE, Snapshot, Status, Update

try:
    import polars as pl
except ImportError:
    raise RecordingError("data frames, candles and depth need Polars: install polybus[research]") from None

MAX_GRID_ROWS = 100_000_000

Messages = Iterable[tuple[int, Message]]
Span = tuple[int, int]

_SAMPLES = columns("integer", "at_us") | columns("text", "market token") | columns("integer", "level") | QUOTE
_NO_LEVEL = None, None


def load(messages: Messages, table: str, grid: Grid) -> pl.DataFrame:
    builder = FrameBuilder([table], grid)
    for name, cells in Tabulator(builder.needs).batches(builder.watch(messages)):
        builder.add(name, cells)
    return builder.build(table)


class LiveTimes:
    """When each market was live and nothing of it was missed. A gap can take back time that had counted as live."""

    def __init__(self) -> None:
        self.since: dict[str, int] = {}
        """Of the markets that are live now."""
        self._spans: dict[str, list[Span]] = defaultdict(list)
        self._gaps: dict[str, list[Span]] = defaultdict(list)

    def status(self, at_us: int, market: str, status: str) -> None:
        if status == LIVE:
            self.since.setdefault(market, at_us)
        elif market in self.since:
            self._spans[market].append((self.since.pop(market), at_us))

    def gap(self, at_us: int, gap: Gap) -> None:
        if gap.record and gap.origin == "recorder" and gap.from_us is not None:
            self._gaps[gap.record.market].append((gap.from_us + 1, gap.to_us or 2**53))
        elif gap.record and gap.origin == "feed" and gap.from_ms:
            self._gaps[gap.record.market].append((gap.from_ms * 1000, gap.to_ms * 1000 if gap.to_ms else at_us))

    def spans(self, end_us: int) -> Iterator[tuple[str, int, int]]:
        """Each includes its start and not its end."""
        for market in list(self.since):
            self.status(end_us + 1, market, "")
        for market, spans in self._spans.items():
            gaps = sorted(self._gaps[market])
            for start, end in spans:
                for gap_start, gap_end in gaps:
                    if gap_start < end and gap_end > start:
                        if start < gap_start:
                            yield market, start, gap_start
                        start = gap_end
                if start < end:
                    yield market, start, end


class FrameBuilder:
    """Let it `watch` the messages, `add` the tables that it `needs`, and then `build` each of its own."""

    def __init__(self, tables: Iterable[str], grid: Grid) -> None:
        tables = set(tables)
        self._grid, self._wants_depth, self._wants_grid = grid, "depth" in tables, bool(tables & GRIDS.keys())
        self.needs = tables - GRIDS.keys()
        self.needs |= {"markets"} if self._wants_grid else set()
        self.needs |= {"trades"} if "candles" in tables else set()
        self._pieces = {name: TableBuilder(TABLES[name]) for name in self.needs}
        self._live, self._end_us = LiveTimes(), 0
        self._books: dict[str, BookState[Book]] = defaultdict(BookState)
        self._unchanged: dict[str, list[tuple[Cell, ...]]] = {}  # a market's last sample, while it holds
        self._cells: Cells = []
        self._samples = TableBuilder(_SAMPLES)
        self._next_us = 0

    def watch(self, messages: Messages) -> Messages:
        return self._watch(messages) if self._wants_grid else messages

    def add(self, table: str, cells: Cells) -> None:
        if table in self.needs:
            self._pieces[table].add(cells)

    def build(self, table: str) -> pl.DataFrame:
        if table not in GRIDS:
            return pl.DataFrame(self._pieces[table].build())
        made = self._candles() if table == "candles" else self._depth()
        types = pl.DataFrame(TableBuilder(GRIDS[table]).build()).schema
        return made.with_columns(time="at_us").select(pl.col(name).cast(kind) for name, kind in types.items())

    def _watch(self, messages: Messages) -> Messages:
        for at_us, message in messages:
            self._end_us = at_us
            if self._wants_depth and at_us > self._next_us:
                self._sample_before(at_us)
            if isinstance(message, Update | Snapshot | Status):
                self._live.status(at_us, message.market, message.status)
                if self._wants_depth:
                    self._books[message.market].apply(message)
                    self._unchanged.pop(message.market, None)
            elif isinstance(message, Gap):
                self._live.gap(at_us, message)
            yield at_us, message
        if self._wants_depth:
            self._sample_before(self._end_us + 1)
            self._samples.add(self._cells)

    def _sample_before(self, at_us: int) -> None:
        step_us = self._grid.step_us
        due = range(self._next_us, at_us, step_us)
        self._next_us += len(due) * step_us
        for market in self._live.since if due else ():
            if market not in self._unchanged:
                self._unchanged[market] = list(self._levels(market))
            rows = self._unchanged[market]
            _require_room(len(due) * len(rows) + self._samples.rows)
            for time_us in due:
                for row in rows:
                    self._cells += time_us, *row
                if len(self._cells) >= BATCH_ROWS * len(_SAMPLES):
                    self._samples.add(self._cells)
                    self._cells = []

    def _levels(self, market: str) -> Iterator[tuple[Cell, ...]]:
        for token, book in self._books[market].books.items():
            bids, asks = nlargest(self._grid.levels, book.bids.items()), nsmallest(self._grid.levels, book.asks.items())
            for level, (bid, ask) in enumerate(zip_longest(bids, asks, fillvalue=_NO_LEVEL), 1):
                yield market, token, level, *bid, *ask

    def _times(self, *, periods: bool, rows_each: int = 1) -> pl.DataFrame:
        """The grid from each market's first live instant to its last. `live` says whether a point was, or all that
        lies between those instants of a period."""
        step, kinds = self._grid.step_us, {"market": pl.String, "since": pl.Int64, "until": pl.Int64}
        spans = pl.DataFrame(list(self._live.spans(self._end_us)), kinds, orient="row").sort("since")
        ends = spans.group_by("market").agg(first=pl.col("since").min(), last=pl.col("until").max())
        _require_room(rows_each * int((ends["last"] - ends["first"]).sum()) // step)
        begin = (pl.col("first") + (0 if periods else step - 1)) // step * step
        times = ends.with_columns(at_us=pl.int_ranges(begin, "last", step)).explode("at_us").drop_nulls("at_us")
        end = pl.min_horizontal(pl.col("at_us") + (step if periods else 1), "last")
        return (
            times.with_columns(begin=pl.max_horizontal("at_us", "first"))
            .sort("begin")
            .join_asof(spans, left_on="begin", right_on="since", by="market", check_sortedness=False)
            .with_columns(live=pl.col("until") >= end)
        )

    def _candles(self) -> pl.DataFrame:
        step, markets = (
            self._grid.step_us,
            self.build("markets").select("market", "slug", "token_1", outcome="outcome_1"),
        )
        price = pl.when(pl.col("token") == pl.col("token_1")).then("price").otherwise(1 - pl.col("price"))
        traded = (
            self.build("trades")
            .join(markets, on="market", maintain_order="left")
            .with_columns(price=price, at_us=pl.col("at_us") // step * step)
            .group_by("market", "at_us")
            .agg(
                open=pl.col("price").first(),
                high=pl.col("price").max(),
                low=pl.col("price").min(),
                close=pl.col("price").last(),
                volume=pl.col("size").sum(),
                trades=pl.len(),
                sized=pl.col("size").is_not_null().all(),
            )
        )
        at_us, live = pl.col("at_us"), pl.col("live")
        return (
            self._times(periods=True)
            .join(markets, on="market")
            .join(traded, on=["market", "at_us"], how="left")
            .with_columns(
                pl.when(live).then(pl.col("open", "high", "low", "close")),
                volume=pl.when(live & pl.col("sized").fill_null(True)).then(pl.col("volume").fill_null(0)),
                trades=pl.when(live).then(pl.col("trades").fill_null(0)),
                complete=live & (at_us >= pl.col("first")) & (at_us + step <= pl.col("last")),
            )
            .sort("at_us", "slug")
        )

    def _depth(self) -> pl.DataFrame:
        markets, levels = self.build("markets"), self._grid.levels
        outcomes = pl.concat(
            markets.select("market", "slug", token=f"token_{n}", outcome=f"outcome_{n}", index=n) for n in (1, 2)
        )
        samples = pl.DataFrame(self._samples.build())
        return (
            self._times(periods=False, rows_each=2 * levels)
            .select("market", "at_us", "live")
            .join(outcomes.drop_nulls("token"), on="market")
            .join(pl.DataFrame({"level": range(1, levels + 1)}), how="cross")
            .join(samples, on=["market", "token", "at_us", "level"], how="left")
            .with_columns(pl.when("live").then(pl.col(*QUOTE)))
            .sort("at_us", "slug", "index", "level")
        )


def _require_room(rows: int) -> None:
    if rows > MAX_GRID_ROWS:
        raise RecordingError(
            f"that is over {MAX_GRID_ROWS:,} rows: take a longer step, a shorter time or fewer markets"
        )
