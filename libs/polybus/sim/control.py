"""The routes under /sim/, through which another process reads the truth and steers the venue."""

from collections.abc import Callable
from typing import Any

import msgspec

from polybus.sim import reply
from polybus.sim.arbitrage import PlantKind
from polybus.sim.faults import Fault
from polybus.sim.listing import Market
from polybus.sim.reply import Reply
from polybus.sim.truth import State
from polybus.sim.venue import Venue


class _Arguments(msgspec.Struct, forbid_unknown_fields=True):
    """The arguments of the `Venue` method that an action calls."""


class _OneMarket(_Arguments):
    market: str


class _Trade(_OneMarket):
    fills: int = 1


class _SetRate(_Arguments):
    rate: float | None
    market: str | None = None


class _SetLevels(_OneMarket):
    bids: dict[str, str] | None = None
    asks: dict[str, str] | None = None
    replace: bool = False


class _ChangeTick(_OneMarket):
    tick: str = "0.001"


class _OpenMarket(_Arguments):
    slug: str | None = None
    question: str | None = None
    end_ms: int | None = None


class _Resolve(_OneMarket):
    winner: int = 0


class _Plant(_Arguments):
    kind: PlantKind = "no_basket"
    event: str | None = None
    secs: float | None = None
    edge: float = 0.03
    shares: str = "200"


class _Heal(_Arguments):
    fault: int | None = None


_ACTIONS: dict[str, type[msgspec.Struct]] = {
    "pause": _Arguments,
    "resume": _Arguments,
    "set_rate": _SetRate,
    "step": _OneMarket,
    "trade": _Trade,
    "set_levels": _SetLevels,
    "change_tick": _ChangeTick,
    "open_market": _OpenMarket,
    "resolve": _Resolve,
    "plant": _Plant,
    "inject": Fault,
    "heal": _Heal,
}


def act(venue: Venue, name: str, body: bytes) -> Reply:
    """Call the venue's method of this name, with the members of a JSON object as its arguments."""
    if name not in _ACTIONS:
        return reply.error(404, f"no action is called {name!r}; there are {', '.join(_ACTIONS)}")
    try:
        arguments = msgspec.json.decode(body or b"{}", type=_ACTIONS[name])
        result = getattr(venue, name)(**msgspec.structs.asdict(arguments))
    except (ValueError, msgspec.DecodeError) as problem:
        return reply.error(400, str(problem))
    return reply.ok(_market(result) if isinstance(result, Market) else result or {})


def look(venue: Venue, name: str, markets: list[str]) -> Reply:
    """One view of the venue, for the given markets or else for all."""
    if name not in _VIEWS:
        return reply.error(404, f"no view is called {name!r}; there are {', '.join(_VIEWS)}")
    try:
        return reply.ok(_VIEWS[name](venue, [venue.market(market).id for market in markets]))
    except ValueError as problem:
        return reply.error(400, str(problem))


def _market(market: Market) -> dict[str, Any]:
    return {
        "market": market.id,
        "slug": market.slug,
        "question": market.question,
        "tokens": market.tokens,
        "outcomes": market.outcomes,
        "version": market.version,
        "event": market.event.slug,
        "neg_risk": market.neg_risk,
        "augmented": market.event.augmented,
        "series": market.event.series,
    }


def _state(state: State) -> dict[str, Any]:
    books = {token: depth._asdict() for token, depth in state.books.items()}
    return {"ms": state.ms, "settled": state.settled, "books": books}


def _sockets(venue: Venue, _: list[str]) -> list[dict[str, Any]]:
    fields = ("id", "opened_ms", "custom", "pings", "sent", "backlog")
    return [
        {name: getattr(each, name) for name in fields} | {"tokens": sorted(each.tokens)}
        for each in venue.connections.values()
    ]


def _stats(venue: Venue, _: list[str]) -> dict[str, Any]:
    return {**summary(venue), "dials": list(venue.dials), "closes": list(venue.closes), "faults": list(venue.faults)}


def summary(venue: Venue) -> dict[str, Any]:
    """Counts that stay small however long the venue runs."""
    return {
        "now_ms": int(venue.now_ms),
        "paused": venue.paused,
        "markets": len(venue.markets),
        "sockets": len(venue.connections),
        "events": venue.events,
        "opening_books": venue.opening_books,
        "requests": dict(venue.requests),
        "provocations": dict(venue.provocations),
        "injected": dict(venue.faults.injected),
    }


_VIEWS: dict[str, Callable[[Venue, list[str]], object]] = {
    "markets": lambda venue, ids: [_market(venue.market(each)) for each in ids or venue.markets],
    "books": lambda venue, ids: {each: _state(venue.truth(each)) for each in ids or venue.markets},
    "history": lambda venue, ids: {
        each: list(map(_state, venue.history.states(each))) for each in ids or venue.markets
    },
    "trades": lambda venue, ids: [trade for trade in venue.trades if not ids or trade.market in ids],
    "planted": lambda venue, _: list(venue.planted),
    "sockets": _sockets,
    "stats": _stats,
}
