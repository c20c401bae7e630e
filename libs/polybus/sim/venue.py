"""The whole simulated venue, without I/O or a clock."""

import random
from collections.abc import Mapping
from decimal import Decimal
from typing import Any, Literal

import msgspec

from polybus.runtime.config.sim import SimSettings
from polybus.sim.arbitrage import NegRiskPricer, Plant, PlantKind
from polybus.sim.book import ASK, BID, GONE, ONE, History, TrueState, parse_price, parse_size, size_text, state_of
from polybus.sim.catalogue import SimCatalogue, SimMarket
from polybus.sim.chain import CallKind, SimCall, SimChain
from polybus.sim.channel import Refusal
from polybus.sim.clob import SimClob
from polybus.sim.connection import ABNORMAL, SLOW_CONSUMER, Connection
from polybus.sim.faults import JUNK, TEN_YEARS_MS, Fault, Faults, Kind, random_fault
from polybus.sim.games import Games
from polybus.sim.gamma import SimGamma
from polybus.sim.http import RequestCounter
from polybus.sim.lifecycle import MarketLifecycle
from polybus.sim.matching import MatchingEngine
from polybus.sim.orders import OrderEngine
from polybus.sim.prices import PriceChannel
from polybus.sim.relayer import SimRelayer
from polybus.sim.relayer_api import RelayerApi
from polybus.sim.timeline import Timeline
from polybus.sim.trading_api import TradingApi
from polybus.sim.traffic import AWAY, MarketMaker, Traffic
from polybus.sim.wallets import Json, OrderRefused, SimWallet

