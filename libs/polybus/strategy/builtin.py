"""The three strategies that ship. Each screens with integer sums that one changed market updates."""

from collections.abc import Mapping
from decimal import Decimal
from functools import lru_cache

from polybus.book import NO_ASK, MarketView
from polybus.strategy.ladder import Ladder, best_size, best_subset, crossed
from polybus.strategy.money import ONE, exact, fee_per_share
from polybus.strategy.protocol import Proposal
from polybus.wire.market import Fee, Market

_DOLLAR = 10**12
_MAX_PRICES = 4096


class _UnitCosts(dict[str, int]):
    """A best ask to its cost with the fee, at most a dollar. It is rounded down, so that a screen misses nothing."""

    def __init__(self, fee: Fee | None) -> None:
        self._fee = fee

    @exact
    def __missing__(self, ask: str) -> int:
        if len(self) >= _MAX_PRICES:
            self.clear()
        cost = ONE if ask == NO_ASK or self._fee is None else Decimal(ask) + fee_per_share(self._fee, Decimal(ask))
        self[ask] = units = min(int(cost * _DOLLAR), _DOLLAR)
        return units


_unit_costs = lru_cache(maxsize=64)(_UnitCosts)


class _Member:
    """One outcome of a neg-risk market, and its part in a screen's sum."""

    __slots__ = ("costs", "part", "record", "token")

    def __init__(self, record: Market, outcome: str) -> None:
        tokens = {outcome.name.lower(): outcome.token for outcome in record.outcomes}
        self.record, self.costs, self.part = record, _unit_costs(record.fee), 0
        self.token = tokens[outcome] if tokens.keys() == {"yes", "no"} else None


class _Basket:
    """Keeps the usable members, and the sum of what a share of each costs below a dollar."""

    scope = "event"
    _outcome: str

    def __init__(self) -> None:
        self._members: dict[str, _Member] = {}
        self._discount = 0

    def screen(self, view: MarketView, usable: bool) -> bool:
        record = view.record
        member = self._members.get(record.market)
        if member is None or member.record is not record or not usable:
            member = self._replace(record, usable)
        if member is not None and member.token is not None:
            part = _DOLLAR - member.costs[view.books[member.token].best_ask]
            self._discount += part - member.part
            member.part = part
        return self._discount > self._needed

    def _replace(self, record: Market, usable: bool) -> _Member | None:
        if old := self._members.pop(record.market, None):
            self._discount -= old.part
        if usable:
            self._members[record.market] = _Member(record, self._outcome)
        self._needed = self._least_discount()
        return self._members.get(record.market)

    def _least_discount(self) -> int:
        raise NotImplementedError

    def _ladders(self, views: Mapping[str, MarketView]) -> list[Ladder]:
        members = ((views[market], self._members[market].token) for market in sorted(views))
        return [Ladder(view, token) for view, token in members if token is not None and not crossed(view)]


class NoBasket(_Basket):
    """At most one member wins, so No on any k of them pays at least k - 1."""

    name = "no_basket"
    _outcome = "no"

    def _least_discount(self) -> int:
        return _DOLLAR

    def find(self, views: Mapping[str, MarketView]) -> Proposal | None:
        size, ladders = best_subset(self._ladders(views))
        return Proposal(ladders, size, Decimal(len(ladders) - 1)) if ladders else None


class YesBasket(_Basket):
    """Yes on every member pays 1, but only if every possible winner is among them."""

    name = "yes_basket"
    _outcome = "yes"

    def _least_discount(self) -> int:
        count = len(self._members)
        complete = all(
            member.token and (basket := member.record.basket) and basket.complete and basket.size == count
            for member in self._members.values()
        )
        return _DOLLAR * (count - 1 if complete and count > 1 else count)  # the second cannot be exceeded

    def find(self, views: Mapping[str, MarketView]) -> Proposal | None:
        ladders = self._ladders(views)
        size = best_size(ladders) if len(ladders) == len(self._members) else None
        return Proposal(ladders, size, ONE, exhaustive=True) if size else None


class Pair:
    """Both outcomes of one market pay 1. The venue mirrors their books, so mostly this finds a wrong book."""

    name = "pair"
    scope = "market"
    needs_hash = True

    def __init__(self) -> None:
        self._record: Market | None = None

    def screen(self, view: MarketView, usable: bool) -> bool:
        if not usable or len(books := view.books) != 2:
            return False
        if view.record is not self._record:
            self._record, self._costs = view.record, _unit_costs(view.record.fee)
        first, second = books.values()
        return self._costs[first.best_ask] + self._costs[second.best_ask] < _DOLLAR

    def find(self, views: Mapping[str, MarketView]) -> Proposal | None:
        (view,) = views.values()
        ladders = [Ladder(view, token) for token in view.record.tokens]
        size = best_size(ladders)
        return Proposal(ladders, size, ONE) if size else None
