"""How markets come and go: the opening set, churn, rolling series and resolution."""

from datetime import UTC, datetime
from zoneinfo import ZoneInfo

from polybus.runtime.config.sim import SimSettings
from polybus.sim import frames
from polybus.sim.arbitrage import NegRiskPricer, opening_anchors
from polybus.sim.book import CENT, MILL, ONE, TrueBook
from polybus.sim.catalogue import CRYPTO, DAY_MS, SPORTS, SimCatalogue, SimEvent, SimMarket, add_market
from polybus.sim.faults import Faults
from polybus.sim.games import Games
from polybus.sim.matching import MatchingEngine
from polybus.sim.prices import DELAY_MS, PriceChannel
from polybus.sim.timeline import Timeline
from polybus.sim.traffic import MarketMaker, Traffic

UNIT_SECS = {"s": 1, "m": 60, "h": 3600}
RESOLVE_DELAY_MS = 120_000
LAST_END_MS = 32_503_680_000_000
HOUR_MS = 3_600_000
GAME_LEAD_MS = 2 * DAY_MS
"""From the opening of a sports market until its game starts."""
NEW_YORK = ZoneInfo("America/New_York")


def _window_start(window: int, period_ms: int) -> int:
    """Windows are numbered from 1970. Those longer than an hour follow New York's clock."""
    clock = datetime.fromtimestamp(window * period_ms / 1000, UTC)
    return round(1000 * clock.replace(tzinfo=NEW_YORK if period_ms > HOUR_MS else UTC).timestamp())


def _window_number(now_ms: int, period_ms: int) -> int:
    window = now_ms // period_ms
    while _window_start(window, period_ms) > now_ms:
        window -= 1
    return window


