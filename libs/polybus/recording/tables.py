"""The exported tables: their columns, and the rows that each message gives."""

from collections.abc import Iterator
from typing import Final, Literal

from polybus.recording.playback import Gap, Message
from polybus.wire.books import BookMessage, Snapshot, Status, Top, Trade, Update
from polybus.wire.market import Market

Kind = Literal["text", "integer", "flag", "price", "size", "decimal"]
Columns = dict[str, Kind]
Row = tuple[str | int | None, ...]

_OF_BOOK: Final[Columns] = {
    "at_us": "integer",
    "event_ms": "integer",
    "recv_us": "integer",
    "market": "text",
    "token": "text",
    "outcome": "text",
}
_OF_STATE: Final[Columns] = _OF_BOOK | {"epoch": "integer", "seq": "integer", "status": "text"}

TABLES: Final[dict[str, Columns]] = {
    "levels": _OF_STATE | {"kind": "text", "side": "text", "price": "price", "size": "size"},
    "tops": _OF_STATE | {"bid": "price", "bid_size": "size", "ask": "price", "ask_size": "size"},
    "trades": _OF_BOOK | {"side": "text", "price": "price", "size": "size", "id": "text", "tx": "text"},
    "markets": {
        "at_us": "integer",
        **dict.fromkeys(("market", "group", "slug", "question", "event", "series"), "text"),
        **dict.fromkeys(("outcome_1", "token_1", "outcome_2", "token_2"), "text"),
        **dict.fromkeys(("tick_size", "min_order_size", "fee_rate", "fee_exponent"), "decimal"),
        "neg_risk": "flag",
        **dict.fromkeys(("start_ms", "end_ms"), "integer"),
        **dict.fromkeys(("basket", "state", "winner", "source"), "text"),
        **dict.fromkeys(("payout_1", "payout_2"), "decimal"),
        "final": "flag",
    },
    "gaps": {
        **dict.fromkeys(("at_us", "from_us", "to_us", "from_ms", "to_ms"), "integer"),
        **dict.fromkeys(("market", "origin", "reason"), "text"),
    },
}
_NO_LEVEL: Final = (None, None)


class Tabulator:
    """Give it the messages of a recording in order."""

    def __init__(self, tables: frozenset[str]) -> None:
        self._tables = tables
        self._outcomes: dict[str, str] = {}
        self._statuses: dict[str, dict[str, str]] = {}  # by market and token, as last given in `levels`

    def rows(self, at_us: int, message: Message) -> tuple[str, list[Row]] | None:
        """The table and the rows for a message, if it belongs in one of those chosen."""
        if isinstance(message, Market):
            self._outcomes.update((outcome.token, outcome.name) for outcome in message.outcomes)
        match message:
            case Update() | Snapshot() | Status() if "levels" in self._tables:
                return "levels", list(self._levels(at_us, message))
            case Top() if "tops" in self._tables:
                return "tops", [
                    (*self._state(at_us, message, quote.token), *(quote.bid or _NO_LEVEL), *(quote.ask or _NO_LEVEL))
                    for quote in message.books
                ]
            case Trade() if "trades" in self._tables:
                return "trades", [_trade(at_us, message)]
            case Market() if "markets" in self._tables and message.outcomes:
                return "markets", [_market(at_us, message)]
            case Gap() if "gaps" in self._tables:
                return "gaps", [_gap(at_us, message)]
        return None

    def _state(self, at_us: int, of: BookMessage | Top, token: str) -> Row:
        return at_us, of.event_ms, of.recv_us, of.market, token, self._outcomes.get(token), of.epoch, of.seq, of.status

    def _levels(self, at_us: int, message: BookMessage) -> Iterator[Row]:
        kind = "update" if isinstance(message, Update) else "snapshot"
        statuses = self._statuses.setdefault(message.market, {})
        for levels in () if isinstance(message, Status) else message.books:
            state = self._state(at_us, message, levels.token)
            if kind == "snapshot":  # an empty book must show too
                yield *state, "clear", None, None, None
            yield from ((*state, kind, "bid", price, size) for price, size in levels.bids)
            yield from ((*state, kind, "ask", price, size) for price, size in levels.asks)
            if kind == "snapshot" or levels.bids or levels.asks:
                statuses[levels.token] = message.status
        for token, status in statuses.items():
            if status != message.status:
                statuses[token] = message.status
                yield *self._state(at_us, message, token), "status", None, None, None


def _trade(at_us: int, trade: Trade) -> Row:
    where = at_us, trade.event_ms, trade.recv_us, trade.market, trade.token, trade.outcome
    return *where, trade.side, trade.price, trade.size, trade.id, trade.tx


def _market(at_us: int, record: Market) -> Row:
    outcomes = [part for outcome in record.outcomes for part in (outcome.name, outcome.token)]
    return (
        *(at_us, record.market, record.group, record.slug, record.question, record.event, record.series),
        *[*outcomes, None, None][:4],
        *(record.tick_size, record.min_order_size),
        *((record.fee.rate, record.fee.exponent) if record.fee else (None, None)),
        *(record.neg_risk, record.start_ms, record.end_ms),
        *(record.basket.id if record.basket else None, record.state, record.winner, record.source),
        *(*[*(record.payouts or ()), None, None][:2], record.final),
    )


def _gap(at_us: int, gap: Gap) -> Row:
    market = gap.record.market if gap.record else None
    return at_us, gap.from_us, gap.to_us, gap.from_ms, gap.to_ms, market, gap.origin, gap.reason
