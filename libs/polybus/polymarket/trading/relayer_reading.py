"""Reads the replies of the relayer and the Data API. A value that cannot be read costs only itself."""

import re
from collections.abc import Mapping
from typing import Any, Final

from polybus.polymarket.trading.reading import VenueReader, decimal_of
from polybus.polymarket.trading.relayer_messages import Activity, CallKind, NotSent, Status, TransactionState
from polybus.runtime.log import redact
from polybus.wire.ids import canonical_id

RETRY_SECS: Final = 2
RATE_LIMIT_SECS: Final = 10
ACTIVITY_KINDS: Final[Mapping[str, CallKind]] = {"SPLIT": "split", "MERGE": "merge", "REDEEM": "redeem"}

_STATES: Final[Mapping[str, TransactionState]] = {
    "NEW": "pending",
    "EXECUTED": "pending",  # it has been broadcast
    "MINED": "pending",
    "CONFIRMED": "confirmed",
    "FAILED": "failed",
    "INVALID": "failed",
}
_BUSY = re.compile(r"wallet busy|in-flight action", re.IGNORECASE)
_MALFORMED = re.compile(r"invalid (signature|payload|deadline)|deadline too soon", re.IGNORECASE)
_WRONG_NONCE = re.compile(r"does not match on-chain nonce\s+([0-9]{1,18})", re.IGNORECASE)
_CONDITION_ID = re.compile(r"0x[0-9a-f]{64}")


def refusal_of(status: int, text: str, retry_after: float | None) -> NotSent | None:
    """None unless the reply proves that the transaction was not accepted.

    The venue's order book gives 400 for internal errors too, so a 400 counts only in words that we know.
    """
    if status == 429:
        return NotSent("rate_limited", text, retry_after or RATE_LIMIT_SECS)
    if status in (401, 403):
        return NotSent("unauthorized", text)
    if status != 400:
        return None
    if _BUSY.search(text):
        return NotSent("busy", text, retry_after or RETRY_SECS)
    if _WRONG_NONCE.search(text):
        return NotSent("stale_nonce", text, RETRY_SECS)
    return NotSent("invalid", text) if _MALFORMED.search(text) else None


def nonce_on_chain(text: str) -> int | None:
    """The nonce that a refusal says the wallet has."""
    found = _WRONG_NONCE.search(text)
    return int(found[1]) if found else None


def transaction_id_of(body: Any) -> str | None:
    return _text(body, "transactionID", "transaction_id")


def nonce_of(body: Any) -> int | None:
    nonce = decimal_of(body.get("nonce")) if isinstance(body, dict) else None
    return int(nonce) if nonce is not None and nonce % 1 == 0 else None


def error_of(body: Any) -> str | None:
    text = _text(body, "error", "error_msg", "errorMsg", "message")
    return text and redact(text)[:200]


def status_of(reader: VenueReader, body: Any) -> Status:
    word = (_text(body, "state") or "").upper()[:100]
    if (state := _STATES.get(word.removeprefix("STATE_"))) is None:
        reader.note(f"transaction.state: {'unknown' if word else 'blank'}", body)
    return Status(state, _text(body, "transaction_hash", "transactionHash"), word, error_of(body))


def activity_of(reader: VenueReader, row: Any) -> Activity | None:
    """None for a row of another type, and for one without a type or a market."""
    word = (_text(row, "type") or "").upper()
    if word and word not in ACTIVITY_KINDS:
        return None
    market = canonical_id(_text(row, "condition_id") or "")
    if not word or not _CONDITION_ID.fullmatch(market):
        reader.note("activity: unreadable", row)
        return None
    size, cash, time_s = (decimal_of(row.get(name)) for name in ("size", "usdc_size", "timestamp"))
    if cash is None:
        reader.note("activity.usdc_size: unreadable", row)
    whole_secs = None if time_s is None else int(time_s)
    return Activity(ACTIVITY_KINDS[word], market, size, cash, whole_secs, _text(row, "transaction_hash"))


def _text(row: Any, *names: str) -> str | None:
    """The first of these fields that holds any text."""
    values = [row.get(name) for name in names] if isinstance(row, dict) else []
    return next((value.strip() for value in values if isinstance(value, str) and value.strip()), None)
