"""Faults: their kinds, which are active, and random ones for long runs."""

import itertools
import json
import random
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import Annotated, Literal

import msgspec

from polybus.sim.timeline import Timeline

Kind = Literal[
    # These happen once.
    "cut",
    "slow_consumer",
    "junk",
    "huge_book",
    "hostile_market",
    "close_quietly",
    "silence",
    "new_epoch",
    "unannounced_change",
    "clock_back",
    # These stay active until they are used up, expire or are healed.
    "lag",
    "freeze",
    "blackhole",
    "lose",
    "lose_in_burst",
    "bad_numbers",
    "sparse_numbers",
    "slow_books",
    "corrupt",
    "batch",
    "refuse",
    "withhold_book",
    "stale_book",
    "eager_book",
    "ignore_unsubscribe",
    "rest_error",
    "stale_rest",
    "gamma_error",
    "repeat_cursor",
    "stale_rows",
    "ignore_filters",
    "odd_rows",
    "series_only_in_events",
    "thin_events",
    # So do these, which concern reference prices.
    "price_stall",
    "price_cut",
    "price_skip",
    "price_drop",
    "price_fallback",
    "price_login",
    "wrong_price_to_beat",
    # So do these, which concern trading.
    "order_error",
    "cancel_error",
    "read_error",
    "heartbeat_error",
    "restriction",
    "user_event",
    "user_row",
    "omit_order",
    "fail_settlement",
    "hold_settlement",
    "geoblock",
    "no_approval",
    "no_wallet",
    # So do these, which concern splits, merges and redemptions.
    "relayer_error",
    "relayer_read_error",
    "relayer_row",
    "bad_relayer_key",
    "late_transaction",
    "fail_transaction",
    "rpc_error",
    "stale_rpc",
    "activity_error",
    "activity_row",
]

JUNK = {
    "empty": "",
    "empty_array": "[]\n",
    "pong": "PONG",
    "invalid_operation": "INVALID OPERATION",
    "unknown_type": '{"event_type":"weather_report","market":"0x00","timestamp":"1"}',
    "broken_json": '{"event_type":"price_change","price_changes":[{"asset_id":',
}
BAD_PRICES = {"nan": "NaN", "negative": "-1", "above_one": "1.5", "seven_decimals": "0.1234567"}
BAD_NUMBERS = {"missing": "", "empty": ',"epoch":"","seq":""', "malformed": ',"epoch":{"id":7},"seq":"next"'}
LOST_BY_DEFAULT = ("price_change", "book")
REQUEST_ERRORS = ("lose_reply", "lose_request", "garble", "bad_gateway", "slow", "late")
MISLEADING_ERRORS = {
    "context_canceled": (400, "context canceled"),
    "record_not_found": (404, "record not found"),
    "match_delayed": (400, "order match delayed due to market conditions"),
}
"""They look like refusals, but the order may have been carried out."""
VARIANTS = {
    **dict.fromkeys(("cancel_error", "read_error", "heartbeat_error"), REQUEST_ERRORS),
    "order_error": (*REQUEST_ERRORS, *MISLEADING_ERRORS, "timed_out", "unmatched", "canceled"),
    "restriction": ("restarting", "post_only", "cancel_only", "disabled", "trading_is_disabled", "rate_limited"),
    "user_event": ("lose", "repeat", "delay", "cut", "unreadable", "unknown_status", "unknown_type"),
    "user_row": ("unreadable", "unknown_status"),
    "fail_settlement": ("for_good", "then_confirm"),
    "no_approval": ("all", "shares", "neg_risk_adapter", "converters"),
    **dict.fromkeys(("relayer_read_error", "activity_error"), REQUEST_ERRORS),
    "relayer_error": (*REQUEST_ERRORS, "rate_limited", "server_error", "busy"),
    "relayer_row": ("blank", "unknown_state", "new_fields"),
    "fail_transaction": ("failed", "invalid"),
    "rpc_error": (*REQUEST_ERRORS, "node_error"),
    "activity_row": ("unreadable", "blank"),
    "junk": tuple(JUNK),
    "bad_numbers": tuple(BAD_NUMBERS),
    "corrupt": ("unparsable", "far_future", *BAD_PRICES),
    "lose": ("all", *LOST_BY_DEFAULT, "last_trade_price", "tick_size_change", "new_market", "market_resolved"),
}
TEN_YEARS_MS = 10 * 365 * 86_400_000

NotNegative = Annotated[float, msgspec.Meta(ge=0)]


class Fault(msgspec.Struct, forbid_unknown_fields=True, eq=False):
    """A fault and what it applies to. docs/reference/simulator.md says which fields each kind reads."""

    kind: Kind
    socket: int | Literal["open"] | None = None
    """One socket's id, the sockets that are open now, or by default every socket now and later."""
    market: str | None = None
    token: str | None = None
    secs: NotNegative | None = None
    count: Annotated[int, msgspec.Meta(ge=1)] | None = None
    after: Annotated[int, msgspec.Meta(ge=0)] = 0
    """Number of matching events to skip before the fault starts."""
    ms: NotNegative = 0
    growth: NotNegative = 0
    """Milliseconds of lag added each second."""
    status: Literal[0, 400, 403, 404, 429, 500, 502, 503] = 429
    variant: str | None = None
    levels: Annotated[int, msgspec.Meta(ge=1, le=10_000)] = 5000
    id: int = 0
    hits: int = 0
    """How often it has taken effect."""

    def __post_init__(self) -> None:
        variants = VARIANTS.get(self.kind, ())
        if self.variant is not None and self.variant not in variants:
            raise ValueError(f"{self.kind} has no variant {self.variant!r}; it has {list(variants)}")


