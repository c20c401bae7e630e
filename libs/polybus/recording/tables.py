"""The tables of a recording, and the rows that its messages make. There is no I/O here."""

from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import Final, Literal

from polybus.recording.format import RecordingError, to_duration_us
from polybus.recording.playback import Gap, Message
from polybus.wire.books import LIVE, Snapshot, Status, Top, TradeMessage, Update
from polybus.wire.market import Lifecycle, Market
from polybus.wire.prices import PriceGap, PriceUpdate

Kind = Literal["text", "integer", "flag", "price", "size", "decimal", "time"]
Columns = dict[str, Kind]
Cell = str | int | None
Cells = list[Cell]
"""Rows, one after another. A column is then one slice, which is much quicker than transposing tuples."""
Batch = tuple[str, Cells]

BATCH_ROWS = 2000
"""Few enough that their values are still in the processor's cache when they are turned into columns."""


def columns(kind: Kind, names: str) -> Columns:
    return dict.fromkeys(names.split(), kind)


_OF_BOOK: Final = columns("integer", "at_us event_ms recv_us") | columns("text", "market token outcome")
_OF_STATE: Final = _OF_BOOK | columns("integer", "epoch seq") | columns("text", "status")
_NAMED: Final = columns("text", "slug") | columns("time", "time event_time")
_OF_PRICE: Final = columns("text", "symbol kind provider") | columns("integer", "window_secs")
QUOTE: Final[Columns] = {"bid": "price", "bid_size": "size", "ask": "price", "ask_size": "size"}
_LEVEL: Final[Columns] = {"side": "text", "price": "price", "size": "size"}
_MARKET: Final = (
    columns("integer", "at_us")
    | columns("text", "market group slug question event series outcome_1 token_1 outcome_2 token_2")
    | columns("decimal", "tick_size min_order_size fee_rate fee_exponent")
    | columns("flag", "neg_risk")
    | columns("integer", "start_ms end_ms")
    | columns("text", "basket state winner source")
    | columns("decimal", "payout_1 payout_2")
    | columns("flag", "final")
    | columns("text", "winner_name")
    | columns("time", "start end")
    | columns("text", "underlying price_to_beat_source resolution_source")
    | columns("decimal", "price_to_beat rebate_rate reward_min_size reward_max_spread reward_daily_rate")
)

TABLES: Final[dict[str, Columns]] = {
    "levels": _OF_STATE | columns("text", "kind") | _LEVEL,
    "tops": _OF_STATE | QUOTE | _NAMED,
    "trades": _OF_BOOK | _LEVEL | columns("text", "id tx") | _NAMED,
    "markets": _MARKET,
    "market_versions": _MARKET,
    "gaps": columns("integer", "at_us from_us to_us from_ms to_ms") | columns("text", "market origin reason"),
    "prices": columns("time", "time event_time") | _OF_PRICE | {"status": "text", "value": "decimal"},
    "price_gaps": columns("time", "time from to") | _OF_PRICE | columns("text", "reason"),
}
GRIDS: Final[dict[str, Columns]] = {
    "candles": columns("time", "time")
    | columns("text", "market slug outcome")
    | columns("price", "open high low close")
    | columns("size", "volume")
    | columns("integer", "trades")
    | columns("flag", "complete"),
    "depth": columns("time", "time")
    | columns("text", "market slug token outcome")
    | columns("integer", "level")
    | columns("flag", "live")
    | QUOTE,
}
"""Tables with a row for each step of time, which `frames` makes from the others."""

MAX_UNNAMED_ROWS: Final = 100_000
"""A market can be recorded before the catalogue has named it, and so many rows wait for its slug."""
MAX_LEVELS: Final = 1000
_NO_LEVEL: Final = (None, None)


def require_tables(names: Iterable[str]) -> None:
    if unknown := sorted(set(names) - TABLES.keys() - GRIDS.keys()):
        raise RecordingError(f"there is no table {unknown[0]!a}; there are {', '.join(TABLES | GRIDS)}")


class Grid:
    """Steps count from 1970, so they fall on round times."""

    def __init__(self, every: str | timedelta = "1m", levels: int = 5) -> None:
        self.step_us, self.levels = to_duration_us(every), levels
        if not 1 <= levels <= MAX_LEVELS:
            raise RecordingError(f"levels must be from 1 to {MAX_LEVELS}, not {levels}")