class MarketLifecycle:
    """Opens and resolves markets. `markets` holds those that have a market maker, by condition id."""

    def __init__(
        self,
        settings: SimSettings,
        timeline: Timeline,
        catalogue: SimCatalogue,
        engine: MatchingEngine,
        traffic: Traffic,
        pricer: NegRiskPricer,
        prices: PriceChannel,
        games: Games,
        faults: Faults,
    ) -> None:
        self.markets: dict[str, SimMarket] = {}
        self._settings = settings
        self._timeline = timeline
        self._catalogue = catalogue
        self._engine = engine
        self._traffic = traffic
        self._pricer = pricer
        self._games = games
        self._coins, self._faults = prices.coins, faults
        self._random = traffic.random

    def begin(self) -> None:
        """List what the venue starts with. Neg-risk events are spread evenly among the single markets."""
        settings, now_ms = self._settings, self._timeline.ms
        events = settings.event_count
        total = settings.markets - events * (settings.event_size - 1)
        for index in range(total):
            is_neg_risk = (index + 1) * events // total > index * events // total
            event = self._catalogue.neg_risk_event(now_ms) if is_neg_risk else self._catalogue.single(now_ms)
            self._open(event, max(0, now_ms - self._random.randint(1, 60_000)))
            for market in event.markets:
                market.listed_ms = max(0, now_ms - DAY_MS)
                self._traffic.start(market.id)
            self._catalogue.add(event)
        for name in dict.fromkeys(settings.series):
            period_ms = 1000 * (settings.series_period_secs or int(name.split("-")[2][:-1]) * UNIT_SECS[name[-1]])
            current = _window_number(now_ms, period_ms)
            for index in range(settings.series_ahead + 1):
                self._list_window(name, current + index, period_ms)
        if settings.churn_secs:
            self._timeline.every(settings.churn_secs * 1000, self._churn)

    def open_market(self, slug: str | None, question: str | None, end_ms: int | None) -> SimMarket:
        """Open a single market, and announce it before Gamma lists it."""
        if end_ms is not None and not 0 <= end_ms < LAST_END_MS:
            raise ValueError(f"end_ms is Unix milliseconds before the year 3000, not {end_ms}")
        event = self._catalogue.single(self._timeline.ms, slug, question)
        market = event.markets[0]
        if end_ms is not None:
            event.end_ms = end_ms
        self._announce(event, self._settings.list_delay_secs * 1000)
        self._traffic.start(market.id)
        return market

    def resolve(self, market: SimMarket, winner: int, *, quietly: bool = False, close_ms: float | None = None) -> None:
        """End a market, and with it the rest of its event: anything else would leave an arbitrage behind."""
        event = market.event
        self._pricer.events.pop(event.slug, None)
        # In a neg-risk event one member wins: this one, or if it loses, the first of the others.
        winning = market if winner == 0 else next((each for each in event.markets if each is not market), None)
        for member in event.markets:
            member.winner = 0 if member is winning else 1
            member.closed_quietly = quietly
            del self.markets[member.id]
            self._traffic.remove(member.id)
            self._engine.remove(member)
            if not quietly:
                news = frames.market_resolved(member, member.winner, self._timeline.timestamp)
                self._engine.channel.publish(member.id, [news])
                self._engine.channel.note_resolved(member)
        delay = self._settings.close_delay_secs * 1000 if close_ms is None else close_ms
        if quietly or not delay:
            self._catalogue.close(event)
        else:
            self._timeline.after(delay, lambda: self._catalogue.close(event))

    def _open(self, event: SimEvent, changed_ms: int) -> None:
        rng = self._random
        if event.neg_risk_id:
            tick, anchors = opening_anchors(len(event.markets), rng)
            bands = [(anchor - tick, anchor + tick) for anchor in anchors]
            self._pricer.add(event)
        else:
            tick = MILL if event.number % 4 == 3 and not event.series else CENT
            bid = ONE // 2 if event.series else rng.randint(12, 87) * CENT
            bands = [(bid, bid + tick)]
        for market, band in zip(event.markets, bands, strict=True):
            book = TrueBook(market, tick, changed_ms)
            self._traffic.makers[market.id] = MarketMaker(self._engine, rng, book, *band, self._settings.depth)
            self._engine.add(book)
            self.markets[market.id] = market
        game_start_ms = self._timeline.ms + GAME_LEAD_MS
        if event.tag is SPORTS and game_start_ms < event.end_ms:
            self._games.schedule(event, game_start_ms)

    def _announce(self, event: SimEvent, list_delay_ms: float) -> None:
        market, ms = event.markets[0], self._timeline.timestamp
        market.listed_ms = self._timeline.ms + int(list_delay_ms)
        self._open(event, ms)
        self._catalogue.add(event)
        self._engine.channel.broadcast(market.id, frames.new_market(market, self._engine.books[market.id].tick, ms))

    def _churn(self) -> None:
        singles = [market for market in self.markets.values() if not (market.neg_risk or market.event.series)]
        if singles and not self._traffic.paused:
            self.resolve(self._random.choice(singles), self._random.getrandbits(1))
            self.open_market(None, None, None)

    def _list_window(self, series: str, window: int, period_ms: int) -> None:
        start_ms, end_ms = _window_start(window, period_ms), _window_start(window + 1, period_ms)
        number = self._catalogue.next_number()
        slug = f"{series}-{start_ms // 1000}"
        clock = "%H:%M:%S" if period_ms % 60_000 else "%H:%M"
        start, end = (datetime.fromtimestamp(ms // 1000, UTC).strftime(clock) for ms in (start_ms, end_ms))
        question = f"Simulated {series.split('-')[0].upper()} up or down, {start} to {end} UTC?"
        event = SimEvent(number, slug, question, CRYPTO, end_ms, series=series, start_ms=start_ms)
        market = add_market(event, self._catalogue.seed, number, question, slug)
        market.outcomes, market.liquidity = ("Up", "Down"), 12_000
        self._announce(event, 0)

        timeline, coin = self._timeline, self._coins[f"{series.partition('-')[0]}usd"]
        maker = self._traffic.makers[market.id]
        resolve_ms = min(RESOLVE_DELAY_MS, 0.4 * period_ms)
        close_ms = min(self._settings.close_delay_secs * 1000, resolve_ms / 2)

        def open_window() -> None:
            market.volume_24h = 50_000
            self._catalogue.revision += 1
            self._traffic.start(market.id, busiest=True)
            event.price_to_beat, maker.pegged = coin.twap(start_ms // 1000), True
            follow_price()

        def follow_price() -> None:
            assert event.price_to_beat
            now, end = timeline.ms // 1000, end_ms // 1000
            maker.home = min(max(int(100 * coin.chance_above(event.price_to_beat, now, end)), 1), 98) * CENT
            if now < end:
                timeline.at(1000 * (now + 1) + DELAY_MS, follow_price)
            else:
                event.final_price = coin.twap(end)

        def resolve() -> None:
            assert event.price_to_beat
            event.final_price = event.final_price or coin.twap(end_ms // 1000)
            if market.winner is None:
                self.resolve(market, 0 if event.final_price >= event.price_to_beat else 1, close_ms=close_ms)
            if self._faults.trigger("wrong_price_to_beat", market=market.id):
                event.price_to_beat += 1

        if start_ms <= timeline.now:
            open_window()
        else:
            timeline.at(start_ms, open_window)
        timeline.at(end_ms + resolve_ms, resolve)
        timeline.at(end_ms, lambda: self._list_window(series, window + self._settings.series_ahead + 1, period_ms))