class ActiveFault:
    """A fault that has started and not ended. `kept` holds what a stale cache would serve, by token or market."""

    def __init__(self, fault: Fault, since: float, newest_socket: int, kept: dict[str, str]) -> None:
        self.fault = fault
        self.since = since
        self.kept = kept
        self._newest_socket = newest_socket
        self.matches = 0

    def covers(self, socket: int | None, market: str | None, token: str | None) -> bool:
        """Whether the fault applies to these. None stands for any."""
        fault = self.fault
        was_open = fault.socket == "open" and socket is not None and socket <= self._newest_socket
        if socket is not None and fault.socket not in (None, socket) and not was_open:
            return False
        return all(a is None or b is None or a == b for a, b in ((market, fault.market), (token, fault.token)))


class Faults:
    """The active faults by kind, and a count of all that were ever injected."""

    def __init__(self, timeline: Timeline) -> None:
        self.active: dict[str, list[ActiveFault]] = {}
        self.injected: Counter[str] = Counter()
        self._timeline = timeline
        self._ids = itertools.count(1)

    def __iter__(self) -> Iterator[Fault]:
        return (each.fault for kind in list(self.active.values()) for each in kind)

    def number(self, fault: Fault) -> None:
        fault.id = next(self._ids)
        self.injected[fault.kind] += 1

    def add(self, fault: Fault, newest_socket: int, kept: dict[str, str]) -> None:
        self.active.setdefault(fault.kind, []).append(ActiveFault(fault, self._timeline.now, newest_socket, kept))
        if fault.secs is not None:
            self._timeline.after(fault.secs * 1000, lambda: self.remove(fault))

    def remove(self, fault: Fault) -> None:
        # A new list, because callers may be walking the old one.
        if rest := [each for each in self.active.get(fault.kind, ()) if each.fault is not fault]:
            self.active[fault.kind] = rest
        else:
            self.active.pop(fault.kind, None)

    def covering(
        self, kind: Kind, socket: int | None = None, market: str | None = None, token: str | None = None
    ) -> list[ActiveFault]:
        return [each for each in self.active.get(kind, ()) if each.covers(socket, market, token)]

    def trigger(
        self, kind: Kind, socket: int | None = None, market: str | None = None, token: str | None = None
    ) -> ActiveFault | None:
        """The fault that takes effect here, if any. This uses up one of its `count`."""
        if kind not in self.active:
            return None
        return next((each for each in self.covering(kind, socket, market, token) if self.trigger_one(each)), None)

    def trigger_variant(self, kind: Kind, variants: Collection[str], market: str | None = None) -> ActiveFault | None:
        """As `trigger`, for a kind whose variants take effect in different places. The first is the default."""
        for active in self.covering(kind, market=market):
            if (active.fault.variant or VARIANTS[kind][0]) in variants and self.trigger_one(active):
                return active
        return None

    def trigger_one(self, active: ActiveFault) -> bool:
        """Count an event that the fault covers, and say whether the fault takes effect on it."""
        fault = active.fault
        active.matches += 1
        outlasts_count = fault.kind == "hold_settlement"  # the trades that it has caught wait for its end
        if active.matches <= fault.after or (outlasts_count and fault.hits == fault.count):
            return False
        fault.hits += 1
        if fault.hits == fault.count and not outlasts_count:
            self.remove(fault)
        return True


def loses(fault: Fault, event_kind: str) -> bool:
    """Whether a `lose` fault applies to this kind of event."""
    return event_kind in LOST_BY_DEFAULT if fault.variant is None else fault.variant in ("all", event_kind)


def corrupted(text: str, variant: str | None) -> str:
    """A `price_change` that must be refused."""
    event = json.loads(text)
    if variant == "far_future":
        event["timestamp"] = str(int(event["timestamp"]) + TEN_YEARS_MS)
    else:
        for entry in event["price_changes"]:
            entry["price"] = BAD_PRICES.get(variant or "", {"not": ["a", "price"]})
    return json.dumps(event)


def random_fault(rng: random.Random, sockets: Sequence[int], markets: Sequence[str]) -> Fault:
    """One of the faults that a feed must survive without help. None lasts more than 20 s."""
    secs = rng.uniform(1, 20)
    choices = [
        Fault("refuse", secs=min(secs, 5), status=rng.choice((429, 503))),
        Fault("gamma_error", secs=secs, count=3, status=rng.choice((0, 403, 429))),
        Fault("repeat_cursor", secs=secs, count=2),
        Fault("rest_error", secs=secs, count=3, status=rng.choice((429, 503))),
    ]
    if sockets and markets:
        socket, market = rng.choice(sockets), rng.choice(markets)
        choices += [
            *[Fault("cut", socket)] * 3,
            Fault("cut"),
            Fault("slow_consumer", socket),
            Fault("junk", socket),
            Fault("batch", socket, secs=secs),
            Fault("lag", socket, secs=secs, ms=rng.uniform(50, 3000)),
            Fault("lag", socket, secs=secs, growth=rng.uniform(50, 500)),
            Fault("freeze", socket, secs=secs),
            Fault("blackhole", socket, secs=secs),
            Fault("lose", socket, secs=secs, count=rng.randint(1, 20)),
            Fault("lose", market=market, secs=secs, count=1),
            Fault("corrupt", socket, secs=secs, count=1, variant=rng.choice(VARIANTS["corrupt"])),
            Fault("withhold_book", market=market, secs=secs, count=2),
        ]
    return rng.choice(choices)
