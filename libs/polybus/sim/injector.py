"""Starts and ends faults."""

from decimal import Decimal

from polybus.sim.book import ASK, BID, ONE, size_text
from polybus.sim.catalogue import SimCatalogue, SimMarket
from polybus.sim.clob import SimClob
from polybus.sim.connection import ABNORMAL, SLOW_CONSUMER, Connection
from polybus.sim.faults import JUNK, TEN_YEARS_MS, Fault, Faults
from polybus.sim.gamma import SimGamma
from polybus.sim.lifecycle import MarketLifecycle
from polybus.sim.matching import MatchingEngine
from polybus.sim.timeline import Timeline
from polybus.sim.traffic import AWAY, MarketMaker, Traffic

HOSTILE_SLUG = "=a.b *.> <script>alert(1)</script> \x1b[31m"
HOSTILE_QUESTION = '=1+1, "Will" <script>alert(1)</script> [bold]a.b * >\x1b[2J\x1b]0;title\x07\nstay text?'


class Injector:
    """Carries out the faults that happen once. The others go into `Faults`, which each part of the venue consults."""

    def __init__(
        self,
        timeline: Timeline,
        faults: Faults,
        catalogue: SimCatalogue,
        engine: MatchingEngine,
        traffic: Traffic,
        lifecycle: MarketLifecycle,
        gamma: SimGamma,
        clob: SimClob,
    ) -> None:
        self._timeline = timeline
        self._faults, self._catalogue, self._engine, self._channel = faults, catalogue, engine, engine.channel
        self._traffic, self._lifecycle, self._gamma, self._clob = traffic, lifecycle, gamma, clob

    def start(self, fault: Fault) -> None:
        if name := fault.market or fault.token:
            fault.market = self._catalogue.market(name).id
        elif fault.kind in ("close_quietly", "unannounced_change"):
            raise ValueError(f"{fault.kind} needs a market")
        if fault.kind in ("clock_back", "unannounced_change") and fault.ms > TEN_YEARS_MS:
            raise ValueError(f"ms is at most ten years, not {fault.ms}")
        if isinstance(fault.socket, int) and not 0 < fault.socket <= self._channel.newest_socket:
            raise ValueError(f"there has been no socket {fault.socket}")
        self._faults.number(fault)
        match fault.kind:
            case "cut" | "slow_consumer" | "junk" | "silence":
                for connection in list(self._channel.connections.values()):
                    if fault.socket in (None, "open", connection.id):
                        self._hit_socket(fault, connection)
            case "huge_book":
                for market in self._markets_of(fault):
                    self._deepen(self._traffic.maker(market), fault.levels)
            case "hostile_market":
                slug = f"{HOSTILE_SLUG}{fault.id}"
                fault.market = self._lifecycle.open_market(slug, HOSTILE_QUESTION, None).id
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
                self._faults.add(fault, self._channel.newest_socket, self._cached(fault))

    def heal(self, fault: Fault | int | None) -> None:
        for each in list(self._faults):
            if fault in (None, each, each.id):
                self._faults.remove(each)
        if fault is None:
            for connection in self._channel.connections.values():
                connection.silenced.clear()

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
            return self._gamma.freeze_rows(self._markets_of(fault))
        if fault.kind == "stale_rest":
            return self._clob.freeze_books(self._markets_of(fault))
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
        return [self._catalogue.market(fault.market)] if fault.market else list(self._lifecycle.markets.values())
