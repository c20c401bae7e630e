"""What can be made to go wrong, and which of it is in force."""

import itertools
import json
from collections import Counter
from collections.abc import Iterator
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
    # These stand until they are used up, expire or are healed.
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
    "old_shape",
    "rest_error",
    "stale_rest",
    "gamma_error",
    "repeat_cursor",
    "stale_rows",
    "ignore_filters",
    "odd_rows",
    "series_only_in_events",
    "thin_events",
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
VARIANTS = {
    "junk": tuple(JUNK),
    "bad_numbers": tuple(BAD_NUMBERS),
    "corrupt": ("unparsable", "far_future", *BAD_PRICES),
    "lose": ("all", *LOST_BY_DEFAULT, "last_trade_price", "tick_size_change", "new_market", "market_resolved"),
}
TEN_YEARS_MS = 10 * 365 * 86_400_000

NotNegative = Annotated[float, msgspec.Meta(ge=0)]


class Fault(msgspec.Struct, forbid_unknown_fields=True, eq=False):
    """A fault and its reach. docs/simulator.md says which fields each kind reads."""

    kind: Kind
    socket: int | Literal["open"] | None = None
    """One socket's id, the sockets that are open now, or by default every socket now and later."""
    market: str | None = None
    token: str | None = None
    secs: NotNegative | None = None
    count: Annotated[int, msgspec.Meta(ge=1)] | None = None
    after: Annotated[int, msgspec.Meta(ge=0)] = 0
    """How many chances to strike are let pass first."""
    ms: NotNegative = 0
    growth: NotNegative = 0
    """Milliseconds of lag added each second."""
    status: Literal[0, 400, 403, 404, 429, 500, 502, 503] = 429
    variant: str | None = None
    levels: Annotated[int, msgspec.Meta(ge=1, le=10_000)] = 5000
    id: int = 0
    struck: int = 0
    """How often it has taken effect."""

    def __post_init__(self) -> None:
        variants = VARIANTS.get(self.kind, ())
        if self.variant is not None and self.variant not in variants:
            raise ValueError(f"{self.kind} has no variant {self.variant!r}; it has {list(variants)}")


class Standing:
    """A fault in force. `kept` holds what a stale cache would serve, by token or market."""

    def __init__(self, fault: Fault, since: float, newest_socket: int, kept: dict[str, str]) -> None:
        self.fault = fault
        self.since = since
        self.kept = kept
        self._newest_socket = newest_socket
        self._chances = 0

    def covers(self, socket: int | None, market: str | None, token: str | None) -> bool:
        """Whether the fault reaches this far. None stands for any."""
        fault = self.fault
        if socket is not None and fault.socket not in (None, socket) and not self._was_open(socket):
            return False
        return all(a is None or b is None or a == b for a, b in ((market, fault.market), (token, fault.token)))

    def take_chance(self) -> bool:
        self._chances += 1
        return self._chances > self.fault.after

    def _was_open(self, socket: int) -> bool:
        return self.fault.socket == "open" and socket <= self._newest_socket


class Faults:
    """The standing faults by kind, and a count of all that were ever injected."""

    def __init__(self, timeline: Timeline) -> None:
        self.standing: dict[str, list[Standing]] = {}
        self.injected: Counter[str] = Counter()
        self._timeline = timeline
        self._ids = itertools.count(1)

    def __iter__(self) -> Iterator[Fault]:
        return (each.fault for kind in list(self.standing.values()) for each in kind)

    def number(self, fault: Fault) -> None:
        fault.id = next(self._ids)
        self.injected[fault.kind] += 1

    def add(self, fault: Fault, newest_socket: int, kept: dict[str, str]) -> None:
        self.standing.setdefault(fault.kind, []).append(Standing(fault, self._timeline.now, newest_socket, kept))
        if fault.secs is not None:
            self._timeline.after(fault.secs * 1000, lambda: self.remove(fault))

    def remove(self, fault: Fault) -> None:
        # A new list, because callers may be walking the old one.
        if rest := [each for each in self.standing.get(fault.kind, ()) if each.fault is not fault]:
            self.standing[fault.kind] = rest
        else:
            self.standing.pop(fault.kind, None)

    def covering(
        self, kind: Kind, socket: int | None = None, market: str | None = None, token: str | None = None
    ) -> list[Standing]:
        return [each for each in self.standing.get(kind, ()) if each.covers(socket, market, token)]

    def strike(
        self, kind: Kind, socket: int | None = None, market: str | None = None, token: str | None = None
    ) -> Standing | None:
        """The fault that takes effect here, if any. This uses up one of its `count`."""
        if kind not in self.standing:
            return None
        return next((each for each in self.covering(kind, socket, market, token) if self.spend(each)), None)

    def spend(self, standing: Standing) -> bool:
        """Give a fault a chance to strike, and say whether it does."""
        if not standing.take_chance():
            return False
        standing.fault.struck += 1
        if standing.fault.struck == standing.fault.count:
            self.remove(standing.fault)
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
        for entry in event.get("price_changes") or event["changes"]:
            entry["price"] = BAD_PRICES.get(variant or "", {"not": ["a", "price"]})
    return json.dumps(event)
