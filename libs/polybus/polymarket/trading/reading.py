"""Reads the venue's replies and events. A value that cannot be read costs only itself, and is never guessed."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal, InvalidOperation
from typing import Any, Final

import msgspec

from polybus.polymarket.trading.messages import (
    Accepted,
    Failed,
    MakerPart,
    OrderStatus,
    Unreadable,
    UserEvent,
    UserTrade,
    VenueOrder,
)
from polybus.polymarket.trading.refusals import refusal_code
from polybus.runtime.log import redact
from polybus.wire.accounts import FillStatus

MAX_ODDITIES: Final = 200
MAX_NUMBER: Final = Decimal(10**18)
SAMPLE_LENGTH: Final = 1000

_ORDER_STATUSES: Final[Mapping[str, OrderStatus]] = {
    "LIVE": "live",
    "UNMATCHED": "live",  # it rests after its delay
    "DELAYED": "delayed",
    "MATCHED": "matched",
    "CANCELED": "cancelled",
    "CANCELLED": "cancelled",
    "INVALID": "cancelled",
    "EXPIRED": "expired",
}
_EVENT_STATUSES: Final[Mapping[str, OrderStatus]] = {"PLACEMENT": "live", "CANCELLATION": "cancelled"}
_TRADE_STATUSES: Final[Mapping[str, FillStatus]] = {
    "MATCHED": "matched",
    "MINED": "matched",
    "RETRYING": "matched",
    "CONFIRMED": "confirmed",
    "FAILED": "failed",
}
_SHARED = {"id", "owner", "market", "asset_id", "token_id", "outcome", "side", "price", "maker_address", "status"}
_SHARED |= {"event_type", "type", "timestamp", "fee_rate_bps"}
_KNOWN_FIELDS: Final = {
    "order": _SHARED
    | {"original_size", "size_matched", "order_type", "created_at", "expiration", "order_owner", "associate_trades"},
    "trade": _SHARED
    | {"taker_order_id", "size", "maker_orders", "trader_side", "trade_owner", "transaction_hash", "bucket_index"}
    | {"match_time", "matchtime", "last_update"},
    "maker": _SHARED | {"order_id", "matched_amount", "outcome_index"},
}
_ORDER_ID = re.compile(r"0x[0-9a-f]{64}")

decode_json = msgspec.json.Decoder(float_hook=Decimal).decode
"""Raises `ValueError` or `RecursionError`."""


class VenueReader:
    """It counts each oddity by what it is, such as `trade.size: blank`, and tells `on_first` of each kind's first."""

    def __init__(self, on_first: Callable[[str, str], None] = lambda what, sample: None) -> None:
        self.oddities: Counter[str] = Counter()
        self._on_first = on_first

    def note(self, what: str, sample: object) -> None:
        if what not in self.oddities and len(self.oddities) >= MAX_ODDITIES:
            what = "other"
        self.oddities[what] += 1
        if self.oddities[what] == 1:
            self._on_first(what, sample_of(sample))

    def events(self, text: str | bytes) -> list[UserEvent]:
        """A message of the user channel."""
        try:
            message = decode_json(text)
        except (ValueError, RecursionError):
            return [self._unreadable("event", text)]
        return [self._event(row) for row in (message if isinstance(message, list) else [message])]

    def order(self, row: Any) -> VenueOrder | Unreadable:
        if not isinstance(row, dict) or (name := _name(row.get("id"))) is None:
            return self._unreadable("order", row)
        self._note_new_fields("order", row)
        text, by_event = _word(row.get("status")), _EVENT_STATUSES.get(_word(row.get("type")))
        status = self._order_status("order", text, row) if text or not by_event else by_event
        if by_event == "cancelled" and status in (None, "live", "delayed"):
            status = "cancelled"
        return VenueOrder(name, status, self._number("order", row, "size_matched"), text)

    def listed(self, rows: Sequence[Any]) -> list[VenueOrder]:
        """The open orders. A row without an id still shows that the orders which its text names may be there."""
        found = []
        for order in map(self.order, rows):
            found += [order] if isinstance(order, VenueOrder) else [VenueOrder(name, None) for name in order.order_ids]
        return found

    def trade(self, row: Any) -> UserTrade | Unreadable:
        if not isinstance(row, dict) or not (name := row.get("id")) or not isinstance(name, str | int):
            return self._unreadable("trade", row)
        self._note_new_fields("trade", row)
        self._number("trade", row, "fee_rate_bps")  # not needed, but a change in it should be seen
        word = _word(row.get("status")).removeprefix("TRADE_STATUS_")
        if (status := _TRADE_STATUSES.get(_first_word(word))) is None:
            self.note(f"trade.status: {'unknown' if word else 'blank'}", row)
        makers, matched_at = row.get("maker_orders"), decimal_of(row.get("match_time") or row.get("matchtime"))
        transaction = row.get("transaction_hash")
        return UserTrade(
            id=str(name),
            taker_order_id=_name(row.get("taker_order_id")),
            status=status,
            price=self._price("trade", row),
            size=self._number("trade", row, "size") or None,
            makers=[self._maker(part) for part in makers] if isinstance(makers, list) else (),
            side=_word(row.get("side")) or None,
            is_taker=_word(row.get("trader_side")) == "TAKER",
            matched_at=None if matched_at is None else float(matched_at),
            transaction=transaction if isinstance(transaction, str) and transaction else None,
        )

    def posted(self, row: Any) -> Accepted | Failed:
        """The reply for one order. A refused one has an `errorMsg`, and may still say that it is a success."""
        if not isinstance(row, dict):
            self._unreadable("reply", row)
            return Failed("the venue's reply cannot be read")
        error, text = row.get("errorMsg") or row.get("error"), _word(row.get("status"))
        status = self._order_status("reply", text, row) if text or not error else None
        if status is None:
            why = str(error or f"the venue's reply has the status {text!a}")[:200]
            return Failed(why, None if text else refusal_code(why))
        amounts = (decimal_of(row.get(name)) for name in ("makingAmount", "takingAmount"))
        return Accepted(_name(row.get("orderID")), status, *amounts)

    def cancelled(self, reply: Any) -> dict[str, bool]:
        """For each id that the venue answered for, whether it cancelled that order."""
        done, others = (reply.get("canceled"), reply.get("not_canceled")) if isinstance(reply, dict) else (None, None)
        if not isinstance(done, list) and not isinstance(others, dict):
            self._unreadable("cancel", reply)
        found = dict.fromkeys(map(_name, others), False) if isinstance(others, dict) else {}
        found |= dict.fromkeys(map(_name, done), True) if isinstance(done, list) else {}
        return {name: was_cancelled for name, was_cancelled in found.items() if name}

    def balance(self, reply: Any) -> Decimal | None:
        """In dollars or shares."""
        millionths = self._number("balance", reply, "balance") if isinstance(reply, dict) else None
        return None if millionths is None else millionths.scaleb(-6)

    def _event(self, row: Any) -> UserEvent:
        kind = row.get("event_type") if isinstance(row, dict) else None
        if kind == "order":
            return self.order(row)
        return self.trade(row) if kind == "trade" else self._unreadable("event", row)

    def _maker(self, row: Any) -> MakerPart:
        if not isinstance(row, dict):
            self._unreadable("maker", row)
            return MakerPart(None, None, None, None)
        self._note_new_fields("maker", row)
        token = row.get("asset_id") or row.get("token_id")
        return MakerPart(
            order_id=_name(row.get("order_id")),
            token=str(token) if token else None,
            price=self._price("maker", row),
            size=self._number("maker", row, "matched_amount") or None,
            side=_word(row.get("side")) or None,
            address=_name(row.get("maker_address")),
        )

    def _order_status(self, of: str, text: str, row: Any) -> OrderStatus | None:
        """A reason may follow the status, as in `CANCELED_MARKET_RESOLVED`."""
        text = text.removeprefix("ORDER_STATUS_")
        if (status := _ORDER_STATUSES.get(_first_word(text))) is None:
            self.note(f"{of}.status: {'unknown' if text else 'blank'}", row)
        return "expired" if status == "cancelled" and "EXPIRED" in text else status

    def _price(self, of: str, row: dict[str, Any]) -> Decimal | None:
        price = self._number(of, row, "price")
        if price is not None and not 0 < price < 1:
            self.note(f"{of}.price: unreadable", row)
            return None
        return price

    def _number(self, of: str, row: dict[str, Any], field: str) -> Decimal | None:
        value = row.get(field)
        if (number := decimal_of(value)) is None:
            self.note(f"{of}.{field}: {'blank' if value in (None, '') else 'unreadable'}", row)
        return number

    def _note_new_fields(self, of: str, row: dict[str, Any]) -> None:
        for field in sorted(row.keys() - _KNOWN_FIELDS[of]):
            self.note(f"{of}.{field[:40] if field.isidentifier() else '?'}: new", row)

    def _unreadable(self, of: str, row: object) -> Unreadable:
        self.note(f"{of}: unreadable", row)
        return Unreadable(_ORDER_ID.findall(_text_of(row).lower()))


def sample_of(row: object) -> str:
    """To show to people. A row's `owner` is our API key."""
    return redact(_text_of(row))[:SAMPLE_LENGTH]


def decimal_of(value: object) -> Decimal | None:
    if isinstance(value, bool) or not isinstance(value, str | int | Decimal):
        return None
    try:
        number = Decimal(value)
    except InvalidOperation:
        return None
    return number if number.is_finite() and 0 <= number < MAX_NUMBER else None


def _name(value: object) -> str | None:
    """An order's hash or an address."""
    return value.strip().lower() or None if isinstance(value, str) else None


def _word(value: object) -> str:
    return value.strip().upper()[:100] if isinstance(value, str) else ""


def _first_word(text: str) -> str:
    return re.split("[^A-Z]", text, maxsplit=1)[0]


def _text_of(sample: object) -> str:
    if isinstance(sample, bytes):
        return sample.decode(errors="replace")
    return sample if isinstance(sample, str) else msgspec.json.encode(sample).decode()
