"""Works out what to cancel and what to place, so that a market's resting orders equal a quote. There is no I/O here."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from typing import NamedTuple

from msgspec.structs import replace

from polybus.book.money import LOT, ZERO, round_down
from polybus.wire.accounts import Order, OrderTerms, Side

Direction = tuple[str, Side]
"""A token, and whether it is bought or sold."""
DirectionAndPrice = tuple[str, Side, Decimal]


class QuotePlan(NamedTuple):
    cancel: list[Order]
    place: list[OrderTerms]
    waiting: list[OrderTerms]
    """What is missing, and can be placed only once other orders have ended."""

    @property
    def is_empty(self) -> bool:
        return not (self.cancel or self.place or self.waiting)


def direction_of(order: Order | OrderTerms) -> Direction:
    return order.token, order.side


def plan_quote(
    wanted: Sequence[OrderTerms],
    resting: Iterable[Order],
    may_fill: Iterable[Order],
    min_size: Decimal,
    filled: Mapping[Direction, Decimal],
) -> QuotePlan:
    """`resting` are the market's open orders, oldest first, and `may_fill` its ended ones that could yet have a fill.

    `filled` has the shares that have filled since the quote was given. Nothing is placed that could take those, and all
    that can still fill in the same direction, past what the quote asks for.
    """
    missing = _by_level(wanted)
    room = defaultdict[Direction, Decimal](Decimal)
    for terms in missing.values():
        room[direction_of(terms)] += terms.size or ZERO
    for direction, size in filled.items():
        room[direction] -= size
    for order in may_fill:
        room[direction_of(order)] -= order.remaining

    cancel, kept = [], set[DirectionAndPrice]()
    for order in resting:
        room[direction_of(order)] -= order.remaining
        if order.cancel_requested:
            continue
        level = _level_of(order)
        match = missing.get(level)
        if match and match.size and order.remaining <= match.size:
            missing[level] = replace(match, size=match.size - order.remaining)
            kept.add(level)
        else:
            cancel.append(order)

    place, waiting = [], []
    for level, terms in missing.items():
        size = round_down(terms.size or ZERO, LOT)
        if level in kept and size < max(min_size, LOT):  # too little has filled for an order to top it up
            continue
        if size <= room[direction_of(terms)]:
            room[direction_of(terms)] -= size
            place.append(replace(terms, size=size))
        else:
            waiting.append(replace(terms, size=size))
    return QuotePlan(cancel, place, waiting)


def _by_level(wanted: Sequence[OrderTerms]) -> dict[DirectionAndPrice, OrderTerms]:
    """Orders at one price are added up. One for no shares stands for none."""
    levels: dict[DirectionAndPrice, OrderTerms] = {}
    sizes = defaultdict[DirectionAndPrice, Decimal](Decimal)
    for terms in wanted:
        sizes[_level_of(terms)] += terms.size or ZERO
        if size := sizes[_level_of(terms)]:
            levels[_level_of(terms)] = replace(terms, size=size)
    return levels


def _level_of(order: Order | OrderTerms) -> DirectionAndPrice:
    return order.token, order.side, order.price
