"""Everything the venue lists: events, markets and their ids, with a long tail that is generated when asked for."""

import hashlib
import itertools
import re
from collections import deque
from dataclasses import dataclass, field
from decimal import Decimal
from typing import NamedTuple

from polybus.runtime.config.sim import SimSettings

DAY_MS = 86_400_000


class Tag(NamedTuple):
    """A topic, with the taker fee rate of its markets (None for no fees)."""

    id: int
    label: str
    fee_rate: float | None


TAGS = (Tag(84, "Weather", 0.05), Tag(74, "Science", None), Tag(1, "Sports", 0.03), Tag(120, "Finance", 0.04))
SPORTS = TAGS[2]
CRYPTO = Tag(21, "Crypto", 0.07)


@dataclass(slots=True, eq=False)
class SimEvent:
    """A group of markets. In a neg-risk one, at most one of them wins."""

    number: int
    slug: str
    title: str
    tag: Tag
    end_ms: int
    neg_risk_id: str | None = None
    augmented: bool = False
    series: str | None = None
    start_ms: int | None = None
    game_start_ms: int | None = None
    """When the books of its markets are cleared."""
    price_to_beat: Decimal | None = None
    final_price: Decimal | None = None
    markets: list["SimMarket"] = field(default_factory=list, repr=False)
    placeholders: list["SimMarket"] = field(default_factory=list, repr=False)

    @property
    def volume_24h(self) -> float:
        return sum(market.volume_24h for market in self.markets)

    @property
    def liquidity(self) -> float:
        return sum(market.liquidity for market in self.markets)

    @property
    def closed(self) -> bool:
        return all(market.closed for market in self.markets)

    @property
    def version(self) -> str:
        return self.markets[0].version


@dataclass(slots=True, eq=False)
class SimMarket:
    """One market. `id` is its condition id, and `tokens` is aligned with `outcomes`."""

    number: int
    id: str
    tokens: tuple[str, str]
    slug: str
    question: str
    event: SimEvent = field(repr=False)
    outcomes: tuple[str, str] = ("Yes", "No")
    title: str = ""
    version: str = "v1"
    volume_24h: float = 0
    liquidity: float = 0
    listed_ms: int = 0
    placeholder: bool = False
    winner: int | None = None
    closed: bool = False
    closed_quietly: bool = False

    @property
    def gamma_id(self) -> str:
        """Gamma leaves out the `00` in which a `v2` id ends on the socket."""
        return self.id[:-2] if self.version == "v2" else self.id

    @property
    def neg_risk(self) -> bool:
        return self.event.neg_risk_id is not None

    @property
    def end_ms(self) -> int:
        return self.event.end_ms

    @property
    def tag(self) -> Tag:
        return self.event.tag


# Each id but a `v2` one ends in its market's number, so a market that is generated on demand can be found from it.


def condition_id(seed: int, number: int) -> str:
    return f"0x{digest(seed, 'market', number)[:56]}{number:08x}"


def v2_condition_id(seed: int, number: int) -> str:
    """As at the venue, bits 40 to 103 are zero. The SDK tells a `v2` token by them."""
    return f"0x01{digest(seed, 'market', number)[:36]}{0:016x}{number:08x}00"


def token_id(seed: int, number: int, index: int) -> str:
    return str(int(f"{digest(seed, 'token', number, index)[:56]}{number:08x}", 16))


