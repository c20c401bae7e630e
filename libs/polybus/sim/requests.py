"""A user's HTTP request, and the faults that it can meet on its way in or out."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import msgspec

from polybus.sim import http
from polybus.sim.faults import REQUEST_ERRORS, Faults, Kind
from polybus.sim.http import Reply
from polybus.sim.timeline import Timeline
from polybus.sim.wallets import OrderRefused

MALFORMED = (msgspec.DecodeError, ValueError, LookupError, TypeError, ArithmeticError, RecursionError)
"""What reading a malformed request can raise."""
Respond = Callable[[Reply], None]


class Request(NamedTuple):
    method: str
    path: str
    """As the SDK signs it: without `/clob` or the query."""
    query: Mapping[str, str]
    headers: Mapping[str, str]
    body: bytes
    received_ms: float


def route_with_faults(
    timeline: Timeline,
    faults: Faults,
    kind: Kind | None,
    route: Callable[[Request, Respond], None],
    request: Request,
    respond: Respond,
) -> None:
    """Give the request to `route`, unless a fault of this kind loses or delays it, or spoils its reply."""
    active = faults.trigger_variant(kind, REQUEST_ERRORS) if kind else None
    variant = active and (active.fault.variant or "lose_reply")
    delay_ms = active.fault.ms if active else 0

    def spoil(reply: Reply) -> None:
        spoiled = {"garble": http.ok({"success": True}), "bad_gateway": http.failure(502)}
        timeline.after(delay_ms, lambda: respond(spoiled.get(variant or "", http.failure(http.RESET))))

    if variant is None:
        route(request, respond)
    elif variant == "slow":
        timeline.after(delay_ms, lambda: route(request, respond))
    elif variant == "late":
        respond(http.failure(http.RESET))
        timeline.after(delay_ms, lambda: route(request, lambda _: None))
    elif variant == "lose_request":
        spoil(http.failure(http.RESET))
    else:
        route(request, spoil)


def refusal_reply(refusal: OrderRefused) -> Reply:
    return Reply(refusal.status, msgspec.json.encode(refusal.body))
