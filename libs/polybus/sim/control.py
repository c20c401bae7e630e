"""The routes under /sim/, through which another process reads the venue's true state and controls it."""

import inspect
from collections.abc import Callable
from typing import Any

import msgspec

from polybus.sim import http
from polybus.sim.book import TrueState
from polybus.sim.catalogue import SimMarket
from polybus.sim.faults import Fault
from polybus.sim.http import Reply
from polybus.sim.venue import Venue


def _arguments(method: Callable[..., object]) -> type[msgspec.Struct]:
    """A struct with the parameters of a `Venue` method."""
    _, *parameters = inspect.signature(method).parameters.values()
    fields = [(p.name, p.annotation, msgspec.NODEFAULT if p.default is p.empty else p.default) for p in parameters]
    return msgspec.defstruct(method.__name__, fields, forbid_unknown_fields=True)


class _Heal(msgspec.Struct, forbid_unknown_fields=True):
    fault: int | None = None


_METHODS = (
    "pause",
    "resume",
    "set_rate",
    "step",
    "trade",
    "set_levels",
    "change_tick",
    "open_market",
    "resolve",
    "plant",
    "start_game",
    "transfer",
    "trade_by_hand",
    "merge_by_hand",
    "split_by_hand",
    "redeem_by_hand",
    "set_auto_redeem",
)
_ACTIONS = {**{name: _arguments(getattr(Venue, name)) for name in _METHODS}, "inject": Fault, "heal": _Heal}


def act(venue: Venue, name: str, body: bytes) -> Reply:
    """Call the venue's method of this name, with the members of a JSON object as its arguments."""
    if name not in _ACTIONS:
        return http.error(404, f"no action is called {name!r}; there are {', '.join(_ACTIONS)}")
    try:
        arguments = msgspec.json.decode(body or b"{}", type=_ACTIONS[name])
        result = getattr(venue, name)(**msgspec.structs.asdict(arguments))
    except ValueError as problem:
        return http.error(400, str(problem))
    return http.ok(_market(result) if isinstance(result, SimMarket) else result or {})


def look(venue: Venue, name: str, markets: list[str]) -> Reply:
    """One view of the venue, for the given markets or else for all."""
    if name not in _VIEWS:
        return http.error(404, f"no view is called {name!r}; there are {', '.join(_VIEWS)}")
    try:
        return http.ok(_VIEWS[name](venue, [venue.market(market).id for market in markets]))
    except ValueError as problem:
        return http.error(400, str(problem))


def _market(market: SimMarket) -> dict[str, Any]:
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


def _state(state: TrueState) -> dict[str, Any]:
    books = {token: depth._asdict() for token, depth in state.books.items()}
    return {"ms": state.ms, "settled": state.settled, "books": books}


def _sockets(venue: Venue, _: list[str]) -> list[dict[str, Any]]:
    fields = ("id", "opened_ms", "custom", "pings", "sent", "backlog")
    return [
        {name: getattr(each, name) for name in fields} | {"tokens": sorted(each.tokens)}
        for each in venue.connections.values()
    ]


def _wallets(venue: Venue, _: list[str]) -> dict[str, Any]:
    orders, relayer = venue.orders, venue.relayer
    return {
        wallet.address: {
            "cash": wallet.cash,
            "shares": {token: size for token, size in wallet.shares.items() if size},
            "orders": [
                order.json() | {"posts": orders.posts[order.id], "received_ms": order.received_ms}
                for order in orders.orders.values()
                if order.wallet is wallet
            ],
            "trades": [trade.json for trade in wallet.trades],
            "nonce": relayer.nonce(wallet),
            "transactions": [relayer.json(each) for each in relayer.transactions.values() if each.wallet is wallet],
            "executed": venue.chain.totals(wallet),
        }
        for wallet in orders.wallets.values()
    }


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
    "wallets": _wallets,
    "stats": _stats,
}
