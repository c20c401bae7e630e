"""The whole simulated venue, without I/O or a clock."""

import random
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

import msgspec

from polybus.runtime.config.sim import SimSettings
from polybus.sim.arbitrage import NegRiskPricer, Plant, PlantKind
from polybus.sim.book import ASK, BID, GONE, History, TrueState, parse_price, parse_size, state_of
from polybus.sim.catalogue import SimCatalogue, SimMarket
from polybus.sim.channel import Refusal
from polybus.sim.clob import SimClob
from polybus.sim.connection import Connection
from polybus.sim.faults import Fault, Faults, Kind, random_fault
from polybus.sim.gamma import SimGamma
from polybus.sim.http import RequestCounter
from polybus.sim.injector import Injector
from polybus.sim.lifecycle import MarketLifecycle
from polybus.sim.matching import MatchingEngine
from polybus.sim.orders import OrderEngine
from polybus.sim.prices import PriceChannel
from polybus.sim.timeline import Timeline
from polybus.sim.trading_api import TradingApi
from polybus.sim.traffic import MarketMaker, Traffic

MAX_FILLS = 1000


class Venue:
    """A seeded Polymarket. Time passes only in `advance`; everything else happens at the time last given.

    Wherever a market is asked for, its condition id, slug or either token will do. Bad arguments raise ValueError.
    """

    def __init__(self, settings: SimSettings, now_ms: float) -> None:
        self.settings = settings
        self._timeline = timeline = Timeline(now_ms)
        self._random = random.Random(f"venue {settings.seed}")
        self._catalogue = catalogue = SimCatalogue(settings, timeline.ms)
        self.faults = Faults(timeline)
        self._engine = engine = MatchingEngine(settings, timeline, catalogue, self.faults)
        self._traffic = Traffic(timeline, engine, random.Random(f"traffic {settings.seed}"), settings.rate)
        self._pricer = NegRiskPricer(timeline, engine, self._traffic)
        self.prices = PriceChannel(timeline, self.faults, settings.seed, settings.series)
        self._lifecycle = MarketLifecycle(
            settings, timeline, catalogue, engine, self._traffic, self._pricer, self.prices, self.faults
        )
        requests = RequestCounter(timeline, engine.channel.provocations)
        self.gamma = SimGamma(timeline, catalogue, engine, self.faults, requests)
        self.clob = SimClob(catalogue, engine, self.faults, requests)
        self.orders = OrderEngine(settings, timeline, engine, self.faults)
        self.trading = TradingApi(timeline, catalogue, engine, self.orders, self.faults)
        self._injector = Injector(
            timeline, self.faults, catalogue, engine, self._traffic, self._lifecycle, self.gamma, self.clob
        )

        self.markets = self._lifecycle.markets
        self.neg_risk_events = self._pricer.events
        self.planted = self._pricer.planted
        self.trades = engine.trades
        self.connections = engine.channel.connections
        self.dials = engine.channel.dials
        self.closes = engine.channel.closes
        self.provocations = engine.channel.provocations
        self.requests = requests.by_route

        self._lifecycle.begin()
        if settings.plant_every_secs:
            timeline.every(settings.plant_every_secs * 1000, self._plant_next)
        if settings.faults_per_min:
            self._schedule_chaos()

    # Time and sockets

    @property
    def now_ms(self) -> float:
        return self._timeline.now

    @property
    def next_event_ms(self) -> float:
        """When the venue next does anything of its own accord."""
        return self._timeline.next_due

    @property
    def next_due_ms(self) -> float:
        """The earlier of `next_event_ms` and the next frame that is due on any socket."""
        return min([self.next_event_ms, *(each.next_due_ms for each in self.connections.values())])

    def advance(self, now_ms: float, *, skip_to_ms: float = 0) -> None:
        """Let time pass. Ordinary traffic before `skip_to_ms` is left out, for a caller that has fallen behind."""
        self._traffic.resume_ms = skip_to_ms
        self._timeline.advance(now_ms)

    def connect(self) -> Connection | Refusal:
        return self._engine.channel.connect()

    # The truth

    @property
    def events(self) -> int:
        """Book events and trades so far."""
        return self._engine.events

    @property
    def opening_books(self) -> int:
        """How many opening books have been asked for."""
        return self._engine.channel.opening_books

    @property
    def history(self) -> History:
        if self._engine.history is None:
            raise ValueError("the venue keeps no history unless the setting `history` is on")
        return self._engine.history

    def market(self, name: str) -> SimMarket:
        """Any market in the catalogue, open or not."""
        return self._catalogue.market(name)

    def truth(self, market: str) -> TrueState:
        """A market's books now, stamped with their last change."""
        book = self._engine.book(self.market(market))
        if book is None:
            raise ValueError(f"market {market!r} has no book")
        return state_of(book)

    # Traffic

    @property
    def paused(self) -> bool:
        return self._traffic.paused

    def pause(self) -> None:
        """Stop traffic, churn, and automatic plants and faults. Series go on rolling."""
        self._traffic.paused = True

    def resume(self) -> None:
        self._traffic.paused = False

    def set_rate(self, rate: float | None, market: str | None = None) -> None:
        """Set the events a second that all markets share, or one market's own. None gives it back its share."""
        self._traffic.set_rate(rate, self._maker(market).book.market.id if market else None)

    def step(self, market: str) -> None:
        """Change a few of a market's orders now, even while paused."""
        maker, before = self._maker(market), self.events
        while self.events == before:
            maker.requote()

    def trade(self, market: str, fills: int = 1) -> None:
        """Trade against a best level now, even while paused. The fills differ only in their transaction hash."""
        if not 1 <= fills <= MAX_FILLS:
            raise ValueError(f"fills is from 1 to {MAX_FILLS}, not {fills}")
        self._maker(market).trade(fills)

    def set_levels(
        self,
        market: str,
        bids: Mapping[str, str] | None = None,
        asks: Mapping[str, str] | None = None,
        *,
        replace: bool = False,
    ) -> None:
        """Set levels of the first outcome in one burst. Size "0" deletes one, and those crossed are consumed.

        With `replace` all others go, and whole books follow the burst.
        """
        book = self._maker(market).book
        given = ((BID, bids or {}), (ASK, asks or {}))
        levels = [(side, parse_price(price), parse_size(size)) for side, each in given for price, size in each.items()]
        if replace:
            kept = {(side, price) for side, price, _ in levels}
            resting = {(side, price) for side in (BID, ASK) for price in book.sides[side]}
            for side, price in sorted(resting - kept):
                book.remove(side, price)
        for side, price, size in levels:
            if size == GONE:
                book.remove(side, price)
            else:
                book.place(side, price, size)
        self._engine.commit(book)
        if replace:
            self._engine.send_books(book)

    def change_tick(self, market: str, tick: str = "0.001") -> None:
        """Make a market's tick finer. It is in REST at once, and announced a moment later."""
        book, finer = self._maker(market).book, parse_price(tick)
        if finer == book.tick or book.tick % finer:
            raise ValueError(f"{tick} does not divide the market's tick into smaller ones")
        self._engine.change_tick(book, finer)

    # Markets and arbitrage

    def open_market(self, slug: str | None = None, question: str | None = None, end_ms: int | None = None) -> SimMarket:
        return self._lifecycle.open_market(slug, question, end_ms)

    def resolve(self, market: str, winner: int = 0) -> None:
        """Resolve a market to the outcome at index `winner`. A neg-risk event resolves whole."""
        if winner not in (0, 1):
            raise ValueError(f"winner is 0 or 1, not {winner}")
        self._lifecycle.resolve(self._maker(market).book.market, winner)

    def plant(
        self,
        kind: PlantKind = "no_basket",
        event: str | None = None,
        secs: float | None = None,
        edge: float = 0.03,
        shares: str = "200",
    ) -> Plant:
        """Plant a basket that earns at least `edge` a share after fees, in the event with this slug or any."""
        if event is not None and event not in self.neg_risk_events:
            raise ValueError(f"no open neg-risk event is called {event!r}")
        chosen = self.neg_risk_events[event] if event else None
        return self._pricer.plant(kind, chosen, self.settings.plant_secs if secs is None else secs, edge, shares)

    # Wallets

    def transfer(self, wallet: str, amount: str, token: str | None = None) -> None:
        """Add cash or a token's shares to a wallet, or with a negative amount take them out."""
        if (held := self.orders.wallets.get(wallet.lower())) is None:
            raise ValueError(f"no key has the wallet {wallet!r}")
        change = Decimal(parse_size(amount.removeprefix("-"))) * (-1 if amount.startswith("-") else 1)
        if token:
            held.shares[token] += change
        else:
            held.cash += change

    # Faults

    def inject(self, kind: Kind, **fields: Any) -> Fault:
        """Start a fault. The keywords are the fields of `Fault`."""
        fault = msgspec.convert({"kind": kind, **fields}, Fault)
        self._injector.start(fault)
        return fault

    def heal(self, fault: Fault | int | None = None) -> None:
        """End one active fault, given itself or its id, or end all of them and every silence."""
        self._injector.heal(fault)

    def _maker(self, name: str) -> MarketMaker:
        return self._traffic.maker(self.market(name))

    def _plant_next(self) -> None:
        if not self.paused:
            self._pricer.plant_next(self.settings.plant_secs)

    def _schedule_chaos(self) -> None:
        def start_one() -> None:
            self._schedule_chaos()
            if not self.paused:
                self._injector.start(random_fault(self._random, list(self.connections), list(self.markets)))

        self._timeline.after(self._random.expovariate(self.settings.faults_per_min / 60_000), start_one)
