"""Everything the venue lists: the markets that trade, and a long tail that is generated when asked for."""

import itertools
from collections import deque

from polybus.runtime.config.sim import SimSettings
from polybus.sim import names
from polybus.sim.listing import (
    DAY_MS,
    SPORTS,
    TAGS,
    Event,
    Market,
    add_market,
    digest,
    number_in,
    slugify,
    v2_condition_id,
)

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

    def market(self, number: int) -> Market:
        question = names.question(number)
        slug = f"{slugify(question)}-{number}"
        event = Event(number, slug, question, TAGS[number % len(TAGS)], int(self.figure("end_ms", number)))
        market = add_market(event, self._seed, number, question, slug)
        market.volume_24h = self.figure("volume_24h", number)
        market.liquidity = self.figure("liquidity", number)
        market.listed_ms = max(0, self._start_ms - DAY_MS)
        return market


class Catalogue:
    """Makes markets and finds them by any of their names. `revision` changes whenever a listing does."""

    def __init__(self, settings: SimSettings, now_ms: int) -> None:
        self.seed = settings.seed
        self.tail = Tail(settings.seed, settings.catalogue, now_ms)
        self.events: dict[str, Event] = {}
        self.revision = 0
        self._settings = settings
        self._by_name: dict[str, Market] = {}
        self._closed: deque[Event] = deque()
        self._numbers = itertools.count(FIRST_NUMBER)
        self._singles = itertools.count()
        self._contests = itertools.count()
        self._ranks = itertools.count()

    def find(self, name: str) -> Market | None:
        """The market with this condition id, token id, slug or Gamma id."""
        if market := self._by_name.get(name):
            return market
        number = number_in(name)
        if number is not None and number in self.tail.numbers:
            market = self.tail.market(number)
            if name in _names(market):
                return market
        return None

    def market(self, name: str) -> Market:
        """As `find`, but an unknown name raises ValueError."""
        if (market := self.find(name)) is None:
            raise ValueError(f"no market is called {name!r}")
        return market

    def find_event(self, name: str) -> Event | None:
        """The event with this slug or Gamma id."""
        if event := self.events.get(name):
            return event
        market = self.find(name)
        return market.event if market and name in (market.event.slug, str(market.event.number)) else None

    def next_number(self) -> int:
        return next(self._numbers)

    def add(self, event: Event) -> None:
        self.events[event.slug] = event
        for market in event.markets + event.placeholders:
            self._by_name.update(dict.fromkeys(_names(market), market))
        self.revision += 1

    def close(self, event: Event) -> None:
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

    def single(self, now_ms: int, slug: str | None = None, question: str | None = None) -> Event:
        """A new event of one market, not yet listed."""
        if slug is not None and (self.find(slug) or slug in self.events):
            raise ValueError(f"the slug {slug!r} is taken")
        index, number = next(self._singles), self.next_number()
        theme = index + self.seed
        question = question or names.question(theme)
        slug = slug or f"{slugify(question)}-{number}"
        event = Event(number, slug, question, TAGS[theme % len(TAGS)], now_ms + (3 + index * 37 % 200) * DAY_MS)
        market = add_market(event, self.seed, number, question, slug)
        self._rank(market)
        if index % 7 == 5:
            market.outcomes = ("No", "Yes")
        if self._settings.v2_every and (index + 1) % self._settings.v2_every == 0:
            market.version, market.id = "v2", v2_condition_id(self.seed, number)
        return event

    def contest(self, now_ms: int) -> Event:
        """A new neg-risk event, not yet listed. The second of every three is augmented."""
        index = next(self._contests)
        name, size = names.contest(index), self._settings.event_size
        augmented = index % 3 == 1
        teams = [names.place(self.seed + index * 11 + member) for member in range(size)]
        teams += ["Team A", "Team B"] if augmented else []
        numbers = [self.next_number() for _ in teams]
        event = Event(numbers[0], slugify(f"{name} winner"), f"{name} winner", SPORTS, now_ms + 45 * DAY_MS)
        event.neg_risk_id = f"0x{digest(self.seed, 'event', event.number)[:62]}00"
        event.augmented = augmented
        for member, (team, number) in enumerate(zip(teams, numbers, strict=True)):
            question = f"Will {team} win the {name}?"
            market = add_market(event, self.seed, number, question, slugify(question), placeholder=member >= size)
            market.title = team
        for market in event.markets:
            self._rank(market)
        return event

    def _rank(self, market: Market) -> None:
        """Give a market a little less volume than the one before, and always enough for the default filter."""
        market.volume_24h = round(2000 + 900_000 / (next(self._ranks) + 1) ** 0.8, 4)
        market.liquidity = round(1000 + market.volume_24h / 5, 4)


def _names(market: Market) -> tuple[str, ...]:
    return market.id, market.gamma_id, market.slug, str(market.number), *market.tokens