class Tabulator:
    """Makes the chosen tables in batches of about `BATCH_ROWS`. A batch lasts until the next is asked for."""

    def __init__(self, tables: Iterable[str]) -> None:
        self._cells: dict[str, Cells] = {table: [] for table in tables}
        self._unnamed: dict[str, dict[str, list[int]]] = {table: {} for table in self._cells}  # cells without a slug
        self._outcomes: dict[str, str] = {}
        self._records: dict[str, tuple[int, Market]] = {}
        self._statuses: dict[str, str] = {}  # by market, as last given in `levels`
        self._tokens: dict[str, list[str]] = {}  # of each market's last snapshot

    @property
    def awaits_names(self) -> bool:
        return any(self._unnamed.values())

    def pass_over(self, opening: Iterable[tuple[int, Message]]) -> None:
        """Learn the state in which another one stopped, whose rows have been made."""
        for at_us, message in opening:
            self._add(at_us, message)
        for table, cells in self._cells.items():
            cells.clear()
            self._unnamed[table].clear()

    def batches(self, messages: Iterable[tuple[int, Message]]) -> Iterator[Batch]:
        outcome_of, status_of = self._outcomes.get, self._statuses.get
        levels, count = self._cells.get("levels"), 0
        for at_us, message in messages:
            if type(message) is Update:  # nearly all are, so this path calls nothing
                if levels is None:
                    continue
                market, status, epoch, seq = message.market, message.status, message.epoch, message.seq
                event_ms, recv_us = message.event_ms, message.recv_us
                for book in message.books:
                    token = book.token
                    name = outcome_of(token)
                    for price, size in book.bids:
                        levels += (
                            at_us, event_ms, recv_us, market, token, name, epoch, seq, status, "update", "bid",
                            price, size,
                        )  # fmt: skip
                    for price, size in book.asks:
                        levels += (
                            at_us, event_ms, recv_us, market, token, name, epoch, seq, status, "update", "ask",
                            price, size,
                        )  # fmt: skip
                if status_of(market) != status:
                    self._status(levels, at_us, message)
            else:
                self._add(at_us, message)
            count += 1
            if not count & 255:
                yield from self._take(BATCH_ROWS)
        if (markets := self._cells.get("markets")) is not None:
            for at_us, record in self._records.values():
                markets += _market(at_us, record)
        yield from self._take(1)

    def _take(self, least_rows: int) -> Iterator[Batch]:
        for table, cells in self._cells.items():
            rows = len(cells) // len(TABLES[table])
            if rows >= (max(least_rows, MAX_UNNAMED_ROWS) if least_rows > 1 and self._unnamed[table] else least_rows):
                yield table, cells
                cells.clear()
                self._unnamed[table].clear()

    def _add_names(self, table: str, cells: Cells, market: str, at_us: int, event_us: int | None) -> None:
        _, record = self._records.get(market, (0, None))
        if record is None:
            self._unnamed[table].setdefault(market, []).append(len(cells))
        cells += record.slug if record else None, at_us, event_us

    def _learn(self, at_us: int, record: Market) -> None:
        self._outcomes.update((outcome.token, outcome.name) for outcome in record.outcomes)
        self._records[record.market] = at_us, record
        for table, unnamed in self._unnamed.items():
            for index in unnamed.pop(record.market, ()):
                self._cells[table][index] = record.slug

    def _add(self, at_us: int, message: Message) -> None:
        chosen = self._cells.get
        if isinstance(message, Top):
            if (cells := chosen("tops")) is not None:
                self._top(cells, at_us, message)
        elif isinstance(message, Snapshot):
            if (cells := chosen("levels")) is not None:
                self._snapshot(cells, at_us, message)
        elif isinstance(message, Status):
            if (cells := chosen("levels")) is not None:
                self._status(cells, at_us, message)
        elif isinstance(message, TradeMessage):
            if (cells := chosen("trades")) is not None:
                cells += _trade(at_us, message)
                self._add_names("trades", cells, message.market, at_us, _us(message.event_ms))
        elif found := self._row(at_us, message):
            table, row = found
            if (cells := chosen(table)) is not None:
                cells += row

    def _row(self, at_us: int, message: Message) -> tuple[str, tuple[Cell, ...]] | None:
        match message:
            case Market() if message.outcomes:
                self._learn(at_us, message)
                return "market_versions", _market(at_us, message)
            case Lifecycle() if message.type != "gap" and message.market in self._records:
                # A result can come after the market has left the recording.
                _, before = self._records[message.market]
                if (record := message.record.after(before)) != before:
                    return self._row(at_us, record)
            case Gap():
                times = at_us, message.from_us, message.to_us, message.from_ms, message.to_ms
                return "gaps", (
                    *times,
                    message.record.market if message.record else None,
                    message.origin,
                    message.reason,
                )
            case PriceUpdate():
                value = message.value if message.status == LIVE else None
                return "prices", (at_us, _us(message.event_ms), *_price(message), message.status, value)
            case PriceGap():
                return "price_gaps", (at_us, _us(message.from_ms), _us(message.to_ms), *_price(message), message.reason)
        return None

    def _top(self, cells: Cells, at_us: int, top: Top) -> None:
        is_live, event_us = top.status == LIVE, _us(top.event_ms)
        for quote in top.books:
            bid, bid_size = (is_live and quote.bid) or _NO_LEVEL
            ask, ask_size = (is_live and quote.ask) or _NO_LEVEL
            cells += (
                at_us, top.event_ms, top.recv_us, top.market, quote.token, quote.outcome or None,
                top.epoch, top.seq, top.status, bid, bid_size, ask, ask_size,
            )  # fmt: skip
            if top.slug:
                cells += top.slug, at_us, event_us
            else:
                self._add_names("tops", cells, top.market, at_us, event_us)

    def _snapshot(self, cells: Cells, at_us: int, snapshot: Snapshot) -> None:
        self._statuses[snapshot.market] = snapshot.status
        self._tokens[snapshot.market] = [book.token for book in snapshot.books]
        for book in snapshot.books:
            state = self._state(at_us, snapshot, book.token)
            cells += *state, "clear", None, None, None  # an empty book must show too
            for side, levels in ("bid", book.bids), ("ask", book.asks):
                for price, size in levels:
                    cells += *state, "snapshot", side, price, size

    def _status(self, cells: Cells, at_us: int, message: Update | Status) -> None:
        """A row for each token that has not been given this status by a level."""
        if self._statuses.get(message.market) != message.status:
            self._statuses[message.market] = message.status
            changed = (
                [book.token for book in message.books if book.bids or book.asks] if isinstance(message, Update) else []
            )
            for token in self._tokens.get(message.market, ()):
                if token not in changed:
                    cells += *self._state(at_us, message, token), "status", None, None, None

    def _state(self, at_us: int, of: Snapshot | Update | Status, token: str) -> tuple[Cell, ...]:
        return at_us, of.event_ms, of.recv_us, of.market, token, self._outcomes.get(token), of.epoch, of.seq, of.status