MAX_FILLS = 1000
HOSTILE_SLUG = "=a.b *.> <script>alert(1)</script> \x1b[31m"
HOSTILE_QUESTION = '=1+1, "Will" <script>alert(1)</script> [bold]a.b * >\x1b[2J\x1b]0;title\x07\nstay text?'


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
        self._games = Games(timeline, catalogue, engine, self._traffic)
        self._lifecycle = MarketLifecycle(
            settings, timeline, catalogue, engine, self._traffic, self._pricer, self.prices, self._games, self.faults
        )
        requests = RequestCounter(timeline, engine.channel.provocations)
        self.gamma = SimGamma(timeline, catalogue, engine, self.faults, requests)
        self.clob = SimClob(catalogue, engine, self.faults, requests)
        self.orders = OrderEngine(settings, timeline, engine, self.faults)
        self.trading = TradingApi(timeline, catalogue, engine, self.orders, self.faults)
        self.chain = SimChain(settings, timeline, catalogue, self.orders.balances, self.faults)
        self.relayer = SimRelayer(settings, timeline, self.chain, self.faults, engine.channel.provocations)
        self.relayer_api = RelayerApi(timeline, catalogue, self.orders, self.chain, self.relayer, self.faults)
        self._auto_redeem_changes = 0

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
        self.set_auto_redeem(settings.auto_redeem_secs)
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

    def start_game(self, market: str, secs: float = 0) -> None:
        """Clear the books of a market's event, now or at the first whole second that is `secs` away."""
        if not 0 <= secs <= TEN_YEARS_MS / 1000:
            raise ValueError(f"secs is from 0 to ten years, not {secs}")
        event = self._maker(market).book.market.event
        if secs:
            self._games.schedule(event, self.now_ms + 1000 * secs)
        else:
            self._games.start_now(event)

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
        change = Decimal(parse_size(amount.removeprefix("-"))) * (-1 if amount.startswith("-") else 1)
        self.orders.transfer(self._wallet(wallet), token or None, change)

    def trade_by_hand(
        self, wallet: str, token: str, side: Literal["BUY", "SELL"], size: str, price: str | None = None
    ) -> Json:
        """The wallet's owner takes `size` shares from the book under another API key, or places a GTC at `price`.

        Returns the order as it stands.
        """
        market, shares = self.market(token), Decimal(parse_size(size))
        if token not in market.tokens:
            raise ValueError(f"{token!r} is not a token")
        if side not in ("BUY", "SELL") or not shares:
            raise ValueError(f"an order is a BUY or a SELL of some shares, not a {side} of {size}")
        outcome, limit = market.tokens.index(token), None if price is None else parse_price(price)
        try:
            return self.orders.place_by_hand(self._wallet(wallet), market, outcome, side, shares, limit).json()
        except OrderRefused as refusal:
            raise ValueError(f"the venue refuses the order: {refusal}") from None

    def merge_by_hand(self, wallet: str, market: str, size: str) -> Json:
        """The wallet's owner merges pairs on the website. Returns the transaction, which is mined at once."""
        return self._execute_by_hand(wallet, "merge", market, size)

    def split_by_hand(self, wallet: str, market: str, size: str) -> Json:
        return self._execute_by_hand(wallet, "split", market, size)

    def redeem_by_hand(self, wallet: str, market: str) -> Json:
        return self._execute_by_hand(wallet, "redeem", market, "0")

    def set_auto_redeem(self, secs: float) -> None:
        """Have an operator redeem every wallet's winnings this often, or with 0 never."""
        if secs and not 0.01 <= secs <= TEN_YEARS_MS / 1000:
            raise ValueError(f"secs is 0, or from 0.01 to ten years, not {secs}")
        self._auto_redeem_changes += 1
        change = self._auto_redeem_changes

        def redeem() -> None:
            if change == self._auto_redeem_changes:
                self._timeline.after(secs * 1000, redeem)
                for wallet in self.orders.wallets.values():
                    self.chain.redeem_all(wallet)

        if secs:
            self._timeline.after(secs * 1000, redeem)

    def _execute_by_hand(self, wallet: str, kind: CallKind, market: str, size: str) -> Json:
        call = SimCall(kind, self.market(market).id, Decimal(parse_size(size)))
        try:
            transaction = self.relayer.execute_by_hand(self._wallet(wallet), call)
        except OrderRefused as refusal:
            raise ValueError(f"the relayer refuses the {kind}: {refusal}") from None
        if transaction.error:
            raise ValueError(f"the {kind} failed: {transaction.error}")
        return self.relayer.json(transaction)

    def _wallet(self, address: str) -> SimWallet:
        if (wallet := self.orders.wallets.get(address.lower())) is None:
            raise ValueError(f"no key has the wallet {address!r}")
        return wallet

    # Faults

    def inject(self, kind: Kind, **fields: Any) -> Fault:
        """Start a fault. The keywords are the fields of `Fault`."""
        fault = msgspec.convert({"kind": kind, **fields}, Fault)
        self._start(fault)
        return fault

    def heal(self, fault: Fault | int | None = None) -> None:
        """End one active fault, given itself or its id, or end all of them and every silence."""
        for each in list(self.faults):
            if fault in (None, each, each.id):
                self.faults.remove(each)
        if fault is None:
            for connection in self.connections.values():
                connection.silenced.clear()

    def _start(self, fault: Fault) -> None:
        """Carry out a fault that happens once. Any other goes into `faults`, which each part of the venue consults."""
        if name := fault.market or fault.token:
            fault.market = self.market(name).id
        elif fault.kind in ("close_quietly", "unannounced_change"):
            raise ValueError(f"{fault.kind} needs a market")
        if fault.kind in ("clock_back", "unannounced_change") and fault.ms > TEN_YEARS_MS:
            raise ValueError(f"ms is at most ten years, not {fault.ms}")
        if isinstance(fault.socket, int) and not 0 < fault.socket <= self._engine.channel.newest_socket:
            raise ValueError(f"there has been no socket {fault.socket}")
        self.faults.number(fault)
        match fault.kind:
            case "cut" | "slow_consumer" | "junk" | "silence":
                for connection in list(self.connections.values()):
                    if fault.socket in (None, "open", connection.id):
                        self._hit_socket(fault, connection)
            case "huge_book":
                for market in self._markets_of(fault):
                    self._deepen(self._traffic.maker(market), fault.levels)
            case "hostile_market":
                slug = f"{HOSTILE_SLUG}{fault.id}"
                fault.market = self.open_market(slug, HOSTILE_QUESTION).id
            case "close_quietly":
                [market] = self._markets_of(fault)
                self._lifecycle.resolve(self._traffic.maker(market).book.market, 0, quietly=True)
            case "new_epoch":
                self._engine.numbering.restart()
            case "clock_back":
                self._timeline.clock_behind_ms += int(fault.ms)
            case "unannounced_change":
                [market] = self._markets_of(fault)
                self._change_unannounced(self._traffic.maker(market), int(fault.ms))
            case _:
                if fault.kind == "corrupt" and fault.count is None and fault.secs is None:
                    fault.count = 1
                self.faults.add(fault, self._engine.channel.newest_socket, self._cached(fault))

    def _hit_socket(self, fault: Fault, connection: Connection) -> None:
        fault.hits += 1
        if fault.kind == "junk":
            for variant in [fault.variant] if fault.variant else JUNK:
                connection.send(JUNK[variant])
        elif fault.kind == "silence":
            held = (market for market in self._markets_of(fault) if not connection.tokens.isdisjoint(market.tokens))
            connection.silenced.update(market.id for market in held)
        else:
            connection.close(*(SLOW_CONSUMER if fault.kind == "slow_consumer" else (ABNORMAL, "")))

    def _cached(self, fault: Fault) -> dict[str, str]:
        """What a fault that serves old data will serve."""
        if fault.kind == "stale_rows":
            return self.gamma.freeze_rows(self._markets_of(fault))
        if fault.kind == "stale_rpc":
            return self.chain.freeze(self.orders.wallets.values())
        if fault.kind == "stale_rest":
            return self.clob.freeze_books(self._markets_of(fault))
        if fault.kind == "stale_book":
            books = (
                self._engine.opening_book(market, outcome) for market in self._markets_of(fault) for outcome in (0, 1)
            )
            return {book.token: book.text for book in books if book and book.token}
        return {}

    def _deepen(self, maker: MarketMaker, levels: int) -> None:
        """Fill the finest ticks behind the best prices, as far as the price range allows."""
        book = maker.book
        maker.depth = max(maker.depth, levels)
        if book.tick != 1:
            self._engine.change_tick(book, 1)
        for side in (BID, ASK):
            best = book.best(side)
            for price in range(best, best + AWAY[side] * levels, AWAY[side]):
                if 0 < price < ONE and len(book.sides[side]) < levels and price not in book.sides[side]:
                    book.place(side, price, maker.size())
        self._engine.commit(book)
        self._engine.send_books(book)

    def _change_unannounced(self, maker: MarketMaker, earlier_ms: int) -> None:
        """Resize the worst level of a side, which traffic overwrites least often, or add one behind a lone level."""
        book = maker.book
        for side in (BID, ASK):
            levels = book.sides[side]
            worst = min(levels, default=0) if side == BID else max(levels, default=ONE)
            price = worst if len(levels) > 1 else worst + AWAY[side] * book.tick
            if 0 < price < ONE:
                book.place(side, price, size_text(Decimal(levels.get(price, 100)) + 1))
                self._engine.commit_unannounced(book, book.changed_ms - earlier_ms)
                return
        raise ValueError(f"market {book.market.slug!r} has no price behind a best one")

    def _markets_of(self, fault: Fault) -> list[SimMarket]:
        return [self.market(fault.market)] if fault.market else list(self.markets.values())

    def _maker(self, name: str) -> MarketMaker:
        return self._traffic.maker(self.market(name))

    def _plant_next(self) -> None:
        if not self.paused:
            self._pricer.plant_next(self.settings.plant_secs)

    def _schedule_chaos(self) -> None:
        def start_one() -> None:
            self._schedule_chaos()
            if not self.paused:
                self._start(random_fault(self._random, list(self.connections), list(self.markets)))

        self._timeline.after(self._random.expovariate(self.settings.faults_per_min / 60_000), start_one)