def number_in(name: str) -> int | None:
    """The market number that a condition id, token id or numbered slug would have."""
    if re.fullmatch(r"0x[0-9a-f]{64}", name):
        return int(name[-8:], 16)
    if digits := re.search(r"(?:^|-)([0-9]{1,78})$", name):
        return int(digits[1]) & 0xFFFFFFFF
    return None


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def slugify(text: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", text.lower()).strip("-")


def add_market(
    event: SimEvent, seed: int, number: int, question: str, slug: str, *, placeholder: bool = False
) -> SimMarket:
    """Make a market and put it in its event."""
    tokens = token_id(seed, number, 0), token_id(seed, number, 1)
    market = SimMarket(number, condition_id(seed, number), tokens, slug, question, event, placeholder=placeholder)
    (event.placeholders if placeholder else event.markets).append(market)
    return market


# Questions are about places that do not exist. The two lengths share no factor, so 119 consecutive places all differ.
_STARTS = (
    *("Ember", "Quill", "Frost", "Lumen", "Zephyr", "Cinder", "Opal", "Nimbus", "Sable", "Gale"),
    *("Umber", "Vesper", "Cobalt", "Juniper", "Onyx", "Saffron", "Tundra"),
)
_ENDS = ("haven", "mere", "wick", "fell", "holm", "reach", "spire")

# One row for each of `TAGS`.
_QUESTIONS = (
    (
        "Will it snow in {} this month?",
        "Will {} have its wettest week on record?",
        "Will fog close the harbour at {} for a whole day?",
    ),
    (
        "Will the {} Observatory find a new comet?",
        "Will the {} lunar rover launch on time?",
        "Will the {} fusion reactor run for an hour?",
    ),
    (
        "Will {} Rovers finish the season unbeaten?",
        "Will the {} Marathon record fall this year?",
        "Will {} Athletic be promoted?",
    ),
    (
        "Will the Bank of {} cut rates at its next meeting?",
        "Will {} Airships go public this year?",
        "Will the {} 50 index close at a record high?",
    ),
)

_CONTESTS = ("Airship Cup", "Glacier Regatta", "Robot Chess League", "Kite Championship", "Lighthouse Relay")


def _place(index: int) -> str:
    return _STARTS[index % len(_STARTS)] + _ENDS[index % len(_ENDS)]


def _question(index: int) -> str:
    """A question that suits the tag `TAGS[index % len(TAGS)]`."""
    forms = _QUESTIONS[index % len(TAGS)]
    return forms[index // len(TAGS) % len(forms)].format(_place(index))


def _contest(index: int) -> str:
    edition = index // len(_CONTESTS)
    return _CONTESTS[index % len(_CONTESTS)] + (f" {edition + 1}" if edition else "")


FIRST_NUMBER = 500_000
FIRST_TAIL_NUMBER = 100_000_000
CLOSED_KEPT = 2000


class Tail:
    """Markets that never trade, as a function of their number.

    Volume and liquidity fall and the end date rises with the number, so every order and every range
    filter is a slice of `numbers`.
    """

    def __init__(self, seed: int, size: int, now_ms: int) -> None:
        self.numbers = range(FIRST_TAIL_NUMBER, FIRST_TAIL_NUMBER + size)
        self._seed = seed
        self._start_ms = now_ms

    def figure(self, name: str, number: int) -> float:
        """The `number`, `volume_24h`, `liquidity` or `end_ms` of a market, without making the market."""
        share = (number - FIRST_TAIL_NUMBER) / len(self.numbers)
        if name == "volume_24h":
            return 900 * max(0.0, 1 - share / 0.08)
        if name == "liquidity":
            return 450 * (1 - share)
        if name == "end_ms":
            return self._start_ms + DAY_MS + int(share * 365 * DAY_MS)
        return number

    def market(self, number: int) -> SimMarket:
        question = _question(number)
        slug = f"{slugify(question)}-{number}"
        event = SimEvent(number, slug, question, TAGS[number % len(TAGS)], int(self.figure("end_ms", number)))
        market = add_market(event, self._seed, number, question, slug)
        market.volume_24h = self.figure("volume_24h", number)
        market.liquidity = self.figure("liquidity", number)
        market.listed_ms = max(0, self._start_ms - DAY_MS)
        return market


class SimCatalogue:
    """Makes markets and finds them by any of their names. `revision` changes whenever a listing does."""

    def __init__(self, settings: SimSettings, now_ms: int) -> None:
        self.seed = settings.seed
        self.tail = Tail(settings.seed, settings.catalogue, now_ms)
        self.events: dict[str, SimEvent] = {}
        self.revision = 0
        self._settings = settings
        self._by_name: dict[str, SimMarket] = {}
        self._closed: deque[SimEvent] = deque()
        self._numbers = itertools.count(FIRST_NUMBER)
        self._singles = itertools.count()
        self._neg_risk_events = itertools.count()
        self._ranks = itertools.count()

    def find(self, name: str) -> SimMarket | None:
        """The market with this condition id, token id, slug or Gamma id."""
        if market := self._by_name.get(name):
            return market
        number = number_in(name)
        if number is not None and number in self.tail.numbers:
            market = self.tail.market(number)
            if name in _names(market):
                return market
        return None

    def market(self, name: str) -> SimMarket:
        """As `find`, but an unknown name raises ValueError."""
        if (market := self.find(name)) is None:
            raise ValueError(f"no market is called {name!r}")
        return market

    def next_number(self) -> int:
        return next(self._numbers)

    def add(self, event: SimEvent) -> None:
        self.events[event.slug] = event
        for market in event.markets + event.placeholders:
            self._by_name.update(dict.fromkeys(_names(market), market))
        self.revision += 1

    def close(self, event: SimEvent) -> None:
        """Show a resolved event as closed, and forget the oldest closed one if there are too many."""
        for market in event.markets + event.placeholders:
            market.closed = True
        self._closed.append(event)
        if len(self._closed) > CLOSED_KEPT:
            oldest = self._closed.popleft()
            self.events.pop(oldest.slug, None)
            for market in oldest.markets + oldest.placeholders:
                for name in _names(market):
                    self._by_name.pop(name, None)
        self.revision += 1

    def single(self, now_ms: int, slug: str | None = None, question: str | None = None) -> SimEvent:
        """A new event of one market, not yet listed."""
        if slug is not None and (self.find(slug) or slug in self.events):
            raise ValueError(f"the slug {slug!r} is taken")
        index, number = next(self._singles), self.next_number()
        theme = index + self.seed
        question = question or _question(theme)
        slug = slug or f"{slugify(question)}-{number}"
        event = SimEvent(number, slug, question, TAGS[theme % len(TAGS)], now_ms + (3 + index * 37 % 200) * DAY_MS)
        market = add_market(event, self.seed, number, question, slug)
        self._rank(market)
        if index % 7 == 5:
            market.outcomes = ("No", "Yes")
        if self._settings.v2_every and (index + 1) % self._settings.v2_every == 0:
            market.version, market.id = "v2", v2_condition_id(self.seed, number)
            market.tokens = str(int(market.id, 16)), str(int(market.id, 16) + 1)
        return event

    def neg_risk_event(self, now_ms: int) -> SimEvent:
        """A new neg-risk event, not yet listed. The second of every three is augmented."""
        index = next(self._neg_risk_events)
        name, size = _contest(index), self._settings.event_size
        augmented = index % 3 == 1
        teams = [_place(self.seed + index * 11 + member) for member in range(size)]
        teams += ["Team A", "Team B"] if augmented else []
        numbers = [self.next_number() for _ in teams]
        event = SimEvent(numbers[0], slugify(f"{name} winner"), f"{name} winner", SPORTS, now_ms + 45 * DAY_MS)
        event.neg_risk_id = f"0x{digest(self.seed, 'event', event.number)[:62]}00"
        event.augmented = augmented
        for member, (team, number) in enumerate(zip(teams, numbers, strict=True)):
            question = f"Will {team} win the {name}?"
            market = add_market(event, self.seed, number, question, slugify(question), placeholder=member >= size)
            market.title = team
        for market in event.markets:
            self._rank(market)
        return event

    def _rank(self, market: SimMarket) -> None:
        """Give a market a little less volume than the one before, and always enough for the default filter."""
        market.volume_24h = round(2000 + 900_000 / (next(self._ranks) + 1) ** 0.8, 4)
        market.liquidity = round(1000 + market.volume_24h / 5, 4)


def _names(market: SimMarket) -> tuple[str, ...]:
    return market.id, market.gamma_id, market.slug, str(market.number), *market.tokens
