"""What a strategy is, the three that ship, and how the configuration's names are loaded."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import lru_cache
from pkgutil import resolve_name
from typing import Any, Literal, NamedTuple, Protocol

from polybus.book import NO_ASK, MarketView
from polybus.book.money import LOT, ONE, exact, fee_per_share
from polybus.runtime.config import ConfigError
from polybus.strategy.ladder import Ladder, best_size, best_subset, crossed
from polybus.wire.market import Fee, Market
from polybus.wire.subjects import is_part


@dataclass(frozen=True)
class Proposal:
    """Buy `size` shares from each ladder. One share of each pays at least `payout` together."""

    ladders: Sequence[Ladder]
    size: Decimal
    payout: Decimal
    exhaustive: bool = False
    """One of the ladders' markets is certain to resolve to Yes."""

    @exact
    def __post_init__(self) -> None:
        tokens = {ladder.token for ladder in self.ladders}
        if not tokens or len(tokens) != len(self.ladders):
            raise ValueError("a proposal needs at least one ladder, and each token only once")
        if not isinstance(self.size, Decimal) or not isinstance(self.payout, Decimal):
            raise TypeError("size and payout must be Decimals")
        if not self.size.is_finite() or self.size <= 0 or self.size % LOT:
            raise ValueError(f"size {self.size} is not a positive multiple of {LOT}")
        if not 0 < self.payout <= len(tokens):
            raise ValueError(f"{len(tokens)} shares cannot pay {self.payout}")


class Strategy(Protocol):
    """One instance watches one neg-risk event, or one market. It reads no clock and does no I/O."""

    def screen(self, view: MarketView, usable: bool) -> bool:
        """Note a market's new best prices, record or status, and say whether the whole group is worth a `find`.

        A market that is not `usable` is not live, has no known fee, or has left. This is on the hot path.
        """

    def find(self, views: Mapping[str, MarketView]) -> Proposal | None:
        """The best trade among the group's usable markets, which are given by condition id."""


class StrategyKind(NamedTuple):
    """A strategy's class, and what the engine needs to know of it."""

    name: str
    scope: Literal["event", "market"]
    make: Callable[[], Strategy]
    needs_hash: bool = False
    """Nothing is announced unless every leg's book `verifies`."""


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
    """Screens by an integer sum, over the usable members, of what a share of each costs below a dollar."""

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


BUILT_IN: dict[str, type[Any]] = {kind.name: kind for kind in (NoBasket, YesBasket, Pair)}


def load_class(setting: str, path: str) -> tuple[type[Any], Any]:
    """Import a user's `module:Class` and make one, so that a mistake stops the start."""
    if ":" not in path:
        raise ConfigError(f"{setting}: {path!r} is not of the form module:Class")
    try:
        found = resolve_name(path)
        return found, found()
    except (Exception, SystemExit) as error:
        raise ConfigError(f"{setting}: cannot load {path!r}: {type(error).__name__}: {error}") from error


def load_strategies(names: Iterable[str]) -> list[StrategyKind]:
    """Raises `ConfigError`."""
    kinds: dict[str, StrategyKind] = {}
    for name in names:
        found = BUILT_IN.get(name) or _load_own(name)
        if found.name in kinds:
            raise ConfigError(f"strategies.enabled: two strategies are named {found.name!r}")
        kinds[found.name] = StrategyKind(found.name, found.scope, found, getattr(found, "needs_hash", False))
    return list(kinds.values())


def _load_own(path: str) -> type[Any]:
    if ":" not in path:
        raise ConfigError(f"strategies.enabled: unknown strategy {path!r}: use {', '.join(BUILT_IN)} or module:Class")
    found, _ = load_class("strategies.enabled", path)
    name = getattr(found, "name", None)
    if not isinstance(name, str) or not is_part(name) or name in BUILT_IN:
        raise ConfigError(f"strategies.enabled: {path} needs a `name` of its own, of letters, digits, _ and -")
    if getattr(found, "scope", None) not in ("event", "market"):
        raise ConfigError(f'strategies.enabled: {path} needs a `scope` of "event" or "market"')
    if not all(callable(getattr(found, method, None)) for method in ("screen", "find")):
        raise ConfigError(f"strategies.enabled: {path} needs the methods `screen` and `find`")
    return found