def _us(ms: int | None) -> int | None:
    """0 stands for a time that is not known."""
    return ms * 1000 if ms and 0 < ms < 2**43 else None


def _price(message: PriceUpdate | PriceGap) -> tuple[Cell, ...]:
    return message.symbol, message.kind, message.provider, message.window_secs


def _trade(at_us: int, trade: TradeMessage) -> tuple[Cell, ...]:
    where = at_us, trade.event_ms, trade.recv_us, trade.market, trade.token, trade.outcome
    return *where, trade.side, trade.price, trade.size, trade.id, trade.tx


def _market(at_us: int, record: Market) -> tuple[Cell, ...]:
    outcomes = [part for outcome in record.outcomes for part in (outcome.name, outcome.token)]
    return (
        *(at_us, record.market, record.group, record.slug, record.question, record.event, record.series),
        *[*outcomes, None, None][:4],
        *(record.tick_size, record.min_order_size),
        *((record.fee.rate, record.fee.exponent) if record.fee else (None, None)),
        *(record.neg_risk, record.start_ms, record.end_ms),
        *(record.basket.id if record.basket else None, record.state, record.winner, record.source),
        *(*[*(record.payouts or ()), None, None][:2], record.final),
        next((outcome.name for outcome in record.outcomes if outcome.token == record.winner), None),
        *(_us(record.start_ms), _us(record.end_ms)),
        *(record.underlying, record.price_to_beat_source, record.resolution_source),
        *(record.price_to_beat, record.rebate_rate, record.reward_min_size, record.reward_max_spread),
        record.reward_daily_rate,
    )
